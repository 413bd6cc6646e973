"""Recognising offensive English text by its words, so that reports and the terminal can hide it."""

import re
from collections.abc import Iterable
from functools import cache

from headwise.data.builtin_files import BUILTIN_DIRECTORY


@cache
def _compile_word_pattern() -> re.Pattern[str]:
    """The built-in list has one regular expression for each word. The pattern also matches its plural."""
    words = (BUILTIN_DIRECTORY / "offensive.txt").read_text(encoding="utf-8").split()
    return re.compile(rf"\b(?:{'|'.join(words)})s?\b", re.IGNORECASE)


def has_offensive_words(texts: Iterable[str]) -> bool:
    """Whether any of `texts` contains profanity, a slur or an insult from the built-in list."""
    return any(map(_compile_word_pattern().search, texts))


def mask_offensive_text(text: str) -> str:
    """`text`, or a placeholder if it contains a word from the built-in list."""
    return "[offensive text]" if has_offensive_words([text]) else text
