"""Redistributes attention among near-duplicate sources, of which heads prefer the first whatever the reply says."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from headwise.data.normalization import normalize_words

_MIN_SIMILARITY = 0.3  # the Jaccard index of two sources' n-grams
_LOGIT_PER_MATCH = 2.0
_MAX_REDISTRIBUTED_SOURCES = 16  # for each sentence; it keeps the cost linear in the number of sources


def redistribute_scores(scores: Tensor, sentences: Sequence[str], sources: Sequence[str], question: str) -> Tensor:
    """Return `scores` [sentence, source] with each high score divided among its source and that one's near-duplicates.

    Their shares are proportional to their scores, times a factor for each word or word pair that they have in common
    with the sentence or `question`. The sum of a row, and the score of a source without near-duplicates, are unchanged.
    """
    source_ngrams = [_collect_ngrams(source) for source in sources]
    question_ngrams = _collect_ngrams(question)
    redistributed = scores.clone()
    for row, sentence in enumerate(sentences):
        ngrams = _collect_ngrams(sentence) | question_ngrams
        match_counts = torch.tensor([len(ngrams & other) for other in source_ngrams])
        logits = scores[row].log() + _LOGIT_PER_MATCH * match_counts
        for index in scores[row].argsort(descending=True, stable=True)[:_MAX_REDISTRIBUTED_SOURCES].tolist():
            group = [i for i, other in enumerate(source_ngrams) if _are_similar(source_ngrams[index], other)]
            if len(group) > 1 and scores[row, index] > 0:
                redistributed[row, index] -= scores[row, index]
                redistributed[row, group] += scores[row, index] * logits[group].softmax(0)
    return redistributed.clamp(min=0)


def _collect_ngrams(text: str) -> set[str | tuple[str, str]]:
    words = normalize_words(text).split()
    return {*words, *pairwise(words)}


def _are_similar(first: set[str | tuple[str, str]], second: set[str | tuple[str, str]]) -> bool:
    shared_count = len(first & second)
    return shared_count > 0 and shared_count >= _MIN_SIMILARITY * (len(first) + len(second) - shared_count)
