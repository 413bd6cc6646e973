"""Locating the retrieved documents and the question in the messages of a conversation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import regex

from headwise.data.cases import PASSAGE_SEPARATOR
from headwise.data.conversations import Conversation
from headwise.data.normalization import UNSPACED_SCRIPTS

_NOUN = (
    r"(?:context|doc(?:ument)?|passage|source|article|excerpt|snippet|reference|evidence|text|information|fact|chunk"
    r"|search[ _]result|knowledge(?:[ _]base)?|background|kontext|dokument|contexte|contexto|documento)s?"
)
_TAG_NAME = rf"(?:\w+[_-])?(?:{_NOUN}|results?)"
_TAGGED_DOCUMENT = re.compile(rf"<({_TAG_NAME})(?:\s[^<>]*)?>(?P<body>(?:(?!<\1[\s>]).)*?)</\1>", re.I | re.DOTALL)
_LABEL_START = r"^[ \t]*(?:#+[ \t]*|\*\*)?"
_LABEL_END = r"(?:(?:\*\*)?[ \t]*[:：](?:\*\*)?|(?:\*\*)?[ \t]*$)"
_DOCUMENT_HEADING = re.compile(
    rf"{_LABEL_START}(?:(?:\w+ ){{0,2}}{_NOUN}|文档|上下文|参考资料){_LABEL_END}", re.I | re.MULTILINE
)
_DOCUMENT_INTRODUCTION = re.compile(
    rf"^(?=.*\b{_NOUN}\b)(?:.*[:：]|(?=.*\b(?:following|below)\b).*)[ \t\r]*$", re.I | re.MULTILINE
)
_NUMBERED_DOCUMENT = re.compile(rf"^(?=\[1\]|\[?{_NOUN} ?[\[#]?1\b)", re.I | re.MULTILINE)
_QUESTION_LABEL = re.compile(
    rf"{_LABEL_START}(?:(?:\w+(?:'s)? )?(?:question|query)|q|customer|user|human|frage|pregunta|问题){_LABEL_END}",
    re.I | re.MULTILINE,
)
_ANSWER_CUE = re.compile(r"(?:^|\n)[ \t]*(?:#+ *)?(?:(?:\w+ )?answer|a|response|assistant)(?: ?[:：])?\s*\Z", re.I)
_HORIZONTAL_RULE = re.compile(r"^[ \t]*(?:-{3,}|={3,}|`{3}|\"{3})[ \t\r]*$", re.MULTILINE)
_INSTRUCTION = re.compile(
    r"\W*(?:you|your|answer|always|never|do not|don't|use|cite|reply|respond|be|only|please|given|based on|using"
    r"|instructions?|rules?|guidelines?|if (?:you|the (?:answer|user|documents?|context)))\b",
    re.IGNORECASE,
)
_ANSWERING_TERM = re.compile(
    rf"\b(?:answer\w*|question|query|reply|respon\w+|cit(?:e|ations?)|concise|brief|{_NOUN})\b", re.I
)
_REQUEST_START = re.compile(
    r"(?:who|whom|whose|what|which|where|when|why|how|summari[sz]e|list|name|give|tell|explain|extract)\b", re.I
)
_PARAGRAPH = re.compile(r"\S.*?(?=\s*\n\s*\n|\s*\Z)", re.DOTALL)
_WORD = regex.compile(rf"[{UNSPACED_SCRIPTS}]{{1,2}}|[^\s{UNSPACED_SCRIPTS}]+")
_MIN_UNMARKED_WORD_COUNT = 5

type _Range = tuple[int, int]


@dataclass(frozen=True, slots=True)
class TextSpan:
    """The characters `start:end` of the content of the message at `message_index`."""

    message_index: int
    start: int
    end: int

    def get_text(self, conversation: Conversation) -> str:
        return conversation[self.message_index]["content"][self.start : self.end]


class _MessageRange(Protocol):
    @property
    def message_index(self) -> int | None: ...
    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...


def has_overlap(first: _MessageRange, second: _MessageRange) -> bool:
    return first.message_index == second.message_index and first.start < second.end and second.start < first.end


def find_documents(conversation: Conversation) -> list[TextSpan]:
    """Return the spans of the most recent documents in `conversation`, in order, or an empty list.

    Documents are the tool results of one user turn, or text that tags, a heading or numbering mark in a user or
    system message. Without any of those, they are the longer of two candidates: the latest passage beside a user's
    question, and the text after the instructions of a system message.
    """
    tool_spans: list[TextSpan] = []
    unmarked_spans: dict[str, TextSpan] = {}
    for index in reversed(range(len(conversation))):
        role = conversation[index]["role"]
        content = conversation[index]["content"]
        if role == "tool" and content.strip():
            tool_spans.insert(0, TextSpan(index, *strip_range(content, 0, len(content))))
        if role not in ("user", "system"):
            continue
        if tool_spans:
            break
        if ranges := _find_marked_ranges(content, role):
            return [TextSpan(index, start, end) for start, end in ranges]
        if role not in unmarked_spans and (passage_range := _find_unmarked_range(content, role)):
            unmarked_spans[role] = TextSpan(index, *passage_range)
    return tool_spans or sorted(unmarked_spans.values(), key=lambda span: span.end - span.start)[-1:]


def get_context(conversation: Conversation) -> str:
    """Return the texts of `find_documents(conversation)`, joined by a blank line."""
    return PASSAGE_SEPARATOR.join(span.get_text(conversation) for span in find_documents(conversation))


def find_question(conversation: Conversation) -> TextSpan | None:
    """Return the span of the user's last request, without its documents and labels, or None if there is none."""
    document_spans = find_documents(conversation)
    for index in reversed(range(len(conversation))):
        if conversation[index]["role"] != "user":
            continue
        content = conversation[index]["content"]
        ranges = [(span.start, span.end) for span in document_spans if span.message_index == index]
        start, end = _find_question_range(content, ranges or _find_marked_ranges(content, "user"))
        if start < end:
            return TextSpan(index, start, end)
    return None


