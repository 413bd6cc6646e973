"""The result of `tune`."""

from typing import Any

import msgspec

from headwise.evaluation.assessment import Assessment, Trial
from headwise.evaluation.head_patching import HeadPatching
from headwise.measure.estimate import Estimate
from headwise.training.config import TrainingConfig
from headwise.training.loss_curve import LossRecord

LEARNED = "learned"
STEERING = "steering vector"
FEW_SHOT = "asking"


class LearnedHead(msgspec.Struct):
    """The tokens with the highest and lowest logits along the top singular vector of a head's low-rank update."""

    head: str
    positive: list[str] = []
    negative: list[str] = []


class TuneResult(msgspec.Struct, kw_only=True):
    """A learned edit: how its strength was selected, and its metrics on the test set."""

    test: Assessment
    """If no strength passed validation, it has no learned variant."""
    edit: str | None
    """The accepted edit's directory within the run's; None if no edit was accepted."""
    candidate: str | None = None
    """The directory of an edit that passed validation, but was not accepted on the test set."""
    advice: str = ""
    """If there is no edit: why, and what to try."""
    heads: list[LearnedHead]
    """The most important first."""
    trials: list[Trial]
    """The base model, then the learned edit and the steering vector at each strength."""
    curve: dict[int, Estimate] = {}
    """The effect on the validation set, by the number of heads that are enabled."""
    patching: HeadPatching | None = None
    """For the goal `injection`, how much of a planted instruction the heads carry in the base model."""
    config: TrainingConfig[Any] | None = None
    """The resolved hyperparameters, with the effective rank."""
    loss_curve: list[LossRecord] = []
    row_counts: dict[str, int] = {}
    """How many of the user's rows were in each split, and how many built-in rows joined them."""

    @property
    def passed(self) -> bool:
        return self.test.passed

    def __repr__(self) -> str:
        return f"TuneResult({self.edit or 'no edit'}, {len(self.heads)} heads, {self.test!r})"
