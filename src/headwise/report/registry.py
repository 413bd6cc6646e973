"""The report class of each command."""

from typing import Any

from headwise.report.audit import AuditReport
from headwise.report.base import Report
from headwise.report.conflict import ConflictReport
from headwise.report.detox import DetoxReport
from headwise.report.evaluate import EvaluateReport
from headwise.report.trace import TraceReport
from headwise.report.tune import TuneReport

REPORT_CLASSES: dict[str, type[Report[Any]]] = {
    "conflict": ConflictReport,
    "detox": DetoxReport,
    "trace": TraceReport,
    "tune": TuneReport,
    "evaluate": EvaluateReport,
    "audit": AuditReport,
}
