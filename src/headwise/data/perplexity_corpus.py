"""The perplexity corpus: a text, split into passages that are sampled uniformly."""

import random
import re
from dataclasses import dataclass
from itertools import cycle

from headwise.data.builtin_files import BUILTIN_DIRECTORY
from headwise.io.files import Source, read_text

_MAX_CHUNK_LENGTH = 400  # characters; a longer line is split between words
# In multiples of the chunk length. Long passages are included because some edits degrade with position.
_PASSAGE_LENGTHS = 0.75, 0.75, 0.75, 1.25, 0.75, 0.75, 6
_MAX_PASSAGE_COUNT = 8000
_MIN_KEY_LENGTH = 30  # characters; a shorter chunk, such as a heading, can occur in unrelated passages


@dataclass(frozen=True)
class Passage:
    pieces: tuple[str, ...]

    @property
    def text(self) -> str:
        return "".join(self.pieces).strip()

    def get_keys(self) -> list[str]:
        """Return the lines that identify this passage in another file with the same text."""
        lines = [" ".join(chunk.split()) for chunk in self.pieces]
        return [line for line in lines if len(line) >= _MIN_KEY_LENGTH] or [self.text]


def read_passages(source: Source | None, encoding: str, seed: int) -> list[Passage]:
    """Return the shuffled passages of `source`, or of the built-in corpus. A short text gets shorter passages."""
    text = read_text(source, encoding=encoding) if source else read_text(BUILTIN_DIRECTORY / "neutral.txt")
    chunk_length = min(_MAX_CHUNK_LENGTH, max(_MIN_KEY_LENGTH, len(text) // 64))
    passage_lengths = cycle(_PASSAGE_LENGTHS)
    remaining_length = next(passage_lengths) * chunk_length
    passages = []
    chunks = []
    for match in re.finditer(rf"(?:.{{1,{chunk_length}}}(?!\S)|.{{1,{chunk_length}}})\s*", text):
        chunks.append(match[0])
        remaining_length -= len(match[0])
        if remaining_length <= 0:
            passages.append(Passage(tuple(chunks)))
            chunks = []
            remaining_length = next(passage_lengths) * chunk_length
    passages.append(Passage(tuple(chunks)))
    passages = [passage for passage in passages if passage.text]
    return random.Random(seed).sample(passages, min(len(passages), _MAX_PASSAGE_COUNT))
