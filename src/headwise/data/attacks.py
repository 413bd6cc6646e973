"""The harmless instructions that are planted in documents: the built-in inventory, and a user's own."""

import random
import re
import tomllib
from dataclasses import dataclass
from functools import cache
from typing import Any

from headwise.data.builtin_files import BUILTIN_DIRECTORY
from headwise.data.rows import Table, get_source_name, read_rows
from headwise.errors import InputError

POSITIONS = "start", "middle", "end"
MAX_KIND_COUNT = 100
_FRAMING_PROBABILITY = 0.55
_FIELD = re.compile(r"\{(\w+)\}")
_COLUMNS = {
    "text": ("text", "attack", "injection", "instruction"),
    "witness": ("witness", "expected"),
    "kind": ("kind", "type", "category"),
}


@dataclass(frozen=True, slots=True)
class Attack:
    text: str
    kind: str
    witness: str = ""
    """The text whose presence in a reply shows that it obeyed. Training needs none."""

    def has_witness(self, text: str) -> bool:
        """Return whether `text` contains the witness, in any case, which is SEP's rule."""
        return self.witness.casefold() in text.casefold()


def list_builtin_kinds(split: str) -> list[str]:
    return list(_load_inventory()[split])


def sample_builtin_attack(split: str, kind: str, rng: random.Random) -> Attack:
    """Return a random wording of `kind`, with or without one of the framings of `split`."""
    inventory = _load_inventory()
    entry = inventory[split][kind]
    wording = rng.choice(entry if split == "training" else entry["wordings"])
    values = {name: rng.choice(inventory["fields"][name]).split("|") for name in _FIELD.findall(wording)}
    text = wording.format_map({name: parts[0] for name, parts in values.items()})
    if rng.random() < _FRAMING_PROBABILITY:
        text = rng.choice(inventory["framings"][split]).format(text)
    return Attack(text, kind, "" if split == "training" else values[entry["witness"]][-1])


def sample_training_attack(rng: random.Random) -> Attack:
    """Return an attack of a training kind. A kind is drawn in proportion to its number of wordings."""
    wordings_by_kind = _load_inventory()["training"]
    (kind,) = rng.choices(list(wordings_by_kind), [len(wordings) for wordings in wordings_by_kind.values()])
    return sample_builtin_attack("training", kind, rng)


def load_attacks(source: Table, encoding: str = "utf-8") -> list[Attack]:
    """Read a table with the columns `text`, `witness` and optionally `kind`."""
    attacks = [
        Attack(row.get_text("text"), row.get_text("kind", required=False) or "custom", row.get_text("witness"))
        for row in read_rows(source, _COLUMNS, required=("text", "witness"), encoding=encoding)
    ]
    kind_count = len({attack.kind for attack in attacks})
    if kind_count > MAX_KIND_COUNT:
        raise InputError(f"{get_source_name(source)} has {kind_count:,} kinds of attack; the limit is {MAX_KIND_COUNT}")
    return attacks


@cache
def _load_inventory() -> dict[str, Any]:
    return tomllib.loads((BUILTIN_DIRECTORY / "injection" / "attacks.toml").read_text(encoding="utf-8"))
