"""Locating the documents of a prompt by the numbers that a reply cites them with."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Final

from headwise.data.documents import strip_range

_NOUN = (
    r"(?:doc(?:ument[oe]?)?|dokumente?|source|passage|context|excerpt|snippet|chunk|ref(?:erence)?|citation"
    r"|search[ _]result|quelle|fuente|文档|资料)s?"
)
_NUMBER_PREFIX = r"[.:]?[ _-]?(?:#|no\. |id[:= ] ?)?"
DOCUMENT_LABEL: Final = _NOUN + _NUMBER_PREFIX
"""A case-insensitive pattern for the text before a document's number: "doc ", "Source #", "doc_"."""

_ID_KEY = r"(?:(?:doc|document|source|chunk|citation)_?)?(?:id|index|number)|n|ref|doc|document|source|rank"
_ID_VALUE = rf"[\"']?\[?(?:{DOCUMENT_LABEL})?(?P<number>\d{{1,6}})\]?[\"']?"
_OPENING_TAG = re.compile(
    rf"<(?P<name>[\w-]+?)(?:\s(?:[^<>]*?\s)?(?:{_ID_KEY}) ?= ?|_?){_ID_VALUE}(?:\s[^<>]*)?>", re.IGNORECASE
)
_JSON_TOKEN = re.compile(r"""[{}]|(?<=[{\[,:\s])(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')""")
_JSON_ID = re.compile(rf"[\"'](?P<key>{_ID_KEY})[\"']\s*:\s*{_ID_VALUE}\s*[,}}]", re.IGNORECASE)
_LINE_START = r"^[ \t]*(?:#+ |[-*] |[-=]{3,} )?(?:\*\*)?"
_MARKER_END = r"(?:\*\*| [-=]{3,})?[:：.]?(?:\*\*)?"
_HEADING_LABEL = rf"(?:{_NOUN}|article|result){_NUMBER_PREFIX}"
_LINE_MARKERS = tuple(
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        rf"{_LINE_START}[\[(]?{_HEADING_LABEL}\[?(?P<number>\d{{1,6}})(?:[\])]|(?=[:：.*]| [-=(]|\s*$)){_MARKER_END}",
        rf"(?:{_LINE_START}|^[\w ]{{1,30}}: )[\[【]\^?(?P<number>\d{{1,6}})[\]】]{_MARKER_END}",
        rf"{_LINE_START}\(?(?P<number>\d{{1,3}})[.):](?:\*\*)?(?=\s)",
    )
)
_INLINE_MARKER = re.compile(r"(?:^|(?<=[.!?:。] ))\[(?P<number>\d{1,3})\](?= \w)", re.MULTILINE)
_PARAGRAPH_BREAK = re.compile(r"\n[ \t\r]*\n")
_QUESTION_LINE = r"(?:\w+ )?(?:question|query|q|customer|user|frage|pregunta|问题)(?:\*\*)? ?[:：]"
_SECTION_END = re.compile(
    rf"^[ \t]*(?:(?:#+ |\*\*)?{_QUESTION_LINE}|</\w+>|(?:-{{3,}}|={{3,}}|```|\"\"\")\s*$|.*[?？]\s*\Z)",
    re.IGNORECASE | re.MULTILINE,
)
_INSTRUCTION = re.compile(r"\s*(?:answer|cite|reply|respond|(?:use|using) only|based on)\b", re.IGNORECASE)

type _Range = tuple[int, int]


def find_numbered_documents(text: str) -> dict[int, _Range]:
    """Return the (start, end) character range in `text` of each document's body, by its number, in text order.

    A number is a tag's attribute, a JSON object's id, or starts a line: "[2]", "Document 2:", "2.". The body of a
    JSON object is its longest string, still escaped. Of two documents with one number, the later is returned.
    """
    documents = _find_tagged_documents(text) or _find_json_documents(text) or _find_marked_documents(text)
    return dict(sorted(documents.items(), key=lambda item: item[1]))


def _find_tagged_documents(text: str) -> dict[int, _Range]:
    tags = [tag for tag in _OPENING_TAG.finditer(text) if tag["name"].lower() != "h"]  # "<h2>" is an HTML heading
    documents = {}
    for tag, limit in zip(tags, _list_limits(tags, text), strict=True):
        end = text.find(f"</{tag['name']}", tag.end(), limit)
        if end >= 0:
            documents[int(tag["number"])] = strip_range(text, tag.end(), end)
    return documents


def _list_limits(markers: Sequence[re.Match[str]], text: str) -> list[int]:
    """Return, for each of `markers`, the start of the next one or the end of `text`."""
    return [*(marker.start() for marker in markers), len(text)][1:]


def _find_json_documents(text: str) -> dict[int, _Range]:
    """Return the longest string value of each JSON or Python object in `text` that has a numeric id."""
    documents = {}
    open_objects: list[tuple[list[re.Match[str]], list[_Range]]] = []
    for token in _JSON_TOKEN.finditer(text):
        if token[0] == "{":
            open_objects.append(([], []))
        elif open_objects and token[0] == "}":
            ids, strings = open_objects.pop()
            if ids and strings:
                document_id = min(ids, key=lambda match: not match["key"].lower().endswith("id"))
                documents[int(document_id["number"])] = max(strings, key=lambda span: span[1] - span[0])
            elif open_objects:
                open_objects[-1][0].extend(ids[:1])
                open_objects[-1][1].extend(sorted(strings, key=lambda span: span[1] - span[0])[-1:])
        elif open_objects and (id_field := _JSON_ID.match(text, token.start())):
            open_objects[-1][0].append(id_field)
        elif open_objects and not text.startswith(":", token.end()):
            open_objects[-1][1].append((token.start() + 1, token.end() - 1))
    return documents


def _find_marked_documents(text: str) -> dict[int, _Range]:
    markers = next(filter(None, (list(pattern.finditer(text)) for pattern in _LINE_MARKERS)), [])
    inline_markers = list(_INLINE_MARKER.finditer(text))
    inline_numbers = Counter(marker["number"] for marker in inline_markers)
    if len(markers) < 2 <= len(inline_markers) == len(inline_numbers):
        markers = inline_markers
    if not markers:
        return {}
    limits = _list_limits(markers, text)
    ranges = [strip_range(text, marker.end(), limit) for marker, limit in zip(markers, limits, strict=True)]
    has_paragraphs = len(ranges) == 1 or any(_PARAGRAPH_BREAK.search(text, *span) for span in ranges[:-1])
    ranges[-1] = _trim_last_document(text, *ranges[-1], has_paragraphs=has_paragraphs)
    return {int(marker["number"]): span for marker, span in zip(markers, ranges, strict=True) if span[0] < span[1]}


def _trim_last_document(text: str, start: int, end: int, *, has_paragraphs: bool) -> _Range:
    """Return `start:end` without the question or instructions that follow the last document.

    Unless documents may have several paragraphs (`has_paragraphs`), it ends with its first.
    """
    if section_end := _SECTION_END.search(text, start + 1, end):
        end = section_end.start()
    for paragraph_break in _PARAGRAPH_BREAK.finditer(text, start, end):
        if not has_paragraphs or _INSTRUCTION.match(text, paragraph_break.end()):
            return strip_range(text, start, paragraph_break.start())
    return strip_range(text, start, end)
