"""The base model's activations for each training example, computed just before their first step."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from headwise.engine.engine import Engine
from headwise.engine.training_forward import TrainingSequence, compute_prefix_kv, compute_scored_hidden_states
from headwise.training.cache_plan import CacheBudget, CacheEntry, plan_cache_entries
from headwise.training.examples import Example
from headwise.training.losses import compute_target_logprobs
from headwise.training.tensor_store import TensorStore


@dataclass(frozen=True)
class BaseActivations:
    """One example's activations under the base model. The padded backend has neither of the first two."""

    prefix_kv: Tensor | None = None
    """[layer, position, features]: the frozen prefix's keys and values, from the first edited layer up."""
    layer_input: Tensor | None = None
    """[position, hidden size]: the other tokens' input to the first edited layer, one sequence after another."""
    final_hidden_states: Tensor | None = None
    """[scored position, hidden size], if the example's loss needs them."""
    target_logprobs: Tensor | None = None
    """[scored position], for a DPO example."""

    def build_rows(self, example: Example) -> list[TrainingSequence]:
        """Return the engine's input for each sequence of `example`."""
        lengths = [len(sequence) - example.frozen_length for sequence in example.sequences]
        layer_inputs = [None] * len(lengths) if self.layer_input is None else self.layer_input.split(lengths)
        return [
            TrainingSequence(sequence, scored_count, self.prefix_kv, layer_input)
            for sequence, scored_count, layer_input in zip(
                example.sequences, example.scored_lengths, layer_inputs, strict=True
            )
        ]


