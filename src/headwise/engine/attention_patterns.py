"""Attention weights. On the packed backend, only the requested queries' rows are computed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwise.edits.hook import Deltas
from headwise.engine.attention import AttentionConfig, build_causal_mask
from headwise.engine.backends.padded import PaddedBackend
from headwise.engine.engine import Engine
from headwise.engine.forward_pass import ForwardPass, copy_to_device
from headwise.engine.lm_head import require_finite
from headwise.engine.scheduler import UNLIMITED_TOKENS, Array, PackedBatch, split_into_stages

MAX_WEIGHTS_PER_BATCH = 1 << 22
_Callback = Callable[[int, Tensor], None]  # takes a layer and its weights


def read_patterns(
    engine: Engine,
    sequences: Sequence[list[int]],
    layers: Sequence[int],
    deltas: Deltas,
    callback: Callable[[Array, int, Tensor], None],
    query_positions: Sequence[Sequence[int]] | None = None,
) -> None:
    """Call `callback` with the indices of some sequences of one length, a layer, and its float32 weights on the CPU.

    The weights are [sequence, head, query, key]. The queries of sequence `i` are those at `query_positions[i]`, or all.
    """
    engine.validate_prompt_lengths(sequences)

    def send_weights(indices: Array, layer: int, weights: Tensor) -> None:
        if weights.shape[1] != engine.architecture.head_counts[layer]:
            raise engine.architecture.make_unsupported_error("its attention does not have one pattern for each head")
        callback(indices, layer, require_finite(weights).float().cpu())

    groups: dict[tuple[int, tuple[int, ...]], list[int]] = {}
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        length = len(sequences[index])
        positions = tuple(query_positions[index] if query_positions else range(length))
        groups.setdefault((length, positions), []).append(index)
    for (length, positions), group in groups.items():
        is_packed = length <= engine.capabilities.max_packed_length
        read_weights = _read_packed_weights if is_packed else _read_eager_weights
        weight_count = engine.architecture.n_heads * length * (len(positions) if is_packed else length)
        batch_size = max(1, min(engine.get_max_batched_tokens() // length, MAX_WEIGHTS_PER_BATCH // weight_count))
        for indices in np.array_split(group, -(-len(group) // batch_size)):
            rows = [sequences[index] for index in indices.tolist()]
            with engine.lock, torch.no_grad():
                read_weights(engine, rows, list(positions), layers, deltas, partial(send_weights, indices))


def build_observed_pass(
    engine: Engine,
    rows: list[list[int]],
    layers: Sequence[int],
    deltas: Deltas,
    observe: Callable[[int, Tensor, Tensor, Tensor, AttentionConfig], None],
) -> ForwardPass:
    """Return a pass over the sorted `rows`. In each of `layers` it calls `observe(layer, slots, query, keys, config)`.

    `slots` is [row, position]. In a single prefill pass, a token's slot is its index in `query` and `keys`.
    """
    batch = PackedBatch(rows, split_into_stages([deltas], engine.architecture.n_layers), 0)
    slots = copy_to_device(batch.slot_tables[0], engine.device)

    class ObservedPass(ForwardPass):
        def attend(self, query: Tensor, keys: Tensor, values: Tensor, config: AttentionConfig) -> Tensor:
            if self.layer in layers:
                observe(self.layer, slots, query, keys, config)
            return super().attend(query, keys, values, config)

    return ObservedPass(engine.module_graph, [deltas], batch, next(batch.schedule_prefill(UNLIMITED_TOKENS)), None)


@contextmanager
def observe_eager_weights(
    engine: Engine, rows: list[list[int]], layers: Sequence[int], callback: _Callback
) -> Iterator[None]:
    """Send the weights of `layers` to `callback` while the padded backend runs `rows`, which are of one length."""
    length = len(rows[0])

    def send_output(layer: int, _: Any, __: Any, outputs: Any) -> None:
        shape = (len(rows), engine.architecture.head_counts[layer], length, length)
        weights = next((output for output in outputs[1:] if getattr(output, "shape", None) == shape), None)
        if weights is None:
            raise engine.architecture.make_unsupported_error("its attention does not return its weights")
        callback(layer, weights)

    with ExitStack() as hooks:
        for layer in layers:
            attention = engine.module_graph.layers[layer].attention
            hooks.enter_context(attention.register_forward_hook(partial(send_output, layer)))
        yield


def _read_packed_weights(
    engine: Engine,
    rows: list[list[int]],
    positions: list[int],
    layers: Sequence[int],
    deltas: Deltas,
    callback: _Callback,
) -> None:
    """`rows` are sorted and of one length."""
    query_positions = torch.tensor([positions], device=engine.device)

    def send_layer(layer: int, slots: Tensor, query: Tensor, keys: Tensor, config: AttentionConfig) -> None:
        queries = query[slots[:, positions]].unflatten(2, (keys.shape[1], -1))
        scores = torch.einsum("bqhgd,bkhd->bhgqk", queries.float(), keys[slots].float()).flatten(1, 2)
        mask = build_causal_mask(query_positions, slots.shape[1], config.sliding_window)
        callback(layer, config.compute_weights(scores, mask))

    build_observed_pass(engine, rows, layers, deltas, send_layer).run(np.zeros(1, np.int64), range(max(layers) + 1))


def _read_eager_weights(
    engine: Engine,
    rows: list[list[int]],
    positions: list[int],
    layers: Sequence[int],
    deltas: Deltas,
    callback: _Callback,
) -> None:
    """The model's own eager attention computes every query's weights, as in any other call on the padded backend."""
    with observe_eager_weights(engine, rows, layers, lambda layer, weights: callback(layer, weights[:, :, positions])):
        backend = PaddedBackend(engine.module_graph, [deltas])
        next(backend.run_prefill(rows, np.ones(len(rows), int), range(max(layers) + 1), (), None))
