"""Activation patching, path patching and ablation: from component names to the engine's experiments."""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwise.edits.heads import Head
from headwise.edits.hook import Deltas
from headwise.engine import activation_patching
from headwise.engine.activation_patching import ComponentPatching
from headwise.engine.engine import Engine
from headwise.engine.hook_points import ForwardOutput, HookPoint
from headwise.engine.lm_head import require_finite
from headwise.engine.patching_experiment import PatchingExperiment, PatchingOutput
from headwise.engine.path_patching import Receivers
from headwise.engine.scheduler import compute_common_prefix_lengths
from headwise.errors import InputError
from headwise.interpretability.arguments import as_list, require_positive
from headwise.interpretability.contrast import AnswerContrast
from headwise.interpretability.effects import Effects, SetEffects
from headwise.interpretability.screening import select_top_heads
from headwise.modeling.tokenizer import Prompt, TokenizerWrapper

Component = str | tuple[int, int]  # a head, or an MLP such as "3.mlp"


@dataclass(frozen=True)
class Replacement:
    """Replaces component outputs by those on `sources`, or else by `constants`, and measures `contrast`.

    A layer's components are its heads and then its MLP. Outputs are replaced at the answers' positions too, where a
    corrupted prompt is followed by the same answer tokens as its prompt.
    """

    engine: Engine
    tokens: TokenizerWrapper
    contrast: AnswerContrast
    deltas: Deltas
    sources: list[list[int]] | None = None  # the corrupted counterpart of each of `contrast.sequences`
    constants: Mapping[HookPoint, Tensor] = field(default_factory=dict)  # a missing one is zero
    receivers: Receivers | None = None  # for path patching
    source_engine: Engine | None = None  # another model, on which `sources` run

    def estimate_effects(self, patching: ComponentPatching | None = None) -> Tensor:
        """[prompt, layer, component, position]: a gradient's estimate of each component's effect.

        `patching` holds an experiment of `build_experiment`; by default, one that patches all positions together.
        """
        output = (patching or self._build_component_patching()).estimate_effects()
        changes = self.contrast.reduce_changes(output.clean_metric, output.changes, is_estimate=True)
        return changes.unflatten(1, (self.engine.architecture.n_layers, -1))

    def patch_each_component(self, by: str, top: int | None) -> Effects:
        """The effect of each head and MLP alone. With `top`, that many heads are measured and the rest estimated."""
        if by not in ("head", "position"):
            raise InputError(f'by must be "head" or "position", not {by!r}')
        by_position = by == "position"
        component_mask = _build_component_mask(self.engine)
        patching = self._build_component_patching(by_position)
        is_screened = top is not None and require_positive(top, "top") < component_mask[:, :-1].sum()
        if top is not None and is_screened and self.contrast.supports_estimates:
            measured_mask, outcome = self._screen_heads(patching, component_mask, top)
            effects = outcome.changes
        else:
            measured_mask = component_mask
            measured_indices = np.flatnonzero(component_mask)
            set_masks = _build_one_hot_masks(measured_indices, component_mask)
            outcome = self.reduce_output(patching.compute_exact_effects(set_masks))
            effects = torch.zeros(len(outcome.changes), component_mask.size, outcome.changes.shape[-1])
            effects[:, measured_indices.tolist()] = outcome.changes
        if not by_position:
            effects = effects[..., 0]
        effects = effects.unflatten(1, component_mask.shape)
        return Effects(
            heads=effects[:, :, :-1].contiguous(),
            mlps=effects[:, :, -1].contiguous(),
            tokens=self.contrast.decode_answers(self.tokens),
            head_counts=self.engine.architecture.head_counts,
            exact=torch.from_numpy(measured_mask[:, :-1].copy()),
            exact_mlps=torch.from_numpy(measured_mask[:, -1].copy()),
            baseline=outcome.clean_metric,
            source=None if self.sources is None else outcome.corrupted_metric,
            labels=self.contrast.decode_positions(self.tokens) if by_position else None,
            metric_name=self.contrast.metric_name,
        )

    def patch_each_set(self, sets: Iterable[Iterable[Component]]) -> SetEffects:
        """The effect of replacing each of `sets` of components together."""
        component_sets = as_list(sets, "sets")
        if not component_sets or any(isinstance(s, str) or not isinstance(s, Iterable) for s in component_sets):
            raise InputError('sets must be a list of lists of heads, such as [["9.9", "9.6"], ["10.7", "10.mlp"]]')
        component_mask = _build_component_mask(self.engine)
        set_names = []
        set_masks = np.zeros((len(component_sets), *component_mask.shape), bool)
        for set_mask, components in zip(set_masks, component_sets, strict=True):
            ordered = sorted(components, key=str) if isinstance(components, Set) else components
            indices = dict(_parse_component(self.engine, component_mask, component) for component in ordered)
            set_names.append(list(indices))
            for index in indices.values():
                set_mask[index] = True
        outcome = self.reduce_output(self._build_component_patching().compute_exact_effects(set_masks))
        return SetEffects(
            sets=set_names,
            effects=outcome.changes[..., 0],
            baseline=outcome.clean_metric,
            source=None if self.sources is None else outcome.corrupted_metric,
            tokens=self.contrast.decode_answers(self.tokens),
            metric_name=self.contrast.metric_name,
        )

    def build_experiment(self, by_position: bool) -> PatchingExperiment:
        """The engine's experiment, with one row for each scored position."""
        contrast = self.contrast
        self.engine.validate_prompt_lengths(contrast.get_longest_rows())
        return PatchingExperiment(
            contrast.expand_rows(contrast.sequences),
            contrast.score_rows,
            self.deltas,
            sources=self.sources and contrast.expand_rows(self.sources),
            constants=self.constants,
            receivers=self.receivers,
            by_position=by_position,
            source_engine=self.source_engine,
        )

    def reduce_output(self, output: PatchingOutput) -> PatchingOutput:
        """The engine's exact `output`, which has an entry for each row, with an entry for each prompt."""
        contrast = self.contrast
        source_values = output.corrupted_metric
        if self.source_engine and self.sources:
            source_values = self._score_source_model(self.source_engine, contrast.expand_rows(self.sources))
        return PatchingOutput(
            contrast.reduce_rows(output.clean_metric),
            contrast.reduce_rows(source_values),
            contrast.reduce_changes(output.clean_metric, output.changes, is_estimate=False),
        )

    def _score_source_model(self, source_engine: Engine, rows: list[list[int]]) -> Tensor:
        """[row]: the values of `rows` on `source_engine`, through its own LM head."""
        contrast = replace(self.contrast, lm_head=source_engine.lm_head)
        values = torch.zeros(len(rows))

        def store_values(output: ForwardOutput) -> None:
            row_indices = output.sequence_indices
            values[row_indices] = contrast.score_rows(output.hidden_states[output.row_indices], row_indices).cpu()

        source_engine.run_prefill(rows, [1] * len(rows), [{}], store_values)
        return require_finite(values)

    def _build_component_patching(self, by_position: bool = False) -> ComponentPatching:
        return ComponentPatching(self.engine, self.build_experiment(by_position))

    def _screen_heads(
        self, patching: ComponentPatching, component_mask: np.ndarray, top: int
    ) -> tuple[np.ndarray, PatchingOutput]:
        """The mask [layer, component] of the `top` heads, and all effects: exact for those, and otherwise estimated.

        The selection does not depend on the order of the prompts.
        """
        estimates = self.estimate_effects(patching).flatten(1, 2)
        is_head = np.arange(component_mask.shape[1]) < component_mask.shape[1] - 1
        head_indices = np.flatnonzero(component_mask & is_head)
        sequences = self.contrast.sequences
        row_prompts = self.contrast.list_row_prompts()
        effects = estimates.clone()
        is_exact = np.zeros(effects.shape[:2], bool)

        def measure_effects(prompt_indices: np.ndarray, flat_indices: np.ndarray) -> PatchingOutput:
            is_required = np.isin(np.arange(len(sequences)), prompt_indices)[:, None] & ~is_exact[:, flat_indices]
            set_masks = _build_one_hot_masks(flat_indices, component_mask)
            output = patching.compute_exact_effects(set_masks, is_required[row_prompts])
            changes = self.contrast.reduce_changes(output.clean_metric, output.changes, is_estimate=False)
            prompts, sets = torch.from_numpy(is_required).nonzero().T
            effects[prompts, torch.from_numpy(flat_indices)[sets]] = changes[prompts, sets]
            is_exact[:, flat_indices] |= is_required
            return output

        def measure_heads(prompt_indices: np.ndarray, candidates: np.ndarray) -> np.ndarray:
            measure_effects(prompt_indices, head_indices[candidates])
            return effects.numpy()[np.ix_(prompt_indices, head_indices[candidates])]

        sort_keys = list(zip(sequences, self.sources or sequences, strict=True))
        top_indices = head_indices[select_top_heads(estimates.numpy()[:, head_indices], top, sort_keys, measure_heads)]
        outcome = self.reduce_output(measure_effects(np.arange(len(sequences)), top_indices))
        estimates[:, top_indices] = effects[:, top_indices]
        measured_mask = np.zeros_like(component_mask)
        measured_mask.flat[top_indices] = True
        return measured_mask, replace(outcome, changes=estimates)


