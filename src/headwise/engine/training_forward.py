"""Forward passes for training, in which a sequence may have a frozen prefix with precomputed keys and values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from headwise.edits.hook import Deltas, hook_projection
from headwise.engine.engine import Engine
from headwise.engine.forward_pass import ForwardPass, copy_to_device
from headwise.engine.hook_points import ForwardOutput
from headwise.engine.scheduler import (
    UNLIMITED_TOKENS,
    Array,
    AttentionMetadata,
    PackedBatch,
    expand_ranges,
    split_into_stages,
)

_FROZEN_TOKEN_OFFSET = 1 << 40  # added to a frozen token's id, so that it never shares a slot with a computed token
_MAX_FLOAT16 = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class TrainingSequence:
    """A sequence whose last `scored_length` positions are scored, with optional precomputed activations."""

    token_ids: list[int]
    scored_length: int
    prefix_kv: Tensor | None = None  # of the frozen tokens, from `compute_prefix_kv`, for the layers that will run
    layer_input: Tensor | None = None  # [position, hidden size]: the other tokens' input to the first of those layers

    @property
    def frozen_length(self) -> int:
        return 0 if self.prefix_kv is None else self.prefix_kv.shape[1]


def compute_prefix_kv(engine: Engine, prefixes: Sequence[list[int]]) -> list[Tensor]:
    """The base model's keys and values of each of `prefixes`, concatenated as [layer, position, feature] in float16."""
    layer_kvs: list[Tensor] = []

    def record_kv(_: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        kv = torch.hstack([keys.flatten(1), values.flatten(1)])
        layer_kvs.append(kv.clamp_(-_MAX_FLOAT16, _MAX_FLOAT16).half())
        return keys, values

    batch, batch_rows = _pack_sequences(engine, prefixes)
    stage_metadata = next(batch.schedule_prefill(UNLIMITED_TOKENS))
    with engine.lock, torch.no_grad():
        forward_pass = ForwardPass(engine.module_graph, [{}], batch, stage_metadata, update_kv=record_kv)
        forward_pass.run(np.zeros(1, np.int64), range(engine.architecture.n_layers))
    feature_count = max(kv.shape[1] for kv in layer_kvs)
    slot_kvs = torch.stack([F.pad(kv, (0, feature_count - kv.shape[1])) for kv in layer_kvs])
    slot_table = copy_to_device(batch.slot_tables[0].astype(np.int64), engine.device)
    prefix_slots = (slot_table[row, : len(prefix)] for row, prefix in zip(batch_rows.tolist(), prefixes, strict=True))
    return [slot_kvs.index_select(1, slots) for slots in prefix_slots]


def compute_scored_hidden_states(
    engine: Engine, sequences: Sequence[TrainingSequence], layers: range, deltas: Deltas, checkpointing: bool = False
) -> Tensor:
    """The output of `layers` at the scored positions of `sequences`, concatenated as [token, hidden size].

    It has gradients if they are enabled. Sequences that exceed `max_packed_length` must have no precomputed
    activations: the padded backend runs them from the first layer. With `checkpointing`, only each layer's input is
    saved, and the backward pass recomputes the layer.
    """
    checkpointing = checkpointing and torch.is_grad_enabled()
    if max(len(sequence.token_ids) for sequence in sequences) > engine.capabilities.max_packed_length:
        if checkpointing:
            with _checkpoint_blocks(engine, deltas):
                return _compute_without_cache(engine, sequences, layers, {})
        return _compute_without_cache(engine, sequences, layers, deltas)
    batch, batch_rows = _pack_sequences(engine, [_mark_frozen_tokens(sequence) for sequence in sequences])
    batch.token_ids %= _FROZEN_TOKEN_OFFSET
    row_sequences = [sequences[index] for index in np.argsort(batch_rows)]
    (full_metadata,) = next(batch.schedule_prefill(UNLIMITED_TOKENS))
    segment_rows = full_metadata.rows[np.cumsum(full_metadata.query_lengths) - full_metadata.query_lengths]
    frozen_lengths = np.array([sequence.frozen_length for sequence in row_sequences])
    metadata, frozen_slots = _drop_frozen_tokens(full_metadata, segment_rows, frozen_lengths)

    # A row contributes only the positions that it does not share with the previous row.
    prefix_kvs = []
    layer_inputs = []
    for row, start_position in zip(segment_rows, full_metadata.start_positions, strict=True):
        sequence = row_sequences[row]
        if sequence.prefix_kv is not None:
            prefix_kvs.append(sequence.prefix_kv[:, start_position:])
        if sequence.layer_input is not None:
            layer_inputs.append(sequence.layer_input[max(0, start_position - sequence.frozen_length) :])
    slot_order = copy_to_device(np.argsort(np.concatenate([frozen_slots, metadata.slots])), engine.device)
    update_kv = partial(_merge_prefix_kv, prefix_kvs, slot_order, layers.start) if prefix_kvs else None

    scored_lengths = np.array([sequence.scored_length for sequence in sequences])
    sequence_indices, positions = expand_ranges(batch.lengths[batch_rows] - scored_lengths, scored_lengths)
    _, token_indices = batch.locate_tokens([metadata], batch_rows[sequence_indices], positions)
    output_indices, inverse = np.unique(token_indices, return_inverse=True)
    forward_pass = ForwardPass(engine.module_graph, [deltas], batch, [metadata], update_kv=update_kv)

    def run_layers(layer_range: range, layer_input: Tensor | None) -> Tensor:
        indices = output_indices if layer_range.stop == layers.stop else np.arange(len(metadata.slots))
        with engine.lock:
            return forward_pass.run(indices, layer_range, layer_input=layer_input)[0]

    hidden_states = torch.cat(layer_inputs) if layer_inputs else None
    if checkpointing:
        for layer in layers:
            hidden_states = checkpoint(run_layers, range(layer, layer + 1), hidden_states, use_reentrant=False)
    else:
        hidden_states = run_layers(layers, hidden_states)
    assert hidden_states is not None
    return hidden_states.index_select(0, copy_to_device(inverse, engine.device))


def _pack_sequences(engine: Engine, sequences: Sequence[list[int]]) -> tuple[PackedBatch, Array]:
    """A batch of `sequences`, sorted so that common prefixes are adjacent, and the row of each sequence in it."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    batch = PackedBatch([sequences[index] for index in order], split_into_stages([{}], engine.architecture.n_layers), 0)
    return batch, np.argsort(order)


def _mark_frozen_tokens(sequence: TrainingSequence) -> list[int]:
    frozen_ids = [token_id + _FROZEN_TOKEN_OFFSET for token_id in sequence.token_ids[: sequence.frozen_length]]
    return frozen_ids + sequence.token_ids[sequence.frozen_length :]


def _drop_frozen_tokens(
    metadata: AttentionMetadata, segment_rows: Array, frozen_lengths: Array
) -> tuple[AttentionMetadata, Array]:
    """`metadata` without the first `frozen_lengths[row]` positions of each row, and the slots of those positions."""
    is_computed = metadata.positions >= frozen_lengths[metadata.rows]
    start_positions = np.maximum(metadata.start_positions, frozen_lengths[segment_rows])
    computed_metadata = replace(
        metadata,
        start_positions=start_positions,
        query_lengths=metadata.start_positions + metadata.query_lengths - start_positions,
        rows=metadata.rows[is_computed],
        positions=metadata.positions[is_computed],
        slots=metadata.slots[is_computed],
        branch_token_counts=[int(is_computed.sum())],
    )
    return computed_metadata, metadata.slots[~is_computed]


def _merge_prefix_kv(
    prefix_kvs: list[Tensor], slot_order: Tensor, first_layer: int, layer: int, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    """A `KVUpdate`. `slot_order` sorts the frozen tokens, followed by the computed ones, into their slots."""
    frozen_kv = torch.cat([prefix_kv[layer - first_layer] for prefix_kv in prefix_kvs]).to(keys)

    def merge_states(states: Tensor, first_feature: int) -> Tensor:
        frozen_states = frozen_kv[:, first_feature : first_feature + states[0].numel()].unflatten(1, states.shape[1:])
        return torch.cat([frozen_states, states]).index_select(0, slot_order)

    return merge_states(keys, 0), merge_states(values, keys[0].numel())


@contextmanager
def _checkpoint_blocks(engine: Engine, deltas: Deltas) -> Iterator[None]:
    """Checkpoint every block for the padded backend. Each applies its own delta, so that its recomputation does too."""

    def run_block(layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as hooks:
            if layer in deltas:
                hooks.enter_context(hook_projection(engine.module_graph.layers[layer].projection, [deltas[layer]]))
            return forward(*args, **kwargs)

    with engine.lock, ExitStack() as patches:
        for layer, block in enumerate(engine.architecture.blocks):
            if "forward" in vars(block):  # accelerate stores its hooks there
                patches.callback(setattr, block, "forward", block.forward)
            else:
                patches.callback(delattr, block, "forward")
            block.forward = partial(checkpoint, partial(run_block, layer, block.forward), use_reentrant=False)
        yield


def _compute_without_cache(
    engine: Engine, sequences: Sequence[TrainingSequence], layers: range, deltas: Deltas
) -> Tensor:
    outputs: list[ForwardOutput] = []
    engine.run_prefill(
        [sequence.token_ids for sequence in sequences],
        [sequence.scored_length for sequence in sequences],
        [deltas],
        outputs.append,
        layers=range(layers.stop),
        gradients=torch.is_grad_enabled(),
    )
    sort_keys = np.concatenate([np.stack([output.positions, output.sequence_indices]) for output in outputs], axis=1)
    return torch.cat([output.hidden_states[output.row_indices] for output in outputs])[np.lexsort(sort_keys)]
