"""`headwise.json`: what an export was made from, so that `evaluate` treats it as it does the edit.

An export is made for publishing, and the hashes of an edit's training data confirm any guess of that data. So they go
to a private cache on this machine, under the edit's digest, and the export holds only that digest.
"""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

import msgspec

from headwise.edits.edit import Edit
from headwise.edits.provenance import Provenance
from headwise.errors import InputError
from headwise.exporters import files
from headwise.io import storage
from headwise.io.user_cache import get_user_cache_directory
from headwise.modeling.weight_fingerprint import WeightFingerprint
from headwise.progress import log

FORMAT = 2
RECORD = "headwise.json"
_CACHE_FORMAT = 1


@dataclass(frozen=True)
class ExportRecord:
    """The contents of `headwise.json`. The defaults describe a model that is no export."""

    edit: str | None = None
    """The digest of the edit, at the exported strength."""
    provenance: Provenance = Provenance()  # noqa: RUF009 (it is frozen)
    """Only in format 1 does it hold the hashes."""
    trained_edits: tuple[str, ...] = ()
    """The digests, as saved, of the edits in this export that record their training data."""
    outcomes: tuple[str, ...] = ()
    """The acceptance outcome of each edit in this export, oldest first."""
    bases: tuple[WeightFingerprint, ...] = ()
    """The weights that each edit was exported onto, oldest first. Format 1 has none."""
    base_is_adapter: bool = False
    """Whether the last of `bases` was a model with an adapter, which this export then includes."""


def read_record(directory: str | os.PathLike[str]) -> ExportRecord:
    path = Path(directory, RECORD)
    if not path.is_file():
        return ExportRecord()
    try:
        record = msgspec.convert(storage.read_json(path, "export", FORMAT), ExportRecord)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not all(re.fullmatch("[0-9a-f]+", digest) for digest in (record.edit or "0", *record.trained_edits)):
        raise InputError(f"{path} is damaged: an edit's digest is not hexadecimal")
    return record


def read_provenance(directory: str | os.PathLike[str]) -> Provenance:
    """The provenance of an exported checkpoint or adapter, with the hashes that this machine's cache holds for it."""
    record = read_record(directory)
    provenance = record.provenance
    for digest in record.trained_edits:
        provenance += Provenance(seen=read_cached_hashes(digest))
    return provenance


def build_record(
    edit: Edit, strength: float, outcome: str, base_weights: WeightFingerprint, base_records: list[ExportRecord]
) -> ExportRecord:
    """The record of an export of `edit`, whose hashes it caches. `base_records` describe the base, oldest first."""
    provenance = edit.provenance
    for base_record in reversed(base_records):
        provenance += base_record.provenance
    trained_edits = [digest for base_record in base_records for digest in base_record.trained_edits]
    base_hashes = [(base_record.edit, base_record.provenance.seen) for base_record in base_records]
    for digest, hashes in [*base_hashes, (edit.digest, edit.provenance.seen)]:
        if digest and hashes is not None:
            _cache_hashes(digest, hashes)
            trained_edits.append(digest)
    base_outcomes = [base_outcome for base_record in base_records for base_outcome in base_record.outcomes]
    earlier_weights = [weights for base_record in base_records for weights in base_record.bases]
    return ExportRecord(
        edit=(edit * strength).digest,
        provenance=replace(provenance, seen=None, classifier=_remove_directories(provenance.classifier)),
        trained_edits=tuple(dict.fromkeys(trained_edits)),
        outcomes=(*base_outcomes, outcome),
        bases=(*earlier_weights, base_weights),
    )


def write_record(directory: Path, record: ExportRecord) -> None:
    files.write_json(directory / RECORD, {"format": FORMAT, **msgspec.to_builtins(record)})


def read_cached_hashes(edit_digest: str) -> tuple[str, ...] | None:
    """The hashes of an exported edit's training data, or None if it was not exported on this machine."""
    path = _get_cache_path(edit_digest)
    if not path.is_file():
        return None
    try:
        return msgspec.convert(storage.read_json(path, "cache", _CACHE_FORMAT).get("seen"), tuple[str, ...])
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _cache_hashes(edit_digest: str, hashes: tuple[str, ...]) -> None:
    path = _get_cache_path(edit_digest)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        all_hashes = sorted({*hashes, *(read_cached_hashes(edit_digest) or ())})
        storage.write_json(path, {"format": _CACHE_FORMAT, "seen": all_hashes})
    except OSError as error:
        log.warning(f"Cannot write {path} ({error.strerror}), so evaluate cannot exclude this export's training data")


def _get_cache_path(edit_digest: str) -> Path:
    return get_user_cache_directory("exports") / f"{edit_digest}.json"


def _remove_directories(model_name: str | None) -> str | None:
    """A Hub id as it is, and of a local path only the last component."""
    if model_name is None or (re.fullmatch(r"\w[\w.-]*/[\w.-]+", model_name) and not os.path.exists(model_name)):
        return model_name
    return PureWindowsPath(model_name).name  # it takes both separators
