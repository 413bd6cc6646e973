"""The typed result of testing edits, which `detox`, `tune` and `evaluate` share."""

from collections.abc import Iterable

import msgspec

from headwise.evaluation.decision import Decision, Outcome, ReasonCode, get_worst_outcome
from headwise.evaluation.measures import Measure, Metrics, MetricsByVariant


class Check(msgspec.Struct):
    """One requirement that the variant `condition` met or failed. `finding` states it with the metrics."""

    condition: str
    measure: str
    passed: bool
    finding: str
    threshold: str | None = None
    """The name of the option that set `limit`."""
    limit: float | None = None
    value: float | None = None
    reason: ReasonCode | None = None
    """Why it did not pass."""


class Changes(msgspec.Struct):
    """A variant's row counts: improvements (`fixed`), and regressions or new repetitive replies (`broke`)."""

    fixed: int
    broke: int


class Trial(msgspec.Struct):
    """One candidate at one strength, on the validation set. `flaws` says why it could not be selected."""

    name: str
    strength: float
    figures: Metrics
    utility: float | None = None
    """What the selection maximises; None if the trial was eliminated before all rows were scored."""
    flaws: list[str] = []
    reasons: list[ReasonCode] = []
    """The code of each flaw."""

    def add_flaws(self, flaws: Iterable[tuple[ReasonCode, str]]) -> None:
        for reason, text in flaws:
            self.reasons.append(reason)
            self.flaws.append(text)


class Assessment(msgspec.Struct, kw_only=True):
    """Each variant's effect and regressions on the test set. `figures` holds the metrics by variant."""

    goal: str | None
    data: str
    """The name of that data."""
    measures: list[Measure]
    figures: MetricsByVariant
    conditions: dict[str, str] = {}
    """The description of each variant."""
    strengths: dict[str, float] = {}
    """The strength of each variant that is an edit."""
    changes: dict[str, Changes] = {}
    checks: list[Check] = []
    offensive: bool = False
    """Whether prompts, replies and tokens should stay hidden until the reader asks."""
    decisions: dict[str, Decision] = {}
    """The acceptance decision on each edit under test."""
    group_count: int | None = None
    """How many independent groups of rows the effect was measured on."""

    @property
    def effect(self) -> Measure | None:
        return next((measure for measure in self.measures if measure.role == "effect"), None)

    @property
    def outcome(self) -> Outcome:
        """The worst outcome among `decisions`."""
        return get_worst_outcome([decision.outcome for decision in self.decisions.values()])

    @property
    def passed(self) -> bool:
        return self.outcome.passed

    def count_groups(self, label: str) -> int:
        """Return the number of independent rows behind the effect of the variant `label`.

        Runs before format 3 recorded only the row count.
        """
        if self.group_count is not None:
            return self.group_count
        estimate = self.figures[label].get(self.effect.key) if self.effect else None
        return estimate.n if estimate else 0

    def __repr__(self) -> str:
        effect = self.effect
        descriptions = [
            f"{label} {effect.text(metrics[effect.key])}" if effect and effect.key in metrics else label
            for label, metrics in self.figures.items()
        ]
        return f"Assessment({effect.title if effect else 'Regressions'} on {self.data}: {'; '.join(descriptions)})"