def replace_documents(conversation: Conversation, text: str) -> Conversation:
    """Return `conversation` with `text` in its first document span, and the other document spans emptied."""
    if text == get_context(conversation):
        return conversation
    for span_index, span in reversed(list(enumerate(find_documents(conversation)))):
        conversation = _replace_span(conversation, span, "" if span_index else text)
    return conversation


def replace_question(conversation: Conversation, text: str) -> Conversation:
    """Return `conversation` with `text` as the user's last request."""
    span = find_question(conversation)
    return conversation if span is None else _replace_span(conversation, span, text)


def _replace_span(conversation: Conversation, span: TextSpan, text: str) -> Conversation:
    content = conversation[span.message_index]["content"]
    return conversation.replace_content(span.message_index, content[: span.start] + text + content[span.end :])


def strip_range(content: str, start: int, end: int) -> _Range:
    """Return `start:end` without the white space at its ends."""
    text = content[start:end]
    start += len(text) - len(text.lstrip())
    return start, start + len(text.strip())


def _find_paragraphs(content: str, start: int, end: int) -> list[_Range]:
    return [match.span() for match in _PARAGRAPH.finditer(content, start, end)]


def _find_body_end(content: str) -> int:
    """Return the end of `content` without a final cue such as "Answer:"."""
    cue = _ANSWER_CUE.search(content, max(0, len(content) - 200))
    return cue.start() if cue and cue.start() else len(content)


def _is_request(text: str) -> bool:
    return text.rstrip("\"'”) ").endswith(("?", "？", "؟")) or bool(_REQUEST_START.match(text))


def _is_answering_instruction(text: str) -> bool:
    """Return whether `text` tells the model how to answer, unlike a document's "You can return it within a week"."""
    return bool(_INSTRUCTION.match(text) and _ANSWERING_TERM.search(text))


def _find_marked_ranges(content: str, role: str) -> list[_Range]:
    """Return the ranges of the documents that tags, a heading or numbering mark."""
    if tagged_ranges := _find_tagged_ranges(content, 0, len(content)):
        return tagged_ranges
    for pattern in (_DOCUMENT_HEADING, _NUMBERED_DOCUMENT):
        if marker := pattern.search(content):
            start, end = _find_section(content, marker.end(), role)
            if start < end:
                return [(start, end)]
    return []


def _find_tagged_ranges(content: str, start: int, end: int) -> list[_Range]:
    """Return the bodies of the document tags in `content[start:end]`. A tag that only groups others is skipped."""
    ranges = []
    for match in _TAGGED_DOCUMENT.finditer(content, start, end):
        if not _TAGGED_DOCUMENT.sub("", match["body"]).strip():
            ranges += _find_tagged_ranges(content, *match.span("body"))
        elif match["body"].strip() not in ("and", "...", "…"):  # as in "the text between <document> and </document>"
            ranges.append(strip_range(content, *match.span("body")))
    return ranges


