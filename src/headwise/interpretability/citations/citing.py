"""`Model.cite_sources`: its arguments, the scores, and their verification."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from headwise.edits.heads import Head
from headwise.edits.hook import Deltas
from headwise.engine.engine import Engine
from headwise.errors import InputError
from headwise.interpretability.arguments import Answers, as_list, as_prompt_list, broadcast_to_prompts
from headwise.interpretability.citations.ablation import compute_ablation_logprobs
from headwise.interpretability.citations.examples import CitationExample, build_example
from headwise.interpretability.citations.result import Citation, CitationHeads, Span
from headwise.modeling.tokenizer import Prompt, Reply, TokenizerWrapper, is_token_ids

Replies = Answers | Mapping[str, Any] | Iterable[Reply]
Sources = Iterable[str | Span] | Iterable[Iterable[str | Span] | None]


def build_examples(
    engine: Engine, tokens: TokenizerWrapper, prompts: Sequence[Prompt], replies: Replies, sources: Sources | None
) -> list[CitationExample]:
    """Validate the arguments of `Model.cite_sources`, and return one example for each of `prompts`."""
    reply_list = _parse_replies(replies, prompts)
    source_lists = _parse_sources(sources, prompts)
    pairs = tokens.encode_pairs(prompts, reply_list)
    engine.validate_prompt_lengths([prompt_ids + reply_ids[:-1] for prompt_ids, reply_ids in pairs])
    examples = []
    for number, arguments in enumerate(zip(prompts, reply_list, pairs, source_lists, strict=True), 1):
        try:
            examples.append(build_example(tokens, *arguments))
        except InputError as error:
            raise InputError(f"prompt {number}: {error}") from None
    return examples


def parse_heads(engine: Engine, heads: CitationHeads | str | Iterable[str]) -> CitationHeads:
    """Return `heads`, with equal weights if they are names. Raise InputError if the model lacks one."""
    if not isinstance(heads, CitationHeads):
        names = tuple(str(Head.parse(name)) for name in as_list(heads, "heads"))
        heads = CitationHeads(names, (1.0,) * len(names))
    for name in heads.names:
        engine.architecture.check_head(*Head.parse(name))
    return heads


def verify_top_sources(
    engine: Engine,
    tokens: TokenizerWrapper,
    examples: Sequence[CitationExample],
    citations: Sequence[Citation],
    source_count: int,
    deltas: Deltas,
) -> list[Citation]:
    """Return `citations` with the `ablation_drops` of their `source_count` highest-scoring sources."""
    top_indices = [
        citation.scores.argsort(descending=True, stable=True)[:source_count].tolist() if citation.sentences else []
        for citation in citations
    ]
    ablations = [[[], *([index] for index in indices)] if indices else [] for indices in top_indices]
    all_logprobs = compute_ablation_logprobs(engine, tokens, examples, ablations, deltas)
    return [
        replace(citation, ablation_drops=dict(zip(indices, (logprobs[:1] - logprobs[1:]).sum(1).tolist(), strict=True)))
        for citation, indices, logprobs in zip(citations, top_indices, all_logprobs, strict=True)
    ]


def _parse_replies(replies: Any, prompts: Sequence[Prompt]) -> list[Reply]:
    entries: list[Any] = [replies] if isinstance(replies, Mapping) else as_list(replies, "replies")
    if not any(isinstance(entry, Mapping) for entry in entries):
        entries = as_prompt_list(entries, "replies")  # converts tensors, and reads flat token ids as one reply
    entries = ["" if entry in ([], ()) else entry for entry in entries]
    for entry in entries:
        is_message = isinstance(entry, Mapping) and entry.get("role") == "assistant"
        if not (isinstance(entry, str) or is_message or is_token_ids(entry)):
            raise InputError(f"a reply must be a text, an assistant message or token ids, not {entry!r:.60}")
    return broadcast_to_prompts(entries, prompts, "replies")


def _parse_sources(sources: Sources | None, prompts: Sequence[Prompt]) -> list[list[str | Span] | None]:
    """Return each prompt's sources. A flat list of sources applies to every prompt."""
    if sources is None:
        return [None] * len(prompts)
    entries = as_list(sources, "sources")
    if all(isinstance(entry, str | Span) for entry in entries):
        return [entries] * len(prompts)
    if len(entries) != len(prompts):
        raise InputError(f"sources must have one list for each of the {len(prompts)} prompts, not {len(entries)}")
    return [None if entry is None else as_list(entry, "sources") for entry in entries]
