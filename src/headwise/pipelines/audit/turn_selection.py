"""Which turns of a log are audited, and why the others are not."""

import random
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from headwise.data.splits import filter_unseen
from headwise.data.turns import LogRow, Turn, iter_turns, remove_repeated_turns
from headwise.errors import InputError
from headwise.pipelines.audit.jobs import Skip
from headwise.pipelines.audit.options import AuditOptions
from headwise.pipelines.audit.result import SkipReason


class SkippedTurn(NamedTuple):
    turn: Turn
    skip: Skip
    label: str = ""
    """The variant whose reply could not be generated or read. Empty if the cause is in the log."""


def select_turns(log_rows: Sequence[LogRow], options: AuditOptions) -> tuple[list[Turn], list[SkippedTurn], list[str]]:
    """Return the turns to audit, those that cannot be audited, and notes on any others."""
    all_turns = []
    skipped = []
    for row in log_rows:
        row_turns = list(iter_turns(row))
        all_turns += row_turns
        if not row_turns:
            final_call = Turn(row, len(row.conversation) - 1, reply=None, retrievals=(), has_new_documents=False)
            skipped.append(SkippedTurn(final_call, Skip(SkipReason.NO_REPLY)))
    distinct_turns = remove_repeated_turns(all_turns)
    turns = []
    for turn in distinct_turns:
        roles = [message["role"] for message in turn.prompt]
        if "user" not in roles or roles[-1] == "assistant":
            skipped.append(SkippedTurn(turn, Skip(SkipReason.NO_REQUEST)))
        elif not turn.retrievals:
            skipped.append(SkippedTurn(turn, Skip(SkipReason.NO_DOCUMENTS)))
        else:
            turns.append(turn)
    if not turns:
        raise make_nothing_to_audit_error(skipped)
    notes = []
    if repeat_count := len(all_turns) - len(distinct_turns):
        notes.append(f"Repeats of a turn, as in a later row's history, that are not counted: {repeat_count:,}.")
    if options.limit is not None and options.limit < len(turns):
        notes.append(f"--limit {options.limit} samples from {len(turns):,} turns with documents.")
        indices = random.Random(options.seed).sample(range(len(turns)), options.limit)
        turns = [turns[index] for index in sorted(indices)]
    return turns, skipped, notes


def make_nothing_to_audit_error(skipped: Sequence[SkippedTurn], verb: str = "audited") -> InputError:
    causes = []
    for reason, count in count_reasons(skipped).items():
        turn, skip, _ = next(item for item in skipped if item.skip.reason is reason)
        example = ": ".join(filter(None, [turn.row.conversation.location, skip.detail]))
        causes.append(f"{reason.description} in {count:,}, such as {example}")
        if reason is SkipReason.NO_DOCUMENTS:
            causes.append("put each document in a tool result, or between <document> and </document>")
    return InputError(f"no turn can be {verb}: {'; '.join(causes)}")


def count_reasons(skipped: Sequence[SkippedTurn]) -> dict[SkipReason, int]:
    """Return the number of distinct turns in `skipped`, by reason."""
    return dict(Counter({turn: skip.reason for turn, skip, _ in skipped}.values()))


def select_unseen_turns(turns: Sequence[Turn], seen: Sequence[str], notes: list[str]) -> list[Turn]:
    """Return those of `turns` that are not behind the hashes `seen`, and append the count of the others to `notes`."""
    unseen_turns = filter_unseen(turns, attrgetter("keys"), seen)
    if not unseen_turns:
        raise InputError(f"all {len(turns):,} turns are in the edit's training or validation set; audit it on others")
    if seen_count := len(turns) - len(unseen_turns):
        notes.append(f"Turns that are in an edit's training or validation set, and are not compared: {seen_count:,}.")
    return unseen_turns
