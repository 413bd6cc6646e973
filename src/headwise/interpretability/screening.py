"""Selecting the heads to measure exactly, given a gradient's estimates for all heads."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from headwise.engine.scheduler import Array

_CANDIDATE_FACTOR = 2.5  # candidates per selected head
_PROMPT_STRIDE = 5  # the candidates are measured on every fifth prompt


def select_top_heads(
    estimates: Array, top: int, sort_keys: Sequence[Any], measure_heads: Callable[[Array, Array], Array]
) -> Array:
    """The indices of the `top` heads with the largest effects, given `estimates` [prompt, head, position].

    A gradient's error is similar across prompts. So the heads near the cutoff are first measured on a sample of the
    prompts, evenly spaced in the order of `sort_keys`, and are ranked by their estimates plus the mean error there.
    `measure_heads(prompt_indices, head_indices)` returns exact effects [prompt, head, position].
    """
    means = estimates.mean(0)

    def rank_heads(head_indices: Array) -> Array:
        return head_indices[np.argsort(-np.abs(means[head_indices]).sum(-1), kind="stable")]

    candidates = rank_heads(np.arange(len(means)))[: round(_CANDIDATE_FACTOR * top)]
    accepted, borderline = np.split(candidates, [top // 2])
    if len(sort_keys) >= _PROMPT_STRIDE:
        prompt_order = sorted(range(len(sort_keys)), key=sort_keys.__getitem__)
        sample_indices = np.array(prompt_order[::_PROMPT_STRIDE])
        exact_effects = measure_heads(sample_indices, borderline)
        means[borderline] += (exact_effects - estimates[sample_indices][:, borderline]).mean(0)
    return np.concatenate([accepted, rank_heads(borderline)])[:top]
