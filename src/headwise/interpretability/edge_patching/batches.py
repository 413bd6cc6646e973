"""Batches of clean and corrupted prompts, with the activations of the corrupted run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headwise.engine.engine import Engine
from headwise.engine.hook_points import run_until_block
from headwise.engine.lm_head import require_finite
from headwise.interpretability.contrast import AnswerContrast
from headwise.interpretability.edge_patching.layers import AttentionCall, DecomposedLayer
from headwise.modeling.module_trace import get_first_tensor


@dataclass(frozen=True)
class PromptPairs:
    """Clean prompts with their answers, and corrupted prompts of the same lengths."""

    contrast: AnswerContrast
    corrupted: list[list[int]]  # as `contrast.sequences`

    def __len__(self) -> int:
        return len(self.corrupted)

    def select(self, prompt_indices: Sequence[int]) -> PromptPairs:
        corrupted = [self.corrupted[index] for index in prompt_indices]
        return PromptPairs(self.contrast.select_prompts(prompt_indices), corrupted)

    def split(self, engine: Engine, prompt_indices: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
        """Consecutive runs of `prompt_indices`, each of one prompt or of at most `max_tokens` padded tokens."""
        row_counts = np.bincount(self.contrast.list_row_prompts())
        lengths = [len(row) for row in self.contrast.get_longest_rows()]
        batch: list[int] = []
        for index in prompt_indices:
            extended = [*batch, index]
            token_count = row_counts[extended].sum() * max(lengths[member] for member in extended)
            if batch and (token_count > max_tokens or engine.capabilities.is_padding_sensitive):
                yield batch
                extended = [index]
            batch = extended
        yield batch

    def split_by_length(self, engine: Engine, max_tokens: int) -> Iterator[list[int]]:
        """As `split`, for all prompts in the order that needs the least padding."""
        return self.split(engine, sorted(range(len(self)), key=lambda index: len(self.corrupted[index])), max_tokens)


@dataclass(frozen=True)
class LayerActivations:
    """One layer's activations at the tokens of a batch: [token, hidden size] unless stated."""

    attention_input: Tensor  # the residual stream, before the norm
    receiver_values: Tensor  # [receiver, token, head size]
    head_outputs: Tensor  # [head, token, head size]
    attention_output: Tensor  # of the output projection
    mlp_input: Tensor  # the residual stream, before the norm
    mlp_update: Tensor  # what the MLP adds to the residual stream


