"""The controller that holds an objective's KL from the base model below its limit."""

import math

import torch
from torch import Tensor

from headwise.training.config import ResolvedConfig


class AdaptiveKLController:
    """A proportional-integral controller of a KL penalty's coefficient. The integral term alone would oscillate."""

    def __init__(self, max_kl: float, config: ResolvedConfig, device: torch.device) -> None:
        self.config = config
        self.target_kl = max(config.kl_min_target, config.kl_target_fraction * max_kl)
        self.log_integral = torch.tensor(math.log(config.kl_initial_coefficient), device=device)
        self.kl_ratio = torch.tensor(1.0, device=device)  # the moving average of KL / target

    @property
    def state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint saves, and restores in place."""
        return {"log_integral": self.log_integral, "kl_ratio": self.kl_ratio}

    @property
    def coefficient(self) -> Tensor:
        proportional_factor = self.kl_ratio.clamp(*self.config.kl_proportional_range)
        max_coefficient = self.config.kl_coefficient_range[1]
        return (self.log_integral.exp() * proportional_factor).clamp(max=max_coefficient)

    def update(self, kl: Tensor, lr_multiplier: float) -> None:
        """Adapt to one step's `kl`. Part of it is optimizer noise, which decays with `lr_multiplier`."""
        config = self.config
        noise_factor = 1 + config.kl_noise_allowance * lr_multiplier**2
        self.kl_ratio.lerp_(kl / (self.target_kl * noise_factor), config.kl_smoothing)
        error = (self.kl_ratio - 1).clamp(max=config.kl_max_error)
        min_coefficient, max_coefficient = config.kl_coefficient_range
        self.log_integral.add_(config.kl_gain * error).clamp_(math.log(min_coefficient), math.log(max_coefficient))
