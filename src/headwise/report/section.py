"""The sections and table cells of a report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from headwise.report.charts import Chart


@dataclass(frozen=True)
class Highlight:
    """A part of a cell's text, with the CSS classes `style` and a superscript `label`."""

    text: str
    style: str = ""
    label: str = ""


@dataclass(frozen=True)
class Cell:
    """A table's cell with a remark below it. `tone` colours it, and `highlights` follow its `text`."""

    text: str
    remark: str = ""
    tone: str = ""
    highlights: Sequence[Highlight] = ()


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    table: pd.DataFrame | None = None
    charts: Sequence[Chart] = ()
    terms: Mapping[str, str] = field(default_factory=dict)
    """Definitions, which precede the charts and the table."""
    offensive: bool = False
    """The table is collapsed, also in print, until the reader expands it."""
    is_collapsed: bool = False
    """The table is collapsed on a screen, and expanded in print."""
    is_subsection: bool = False
    """Whether it is a subsection of the preceding section."""
