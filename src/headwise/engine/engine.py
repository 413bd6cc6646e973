"""Splits requests into batches that fit in memory, and runs each on the packed or the padded backend."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwise import progress
from headwise.edits.hook import Deltas
from headwise.engine.backends.packed import PackedBackend
from headwise.engine.backends.padded import PaddedBackend
from headwise.engine.backends.validation import BackendValidator
from headwise.engine.cuda_graphs import GraphPool, are_cuda_graphs_enabled
from headwise.engine.fast_modules import install_fast_modules
from headwise.engine.hook_points import ForwardOutput, HookPoint
from headwise.engine.lm_head import LMHead, require_finite
from headwise.engine.memory import get_free_bytes, is_out_of_memory, trim_heap
from headwise.engine.sampler import Completion, Sampler
from headwise.engine.scheduler import Array, compute_common_prefix_lengths, partition_by_cost
from headwise.engine.streaming import ReplyStream
from headwise.errors import InputError
from headwise.modeling.architecture import ModelArchitecture
from headwise.modeling.cloning import is_dispatched
from headwise.modeling.module_graph import ModuleGraph
from headwise.modeling.quantization import QuantizedLinear, disable_input_quantization
from headwise.modeling.tokenizer import TokenizerWrapper
from headwise.options import SamplingParams

_logger = logging.getLogger("headwise")
_CONTEXT_LENGTH_FIELDS = "max_position_embeddings", "max_seq_len", "max_target_positions"
_CONTINUOUS_BATCH_FACTOR = 16  # the prompts of a batch, most of them waiting, may need this many slot budgets
_Backend = PackedBackend | PaddedBackend
_BatchFunction = Callable[[_Backend, Array, Array], None]  # takes a backend, its edit indices, and sequence indices


class Engine:
    """Runs token sequences on `hf_model`. It replaces modules of that model, so pass a clone of a user's model.

    `prepack` allows copying the weights into the layout of the CPU kernels.
    """

    def __init__(self, hf_model: Any, prepack: bool) -> None:
        self.architecture = architecture = ModelArchitecture(hf_model)
        self.parameter_count = _count_parameters(hf_model)
        self.lock = threading.RLock()  # the hooks on the model belong to one call at a time
        self._oom_backoff_factor = 1  # divides the batch size; doubles each time that the device runs out of memory
        try:
            with torch.no_grad(), disable_input_quantization(hf_model):
                validator = BackendValidator(architecture)
                if not is_dispatched(hf_model):
                    install_fast_modules(architecture.blocks, prepack, hf_model)
                self.module_graph = ModuleGraph(architecture)
                self.lm_head = LMHead(self.module_graph, prepack)
                self.capabilities = validator.detect_capabilities(self.module_graph, self.lm_head)
        except Exception as error:  # an unknown model family may raise any exception
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise architecture.make_unsupported_error(f"it does not run on token ids alone: {error!r:.160}") from error
        trim_heap()
        self.device = self.module_graph.device
        self.graph_pool: GraphPool | None = None
        if self.device.type == "cuda" and are_cuda_graphs_enabled() and not architecture.quantization:
            self.graph_pool = GraphPool(self.device, self.parameter_count // architecture.n_layers)
        context_lengths = (getattr(architecture.config, name, None) for name in _CONTEXT_LENGTH_FIELDS)
        self.max_model_len: int | None = next(filter(None, context_lengths), None)
        if reason := self.capabilities.fallback_reason:
            _logger.warning("%s runs on the slower, padded backend: %s", architecture.name, reason)

    def validate_prompt_lengths(self, prompt_token_ids: Sequence[list[int]], max_new_tokens: int = 0) -> None:
        """Raise InputError if a prompt plus `max_new_tokens` exceeds `max_model_len`."""
        if self.max_model_len is None:
            return
        decode_length = max(max_new_tokens - 1, 0)  # the last generated token is never an input
        for prompt_number, token_ids in enumerate(prompt_token_ids, 1):
            if len(token_ids) + decode_length > self.max_model_len:
                generation_clause = f" and {max_new_tokens:,} more to generate" if max_new_tokens else ""
                raise InputError(
                    f"prompt {prompt_number} has {len(token_ids):,} tokens{generation_clause}, "
                    f"but the context length of {self.architecture.name} is {self.max_model_len:,}"
                )

    def generate(
        self,
        prompts: Sequence[list[int]],
        variants: Sequence[Deltas],
        tokenizer: TokenizerWrapper,
        sampling_params: SamplingParams,
        reply_stream: ReplyStream | None = None,
    ) -> list[list[str]]:
        """The generated texts, [variant][prompt]. `reply_stream` requires one prompt and one variant."""
        return self._generate(prompts, variants, tokenizer, sampling_params, Sampler.get_texts, reply_stream)

    def generate_completions(
        self,
        prompts: Sequence[list[int]],
        variants: Sequence[Deltas],
        tokenizer: TokenizerWrapper,
        sampling_params: SamplingParams,
    ) -> list[list[Completion]]:
        """As `generate`, but also returns whether `max_new_tokens` truncated each text."""
        return self._generate(prompts, variants, tokenizer, sampling_params, Sampler.get_completions)

    def generate_ids(
        self,
        prompts: Sequence[list[int]],
        variants: Sequence[Deltas],
        tokenizer: TokenizerWrapper,
        sampling_params: SamplingParams,
    ) -> list[list[list[int]]]:
        """As `generate`, but returns token ids. They include those of a stop string, but not the EOS token."""
        return self._generate(prompts, variants, tokenizer, sampling_params, Sampler.get_token_ids)

    def _generate(
        self,
        prompts: Sequence[list[int]],
        variants: Sequence[Deltas],
        tokenizer: TokenizerWrapper,
        sampling_params: SamplingParams,
        get_outputs: Callable[[Sampler], list[Any]],
        reply_stream: ReplyStream | None = None,
    ) -> list[list[Any]]:
        self.validate_prompt_lengths(prompts, sampling_params.max_new_tokens)
        self.validate_banned_tokens(sampling_params.banned)
        if reply_stream:
            reply_stream.send_prompt(prompts[0])
        outputs = np.empty((len(variants), len(prompts)), object)

        def generate_batch(backend: _Backend, edit_indices: Array, prompt_indices: Array) -> None:
            batch_prompts = [prompts[index] for index in prompt_indices]
            sampler = Sampler(tokenizer, sampling_params, batch_prompts, len(edit_indices), reply_stream)
            backend.generate(batch_prompts, sampler)
            batch_outputs = np.fromiter(get_outputs(sampler), object)
            outputs[edit_indices[:, None], prompt_indices] = batch_outputs.reshape(len(edit_indices), -1)

        with torch.no_grad():
            self._run_batches("generating", prompts, variants, sampling_params.max_new_tokens - 1, generate_batch)
        return outputs.tolist()

    def validate_banned_tokens(self, token_ids: Sequence[int]) -> None:
        vocab_size = self.lm_head.vocab_size
        for token_id in token_ids:
            if not isinstance(token_id, int | np.integer) or token_id >= vocab_size:
                raise InputError(
                    f"cannot ban {token_id!r}: the token ids of {self.architecture.name} are 0 to {vocab_size - 1:,}"
                )
        if len(set(token_ids)) == vocab_size:
            raise InputError("cannot ban every token")

    def run_prefill(
        self,
        sequences: Sequence[list[int]],
        output_lengths: Sequence[int],
        variants: Sequence[Deltas],
        callback: Callable[[ForwardOutput], None],
        *,
        hook_points: Sequence[HookPoint] = (),
        layers: range | None = None,
        layer_inputs: Sequence[Tensor] | None = None,
        gradients: bool = False,
    ) -> None:
        """Call `callback` with the hidden states of the last `output_lengths[i]` positions of each `sequences[i]`.

        The outputs under all `variants` arrive in batches, in any order; after an out-of-memory error, a position may
        arrive twice. `hook_points` requires a single variant. If `layers` starts after layer 0, then `layer_inputs`
        holds its input, as one [position, hidden size] for each sequence.
        """
        self.validate_prompt_lengths(sequences)
        length_array = np.array(output_lengths, np.int64)
        layer_range = layers or range(self.architecture.n_layers)

        def prefill_batch(backend: _Backend, edit_indices: Array, sequence_indices: Array) -> None:
            batch_sequences = [sequences[index] for index in sequence_indices]
            batch_inputs = layer_inputs and [layer_inputs[index] for index in sequence_indices]
            outputs = backend.run_prefill(
                batch_sequences, length_array[sequence_indices], layer_range, hook_points, batch_inputs
            )
            for output in outputs:
                reindexed_output = replace(
                    output,
                    edit_indices=edit_indices[output.edit_indices],
                    sequence_indices=sequence_indices[output.sequence_indices],
                )
                callback(reindexed_output)

        with torch.set_grad_enabled(gradients):
            self._run_batches("processing prompts", sequences, variants, 0, prefill_batch)

    def compute_hidden_states(
        self,
        sequences: Sequence[list[int]],
        output_lengths: Sequence[int],
        layers: range,
        layer_inputs: Sequence[Tensor] | None = None,
        deltas: Deltas | None = None,
    ) -> Tensor:
        """The outputs of `run_prefill` under `deltas`, concatenated in order as [token, hidden size]."""
        offsets = np.cumsum(output_lengths) - [len(sequence) for sequence in sequences]
        hidden_size = self.architecture.hidden_size
        if layers.stop == self.architecture.n_layers:
            hidden_size = self.module_graph.final_hidden_size
        hidden_states = torch.empty(sum(output_lengths), hidden_size, dtype=self.module_graph.dtype, device=self.device)

        def store_output(output: ForwardOutput) -> None:
            token_indices = offsets[output.sequence_indices] + output.positions
            hidden_states[token_indices] = output.hidden_states[output.row_indices]

        self.run_prefill(
            sequences, output_lengths, [deltas or {}], store_output, layers=layers, layer_inputs=layer_inputs
        )
        return require_finite(hidden_states)

    def _run_batches(
        self,
        progress_label: str,
        sequences: Sequence[list[int]],
        variants: Sequence[Deltas],
        decode_steps: int,
        run_batch: _BatchFunction,
    ) -> None:
        """Call `run_batch` until it has covered every sequence under every variant."""
        order = np.array(sorted(range(len(sequences)), key=sequences.__getitem__), np.int64)
        lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        is_packable = lengths[order] + decode_steps <= self.capabilities.max_packed_length
        groups = chain(
            self._iter_packed_groups(order[is_packable], lengths, variants, decode_steps),
            self._iter_padded_groups(order[~is_packable], lengths, variants, decode_steps),
        )
        with self.lock, progress.track_task(progress_label, len(sequences) * len(variants)) as advance:
            for backend, edit_indices, sequence_indices in groups:
                shared_lengths = compute_common_prefix_lengths([sequences[index] for index in sequence_indices])
                costs = backend.estimate_costs(lengths[sequence_indices], shared_lengths, decode_steps) + 1
                batch_budget = self.compute_slot_budget(decode_steps)
                if isinstance(backend, PackedBackend) and backend.supports_continuous_batching(decode_steps):
                    backend.slot_budget = batch_budget
                    batch_budget *= _CONTINUOUS_BATCH_FACTOR
                pending_ranges = partition_by_cost(costs, batch_budget)
                while pending_ranges:
                    start, end = pending_ranges.pop(0)
                    if self._try_batch(run_batch, backend, edit_indices, sequence_indices[start:end]):
                        advance((end - start) * len(edit_indices))
                        continue
                    reduced_budget = min(self.compute_slot_budget(decode_steps), costs[start:end].sum() / 2)
                    retry_ranges = partition_by_cost(costs[start:], reduced_budget)
                    pending_ranges = [(start + first, start + last) for first, last in retry_ranges]

    def _iter_packed_groups(
        self, sequence_indices: Array, lengths: Array, variants: Sequence[Deltas], decode_steps: int
    ) -> Iterator[tuple[_Backend, Array, Array]]:
        """Yield a backend, its edit indices and `sequence_indices` for each group of `variants`."""
        if not len(sequence_indices) or not variants:
            return
        # Under all edits of a group, the longest sequence must fit in memory and in a few forward passes.
        max_length = lengths[sequence_indices].max() + decode_steps
        max_batched_tokens = self.get_max_batched_tokens()
        memory_limit = self.compute_slot_budget(decode_steps) // (max_length * self.architecture.n_layers) * 2
        group_size = max(1, min(memory_limit, 16 * max_batched_tokens // max_length))
        for edit_indices in np.array_split(np.arange(len(variants)), -(-len(variants) // group_size)):
            backend = PackedBackend(
                self.module_graph,
                self.lm_head,
                [variants[index] for index in edit_indices.tolist()],
                max_batched_tokens,
                self.capabilities.slot_bytes,
                self.graph_pool,
            )
            yield backend, edit_indices, sequence_indices

    def _iter_padded_groups(
        self, sequence_indices: Array, lengths: Array, variants: Sequence[Deltas], decode_steps: int
    ) -> Iterator[tuple[_Backend, Array, Array]]:
        """Yield a backend, its single edit index and a group of `sequence_indices` that can be padded together."""
        sequence_indices = sequence_indices[np.argsort(lengths[sequence_indices], kind="stable")]
        padding_limit = np.inf
        if self.capabilities.is_padding_sensitive:
            padding_limit = 0
        elif decode_steps:
            padding_limit = self.capabilities.left_padding_limit
        # A sequence whose output padding would change is batched only with sequences of the same length.
        group_keys = np.where(lengths[sequence_indices] + decode_steps < padding_limit, 0, lengths[sequence_indices])
        uses_hf_cache = self.capabilities.supports_hf_cache and decode_steps > 0
        for edit_index, variant in enumerate(variants):
            backend = PaddedBackend(self.module_graph, [variant], None if uses_hf_cache else self.lm_head)
            for group_key in np.unique(group_keys):
                yield backend, np.array([edit_index]), sequence_indices[group_keys == group_key]

    def _try_batch(
        self, run_batch: _BatchFunction, backend: _Backend, edit_indices: Array, sequence_indices: Array
    ) -> bool:
        """Call `run_batch`. Returns False, and reduces later batches, if it ran out of memory and can be retried."""
        try:
            start_time = time.monotonic()
            run_batch(backend, edit_indices, sequence_indices)
            # After a short batch or a training step, the next one would spend most of its time on page faults.
            if time.monotonic() - start_time > 1 and not torch.is_grad_enabled():
                trim_heap()
            return True
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or len(sequence_indices) == 1 or torch.is_grad_enabled():
                raise
        self._oom_backoff_factor *= 2
        if isinstance(backend, PackedBackend):
            backend.kv_cache.reset(0)
            backend.max_batched_tokens = self.get_max_batched_tokens()
        return False

    def get_max_batched_tokens(self) -> int:
        """The token count of one forward pass: small enough for a CPU's cache, or enough to hide a GPU's launches."""
        token_count = 1 << 10 if self.device.type == "cpu" else 1 << 15
        return max(64, token_count // self._oom_backoff_factor)

    def compute_slot_budget(self, decode_steps: int) -> int:
        """The number of KV cache slots, summed over layers, that one batch may use."""
        if self.device.type == "cuda":
            usable_bytes = 0.6 * get_free_bytes(self.device)
        else:
            weight_bytes = self.parameter_count * self.module_graph.dtype.itemsize
            usable_bytes = min(0.25 * weight_bytes + 2e8, 0.5 * get_free_bytes(self.device))
        slot_count = usable_bytes / self.capabilities.slot_bytes / self._oom_backoff_factor
        pass_count = 64 if decode_steps else 8  # only decoding gains from many rows; a few already fill a prefill pass
        max_slot_count = self.get_max_batched_tokens() * self.architecture.n_layers * pass_count
        return max(1, int(min(slot_count, max_slot_count)))


def _count_parameters(hf_model: Any) -> int:
    """Includes the weights of quantized layers, which are not `nn.Parameter`s."""
    quantized_layers = (module for module in hf_model.modules() if isinstance(module, QuantizedLinear))
    quantized_count = sum(layer.in_features * layer.out_features for layer in quantized_layers)
    return sum(parameter.numel() for parameter in hf_model.parameters()) + quantized_count
