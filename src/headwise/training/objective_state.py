"""The state of one objective during training. It stays on the model's device, so that a step never waits for it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headwise.engine.forward_pass import copy_to_device
from headwise.training.batching import BatchSampler
from headwise.training.config import ResolvedConfig
from headwise.training.examples import Example
from headwise.training.kl_controller import AdaptiveKLController
from headwise.training.loss_curve import LossRecord


class ObjectiveState:
    """One objective's batches, its KL controller and its part of the loss curve."""

    def __init__(self, sampler: BatchSampler, config: ResolvedConfig, device: torch.device) -> None:
        self.sampler = sampler
        self.objective = sampler.objective
        max_kl = self.objective.max_kl
        self.controller = None if max_kl is None else AdaptiveKLController(max_kl, config, device)
        self.losses = torch.zeros(config.steps, device=device)
        self.weights = torch.zeros(config.steps, device=device)
        self.validation_losses = torch.full((config.steps,), math.nan, device=device)

    @property
    def state(self) -> dict[str, Tensor]:
        history = {"losses": self.losses, "weights": self.weights, "validation_losses": self.validation_losses}
        return history | (self.controller.state if self.controller else {})

    @property
    def weight(self) -> Tensor:
        coefficient = self.controller.coefficient if self.controller else self.losses.new_ones(())
        return self.objective.weight * coefficient

    def get_example_weights(self, batch: Sequence[Example]) -> Tensor:
        """Return the weights [example] of the losses of `batch` in their mean."""
        weights = [self.sampler.get_example_weight(example) / len(batch) for example in batch]
        return copy_to_device(np.array(weights, np.float32), self.losses.device)

    def record_step(self, step: int, loss: Tensor, validation_loss: Tensor | None, lr_multiplier: float) -> None:
        """Record the losses of `step`, and adapt the weight for the next one."""
        self.losses[step] = loss
        self.weights[step] = self.weight
        if validation_loss is not None:
            self.validation_losses[step] = validation_loss
        if self.controller:
            self.controller.update(loss if validation_loss is None else validation_loss, lr_multiplier)

    def build_records(self, step_count: int) -> list[LossRecord]:
        history = torch.stack([self.losses, self.weights, self.validation_losses], 1)[:step_count].tolist()
        name = str(self.objective.name)
        return [
            LossRecord(step, name, loss, weight, None if math.isnan(validation_loss) else validation_loss)
            for step, (loss, weight, validation_loss) in enumerate(history, 1)
        ]
