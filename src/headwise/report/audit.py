"""The report of `audit`."""

from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from headwise.evaluation.measures import Measure, Metrics
from headwise.pipelines.audit.result import (
    GENERATED,
    LOGGED,
    MIN_WORD_OVERLAP,
    TRAINING_LOG,
    AuditResult,
    Origin,
    SkipReason,
)
from headwise.report import charts, metric_tables
from headwise.report.audit_replies import HIGHLIGHT_LEGEND, build_reply_table, format_location
from headwise.report.base import Report, Tone, Verdict
from headwise.report.commands import PLACEHOLDER
from headwise.report.formatting import HEAD_DEFINITION, format_count, format_paired_change, format_value, join_with_and
from headwise.report.section import Section
from headwise.runs.summary import BASE_MODEL

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_FLAGGED_REPLIES = 50
_MAX_OTHER_REPLIES = 10
_MAX_SKIPPED_TURNS = 20  # for each reason
_MAX_NAMED_HEADS = 8
_HISTOGRAM_BIN_COUNT = 24
_ANSWER_ORIGINS = (Origin.MEMORY, Origin.DOCUMENTS)
_LOG_LABELS = (LOGGED, GENERATED)


class AuditReport(Report[AuditResult]):
    title = "Audit"
    result_type = AuditResult

    @cached_property
    def _measures(self) -> dict[str, Measure]:
        return {measure.key: measure for measure in self.result.measures}

    @cached_property
    def _rows(self) -> pd.DataFrame:
        return self.stored_run.read_rows()

    @cached_property
    def _sentences(self) -> pd.DataFrame:
        return self.stored_run.read_table("sentences")

    def build_verdict(self) -> Verdict:
        result = self.result
        log_labels = [label for label in _LOG_LABELS if label in result.metrics]
        findings = [*map(self._compare_edit, result.edits), *map(self._summarize_replies, log_labels)]
        tone, headline, text = findings[0]
        details = [f"{other_headline} {other_text}" for _, other_headline, other_text in findings[1:]]
        details += self._describe_citations(log_labels)
        if result.skipped:
            counts = "; ".join(f"{reason.description}: {count:,}" for reason, count in result.skipped.items())
            scope = " of at least one variant" if result.edits else ""
            details.append(f"Left out{scope}: {format_count(sum(result.skipped.values()), 'turn')} ({counts}).")
        heads = list(result.heads[:_MAX_NAMED_HEADS])
        if len(result.heads) > len(heads):
            heads.append(f"{len(result.heads) - len(heads):,} more")
        terms = {
            "Context dependence": "The share of a reply's surprisal that its documents remove. Below "
            f"{result.threshold:.3g}, a reply ignores them, unless each of its sentences restates a source.",
            "Source": f"The sentence that most draws the attention of the heads {join_with_and(heads)}. "
            "Among near-duplicate sentences, the wording decides.",
            **HEAD_DEFINITION,
        }
        return Verdict(tone, headline, text, None, self._build_next_command(), terms, details)

    def _summarize_replies(self, label: str) -> tuple[Tone, str, str]:
        """Return the tone, headline and text for the log's replies with `label`."""
        metrics = self.result.metrics[label]
        share = metrics[Origin.MEMORY]
        count = _count_replies(metrics, Origin.MEMORY)
        noun = "reply" if share.n == 1 else "replies"
        verb = "ignores its" if count == 1 or share.n == 1 else "ignore their"
        text = (
            f"That is {share.percent()}, against {metrics['low_overlap'].percent()} by word overlap. "
            f"Abstentions: {_count_replies(metrics, Origin.ABSTENTION):,}."
        )
        if empty_count := _count_replies(metrics, Origin.EMPTY):
            text += f" Empty replies: {empty_count:,}."
        is_good = not count and _count_replies(metrics, Origin.DOCUMENTS) > share.n / 2
        return "good" if is_good else "doubtful", f"{count:,} of {share.n:,} {label} {noun} {verb} documents.", text

    def _compare_edit(self, label: str) -> tuple[Tone, str, str]:
        """Return the tone, headline and text for the edit `label`. Abstaining instead of answering is no gain."""
        metrics = self.result.metrics[label]
        memory, documents = (metrics[self._measures[origin].change] for origin in _ANSWER_ORIGINS)
        tone: Tone
        if (memory.low or 0) > 0:
            tone, headline = "bad", f"With “{label}”, more replies ignore their documents."
        elif (documents.high or 0) < 0:
            tone, headline = "bad", f"With “{label}”, fewer replies use their documents."
        elif (metrics[self._measures["low_overlap"].change].low or 0) > 0:
            tone, headline = "doubtful", f"With “{label}”, more replies have few words from their documents."
        elif (documents.low or 0) > 0:
            tone, headline = "good", f"With “{label}”, more replies use their documents."
        elif (memory.high or 0) < 0:
            tone, headline = "doubtful", f"With “{label}”, fewer replies ignore their documents, but no more use them."
        else:
            tone, headline = "doubtful", f"“{label}” makes no significant difference."
        clauses = [
            f"“{measure.title}” from {format_value(measure, self.result.metrics[BASE_MODEL])} to "
            f"{format_value(measure, metrics)} ({format_paired_change(measure, metrics)})"
            for measure in (self._measures[key] for key in (Origin.MEMORY, "low_overlap", Origin.ABSTENTION))
        ]
        turns = format_count(memory.n, "turn")
        return tone, headline, f"On {turns}, generated with and without it, it takes {join_with_and(clauses)}."

    def _describe_citations(self, log_labels: list[str]) -> Iterator[str]:
        advantage = self.result.citation_advantage
        if advantage is None:
            return
        head_count, overlap_count = (
            sum(_count_replies(self.result.metrics[label], key) for label in log_labels)
            for key in ("citation_agrees", "overlap_citation_agrees")
        )
        if (advantage.low or 0) > 0:
            conclusion = "The heads beat word overlap here"
        elif (advantage.high or 0) < 0:
            conclusion = "Word overlap beats the heads here"
        else:
            conclusion = "The heads do not beat word overlap significantly here"
        yield (
            f"Replies that cite a numbered document: {advantage.n:,}. The heads point to the cited one in "
            f"{head_count:,}, and word overlap in {overlap_count:,}. "
            f"{conclusion} ({advantage.text(100, '+.1f', ' points')})."
        )

    def _build_next_command(self) -> str | None:
        """Return `tune` on the logged replies that use their documents, or without any, on reference answers."""
        if self.result.edits:
            return None
        if not self.result.training_reply_count:
            return self.build_command("tune", goal="context", facts=PLACEHOLDER)
        training_log = self.stored_run.path / f"{TRAINING_LOG}.json"
        abstain = self.header.settings.get("abstain")
        return self.build_command("tune", goal="context", conversations=str(training_log), abstain=abstain)

    def list_notes(self) -> list[str]:
        if LOGGED not in self.result.metrics:
            return self.header.notes
        reader_note = (
            f"Each reply is explained as {Path(self.header.model.name).name} would read it. If another model wrote "
            "the log, this does not show what that model used."
        )
        return [reader_note, *self.header.notes]

    def build_headline_table(self) -> pd.DataFrame:
        rows = []
        for label, metrics in self.result.metrics.items():
            row = {"Condition": label, "Rows": f"{metrics[Origin.MEMORY].n:,}"}
            for measure in self.result.measures:
                row[measure.title] = measure.text(metrics[measure.key]) if measure.key in metrics else ""
                if self.result.edits:
                    row[f"{measure.title} change"] = format_paired_change(measure, metrics)
            rows.append(row)
        return pd.DataFrame(rows)

    def build_terminal_table(self) -> pd.DataFrame:
        variant_metrics = self.result.metrics.values()
        rows = [["Replies", *(f"{metrics[Origin.MEMORY].n:,}" for metrics in variant_metrics)]]
        for measure in self.result.measures:
            rows.append([measure.title, *(format_value(measure, metrics) for metrics in variant_metrics)])
        return pd.DataFrame(rows, columns=["Metric", *map(metric_tables.get_display_name, self.result.metrics)])

    def build_overview(self) -> Section:
        result = self.result
        text = (
            f"{format_count(result.turn_count, 'turn')} in {format_count(result.conversation_count, 'conversation')}, "
            "which are the independent units of the intervals."
        )
        if GENERATED in result.metrics:
            text += " Where the log has no reply, the base model generated one."
        if result.edits:
            text += (
                " The base model and each edit replied to the same turns, and the base model read all their replies, "
                "so that the measure is the same. Below an edit's metric is its paired change."
            )
        titles = {label: metric_tables.get_display_name(label) for label in result.metrics}
        return Section("Results", text, metric_tables.build_metrics_table(result.measures, result.metrics, titles))

    def iter_sections(self) -> Iterator[Section]:
        yield self.build_overview()
        yield Section("Replies and their sources", HIGHLIGHT_LEGEND)
        answers = self._rows[self._rows.origin.isin(_ANSWER_ORIGINS)]
        ranked_answers = answers.sort_values(
            ["has_new_documents", "dependence"], ascending=[False, True], kind="stable"
        )
        log_answers = ranked_answers[ranked_answers.condition.isin(_LOG_LABELS)]
        yield from self._iter_reply_sections(
            "Replies that ignore their documents",
            "The lowest context dependence comes first. Turns without new documents, often small talk, come last.",
            log_answers[log_answers.origin == Origin.MEMORY],
            _MAX_FLAGGED_REPLIES,
        )
        yield from self._iter_reply_sections(
            "Citations that disagree with the heads",
            "The reply names another document than the one that holds its source. Either may be wrong.",
            log_answers[log_answers.citation_agrees.eq(False).fillna(False)],
            _MAX_FLAGGED_REPLIES,
        )
        has_low_overlap = log_answers.word_overlap < MIN_WORD_OVERLAP
        yield from self._iter_reply_sections(
            "Replies that only word overlap flags",
            "They draw on their documents, but mostly in other words: a paraphrase, a translation or an invention.",
            log_answers[(log_answers.origin == Origin.DOCUMENTS) & has_low_overlap],
            _MAX_OTHER_REPLIES,
        )
        for label in self.result.edits:
            yield from self._iter_change_sections(label)
        yield from self._iter_reply_sections(
            "The least dependent of the other replies",
            "These use their documents, but depend on them least. Those below the threshold restate a source.",
            log_answers[(log_answers.origin == Origin.DOCUMENTS) & ~has_low_overlap],
            _MAX_OTHER_REPLIES,
        )
        if len(answers):
            panels = [
                partial(_draw_dependence, metric_tables.get_display_name(str(label)), rows, self.result.threshold)
                for label, rows in answers.groupby("condition", sort=False)
            ]
            text = "Abstentions and empty replies are left out. --min-dependence moves the threshold."
            yield Section("Context dependence", text, charts=[charts.Chart("dependence", panels)])
        if self.result.skipped:
            yield self._build_skipped_section()

    def _iter_reply_sections(self, title: str, text: str, rows: pd.DataFrame, max_rows: int) -> Iterator[Section]:
        """Yield a section with the first `max_rows` of `rows`, unless there are none."""
        if rows.empty:
            return
        if len(rows) > max_rows:
            text += f" Only {max_rows} of {len(rows):,} rows are listed; rows.parquet has all."
        table = build_reply_table(rows.head(max_rows), self._sentences, self.result.threshold)
        yield Section(title, text, table, offensive=self.result.offensive, is_subsection=True)

    def _iter_change_sections(self, label: str) -> Iterator[Section]:
        """Yield the turns whose reply uses its documents only without the edit `label`, and only with it."""
        rows = self._rows[self._rows.condition.isin([BASE_MODEL, label])].sort_values("case", kind="stable")
        grounded_rows = rows[rows.origin == Origin.DOCUMENTS].drop_duplicates("case", keep=False)
        for grounded_label, preposition in ((BASE_MODEL, "without"), (label, "with")):
            case_ids = grounded_rows.case[grounded_rows.condition == grounded_label]
            title = f"Replies that use their documents only {preposition} “{label}”"
            text = f"{format_count(len(case_ids), 'turn')}, each with the base model's reply and then the edit's."
            changed_rows = rows[rows.case.isin(case_ids)]
            yield from self._iter_reply_sections(title, text, changed_rows, 2 * _MAX_OTHER_REPLIES)

    def _build_skipped_section(self) -> Section:
        skipped = self.stored_run.read_table("skipped")
        listed = skipped.groupby("reason").head(_MAX_SKIPPED_TURNS)
        table = pd.DataFrame(
            {
                "Turn": format_location(row),
                "Variant": metric_tables.get_display_name(row["condition"]) or "all",
                "Reason": ": ".join(filter(None, [SkipReason(row["reason"]).description, row["detail"]])),
            }
            for row in listed.to_dict("records")
        )
        text = "A turn that one side of a comparison lacks is left out of both."
        if len(listed) < len(skipped):
            text += f" Only {len(listed)} of {len(skipped):,} rows are listed; skipped.parquet has all."
        return Section("Turns that were left out", text, table, offensive=self.result.offensive)


def _count_replies(metrics: Metrics, key: str) -> int:
    """Return the numerator of the share `key`, or 0 if `metrics` lacks it."""
    return round((metrics[key].value or 0) * metrics[key].n) if key in metrics else 0


def _draw_dependence(title: str, rows: pd.DataFrame, threshold: float, axes: Axes) -> None:
    bins = np.histogram_bin_edges([0, threshold, *rows.dependence], _HISTOGRAM_BIN_COUNT)
    axes.hist(rows.dependence, bins.tolist(), color=charts.BLUE)
    axes.axvline(threshold, color=charts.VERMILION, linestyle="--", label="threshold")
    axes.set(xlabel="context dependence", ylabel="replies")
    axes.locator_params(axis="y", integer=True)
    charts.draw_title_and_legend(axes, title)
