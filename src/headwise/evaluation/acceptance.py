"""The acceptance decision: from an edit's test metrics to an outcome with reason codes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from headwise.data.grouping import MIN_INTERVAL_GROUPS
from headwise.evaluation.assessment import Assessment, Check
from headwise.evaluation.comparisons import describe_metric, get_signed_gain
from headwise.evaluation.decision import Decision, ReasonCode, get_worst_outcome
from headwise.evaluation.generation_measures import EMPTY_REPLIES, GENERATION, GENERATION_MEASURES
from headwise.evaluation.measures import Measure, combine_measures
from headwise.measure.estimate import Estimate
from headwise.runs.summary import BASE_MODEL

MIN_THRESHOLD_GROUPS = 30
"""With fewer independent rows, a threshold must hold for the whole interval."""

_ANY_EFFECT = Measure("effect", "The gain on a goal's data", "", "effect")
_OVERLAP = Measure("overlap", "Overlap with the training data", "")


@dataclass(frozen=True)
class Threshold:
    """A `min_` or `max_` option of `evaluate`: `scale` times the metric `key` of `measure` is bounded by `limit`."""

    name: str
    limit: float
    measure: Measure
    key: str
    scale: float

    def is_met(self, value: float | None) -> bool:
        if value is None:
            return False
        if self.name.startswith("min"):
            return self.scale * value >= self.limit
        return self.scale * value <= self.limit


@dataclass(frozen=True)
class Criteria:
    """What an edit must meet.

    `measures` are all that apply to the test, whether or not they have rows. `budgets` holds the largest allowed
    increase of each cost. A threshold on a regression replaces that measure's budget or tolerance.
    """

    measures: Sequence[Measure]
    budgets: Mapping[Measure, float]
    thresholds: Sequence[Threshold] = field(default_factory=tuple)


def record_decision(assessment: Assessment, criteria: Criteria, label: str, has_unknown_data: bool = False) -> Decision:
    """Decide on the variant `label`, and store the decision and its checks in `assessment`.

    `has_unknown_data` says that the edit was trained on rows that could not be left out of the test. The base model
    is held to the thresholds alone.
    """
    checks = [check_threshold(assessment, threshold, label) for threshold in criteria.thresholds]
    not_measured = []
    if has_unknown_data:
        checks.append(_report_missing(_OVERLAP, label))
        not_measured.append(_OVERLAP.title)
    if label != BASE_MODEL:
        checks += check_measures(assessment, criteria, label)
        missing_measures = _find_missing_measures(assessment, criteria, label)
        for measure in missing_measures:
            if _is_required(measure) or _is_undefined(assessment, measure, label):
                checks.append(_report_missing(measure, label))
        not_measured += [measure.title for measure in missing_measures]
    assessment.checks += checks
    assessment.decisions[label] = make_decision(checks, not_measured)
    return assessment.decisions[label]


def make_decision(checks: Sequence[Check], not_measured: Sequence[str] = ()) -> Decision:
    """The worst outcome that any of `checks` leads to."""
    reasons = list(dict.fromkeys(check.reason for check in checks if check.reason))
    return Decision(get_worst_outcome([reason.outcome for reason in reasons]), reasons, list(not_measured))


def check_measures(assessment: Assessment, criteria: Criteria, label: str) -> Iterator[Check]:
    """A check for the effect and for each regression that was measured for `label`."""
    replaced_keys = {threshold.measure.key for threshold in criteria.thresholds}
    for measure in _list_expected_measures(criteria):
        if not _is_measured(assessment, measure, label):
            continue
        change = assessment.figures[label][measure.change]
        if measure.role == "effect":
            limit = None
            reason = _check_gain(measure, change, assessment.count_groups(label))
        elif measure.key in replaced_keys or _is_saturated(assessment, measure, label):
            continue
        else:
            limit = criteria.budgets[measure] if measure.role == "cost" else measure.get_tolerance(assessment.figures)
            reason = _check_regression(measure, change, limit)
        text = describe_metric(measure, assessment.figures, label)
        yield Check(label, measure.key, reason is None, text, limit=limit, value=change.value, reason=reason)


def check_threshold(assessment: Assessment, threshold: Threshold, label: str) -> Check:
    """Whether `label` meets `threshold`. On few independent rows, its whole interval must."""
    measure = threshold.measure
    estimate = assessment.figures[label].get(threshold.key)
    if estimate is None or estimate.value is None or math.isnan(estimate.value):
        text = f"{measure.title}: not defined on these rows"
        return Check(label, measure.key, False, text, threshold.name, threshold.limit, reason=ReasonCode.NOT_MEASURED)

    text = describe_metric(measure, assessment.figures, label)
    row_count = assessment.count_groups(label) if measure.role == "effect" else estimate.n
    reason = None
    if not threshold.is_met(estimate.value):
        reason = ReasonCode.THRESHOLD_FAILED
    elif row_count < MIN_THRESHOLD_GROUPS and not (threshold.is_met(estimate.low) and threshold.is_met(estimate.high)):
        reason = ReasonCode.TOO_FEW_ROWS
        text += "; these are too few independent rows to tell"
    value = threshold.scale * estimate.value
    return Check(label, measure.key, reason is None, text, threshold.name, threshold.limit, value, reason)


def _check_gain(measure: Measure, change: Estimate, group_count: int) -> ReasonCode | None:
    _, low, high = get_signed_gain(measure, change)
    has_interval = change.low is not None or change.high is not None
    if has_interval and high < 0:
        return ReasonCode.EFFECT_REGRESSION
    if group_count < MIN_INTERVAL_GROUPS:
        return ReasonCode.TOO_FEW_ROWS
    pessimistic_bound = change.low if measure.higher_is_better else change.high
    if pessimistic_bound is not None and low > 0 and high > 0:
        return None
    return ReasonCode.NO_SIGNIFICANT_GAIN


def _check_regression(measure: Measure, change: Estimate, limit: float) -> ReasonCode | None:
    """The measured value must be within `limit`. Its interval decides between rejected and inconclusive."""
    value, _, high = get_signed_gain(measure, change)
    if -value <= limit + 1e-9:
        return None
    if measure.role == "cost":
        return ReasonCode.OVER_BUDGET if -high > limit else ReasonCode.POSSIBLY_OVER_BUDGET
    if high >= 0:
        return ReasonCode.POSSIBLE_REGRESSION
    return ReasonCode.DEGENERATE_REPLIES if measure.setting == GENERATION else ReasonCode.REGRESSION


def _list_expected_measures(criteria: Criteria) -> list[Measure]:
    """The effect, costs and regression checks. Every edit needs an effect, and the checks on generated replies."""
    measures = [
        measure for measure in combine_measures(criteria.measures, GENERATION_MEASURES) if measure.role != "detail"
    ]
    if not any(measure.role == "effect" for measure in measures):
        measures.insert(0, _ANY_EFFECT)
    return measures


def _find_missing_measures(assessment: Assessment, criteria: Criteria, label: str) -> list[Measure]:
    """The expected measures that tested nothing for `label`."""
    return [
        measure
        for measure in _list_expected_measures(criteria)
        if not _is_measured(assessment, measure, label) or _is_saturated(assessment, measure, label)
    ]


def _is_required(measure: Measure) -> bool:
    """Whether no edit is accepted without it. Another regression check may be impossible on the user's data."""
    return measure.role in ("effect", "cost") or measure == EMPTY_REPLIES


def _report_missing(measure: Measure, label: str) -> Check:
    title = "Generated replies" if measure == EMPTY_REPLIES else measure.title
    return Check(label, measure.key, False, f"{title}: not measured", reason=ReasonCode.NOT_MEASURED)


def _is_measured(assessment: Assessment, measure: Measure, label: str) -> bool:
    change = assessment.figures[label].get(measure.change)
    return change is not None and change.value is not None and not math.isnan(change.value)


def _is_undefined(assessment: Assessment, measure: Measure, label: str) -> bool:
    """Whether `measure` had rows, but its change has no value, as a relative change from 0 has none."""
    return measure.change in assessment.figures[label] and not _is_measured(assessment, measure, label)


def _is_saturated(assessment: Assessment, measure: Measure, label: str) -> bool:
    """Whether a regression check is within its tolerance of the worst value with and without the edit.

    Such a check could not have failed.
    """
    if measure.role != "control" or measure.unit != "share":
        return False
    worst_value = 0 if measure.higher_is_better else 1
    rates = [assessment.figures[label][measure.key].value or 0.0 for label in (BASE_MODEL, label)]
    return all(abs(rate - worst_value) <= measure.tolerance for rate in rates)