def _find_section(content: str, start: int, role: str) -> _Range:
    """Return the range of the documents that begin at `start`, without the question or instructions after them."""
    start, end = strip_range(content, start, _find_body_end(content))
    if opening_rule := _HORIZONTAL_RULE.match(content, start):
        rules = _HORIZONTAL_RULE.finditer(content, opening_rule.end(), end)
        closing_rules = [rule for rule in rules if rule[0].strip() == opening_rule[0].strip()]
        if closing_rules:
            return strip_range(content, opening_rule.end(), closing_rules[-1].start())
        start, end = strip_range(content, opening_rule.end(), end)
    if role == "user":
        end = _find_question_start(content, start, end)
    paragraphs = _find_paragraphs(content, start, end)
    while len(paragraphs) > 1 and _is_answering_instruction(content[slice(*paragraphs[-1])]):
        end = paragraphs.pop()[0]
    return strip_range(content, start, end)


def _find_question_start(content: str, start: int, end: int) -> int:
    """Return where the question follows the documents in `content[start:end]`, or `end` if it precedes them."""
    if _QUESTION_LABEL.search(content, 0, start):
        return end
    if labels := list(_QUESTION_LABEL.finditer(content, start, end)):
        return labels[-1].start()
    last_line_start = content.rfind("\n", start, end) + 1
    if last_line_start and _is_request(content[last_line_start:end].strip()):
        return last_line_start
    paragraphs = _find_paragraphs(content, start, end)
    if len(paragraphs) > 1 and not any(_is_request(line.strip()) for line in content[:start].splitlines()):
        return paragraphs[-1][0]
    return end


def _find_unmarked_range(content: str, role: str) -> _Range | None:
    """Return the range of a passage after an introductory line, beside a question, or after system instructions."""
    start, end = strip_range(content, 0, _find_body_end(content))
    introduction = _DOCUMENT_INTRODUCTION.search(content)
    if introduction and introduction.end() < end:
        start, end = _find_section(content, introduction.end(), role)
        if _is_answering_instruction(content[start:end].partition("\n")[0]):
            return None
    elif role == "user":
        first_line = content[start:end].partition("\n")[0]
        if _is_request(first_line.strip()) or _QUESTION_LABEL.match(content, start):
            start += len(first_line)
        elif _QUESTION_LABEL.search(content) or _is_request(content[start:end].rpartition("\n")[2].strip()):
            question_start = _find_question_start(content, start, end)
            end = start if question_start == end else question_start
        else:
            return None
    else:
        paragraphs = _find_paragraphs(content, start, end)[1:]
        passages = [paragraph for paragraph in paragraphs if not _INSTRUCTION.match(content, paragraph[0])]
        if not passages:
            return None
        start = passages[0][0]
        end = passages[-1][1]
    start, end = strip_range(content, start, end)
    return (start, end) if len(_WORD.findall(content[start:end])) >= _MIN_UNMARKED_WORD_COUNT else None


def _find_question_range(content: str, document_ranges: Sequence[_Range]) -> _Range:
    """Return the range of the question in a user message with `document_ranges`; it is empty if there is none."""
    if not document_ranges:
        return strip_range(content, 0, len(content))
    regions = [(document_ranges[-1][1], _find_body_end(content)), (0, document_ranges[0][0])]
    lines = [_find_text_lines(content, start, end) for start, end in regions]
    for region_lines in lines:
        for start, end in region_lines:
            if label := _QUESTION_LABEL.match(content, start, end):
                return strip_range(content, label.end(), region_lines[-1][1])
    for region_lines in lines:
        for start, end in region_lines:
            if _is_request(content[start:end]):
                return strip_range(content, start, end)
    region_lines = lines[0] or lines[1]
    return strip_range(content, region_lines[0][0], region_lines[-1][1]) if region_lines else (0, 0)


def _find_text_lines(content: str, start: int, end: int) -> list[_Range]:
    """Return the lines of `content[start:end]` without document markers: tags, headings and horizontal rules."""
    line_pattern = re.compile(rf"(?:</?{_TAG_NAME}\b[^<>]*>\s*)*(.*?)\s*?(?:<{_TAG_NAME}\b[^<>]*>\s*)*$", re.I | re.M)
    ranges = (match.span(1) for match in line_pattern.finditer(content, start, end))
    return [
        (line_start, line_end)
        for line_start, line_end in ranges
        if content[line_start:line_end].strip()
        and not _HORIZONTAL_RULE.fullmatch(content[line_start:line_end])
        and not _DOCUMENT_HEADING.fullmatch(content[line_start:line_end])
    ]
