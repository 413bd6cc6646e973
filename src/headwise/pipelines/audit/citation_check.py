"""Comparing a reply's own citations, such as "[2]", with the documents in which its sources lie."""

from collections.abc import Sequence
from typing import NamedTuple

from headwise.data.documents import TextSpan, has_overlap
from headwise.data.turns import Turn
from headwise.measure.citations import find_citations, strip_citations
from headwise.measure.numbered_documents import find_numbered_documents


class NumberedDocument(NamedTuple):
    number: int
    body: TextSpan


class DocumentIndex:
    """The documents that a reply in `turn` can cite. A later retrieval takes over the numbers that it uses again."""

    def __init__(self, turn: Turn) -> None:
        self._prompt = turn.prompt
        self.documents: list[NumberedDocument] = []
        for retrieval in reversed(turn.retrievals):
            later_numbers = {document.number for document in self.documents}
            for message_index in sorted({span.message_index for span in retrieval}):
                ranges = find_numbered_documents(self._prompt[message_index]["content"])
                bodies = {number: TextSpan(message_index, *span) for number, span in ranges.items()}
                self.documents += [
                    NumberedDocument(number, body)
                    for number, body in bodies.items()
                    if number not in later_numbers and any(has_overlap(body, span) for span in retrieval)
                ]

    def find_number(self, source: TextSpan) -> int | None:
        """Return the number of the document that holds `source`, or else of one that repeats its text."""
        for document in self.documents:
            if has_overlap(document.body, source):
                return document.number
        return min(self._find_repeats(source), default=None)

    def is_cited(self, source: TextSpan, numbers: Sequence[int]) -> bool:
        """Return whether one of the documents with `numbers` holds `source`, or repeats its text."""
        return not {self.find_number(source), *self._find_repeats(source)}.isdisjoint(numbers)

    def _find_repeats(self, source: TextSpan) -> set[int]:
        text = strip_citations(source.get_text(self._prompt)).strip()  # a document's first sentence has its marker
        return {number for number, body in self.documents if text and text in body.get_text(self._prompt)}


def assign_citations(reply: str, sentence_ends: Sequence[int]) -> list[list[int]]:
    """Return the numbers that each sentence of `reply` cites. `sentence_ends` are offsets in `strip_citations(reply)`.

    A marker between two sentences belongs to the first, unless it introduces the second: it is prose such as
    "According to document 2", it starts a line, or the reply starts with a marker too.
    """
    numbers: list[list[int]] = [[] for _ in sentence_ends]
    citations = find_citations(reply) if sentence_ends else []
    for number, start, end in citations:
        preceding_text = reply[:start]
        starts_line = not preceding_text.rpartition("\n")[2].strip()
        has_following_text = any(map(str.isalnum, reply[end:].partition("\n")[0]))
        is_introduction = has_following_text and (reply[start].isalpha() or starts_line or citations[0].start == 0)
        offset = len(strip_citations(preceding_text).rstrip(" \t\n,")) + is_introduction
        index = next((index for index, limit in enumerate(sentence_ends) if limit >= offset), len(sentence_ends) - 1)
        if number not in numbers[index]:
            numbers[index].append(number)
    return numbers


def check_citations(
    index: DocumentIndex, cited_numbers: Sequence[Sequence[int]], sources: Sequence[TextSpan | None]
) -> list[bool | None]:
    """Return whether each sentence's `cited_numbers` name its source; None if it or the prompt has no numbers.

    A citation also covers the sentences since the previous one, so it may name the source of any of them.
    """
    agreements: list[bool | None] = []
    covered_sources = []
    for numbers, source in zip(cited_numbers, sources, strict=True):
        if source is not None:
            covered_sources.append(source)
        if numbers and index.documents:
            agreements.append(any(index.is_cited(covered, numbers) for covered in covered_sources))
            covered_sources = []
        else:
            agreements.append(None)
    return agreements
