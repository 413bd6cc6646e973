"""The section on the strength search: each trial's validation metrics, and why it was not selected."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from headwise.evaluation.assessment import Assessment, Trial
from headwise.evaluation.measures import Measure
from headwise.report import charts
from headwise.report.formatting import format_sentence
from headwise.report.metric_tables import build_metric_cell, format_sample_size, get_display_name
from headwise.report.section import Cell, Section
from headwise.runs.summary import BASE_MODEL

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def list_trial_measures(test: Assessment, trials: Sequence[Trial]) -> list[Measure]:
    """Return the effect and the budgeted measures of `test` that any of `trials` has a value for."""
    keys = {key for trial in trials for key in trial.figures}
    return [
        measure
        for measure in test.measures
        if measure.role in ("effect", "cost") and not keys.isdisjoint({measure.key, measure.change})
    ]


def build_trials_section(
    test: Assessment,
    trials: Sequence[Trial],
    selected_strengths: Mapping[str, float],
    max_perplexity_increase: float,
    introduction: str,
) -> Section:
    """`selected_strengths` has each candidate that went on to the test set. `max_perplexity_increase` is in percent."""
    measures = list_trial_measures(test, trials)
    names = list(dict.fromkeys(trial.name for trial in trials))
    trials = sorted(trials, key=lambda trial: (names.index(trial.name), trial.strength))
    rows = []
    for trial in trials:
        metric_cells = [build_metric_cell(measure, trial.figures) for measure in measures]
        outcome_cell = _build_outcome_cell(trial, selected_strengths)
        rows.append([get_display_name(trial.name), f"{trial.strength:g}", *metric_cells, outcome_cell])
    titles = [_format_column_title(measure, trials) for measure in measures]
    budget = max_perplexity_increase / 100
    panels = [partial(_draw_strength_curves, measure, trials, selected_strengths, budget) for measure in measures]
    return Section(
        "Selecting the strength",
        f"{introduction} The dotted line is the perplexity budget, {max_perplexity_increase:g}%, and rings mark the "
        "selected strengths. A metric must stay below its budget by a margin of about one standard error, so a value "
        "just under the budget can be ruled out. The table gives the reasons.",
        pd.DataFrame(rows, columns=["Candidate", "Strength", *titles, "Outcome"]),
        [charts.Chart("strength", panels)] if panels else [],
        is_collapsed=True,
    )


def _build_outcome_cell(trial: Trial, selected_strengths: Mapping[str, float]) -> Cell | str:
    if trial.name == BASE_MODEL:
        return ""
    if selected_strengths.get(trial.name) == trial.strength:
        return Cell("Selected", tone="good")
    if trial.flaws:
        return Cell("Ruled out", " ".join(map(format_sentence, trial.flaws)))
    return "Not the best"


def _format_column_title(measure: Measure, trials: Sequence[Trial]) -> str:
    sample_size = format_sample_size(measure, [trial.figures for trial in trials])
    return f"{measure.title} (n = {sample_size})" if sample_size else measure.title


def _draw_strength_curves(
    measure: Measure, trials: Sequence[Trial], selected_strengths: Mapping[str, float], budget: float, axes: Axes
) -> None:
    key = measure.key if measure.unit == "share" else measure.change
    names = dict.fromkeys(trial.name for trial in trials if trial.name != BASE_MODEL)
    for name, style in zip(names, charts.iter_line_styles(), strict=False):
        estimates = {
            trial.strength: trial.figures[key] for trial in trials if trial.name == name and key in trial.figures
        }
        charts.draw_curve(axes, list(estimates), list(estimates.values()), band=False, label=name, **style)
        if selected_strengths.get(name) in estimates:
            strength = selected_strengths[name]
            axes.plot(strength, estimates[strength].value or 0, "o", markersize=10, color="black", fillstyle="none")
    if measure.unit == "number":
        axes.axhline(budget, color="black", linestyle=":", linewidth=1)
        y_max = max(0.05, 5 * budget)  # values far over the budget would flatten the others
        if axes.get_ylim()[1] > y_max:
            axes.set_ylim(min(0, axes.dataLim.ymin) - y_max / 20, y_max)
    if measure.unit == "nats":
        axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="strength", ylabel=measure.title if key == measure.key else f"{measure.title}, change")
    charts.draw_title_and_legend(axes)
