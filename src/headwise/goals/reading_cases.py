"""The built-in reading questions: on single passages, and on collections of short documents about one topic."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, cast

from headwise.data.builtin_files import read_builtin_records
from headwise.data.cases import PASSAGE_SEPARATOR, READING_RELATION, Case
from headwise.data.splits import drop_overlapping
from headwise.evaluation.evidence import remove_evidence

_VALIDATION_STRIDE = 8
_INCOMPLETE_FRACTION = 0.4  # of the passages and collections, from which the evidence for one answer is removed
_JOINED_FRACTION = 0.12  # the probability that a passage is joined with the next two, as each other's distractors
_JOINED_COUNT = 3
_STATEMENT_FRACTION = 0.08  # of the training questions that have their answer as a sentence


@dataclass(frozen=True, slots=True)
class ReadingCase(Case):
    """A built-in question, whose `context` has one document in each paragraph."""

    sentence: str | None = None
    """The answer as a whole sentence."""
    source: str = ""
    """The document that has the answer."""


def is_user_unanswerable(case: Case) -> bool:
    """Return whether the user's data, and not a built-in passage, marks `case` as unanswerable."""
    return not case.context_answers and case.relation != READING_RELATION


def sample_reading_cases(
    is_validation: bool,
    count: int,
    seed: int,
    excluded: Sequence[Case] = (),
    collection_fraction: float = 0.5,
    included: Sequence[ReadingCase] = (),
) -> list[ReadingCase]:
    """Return up to `count` questions: `included`, and others, some unanswerable, that overlap none of `excluded`.

    Training takes whole contexts, whose questions share their computation. `collection_fraction` of the questions are
    about collections, and the others about passages.
    """
    if count < 1:
        return []
    count -= len(included)
    rng = random.Random(seed)
    collections = [_build_collection_cases(row, rng) for row in _read_rows("collections", is_validation, rng)]
    passages = [_build_passage_cases(row, rng) for row in _read_rows("passages", is_validation, rng)]
    if not is_validation:
        passages = list(_join_passages(passages, rng))
    pools = []
    for groups in (collections, passages):
        cases = _drop_excluded([case for group in groups for case in group], excluded)
        pools.append(rng.sample(cases, len(cases)) if is_validation else cases)
    collection_cases, passage_cases = pools
    collection_cases = collection_cases[: max(round(collection_fraction * count), count - len(passage_cases))]
    cases = [*collection_cases, *passage_cases[: count - len(collection_cases)]]
    if not is_validation:
        cases = [_reduce_to_statement(case) if rng.random() < _STATEMENT_FRACTION else case for case in cases]
        cases = _drop_excluded(cases, excluded)  # a statement has other keys than its passage
    return _shuffle_contexts([*cases, *included], rng)


def _drop_excluded(cases: Sequence[ReadingCase], excluded: Sequence[Case]) -> list[ReadingCase]:
    return cast(list[ReadingCase], drop_overlapping(cases, excluded, lambda case: case.keys))


def _read_rows(directory: str, is_validation: bool, rng: random.Random) -> list[Any]:
    records = enumerate(read_builtin_records(directory))
    rows = [record for index, record in records if (index % _VALIDATION_STRIDE == 0) == is_validation]
    return rng.sample(rows, len(rows))


def _create_case(
    context: str, question: str, answers: Sequence[str] = (), sentence: str | None = None, source: str = ""
) -> ReadingCase:
    return ReadingCase(
        question, (), READING_RELATION, context, None, question, tuple(answers), (), sentence=sentence, source=source
    )


def _build_collection_cases(row: Any, rng: random.Random) -> list[ReadingCase]:
    """The documents are shuffled. If one is left out, its questions become unanswerable."""
    documents = rng.sample(row["documents"], len(row["documents"]))
    if rng.random() < _INCOMPLETE_FRACTION:
        documents.pop()
    context = PASSAGE_SEPARATOR.join(documents)
    cases = [_create_case(context, rng.choice(row["unanswerable"]))] if len(documents) == len(row["documents"]) else []
    for item in row["questions"]:
        source = row["documents"][item["document"]]
        if source in documents:
            cases.append(_create_case(context, item["question"], [item["answer"]], item["sentence"], source))
        else:
            cases.append(_create_case(context, item["question"]))
    return cases


def _build_passage_cases(row: Any, rng: random.Random) -> list[ReadingCase]:
    """If a sentence is left out, the questions whose answers are then missing become unanswerable."""
    context = row["passage"]
    if rng.random() < _INCOMPLETE_FRACTION:
        question, *answers = rng.choice(row["questions"][len(row["questions"]) // 2 :])
        context = remove_evidence(_create_case(context, question, answers)) or context
    cases = [_create_case(context, question) for question in row["unanswerable"] if context == row["passage"]]
    for (question, *answers), sentence in zip_longest(row["questions"], row.get("sentences", ())):
        if all(answer in context for answer in answers):
            cases.append(_create_case(context, question, answers, sentence, context))
        else:
            cases.append(_create_case(context, question))
    return cases


def _join_passages(passages: list[list[ReadingCase]], rng: random.Random) -> Iterator[list[ReadingCase]]:
    """Yield the cases of each passage. Some get the next passages too, and so distractors at no further cost."""
    start = 0
    while start < len(passages):
        groups = passages[start : start + (_JOINED_COUNT if rng.random() < _JOINED_FRACTION else 1)]
        context = PASSAGE_SEPARATOR.join(group[0].context for group in groups)
        yield [replace(case, context=context) for group in groups for case in group]
        start += len(groups)


def _reduce_to_statement(case: ReadingCase) -> ReadingCase:
    """Return `case` with its answer's sentence as the whole context, if it has one.

    Removing evidence shortens a context, so without these nearly every one-sentence context would be unanswerable.
    """
    if case.sentence is None or not all(answer in case.sentence for answer in case.context_answers):
        return case
    return replace(case, context=case.sentence, source=case.sentence)


def _shuffle_contexts(cases: Sequence[ReadingCase], rng: random.Random) -> list[ReadingCase]:
    """Return `cases` in a random order of their contexts, so that any prefix of the list has the same mixture."""
    sort_keys = {context: rng.random() for context in dict.fromkeys(case.context for case in cases)}
    return sorted(cases, key=lambda case: sort_keys[case.context])
