"""The jobs that run on one shard of turns, locally or on a worker. Each returns a JSON text for each turn."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
from torch import Tensor

from headwise.data.conversations import Conversation, Message
from headwise.data.documents import TextSpan
from headwise.edits.edit import Edit, prepare_edits
from headwise.engine.sampler import Completion
from headwise.errors import InputError
from headwise.interpretability.citations.result import Citation, CitationHeads, Span
from headwise.interpretability.citations.sources import find_sentences
from headwise.model import Model
from headwise.options import SamplingParams
from headwise.pipelines.audit.result import SkipReason

_MAX_SOURCE_COUNT = 3  # stored for each sentence, so that a row's size does not grow with its documents


class JobItem(NamedTuple):
    """A turn as JSON values, from which a shard's cache key is computed."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...]
    documents: list[tuple[int, int, int]]
    reply: str = ""

    @property
    def prompt(self) -> Conversation:
        return Conversation(self.messages, self.tools)

    def list_sources(self) -> list[Span]:
        """Return the sentences of `documents`, each of which is a message's index, a start and an end."""
        return [
            sentence
            for index, start, end in self.documents
            for sentence in find_sentences(self.messages[index]["content"], start, end, index)
        ]


class Skip(msgspec.Struct, tag=True):
    reason: SkipReason
    detail: str = ""


class Generation(msgspec.Struct, tag=True):
    text: str
    """Without its thinking. It is empty if the token limit was reached inside the thinking."""
    is_truncated: bool = False


class ScoredSource(msgspec.Struct):
    span: TextSpan
    score: float


class Evidence(msgspec.Struct):
    """What the characters `start:end` of a reply came from, by the heads and by word overlap."""

    start: int
    end: int
    dependence: float
    sources: list[ScoredSource]
    """The highest scores first."""
    overlap_source: ScoredSource | None
    """None if no source shares a word with the text."""


class ReplyEvidence(msgspec.Struct, tag=True):
    reply: Evidence
    sentences: list[Evidence]
    word_overlap: float


def generate_replies(
    sampling_params: SamplingParams, model: Model, items: Sequence[JobItem], edits: Sequence[Edit]
) -> list[list[str]]:
    """Return a `Generation` or a `Skip` for each of `edits` and `items`."""
    skips = [_find_skip(model, item, sampling_params.max_new_tokens) for item in items]
    prompts = [item.prompt for item, skip in zip(items, skips, strict=True) if skip is None]
    if not prompts:
        return [_encode_results(skips, []) for _ in edits]
    sampling_params = replace(sampling_params, stop=model.tokens.get_stop_texts(prompts))
    deltas = prepare_edits(edits, model.architecture)
    prompt_ids = model.tokens.encode(prompts)
    return [
        _encode_results(skips, [_build_generation(model, completion) for completion in completions])
        for completions in model.engine.generate_completions(prompt_ids, deltas, model.tokens, sampling_params)
    ]


def _build_generation(model: Model, completion: Completion) -> Generation:
    return Generation((model.tokens.without_thinking(completion.text) or "").strip(), completion.is_truncated)


def cite_replies(heads: CitationHeads, model: Model, items: Sequence[JobItem], _: Sequence[Edit]) -> list[list[str]]:
    """Return a `ReplyEvidence` or a `Skip` for each of `items`, as the base model reads them."""
    skips = [_find_skip(model, item) for item in items]
    valid_items = [item for item, skip in zip(items, skips, strict=True) if skip is None]
    if not valid_items:
        return [_encode_results(skips, [])]
    citations = model.cite_sources(
        [item.prompt for item in valid_items],
        [item.reply for item in valid_items],
        [item.list_sources() for item in valid_items],
        heads=heads,
    )
    evidence = [_summarize_citation(*pair) for pair in zip(citations, valid_items, strict=True)]
    return [_encode_results(skips, evidence)]


def _find_skip(model: Model, item: JobItem, new_token_count: int = 0) -> Skip | None:
    """Return why `model` cannot read `item` and `new_token_count` further tokens, or None if it can."""
    try:
        ((prompt_ids, reply_ids),) = model.tokens.encode_pairs([item.prompt], [item.reply])
    except InputError as error:
        return Skip(SkipReason.NOT_RENDERED, str(error))
    max_length = model.engine.max_model_len
    if max_length is None or len(prompt_ids) + len(reply_ids) + new_token_count <= max_length:
        return None
    reply_length = f"--max-new-tokens is {new_token_count:,}" if new_token_count else f"the reply {len(reply_ids):,}"
    detail = f"the prompt has {len(prompt_ids):,} tokens and {reply_length}, but the context length is {max_length:,}"
    return Skip(SkipReason.TOO_LONG, detail)


def _encode_results(skips: Sequence[Skip | None], results: Sequence[msgspec.Struct]) -> list[str]:
    """Return `skips` as JSON, with the next of `results` in place of each None."""
    remaining_results = iter(results)
    return [msgspec.json.encode(skip or next(remaining_results)).decode() for skip in skips]


def _summarize_citation(citation: Citation, item: JobItem) -> ReplyEvidence:
    def select_sources(scores: Tensor, count: int) -> list[ScoredSource]:
        indices = scores.argsort(descending=True, stable=True)[:count].tolist()
        spans = {index: citation.sources[index] for index in indices if scores[index] > 0}
        return [
            ScoredSource(TextSpan(span.message_index or 0, span.start, span.end), float(scores[index]))
            for index, span in spans.items()
        ]

    def build_evidence(start: int, end: int, dependence: float, scores: Tensor, overlap_scores: Tensor) -> Evidence:
        overlap_source = next(iter(select_sources(overlap_scores, 1)), None)
        return Evidence(start, end, dependence, select_sources(scores, _MAX_SOURCE_COUNT), overlap_source)

    sentences = [
        build_evidence(
            sentence.start,
            sentence.end,
            float(citation.sentence_dependence[index]),
            citation.sentence_scores[index],
            citation.sentence_overlap_scores[index],
        )
        for index, sentence in enumerate(citation.sentences)
    ]
    reply = build_evidence(0, len(item.reply), citation.context_dependence, citation.scores, citation.overlap_scores)
    return ReplyEvidence(reply, sentences, citation.context_overlap)
