"""Early stopping: the examples that are held out of the main objective, and the test for a plateau on them."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from headwise.measure import intervals
from headwise.training.config import ResolvedConfig
from headwise.training.examples import Example, Objective

_VALIDATION_TENTHS = range(5)  # of the steps. From half of them on, an early stop would not shorten the run.
_MIN_STEPS = 50
_DRAWS_PER_VALIDATION_EXAMPLE = 50  # the validation passes then cost at most 5% of the objective's training passes
_EXAMPLES_PER_VALIDATION_EXAMPLE = 8
_MIN_VALIDATION_EXAMPLES = 24
_MIN_VALIDATION_GROUPS = 8


class EarlyStopping:
    """Tests whether the loss on `example_groups` has stopped falling. A group's examples are not independent."""

    def __init__(self, example_groups: Sequence[Sequence[Example]], config: ResolvedConfig) -> None:
        self.config = config
        self.examples = [example for group in example_groups for example in group]
        self.validation_steps = [config.steps * tenth // 10 for tenth in _VALIDATION_TENTHS]
        self._group_indices = [index for index, group in enumerate(example_groups) for _ in group]
        self._losses = torch.zeros(len(self.validation_steps), len(self.examples))

    @classmethod
    def from_objective(cls, objective: Objective, config: ResolvedConfig) -> EarlyStopping | None:
        """Return None if `config` disables early stopping, or the run is too small to spare a validation set."""
        max_examples = min(
            config.early_stopping_examples,
            config.steps * objective.batch_size // _DRAWS_PER_VALIDATION_EXAMPLE,
            len(objective.examples) // _EXAMPLES_PER_VALIDATION_EXAMPLE,
        )
        if not config.early_stopping or config.steps < _MIN_STEPS or objective.max_kl is not None:
            return None
        groups = _group_by_context(objective.examples)
        random.Random(f"{config.seed} early stopping").shuffle(groups)
        selected_groups = []
        example_count = 0
        for group in groups:
            if len(group) <= min(max_examples // _MIN_VALIDATION_GROUPS, max_examples - example_count):
                selected_groups.append(group)
                example_count += len(group)
        return cls(selected_groups, config) if example_count >= _MIN_VALIDATION_EXAMPLES else None

    @property
    def state(self) -> dict[str, Tensor]:
        return {"early_stopping_losses": self._losses}

    def record_losses(self, step: int, losses: Tensor) -> None:
        """Record the `losses` [example] after `step` updates."""
        self._losses[self.validation_steps.index(step)] = losses

    def has_converged(self, step: int, training_losses: Tensor) -> bool:
        """Return whether the gain over the last half of `step` steps is negligible, by its interval's upper bound.

        If `training_losses` [step] rose meanwhile, pruning or a KL penalty caused a setback, which is no plateau.
        """
        index = self.validation_steps.index(step)
        if index < 2:
            return False
        losses = self._losses[: index + 1].double().numpy()
        min_gain = self.config.early_stopping_min_gain * (losses[0].mean() - losses.mean(1).min())
        gain = intervals.estimate_mean(losses[index // 2] - losses[index], self._group_indices, intervals.UNBOUNDED)
        if min_gain <= 0 or gain.high is None or gain.high >= min_gain:
            return False
        window = self.validation_steps[1] // 2
        reference_loss = training_losses[: self.validation_steps[index // 2]][-window:].mean()
        return float(training_losses[:step][-window:].mean() - reference_loss) < min_gain


def _group_by_context(examples: Sequence[Example]) -> list[list[Example]]:
    """Group `examples` by their `group_id`, or else by their frozen prefix, or else by their prompt."""
    groups: dict[object, list[Example]] = {}
    for example in examples:
        sequence = example.sequences[0]
        prompt_length = len(sequence) if example.kind == "imitated" else len(sequence) - example.scored_lengths[0] + 1
        context = tuple(example.prefix or sequence[:prompt_length])
        groups.setdefault(context if example.group_id is None else example.group_id, []).append(example)
    return list(groups.values())