def build_patching(
    engine: Engine,
    tokens: TokenizerWrapper,
    contrast: AnswerContrast,
    deltas: Deltas,
    sources: Sequence[Prompt],
    into: list[str] | None,
) -> Replacement:
    """Patching from the corrupted prompts `sources`; with `into`, only along the paths to those inputs."""
    source_sequences = encode_sources(tokens, contrast, sources)
    receivers = None if into is None else _parse_receivers(engine, into)
    return Replacement(engine, tokens, contrast, deltas, source_sequences, receivers=receivers)


def attach_source_model(replacement: Replacement, engine: Engine, tokens: TokenizerWrapper) -> Replacement:
    """A copy of `replacement` whose sources run on `engine`, which has the same architecture and vocabulary."""

    def describe_architecture(model: Engine) -> str:
        architecture = model.architecture
        return (
            f"{architecture.family} with {architecture.n_layers} layers, {sum(architecture.head_counts)} heads of size "
            f"{max(architecture.head_sizes)}, hidden size {architecture.hidden_size} "
            f"and {model.lm_head.vocab_size} logits"
        )

    expected = describe_architecture(replacement.engine)
    if (actual := describe_architecture(engine)) != expected:
        raise InputError(f"source_model must be a {expected}, as the patched model is, not a {actual}")
    token_ids = sorted(set().union(*replacement.contrast.expand_rows(replacement.sources or [])))
    if tokens.get_token_labels(token_ids) != replacement.tokens.get_token_labels(token_ids):
        raise InputError("source_model has another vocabulary: the sources' token ids stand for other tokens in it")
    return replace(replacement, source_engine=engine)


