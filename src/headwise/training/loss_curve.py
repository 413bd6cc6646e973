"""The record of a training run's losses. This module does not import torch, so a report can read it."""

import msgspec


class LossRecord(msgspec.Struct, frozen=True):
    """One objective at one optimizer step. The step's total loss is the sum of `loss * weight` over its objectives."""

    step: int
    """Counted from 1."""
    objective: str
    loss: float
    """The mean over the step's batch, before the update."""
    weight: float
    validation_loss: float | None = None
    """The loss on the validation examples of the KL controller or of early stopping, where the step measured it."""
