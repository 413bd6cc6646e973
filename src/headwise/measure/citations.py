"""Citations of numbered documents, such as "[2]": finding them in a reply, and their precision and recall."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from headwise.measure.numbered_documents import DOCUMENT_LABEL

_MAX_RANGE_LENGTH = 20
_YEARS = range(1500, 2100)
_LOOKBEHIND_LENGTH = 40
_NUMBER = r"\d{1,6}"
_SEPARATOR = r" ?(?:[-–]|[,;，、&](?: ?and)?|and) ?"
_NUMBERS = rf"{_NUMBER}(?:{_SEPARATOR}(?:{DOCUMENT_LABEL})?{_NUMBER})*"
_LOCATOR = r"(?:†[^\]】\n]{0,40}|, (?:p|pp|page|para|section)\.? ?\d{1,4})?"
_BRACKETED = rf"[\[【［]{{1,2}} ?\^?(?:{DOCUMENT_LABEL})?(?P<bracketed>{_NUMBERS}){_LOCATOR} ?[\]】］]{{1,2}}"
_LINK_TARGET = r"(?:\((?:https?:|#|/)[^\s()]*\))?"
_PARENTHESIZED = rf"[(（](?:see |from )?{DOCUMENT_LABEL}\[?(?P<parenthesized>{_NUMBERS})\]?{_LOCATOR}[)）]"
_PARTICIPLE = r"(?:stated|mentioned|described|noted|shown|specified|found|indicated|listed)"
_INTRODUCTION = rf"(?:according to|based on|as per|per|see|(?:as )?{_PARTICIPLE} in|in|from|laut|según|selon|d'après)"
_REPORTING_VERB = r"(?:says|states?|mentions?|notes|shows|indicates|specifies)(?: that)?"
# A list in prose needs its "and", so that it excludes a quantity: "according to document 2, 30 days".
_PROSE_NUMBERS = r"\d{1,3}(?:(?:(?:, \d{1,3})*,? (?:and|&) |[-–])\d{1,3})?(?![.,]\d|[\dA-Za-z])"
_PROSE = (
    rf"(?:\b(?P<introduction>{_INTRODUCTION}) (?:el |le )?|\b|根据){DOCUMENT_LABEL}(?P<prose>{_PROSE_NUMBERS})"
    rf"(?: {_REPORTING_VERB}\b|(?(introduction)|(?! [a-z])))"
)
_CITATION = re.compile(
    rf"(?:\b(?:according to|based on|as {_PARTICIPLE} in) )?(?:\b{DOCUMENT_LABEL})?(?P<marker>{_BRACKETED})"
    rf"{_LINK_TARGET}|{_PARENTHESIZED}|{_PROSE}",
    re.IGNORECASE,
)
_NUMBER_OR_RANGE = re.compile(r"(\d+)(?: ?[-–] ?(\d+))?")
_CODE_SPAN = re.compile(r"```.*?(?:```|\Z)|`[^`\n]+`", re.DOTALL)
_ARRAY_PREFIX = re.compile(r"(?:=|\w\(|\b(?:range|interval|array|vector|shape)) ?\Z")
_IDENTIFIER = re.compile(r"(?:[A-Za-z_]\w*\.)*[A-Za-z_]\w*\Z", re.ASCII)
_CODE_IDENTIFIER = re.compile(r"[a-z]|.*_.*|\w{2,}\.\w{2,}.*|[a-z]+[A-Z][a-z].*")
_CLAUSE_END = re.compile(r"(?:\[\d+\])*(?:[.,;:!?](?![A-Za-z_])|[ \t]*(?:\n|\Z))")
_OPENING_PUNCTUATION = re.compile(r"[,:;.，：]?[ \t]*")


class CitationMarker(NamedTuple):
    """A cited document `number`, and the characters `start:end` of its marker, which "[1, 3]" shares between two."""

    number: int
    start: int
    end: int


class CitationScores(NamedTuple):
    precision: float
    recall: float


def find_citations(text: str) -> list[CitationMarker]:
    """Return the citations in `text`, in order: "[2]", "[1-3]", "[^2]", "(Source 2)", "according to document 2".

    Years, list numbers, and indices or arrays in code are not citations.
    """
    return [
        CitationMarker(number, *match.span())
        for match in _find_markers(_CODE_SPAN.sub(lambda match: "`" * len(match[0]), text))
        for number in _parse_numbers(match["bracketed"] or match["parenthesized"] or match["prose"])
    ]


def _find_markers(text: str) -> Iterator[re.Match[str]]:
    code_end = -1
    for match in _CITATION.finditer(text):
        is_bare = match["marker"] and match.start() == match.start("marker") and _is_numeric(match["marker"])
        if is_bare and (match.start() == code_end or _is_code(text, *match.span())):
            code_end = match.end()
        elif not (is_bare and any(number in _YEARS for number in _parse_numbers(match["bracketed"]))):
            yield match


def _is_numeric(marker: str) -> bool:
    return not any(character.isalpha() or character in "^【" for character in marker)


def _is_code(text: str, start: int, end: int) -> bool:
    """Return whether the brackets at `text[start:end]` are an array literal, or a subscript such as "items[2]"."""
    prefix = text[max(0, start - _LOOKBEHIND_LENGTH) : start]
    if _ARRAY_PREFIX.search(prefix):
        return True
    identifier = _IDENTIFIER.search(prefix)
    if identifier is None:
        return False
    if _CODE_IDENTIFIER.fullmatch(identifier[0]) or text[start:end] == "[0]":
        return True
    return identifier[0].islower() and not _CLAUSE_END.match(text, end)


def _parse_numbers(text: str) -> list[int]:
    """Return the numbers of the list `text`, with ranges expanded. An implausible range, "10-500", has none."""
    numbers: list[int] = []
    for first, last in _NUMBER_OR_RANGE.findall(text):
        number_range = range(int(first), int(last or first) + 1)
        if len(number_range) <= _MAX_RANGE_LENGTH:
            numbers += number_range
    return numbers


def strip_citations(text: str) -> str:
    """Return `text` without its citations, and without the spaces and commas that set them off."""
    parts: list[str] = []
    position = 0
    for start, end in dict.fromkeys(citation[1:] for citation in find_citations(text)):
        if preceding_text := text[position:start].rstrip(" \t,"):
            parts.append(preceding_text)
        position = end
        if not parts or parts[-1].endswith(("\n", ".", "!", "?")):
            punctuation = _OPENING_PUNCTUATION.match(text, end)
            position = punctuation.end() if punctuation else end
            if parts and not parts[-1].endswith("\n") and text[position : position + 1].isalnum():
                parts.append(" ")
    return "".join([*parts, text[position:]])


def score_citations(reply: str, expected_numbers: Collection[int]) -> CitationScores:
    """Return the precision and recall of the distinct documents that `reply` cites against `expected_numbers`.

    A reply without citations scores 0 on both, as in ALCE, or 1 if `expected_numbers` is empty too.
    Recall is 1 whenever `expected_numbers` is empty.
    """
    cited = {citation.number for citation in find_citations(reply)}
    expected = set(expected_numbers)
    correct_count = len(cited & expected)
    return CitationScores(
        precision=correct_count / len(cited) if cited else float(not expected),
        recall=correct_count / len(expected) if expected else 1.0,
    )