class PairBatch:
    """The corrupted run of some prompt pairs. It has a row for each scored prefix of a prompt's answers.

    Before the first token at which a pair differs, every edge has the same value in both runs. So a "token" here is
    one at or after that position, and no other is computed again.
    """

    @torch.no_grad()
    def __init__(self, engine: Engine, layers: list[DecomposedLayer], pairs: PromptPairs) -> None:
        self.engine = engine
        self.contrast = contrast = pairs.contrast
        clean_ids = _pad_rows(contrast.expand_rows(contrast.sequences), engine.device)
        corrupted_ids = _pad_rows(contrast.expand_rows(pairs.corrupted), engine.device)
        lengths = (clean_ids >= 0).sum(1, keepdim=True)
        is_last = torch.arange(clean_ids.shape[1], device=engine.device) == lengths - 1
        can_differ = (((clean_ids != corrupted_ids).cumsum(1) > 0) & (clean_ids >= 0)) | is_last
        self._token_indices = can_differ.flatten().nonzero()[:, 0]
        self.last_tokens = can_differ.sum(1).cumsum(0) - 1  # [row]: the scored token
        # By prompt, a row that ends with the prompt: it is the prompt's index followed by no answer token.
        marked_rows = contrast.expand_rows([[index] for index in range(len(pairs))])
        self._prompt_rows = [marked_rows.index([index]) for index in range(len(pairs))]

        self.attention_calls: list[AttentionCall] = []
        self.corrupted: list[LayerActivations] = []
        self.corrupted_hidden = self._record_corrupted_run(layers, corrupted_ids)[self.last_tokens]
        embedding_probe = nn.Identity()
        with layers[0].modules.block.register_forward_pre_hook(lambda _, args: embedding_probe(args[0])):
            self.clean_embeddings = self._run_model(clean_ids, embedding_probe)

    @property
    def byte_count(self) -> int:
        tensors = [tensor for activations in self.corrupted for tensor in vars(activations).values()]
        return sum(tensor.nbytes for tensor in (*tensors, *(call.projected for call in self.attention_calls)))

    def compute_metric(self, hidden: Tensor) -> Tensor:
        """[prompt], on the CPU: the metric for the last block's output `hidden` [row, hidden size]."""
        row_values = self.contrast.score_rows(hidden.to(self.engine.module_graph.dtype), np.arange(len(hidden)))
        return self.contrast.reduce_rows(require_finite(row_values).cpu())

    def compute_logprobs(self, hidden: Tensor) -> Tensor:
        """[prompt, vocabulary]: the next-token distribution at each prompt's last position."""
        prompt_hidden = hidden[self._prompt_rows].to(self.engine.module_graph.dtype)
        return self.engine.lm_head.compute_logits(prompt_hidden).float().log_softmax(-1)

    def compute_kl(self, clean_logprobs: Tensor, hidden: Tensor) -> Tensor:
        """[prompt], on the CPU: KL(clean ‖ patched) at each prompt's last position, in nats."""
        return (clean_logprobs.exp() * (clean_logprobs - self.compute_logprobs(hidden))).sum(-1).cpu()

    def _run_model(self, padded_ids: Tensor, last_module: nn.Module) -> Tensor:
        """[token, hidden size]: the output of `last_module` in the model's own forward pass."""
        architecture = self.engine.architecture
        architecture.config._attn_implementation = "eager"
        inputs = {"input_ids": padded_ids.clamp(min=0), "attention_mask": (padded_ids >= 0).long()}
        return self._select_tokens(run_until_block(architecture.model, last_module, **inputs))

    def _select_tokens(self, values: Tensor) -> Tensor:
        return values.flatten(0, -2)[self._token_indices].float()

    def _record_corrupted_run(self, layers: list[DecomposedLayer], padded_ids: Tensor) -> Tensor:
        """Fill `attention_calls` and `corrupted`, and return the last block's output [token, hidden size]."""
        inputs: dict[nn.Module, Tensor] = {}
        outputs: dict[nn.Module, Tensor] = {}
        arguments: dict[nn.Module, tuple[Any, Any]] = {}

        def record_call(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            inputs[module] = args[0]
            outputs[module] = get_first_tensor(output).clone()  # some families go on to change it in place

        def record_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            arguments[module] = (args, kwargs)

        def finish_layer(layer: DecomposedLayer, _: nn.Module, block_args: tuple[Any, ...], __: Any) -> None:
            modules = layer.modules
            projected = torch.cat([outputs[linear] for linear in modules.qkv_projections], -1)
            self.attention_calls.append(AttentionCall(*arguments[modules.attention], projected, self._token_indices))
            activations = LayerActivations(
                attention_input=self._select_tokens(block_args[0]),
                receiver_values=layer.select_receivers(self._select_tokens(projected)),
                head_outputs=layer.split_heads(self._select_tokens(inputs[modules.projection])),
                attention_output=self._select_tokens(outputs[modules.projection]),
                mlp_input=self._select_tokens(inputs[layer.mlp_modules[0]]),
                mlp_update=layer.residual_multiplier * self._select_tokens(outputs[layer.mlp_modules[-1]]),
            )
            self.corrupted.append(activations)
            inputs.clear()
            outputs.clear()

        with ExitStack() as hooks:
            for layer in layers:
                modules = layer.modules
                recorded_modules: set[Any] = {*modules.qkv_projections, modules.projection}
                recorded_modules |= {layer.mlp_modules[0], modules.mlp_writer}
                for module in recorded_modules:
                    hooks.enter_context(module.register_forward_hook(record_call))
                hooks.enter_context(modules.attention.register_forward_pre_hook(record_arguments, with_kwargs=True))
                hooks.enter_context(modules.block.register_forward_hook(partial(finish_layer, layer)))
            return self._run_model(padded_ids, layers[-1].modules.block)


def _pad_rows(rows: list[list[int]], device: torch.device) -> Tensor:
    """[row, position], padded on the right with -1."""
    return nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, -1).to(device)
