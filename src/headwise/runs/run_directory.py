"""Run directories: locked by one process, tied to one set of settings, and written atomically."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import pandas as pd
import pyarrow as pa

from headwise.errors import InputError
from headwise.io.storage import LOCK_FILE, read_json, require_empty, write_atomically, write_json

FORMAT = 3
SUMMARY_FILE = "summary.json"  # written last, so it marks a finished run
SETTINGS_FILE = "settings.json"


def require_run_or_empty(path: Path) -> None:
    if not (path / SETTINGS_FILE).is_file():
        require_empty(path)


class RunDirectory:
    """The directory of one run. Finished shards are stored under `work/`, each named by its cache key."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.work_directory = path / "work"

    def has_shard(self, key: str) -> bool:
        """Return whether the shard `key` is readable. A corrupt one counts as missing, and is recomputed."""
        try:
            self.read_shard(key)
        except OSError, ValueError, KeyError, pa.ArrowException:
            return False
        return True

    def save_shard(self, key: str, table: pd.DataFrame) -> None:
        _write_table(self.work_directory / f"{key}.parquet", table)

    def read_shard(self, key: str) -> pd.DataFrame:
        return pd.read_parquet(self.work_directory / f"{key}.parquet", page_checksum_verification=True)

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        _write_table(self.path / f"{name}.parquet", table)


def _write_table(path: Path, table: pd.DataFrame) -> None:
    with write_atomically(path) as temporary_path:
        table.to_parquet(temporary_path, index=False, write_page_checksum=True)


@contextmanager
def lock_run_directory(
    path: str | os.PathLike[str], command: str, settings: Mapping[str, Any]
) -> Iterator[RunDirectory]:
    """Lock the run directory `path`. It must be new, empty, or from the same `command` with the same `settings`."""
    run_directory = Path(path)
    require_run_or_empty(run_directory)
    requested = json.loads(json.dumps({"command": command, **settings}, default=os.fspath))
    run_directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(run_directory / LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"{run_directory} is in use by another run") from None
    try:
        _record_settings(run_directory, requested)
        yield RunDirectory(run_directory)
    finally:
        lock.release()


def _record_settings(run_directory: Path, requested: Mapping[str, Any]) -> None:
    """Raise InputError if a stored setting differs from `requested`. Store those that an earlier release lacked."""
    settings_path = run_directory / SETTINGS_FILE
    stored = read_json(settings_path, "run", FORMAT) if settings_path.exists() else {}
    if difference := next(_iter_differences(stored, requested), None):
        name, stored_value, value = difference
        raise InputError(
            f"{run_directory} holds a run with another {name} ({stored_value}, not {value}); choose a new directory"
        )
    if requested.keys() - stored.keys():
        write_json(settings_path, {**stored, "format": FORMAT, **requested})


def _iter_differences(
    stored: Mapping[str, Any], requested: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name and both values of each setting that differs. Of a record, the differing fields come first."""
    for name, value in requested.items():
        if name not in stored or stored[name] == value:
            continue
        if isinstance(value, dict) and isinstance(stored[name], dict):
            yield from _iter_differences(stored[name], value, f"{name} ")
        yield prefix + name, stored[name], value
