"""The padded backend, for models that cannot be packed: transformers' eager attention, one edit at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from headwise.edits.hook import Deltas, hook_all_projections
from headwise.engine.hook_points import ForwardOutput, HookPoint, capture_activations, run_until_block
from headwise.engine.lm_head import LMHead
from headwise.engine.sampler import Sampler
from headwise.engine.scheduler import Array, expand_ranges
from headwise.modeling.module_graph import ModuleGraph


@dataclass
class PaddedBackend:
    """Runs padded batches of sequences under each of `variants` in turn."""

    module_graph: ModuleGraph
    variants: Sequence[Deltas]
    lm_head: LMHead | None = None  # if set, `generate` uses no KV cache, and recomputes its sequences at each step

    def estimate_costs(self, lengths: Array, shared_lengths: Array, decode_steps: int) -> Array:
        """As `PackedBackend.estimate_costs`. Eager attention also stores a score for every pair of positions."""
        return (lengths + decode_steps) * (len(self.module_graph.layers) + 16) + lengths**2 // 32

    def run_prefill(
        self,
        sequences: Sequence[list[int]],
        output_lengths: Array,
        layers: range,
        hook_points: Sequence[HookPoint],
        layer_inputs: Sequence[Tensor] | None,
    ) -> Iterator[ForwardOutput]:
        """As `PackedBackend.run_prefill`, but it ignores `layer_inputs` and starts at the first layer."""
        architecture = self.module_graph.architecture
        device = self.module_graph.device
        inputs = self._pad_sequences(sequences, "right")
        lengths = np.array([len(sequence) for sequence in sequences])
        rows, positions = expand_ranges(lengths - output_lengths, output_lengths)
        # Indices on the CPU are valid for a tensor on any device.
        token_indices = torch.from_numpy(rows * inputs["input_ids"].shape[1] + positions)
        for edit_index, deltas in enumerate(self.variants):
            architecture.config._attn_implementation = "eager"
            with (
                hook_all_projections(architecture, deltas),
                capture_activations(hook_points, token_indices) as activations,
            ):
                hidden_states = self.run_layers(inputs, layers.stop)[token_indices].to(device)
            activations = {hook_point: values.to(device) for hook_point, values in activations.items()}
            edit_indices = np.full_like(rows, edit_index)
            yield ForwardOutput(edit_indices, rows, positions, np.arange(len(rows)), hidden_states, activations)

    def run_layers(self, inputs: dict[str, Tensor], layer_count: int) -> Tensor:
        """The hidden states after `layer_count` layers, [token, hidden size]. After all, they are `LMHead`'s input."""
        module_graph = self.module_graph
        hf_model = module_graph.architecture.model
        if module_graph.has_direct_lm_head or layer_count < len(module_graph.layers):
            last_layer = max(set(range(layer_count)) - module_graph.skipped_layers)
            return run_until_block(hf_model, module_graph.layers[last_layer].block, **inputs)
        exit_module = nn.Identity()  # stops the pass at the unembedding's input
        with module_graph.unembedding.register_forward_pre_hook(lambda _, args: exit_module(args[0])):
            return run_until_block(hf_model, exit_module, **inputs)

    def generate(self, prompts: Sequence[list[int]], sampler: Sampler) -> None:
        """Run transformers' `generate` with its KV cache, while `sampler` selects the tokens. Requires one variant."""
        if self.lm_head:
            return self._generate_without_cache(prompts, sampler, self.lm_head)
        architecture = self.module_graph.architecture
        device = self.module_graph.device
        (deltas,) = self.variants

        def force_sampled_tokens(_: Tensor, logits: Tensor) -> Tensor:
            rows = sampler.active_rows
            if len(rows):
                sampler.sample_next_tokens([logits[rows.tolist()]], np.arange(len(rows)))
            token_ids = torch.from_numpy(sampler.output_token_ids[:, sampler.step - 1, None]).to(logits.device)
            return torch.zeros_like(logits).scatter_(1, token_ids, 1.0)

        def is_finished(input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(input_ids),), not len(sampler.active_rows), device=device)

        architecture.config._attn_implementation = "eager"
        architecture.model.generation_config = GenerationConfig(
            max_new_tokens=sampler.sampling_params.max_new_tokens, do_sample=False, pad_token_id=0, use_cache=True
        )
        with (
            # For a non-contiguous slice of the last position, a frozen linear layer would multiply row by row.
            self.module_graph.unembedding.register_forward_pre_hook(lambda _, args: args[0].contiguous()),
            hook_all_projections(architecture, deltas),
        ):
            inputs = self._pad_sequences(prompts, "left")
            architecture.model.generate(
                **inputs, logits_processor=[force_sampled_tokens], stopping_criteria=[is_finished]
            )

    def _generate_without_cache(self, prompts: Sequence[list[int]], sampler: Sampler, lm_head: LMHead) -> None:
        layers = range(len(self.module_graph.layers))
        while len(sampler.active_rows):
            generated_ids = sampler.output_token_ids[:, : sampler.step]
            sequences = [prompts[row] + generated_ids[row].tolist() for row in sampler.active_rows.tolist()]
            (output,) = self.run_prefill(sequences, np.ones(len(sequences), np.int64), layers, (), None)
            sampler.sample_next_tokens(lm_head.iter_logit_chunks(output.hidden_states), output.row_indices)

    def _pad_sequences(self, sequences: Sequence[list[int]], padding_side: str) -> dict[str, Tensor]:
        tensors = [torch.tensor(sequence) for sequence in sequences]
        token_ids = nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=padding_side)
        token_ids = token_ids.to(self.module_graph.device)
        return {"input_ids": token_ids.clamp(min=0), "attention_mask": (token_ids >= 0).long()}
