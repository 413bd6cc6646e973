"""The trainable parameters: a low-rank update for each head, pruned during training, or one steering vector."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from headwise.edits.edit import Edit
from headwise.edits.heads import Head
from headwise.edits.hook import Delta, Deltas
from headwise.engine.engine import Engine
from headwise.engine.hook_points import ForwardOutput, HookPoint
from headwise.training.config import ResolvedConfig, get_max_heads_per_layer

_CALIBRATION_POSITIONS = 64  # at the end of each calibration sequence


class EditParameters(Protocol):
    """What `EditTrainer` optimizes."""

    def __init__(self, engine: Engine, calibration_ids: Sequence[list[int]], config: ResolvedConfig) -> None:
        """`calibration_ids` are token sequences on which to measure the scale of the model's activations."""

    @property
    def state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint saves. The optimizer updates those that require gradients.

        The measured scales are among them, since their last bits depend on the number of threads.
        """

    def build_deltas(self) -> Deltas:
        """Return the current edit by layer, differentiable in the parameters."""

    def on_backward_end(self, head_multiple: int | None) -> None:
        """Called before the optimizer applies a step's gradients. A pruning step has a `head_multiple`."""

    def build_edits(self) -> dict[str, Edit]:
        """Return the parts of the trained edit by name, the most important first."""


