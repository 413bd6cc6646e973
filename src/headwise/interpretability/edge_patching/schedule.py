"""The hyperparameters of mask learning. This module imports no torch, so that `--help` can read them."""

from dataclasses import dataclass

DEFAULT_TRAINING_STEPS = 100


@dataclass(frozen=True)
class MaskSchedule:
    """How the edge count, the temperature and the learning rate change, and the weights of the loss."""

    batch_size: int = 12  # prompts
    learning_rate: float = 0.35  # the initial change in importance, for a gradient as large as the circuit's median one
    max_gradient: float = 3.0  # as a multiple of that median
    curvature_weight: float = 0.75  # how much a large gradient of either sign favours an edge in the circuit
    initial_size_ratio: float = 1.5  # the first step's edge count, as a multiple of the final one
    candidate_ratio: float = 5.0  # the edges that get a gradient, as a multiple of the current edge count
    initial_temperature: float = 0.5
    final_temperature: float = 0.02
    annealing_fraction: float = 0.5  # of the steps, after which the edge count and the temperature are final
    kl_weight: float = 1.0
    mean_error_weight: float = 1.0
    multiplier_rate: float = 1.5  # the change in the Lagrange multiplier, per unit of a batch's relative mean error
