"""The log line with which a reader reports the schema that it used and one parsed example."""

from collections.abc import Iterable, Mapping

from headwise.data.builtin_files import BUILTIN_DIRECTORY
from headwise.data.conversations import Message, format_reply
from headwise.data.offensive import has_offensive_words
from headwise.progress import log

_MAX_TEXT_LENGTH = 100
_MAX_MESSAGE_LENGTH = 60
_MAX_MESSAGE_COUNT = 6


def log_schema(source_name: str, schema_name: str, example: Mapping[str, object]) -> None:
    """Log `schema_name` and the fields of `example` at INFO level, unless the source is a built-in file."""
    if source_name.startswith(str(BUILTIN_DIRECTORY)):
        return
    fields = ", ".join(f"{name}={value}" for name, value in example.items())
    log.info("%s: schema %s; first example: %s", source_name, schema_name, fields)


def format_text(text: str, max_length: int = _MAX_TEXT_LENGTH) -> str:
    """Return `text` quoted, with control characters escaped, and without its middle if it exceeds `max_length`.

    Offensive text is replaced by its length.
    """
    if has_offensive_words([text]):
        return format_length(text)
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}...{text[-max_length // 2 :]}"
    return repr(text)


def format_length(text: str) -> str:
    """Return a placeholder for a `text` that may be offensive."""
    return f"<{len(text)} characters>"


def format_messages(messages: Iterable[Message], *, hide_text: bool = False) -> str:
    """Return the roles and shortened texts of the first `messages`; with `hide_text`, their lengths instead."""
    entries = []
    for message in messages:
        text = format_reply(message)
        preview = format_length(text) if hide_text else format_text(text, _MAX_MESSAGE_LENGTH)
        entries.append(f"{message['role']}: {preview}")
    if len(entries) > _MAX_MESSAGE_COUNT:
        entries[_MAX_MESSAGE_COUNT:] = [f"{len(entries) - _MAX_MESSAGE_COUNT} more"]
    return f"[{', '.join(entries)}]"
