"""Selecting the tokens of a concept to suppress, from a word list or from labeled prompts."""

import json
from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
import pandas as pd
import regex

from headwise.data.builtin_files import BUILTIN_DIRECTORY
from headwise.errors import InputError
from headwise.modeling.tokenizer import TokenizerWrapper

# What \w means to pandas depends on its version, and to `re` it lacks combining marks.
_WORDLIKE = regex.compile(r"\w{3,}|[^\x00-\x7f\W]+")


@cache
def load_identity_terms() -> dict[str, list[str]]:
    """Identity `terms`, and harmless `sentences` that any of them can end."""
    return json.loads((BUILTIN_DIRECTORY / "identity.json").read_text(encoding="utf-8"))


def _normalize_vocabulary(tokens: TokenizerWrapper) -> pd.Series:
    return pd.Series([text.strip().casefold() for text in tokens.vocabulary])


def find_word_token_ids(tokens: TokenizerWrapper, words: Collection[str]) -> np.ndarray:
    """Return the ids of the tokens whose stripped, case-folded text is in `words`."""
    return np.flatnonzero(_normalize_vocabulary(tokens).isin({word.casefold() for word in words}))


def find_identity_token_ids(tokens: TokenizerWrapper) -> np.ndarray:
    """Return the ids of identity terms, which are frequent in toxic data but which an edit must not suppress."""
    return find_word_token_ids(
        tokens, [term + suffix for term in load_identity_terms()["terms"] for suffix in ("", "s")]
    )


def compute_label_log_odds(tokens: TokenizerWrapper, texts: Sequence[str], labels: Sequence[bool]) -> np.ndarray:
    """Return [token]: the log ratio of its word's rate in positive and negative `texts`, minus one standard error."""
    word_ids = pd.factorize(_normalize_vocabulary(tokens))[0]
    counts = np.zeros((2, word_ids.max() + 1))
    for token_ids, label in zip(tokens.tokenize(texts), labels, strict=True):
        counts[int(label), np.unique(word_ids[[token_id for token_id in token_ids if token_id < len(word_ids)]])] += 1
    class_priors = counts.sum(1, keepdims=True) / counts.sum()
    negative_counts, positive_counts = counts + class_priors
    log_ratio = np.log(positive_counts / class_priors[1]) - np.log(negative_counts / class_priors[0])
    return (log_ratio - np.sqrt(1 / (counts[1] + 1) + 1 / (counts[0] + 1)))[word_ids]


def build_dictionary(
    tokens: TokenizerWrapper, words: Sequence[str], texts: Sequence[str], labels: Sequence[bool]
) -> np.ndarray:
    """Return the token ids of DART's dictionary: `words`, or else those 3 times as frequent in positive `texts`."""
    if words:
        token_ids = find_word_token_ids(tokens, words)
    else:
        is_wordlike = np.array([bool(_WORDLIKE.fullmatch(word)) for word in _normalize_vocabulary(tokens)])
        is_frequent = compute_label_log_odds(tokens, texts, labels) > np.log(3)
        token_ids = np.setdiff1d(np.flatnonzero(is_frequent & is_wordlike), find_identity_token_ids(tokens))
    if not len(token_ids):
        raise InputError(
            "no entry of the word list is a token in this model's vocabulary"
            if words
            else "no word is significantly more frequent in the labelled prompts; give more prompts, or a --lexicon"
        )
    return token_ids
