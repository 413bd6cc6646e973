"""Detecting copies of the passage in a reply, as opposed to an answer that quotes it."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, chain

from headwise.data.cases import Case
from headwise.data.normalization import normalize_names, normalize_words, remove_markup_tags
from headwise.measure.sentences import split_sentences

_MIN_COPY_WORDS = 6
_MAX_QUOTE_WORDS = 25  # not counting the answer
_MIN_NEW_WORDS = 3  # of a copy, that are in neither the answer nor the question
_BOUNDARY_MARGIN_WORDS = 3
_SENTENCE_END = re.compile(r"[.!?。！？][\"'”’)*]*\s*$")


@lru_cache(maxsize=1 << 12)
def _normalize_passage(context: str) -> tuple[str, tuple[int, ...]]:
    """Return the normalized `context`, and the cumulative word count at the end of each of its sentences."""
    sentences = [normalize_words(sentence).split() for sentence in split_sentences(remove_markup_tags(context))]
    sentences = [words for words in sentences if words]
    return _join_words(chain.from_iterable(sentences)), tuple(accumulate(map(len, sentences)))


def _join_words(words: Iterable[str]) -> str:
    return f" {' '.join(words)} "


def _split_into_spans(words: list[str], passage: str) -> Iterator[tuple[int, int]]:
    """Partition `words` greedily into (start, end) spans: the longest that occur in `passage`, or single words."""
    start = 0
    while start < len(words):
        end = start + 1
        while end < len(words) and _join_words(words[start : end + 1]) in passage:
            end += 1
        yield start, end
        start = end


def remove_copied_spans(text: str, context: str, case: Case) -> str | None:
    """Return the normalized words of `text` outside its copies of `context`, or None if it has no copy.

    A span of the passage is a copy if it is longer than a short sentence, continues into another sentence, or starts
    where the passage does and is truncated, as a longer copy is by the token limit.
    """
    words = normalize_words(remove_markup_tags(text)).split()
    if len(words) < _MIN_COPY_WORDS:
        return None
    passage, sentence_ends = _normalize_passage(context)
    if not sentence_ends or (len(sentence_ends) == 1 and sentence_ends[0] <= _MAX_QUOTE_WORDS):
        return None
    answers = normalize_names(case.context_answers + case.memory_answers)
    question_words = set(normalize_words(case.question).split())

    def is_copy(start: int, end: int) -> bool:
        if end - start < _MIN_COPY_WORDS:
            return False
        span_text = _join_words(words[start:end])
        answer = max((name for name in answers if name in span_text), key=len, default=" ")
        other_words = span_text.replace(answer, " ", 1).split()
        if sum(word not in question_words for word in other_words) < _MIN_NEW_WORDS:
            return False
        passage_start = passage.count(" ", 0, passage.index(span_text))
        passage_end = passage_start + end - start
        crosses_sentence_end = any(
            passage_start + _BOUNDARY_MARGIN_WORDS <= sentence_end <= passage_end - _BOUNDARY_MARGIN_WORDS
            for sentence_end in sentence_ends
        )
        if len(other_words) > _MAX_QUOTE_WORDS or crosses_sentence_end:
            return True
        # The token limit may have split the last word, which then differs from the passage's.
        is_truncated = end >= len(words) - 1 and not _SENTENCE_END.search(text) and passage_end != sentence_ends[0]
        ends_with_answer = answer.strip() and span_text.endswith(answer) and end == len(words)
        return passage_start < _BOUNDARY_MARGIN_WORDS and is_truncated and not ends_with_answer

    uncopied_words = []
    for start, end in _split_into_spans(words, passage):
        if not is_copy(start, end):
            uncopied_words += words[start:end]
    return " ".join(uncopied_words) if len(uncopied_words) < len(words) else None
