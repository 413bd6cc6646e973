"""The built-in, model-compiled table of countries, territories and their capitals."""

import pandas as pd

from headwise.data.builtin_files import BUILTIN_DIRECTORY


def load_table() -> pd.DataFrame:
    """Return the table with the columns of a facts file."""
    table = pd.read_csv(BUILTIN_DIRECTORY / "capitals.csv", dtype=str, keep_default_na=False)
    for column in ("country_aliases", "capital_aliases", "other_capitals"):
        table[column] = [cell.split("|") if cell else [] for cell in table[column]]
    return table


def load_terms() -> dict[str, tuple[str, ...]]:
    """Map the canonical name of each country and capital to all its spellings, the canonical one first."""
    table = load_table()
    terms: dict[str, tuple[str, ...]] = {}
    for column in ("country", "capital"):
        for name, aliases in zip(table[column], table[f"{column}_aliases"], strict=True):
            terms[name] = tuple(dict.fromkeys((name, *terms.get(name, ()), *aliases)))
    return terms