def encode_sources(tokens: TokenizerWrapper, contrast: AnswerContrast, sources: Sequence[Prompt]) -> list[list[int]]:
    """The token ids of `sources`, aligned with `contrast.sequences`. Raises InputError if their lengths differ."""
    if contrast.answer_texts is None:
        source_ids = tokens.encode(sources)
    else:
        source_ids = [choices[0].prompt_ids for choices in tokens.encode_choices(sources, contrast.answer_texts)]
    source_sequences = [ids + shared for ids, shared in zip(source_ids, contrast.shared, strict=True)]
    for index, (sequence, source) in enumerate(zip(contrast.sequences, source_sequences, strict=True)):
        if len(sequence) != len(source):
            shared_count = len(contrast.shared[index])
            start = compute_common_prefix_lengths([sequence, source])[1]
            raise InputError(
                f"row {index + 1}: the prompt has {len(sequence) - shared_count} tokens and its source "
                f"{len(source) - shared_count}, but patching needs equal lengths; they differ from "
                f"{tokens.get_token_labels(sequence[start : start + 4])} and "
                f"{tokens.get_token_labels(source[start : start + 4])}"
            )
    return source_sequences


def build_ablation(
    engine: Engine,
    tokens: TokenizerWrapper,
    contrast: AnswerContrast,
    deltas: Deltas,
    to: str,
    mean_over: list[list[int]] | None = None,
) -> Replacement:
    """Ablation `to` "zero", or to the "mean" output over all tokens of `mean_over` or else of the prompts."""
    if to not in ("mean", "zero"):
        raise InputError(f'to must be "mean" or "zero", not {to!r}')
    if mean_over is not None and (to == "zero" or not mean_over):
        raise InputError('mean_over needs to="mean", and at least one prompt')
    constants = (
        activation_patching.compute_mean_activations(engine, mean_over or contrast.sequences, deltas)
        if to == "mean"
        else {}
    )
    return Replacement(engine, tokens, contrast, deltas, constants=constants)


