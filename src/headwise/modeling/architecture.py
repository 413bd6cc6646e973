"""The blocks and attention heads of a transformers model, found without running or modifying it."""

import re
from functools import cached_property
from typing import Any

import torch
from torch import nn

from headwise.errors import InputError
from headwise.modeling import quantization
from headwise.modeling.adapters import unwrap_model
from headwise.modeling.fingerprint import Fingerprint
from headwise.modeling.weights import get_device, get_weight_shape, is_linear

_PROJECTION_NAMES = {"o_proj", "out_proj", "c_proj", "dense", "Wo"}
_ATTENTION = re.compile("Attention|MLA")
_OTHER_MIXER = re.compile("Cross|(?<!Kimi)Linear|Lightning|Delta|KDA|Rwkv")
_OTHER_MODALITY = re.compile("vision|visual|image|audio")
_LOCAL_LAYER_TYPES = "sliding_attention", "chunked_attention", "local"
_CROSS_ATTENTION_NAMES = {"encoder_attn", "crossattention", "cross_attn"}


class ModelArchitecture:
    """The blocks of a causal language model, and each block's attention and output projection.

    In a hybrid, a layer without attention keeps its index. Its attention and projection are None, and it has no heads.
    """

    def __init__(self, model: Any) -> None:
        if not isinstance(model, nn.Module) or not hasattr(model, "config"):
            raise InputError(f"expected a transformers model, not {type(model).__name__}")
        self.model: Any = unwrap_model(model)
        self.config = self.model.config.get_text_config(decoder=True)
        self.family: str = self.config.model_type
        self.name: str = self.model.config.name_or_path or self.family
        if (method := quantization.get_method(self.model.config)) not in (None, "bitsandbytes"):
            raise self.make_unsupported_error(quantization.describe_unsupported_method(method))
        if self.family == "reformer":
            raise self.make_unsupported_error(
                "its attention is stochastic and depends on the sequence length, and its layers hide gradients"
            )
        self.blocks = self._find_blocks()
        self.n_layers = len(self.blocks)
        layer_modules = [self._find_attention(block) for block in self.blocks]
        self.attentions: list[Any] = [attention for attention, _ in layer_modules]
        paths = {module: path for path, module in self.model.named_modules()}
        self.projection_paths: list[Any] = [paths.get(projection) for _, projection in layer_modules]
        self.attention_layers = [layer for layer, path in enumerate(self.projection_paths) if path]
        if not self.attention_layers:
            raise self.make_unsupported_error("it has no attention heads with a plain output projection")
        if len({self.projection_paths[layer] for layer in self.attention_layers}) < len(self.attention_layers):
            raise self.make_unsupported_error(
                "its layers share one attention module, so an edit cannot be restricted to one of them"
            )
        self.head_counts = [0] * self.n_layers
        self.head_sizes = [0] * self.n_layers
        for layer in self.attention_layers:
            self.hidden_size, input_size = get_weight_shape(layer_modules[layer][1])
            head_count = self._get_head_count(layer)
            self.head_counts[layer] = head_count
            self.head_sizes[layer] = input_size // head_count
            if input_size % head_count:
                raise self.make_unsupported_error("its output projection does not read whole heads")
        self.n_heads = max(self.head_counts)

    @property
    def projections(self) -> list[Any]:
        return [path and self.model.get_submodule(path) for path in self.projection_paths]

    @property
    def global_attention_layers(self) -> list[int]:
        """The layers with attention, less those whose type in the config limits it to a window or a chunk."""
        layer_types = getattr(self.config, "layer_types", None) or getattr(self.config, "attention_layers", None) or ()
        local_layers = {layer for layer, layer_type in enumerate(layer_types) if layer_type in _LOCAL_LAYER_TYPES}
        return [layer for layer in self.attention_layers if layer not in local_layers]

    @property
    def head_size(self) -> int:
        """The size of every head. Raises if layers differ; `head_counts` and `head_sizes` hold for any model."""
        if len({(self.head_counts[layer], self.head_sizes[layer]) for layer in self.attention_layers}) > 1:
            raise self.make_unsupported_error(
                "its heads differ from layer to layer in size or number, and this needs them alike"
            )
        return max(self.head_sizes)

    @property
    def device(self) -> torch.device:
        """The device of the logits, even if the model is dispatched or offloaded."""
        lm_head = self.model.get_output_embeddings()
        return get_device(lm_head if lm_head is not None else self.projections[self.attention_layers[-1]])

    @cached_property
    def quantization(self) -> str | None:
        """`4bit`, `8bit` or None."""
        for module in self.model.modules():
            layer = quantization.wrap_layer(module)
            if isinstance(layer, quantization.QuantizedLinear):
                return f"{layer.bits}bit"
        return None

    @cached_property
    def fingerprint(self) -> Fingerprint:
        sizes = [self.n_layers, self.n_heads, max(self.head_sizes), self.hidden_size]
        return Fingerprint.compute(self.name, sizes, filter(None, self.projections))

    def make_unsupported_error(self, reason: str) -> InputError:
        return InputError(f"cannot use {self.name} ({self.family}): {reason}")

    def check_head(self, layer: int, head: int | None = None) -> None:
        """Raise InputError unless `layer` has attention and, if `head` is given, a head of that index."""
        is_valid_layer = 0 <= layer < self.n_layers
        if is_valid_layer and layer not in self.attention_layers:
            layer_names = ", ".join(map(str, self.attention_layers))
            raise InputError(
                f"layer {layer} of {self.name} has no attention heads; the layers that do are {layer_names}"
            )
        head_count = self.head_counts[layer] if is_valid_layer else self.n_heads
        if not (is_valid_layer and 0 <= (head or 0) < head_count):
            subject = f"layer {layer}" if head is None else f"head {layer}.{head}"
            raise InputError(
                f"{subject} is out of range: {self.name} has layers 0 to {self.n_layers - 1} "
                f"and heads 0 to {head_count - 1}"
            )

    def _find_blocks(self) -> list[nn.Module]:
        """The only outermost `ModuleList` of the text model whose length is the configured layer count."""
        depths = {getattr(self.config, name, None) for name in ("num_hidden_layers", "decoder_layers", "num_layers")}
        decoder = self.model.get_decoder() if hasattr(self.model, "get_decoder") else self.model
        for root in (decoder, self.model):
            candidates = {
                path: module
                for path, module in root.named_modules()
                if isinstance(module, nn.ModuleList) and len(module) in depths and not _OTHER_MODALITY.search(path)
            }
            prefixes = tuple(f"{path}." for path in candidates)
            outermost = [module for path, module in candidates.items() if not path.startswith(prefixes)]
            if len(outermost) == 1:
                return list(outermost[0])
        raise self.make_unsupported_error("it is not one stack of blocks")

    def _find_attention(self, block: nn.Module) -> tuple[Any, Any]:
        """The innermost attention module of `block` and its output projection, or (None, None)."""
        attention_by_projection: dict[nn.Module, nn.Module] = {}

        def visit_children(module: nn.Module, attention: nn.Module | None) -> None:
            for name, child in module.named_children():
                class_name = type(child).__name__
                if name in _PROJECTION_NAMES and not is_linear(child) and len(child._modules) == 1:
                    (child,) = child.children()  # Moshi wraps it
                if is_linear(child):
                    if attention and name in _PROJECTION_NAMES:
                        attention_by_projection[child] = attention
                elif name not in _CROSS_ATTENTION_NAMES and not _OTHER_MIXER.search(class_name):
                    visit_children(child, child if _ATTENTION.search(class_name) else attention)

        visit_children(block, None)
        if len(attention_by_projection) > 1:
            raise self.make_unsupported_error("a layer has more than one attention module")
        if not attention_by_projection:
            return None, None
        projection, attention = attention_by_projection.popitem()
        return attention, projection

    def _get_head_count(self, layer: int) -> int:
        attention = self.attentions[layer]
        config = self.config.per_layer_config[layer] if getattr(self.config, "is_heterogeneous", False) else self.config
        attributes = (attention, "num_heads"), (attention, "num_attention_heads"), (config, "num_attention_heads")
        for owner, name in attributes:
            if isinstance(count := getattr(owner, name, None), int):
                return count
        raise self.make_unsupported_error("its config has no attention head count")
