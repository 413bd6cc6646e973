"""The attention weights of some heads over a reply's tokens, and the reply's log-probabilities, from one pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from headwise import progress
from headwise.edits.heads import Head
from headwise.edits.hook import Deltas
from headwise.engine.attention import AttentionConfig, build_causal_mask
from headwise.engine.attention_patterns import MAX_WEIGHTS_PER_BATCH, build_observed_pass, observe_eager_weights
from headwise.engine.backends.padded import PaddedBackend
from headwise.engine.engine import Engine
from headwise.engine.forward_pass import copy_to_device
from headwise.engine.lm_head import require_finite
from headwise.engine.scheduler import Array, compute_common_prefix_lengths, expand_ranges, partition_by_cost

type AttentionCallback = Callable[[int, list[int], slice, Tensor], None]


def read_reply_attention(
    engine: Engine,
    pairs: Sequence[tuple[list[int], list[int]]],
    heads: Sequence[Head],
    deltas: Deltas,
    callback: AttentionCallback,
) -> list[Tensor]:
    """Return the log-probability of each reply token of `pairs`, which are the token ids of prompts and replies.

    `callback` gets a pair's index, the indices in `heads` of one layer's heads, a slice of the reply's tokens, and the
    weights [head, query, key] of the queries that predict those tokens, in float32 on the CPU. No reply may be empty.
    On the packed backend no other weights are stored, so memory is linear in a prompt's length.
    """
    sequences = [prompt_ids + reply_ids[:-1] for prompt_ids, reply_ids in pairs]
    engine.validate_prompt_lengths(sequences)
    reader = _AttentionReader(engine, sequences, np.array([len(ids) for _, ids in pairs]), heads, deltas, callback)
    logprobs: dict[int, Tensor] = {}
    with engine.lock, torch.no_grad(), progress.track_task("reading attention", len(pairs)) as advance:
        for indices in _split_into_batches(engine, sequences):
            is_packed = len(sequences[indices[0]]) <= engine.capabilities.max_packed_length
            hidden_states, row_indices = reader.run_packed(indices) if is_packed else reader.run_eager(*indices)
            target_ids = np.concatenate([pairs[index][1] for index in indices])
            values = engine.lm_head.compute_logprobs(
                hidden_states, copy_to_device(row_indices, engine.device), copy_to_device(target_ids, engine.device)
            )
            logprobs.update(zip(indices, values.cpu().split(reader.reply_lengths[indices].tolist()), strict=True))
            advance(len(indices))
    return [logprobs[index] for index in range(len(pairs))]


def _split_into_batches(engine: Engine, sequences: Sequence[list[int]]) -> list[list[int]]:
    """Return the indices of the sorted `sequences` of each forward pass. One that cannot be packed runs alone."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    max_length = engine.capabilities.max_packed_length
    batches = [[index] for index in order if len(sequences[index]) > max_length]
    order = [index for index in order if len(sequences[index]) <= max_length]
    if not order:
        return batches
    shared_lengths = compute_common_prefix_lengths([sequences[index] for index in order])
    costs = np.array([len(sequences[index]) for index in order]) - shared_lengths + 1
    # Each pass computes its shared prefix again, so a long prefix needs larger passes.
    token_budget = max(engine.get_max_batched_tokens(), 2 * int(shared_lengths.max()))
    return batches + [order[start:end] for start, end in partition_by_cost(costs, token_budget)]


@dataclass(frozen=True)
class _AttentionReader:
    """Its `run_` methods return the last block's output, and the row of each query that predicts a reply token."""

    engine: Engine
    sequences: Sequence[list[int]]
    reply_lengths: Array
    heads: Sequence[Head]
    deltas: Deltas
    callback: AttentionCallback

    def run_packed(self, indices: list[int]) -> tuple[Tensor, Array]:
        def send_layer(layer: int, slots: Tensor, query: Tensor, keys: Tensor, config: AttentionConfig) -> None:
            for index, row_slots in zip(indices, slots, strict=True):
                self._send_packed_rows(index, layer, row_slots[: len(self.sequences[index])], query, keys, config)

        rows = [self.sequences[index] for index in indices]
        forward_pass = build_observed_pass(self.engine, rows, list(self._indices_by_layer), self.deltas, send_layer)
        batch = forward_pass.batch
        reply_lengths = self.reply_lengths[indices]
        slots = batch.slot_tables[0][expand_ranges(batch.lengths - reply_lengths, reply_lengths)]
        output_indices, row_indices = np.unique(slots.astype(np.int64), return_inverse=True)
        return forward_pass.run(output_indices, range(self.engine.architecture.n_layers))[0], row_indices

    def run_eager(self, index: int) -> tuple[Tensor, Array]:
        sequence = self.sequences[index]
        reply_length = int(self.reply_lengths[index])

        def send_layer(layer: int, weights: Tensor) -> None:
            self._send_rows(index, layer, slice(0, reply_length), weights[0, self._get_heads(layer), -reply_length:])

        backend = PaddedBackend(self.engine.module_graph, [self.deltas])
        layers = range(self.engine.architecture.n_layers)
        with observe_eager_weights(self.engine, [sequence], list(self._indices_by_layer), send_layer):
            (output,) = backend.run_prefill([sequence], np.array([reply_length]), layers, (), None)
        return output.hidden_states, output.row_indices

    @cached_property
    def _indices_by_layer(self) -> dict[int, list[int]]:
        indices: dict[int, list[int]] = {}
        for index, head in enumerate(self.heads):
            indices.setdefault(head.layer, []).append(index)
        return indices

    def _get_heads(self, layer: int) -> list[int]:
        return [self.heads[index].head for index in self._indices_by_layer[layer]]

    def _send_packed_rows(
        self, index: int, layer: int, slots: Tensor, query: Tensor, keys: Tensor, config: AttentionConfig
    ) -> None:
        """Compute the weights of one sequence, whose tokens are at `slots`, in chunks of queries."""
        heads = torch.tensor(self._get_heads(layer), device=query.device)
        if config.sinks is not None:
            config = replace(config, sinks=config.sinks[heads])
        group_size = query.shape[1] // keys.shape[1]
        head_keys = keys[slots[:, None], heads // group_size].float()
        positions = torch.arange(len(slots) - int(self.reply_lengths[index]), len(slots), device=query.device)
        chunk_size = max(1, MAX_WEIGHTS_PER_BATCH // (len(heads) * len(slots)))
        for start in range(0, len(positions), chunk_size):
            rows = slice(start, start + chunk_size)
            scores = torch.einsum("qhd,khd->hqk", query[slots[positions[rows], None], heads].float(), head_keys)
            mask = build_causal_mask(positions[None, rows], len(slots), config.sliding_window)
            self._send_rows(index, layer, rows, config.compute_weights(scores[None], mask)[0])

    def _send_rows(self, index: int, layer: int, rows: slice, weights: Tensor) -> None:
        self.callback(index, self._indices_by_layer[layer], rows, require_finite(weights).float().cpu())
