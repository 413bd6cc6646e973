"""The length of a training run, its learning rate and its pruning steps, with or without an early stop."""

import math
from functools import cached_property

import torch
from torch import Tensor

from headwise.training.config import ResolvedConfig


class TrainingSchedule:
    """The schedule of `config.steps` steps. After an early stop, the run has twice `early_stop_step` steps."""

    def __init__(self, config: ResolvedConfig) -> None:
        self.config = config
        self._early_stop_step = torch.tensor(config.early_stop_step or 0)

    @property
    def state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint saves. They must be restored before any other member is read."""
        return {"early_stop_step": self._early_stop_step}

    @cached_property
    def early_stop_step(self) -> int | None:
        return int(self._early_stop_step) or None

    @property
    def step_count(self) -> int:
        return 2 * self.early_stop_step if self.early_stop_step else self.config.steps

    def stop_early(self, step: int) -> None:
        """Shorten the run, of which `step` steps are complete."""
        self._early_stop_step.fill_(step)
        self.early_stop_step = step

    def get_lr_multiplier(self, step: int) -> float:
        """Return the learning rate at `step` as a fraction of its peak: linear warmup, constant, and linear decay."""
        config = self.config
        warmup_steps = math.ceil(round(config.steps * config.warmup_ratio, 9))  # 175 * 0.04 is above 7 in floats
        multiplier = min(1.0, (step + 1) / max(1, warmup_steps))
        step_count = config.steps if step < (self.early_stop_step or 0) else self.step_count
        if config.decay_ratio:
            multiplier = min(multiplier, (1 - step / step_count) / config.decay_ratio)
        return multiplier

    def get_head_multiple(self, step: int) -> int | None:
        """Return the multiple of `config.heads` to which `step` prunes, or None if it does not prune."""
        schedule = self.config.pruning_schedule
        multiples = [multiple for fraction, multiple in schedule if self._get_pruning_step(fraction) == step]
        return min(multiples, default=None)

    def _get_pruning_step(self, step_fraction: float) -> int:
        """The pruning steps after an early stop keep their relative positions in the remaining steps."""
        step = max(1, int(step_fraction * self.config.steps))
        stop_step = self.early_stop_step
        if stop_step is None or step <= stop_step:
            return step
        return stop_step + (step - stop_step) * stop_step // (self.config.steps - stop_step)
