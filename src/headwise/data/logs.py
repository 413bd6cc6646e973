"""Reading conversations from chat logs and instruction data sets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from headwise.data.conversations import Conversation, Message
from headwise.data.media import MEDIA_COLUMNS, reject_media
from headwise.data.messages import MessageFormatError, is_message, parse_text, parse_tools, parse_transcript, parse_turn
from headwise.data.previews import format_messages, log_schema
from headwise.data.rows import (
    Table,
    TableRow,
    as_table_sequence,
    get_source_name,
    mark_structured,
    read_rows,
    validate_schema_name,
)
from headwise.io.formats import is_blank
from headwise.io.records import Record

SCHEMA_NAME = "conversations"
MESSAGE_COLUMNS = mark_structured("messages", "conversations", "conversation", "request.messages", "body.messages")
# The parts of a prompt that a row stores beside its messages.
PROMPT_COLUMNS = {
    "input": ("input",),
    "system": ("system", "system_prompt", "request.system", "body.system"),
    "history": mark_structured("history"),
    "tools": mark_structured("tools", "functions", "request.tools", "body.tools"),
    **MEDIA_COLUMNS,
}
COLUMNS = {
    "messages": MESSAGE_COLUMNS,
    "instruction": ("instruction", "prompt", "question", "query"),
    "reply": ("completion", "response", "output", "response.choices"),
    "documents": ("documents",),
    **PROMPT_COLUMNS,
}


def load_conversations(
    source: Table | Sequence[Table],
    *,
    rename: Mapping[str, str] | None = None,
    encoding: str = "utf-8",
    schema: str | None = None,
) -> list[Conversation]:
    """Read one conversation per row of each `source`, including its final reply if the row has one.

    `rename` maps a role to the user's column. The only `schema` is "conversations", which covers all spellings.
    """
    entries = iter_logged_rows(source, COLUMNS, rename=rename, encoding=encoding, schema=schema)
    return [conversation for _, conversation in entries]


def iter_logged_rows(
    source: Table | Sequence[Table],
    columns: Mapping[str, tuple[str, ...]],
    *,
    rename: Mapping[str, str] | None,
    encoding: str,
    schema: str | None,
) -> Iterator[tuple[TableRow, Conversation]]:
    """Yield each row of each `source` with its conversation. `columns` must include `COLUMNS`."""
    validate_schema_name(schema, [SCHEMA_NAME])
    for table in as_table_sequence(source):
        rows = read_rows(table, columns, rename=rename, encoding=encoding, unnest=wrap_single_messages)
        conversations = [read_conversation(row) for row in rows]
        preview = {"messages": format_messages(conversations[0]), "tools": len(conversations[0].tools)}
        log_schema(get_source_name(table), SCHEMA_NAME, preview)
        yield from zip(rows, conversations, strict=True)


def wrap_single_messages(record: Record) -> Iterable[Record]:
    """Put each field of `record` that is one message in a list, so that it is not flattened into dotted columns."""
    return [{name: [value] if is_message(value) else value for name, value in record.items()}]


def read_conversation(row: TableRow) -> Conversation:
    """Return the conversation of a `row` that was read with `COLUMNS`."""
    if row.cells.get("documents"):
        raise row.make_error("has documents outside its messages; put them in the message in which the model saw them")
    if "messages" in row:
        messages = read_messages(row, "messages")
        if not messages:
            raise row.make_error("has no list of messages, each with a role and a content")
    elif "instruction" in row:
        messages = read_messages(row, "instruction") or [Message(role="user", content=read_instruction(row))]
        if not any(message["content"].strip() for message in messages):
            raise row.make_missing_column_error("instruction")
    else:
        raise row.make_missing_column_error("messages")
    if messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
        messages += _read_reply(row)
    return build_conversation(row, messages)


def read_instruction(row: TableRow, role: str = "instruction") -> str:
    """Return the text of `role`, followed by the row's `input` after a blank line."""
    parts = (row.get_raw_text(part_role, required=False) for part_role in (role, "input"))
    return "\n\n".join(part for part in parts if part.strip())


def read_turns(row: TableRow, role: str) -> list[Any]:
    """Return the unparsed turns in the cell of `role`, or an empty list if the cell holds something else."""
    value = row.get_structure(role)
    if isinstance(value, str):
        return list(parse_transcript(value))
    turns = value if isinstance(value, list) else [value]
    if isinstance(row.cells.get(role), list):
        has_messages = any(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)
    else:
        has_messages = all(map(is_message, turns))
    return turns if has_messages else []


def read_messages(row: TableRow, role: str) -> list[Message]:
    """Return the messages in the cell of `role`, or an empty list if the cell holds something else."""
    with _attribute_errors(row, role):
        return [message for turn in read_turns(row, role) for message in parse_turn(turn)]


def build_conversation(row: TableRow, messages: Sequence[Message]) -> Conversation:
    """Return `messages` with the system prompt, history and tools that `row` holds in its `PROMPT_COLUMNS`."""
    reject_media(row)
    system_messages = list(messages[:1]) if messages and messages[0]["role"] == "system" else []
    later_messages = messages[len(system_messages) :]
    with _attribute_errors(row, "system"):
        system_prompt = parse_text(row.cells.get("system"))
    if system_prompt.strip() and not system_messages:
        system_messages = [Message(role="system", content=system_prompt)]
    elif system_prompt.strip() and system_prompt.strip() not in system_messages[0]["content"]:
        raise row.make_error("has a system message and a different text in its system column; keep one of them")
    history = _read_history(row)
    if list(later_messages[: len(history)]) == history:
        history = []
    with _attribute_errors(row, "tools"):
        tools = parse_tools(row.get_value("tools"))
    return Conversation((*system_messages, *history, *later_messages), tools, row.location)


def _read_history(row: TableRow) -> list[Message]:
    """Return the earlier turns, which are messages or Alpaca's [request, reply] pairs."""
    if messages := read_messages(row, "history"):
        return messages
    history = row.get_value("history")
    if is_blank(history):
        return []
    for exchange in history if isinstance(history, list) else [history]:
        match exchange:
            case [str(request), str(reply)]:
                messages += [Message(role="user", content=request), Message(role="assistant", content=reply)]
            case _:
                raise row.make_error("has a history that is neither a list of messages nor of [request, reply] pairs")
    return messages


def _read_reply(row: TableRow) -> list[Message]:
    """Return the reply that a row stores outside its messages: as text, as messages or as an API's `choices`."""
    match row.cells.get("reply"):
        case [{"message": turn}, *_]:
            with _attribute_errors(row, "reply"):
                return parse_turn(turn)
    if messages := read_messages(row, "reply"):
        return messages
    text = row.get_raw_text("reply", required=False)
    return [Message(role="assistant", content=text)] if text.strip() else []


@contextmanager
def _attribute_errors(row: TableRow, role: str) -> Iterator[None]:
    """Turn a MessageFormatError into an InputError that names `row` and the column of `role`."""
    try:
        yield
    except MessageFormatError as error:
        raise row.make_error(f"has, in {row.column_names[role]}, {error}") from None
