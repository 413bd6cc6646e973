"""Scores of sources from the attention of a reply's tokens, and the reply's dependence on all sources together."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from headwise.edits.heads import Head
from headwise.edits.hook import Deltas
from headwise.engine.engine import Engine
from headwise.engine.reply_attention import read_reply_attention
from headwise.interpretability.citations.examples import CitationExample
from headwise.interpretability.citations.near_duplicates import redistribute_scores
from headwise.interpretability.citations.overlap import compute_overlap
from headwise.interpretability.citations.result import Citation, CitationHeads
from headwise.modeling.tokenizer import TokenizerWrapper

_SURPRISAL_OFFSET = 5.0  # in nats; it keeps the dependence of a reply that is likely without its sources near 0


def score_examples(
    engine: Engine, tokens: TokenizerWrapper, examples: Sequence[CitationExample], heads: CitationHeads, deltas: Deltas
) -> list[Citation]:
    """Return the citation of each of `examples`, from one forward pass with its sources and a short one without."""
    head_weights = torch.tensor(heads.weights) / sum(heads.weights)
    scored = [example for example in examples if example.sources and example.sentences]
    attention = {example: torch.zeros(len(example.reply_ids), len(example.sources)) for example in examples}

    def add_attention(index: int, head_indices: list[int], rows: slice, pattern: Tensor) -> None:
        if index < len(scored):
            mean_pattern = torch.einsum("h,hqk->qk", head_weights[head_indices], pattern)
            attention[scored[index]][rows] += sum_by_source(mean_pattern, scored[index])

    pairs = [(example.prompt_ids, example.reply_ids) for example in scored]
    pairs += [(example.encode_without(tokens, range(len(example.sources))), example.reply_ids) for example in scored]
    logprobs = read_reply_attention(engine, pairs, [Head.parse(name) for name in heads.names], deltas, add_attention)
    dependence = {
        example: _compute_dependence(example, logprobs[index], logprobs[len(scored) + index])
        for index, example in enumerate(scored)
    }
    return [
        _build_citation(example, attention[example], dependence.get(example), heads.threshold) for example in examples
    ]


def sum_by_source(pattern: Tensor, example: CitationExample) -> Tensor:
    """[..., source]: the sum of `pattern` [..., key] over each source, without key 0, which is an attention sink."""
    cumulative_weights = F.pad(pattern[..., 1:].cumsum(-1), (2, 0))
    starts, ends = torch.from_numpy(example.source_ranges.T)
    return cumulative_weights[..., ends] - cumulative_weights[..., starts]


def _compute_dependence(example: CitationExample, logprobs: Tensor, ablated_logprobs: Tensor) -> Tensor:
    """[1 + sentence]: the share of the weighted surprisal without the sources that the sources remove."""
    weights = example.token_weights
    return weights @ (logprobs - ablated_logprobs) / (_SURPRISAL_OFFSET - weights @ ablated_logprobs)


def _build_citation(
    example: CitationExample, attention: Tensor, dependence: Tensor | None, threshold: float
) -> Citation:
    """`attention` is [reply token, source]. `dependence` is None if `example` has no sources or no sentences."""
    weights = example.token_weights
    attention_scores = weights @ attention / weights.sum(1, keepdim=True).clamp(min=1)
    if dependence is None:
        dependence = torch.zeros(len(weights))
    texts = [sentence.text for sentence in example.sentences]
    source_texts = [source.text for source in example.sources]
    sentence_scores = redistribute_scores(attention_scores[1:], texts, source_texts, example.question)
    sentence_weights = F.normalize(weights[1:].sign() @ weights[0], p=1, dim=0)
    overlap = compute_overlap([" ".join(texts), *texts], [*source_texts, " ".join(source_texts)], example.question)
    return Citation(
        sources=tuple(example.sources),
        sentences=tuple(example.sentences),
        scores=sentence_weights @ sentence_scores,
        sentence_scores=sentence_scores,
        attention_scores=attention_scores[0],
        context_dependence=float(dependence[0]),
        sentence_dependence=dependence[1:],
        threshold=threshold,
        overlap_scores=overlap[0, :-1],
        sentence_overlap_scores=overlap[1:, :-1],
        context_overlap=float(overlap[0, -1]),
    )
