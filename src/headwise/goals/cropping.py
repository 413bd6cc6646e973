"""Shortening a long passage for training, only where its evidence can be located."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from headwise.data.cases import READING_RELATION, Case
from headwise.data.keys import normalize_text
from headwise.data.normalization import find_whole_words
from headwise.measure.sentences import split_sentences
from headwise.measure.stems import extract_stems

_OUTLIER_FACTOR = 2
_MIN_ANSWER_LENGTH = 3
_NON_EXTRACTIVE_ANSWERS = {"yes", "no", "true", "false", "none", "never", "always", "both", "neither", "not"}


def crop_case(case: Case, crop_length: int) -> Case:
    """Return `case` with about `crop_length` characters of each passage. A logged conversation is unchanged."""
    if case.relation == READING_RELATION or case.choices or case.conversation is not None:
        return case
    context = _crop_passage(case.context, case.question, case.context_answers, crop_length)
    true_context = case.true_context and _crop_passage(
        case.true_context, case.question, case.memory_answers, crop_length
    )
    return replace(case, context=context, true_context=true_context)


def defer_long_cases(cases: Sequence[Case], crop_length: int) -> list[Case]:
    """Return `cases` with those last that stay far longer than `crop_length` and than the median, such as tables.

    A few of them would take half of a run's time, so they are used only if the others do not fill a split.
    """
    max_length = _OUTLIER_FACTOR * max(crop_length, statistics.median([len(case.context) for case in cases] or [0]))

    def is_outlier(case: Case) -> bool:
        return len(case.context) > max_length and len(crop_case(case, crop_length).context) > max_length

    return sorted(cases, key=is_outlier)


def _crop_passage(text: str, question: str, answers: Sequence[str], crop_length: int) -> str:
    """Whole sentences of `text` that span every mention of `answers` and every content word of `question`.

    `text` stays whole unless one sentence holds both, since the answer may otherwise have to be inferred.
    """
    if len(text) <= crop_length or not answers or not all(map(_is_extractive, answers)):
        return text
    answer_spans = find_whole_words(text, answers, ignore_case=True)
    question_stems = extract_stems(question) - extract_stems(" ".join(answers))
    spans = _find_sentence_spans(text)
    answer_indices = {
        index
        for index, (start, end) in enumerate(spans)
        if any(start < answer_end and answer_start < end for answer_start, answer_end in answer_spans)
    }
    question_indices = {
        index for index, (start, end) in enumerate(spans) if question_stems & extract_stems(text[start:end])
    }
    if answer_indices.isdisjoint(question_indices):
        return text
    evidence_indices = answer_indices | question_indices
    first = max(0, min(evidence_indices) - 1)  # the sentence before may name what a pronoun refers to
    last = max(evidence_indices)
    rng = random.Random(text)
    while spans[last][1] - spans[first][0] < crop_length and (first > 0 or last < len(spans) - 1):
        if last == len(spans) - 1 or (first > 0 and rng.random() < 0.6):
            first -= 1
        else:
            last += 1
    if first == 0 and last == len(spans) - 1:
        return text
    return text[spans[first][0] : spans[last][1]].rstrip()


def _is_extractive(answer: str) -> bool:
    """Whether a mention of `answer` in a passage can be its evidence. "No" in "no charge" is a coincidence."""
    normalized = normalize_text(answer)
    return len(normalized) >= _MIN_ANSWER_LENGTH and normalized not in _NON_EXTRACTIVE_ANSWERS


def _find_sentence_spans(text: str) -> list[tuple[int, int]]:
    """The start and end offsets of consecutive spans that cover `text`, one for each sentence."""
    starts = []
    offset = 0
    for sentence in split_sentences(text):
        start = text.find(sentence, offset)
        if start >= 0:
            starts.append(start)
            offset = start + len(sentence)
    return list(pairwise([0, *starts[1:], len(text)]))