class HeadLoRA:
    """A low-rank update for every head from `config.first_layer` up. Pruning leaves `config.heads` of them.

    Inputs and outputs are scaled by the model's activations, so that one learning rate suits any model. In a few
    families the layers differ in head count and size; each uses a slice of tensors shaped for the largest.
    """

    def __init__(self, engine: Engine, calibration_ids: Sequence[list[int]], config: ResolvedConfig) -> None:
        architecture = engine.architecture
        self.config = config
        self.layers = _get_editable_layers(engine, config)
        self.head_counts = [architecture.head_counts[layer] for layer in self.layers]
        self.head_sizes = [architecture.head_sizes[layer] for layer in self.layers]
        self.max_heads_per_layer = get_max_heads_per_layer(config, self.head_counts)

        head_norms, residual_magnitudes = _measure_activation_scales(engine, calibration_ids, self.layers)
        self.input_scales = [1 / (norms + 1e-6) for norms in head_norms]
        self.output_scales = config.head_update_scale * residual_magnitudes

        shape = (len(self.layers), max(self.head_counts))
        generator = torch.Generator().manual_seed(config.seed)
        down = torch.randn(*shape, config.rank, max(self.head_sizes), generator=generator)
        self.down = (config.down_init_std * down).to(engine.device).requires_grad_()
        self.up = torch.zeros(*shape, config.rank, architecture.hidden_size, device=engine.device, requires_grad=True)
        self.active_mask = (torch.arange(shape[1]) < torch.tensor(self.head_counts)[:, None]).to(self.up)
        self.importance = torch.zeros(shape, device=engine.device)

    @property
    def state(self) -> dict[str, Tensor]:
        return {
            "down": self.down,
            "up": self.up,
            "active_mask": self.active_mask,
            "importance": self.importance,
            "output_scales": self.output_scales,
            **{f"input_scales.{index}": scales for index, scales in enumerate(self.input_scales)},
        }

    @cached_property
    def _active_heads(self) -> list[Tensor]:
        """The indices of each layer's active heads. The first read must follow the restoring of a checkpoint."""
        return [layer_mask.nonzero()[:, 0] for layer_mask in self.active_mask]

    def build_deltas(self) -> Deltas:
        deltas = {}
        for layer_index, (heads, down, up) in enumerate(zip(self._active_heads, self.down, self.up, strict=True)):
            if len(heads):
                deltas[self.layers[layer_index]] = Delta(None, *self._build_factors(layer_index, heads, down, up))
        return deltas

    @torch.no_grad()
    def on_backward_end(self, head_multiple: int | None) -> None:
        """A head's importance is the first-order change in the loss without its update."""
        config = self.config
        assert self.up.grad is not None
        self.importance.lerp_((self.up * self.up.grad).sum((2, 3)).abs(), config.importance_smoothing)
        if head_multiple is not None:
            top_heads = self._select_top_heads(head_multiple * config.heads, head_multiple * self.max_heads_per_layer)
            self.active_mask.zero_()
            self.active_mask[tuple(torch.tensor(top_heads).T)] = 1
            vars(self).pop("_active_heads", None)

    def build_edits(self) -> dict[str, Edit]:
        edits = {}
        for layer_index, head in self._select_top_heads(self.config.heads, self.max_heads_per_layer):
            layer = self.layers[layer_index]
            head_indices = torch.tensor([head], device=self.up.device)
            factors = self._build_factors(layer_index, head_indices, self.down[layer_index], self.up[layer_index])
            edits[str(Head(layer, head))] = Edit.low_rank(layer, *factors)
        return edits

    def _build_factors(self, layer_index: int, heads: Tensor, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factors of a `Delta` for `heads` of one layer. Each head's rows read only that head's output.

        `down` is [head, rank, head size] and `up` is [head, rank, hidden size].
        """
        selector = self.input_scales[layer_index].diag()[heads]
        block_down = selector[:, None, :, None] * down[heads, :, None, : self.head_sizes[layer_index]]
        return block_down.flatten(2).flatten(0, 1), up[heads].flatten(0, 1).T * self.output_scales[layer_index]

    def _select_top_heads(self, max_heads: int, max_heads_per_layer: int) -> list[tuple[int, int]]:
        """Return the most important active heads, in that order, as (index into `self.layers`, head)."""
        importance = self.importance.tolist()
        active_heads = self.active_mask.nonzero().tolist()
        heads_per_layer = Counter[int]()
        top_heads = []
        for layer_index, head in sorted(active_heads, key=lambda index: -importance[index[0]][index[1]]):
            heads_per_layer[layer_index] += 1
            if heads_per_layer[layer_index] <= max_heads_per_layer:
                top_heads.append((layer_index, head))
        return top_heads[:max_heads]


class SteeringVector:
    """One vector that is added to the attention output of the first editable layer."""

    def __init__(self, engine: Engine, calibration_ids: Sequence[list[int]], config: ResolvedConfig) -> None:
        self.layer = _get_editable_layers(engine, config)[0]
        _, residual_magnitudes = _measure_activation_scales(engine, calibration_ids, [self.layer])
        self.scale = config.steering_vector_scale * residual_magnitudes[0]
        self.vector = torch.zeros(engine.architecture.hidden_size, device=engine.device, requires_grad=True)

    @property
    def state(self) -> dict[str, Tensor]:
        return {"vector": self.vector, "scale": self.scale}

    def build_deltas(self) -> Deltas:
        return {self.layer: Delta(bias=self.vector * self.scale)}

    def on_backward_end(self, head_multiple: int | None) -> None:
        """A vector has nothing to prune."""

    def build_edits(self) -> dict[str, Edit]:
        return {"vector": Edit.add(self.layer, self.vector * self.scale)}


def _get_editable_layers(engine: Engine, config: ResolvedConfig) -> list[int]:
    return [layer for layer in engine.architecture.attention_layers if layer >= config.first_layer]


def _measure_activation_scales(
    engine: Engine, calibration_ids: Sequence[list[int]], layers: Sequence[int]
) -> tuple[list[Tensor], Tensor]:
    """Return for each of `layers` its heads' RMS output norms [head], and the residual stream's median magnitude."""
    layer_modules = [engine.module_graph.layers[layer] for layer in layers]
    head_hooks = [HookPoint(modules.projection, input=True) for modules in layer_modules]
    # Where a norm follows W_O, the relevant magnitude is that of the attention output, not of the residual stream.
    residual_hooks = [
        HookPoint(modules.projection) if modules.norm_after else HookPoint(modules.block, input=True)
        for modules in layer_modules
    ]
    outputs: list[ForwardOutput] = []
    position_counts = [min(len(token_ids), _CALIBRATION_POSITIONS) for token_ids in calibration_ids]
    engine.run_prefill(calibration_ids, position_counts, [{}], outputs.append, hook_points=head_hooks + residual_hooks)

    def get_activations(hook_point: HookPoint) -> Tensor:
        return torch.cat([output.activations[hook_point] for output in outputs]).float()

    head_norms = []
    for layer, hook_point in zip(layers, head_hooks, strict=True):
        head_outputs = get_activations(hook_point).unflatten(1, (engine.architecture.head_counts[layer], -1))
        head_norms.append(head_outputs.square().sum(2).mean(0).sqrt())
    return head_norms, torch.stack([get_activations(hook_point).abs().median() for hook_point in residual_hooks])
