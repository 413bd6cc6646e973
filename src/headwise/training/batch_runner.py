"""The forward and backward passes of a training step, in micro-batches that fit in memory."""

import logging
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headwise.engine.memory import get_free_bytes, is_out_of_memory
from headwise.engine.scheduler import compute_common_prefix_lengths, partition_by_cost
from headwise.engine.training_forward import compute_scored_hidden_states
from headwise.training.activation_cache import ActivationCache
from headwise.training.config import ResolvedConfig
from headwise.training.examples import Example, Objective
from headwise.training.head_lora import EditParameters
from headwise.training.losses import compute_losses, needs_base_hidden_states

_logger = logging.getLogger("headwise")
_SAVED_VECTORS_PER_LAYER = 20  # autograd saves about this many vectors of the hidden size for a token
_CPU_MICRO_BATCH_BYTES = 1_500_000_000  # a constant, so that the result does not depend on the free memory
_MAX_FREE_MEMORY_FRACTION = 0.6


class BatchItem(NamedTuple):
    objective: Objective
    example: Example


class BatchRunner:
    """Computes the losses of examples under `parameters`. After an out-of-memory error, it uses less and retries."""

    def __init__(
        self, cache: ActivationCache, parameters: EditParameters, config: ResolvedConfig, examples: Sequence[Example]
    ) -> None:
        """`examples` are all that will be run. The longest decides whether to use gradient checkpointing."""
        self.engine = cache.engine
        self.cache = cache
        self.parameters = parameters
        self.config = config
        self.uses_checkpointing = False
        free_bytes = max(1.0, _MAX_FREE_MEMORY_FRACTION * get_free_bytes(self.engine.device))
        distinct_examples = {id(example): example for example in examples}.values()
        exceeds_memory = any(self._estimate_bytes([example]) > free_bytes for example in distinct_examples)
        self.uses_checkpointing = config.gradient_checkpointing or exceeds_memory
        self.max_bytes: float = _CPU_MICRO_BATCH_BYTES
        if self.engine.device.type != "cpu":
            self.max_bytes = 2 ** int(np.log2(free_bytes))  # so that small changes in free memory change nothing

    def compute_losses(self, step: int, items: Sequence[BatchItem], weights: Tensor | None = None) -> Tensor:
        """Return the losses [item]. With `weights` [item], set the parameters' gradients to the weighted sum's."""
        while True:
            if weights is not None:  # this also discards the gradients of an attempt that ran out of memory
                for parameter in self.parameters.state.values():
                    if parameter.requires_grad:
                        parameter.grad = torch.zeros_like(parameter)
            losses = torch.zeros(len(items), device=self.engine.device)
            for start, end in self._split_micro_batches([item.example for item in items]):
                try:
                    micro_batch_weights = None if weights is None else weights[start:end]
                    losses[start:end] = self._run_micro_batch(step, items[start:end], micro_batch_weights)
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error) or not self._reduce_memory_use(items[start:end]):
                        raise
                    break
            else:
                return losses

    def _split_micro_batches(self, examples: Sequence[Example]) -> list[tuple[int, int]]:
        """Return (start, end) ranges of `examples`. Those with one `group_id` stay together, unless far too large."""
        if not examples:
            return []
        blocks: list[list[Example]] = []
        for group_id, group_iterator in groupby(examples, lambda example: example.group_id):
            group = list(group_iterator)
            if group_id is not None and self._estimate_bytes(group) <= 2 * self.max_bytes:
                blocks.append(group)
            else:
                blocks += [[example] for example in group]
        offsets = [0, *accumulate(map(len, blocks))]
        costs = np.array([self._estimate_bytes(block) for block in blocks])
        return [(offsets[start], offsets[end]) for start, end in partition_by_cost(costs, self.max_bytes)]

    def _reduce_memory_use(self, items: Sequence[BatchItem]) -> bool:
        """Use less memory than the micro-batch of `items` from now on. Return False if that is impossible."""
        if len(items) > 1:
            self.max_bytes = min(self.max_bytes, sum(self._estimate_bytes([item.example]) for item in items)) / 2
            _logger.info("out of memory with %d examples in a micro-batch; retrying with fewer", len(items))
            return True
        if self.uses_checkpointing:
            return False
        self.uses_checkpointing = True
        _logger.info("out of memory with one example; retrying with gradient checkpointing")
        return True

    def _estimate_bytes(self, examples: Sequence[Example]) -> int:
        """Return the memory that a forward pass saves for the backward pass of `examples`."""
        engine = self.engine
        vector_bytes = engine.architecture.hidden_size * engine.module_graph.dtype.itemsize
        if self.cache.is_packed:
            token_count = sum(example.trained_token_count for example in examples)
            sequences = sorted(example.sequences[0] for example in examples if not example.frozen_length)
            token_count -= int(compute_common_prefix_lengths(sequences).sum())
        else:
            token_count = sum(len(sequence) for example in examples for sequence in example.sequences)
        layer_count = len(self.cache.remaining_layers)
        layer_bytes = token_count * _SAVED_VECTORS_PER_LAYER * vector_bytes
        layer_bytes += sum(example.frozen_length for example in examples) * engine.capabilities.slot_bytes
        if self.uses_checkpointing:
            return 2 * layer_bytes + layer_count * token_count * vector_bytes
        return layer_count * layer_bytes

    def _run_micro_batch(self, step: int, items: Sequence[BatchItem], weights: Tensor | None) -> Tensor:
        examples = [item.example for item in items]
        activations = self.cache.get_activations(step, examples)
        rows = [row for example, base in zip(examples, activations, strict=True) for row in base.build_rows(example)]
        with torch.set_grad_enabled(weights is not None):
            hidden_states = compute_scored_hidden_states(
                self.engine, rows, self.cache.remaining_layers, self.parameters.build_deltas(), self.uses_checkpointing
            ).split([example.scored_token_count for example in examples])
            group_losses = []
            groups = groupby(range(len(items)), lambda index: (items[index].objective, examples[index].kind))
            for (objective, _), index_iterator in groups:
                indices = list(index_iterator)
                group = slice(indices[0], indices[-1] + 1)
                if needs_base_hidden_states(objective, examples[group.start]):
                    references = [base.final_hidden_states for base in activations[group]]
                else:
                    references = [base.target_logprobs for base in activations[group]]
                tensors = [reference for reference in references if reference is not None]
                reference = torch.cat(tensors) if tensors else None
                group_states = torch.cat(hidden_states[group])
                group_losses.append(
                    compute_losses(
                        self.engine.lm_head, objective, examples[group], group_states, reference, self.config
                    )
                )
            losses = torch.cat(group_losses)
            if weights is not None:
                losses.backward(weights)
        return losses.detach()
