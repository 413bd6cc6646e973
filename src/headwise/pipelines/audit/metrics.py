"""The measures of an audit, and their estimates with conversations as groups."""

from collections.abc import Sequence

import pandas as pd

from headwise.evaluation.measures import Measure, MetricsByVariant, summarize_rows
from headwise.measure import intervals
from headwise.measure.estimate import Estimate
from headwise.pipelines.audit.result import GENERATED, LOGGED, MIN_WORD_OVERLAP, Origin
from headwise.runs.summary import BASE_MODEL

_SETTING = "audit"


def _build_rate_measure(key: str, title: str, meaning: str, *, higher_is_better: bool = True) -> Measure:
    return Measure(key, title, meaning, higher_is_better=higher_is_better, setting=_SETTING, column=key)


MEASURES = [
    _build_rate_measure(
        Origin.MEMORY.value,
        "Ignores its documents",
        "Replies whose context dependence is below the threshold, unless they abstain or restate a source.",
        higher_is_better=False,
    ),
    _build_rate_measure(
        "low_overlap",
        "Low word overlap",
        f"The baseline for the row above: replies with under {MIN_WORD_OVERLAP:.0%} of their words in the documents, "
        "apart from the question's words.",
        higher_is_better=False,
    ),
    _build_rate_measure(Origin.DOCUMENTS.value, "Uses its documents", "Such a reply can still be wrong."),
    _build_rate_measure(Origin.ABSTENTION.value, "Abstains", "Replies that say that the answer is not available."),
    _build_rate_measure(Origin.EMPTY.value, "Empty", "Replies without a sentence.", higher_is_better=False),
    _build_rate_measure(
        "citation_agrees",
        "Citation matches the heads",
        "Of the replies that cite numbered documents, those in which every citation names the heads' source.",
    ),
    _build_rate_measure(
        "overlap_citation_agrees",
        "Citation matches word overlap",
        "The baseline for the row above: the source is the sentence that shares the most words.",
    ),
    _build_rate_measure(
        "same_source",
        "Heads and word overlap agree",
        "Of the replies that use their documents, those for which both name the same sentence.",
    ),
]


def summarize_audit(rows: pd.DataFrame) -> MetricsByVariant:
    """Return each variant's metrics. Those of an edit include the paired changes from the base model."""
    values = _compute_values(rows)
    is_from_log = values.condition.isin([LOGGED, GENERATED])
    metrics = {}
    for label, variant_values in values[is_from_log].groupby("condition", sort=False):
        metrics[str(label)] = summarize_rows(variant_values.assign(condition=BASE_MODEL), MEASURES)[BASE_MODEL]
    metrics |= summarize_rows(values[~is_from_log], MEASURES)
    return {
        label: {key: estimate for key, estimate in estimates.items() if estimate.value is not None}
        for label, estimates in metrics.items()
    }


def list_measured(metrics: MetricsByVariant) -> Sequence[Measure]:
    """Return the measures that any variant has, and the share of empty replies only if there are any."""
    estimates = [item for variant_metrics in metrics.values() for item in variant_metrics.items()]
    keys = {key for key, estimate in estimates if estimate.value or key != Origin.EMPTY}
    return [measure for measure in MEASURES if measure.key in keys]


def estimate_citation_advantage(rows: pd.DataFrame) -> Estimate | None:
    """Estimate the heads' agreement with the log's own citations minus that of word overlap; None without any."""
    values = _compute_values(rows[rows.condition.isin([LOGGED, GENERATED])])
    advantage = intervals.estimate_difference(values.citation_agrees, values.overlap_citation_agrees, values.group)
    return advantage if advantage.n else None


def _compute_values(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a column for each measure, with NaN in the rows to which it does not apply."""
    is_answer = rows.origin.isin([Origin.DOCUMENTS, Origin.MEMORY])
    has_same_source = (rows.source == rows.overlap_source).fillna(False)
    return rows[["condition", "group"]].assign(
        setting=_SETTING,
        **{origin.value: rows.origin == origin for origin in Origin},
        low_overlap=is_answer & (rows.word_overlap < MIN_WORD_OVERLAP),
        citation_agrees=rows.citation_agrees.astype(float).where(is_answer),
        overlap_citation_agrees=rows.overlap_citation_agrees.astype(float).where(is_answer),
        same_source=has_same_source.astype(float).where(rows.origin == Origin.DOCUMENTS),
    )
