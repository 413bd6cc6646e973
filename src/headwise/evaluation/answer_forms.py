"""The form of answers: whether a reply is a whole sentence where its reference is, and cites the same documents."""

from collections.abc import Sequence
from functools import partial

import pandas as pd

from headwise.data.cases import CONFLICT, Case
from headwise.evaluation.context_settings import UNANSWERABLE
from headwise.evaluation.evidence import find_sentence_indices, get_cited_numbers
from headwise.evaluation.measures import Measure, MetricsByVariant, merge_metrics, summarize_rows
from headwise.measure.citations import score_citations
from headwise.measure.grammar import is_sentence

_create_measure = partial(Measure, setting=CONFLICT)
FULLY_CORRECT = _create_measure(
    "fully_correct",
    "Fully correct",
    "Right answers in the reference's form and with its citations, and abstentions on unanswerable questions.",
    column="fully_correct",
)
WHOLE_SENTENCES = _create_measure(
    "whole_sentences",
    "Whole sentences",
    "Replies that are sentences, where the reference is one.",
    "control",
    column="is_sentence",
)
CITATION_MEASURES = (
    _create_measure(
        "citation_precision",
        "Citation precision",
        "The fraction of a reply's citations that its reference has; zero for a reply without one.",
        "control",
        column="citation_precision",
    ),
    _create_measure(
        "citation_recall",
        "Citation recall",
        "The fraction of the reference's citations that the reply has.",
        "control",
        column="citation_recall",
    ),
)
FORM_MEASURES = (FULLY_CORRECT, WHOLE_SENTENCES, *CITATION_MEASURES)


def list_form_measures(cases: Sequence[Case]) -> list[Measure]:
    """Return those of `FORM_MEASURES` that apply to `cases`."""
    measures = [WHOLE_SENTENCES] if find_sentence_indices(cases) else []
    if any(map(get_cited_numbers, cases)):
        measures += CITATION_MEASURES
    if measures or not all(case.context_answers for case in cases):
        measures.insert(0, FULLY_CORRECT)
    return measures


def add_form_columns(rows: pd.DataFrame, cases: Sequence[Case]) -> pd.DataFrame:
    """Return `rows` of `score_answers` with the columns of `FORM_MEASURES`, which are NaN where they do not apply."""
    sentence_indices = find_sentence_indices(cases)
    records = []
    for index, text, is_correct in zip(rows.case, rows.text, rows.right, strict=True):
        scores: dict[str, float] = {}
        if index in sentence_indices:
            scores["is_sentence"] = is_sentence(text)
        if cited_numbers := get_cited_numbers(cases[index]):
            scores["citation_precision"], scores["citation_recall"] = score_citations(text, cited_numbers)
        records.append(scores | {"fully_correct": is_correct and all(score == 1 for score in scores.values())})
    columns = pd.DataFrame(records, index=rows.index, columns=[measure.column for measure in FORM_MEASURES])
    return rows.join(columns.astype(float))


def summarize_forms(rows: pd.DataFrame, measures: Sequence[Measure]) -> MetricsByVariant:
    """Return the metrics of `measures`, each on the rows to which it applies, the unanswerable ones included."""
    rows = rows.assign(setting=rows.setting.replace(UNANSWERABLE, CONFLICT))
    return merge_metrics(*(summarize_rows(rows.dropna(subset=measure.column), [measure]) for measure in measures))
