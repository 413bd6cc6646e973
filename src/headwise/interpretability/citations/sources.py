"""The spans of a prompt's sources and of a reply's sentences, in characters."""

import re
from collections.abc import Sequence

from headwise.data.conversations import Conversation, Message
from headwise.data.documents import find_documents, find_question, has_overlap
from headwise.errors import InputError
from headwise.interpretability.citations.result import Span
from headwise.measure.sentences import split_sentences

type PromptText = str | Conversation

_LINE = re.compile(r"[^\r\n]+")
_REFERENCE_MARKERS = re.compile(r"(?:\[\d{1,3}\]|\W)*")


def get_content(prompt: PromptText, message_index: int | None) -> str:
    """Return the text to which the offsets of a span with `message_index` refer."""
    return prompt if isinstance(prompt, str) else prompt[message_index or 0]["content"]


def replace_content(prompt: PromptText, message_index: int | None, content: str) -> PromptText:
    """Return `prompt` with `content` instead of `get_content(prompt, message_index)`."""
    return content if isinstance(prompt, str) else prompt.replace_content(message_index or 0, content)


def find_sentences(content: str, start: int, end: int, message_index: int | None = None) -> list[Span]:
    """Return the sentences of `content[start:end]`. A line break ends a sentence.

    A segment without words, such as "[2]", joins the previous sentence of its line, or else the next one.
    """
    spans: list[Span] = []
    for line in _LINE.finditer(content, start, end):
        ranges: list[tuple[int, int]] = []
        position = line.start()
        for sentence in split_sentences(line[0]):
            sentence_start = max(position, content.find(sentence, position, line.end()))
            position = sentence_start + len(sentence)
            if ranges and not (_has_words(sentence) and _has_words(content[slice(*ranges[-1])])):
                sentence_start = ranges.pop()[0]
            ranges.append((sentence_start, position))
        spans += [Span(content[first:last], first, last, message_index) for first, last in ranges]
    return [span for span in spans if any(map(str.isalnum, span.text))]


def find_default_sources(prompt: PromptText) -> list[Span]:
    """Return the sentences of the documents of `prompt`.

    Without recognizable documents, they are the statements before the last sentence of a text, or of a final user
    message that has several.
    """
    documents = find_documents(_as_conversation(prompt))
    if not documents:
        return _find_leading_statements(prompt)
    sources = []
    for document in documents:
        message_index = None if isinstance(prompt, str) else document.message_index
        sources += find_sentences(get_content(prompt, message_index), document.start, document.end, message_index)
    return sources


def locate_sources(prompt: PromptText, sources: Sequence[str | Span]) -> list[Span]:
    """Return the span of each of `sources`. Raise InputError if `prompt` lacks one.

    Of several occurrences of a text, the first one that no earlier source overlaps is taken, and those in the
    prompt's documents come first.
    """
    regions: list[tuple[int | None, int, int]] = [
        (None if isinstance(prompt, str) else document.message_index, document.start, document.end)
        for document in find_documents(_as_conversation(prompt))
    ]
    message_indices: Sequence[int | None] = [None] if isinstance(prompt, str) else range(len(prompt) - 1, -1, -1)
    regions += [(index, 0, len(get_content(prompt, index))) for index in message_indices]
    spans: list[Span] = []
    for number, source in enumerate(sources, 1):
        if isinstance(source, Span):
            is_valid = source.message_index in message_indices and 0 <= source.start < source.end
            if not is_valid or get_content(prompt, source.message_index)[source.start : source.end] != source.text:
                raise InputError(f"the offsets of source {number} do not hold its text {source.text!r:.60}")
            spans.append(source)
            continue
        if not isinstance(source, str) or not source.strip():
            raise InputError(f"source {number} must be a Span or a text that is not blank, not {source!r:.60}")
        occurrences = [span for region in regions for span in _find_occurrences(prompt, source.strip(), *region)]
        if not occurrences:
            raise InputError(f"source {number} does not occur in the prompt: {source!r:.60}")
        unused_occurrences = (span for span in occurrences if not any(has_overlap(span, other) for other in spans))
        spans.append(next(unused_occurrences, occurrences[0]))
    return spans


def get_question(prompt: PromptText, sources: Sequence[Span]) -> str:
    """Return the user's last request, or the whole of a text prompt, without `sources`."""
    if isinstance(prompt, str):
        return get_content(remove_sources(prompt, sources), None)
    question = find_question(prompt)
    if question is None:
        return ""
    characters = list(prompt[question.message_index]["content"])
    for source in sources:
        if source.message_index == question.message_index:
            characters[source.start : source.end] = " " * len(source.text)
    return "".join(characters[question.start : question.end])


def remove_sources(prompt: PromptText, sources: Sequence[Span]) -> PromptText:
    """Return `prompt` without `sources`. Each takes the spaces after it along, or else those before it."""
    for message_index in {source.message_index for source in sources}:
        content = get_content(prompt, message_index)
        ranges = sorted((source.start, source.end) for source in sources if source.message_index == message_index)
        remainder = ""
        position = 0
        for start, end in ranges:
            remainder += content[position:start]
            if content[end : end + 1] != " ":
                remainder = remainder.rstrip(" ")
            while content[end : end + 1] == " ":
                end += 1
            position = max(position, end)
        prompt = replace_content(prompt, message_index, remainder + content[position:])
    return prompt


def _as_conversation(prompt: PromptText) -> Conversation:
    return Conversation((Message(role="user", content=prompt),)) if isinstance(prompt, str) else prompt


def _find_leading_statements(prompt: PromptText) -> list[Span]:
    message_index = None if isinstance(prompt, str) else len(prompt) - 1
    content = get_content(prompt, message_index)
    sentences = find_sentences(content, 0, len(content), message_index)[:-1]
    statements = [sentence for sentence in sentences if not sentence.text.endswith(("?", "？", "؟"))]
    if isinstance(prompt, str) or (prompt[-1]["role"] == "user" and len(statements) > 1):  # a greeting is one
        return statements
    return []


def _has_words(text: str) -> bool:
    return not _REFERENCE_MARKERS.fullmatch(text)


def _find_occurrences(prompt: PromptText, text: str, message_index: int | None, start: int, end: int) -> list[Span]:
    content = get_content(prompt, message_index)
    spans = []
    while (start := content.find(text, start, end)) >= 0:
        spans.append(Span(text, start, start + len(text), message_index))
        start += len(text)
    return spans
