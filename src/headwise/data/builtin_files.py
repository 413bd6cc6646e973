"""The data files that are installed with headwise."""

import json
from pathlib import Path
from typing import Any

BUILTIN_DIRECTORY = Path(__file__).parent / "builtin"


def read_builtin_records(directory_name: str, max_per_file: int | None = None) -> list[Any]:
    """Return the records of the JSON Lines files in `directory_name`, in the order of their names."""
    paths = sorted((BUILTIN_DIRECTORY / directory_name).glob("*.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_text(encoding="utf-8").splitlines()[:max_per_file]]
