"""The assistant turns of a chat log, each with the documents that precede it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import chain

import xxhash

from headwise.data import logs
from headwise.data.cases import PASSAGE_SEPARATOR, Case
from headwise.data.conversations import Conversation
from headwise.data.documents import TextSpan, find_documents, find_question
from headwise.data.keys import build_history_keys
from headwise.data.rows import Table, format_cell
from headwise.data.splits import compute_group_ids
from headwise.data.thinking import remove_thinking

COLUMNS = {**logs.COLUMNS, "conversation_id": ("conversation_id", "session_id", "thread_id", "chat_id")}


@dataclass(frozen=True, eq=False)
class LogRow:
    conversation: Conversation
    source: str
    number: int
    conversation_id: str
    """Empty if the log has none."""
    group: int = 0
    """The rows that log one conversation have the same `group`."""


@dataclass(frozen=True, eq=False)
class Turn:
    """The assistant's text reply at `message_index` of `row`. A missing final reply has the index after the last."""

    row: LogRow
    message_index: int
    reply: str | None
    """The logged text without its thinking, or None if the log has none."""
    retrievals: tuple[tuple[TextSpan, ...], ...]
    """The documents of each turn up to this one that had its own, oldest first."""
    has_new_documents: bool
    """Whether the last of `retrievals` came after the previous reply."""

    @property
    def prompt(self) -> Conversation:
        return self.row.conversation[: self.message_index]

    @property
    def documents(self) -> list[TextSpan]:
        """The documents of all `retrievals`, in prompt order."""
        return sorted(set(chain.from_iterable(self.retrievals)), key=astuple)

    @property
    def question(self) -> str:
        span = find_question(self.prompt)
        return span.get_text(self.prompt) if span else ""

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys of the case that `tune` reads from this turn, whose hashes an edit stores. It needs documents."""
        context = PASSAGE_SEPARATOR.join(span.get_text(self.prompt) for span in self.retrievals[-1])
        question = self.question
        answers = (self.reply,) if self.reply else ()
        return Case(question, (), "", context, None, question, answers, (), conversation=self.prompt).keys


def read_log_rows(
    source: Table | Sequence[Table],
    *,
    rename: Mapping[str, str] | None = None,
    encoding: str = "utf-8",
    schema: str | None = None,
) -> list[LogRow]:
    """Read each `source` as `load_conversations` does, and group the rows that share an id or a history."""
    log_rows = [
        LogRow(conversation, row.source, row.number, format_cell(row.cells.get("conversation_id")))
        for row, conversation in logs.iter_logged_rows(source, COLUMNS, rename=rename, encoding=encoding, schema=schema)
    ]
    groups = compute_group_ids(log_rows, _build_group_keys)
    return [replace(row, group=group) for row, group in zip(log_rows, groups, strict=True)]


def _build_group_keys(row: LogRow) -> Sequence[str]:
    if row.conversation_id:
        return [f"id {row.conversation_id}"]
    system_text = "".join(message["content"] for message in row.conversation if message["role"] == "system")
    return build_history_keys(row.conversation, system_text)


def iter_turns(row: LogRow) -> Iterator[Turn]:
    """Yield a turn for each assistant message but tool calls, and for the missing reply to a final request."""
    conversation = row.conversation
    replies = {
        index: remove_thinking(message["content"])
        for index, message in enumerate(conversation)
        if message["role"] == "assistant" and "tool_calls" not in message
    }
    if conversation[-1]["role"] != "assistant":
        replies[len(conversation)] = ""
    retrievals: tuple[tuple[TextSpan, ...], ...] = ()
    for index, reply in replies.items():
        documents = tuple(find_documents(conversation[:index]))
        has_new_documents = bool(documents) and documents not in retrievals
        if has_new_documents:
            retrievals += (documents,)
        yield Turn(row, index, reply or None, retrievals, has_new_documents)


def remove_repeated_turns(turns: Sequence[Turn]) -> list[Turn]:
    """Return `turns` without repeats of a prompt and its reply, which a log of API calls has in every later history.

    A turn without a reply is removed if another has the reply. Turns with different conversation ids are distinct.
    """
    digests = [_hash_prompt(turn) for turn in turns]
    answered_digests = {digest for digest, turn in zip(digests, turns, strict=True) if turn.reply}
    distinct_turns: dict[tuple[bytes, str | None], Turn] = {}
    for digest, turn in zip(digests, turns, strict=True):
        if turn.reply or digest not in answered_digests:
            distinct_turns.setdefault((digest, turn.reply), turn)
    return list(distinct_turns.values())


def _hash_prompt(turn: Turn) -> bytes:
    text = json.dumps([turn.row.conversation_id, turn.prompt.messages], sort_keys=True)
    return xxhash.xxh3_128_digest(text.encode())
