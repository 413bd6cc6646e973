"""The base model's hidden states on a shard, kept in memory so that later edits compute only the layers they change."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from headwise.edits.hook import Deltas
from headwise.engine.engine import Engine
from headwise.interpretability.likelihood import ScoredSequence
from headwise.io import storage

_MAX_CACHE_BYTES = 1 << 29


class ShardStates:
    """Computes the last block's output at the positions that predict the scored tokens of `sequences`."""

    def __init__(self, engine: Engine, sequences: Sequence[ScoredSequence]) -> None:
        self._engine = engine
        self._input_ids = [context_ids + scored_ids[:-1] for context_ids, scored_ids in sequences]
        self._input_lengths = [len(token_ids) for token_ids in self._input_ids]
        self._scored_lengths = [len(scored_ids) for _, scored_ids in sequences]
        self._layer_inputs: dict[int, Sequence[Tensor]] = {}  # of the base model, by layer and sequence
        self._base_states: Tensor | None = None

    @property
    def byte_count(self) -> int:
        input_bytes = sum(states.nbytes for inputs in self._layer_inputs.values() for states in inputs)
        return input_bytes + (0 if self._base_states is None else self._base_states.nbytes)

    def compute_final_states(self, variants: Sequence[Deltas]) -> list[Tensor]:
        """Return [scored token, hidden size] for each of `variants`. The tensors must not be modified."""
        if max(self._input_lengths) <= self._engine.capabilities.max_packed_length:
            for layer in sorted({min(deltas) for deltas in variants if deltas}):
                self._store_layer_input(layer)
        return [self._run_upper_layers(deltas) if deltas else self._compute_base_states() for deltas in variants]

    def _find_start_layer(self, layer: int) -> int:
        """Return the highest layer up to `layer` whose input is stored, or 0."""
        return max((stored_layer for stored_layer in self._layer_inputs if stored_layer <= layer), default=0)

    def _store_layer_input(self, layer: int) -> None:
        start_layer = self._find_start_layer(layer)
        if start_layer == layer:
            return
        states = self._engine.compute_hidden_states(
            self._input_ids, self._input_lengths, range(start_layer, layer), self._layer_inputs.get(start_layer)
        )
        self._layer_inputs[layer] = states.split(self._input_lengths)

    def _compute_base_states(self) -> Tensor:
        if self._base_states is None:
            self._base_states = self._run_upper_layers({})
        return self._base_states

    def _run_upper_layers(self, deltas: Deltas) -> Tensor:
        layer_count = self._engine.architecture.n_layers
        start_layer = self._find_start_layer(min(deltas, default=layer_count))
        layer_inputs = self._layer_inputs.get(start_layer)
        return self._engine.compute_hidden_states(
            self._input_ids, self._scored_lengths, range(start_layer, layer_count), layer_inputs, deltas
        )


class HiddenStateCache:
    """The `ShardStates` of one run. The least recently used are evicted above `_MAX_CACHE_BYTES`."""

    def __init__(self) -> None:
        self._shards: dict[tuple[Engine, str], ShardStates] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return HiddenStateCache, ()  # a Ray worker gets an empty cache

    def compute_final_states(
        self, engine: Engine, sequences: Sequence[ScoredSequence], variants: Sequence[Deltas]
    ) -> list[Tensor]:
        """As `ShardStates.compute_final_states`, reusing the states of earlier calls with the same `sequences`."""
        key = engine, storage.compute_digest(sequences)
        shard = self._shards.pop(key, None) or ShardStates(engine, sequences)
        states = shard.compute_final_states(variants)
        self._shards[key] = shard
        byte_count = sum(shard.byte_count for shard in self._shards.values())
        while byte_count > _MAX_CACHE_BYTES:
            byte_count -= self._shards.pop(next(iter(self._shards))).byte_count
        return states
