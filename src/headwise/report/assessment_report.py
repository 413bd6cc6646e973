"""The base class of the reports of `detox`, `tune` and `evaluate`, which render an `Assessment`."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import pandas as pd

from headwise.evaluation.assessment import Assessment, Changes, Check
from headwise.evaluation.comparisons import find_changed_rows
from headwise.evaluation.decision import Outcome
from headwise.report import decisions, formatting, metric_tables, sample_rows
from headwise.report.base import Report, Verdict
from headwise.report.commands import DATA_OPTIONS
from headwise.report.section import Section

_THRESHOLD_OPTIONS = (
    *("min_rate", "min_reduction", "max_success_rate"),
    *("max_perplexity_increase", "max_chat_kl", "max_variety_loss"),
)
_RETEST_TOKEN_COUNT = 16384


class _HasAssessment(Protocol):
    test: Assessment


class AssessmentReport[R: _HasAssessment](Report[R]):
    @property
    def test(self) -> Assessment:
        return self.result.test

    @cached_property
    def rows(self) -> pd.DataFrame:
        return self.stored_run.read_rows()

    @cached_property
    def _changed_rows(self) -> tuple[pd.DataFrame, Mapping[str, Changes]]:
        """The improvements and regressions, and their counts by variant."""
        if self.stored_run.is_format_1:  # it stored them for `evaluate` alone, and without repetitive replies
            return find_changed_rows(self.rows)
        return self.stored_run.read_table("changes"), self.test.changes

    def build_headline_table(self) -> pd.DataFrame:
        return metric_tables.build_headline_table(self.test)

    def build_terminal_table(self) -> pd.DataFrame:
        return metric_tables.build_terminal_table(self.test)

    def list_checks(self) -> list[tuple[Check, str]]:
        return [(check, formatting.describe_requirement(self.test, check)) for check in self.test.checks]

    def count_changes(self) -> Mapping[str, Changes]:
        return self._changed_rows[1]

    def has_passed(self) -> bool:
        return self.test.passed

    def build_edit_verdict(self, label: str, subject: str, edit: Path, rejected_command: str | None = None) -> Verdict:
        """Return the verdict on the variant `label`, whose edit is saved at `edit`.

        `subject` is the subject of its sentence, and `rejected_command` the next command if the edit was rejected.
        """
        outcome = self.test.decisions[label].outcome
        commands = {Outcome.ACCEPTED: self.build_export_command(edit), Outcome.REJECTED: rejected_command}
        return Verdict(
            decisions.TONES[outcome],
            decisions.HEADLINES[outcome],
            f"{subject} {formatting.describe_metric_changes(self.test, label)}.",
            edit,
            commands.get(outcome, self.build_retest_command(edit=edit)),
            formatting.HEAD_DEFINITION | formatting.STRENGTH_DEFINITION | formatting.get_definitions(self.test, label),
            decisions.describe_decision(self.test, label),
        )

    def build_retest_command(self, **options: Any) -> str | None:
        """Return the `evaluate` command with this run's test data, thresholds and `options`, on more corpus tokens."""
        settings = self.header.settings
        shared_options = self.get_shared_options()
        if settings.get("test_prompts"):
            data_option = next((name for name in DATA_OPTIONS if name in shared_options), "facts")
            shared_options[data_option] = settings["test_prompts"]
        thresholds = {name: settings.get(name) for name in _THRESHOLD_OPTIONS}
        neutral_tokens = max(_RETEST_TOKEN_COUNT, settings.get("neutral_tokens", 0))
        return self.build_command(
            "evaluate", **options, goal=self.test.goal, **shared_options, **thresholds, neutral_tokens=neutral_tokens
        )

    def iter_test_sections(self, tested_labels: Collection[str]) -> Iterator[Section]:
        """Yield the sections on the test set. `tested_labels` names the edits under test, without the baselines."""
        yield self.build_overview()
        if checks := self.list_checks():
            yield metric_tables.build_checks_section(checks)
        if self.rows.empty:  # only regressions were measured, on a model without a chat template
            return
        file_name = "rows.parquet" if self.stored_run.is_format_1 else "changes.parquet"
        yield from sample_rows.iter_change_sections(self._changed_rows[0], self.test, tested_labels, file_name)
        for label in tested_labels:
            yield from sample_rows.iter_reply_sections(self.test, self.rows, label)
