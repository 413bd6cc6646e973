"""A prompt and its reply as token ids, with the token ranges of the sources and of the reply's sentences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import regex
import torch
import torch.nn.functional as F
from torch import Tensor

from headwise.data.conversations import Message
from headwise.data.normalization import UNSPACED_SCRIPTS
from headwise.engine.scheduler import Array
from headwise.interpretability.citations.alignment import DecodedTokens
from headwise.interpretability.citations.result import Span
from headwise.interpretability.citations.sources import (
    PromptText,
    find_default_sources,
    find_sentences,
    get_content,
    get_question,
    locate_sources,
    remove_sources,
    replace_content,
)
from headwise.modeling.chat_template import count_common_prefix
from headwise.modeling.messages import get_text, normalize_conversation
from headwise.modeling.tokenizer import Prompt, Reply, TokenizerWrapper, is_token_ids

_MARKER = "zqmarkerqz"
_BOUNDARY_TOKEN_COUNT = 2  # by which a marker can change the tokenization beyond itself
_WORD = regex.compile(rf"(?P<reference>\[[\d, ]+\])|[{UNSPACED_SCRIPTS}]|[\w--[{UNSPACED_SCRIPTS}]]+", regex.VERSION1)
_OTHER_TOKEN_WEIGHT = 0.01  # of punctuation, references such as "[2]", and the words of the question


@dataclass(frozen=True, eq=False)
class CitationExample:
    """`source_ranges` [source, 2] index `prompt_ids`."""

    prompt: PromptText | None
    """None for token ids."""
    reply: Reply
    question: str
    prompt_ids: list[int]
    reply_ids: list[int]
    sources: list[Span]
    sentences: list[Span]
    source_ranges: Array
    token_weights: Tensor
    """[1 + sentence, reply token]: the weights in the whole reply, then in each sentence. A row's largest is 1."""

    def encode_without(self, tokens: TokenizerWrapper, source_indices: Sequence[int]) -> list[int]:
        """Return `prompt_ids` without the sources at `source_indices`, or a line break if nothing remains."""
        if self.prompt is None:
            is_kept = np.ones(len(self.prompt_ids), bool)
            for index in source_indices:
                is_kept[slice(*self.source_ranges[index])] = False
            return np.array(self.prompt_ids)[is_kept].tolist() or tokens.tokenize(["\n"])[0]
        prompt = remove_sources(self.prompt, [self.sources[index] for index in source_indices])
        if isinstance(prompt, str) and not prompt.strip():
            prompt = "\n"
        return tokens.encode_pairs([prompt], [self.reply])[0][0]


def build_example(
    tokens: TokenizerWrapper,
    prompt: Prompt,
    reply: Reply,
    pair: tuple[list[int], list[int]],
    sources: Sequence[str | Span] | None,
) -> CitationExample:
    """`pair` is the encoding of `prompt` and `reply`. `sources` default to the sentences of the prompt's documents."""
    prompt_ids, reply_ids = pair
    decoded_prompt = DecodedTokens(tokens, prompt_ids)
    prompt_text = decoded_prompt.text if is_token_ids(prompt) else _as_prompt_text(prompt)
    spans = find_default_sources(prompt_text) if sources is None else locate_sources(prompt_text, sources)
    source_ranges = np.zeros((len(spans), 2), np.int64)
    for message_index in {span.message_index for span in spans}:
        content = get_content(prompt_text, message_index)
        window = 0, len(prompt_ids)
        if not is_token_ids(prompt) and decoded_prompt.text.count(content.strip()) != 1:
            window = _find_message_tokens(tokens, prompt_text, message_index, reply, prompt_ids)
        indices = [index for index, span in enumerate(spans) if span.message_index == message_index]
        source_ranges[indices] = decoded_prompt.find_token_ranges(content, [spans[i] for i in indices], *window)

    decoded_reply = DecodedTokens(tokens, reply_ids)
    reply_text = _get_reply_text(reply, decoded_reply)
    sentences = find_sentences(reply_text, 0, len(reply_text))
    sentence_ranges = decoded_reply.find_token_ranges(reply_text, sentences, 0, len(reply_ids))
    question = get_question(prompt_text, spans)
    return CitationExample(
        prompt=None if is_token_ids(prompt) else prompt_text,
        reply=reply,
        question=question,
        prompt_ids=prompt_ids,
        reply_ids=reply_ids,
        sources=spans,
        sentences=sentences,
        source_ranges=source_ranges,
        token_weights=_compute_token_weights(decoded_reply, sentence_ranges, question),
    )


def _as_prompt_text(prompt: Prompt) -> PromptText:
    """Return a text as it is, and a conversation with each message's content as one text."""
    if isinstance(prompt, str):
        return prompt
    conversation = normalize_conversation(prompt)
    messages: list[Message] = [{**message, "content": get_text(message)} for message in conversation]
    return replace(conversation, messages=tuple(messages))


def _get_reply_text(reply: Reply, decoded_reply: DecodedTokens) -> str:
    if isinstance(reply, str):
        return reply
    if isinstance(reply, Mapping):
        return get_text(reply)
    return decoded_reply.text


def _compute_token_weights(decoded_reply: DecodedTokens, sentence_ranges: Array, question: str) -> Tensor:
    """See `CitationExample.token_weights`. A word of `question` has little weight, since the reply may copy it."""
    question_words = {match[0].casefold() for match in _WORD.finditer(question)}
    word_weights = torch.full((len(decoded_reply.starts),), _OTHER_TOKEN_WEIGHT)
    for match in _WORD.finditer(decoded_reply.text):
        if not match["reference"] and match[0].casefold() not in question_words:
            word_weights[slice(*decoded_reply.find_tokens(*match.span()))] = 1
    weights = torch.zeros(1 + len(sentence_ranges), len(word_weights))
    for row, (start, end) in enumerate(sentence_ranges.tolist(), 1):
        weights[[0, row], start:end] = word_weights[start:end]
    return F.normalize(weights, torch.inf) if len(word_weights) else weights


def _find_message_tokens(
    tokens: TokenizerWrapper, prompt: PromptText, message_index: int | None, reply: Reply, prompt_ids: list[int]
) -> tuple[int, int]:
    """Return the range of `prompt_ids` that changes if a marker replaces the message at `message_index`."""
    ((marked_ids, _),) = tokens.encode_pairs([replace_content(prompt, message_index, _MARKER)], [reply])
    start = count_common_prefix(prompt_ids, marked_ids)
    end = len(prompt_ids) - count_common_prefix(prompt_ids[::-1], marked_ids[::-1])
    return max(0, start - _BOUNDARY_TOKEN_COUNT), min(len(prompt_ids), end + _BOUNDARY_TOKEN_COUNT)
