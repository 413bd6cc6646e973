"""Learning which edges to keep, by gradient descent on edge masks under a fixed edge count.

Each edge has an importance, which starts at the logarithm of its absolute EAP-IG score. Its mask is a sigmoid of its
importance minus a threshold, which a scheduled number of edges exceeds. That number and the sigmoid's temperature fall
during training, so the last steps run the binary circuit itself. The gradient of the mask updates the importance
directly (a straight-through estimator), so an edge that was dropped can return.
"""

import math
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headwise import progress
from headwise.engine.lm_head import require_finite
from headwise.interpretability.edge_patching.batches import PairBatch, PromptPairs
from headwise.interpretability.edge_patching.edge_model import EdgeModel
from headwise.interpretability.edge_patching.schedule import MaskSchedule

_MAX_CACHE_BYTES = 1 << 30  # corrupted runs beyond this are computed again in each epoch
_MIN_MASK = 1e-4  # a candidate's mask is never zero, since the forward pass would skip it and give it no gradient
_MIN_SCALE = 1e-12


class _Targets(NamedTuple):
    """What a batch gives without a circuit."""

    clean_logprobs: Tensor  # [prompt, vocabulary]
    clean_metric: Tensor  # [prompt]
    effect: Tensor  # [prompt]: the clean minus the corrupted logit difference
    corrupted_kl: Tensor  # [prompt]


class _TrainingBatches:
    """Fixed random batches of `pairs`, cached up to `_MAX_CACHE_BYTES`."""

    def __init__(self, model: EdgeModel, pairs: PromptPairs, batch_size: int, seed: int) -> None:
        self.model = model
        self.pairs = pairs
        order = np.random.default_rng(seed).permutation(len(pairs))
        self.micro_batches = [
            list(pairs.split(model.engine, indices.tolist(), model.max_batch_tokens))
            for indices in np.array_split(order, max(1, round(len(pairs) / batch_size)))
        ]
        self._cache: dict[int, tuple[PairBatch, _Targets]] = {}
        self._cached_bytes = 0

    def load(self, prompt_indices: list[int]) -> tuple[PairBatch, _Targets]:
        if prompt_indices[0] in self._cache:
            return self._cache[prompt_indices[0]]
        batch = self.model.build_batch(self.pairs, prompt_indices)
        clean_hidden = self.model.run_clean(batch)
        clean_metric = batch.compute_metric(clean_hidden)
        effect = clean_metric - batch.compute_metric(batch.corrupted_hidden)
        clean_logprobs = batch.compute_logprobs(clean_hidden)
        corrupted_kl = batch.compute_kl(clean_logprobs, batch.corrupted_hidden)
        targets = _Targets(clean_logprobs, clean_metric, effect, corrupted_kl)
        byte_count = batch.byte_count + clean_logprobs.nbytes
        if self._cached_bytes + byte_count <= _MAX_CACHE_BYTES:
            self._cached_bytes += byte_count
            self._cache[prompt_indices[0]] = (batch, targets)
        return batch, targets


def learn_edge_ranking(
    model: EdgeModel,
    pairs: PromptPairs,
    scores: Tensor,
    edge_count: int,
    step_count: int,
    seed: int,
    schedule: MaskSchedule,
) -> Tensor:
    """The indices of all edges, the most important first, such that the first `edge_count` form a faithful circuit."""
    importance = scores.abs().clamp(min=_MIN_SCALE).log()
    batches = _TrainingBatches(model, pairs, schedule.batch_size, seed)
    loss_function = _CircuitLoss(schedule)
    with progress.track_task("learning edge masks", step_count) as advance:
        for step, micro_batches in enumerate(islice(cycle(batches.micro_batches), step_count)):
            fraction = step / step_count
            annealing = min(1.0, fraction / schedule.annealing_fraction)
            size = round(edge_count * schedule.initial_size_ratio ** (1 - annealing))
            temperature = schedule.initial_temperature * (1 - annealing) + schedule.final_temperature * annealing
            mask = _compute_mask(importance, size, temperature, schedule.candidate_ratio).requires_grad_()
            gradient = torch.zeros_like(importance)
            for prompt_indices in micro_batches:
                batch, targets = batches.load(prompt_indices)
                with torch.enable_grad():
                    loss = loss_function(batch, targets, model.run_masked(batch, mask))
                gradient += torch.autograd.grad(loss, mask)[0]
            # At a low temperature, a large step flips many edges at once and the metric oscillates around its target.
            learning_rate = schedule.learning_rate * (1 - fraction) ** 2
            importance += learning_rate * _compute_update(require_finite(gradient), mask.detach(), edge_count, schedule)
            advance(1)
    return importance.argsort(descending=True, stable=True)


def _compute_mask(importance: Tensor, size: int, temperature: float, candidate_ratio: float) -> Tensor:
    """[edge]: above 0.5 for the `size` most important edges, and zero outside the candidates."""
    size = min(size, len(importance) - 1)
    candidate_count = min(len(importance), max(size + 1, round(size * candidate_ratio)))
    values, candidates = importance.topk(candidate_count)
    threshold = (values[size - 1] + values[size]) / 2
    candidate_mask = ((values - threshold) / temperature).sigmoid().clamp(min=_MIN_MASK)
    return torch.zeros_like(importance).index_copy_(0, candidates, candidate_mask)


def _compute_update(gradient: Tensor, mask: Tensor, edge_count: int, schedule: MaskSchedule) -> Tensor:
    """[edge]: the direction in which the importances move, in units of the circuit's median gradient.

    Near the optimum, an essential edge has a large gradient of random sign, on which it could drift out of the circuit.
    Its magnitude shows the loss's curvature, so it counts in favour of an edge that is in the circuit.
    """
    median_gradient = gradient.abs().topk(max(1, edge_count // 2)).values[-1].clamp(min=_MIN_SCALE)
    clipped = (gradient / median_gradient).clamp(-schedule.max_gradient, schedule.max_gradient)
    return schedule.curvature_weight * mask * (clipped.abs() - 1).relu() - clipped


class _CircuitLoss:
    """The squared error of the logit difference, that of its mean, and the KL, each relative to the corrupted run's.

    A small circuit recovers too little of the mean logit difference under these terms alone. So a zero mean error is
    also a constraint, whose Lagrange multiplier follows dual ascent.
    """

    def __init__(self, schedule: MaskSchedule) -> None:
        self.schedule = schedule
        self.prompt_count = 0
        self.squared_effect_sum = _MIN_SCALE
        self.corrupted_kl_sum = _MIN_SCALE
        self.multiplier = 0.0

    def __call__(self, batch: PairBatch, targets: _Targets, hidden: Tensor) -> Tensor:
        """The loss of the last block's output `hidden` [row, hidden size], summed over prompts."""
        schedule = self.schedule
        self.prompt_count += len(targets.effect)
        self.squared_effect_sum += float(targets.effect.square().sum())
        self.corrupted_kl_sum += float(targets.corrupted_kl.sum())
        effect_scale = math.sqrt(self.squared_effect_sum / self.prompt_count)
        errors = (batch.compute_metric(hidden) - targets.clean_metric) / effect_scale
        kl = batch.compute_kl(targets.clean_logprobs, hidden) * self.prompt_count / self.corrupted_kl_sum
        self.multiplier += schedule.multiplier_rate * float(errors.detach().sum()) / schedule.batch_size
        constraint = self.multiplier * errors + schedule.mean_error_weight * errors.mean().square()
        return (errors.square() + constraint + schedule.kl_weight * kl).sum()
