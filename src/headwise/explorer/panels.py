"""Computing the data that each panel of the page shows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from headwise.edits.edit import Edit, prepare_edits
from headwise.edits.heads import Head
from headwise.edits.hook import Deltas
from headwise.engine.attention_patterns import read_patterns
from headwise.errors import InputError
from headwise.explorer.position import Position, build_prompt, encode_prompt, resolve_position
from headwise.explorer.schemas import Query, Variant
from headwise.explorer.segmentation import Segment, split_segments, split_words
from headwise.explorer.sources import SentenceSources, assign_words, split_prompt
from headwise.interpretability import activation_patching, activations, attribution
from headwise.interpretability.citations.result import Citation
from headwise.interpretability.citations.sources import find_default_sources
from headwise.interpretability.lenses import Lens
from headwise.interpretability.ov_circuits import SingularVector
from headwise.model import Model
from headwise.options import SamplingParams

_MEASURED_HEAD_COUNT = 16
_MAX_PATTERN_SIZE = 128
_NEXT_TOKEN_COUNT = 8
_LENS_TOKEN_COUNT = 10
_ACTIVATIONS_PER_LAYER = 24  # vectors of the hidden size that a gradient keeps per token
WeightedTexts = list[tuple[str, float]]
FinishReason = Literal["stop", "length", "context_length"]


@dataclass(frozen=True)
class NextToken:
    base: WeightedTexts  # the most probable tokens, with their probabilities
    edited: WeightedTexts
    prefix_ids: tuple[int, ...]
    preceding_text: str


@dataclass(frozen=True)
class Reply:
    words: list[Segment]
    finish_reason: FinishReason


@dataclass(frozen=True)
class Replies:
    base: Reply
    edited: Reply


@dataclass(frozen=True)
class Heatmap:
    values: list[list[float]]  # [layer, head]
    exact: list[list[bool]] | None  # [layer, head]: which total effects are measured rather than estimated
    difference: float
    toward_tokens: list[str]
    against_tokens: list[str] | None


@dataclass(frozen=True)
class Attention:
    weights: WeightedTexts  # from the position to each segment of the text
    pattern: list[list[float]]  # [query, key], max-pooled
    pool_size: int


class Panels:
    """The panels of `model` under its inference settings. Call the methods with `model.engine.lock` held."""

    def __init__(self, model: Model, get_lens: Callable[[], Lens]) -> None:
        self.model = model
        self.engine = model.engine
        self.tokens = model.tokens
        self._get_lens = get_lens
        self._get_position = lru_cache(8)(self._resolve_position)
        self._get_reply_ids = lru_cache(16)(self._generate_reply_ids)
        self._get_layer_input = lru_cache(4)(self._compute_layer_input)
        self._get_top_tokens = lru_cache(8)(self._compute_top_tokens)
        self._get_citation = lru_cache(4)(self._cite_reply)

    def predict_next_token(self, query: Query, edit: Edit) -> NextToken:
        position = self._get_position(query)
        last_segments = split_segments(self.tokens, position.token_ids[-32:])[-5:]
        return NextToken(
            base=self._get_top_tokens(position, Edit()),
            edited=self._get_top_tokens(position, edit),
            prefix_ids=position.prefix_ids,
            preceding_text="".join(segment.text for segment in last_segments),
        )

    def generate_replies(self, query: Query, edit: Edit) -> Replies:
        return Replies(base=self._generate_reply(query, Edit()), edited=self._generate_reply(query, edit))

    def compute_direct_effects(self, query: Query, edit: Edit) -> Heatmap:
        position = self._get_position(query)
        result = attribution.compute_attribution(self.engine, self.tokens, position.contrast, self._prepare_edit(edit))
        return self._build_heatmap(position, result.heads[0], None, float(result.total))

    def compute_total_effects(self, query: Query, edit: Edit) -> Heatmap:
        """The decrease of the metric when a head is zero-ablated, so that signs agree with direct effects."""
        position = self._get_position(query)
        architecture = self.model.architecture
        _validate_memory(
            "total effects", position, _ACTIVATIONS_PER_LAYER * architecture.n_layers * architecture.hidden_size
        )
        ablation = activation_patching.build_ablation(
            self.engine, self.tokens, position.contrast, self._prepare_edit(edit), "zero"
        )
        effects = ablation.patch_each_component("head", _MEASURED_HEAD_COUNT)
        return self._build_heatmap(position, -effects.heads[0], effects.exact.tolist(), float(effects.baseline))

    def compute_attention(self, query: Query, edit: Edit, head: Head) -> Attention:
        self.model.architecture.check_head(*head)
        position = self._get_position(query)
        _validate_memory("attention", position, 3 * self.model.n_heads * len(position.token_ids))
        patterns = []

        def store_pattern(_: np.ndarray, __: int, weights: Tensor) -> None:
            patterns.append(weights[0, head.head].clone())

        read_patterns(self.engine, [position.token_ids], [head.layer], self._prepare_edit(edit), store_pattern)
        segments = split_segments(self.tokens, position.token_ids)
        segment_weights = patterns[0][-1].split([len(segment.token_ids) for segment in segments])
        weights = [(segment.text, float(w.sum())) for segment, w in zip(segments, segment_weights, strict=True)]
        pool_size = math.ceil(len(position.token_ids) / _MAX_PATTERN_SIZE)
        pooled_pattern = F.max_pool2d(patterns[0][None], pool_size, ceil_mode=True)[0]
        return Attention(weights, pooled_pattern.double().round(decimals=4).tolist(), pool_size)

    def decode_head_output(self, query: Query, edit: Edit, head: Head) -> list[str]:
        """The top tokens of the output of `head` through the lens; none if that output is zero."""
        engine = self.engine
        self.model.architecture.check_head(*head)
        sequences = [self._get_position(query).token_ids]
        deltas = self._prepare_edit(edit)
        outputs = activations.collect_activations(engine, self.tokens, sequences, ["heads"], -1, [head.layer], deltas)[
            "heads"
        ]
        lens_output = outputs[0, :, head.head].to(engine.device) @ self._get_lens().maps[head].to(engine.device)
        if not lens_output.any():
            return []
        logits = engine.lm_head.project_to_vocabulary(lens_output)[0, : self.tokens.vocab_size]
        return self.tokens.get_token_labels(logits.topk(_LENS_TOKEN_COUNT).indices.tolist())

    def decode_ov_circuit(self, head: Head) -> list[SingularVector]:
        return self.model.decode_ov(head, top=5)[:4]

    def cite_sentence(self, query: Query, edit: Edit, variant: Variant) -> SentenceSources | None:
        """The sources of the sentence with the selected word, in the reply of `variant` or else in the other reply.

        None if the prompt has no documents, or neither reply has such a sentence.
        """
        prompt_query = query.model_copy(update={"selection": None})
        encoded_query = self._encode_query(query)
        prompt = build_prompt(self.model, query)
        if query.selection is None or not find_default_sources(prompt):
            return None
        selected_ids = [*query.selection.prefix_ids, *query.selection.word_ids]
        edits: dict[Variant, Edit] = {"base": Edit(), "edited": edit}
        for name in (variant, *edits.keys() - {variant}):
            reply_ids = self._get_reply_ids(*encoded_query, edits[name])
            if reply_ids[: len(selected_ids)] != selected_ids:
                continue
            citation = self._get_citation(prompt_query, edits[name])
            words = assign_words(self.tokens, reply_ids, citation) if citation.sentences else {}
            if selected_word := words.get(len(query.selection.prefix_ids)):
                sentence_index = selected_word[1]
                return SentenceSources(
                    variant=name,
                    word_indices=[word_index for word_index, index in words.values() if index == sentence_index],
                    parts=split_prompt(prompt, citation, sentence_index),
                    dependence=float(citation.sentence_dependence[sentence_index]),
                    threshold=citation.threshold,
                    heads=self.model.select_citation_heads().names,
                )
        return None

    def _cite_reply(self, query: Query, edit: Edit) -> Citation:
        reply_ids = self._get_reply_ids(*self._encode_query(query), edit)
        return self.model.cite_sources([build_prompt(self.model, query)], [reply_ids], edit=edit)[0]

    def _prepare_edit(self, edit: Edit) -> Deltas:
        return prepare_edits([edit], self.model.architecture)[0]

    def _build_heatmap(
        self, position: Position, values: Tensor, exact: list[list[bool]] | None, difference: float
    ) -> Heatmap:
        contrast = position.contrast
        toward_tokens = self.tokens.get_token_labels(contrast.toward[0][0])
        against_tokens = self.tokens.get_token_labels(contrast.against[0][0]) if contrast.against else None
        return Heatmap(values.tolist(), exact, difference, toward_tokens, against_tokens)

    def _resolve_position(self, query: Query) -> Position:
        return resolve_position(self.model, query, lambda: self._get_reply_ids(*self._encode_query(query), Edit()))

    def _encode_query(self, query: Query) -> tuple[tuple[int, ...], int]:
        """The prompt's token ids, and `query.max_new_tokens` limited to the context length."""
        prompt_ids = tuple(encode_prompt(self.model, query))
        if not self.engine.max_model_len:
            return prompt_ids, query.max_new_tokens
        return prompt_ids, min(query.max_new_tokens, self.engine.max_model_len - len(prompt_ids) + 1)

    def _generate_reply(self, query: Query, edit: Edit) -> Reply:
        prompt_ids, max_new_tokens = self._encode_query(query)
        reply_ids = self._get_reply_ids(prompt_ids, max_new_tokens, edit)
        words = split_words(self.tokens, reply_ids)
        if len(reply_ids) < max_new_tokens:
            return Reply(words, "stop")
        return Reply(words, "length" if max_new_tokens == query.max_new_tokens else "context_length")

    def _generate_reply_ids(self, prompt_ids: tuple[int, ...], max_new_tokens: int, edit: Edit) -> list[int]:
        sampling_params = SamplingParams(max_new_tokens=max_new_tokens)
        return self.engine.generate_ids([list(prompt_ids)], [self._prepare_edit(edit)], self.tokens, sampling_params)[
            0
        ][0]

    def _compute_layer_input(self, position: Position, layer: int) -> list[Tensor] | None:
        """The input of `layer`, which is constant while a slider moves. Only the packed backend can start from it."""
        token_ids = position.token_ids
        if layer == 0 or len(token_ids) > self.engine.capabilities.max_packed_length:
            return None
        return [self.engine.compute_hidden_states([token_ids], [len(token_ids)], range(layer))]

    @torch.no_grad()
    def _compute_top_tokens(self, position: Position, edit: Edit) -> WeightedTexts:
        deltas = self._prepare_edit(edit)
        layers = range(min(deltas, default=0), self.model.n_layers)
        layer_input = self._get_layer_input(position, layers.start)
        hidden = self.engine.compute_hidden_states([position.token_ids], [1], layers, layer_input, deltas)
        probabilities = self.engine.lm_head.compute_logits(hidden)[0].float().softmax(-1)
        top = probabilities[: self.tokens.vocab_size].topk(_NEXT_TOKEN_COUNT)
        return list(zip(self.tokens.get_token_labels(top.indices.tolist()), top.values.tolist(), strict=True))


def _validate_memory(panel_name: str, position: Position, floats_per_token: int) -> None:
    """Raise InputError if `floats_per_token` exceed the free memory, since an OOM kill would lose unsaved scales."""
    token_count = len(position.contrast.get_longest_rows()[0])
    required_bytes = 4 * floats_per_token * token_count
    free_bytes = psutil.virtual_memory().available
    if required_bytes > free_bytes:
        raise InputError(
            f"{panel_name} over {token_count:,} tokens would take about {required_bytes / 1e9:,.1f} GB, "
            f"and {free_bytes / 1e9:,.1f} GB is free; shorten the prompt"
        )
