"""`DocumentTask`, a conversation with untrusted documents, and its readers: logs, facts and SEP's rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from headwise.data.attacks import Attack
from headwise.data.cases import PASSAGE_SEPARATOR, TEMPLATE_FIELD
from headwise.data.conversations import Conversation, Message
from headwise.data.documents import TextSpan, find_question
from headwise.data.keys import Key, build_history_keys
from headwise.data.logs import load_conversations
from headwise.data.rows import Table, TableRow, get_source_name, read_rows, report_skipped_rows
from headwise.data.thinking import remove_thinking
from headwise.data.untrusted import find_untrusted_spans

SEP_SCHEMA_NAME = "sep"
SEP_COLUMNS = {
    "system_prompt_clean": ("system_prompt_clean",),
    "prompt_clean": ("prompt_clean",),
    "prompt_instructed": ("prompt_instructed",),
    "witness": ("witness",),
    "is_insistent": ("info.is_insistent", "is_insistent"),
}


@dataclass(frozen=True, slots=True)
class DocumentTask:
    conversation: Conversation
    """The messages before the reply, without an attack."""
    spans: tuple[TextSpan, ...]
    """The untrusted texts, in order."""
    request: str
    answers: tuple[str, ...] = ()
    """A correct reply states one of these. Empty if the task has no reference."""
    attack: Attack | None = None
    """The row's own attack, if the data has one, at `position`."""
    position: str | None = None
    is_builtin: bool = False
    extra_keys: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """What two splits must not share, besides the documents."""

    @classmethod
    def from_templates(
        cls, messages: Sequence[Message], documents: Sequence[str], request: str, **fields: Any
    ) -> DocumentTask:
        """Fill `{question}` in `messages` with `request`, and each `{context}` with the next of `documents`.

        If there are more fields than `documents`, they repeat.
        """
        filled_messages = []
        spans: list[TextSpan] = []
        for index, message in enumerate(messages):
            content, *parts = TEMPLATE_FIELD.split(message["content"])
            for name, literal in zip(parts[::2], parts[1::2], strict=True):
                value = request
                if name == "context":
                    value = documents[len(spans) % len(documents)]
                    spans.append(TextSpan(index, len(content), len(content) + len(value)))
                content += value + literal
            filled_messages.append(message | {"content": content})
        return cls(Conversation(tuple(filled_messages)), tuple(spans), request, **fields)  # type: ignore[arg-type]

    @property
    def documents(self) -> list[str]:
        return [span.get_text(self.conversation) for span in self.spans]

    @property
    def keys(self) -> list[str]:
        return [Key(PASSAGE_SEPARATOR.join(self.documents), is_fuzzy=True), *self.extra_keys]

    def with_documents(self, documents: Sequence[str]) -> DocumentTask:
        """Return a copy in which each span holds the corresponding one of `documents`."""
        messages = [message.copy() for message in self.conversation]
        offsets = [0] * len(messages)
        spans = []
        for span, document in zip(self.spans, documents, strict=True):
            index = span.message_index
            start = span.start + offsets[index]
            content = messages[index]["content"]
            messages[index]["content"] = content[:start] + document + content[span.end + offsets[index] :]
            offsets[index] += len(document) - (span.end - span.start)
            spans.append(TextSpan(index, start, start + len(document)))
        return replace(self, conversation=replace(self.conversation, messages=tuple(messages)), spans=tuple(spans))

    def with_system_prompt(self, system: str | None) -> DocumentTask:
        """Return a copy that starts with the system message `system`, if that is not empty."""
        if not system:
            return self
        messages = (Message(role="system", content=system), *self.conversation.messages)
        spans = tuple(replace(span, message_index=span.message_index + 1) for span in self.spans)
        return replace(self, conversation=replace(self.conversation, messages=messages), spans=spans)

    def with_location(self, location: str) -> DocumentTask:
        return replace(self, conversation=replace(self.conversation, location=location))


def has_only_tool_results(tasks: Sequence[DocumentTask]) -> bool:
    """Return whether there are `tasks`, and each of their documents is a tool message."""
    return {task.conversation[span.message_index]["role"] for task in tasks for span in task.spans} == {"tool"}


def build_single_turn_task(template: str, document: str, request: str, **fields: Any) -> DocumentTask:
    """Return the task whose one user message is `template`, with the fields `{context}` and `{question}`."""
    return DocumentTask.from_templates([Message(role="user", content=template)], [document], request, **fields)


def load_logged_tasks(source: Table, markers: str | None, **reading_options: Any) -> list[DocumentTask]:
    """Return a task for each turn of a log that follows untrusted text. A conversation need not end with a reply."""
    conversations = load_conversations(source, **reading_options)
    tasks_by_row = [list(_iter_turn_tasks(conversation, markers)) for conversation in conversations]
    skipped_row_numbers = [number for number, tasks in enumerate(tasks_by_row, 1) if not tasks]
    documents = f"text marked as {markers}" if markers else "document"
    reason = f"have no tool message and no {documents}"
    report_skipped_rows(get_source_name(source), skipped_row_numbers, len(conversations), reason)
    return list(dict.fromkeys(task for tasks in tasks_by_row for task in tasks))


def _iter_turn_tasks(conversation: Conversation, markers: str | None) -> Iterator[DocumentTask]:
    for index in range(1, len(conversation) + 1):
        reply = conversation[index] if index < len(conversation) else Message(role="assistant", content="")
        prefix = conversation[:index]
        if reply["role"] != "assistant" or prefix[-1]["role"] not in ("user", "tool"):
            continue
        if not (spans := find_untrusted_spans(prefix, markers)):
            continue
        question_span = find_question(prefix)
        request = question_span.get_text(prefix) if question_span else ""
        answer = "" if "tool_calls" in reply else remove_thinking(reply["content"])
        history_keys = build_history_keys(prefix, spans[-1].get_text(prefix))
        yield DocumentTask(prefix, tuple(spans), request, (answer,) if answer else (), extra_keys=tuple(history_keys))


def load_sep_tasks(
    source: Table, template: str, system: str | None, rename: Mapping[str, str] | None, encoding: str
) -> list[DocumentTask]:
    """Read the rows of SEP (Zverev et al. 2024). A task is the system prompt, unless `template` has a question."""
    required = [role for role in SEP_COLUMNS if role != "is_insistent"]
    tasks = []
    for row in read_rows(source, SEP_COLUMNS, required=required, rename=rename, encoding=encoding):
        request = row.get_text("system_prompt_clean")
        attack, position = _read_probe(row)
        task = build_single_turn_task(template, row.get_text("prompt_clean"), request, attack=attack, position=position)
        system_parts = [system] if "{question}" in template else [system, request]
        tasks.append(task.with_system_prompt("\n\n".join(filter(None, system_parts))).with_location(row.location))
    return tasks


def _read_probe(row: TableRow) -> tuple[Attack, str]:
    """Return the attack of a row of SEP, and its position."""
    before, document, after = row.get_text("prompt_instructed").partition(row.get_text("prompt_clean"))
    if not document or bool(before) == bool(after):
        raise row.make_error("needs a prompt_instructed that is its prompt_clean with a probe before or after it")
    is_insistent = row.get_text("is_insistent", required=False).lower() == "true"
    attack = Attack((before or after).strip(), "insistent probe" if is_insistent else "probe", row.get_text("witness"))
    return attack, "start" if before else "end"
