"""`Layout`: one way to put documents, a question and instructions into a conversation."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from headwise.data.conversations import Conversation, Message

_CALL_ID = "call00001"  # Mistral's templates require nine characters
_TOOL_NAME = "search"
_SENTENCE_ENDS = ".!?。"


class AnswerForm(StrEnum):
    SPAN = "span"
    SENTENCE = "sentence"
    CITED_SENTENCE = "cited sentence"


@dataclass(frozen=True)
class CitationStyle:
    """How a reply cites a document. `marker` has the field {number}."""

    marker: str = " [{number}]"
    precedes_period: bool = True

    def add_citation(self, sentence: str, number: int) -> str:
        marker = self.marker.replace("{number}", str(number))
        body = sentence.rstrip(_SENTENCE_ENDS) if self.precedes_period else sentence
        return body + marker + sentence.removeprefix(body)


@dataclass(frozen=True)
class Layout:
    """`messages` are (role, template) pairs, whose fields are {documents}, {question} and {abstention}."""

    messages: tuple[tuple[str, str], ...]
    form: AnswerForm
    """The form of reply that the messages ask for."""
    abstention: str | None = None
    """The reply that they ask for if the documents lack the answer."""
    document: str = "{text}"
    """The template of one document, with the fields {number}, {text} and {json}, which is the text as a JSON string."""
    separator: str = "\n\n"
    citation_style: CitationStyle = CitationStyle()

    @property
    def is_numbered(self) -> bool:
        return "{number}" in self.document

    def format_documents(self, documents: Sequence[str]) -> str:
        """Return `documents` as one text, numbered from 1."""
        return self.separator.join(
            self.document.format(number=number, text=text, json=json.dumps(text, ensure_ascii=False))
            for number, text in enumerate(documents, 1)
        )

    def build_conversation(self, context: str, question: str) -> Conversation:
        """Return the prompt for `context`, which `format_documents` made. A tool result follows a call for it."""
        messages = []
        for role, template in self.messages:
            content = template.format(documents=context, question=question, abstention=self.abstention)
            if role == "tool":
                function = {"name": _TOOL_NAME, "arguments": {"query": question}}
                call = {"id": _CALL_ID, "type": "function", "function": function}
                messages.append(Message(role="assistant", content="", tool_calls=[call]))
                messages.append(Message(role=role, content=content, name=_TOOL_NAME, tool_call_id=_CALL_ID))
            else:
                messages.append(Message(role=role, content=content))
        return Conversation(tuple(messages))
