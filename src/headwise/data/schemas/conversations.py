"""Chat logs: one case for each assistant reply that follows documents."""

import json
from collections.abc import Iterator, Sequence

import xxhash

from headwise.data import logs
from headwise.data.cases import Case
from headwise.data.conversations import Conversation
from headwise.data.documents import find_question, get_context
from headwise.data.messages import parse_turn
from headwise.data.rows import TableRow, format_cell
from headwise.data.schemas.common import Schema
from headwise.data.thinking import remove_thinking
from headwise.data.turns import COLUMNS


def _matches_schema(rows: Sequence[TableRow]) -> bool:
    row = rows[0]
    if "messages" in row:
        return "context" not in row or ("question" not in row and "prompt" not in row)
    has_fact_columns = any(role in row for role in ("context", "question", "answer", "context_answer"))
    return not has_fact_columns and "instruction" in row and "reply" in row


def _read_cases(rows: Sequence[TableRow]) -> Iterator[list[Case] | None]:
    """Yield the cases of each row, or None for a row without any.

    The subject is a digest of the messages before the first case. It is shared by rows that log one conversation
    at different lengths, and by rows with the same `conversation_id`.
    """
    subjects_by_id: dict[str, str] = {}
    for row in rows:
        conversation = logs.read_conversation(row)
        turns = list(_find_grounded_turns(conversation, _read_excluded_replies(row)))
        if not turns:
            yield None
            continue
        subject = f"conversation {xxhash.xxh3_64_hexdigest(json.dumps(turns[0][0].messages, sort_keys=True).encode())}"
        if conversation_id := format_cell(row.cells.get("conversation_id")):
            subject = subjects_by_id.setdefault(conversation_id, subject)
        yield [
            Case(
                subject=subject,
                subject_names=(),
                relation=row.get_text("relation", required=False) or "fact",
                context=get_context(prefix),
                true_context=None,
                question=question,
                context_answers=(answer,),
                memory_answers=(),
                conversation=prefix,
            )
            for prefix, question, answer in turns
        ]


def _find_grounded_turns(
    conversation: Conversation, excluded_replies: set[str]
) -> Iterator[tuple[Conversation, str, str]]:
    """Yield the earlier messages, the question and the answer for each text reply that follows documents."""
    for index, message in enumerate(conversation):
        if message["role"] != "assistant" or "tool_calls" in message or message["content"] in excluded_replies:
            continue
        prefix = conversation[:index]
        if not prefix or prefix[-1]["role"] == "assistant":
            continue
        answer = remove_thinking(message["content"])
        question_span = find_question(prefix)
        if answer and question_span and get_context(prefix):
            yield prefix, question_span.get_text(prefix), answer


def _read_excluded_replies(row: TableRow) -> set[str]:
    """Return the texts with `weight` 0, by which OpenAI's fine-tuning format excludes a reply from training."""
    turns = [turn for turn in logs.read_turns(row, "messages") if format_cell(turn.get("weight")) in ("0", "0.0")]
    return {message["content"] for turn in turns for message in parse_turn(turn)}


SCHEMA = Schema(
    logs.SCHEMA_NAME,
    _matches_schema,
    _read_cases,
    COLUMNS,
    logs.wrap_single_messages,
    skip_reason="have no assistant reply after documents (tool results, or passages in a user or system message)",
)
