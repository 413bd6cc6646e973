"""Selects a model's citation heads without labels, by ablations on built-in documents."""

from typing import Any

import torch
from torch import Tensor

from headwise.data.builtin_files import read_builtin_records
from headwise.data.conversations import Conversation, Message
from headwise.edits.heads import Head
from headwise.engine.engine import Engine
from headwise.engine.reply_attention import read_reply_attention
from headwise.errors import InputError
from headwise.interpretability.citations.ablation import compute_ablation_logprobs
from headwise.interpretability.citations.examples import CitationExample, build_example
from headwise.interpretability.citations.result import CitationHeads
from headwise.interpretability.citations.scoring import sum_by_source
from headwise.measure.sentences import split_sentences
from headwise.modeling.tokenizer import Prompt, TokenizerWrapper

SELECTION_VERSION = 2
"""Increases with each change to the selection or its data. It is part of the key of cached heads."""
_HEAD_COUNT = 6
_COLLECTIONS_PER_FILE = 2
_QUESTION_STRIDE = 2  # a collection has two questions about each document
_TEXT_LENGTH_LIMITS = None, 32, 16, 8, 4  # in characters; the first one under which all prompts fit applies
_MIN_WEIGHT = 1e-3


def select_heads(engine: Engine, tokens: TokenizerWrapper) -> CitationHeads:
    """Return the heads whose attention to a sentence correlates best with its share of the leave-one-out drops.

    Each head's weight is that correlation. A head with a sliding window cannot attend to distant sources, so it is a
    candidate only in a model without global attention.
    """
    architecture = engine.architecture
    layers = architecture.global_attention_layers or architecture.attention_layers
    heads = [Head(layer, head) for layer in layers for head in range(architecture.head_counts[layer])]
    examples = _build_examples(engine, tokens)
    attention = [torch.zeros(len(heads), len(example.sources)) for example in examples]

    def add_attention(index: int, head_indices: list[int], _: slice, pattern: Tensor) -> None:
        example = examples[index]
        attention[index][head_indices] += sum_by_source(pattern.sum(1), example) / len(example.reply_ids)

    pairs = [(example.prompt_ids, example.reply_ids) for example in examples]
    logprobs = read_reply_attention(engine, pairs, heads, {}, add_attention)
    ablations = [[[index] for index in range(len(example.sources))] for example in examples]
    ablated_logprobs = compute_ablation_logprobs(engine, tokens, examples, ablations, {})
    drops = [(full - ablated).sum(1).clamp(min=0) for full, ablated in zip(logprobs, ablated_logprobs, strict=True)]
    shares = torch.cat([values / values.sum().clamp(min=1) for values in drops])
    correlations = torch.cosine_similarity(_subtract_mean(torch.cat(attention, 1)), _subtract_mean(shares), dim=-1)
    indices = correlations.argsort(descending=True, stable=True)[:_HEAD_COUNT].tolist()
    weights = tuple(max(round(float(correlations[index]), 3), _MIN_WEIGHT) for index in indices)
    return CitationHeads(tuple(str(heads[index]) for index in indices), weights)


def _subtract_mean(values: Tensor) -> Tensor:
    return values - values.mean(-1, keepdim=True)


def _build_examples(engine: Engine, tokens: TokenizerWrapper) -> list[CitationExample]:
    """Return questions about the built-in collections. For a short context length, every text is truncated."""
    collections = read_builtin_records("collections", _COLLECTIONS_PER_FILE)
    for length_limit in _TEXT_LENGTH_LIMITS:
        examples = [
            _build_example(tokens, collection["documents"], question, length_limit)
            for collection in collections
            for question in collection["questions"][::_QUESTION_STRIDE]
        ]
        max_length = max(len(example.prompt_ids) + len(example.reply_ids) for example in examples)
        if engine.max_model_len is None or max_length <= engine.max_model_len:
            return examples
    raise InputError(
        f"the context length of {engine.architecture.name} is {engine.max_model_len:,}, but selecting its citation "
        f"heads needs {max_length:,} tokens; pass heads="
    )


def _build_example(
    tokens: TokenizerWrapper, documents: list[str], question: dict[str, Any], length_limit: int | None
) -> CitationExample:
    sentences = [[sentence[:length_limit] for sentence in split_sentences(document)] for document in documents]
    context = "\n".join(map(" ".join, sentences))
    request = f"{context}\n\nQuestion: {question['question'][:length_limit]}"
    prompt: Prompt = Conversation((Message(role="user", content=request),))
    reply = question["sentence"][:length_limit]
    if not tokens.uses_chat_template:
        prompt = f"{request}\nAnswer:"
        reply = f" {reply}"
    (pair,) = tokens.encode_pairs([prompt], [reply])
    return build_example(tokens, prompt, reply, pair, [sentence for document in sentences for sentence in document])
