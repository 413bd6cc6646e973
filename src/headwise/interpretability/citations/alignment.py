"""The token positions of character spans. Decoding gives the offsets, so any tokenizer and token ids work."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np

from headwise.engine.scheduler import Array
from headwise.interpretability.citations.result import Span
from headwise.modeling.tokenizer import TokenizerWrapper

_MAX_TOKENS_PER_GROUP = 16
_SEGMENT = re.compile(r"\\u[0-9a-f]{4}|\\.|[A-Za-z0-9]+|\S")


class DecodedTokens:
    """The `text` of `token_ids` with special tokens, and each token's character range `starts[i]:ends[i]`.

    Tokens that hold parts of one character share a range.
    """

    def __init__(self, tokens: TokenizerWrapper, token_ids: Sequence[int]) -> None:
        visible_ids = set(token_ids)
        pieces = tokens.decode(([token_id] for token_id in token_ids), visible_ids)
        self.starts = np.zeros(len(pieces), np.int64)
        self.ends = np.zeros(len(pieces), np.int64)
        texts = []
        offset = 0
        start = 0
        while start < len(pieces):
            text = pieces[start]
            end = start + 1
            while text.endswith("\N{REPLACEMENT CHARACTER}") and end < min(len(pieces), start + _MAX_TOKENS_PER_GROUP):
                end += 1
                (text,) = tokens.decode([list(token_ids[start:end])], set(token_ids[start:end]))
            texts.append(text)
            self.starts[start:end] = offset
            offset += len(text)
            self.ends[start:end] = offset
            start = end
        self.text = "".join(texts)

    def find_tokens(self, start: int, end: int) -> tuple[int, int]:
        """Return the range of the tokens that overlap `text[start:end]`."""
        return int(np.searchsorted(self.ends, start, "right")), int(np.searchsorted(self.starts, end))

    def find_token_ranges(self, content: str, spans: Sequence[Span], first_token: int, last_token: int) -> Array:
        """[span, 2]: the first token and the end token of each of `spans` of `content`.

        The tokens `first_token:last_token` hold `content`. A span that the template drops has an empty range.
        """
        if first_token >= last_token or not spans:
            return np.zeros((len(spans), 2), np.int64)
        window_start = self.starts[first_token]
        offsets = _align_characters(content, self.text[window_start : self.ends[last_token - 1]])
        ranges = np.zeros((len(spans), 2), np.int64)
        for index, span in enumerate(spans):
            matched = offsets[span.start : span.end]
            matched = matched[matched >= 0] + window_start
            if len(matched):
                ranges[index] = self.find_tokens(matched[0], matched[-1] + 1)
        return ranges


def _align_characters(content: str, rendered: str) -> Array:
    """[character]: the offset in `rendered` of each character of `content`, or -1.

    Templates trim and escape text, and tokenizers normalize it. Changed text is mapped linearly to what replaces it.
    """
    offsets = np.full(len(content), -1)
    stripped = content.strip()
    if (start := rendered.find(stripped)) >= 0:
        indent = len(content) - len(content.lstrip())
        offsets[indent : indent + len(stripped)] = start + np.arange(len(stripped))
        return offsets
    segments = list(_SEGMENT.finditer(content))
    rendered_segments = list(_SEGMENT.finditer(rendered))
    matcher = SequenceMatcher(None, [item[0] for item in segments], [item[0] for item in rendered_segments])
    for _, first, end, rendered_first, rendered_end in matcher.get_opcodes():
        if first == end or rendered_first == rendered_end:
            continue
        boundaries = np.linspace(rendered_first, rendered_end, end - first + 1).astype(int)
        for segment, low, high in zip(segments[first:end], boundaries, boundaries[1:], strict=False):
            last_offset = rendered_segments[max(low, high - 1)].end() - 1
            offsets[slice(*segment.span())] = np.linspace(rendered_segments[low].start(), last_offset, len(segment[0]))
    return offsets