def _build_one_hot_masks(flat_indices: np.ndarray, component_mask: np.ndarray) -> np.ndarray:
    """[set, layer, component]: a single-component set for each of `flat_indices`."""
    return (flat_indices[:, None] == np.arange(component_mask.size)).reshape(-1, *component_mask.shape)


def _build_component_mask(engine: Engine) -> np.ndarray:
    """[layer, component]: whether the model has that head or MLP."""
    has_head = np.arange(engine.architecture.n_heads) < np.array(engine.architecture.head_counts)[:, None]
    has_mlp = [activation_patching.get_mlp_hook_point(layer) is not None for layer in engine.module_graph.layers]
    return np.column_stack([has_head, has_mlp])


def _parse_component(engine: Engine, component_mask: np.ndarray, component: Any) -> tuple[str, tuple[int, int]]:
    """The canonical name of `component`, and its index in `component_mask`."""
    if isinstance(component, str) and (match := re.fullmatch(r"(\d{1,6})\.mlp", component.strip(), re.IGNORECASE)):
        layer = int(match[1])
        if layer >= len(component_mask) or not component_mask[layer, -1]:
            raise InputError(f"{engine.architecture.name} has no MLP at layer {layer}")
        return f"{layer}.mlp", (layer, -1)
    head = Head.parse(component)
    engine.architecture.check_head(*head)
    return str(head), head


def _parse_receivers(engine: Engine, into: list[str]) -> Receivers:
    """The receivers that `into` names: head inputs such as "9.9.q", MLPs such as "10.mlp", or "logits"."""
    names = {str(name).strip().lower(): name for name in into}
    if not names:
        raise InputError('into names no input; give at least one, such as "9.9.q"')
    if "logits" in names:
        if len(names) > 1:
            raise InputError('into cannot combine "logits" with other receivers, since it replaces all that they write')
        return Receivers(logits=True)
    heads: dict[Head, set[str]] = {}
    mlp_layers = set()
    for name, original_name in names.items():
        head_name, _, input_kind = name.rpartition(".")
        if input_kind == "mlp":
            _, (layer, _) = _parse_component(engine, _build_component_mask(engine), name)
            mlp_layers.add(layer)
        elif input_kind in ("q", "k", "v"):
            head = Head.parse(head_name)
            engine.architecture.check_head(*head)
            heads.setdefault(head, set()).add(input_kind)
        else:
            raise InputError(
                f'{original_name!r} does not name a head\'s input such as "9.9.q" (or .k or .v), '
                'an MLP such as "10.mlp", or "logits"'
            )
    return Receivers(heads, mlp_layers)
