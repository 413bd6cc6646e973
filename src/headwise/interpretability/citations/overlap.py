"""The word-overlap baseline."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headwise.data.normalization import normalize_words


def compute_overlap(texts: Sequence[str], sources: Sequence[str], question: str) -> Tensor:
    """[text, source]: the share of a text's distinct words, less those of `question`, that occur in a source.

    A text that has only words of `question` is compared with all of its words.
    """
    question_words = _collect_words(question)
    source_words = [_collect_words(source) for source in sources]
    shares = torch.zeros(len(texts), len(sources))
    for index, text in enumerate(texts):
        words = _collect_words(text) - question_words or _collect_words(text)
        shares[index] = torch.tensor([len(words & other_words) / max(1, len(words)) for other_words in source_words])
    return shares


def _collect_words(text: str) -> set[str]:
    return set(normalize_words(text).split())
