"""Metrics and checks as English text."""

from collections.abc import Iterable

from msgspec.structs import replace

from headwise.data.grouping import MIN_INTERVAL_GROUPS
from headwise.evaluation.assessment import Assessment, Check
from headwise.evaluation.decision import ReasonCode
from headwise.evaluation.measures import Measure, Metrics
from headwise.measure.estimate import Estimate
from headwise.runs.summary import BASE_MODEL

HEAD_DEFINITION = {"Head L.H": "Attention head H of layer L, both counted from 0."}
STRENGTH_DEFINITION = {"Strength": "The factor on the whole edit; 0 is no edit."}
_THRESHOLD_METRIC_NAMES = {"max_chat_kl": "chat KL", "max_variety_loss": "distinct-2 loss"}


def drop_interval(estimate: Estimate) -> Estimate:
    return replace(estimate, low=None, high=None)


def join_with_and(items: Iterable[str]) -> str:
    """Join one or more `items` as "a, b and c"."""
    *leading_items, last_item = items
    return f"{', '.join(leading_items)} and {last_item}" if leading_items else last_item


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_sentence(text: str) -> str:
    return text[:1].upper() + text[1:].removesuffix(".") + "."


def format_tokens(tokens: Iterable[str]) -> str:
    """Join `tokens`, with quotes that show their spaces."""
    return ", ".join(map(repr, tokens))


def is_change_metric(measure: Measure) -> bool:
    """Return whether `measure` is itself a difference from the base model, which therefore has no value for it."""
    return measure.key == measure.change


def format_value(measure: Measure, metrics: Metrics) -> str:
    """Return the value of `measure` without its interval; empty if `metrics` lacks it."""
    return measure.text(drop_interval(metrics[measure.key])) if measure.key in metrics else ""


def format_paired_change(measure: Measure, metrics: Metrics) -> str:
    """Return the change from the base model with its interval; empty if there is none apart from the value itself."""
    change = None if is_change_metric(measure) else metrics.get(measure.change)
    return measure.change_text(change) if change else ""


def format_change(measure: Measure, metrics: Metrics) -> str:
    """Return the change from the base model with its unit, and without its interval."""
    text = measure.change_text(drop_interval(metrics[measure.change]))
    return f"{text} nats" if measure.unit == "nats" else text


def format_limit(measure: Measure, limit: float) -> str:
    """Return the budget or tolerance `limit` in the unit of the change of `measure`."""
    if measure.unit == "nats":
        return f"{limit:g} nats"
    unit = " points" if measure.unit == "share" else "%"
    return f"{round(100 * limit, 2):g}{unit}"


def _list_reported_regressions(test: Assessment, label: str) -> list[Measure]:
    """Return the measures that have budgets, and any regression check that names its worst case."""
    metrics = test.figures[label]
    measures = [measure for measure in test.measures if measure.change in metrics]
    worst_case_measures = [
        measure
        for measure in measures
        if measure.role == "control" and is_change_metric(measure) and metrics[measure.key].of
    ]
    return [measure for measure in measures if measure.role == "cost"] + worst_case_measures


def describe_metric_changes(test: Assessment, label: str) -> str:
    """Return the effect and the regressions of the variant `label`, as the predicate of a sentence."""
    metrics = test.figures[label]
    base_metrics = test.figures[BASE_MODEL]
    effect = test.effect
    clauses = []
    if effect and effect.change in metrics:
        clauses.append(
            f"takes “{effect.title}” from {format_value(effect, base_metrics)} in the base model to "
            f"{format_value(effect, metrics)} on {format_count(metrics[effect.key].n, 'test row')} "
            f"({format_paired_change(effect, metrics)})"
        )
    regressions = [
        _describe_regression(measure, base_metrics, metrics) for measure in _list_reported_regressions(test, label)
    ]
    if regressions:
        clauses.append(f"changes {join_with_and(regressions)}")
    return ", and ".join(clauses) or "was not measured"


def _describe_regression(measure: Measure, base_metrics: Metrics, metrics: Metrics) -> str:
    name = measure.title[0].lower() + measure.title[1:]
    change = format_change(measure, metrics)
    if is_change_metric(measure):
        return f"{name} by {change}"
    return f"{name} from {measure.text(base_metrics[measure.key])} to {measure.text(metrics[measure.key])} ({change})"


def _list_failed_measures(test: Assessment, label: str) -> list[Measure]:
    keys = {check.measure for check in test.checks if check.condition == label and not check.passed}
    return [measure for measure in test.measures if measure.key in keys]


def get_definitions(test: Assessment, label: str) -> dict[str, str]:
    """Return, by title, the definition of each measure that the verdict on the variant `label` names."""
    named_measures = {test.effect, *_list_reported_regressions(test, label), *_list_failed_measures(test, label)}
    return {measure.title: measure.meaning for measure in test.measures if measure in named_measures}


def find_checked_measure(test: Assessment, check: Check) -> Measure | None:
    """Return the measure of `check`, or None if it had no rows."""
    if check.reason is ReasonCode.NOT_MEASURED:
        return None
    return next((measure for measure in test.measures if measure.key == check.measure), None)


def describe_requirement(test: Assessment, check: Check) -> str:
    """Return what `check` requires, as a noun phrase."""
    if check.threshold:
        bound, _, name = check.threshold.partition("_")
        metric_name = _THRESHOLD_METRIC_NAMES.get(check.threshold, name.replace("_", " "))
        comparison = "at least" if bound == "min" else "at most"
        unit = " nats" if check.threshold == "max_chat_kl" else "%"
        return f"a {metric_name} of {comparison} {check.limit:g}{unit} (--{check.threshold.replace('_', '-')})"
    measure = find_checked_measure(test, check)
    if measure is None:
        return "a measurement"
    if measure.role == "effect":
        return f"a significant gain on at least {MIN_INTERVAL_GROUPS} independent rows"
    limit = format_limit(measure, measure.tolerance if check.limit is None else check.limit)
    return f"a regression of at most {limit}"
