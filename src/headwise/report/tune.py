"""The report of `tune`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import pandas as pd

from headwise.pipelines.tune.result import LEARNED, TuneResult
from headwise.report import charts, formatting, metric_tables, strength_trials, training
from headwise.report.assessment_report import AssessmentReport
from headwise.report.base import Verdict
from headwise.report.decisions import TONES
from headwise.report.head_patching import build_patching_section
from headwise.report.section import Section
from headwise.runs.summary import BASE_MODEL

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LISTED_HEADS = 3


class TuneReport(AssessmentReport[TuneResult]):
    title = "A learned edit"
    result_type = TuneResult

    def build_verdict(self) -> Verdict:
        result = self.result
        directory = result.edit or result.candidate
        if directory is None:
            measures = strength_trials.list_trial_measures(self.test, result.trials)
            terms = formatting.STRENGTH_DEFINITION | {measure.title: measure.meaning for measure in measures}
            return Verdict(TONES[self.test.outcome], "No edit was saved.", result.advice, terms=terms)
        names = [head.head for head in result.heads]
        listed_names = names if len(names) <= _MAX_LISTED_HEADS else [*names[:_MAX_LISTED_HEADS], "…"]
        rank = f" of rank {result.config.rank}" if result.config else ""
        subject = (
            f"The edit, on {formatting.format_count(len(names), 'head')} ({', '.join(listed_names)}){rank} "
            f"at strength {self.test.strengths[LEARNED]:g},"
        )
        verdict = self.build_edit_verdict(LEARNED, subject, self.stored_run.path / directory)
        return replace(verdict, details=[*verdict.details, result.advice]) if result.advice else verdict

    def list_notes(self) -> list[str]:
        counts = self.result.row_counts
        if not counts:
            return self.header.notes
        template = (
            "Of {total:,} rows, {training:,} trained the edit, {validation:,} validated it and {test:,} tested it."
        )
        if counts["builtin_training"] or counts["builtin_validation"]:
            template += " Built-in rows: {builtin_training:,} in training and {builtin_validation:,} in validation."
        return [*self.header.notes, template.format_map(counts)]

    def build_overview(self) -> Section:
        text = f"On the test set from {self.test.data}, which was used for neither training nor validation."
        return metric_tables.build_metrics_section(self.test, text)

    def iter_sections(self) -> Iterator[Section]:
        result = self.result
        yield from self.iter_test_sections([LEARNED] if LEARNED in self.test.figures else [])
        yield self._build_heads_section()
        if result.patching:
            yield build_patching_section(result.patching, [head.head for head in result.heads])
        if any(trial.name != BASE_MODEL for trial in result.trials):
            text = "The strengths were ranked by their effect on the validation set, and checked until one passed."
            budget = self.header.settings["max_perplexity_increase"]
            yield strength_trials.build_trials_section(self.test, result.trials, self.test.strengths, budget, text)
        if result.loss_curve:
            yield training.build_loss_section(result.loss_curve)
        if result.config:
            yield training.build_config_section(result.config)

    def _build_heads_section(self) -> Section:
        heads = self.result.heads
        text = f"The heads, most important first: {', '.join(head.head for head in heads)}."
        head_charts = []
        if self.result.curve:
            text += " The curve enables them in that order, without training again, on the validation set."
            head_charts.append(charts.Chart("heads", [self._draw_head_count_curve], margins=(0.7, 0.5, 0.15, 0.15)))
        table = None
        if any(head.positive for head in heads):
            text += (
                " Each head's low-rank update writes mostly along one direction, and the input decides its sign. The "
                "table gives the top tokens for each sign; later layers may transform that direction further."
            )
            table = pd.DataFrame(
                {
                    "Head": head.head,
                    "Positive direction": formatting.format_tokens(head.positive),
                    "Negative direction": formatting.format_tokens(head.negative),
                }
                for head in heads
            )
        return Section("What each head adds", text, table, head_charts, offensive=self.test.offensive)

    def _draw_head_count_curve(self, axes: Axes) -> None:
        curve = self.result.curve
        effect = self.test.effect
        assert effect
        charts.draw_curve(axes, range(len(curve)), list(curve.values()), **next(charts.iter_line_styles()))
        axes.set_xticks(range(len(curve)), map(str, curve))
        is_change = self.stored_run.is_format_1 and effect.unit == "score"  # format 1 stored the relative change
        axes.set(xlabel="number of heads", ylabel=f"{effect.title}, change" if is_change else effect.title)
