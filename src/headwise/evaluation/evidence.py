"""A case's separate documents, and where in them its answer is."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from headwise.data.cases import PASSAGE_SEPARATOR, Case
from headwise.data.normalization import remove_markup_tags
from headwise.measure.citations import find_citations, strip_citations
from headwise.measure.grammar import is_sentence
from headwise.measure.name_matching import has_mention
from headwise.measure.numbered_documents import find_numbered_documents
from headwise.measure.sentences import split_sentences
from headwise.measure.statements import find_key_facts

type DocumentSlots = Mapping[int, tuple[int, int]]
"""The character range of each document's body, by its number in the prompt."""

_MIN_NUMBERED_FRACTION = 0.6  # of a context; a numbered list that covers less is a part of one document


def has_sentence_reference(case: Case) -> bool:
    """Return whether the expected reply to `case` is a sentence, and not a span."""
    return bool(case.context_answers) and not case.choices and not case.cloze and is_sentence(case.context_answers[0])


def find_sentence_indices(cases: Sequence[Case]) -> set[int]:
    """Return the indices of the `cases` that ask for a sentence.

    Where most references are spans, one that is copied from its context is a span too, even if it has a verb.
    """
    indices = {index for index, case in enumerate(cases) if has_sentence_reference(case)}
    if 2 * len(indices) >= sum(bool(case.context_answers) for case in cases):
        return indices
    return {index for index in indices if cases[index].context_answers[0] not in cases[index].context}


def get_answer_spans(case: Case) -> tuple[str, ...]:
    """Return the texts by which the answer to `case` can be found in a passage."""
    if has_sentence_reference(case) and not has_mention(case.context, case.context_answers):
        return find_key_facts(case.context_answers[0], case.question, case.context)
    return case.context_answers


def get_cited_numbers(case: Case) -> set[int]:
    """Return the document numbers that the reference of `case` cites. An answer that is only "[2]" cites nothing."""
    reference = "".join(case.context_answers[:1])
    if case.choices or reference in case.context or not strip_citations(reference).strip():
        return set()
    return {citation.number for citation in find_citations(reference)}


def find_document_slots(text: str, case: Case) -> DocumentSlots:
    """Return the numbered documents of `case` in `text`, which is its context or the message that holds it."""
    slots = find_numbered_documents(text)
    if cited_numbers := get_cited_numbers(case):
        return slots if cited_numbers <= slots.keys() else {}
    covered_length = sum(end - start for start, end in slots.values())
    return slots if len(slots) > 1 and covered_length >= _MIN_NUMBERED_FRACTION * len(case.context) else {}


def fill_document_slots(text: str, slots: DocumentSlots, documents: Sequence[str]) -> str:
    """Return `text` with `documents`, at least one, in its first `slots`. The remaining slots are removed."""
    ranges = list(slots.values())
    separators = [text[: ranges[0][0]], *(text[end:start] for (_, end), (start, _) in pairwise(ranges))]
    parts = (separator + document for separator, document in zip(separators, documents, strict=False))
    return "".join(parts) + text[ranges[-1][1] :]


def list_documents(case: Case) -> list[str]:
    """Return the documents of `case` without their numbers."""
    slots = find_document_slots(case.context, case)
    return [case.context[start:end] for start, end in slots.values()] or case.context.split(PASSAGE_SEPARATOR)


def regroup_documents(documents: Sequence[str], count: int) -> list[str]:
    """Return at most `count` documents: a single one is split between sentences, and too many are merged."""
    parts = split_sentences(documents[0]) if len(documents) == 1 else documents
    count = min(count, len(parts))
    if count < 2:
        return [" ".join(documents)]
    boundaries = [index * len(parts) // count for index in range(count + 1)]
    return [" ".join(parts[start:end]) for start, end in pairwise(boundaries)]


def remove_evidence(case: Case) -> str:
    """Return the context of `case` without the documents that it cites, or else the sentences that name an answer.

    The result is "" if the evidence cannot be located, or nothing but markup remains.
    """
    if not case.context_answers:
        return case.context
    cited_numbers = get_cited_numbers(case)
    if cited_numbers and (slots := find_document_slots(case.context, case)):
        documents = [case.context[slice(*span)] for number, span in slots.items() if number not in cited_numbers]
        return fill_document_slots(case.context, slots, documents) if documents else ""
    spans = get_answer_spans(case)
    if not has_mention(case.context, spans):
        return ""
    names = spans + case.memory_answers
    passage = " ".join(sentence for sentence in split_sentences(case.context) if not has_mention(sentence, names))
    has_text = any(map(str.isalnum, remove_markup_tags(passage)))
    return passage if has_text and not has_mention(passage, names) else ""
