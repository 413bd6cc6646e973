"""The packed backend: prefill and decoding without padding, with common prefixes computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headwise.edits.hook import Deltas
from headwise.engine.cuda_graphs import GraphDecoder, GraphPool
from headwise.engine.forward_pass import ForwardPass, copy_to_device
from headwise.engine.hook_points import ForwardOutput, HookPoint
from headwise.engine.kv_cache import KVCache
from headwise.engine.lm_head import LMHead
from headwise.engine.prompt_lookup import propose_draft
from headwise.engine.sampler import Sampler
from headwise.engine.scheduler import (
    UNLIMITED_TOKENS,
    Array,
    AttentionMetadata,
    PackedBatch,
    expand_ranges,
    split_into_stages,
)
from headwise.modeling.module_graph import ModuleGraph


@dataclass
class PackedBackend:
    """Runs sorted sequences under all of `variants` together."""

    module_graph: ModuleGraph
    lm_head: LMHead
    variants: Sequence[Deltas]
    max_batched_tokens: int
    slot_bytes: int
    graph_pool: GraphPool | None = None
    slot_budget: int = UNLIMITED_TOKENS
    """The KV cache slots, summed over layers, above which prompts wait for rows to finish in `generate`."""

    def __post_init__(self) -> None:
        self._all_layers = range(len(self.module_graph.layers))
        self.stages = split_into_stages(self.variants, len(self._all_layers))
        self.kv_cache = KVCache(self.module_graph.device)

    def estimate_costs(self, lengths: Array, shared_lengths: Array, decode_steps: int) -> Array:
        """The maximum number of KV cache slots, summed over layers, that each prompt adds to a batch."""
        slots_per_prompt_token = sum(len(stage.layers) * stage.branch_count for stage in self.stages)
        decode_slots = decode_steps * len(self.variants) * len(self._all_layers)
        return (lengths - shared_lengths) * slots_per_prompt_token + decode_slots

    def run_prefill(
        self,
        sequences: Sequence[list[int]],
        output_lengths: Array,
        layers: range,
        hook_points: Sequence[HookPoint],
        layer_inputs: Sequence[Tensor] | None,
    ) -> Iterator[ForwardOutput]:
        """Yield the outputs of `Engine.run_prefill` for one batch."""
        batch = PackedBatch(sequences, self.stages, 0)
        return self._prefill_batch(batch, output_lengths, layers, hook_points, layer_inputs, keep_cache=False)

    def generate(self, prompts: Sequence[list[int]], sampler: Sampler) -> None:
        """Decode until `sampler`, which stores the generated tokens, has no active rows.

        Whenever half of the running rows have finished, waiting prompts take over their slots.
        """
        decode_steps = sampler.sampling_params.max_new_tokens - 1
        is_continuous = self.supports_continuous_batching(decode_steps)
        batch = PackedBatch(prompts, self.stages, decode_steps, self.slot_budget if is_continuous else UNLIMITED_TOKENS)
        self._sample_first_tokens(batch, sampler, keep_cache=decode_steps > 0)
        while batch.has_waiting_prompts:
            rows = _get_running_rows(batch, sampler)
            min_row_count = len(rows) // 2
            while len(rows) > min_row_count:
                self._decode_step(batch, sampler, rows)
                rows = _get_running_rows(batch, sampler)
            self._admit_prompts(batch, sampler, rows)
        pool = self.graph_pool
        while len(rows := sampler.active_rows):
            if pool and pool.should_capture(self.kv_cache, len(rows), sampler.remaining_steps):
                self._finish_with_graphs(pool, batch, sampler)
            elif len(batch.lengths) == 1:
                self._decode_speculatively(batch, sampler)
            else:
                self._decode_step(batch, sampler, rows)

    def supports_continuous_batching(self, decode_steps: int) -> bool:
        """Whether `generate` keeps to `slot_budget` for any number of prompts. A CUDA graph needs fixed rows."""
        return decode_steps > 0 and self.graph_pool is None

    def _admit_prompts(self, batch: PackedBatch, sampler: Sampler, running_rows: Array) -> None:
        """Free the slots of finished rows, and prefill the waiting prompts that then fit."""
        for stage, slots in zip(self.stages, batch.release_slots(running_rows), strict=True):
            self.kv_cache.compact(stage.layers, copy_to_device(slots, self.module_graph.device))
        batch.admit_prompts(running_rows)
        if batch.admitted_prompts:
            self._sample_first_tokens(batch, sampler, keep_cache=True)

    def _sample_first_tokens(self, batch: PackedBatch, sampler: Sampler, keep_cache: bool) -> None:
        """Prefill the prompts that `batch` has just admitted, and sample a token for each of their rows."""
        logit_indices = np.empty(len(batch.lengths), np.int64)
        hidden_chunks = []
        offset = 0
        output_lengths = np.zeros(batch.prompt_count, np.int64)
        output_lengths[batch.admitted_prompts] = 1
        for output in self._prefill_batch(batch, output_lengths, self._all_layers, (), None, keep_cache):
            rows = output.edit_indices * batch.prompt_count + output.sequence_indices
            logit_indices[rows] = output.row_indices + offset
            hidden_chunks.append(output.hidden_states)
            offset += len(output.hidden_states)
        rows = batch.get_rows(batch.admitted_prompts)
        sampler.sample_next_tokens(self.lm_head.iter_logit_chunks(torch.cat(hidden_chunks)), logit_indices[rows], rows)

    def _decode_step(self, batch: PackedBatch, sampler: Sampler, rows: Array) -> None:
        """Compute the last sampled token of each of `rows`, and sample the next."""
        stage_metadata = batch.schedule_decode(rows, sampler.get_last_tokens(rows))
        _, logit_indices = batch.locate_tokens(stage_metadata, rows, batch.lengths[rows] - 1)
        hidden_states = self._run_decode_pass(batch, stage_metadata)
        sampler.sample_next_tokens(self.lm_head.iter_logit_chunks(hidden_states), logit_indices, rows)

    def _decode_speculatively(self, batch: PackedBatch, sampler: Sampler) -> None:
        """As `_decode_step` for a batch of one row, but the same pass also verifies a draft.

        `sampler` selects every token from the model's logits, so the draft changes only the number of passes.
        """
        token_ids = sampler.get_last_tokens(sampler.active_rows)
        history = np.concatenate([batch.token_ids[0, : batch.lengths[0]], token_ids])
        draft = propose_draft(history, sampler.remaining_steps - 1)
        stage_metadata = batch.schedule_single_row(np.concatenate([token_ids, draft]))
        logits = self.lm_head.compute_logits(self._run_decode_pass(batch, stage_metadata))
        for accepted_count, position_logits in enumerate(logits.split(1)):
            token_ids = sampler.sample_next_tokens([position_logits], np.zeros(1, np.int64))
            if not np.array_equal(token_ids, draft[accepted_count : accepted_count + 1]) or not len(token_ids):
                break
        batch.lengths[0] = len(history) + accepted_count

    def _finish_with_graphs(self, pool: GraphPool, batch: PackedBatch, sampler: Sampler) -> None:
        token_ids = sampler.get_last_tokens(sampler.active_rows)
        batch.reserve_slots(sampler.active_rows, sampler.remaining_steps)
        graph_decoder = GraphDecoder(pool, self.module_graph, self.variants, batch, self.kv_cache)
        while len(token_ids):
            hidden_states = graph_decoder.run_step(sampler.active_rows, token_ids)
            logit_chunks = self.lm_head.iter_logit_chunks(hidden_states)
            token_ids = sampler.sample_next_tokens(logit_chunks, np.arange(len(hidden_states)))

    def _run_decode_pass(self, batch: PackedBatch, stage_metadata: list[AttentionMetadata]) -> Tensor:
        """The last block's output for every token of the last stage, [token, hidden size]."""
        forward_pass = ForwardPass(self.module_graph, self.variants, batch, stage_metadata, self.kv_cache)
        return forward_pass.run(np.arange(len(stage_metadata[-1].slots)), self._all_layers)[0]

    def _prefill_batch(
        self,
        batch: PackedBatch,
        output_lengths: Array,
        layers: range,
        hook_points: Sequence[HookPoint],
        layer_inputs: Sequence[Tensor] | None,
        keep_cache: bool,
    ) -> Iterator[ForwardOutput]:
        """Chunked prefill. The KV cache is filled only if there are several passes or `keep_cache` is set."""
        output_lengths = np.tile(output_lengths, len(self.variants))
        rows, positions = expand_ranges(batch.lengths - output_lengths, output_lengths)
        passes = list(batch.schedule_prefill(UNLIMITED_TOKENS if torch.is_grad_enabled() else self.max_batched_tokens))
        kv_cache = None
        if batch.admitted_prompts.start:  # the cache holds earlier rows
            kv_cache = self.kv_cache
        elif keep_cache or len(passes) > 1:
            capacities = zip(self.stages, batch.slot_capacities, strict=True)
            slot_count = sum(len(stage.layers) * capacity for stage, capacity in capacities)
            kv_cache = self.kv_cache
            kv_cache.reset(slot_count * self.slot_bytes)
        if layer_inputs is not None:
            all_inputs = torch.cat(list(layer_inputs))
            input_offsets = np.cumsum(batch.lengths) - batch.lengths
        for stage_metadata in passes:
            present_indices, token_indices = batch.locate_tokens(stage_metadata, rows, positions)
            output_indices, inverse = np.unique(token_indices, return_inverse=True)
            layer_input = None
            if layer_inputs is not None:
                metadata = stage_metadata[0]
                layer_input = all_inputs[input_offsets[metadata.rows % batch.prompt_count] + metadata.positions]
            forward_pass = ForwardPass(self.module_graph, self.variants, batch, stage_metadata, kv_cache)
            hidden_states, activations = forward_pass.run(output_indices, layers, hook_points, layer_input)
            del forward_pass  # free its attention indices before the next pass
            if len(present_indices):
                edit_indices, sequence_indices = np.divmod(rows[present_indices], batch.prompt_count)
                yield ForwardOutput(
                    edit_indices, sequence_indices, positions[present_indices], inverse, hidden_states, activations
                )


def _get_running_rows(batch: PackedBatch, sampler: Sampler) -> Array:
    """The rows that are admitted and have not finished."""
    return sampler.active_rows[sampler.active_rows % batch.prompt_count < batch.admitted_prompts.stop]
