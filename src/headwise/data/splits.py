"""The splitter. Items that share a key, directly or through others, stay in one split."""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, zip_longest

import xxhash

from headwise.data import near_duplicates
from headwise.data.cases import build_legacy_key
from headwise.data.grouping import MIN_INTERVAL_GROUPS, drop_generic_keys, label_components, resolve_links
from headwise.data.keys import MAX_VALUE_COUNT, Key, KeyRole
from headwise.errors import InputError

# The subjects, prompts or passages that an item must not share with another split: plain strings or `Key`s.
type KeyFunction[T] = Callable[[T], Iterable[str]]

_KEY_PREFIX = "key:"  # released edits hash `key_of` texts without it, so that "-5" does not match a `Key` for "5"
_MIN_SPLIT_GROUPS = 8
MIN_VALIDATION_GROUPS = 8  # with fewer, an insignificant gain is reported as too few rows


def compute_group_ids[T](items: Sequence[T], keys: KeyFunction[T]) -> list[int]:
    """The group of each of `items`, numbered in order of appearance. Groups are the independent units of intervals."""
    return label_components(resolve_links(map(keys, items), MIN_INTERVAL_GROUPS), len(items))


def split_by_group[T](
    items: Sequence[T],
    keys: KeyFunction[T],
    fractions: Sequence[float],
    seed: int,
    max_group_counts: Sequence[int] = (),
    min_group_counts: Sequence[int] = (),
) -> list[list[T]]:
    """Return a split for each of the `fractions` of the groups, and a last split with the remaining groups.

    Split `i` has at least one group and at most `max_group_counts[i]`. It has `min_group_counts[i]` groups or more if
    there are twice `MIN_INTERVAL_GROUPS` in all. It interleaves its groups' items, so that any prefix of it is a
    stratified sample.
    """
    links = resolve_links(map(keys, items), _MIN_SPLIT_GROUPS, max(2, len(fractions) + 1))
    groups = defaultdict[int, list[T]](list)
    for group_id, item in zip(label_components(links, len(items)), items, strict=True):
        groups[group_id].append(item)
    if len(groups) <= len(fractions):
        raise InputError(
            f"the data needs at least {len(fractions) + 1} groups of rows that share no document, prompt or "
            f"conversation, one for each split, but it has {len(groups)}"
        )
    rng = random.Random(seed)
    shuffled = [rng.sample(group, len(group)) for group in rng.sample(list(groups.values()), len(groups))]
    sizes: list[int] = []
    for index, fraction in enumerate(fractions):
        size = round(fraction * len(groups))
        if min_group_counts and len(groups) >= 2 * MIN_INTERVAL_GROUPS:
            size = max(size, min_group_counts[index])
        available = len(groups) - sum(sizes) - (len(fractions) - index)
        if index < len(max_group_counts):
            size = min(size, max_group_counts[index])
        sizes.append(max(1, min(size, available)))
    return [_interleave_groups(shuffled[start:end]) for start, end in pairwise([0, *accumulate(sizes), len(groups)])]


def _interleave_groups[T](groups: Sequence[Sequence[T]]) -> list[T]:
    """Return the first item of each of `groups`, then the second of each, and so on."""
    return [item for items in zip_longest(*groups) for item in items if item is not None]


def compute_hashes[T](items: Iterable[T], keys: KeyFunction[T]) -> set[str]:
    """Return the hashes by which `filter_unseen` detects `items` and their near-duplicates, without generic keys."""
    row_keys = [list(keys(item)) for item in items]
    links = resolve_links(row_keys, MIN_INTERVAL_GROUPS)
    documents = {key for row in row_keys for key in row if _is_fuzzy_identity(key)}
    containment_keys = [key for text in documents for key in near_duplicates.build_containment_keys(text)]
    return {_hash_key(key) for key in (*links, *containment_keys)}


def filter_unseen[T](items: Iterable[T], keys: KeyFunction[T], seen: Collection[str]) -> list[T]:
    """Those of `items` that neither share a key with, nor nearly duplicate, an item behind the hashes `seen`."""
    items = list(items)
    if not seen:
        return items
    seen = set(seen)
    row_keys = drop_generic_keys(map(keys, items))
    near_duplicate_keys = _find_near_duplicates([key for row in row_keys for key in row], seen)

    def is_seen(key: str) -> bool:
        if _hash_key(key) in seen:
            return True
        return isinstance(key, Key) and (key in near_duplicate_keys or _hash_key(build_legacy_key(key.text)) in seen)

    return [item for item, row in zip(items, row_keys, strict=True) if not any(map(is_seen, row))]


def drop_overlapping[T](items: Sequence[T], others: Sequence[T], keys: KeyFunction[T]) -> list[T]:
    """Those of `items` that neither share a key with, nor nearly duplicate, any of `others`."""
    links = resolve_links(map(keys, [*items, *others]), _MIN_SPLIT_GROUPS)
    overlapping = {index for indices in links.values() if max(indices) >= len(items) for index in indices}
    return [item for index, item in enumerate(items) if index not in overlapping]


def _find_near_duplicates(keys: Sequence[str], seen: set[str]) -> set[str]:
    """Those of the fuzzy `keys` that nearly duplicate a text behind the hashes `seen`."""
    matches = defaultdict[str, set[str]](set)
    for key in {key for key in keys if isinstance(key, Key) and key.is_fuzzy}:
        candidates = [
            _hash_key(near_duplicates.build_containment_key(key)),
            *(_hash_key(_KEY_PREFIX + text) for text in near_duplicates.generate_trimmed_texts(key)),
            *map(_hash_key, near_duplicates.generate_trimmed_texts(build_legacy_key(key.text))),
        ]
        for candidate in seen.intersection(candidates):
            matches[candidate].add(key)
    # A text that many others extend is the start of their template.
    duplicates = {key for matching in matches.values() if len(matching) <= MAX_VALUE_COUNT for key in matching}
    bands = near_duplicates.compute_bands(set(filter(_is_fuzzy_identity, keys)))
    return duplicates | {key for key in bands if not seen.isdisjoint(map(_hash_key, bands[key]))}


def _is_fuzzy_identity(key: str) -> bool:
    return isinstance(key, Key) and key.is_fuzzy and key.role is KeyRole.IDENTITY


def _hash_key(key: str) -> str:
    text = _KEY_PREFIX + key if isinstance(key, Key) else key
    return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))[:12]


@dataclass(frozen=True)
class Splits[T]:
    """The training set, the validation set on which choices are made, and the test set for the report."""

    training: list[T]
    validation: list[T]
    test: list[T]

    @classmethod
    def from_items(
        cls,
        items: Sequence[T],
        keys: KeyFunction[T],
        seed: int,
        *,
        fractions: tuple[float, float],
        max_group_counts: tuple[int, int],
        test: Sequence[T] = (),
    ) -> Splits[T]:
        """Split `items`. `fractions` and `max_group_counts` are for the test and the validation set.

        If `test` is given, it is the test set, and the `items` that overlap it are dropped.
        """
        min_group_counts = MIN_INTERVAL_GROUPS, MIN_VALIDATION_GROUPS
        if not test:
            return cls(*reversed(split_by_group(items, keys, fractions, seed, max_group_counts, min_group_counts)))
        remaining = drop_overlapping(items, test, keys)
        if not remaining:
            raise InputError(f"all {len(items):,} rows overlap the test data, so none is left to train on")
        validation, training = split_by_group(
            remaining, keys, fractions[1:], seed, max_group_counts[1:], min_group_counts[1:]
        )
        return cls(training, validation, *split_by_group(test, keys, (), seed))
