"""The result of `audit`, and the values that its tables store."""

from enum import StrEnum

import msgspec

from headwise.evaluation.measures import Measure, MetricsByVariant
from headwise.measure.estimate import Estimate

LOGGED = "logged"  # the label of the replies that the log has
GENERATED = "generated"  # the label of the base model's replies to the turns for which the log has none
TRAINING_LOG = "grounded"  # the stem of the JSON file with the logged replies that `tune` can learn from
MIN_WORD_OVERLAP = 0.5  # the baseline's threshold


class Origin(StrEnum):
    """Where a reply came from: the column `origin`."""

    DOCUMENTS = "documents"
    MEMORY = "memory"
    ABSTENTION = "abstention"
    EMPTY = "empty"


class SkipReason(StrEnum):
    """Why a turn has no row: the column `reason` of the table `skipped`."""

    NO_DOCUMENTS = "no_documents"
    NO_REQUEST = "no_request"
    NO_REPLY = "no_reply"
    TOO_LONG = "too_long"
    NOT_RENDERED = "not_rendered"

    @property
    def description(self) -> str:
        return {
            SkipReason.NO_DOCUMENTS: "no documents found",
            SkipReason.NO_REQUEST: "no request before the reply",
            SkipReason.NO_REPLY: "tool calls only",
            SkipReason.TOO_LONG: "longer than the context length",
            SkipReason.NOT_RENDERED: "refused by the chat template",
        }[self]


class AuditResult(msgspec.Struct, kw_only=True):
    """The shares of a log's replies that came from their documents and from memory, and the same under edits."""

    measures: list[Measure]
    metrics: MetricsByVariant
    """By label: `logged` replies, those `generated` where the log had none, and with edits `unedited` and each edit."""
    heads: list[str]
    """The heads whose attention was read."""
    threshold: float
    """The context dependence below which a reply ignores its documents."""
    turn_count: int
    conversation_count: int
    skipped: dict[SkipReason, int] = {}
    """The number of turns that were not audited, by reason. The table `skipped` names them."""
    edits: list[str] = []
    """The labels of the edits in `metrics`."""
    citation_advantage: Estimate | None = None
    """How much more often the heads than word overlap point to the document that one of the log's replies cites."""
    training_reply_count: int = 0
    """The number of replies in `grounded.json` that `tune` can learn from."""
    offensive: bool = False
    """Whether the tables hold offensive words."""

    def __repr__(self) -> str:
        shares = (f"{label}: {metrics['memory'].percent()}" for label, metrics in self.metrics.items())
        return f"AuditResult({self.turn_count:,} turns; ignoring their documents: {', '.join(shares)})"
