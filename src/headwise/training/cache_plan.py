"""When the base model's activations of each example are computed and evicted. All batches are known in advance."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from headwise.engine.engine import Engine
from headwise.training.config import ResolvedConfig
from headwise.training.examples import Example, group_by_prefix

_CHUNK_TOKENS = 1536  # in one forward pass of the base model
_PREFIX_ITEM_BYTES = 2  # float16


@dataclass(frozen=True)
class CacheBudget:
    max_bytes: int
    frozen_token_bytes: int
    token_bytes: int

    @classmethod
    def from_engine(cls, engine: Engine, config: ResolvedConfig) -> CacheBudget:
        item_bytes = engine.module_graph.dtype.itemsize
        layer_count = engine.architecture.n_layers - config.first_layer
        return cls(
            max_bytes=round(config.cache_gigabytes * 1e9),
            frozen_token_bytes=layer_count * engine.capabilities.slot_bytes // item_bytes * _PREFIX_ITEM_BYTES,
            token_bytes=engine.architecture.hidden_size * item_bytes,
        )

    def estimate_bytes(self, examples: Sequence[Example]) -> int:
        """Return an upper bound on the size of the activations of `examples`, which have one frozen prefix."""
        frozen_length = examples[0].frozen_length
        token_count = sum(len(sequence) - frozen_length for example in examples for sequence in example.sequences)
        token_count += sum(example.scored_token_count for example in examples)
        return frozen_length * self.frozen_token_bytes + token_count * self.token_bytes


@dataclass(eq=False)
class CacheEntry:
    """The activations of `examples`, which have one frozen prefix, from one computation until their eviction."""

    examples: list[Example]
    steps: list[int]
    """The steps that use the entry, in ascending order."""
    chunk: list[CacheEntry] = field(default_factory=list, repr=False)
    """The entries that are computed together, among them this one. Rounding depends on them, so they never vary."""


def plan_cache_entries(step_examples: Sequence[Sequence[Example]], budget: CacheBudget) -> list[CacheEntry]:
    """Return the entries for `step_examples[step]`, by their first step. The shortest reuse distances are cached."""
    groups = group_for_caching(example for examples in step_examples for example in examples)
    group_indices = {id(example): index for index, group in enumerate(groups) for example in group}
    group_steps: list[list[int]] = [[] for _ in groups]
    for step, examples in enumerate(step_examples):
        for index in {group_indices[id(example)] for example in examples}:
            group_steps[index].append(step)

    group_bytes = [budget.estimate_bytes(group) for group in groups]
    reuses = [(end - start, end, index) for index, steps in enumerate(group_steps) for start, end in pairwise(steps)]
    cached_bytes = np.zeros(len(step_examples), np.int64)  # from each step to the next
    cache_hits = set()
    for distance, step, index in sorted(reuses):
        interval_bytes = cached_bytes[step - distance : step]
        if interval_bytes.max() + group_bytes[index] <= budget.max_bytes:
            interval_bytes += group_bytes[index]
            cache_hits.add((index, step))

    entries: list[CacheEntry] = []
    for index, steps in enumerate(group_steps):
        for step in steps:
            if (index, step) not in cache_hits:
                entries.append(CacheEntry(groups[index], []))
            entries[-1].steps.append(step)
    entries.sort(key=lambda entry: entry.steps[0])
    _assign_chunks(entries)
    return entries


def group_for_caching(examples: Iterable[Example]) -> list[list[Example]]:
    """Group the distinct `examples` by kind and as `group_by_prefix` does, and split a prefix's large group."""
    examples_by_kind: dict[str, list[Example]] = {}
    for example in {id(example): example for example in examples}.values():
        examples_by_kind.setdefault(example.kind, []).append(example)
    groups: list[list[Example]] = []
    for candidates in examples_by_kind.values():
        for indices in group_by_prefix(candidates):
            groups.append([])
            token_count = 0
            for index in indices:
                if token_count >= _CHUNK_TOKENS and candidates[index].group_id is None:
                    groups.append([])
                    token_count = 0
                groups[-1].append(candidates[index])
                token_count += candidates[index].trained_token_count
    return groups


def _assign_chunks(entries: Sequence[CacheEntry]) -> None:
    chunk: list[CacheEntry] = []
    token_count = 0
    for entry in entries:
        if token_count >= _CHUNK_TOKENS:
            chunk = []
            token_count = 0
        chunk.append(entry)
        entry.chunk = chunk
        token_count += entry.examples[0].frozen_length + sum(example.trained_token_count for example in entry.examples)
