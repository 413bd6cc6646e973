"""An acceptance decision as English text."""

from collections.abc import Iterator

from headwise.data.grouping import MIN_INTERVAL_GROUPS
from headwise.evaluation.assessment import Assessment, Check
from headwise.evaluation.decision import Outcome, ReasonCode
from headwise.pipelines.tune.result import FEW_SHOT
from headwise.report import formatting
from headwise.report.base import Tone
from headwise.results.baselines import iter_few_shot_wins

HEADLINES = {
    Outcome.ACCEPTED: "Ready to ship.",
    Outcome.PREVIOUSLY_ACCEPTED: "Passed an earlier release's checks.",
    Outcome.INCONCLUSIVE: "Test it further.",
    Outcome.REJECTED: "Do not ship it.",
}
TONES: dict[Outcome, Tone] = {
    Outcome.ACCEPTED: "good",
    Outcome.PREVIOUSLY_ACCEPTED: "plain",
    Outcome.INCONCLUSIVE: "doubtful",
    Outcome.REJECTED: "bad",
}


def describe_decision(test: Assessment, label: str) -> list[str]:
    """Return a sentence for each check that the variant `label` did not pass, then the omissions and baseline wins."""
    sentences = [
        _describe_failure(test, check) for check in test.checks if check.condition == label and not check.passed
    ]
    decision = test.decisions[label]
    if decision.outcome is Outcome.REJECTED and not sentences:  # a run of format 1 or 2 may store no such check
        sentences.append("Its metrics show a clear regression from the base model.")
    if decision.outcome is Outcome.PREVIOUSLY_ACCEPTED:
        sentences.append("That release did not check full replies; run evaluate before you ship the edit.")
    if decision.not_measured:
        titles = formatting.join_with_and(f"“{title}”" for title in decision.not_measured)
        sentences.append(f"Not measured, or with nothing to lose in the base model: {titles}.")
    if comparisons := list(_compare_few_shot(test, label)):
        sentences.append(f"The few-shot baseline, with no edit, did better: {formatting.join_with_and(comparisons)}.")
    return sentences


def _describe_failure(test: Assessment, check: Check) -> str:
    measure = formatting.find_checked_measure(test, check)
    if measure is None:
        return f"{check.finding}."
    if check.threshold:
        caveat = ", and has too few independent rows to tell" if check.reason is ReasonCode.TOO_FEW_ROWS else ""
        return f"The test asks for {formatting.describe_requirement(test, check)}{caveat}."
    if check.reason is ReasonCode.TOO_FEW_ROWS:
        rows = formatting.format_count(test.count_groups(check.condition), "independent test row")
        return f"There are too few rows to approve it: {rows}, where {MIN_INTERVAL_GROUPS} are needed."
    if check.reason is ReasonCode.NO_SIGNIFICANT_GAIN:
        return "On these rows, it cannot be told from the base model."
    subject = f"“{measure.title}” ({formatting.format_change(measure, test.figures[check.condition])})"
    if check.reason is ReasonCode.EFFECT_REGRESSION:
        return f"{subject} is worse than in the base model."
    limit = formatting.format_limit(measure, check.limit or 0.0)
    if check.reason and check.reason.outcome is Outcome.INCONCLUSIVE:
        return f"{subject} is over its limit of {limit}, though within the margin of error."
    return f"{subject} is over its limit of {limit}."


def _compare_few_shot(test: Assessment, label: str) -> Iterator[str]:
    """Yield both values of each metric on which the few-shot baseline beat the variant `label`."""
    for measure in iter_few_shot_wins(test, label):
        few_shot_value = formatting.format_value(measure, test.figures[FEW_SHOT])
        yield f"“{measure.title}” {few_shot_value} against {formatting.format_value(measure, test.figures[label])}"