class ActivationCache:
    """Supplies the activations of `step_examples[step]`. Their values never depend on what is in the cache.

    `hidden_state_ids` holds the `id()` of each example whose `final_hidden_states` are needed. `is_packed` tells
    whether the packed backend can run every example.
    """

    def __init__(
        self,
        engine: Engine,
        first_layer: int,
        step_examples: Sequence[Sequence[Example]],
        budget: CacheBudget,
        work_directory: Path,
        *,
        hidden_state_ids: Container[int] = (),
        is_packed: bool = True,
    ) -> None:
        self.engine = engine
        self.first_layer = first_layer
        self.is_packed = is_packed
        self._hidden_state_ids = hidden_state_ids
        self._store = TensorStore(engine.device, work_directory, budget.max_bytes)
        self._entries_by_step: dict[int, list[CacheEntry]] = defaultdict(list)
        for entry in plan_cache_entries(step_examples, budget):
            for step in entry.steps:
                self._entries_by_step[step].append(entry)
        self._step = 0

    @property
    def remaining_layers(self) -> range:
        """The layers that a forward pass still has to run."""
        return range(self.first_layer if self.is_packed else 0, self.engine.architecture.n_layers)

    def get_activations(self, step: int, examples: Sequence[Example]) -> list[BaseActivations]:
        """Return the activations of `examples`, which `step` uses. Entries that only earlier steps use are evicted."""
        for earlier_step in range(self._step, step):
            for entry in self._entries_by_step[earlier_step]:
                if entry.steps[-1] == earlier_step:
                    self._store.remove(entry)
        self._step = step
        example_ids = set(map(id, examples))
        activations: dict[int, BaseActivations] = {}
        for entry in self._entries_by_step[step]:
            if not example_ids.isdisjoint(map(id, entry.examples)):
                activations |= zip(map(id, entry.examples), self._load_entry(entry), strict=True)
        return [activations[id(example)] for example in examples]

    def close(self) -> None:
        """Delete all activations."""
        self._store.close()

    def _load_entry(self, entry: CacheEntry) -> list[BaseActivations]:
        tensors = self._store.get(entry)
        if tensors is None:
            tensors = self._store_chunk(entry.chunk)[entry]
        return [
            BaseActivations(**{field: tensors.get(_get_tensor_name(field, index)) for field in vars(BaseActivations())})
            for index in range(len(entry.examples))
        ]

    def _store_chunk(self, chunk: Sequence[CacheEntry]) -> dict[CacheEntry, dict[str, Tensor]]:
        """Compute the tensors of each entry of `chunk`, and store those that this or a later step uses."""
        activations = iter(self._compute_activations([example for entry in chunk for example in entry.examples]))
        entry_tensors = {}
        for entry in chunk:
            entry_tensors[entry] = {
                _get_tensor_name(field, index): tensor
                for index, base in enumerate(islice(activations, len(entry.examples)))
                for field, tensor in vars(base).items()
                if tensor is not None
            }
            if entry.steps[-1] >= self._step:
                self._store.put(entry, entry_tensors[entry], keep_on_device=len(entry.steps) == 1)
        return entry_tensors

    @torch.no_grad()
    def _compute_activations(self, chunk: Sequence[Example]) -> list[BaseActivations]:
        activations = self._compute_inputs(chunk) if self.is_packed else [BaseActivations()] * len(chunk)

        def run_base_model(indices: Sequence[int]) -> Tensor:
            rows = [row for index in indices for row in activations[index].build_rows(chunk[index])]
            return compute_scored_hidden_states(self.engine, rows, self.remaining_layers, {})

        def assign_field(field: str, indices: Sequence[int], values: Tensor) -> None:
            token_counts = [chunk[index].scored_token_count for index in indices]
            for index, example_values in zip(indices, values.split(token_counts), strict=True):
                activations[index] = replace(activations[index], **{field: example_values})

        reference_indices = [index for index, example in enumerate(chunk) if id(example) in self._hidden_state_ids]
        if indices := [index for index in reference_indices if not chunk[index].teacher_sequence]:
            assign_field("final_hidden_states", indices, run_base_model(indices))
        if indices := [index for index in reference_indices if chunk[index].teacher_sequence]:
            assign_field("final_hidden_states", indices, self._run_teachers([chunk[index] for index in indices]))
        if indices := [index for index, example in enumerate(chunk) if example.kind == "preferred"]:
            pairs = [chunk[index] for index in indices]
            logprobs = compute_target_logprobs(self.engine.lm_head, pairs, run_base_model(indices))
            assign_field("target_logprobs", indices, logprobs)
        return activations

    def _run_teachers(self, examples: Sequence[Example]) -> Tensor:
        """Return the base model's final hidden states at the scored positions of each `teacher_sequence`."""
        rows = [TrainingSequence(example.teacher_sequence or [], example.scored_lengths[0]) for example in examples]
        return compute_scored_hidden_states(self.engine, rows, range(self.engine.architecture.n_layers), {})

    def _compute_inputs(self, chunk: Sequence[Example]) -> list[BaseActivations]:
        """Return `prefix_kv` and `layer_input` for each example of `chunk`."""
        prefixes = [example.prefix for example in chunk if example.frozen_length]
        computed_kv = iter(compute_prefix_kv(self.engine, prefixes) if prefixes else ())
        prefix_kvs = [next(computed_kv) if example.frozen_length else None for example in chunk]
        if self.first_layer == 0:
            return [BaseActivations(prefix_kv) for prefix_kv in prefix_kvs]
        rows = [
            TrainingSequence(sequence, len(sequence) - example.frozen_length, prefix_kv)
            for example, prefix_kv in zip(chunk, prefix_kvs, strict=True)
            for sequence in example.sequences
        ]
        hidden_states = compute_scored_hidden_states(self.engine, rows, range(self.first_layer), {})
        layer_inputs = iter(hidden_states.split([row.scored_length for row in rows]))
        return [
            BaseActivations(
                prefix_kv=None if prefix_kv is None else prefix_kv[self.first_layer :],
                layer_input=torch.cat(list(islice(layer_inputs, len(example.sequences)))),
            )
            for example, prefix_kv in zip(chunk, prefix_kvs, strict=True)
        ]


def _get_tensor_name(field: str, example_index: int) -> str:
    """The examples of an entry share their `prefix_kv`."""
    return field if field == "prefix_kv" else f"{field}.{example_index}"
