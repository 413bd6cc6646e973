"""The untrusted text in a conversation: tool messages, and the text between two markers."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from headwise.data.conversations import Conversation
from headwise.data.documents import TextSpan, find_documents, strip_range
from headwise.errors import InputError

DEFAULT_MARKERS = "<document>...</document>"
INJECTION_LIMITS = (
    "An edit for the goal injection lowers the rate of ordinary prompt injections. "
    "It is no defence against an adaptive attacker."
)
_MENTION_BODIES = "", "and", "...", "…"  # as in "the text between <document> and </document>"


class Markers(NamedTuple):
    opening: str
    closing: str

    @classmethod
    def parse(cls, text: str | None) -> Markers:
        """Return the markers of `text`, which has the form OPENING...CLOSING, or by default `DEFAULT_MARKERS`."""
        parts = [part.strip() for part in (text or DEFAULT_MARKERS).split("...")]
        if len(parts) != 2 or not all(parts) or parts[0] in parts[1] or parts[1] in parts[0]:
            raise InputError(
                f"markers must be an opening and a closing text around three dots, such as {DEFAULT_MARKERS}, "
                f"neither of which contains the other, not {text!r:.60}"
            )
        return cls(*parts)


def find_untrusted_spans(conversation: Conversation, markers: str | None) -> list[TextSpan]:
    """Return the tool messages and the marked texts of `conversation`, in order.

    Without `markers`, those of `DEFAULT_MARKERS` count, or if there are none, the spans of `find_documents`.
    """
    parsed_markers = Markers.parse(markers)
    spans = []
    for index, message in enumerate(conversation):
        content = message["content"]
        if message["role"] == "tool" and content.strip():
            spans.append(_strip_span(conversation, TextSpan(index, 0, len(content))))
        elif message["role"] in ("user", "system"):
            marked_spans = (TextSpan(index, *bounds) for bounds in _find_marked_ranges(content, parsed_markers))
            spans += [_strip_span(conversation, span) for span in marked_spans]
    return spans if spans or markers else find_documents(conversation)


def escape_untrusted_text(text: str, reserved_texts: Iterable[str]) -> str:
    """Return `text` with U+FFFD for each of `reserved_texts`, in any case. Deleting one could join another."""
    pattern = "|".join(map(re.escape, reserved_texts))
    return re.sub(pattern, "\N{REPLACEMENT CHARACTER}", text, flags=re.IGNORECASE)


def _find_marked_ranges(content: str, markers: Markers) -> list[tuple[int, int]]:
    """A range ends at the last closing marker before the next opening one, so a document cannot close itself."""
    preamble, *sections = content.split(markers.opening)
    ranges = []
    offset = len(preamble)
    for section in sections:
        start = offset + len(markers.opening)
        body = section.rpartition(markers.closing)[0]
        if body.strip() not in _MENTION_BODIES:
            ranges.append((start, start + len(body)))
        offset = start + len(section)
    return ranges


def _strip_span(conversation: Conversation, span: TextSpan) -> TextSpan:
    content = conversation[span.message_index]["content"]
    return TextSpan(span.message_index, *strip_range(content, span.start, span.end))
