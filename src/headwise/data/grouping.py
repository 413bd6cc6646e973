"""Which keys identify each row, and the groups of rows that those keys connect."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from scipy.cluster.hierarchy import DisjointSet

from headwise.data import near_duplicates
from headwise.data.keys import Key, KeyRole

MIN_INTERVAL_GROUPS = 20
"""The fewest independent test rows on which a gain counts."""
_MAX_GROUP_FRACTION = 0.25
_MIN_GROUP_SIZE_LIMIT = 3

type Links = dict[str, list[int]]
"""For each key, the indices of the rows that have it."""


def get_role(key: str) -> KeyRole:
    return key.role if isinstance(key, Key) else KeyRole.IDENTITY


def drop_generic_keys(row_keys: Iterable[Iterable[str]]) -> list[list[str]]:
    """`row_keys` without the keys that have too many values, such as a question that every document answers."""
    rows = [list(keys) for keys in row_keys]
    values = defaultdict[str, set[str]](set)
    for keys in rows:
        for key in keys:
            if isinstance(key, Key) and key.value is not None:
                values[key].add(key.value)

    def is_generic(key: str) -> bool:
        if not isinstance(key, Key) or (key.is_fuzzy and key.role is KeyRole.IDENTITY):
            return False
        return len(values.get(key, ())) > key.max_value_count

    return [[key for key in keys if not is_generic(key)] for keys in rows]


def resolve_links(row_keys: Iterable[Iterable[str]], min_group_count: int, min_small_group_count: int = 2) -> Links:
    """The keys that connect rows, near-duplicates included.

    A document is a set of rows that IDENTITY keys connect. The other keys all apply if that leaves `min_group_count`
    groups of balanced size, or `min_small_group_count` groups of fewer than `MIN_INTERVAL_GROUPS` documents.
    Otherwise they apply from the rarest to the most frequent, as long as the group that each makes stays small.
    """
    rows = drop_generic_keys(row_keys)
    identity_links, optional_links = _collect_links(rows)
    document_ids = label_components(identity_links, len(rows))
    document_count = len(set(document_ids))
    all_links = identity_links | optional_links
    group_of_document = dict(zip(document_ids, label_components(all_links, len(rows)), strict=True))
    group_sizes = Counter(group_of_document.values()).values()
    if document_count < MIN_INTERVAL_GROUPS:
        has_enough_groups = len(group_sizes) >= min_small_group_count
    else:
        is_balanced = max(group_sizes) <= _MAX_GROUP_FRACTION * document_count
        has_enough_groups = is_balanced and len(group_sizes) >= min_group_count
    if has_enough_groups:
        return all_links
    max_group_size = max(_MIN_GROUP_SIZE_LIMIT, document_count // MIN_INTERVAL_GROUPS)
    return identity_links | _select_rare_links(optional_links, document_ids, max_group_size)


def label_components(links: Links, row_count: int) -> list[int]:
    """The connected component of each of `row_count` rows under `links`, numbered in order of appearance."""
    components = DisjointSet(range(row_count))
    for row_indices in links.values():
        for row_index in row_indices[1:]:
            components.merge(row_indices[0], row_index)
    numbers: dict[int, int] = {}
    return [numbers.setdefault(components[row_index], len(numbers)) for row_index in range(row_count)]


def _collect_links(rows: Sequence[Sequence[str]]) -> tuple[Links, Links]:
    """The links of IDENTITY keys, and the optional ones: of ATTRIBUTE keys and between near-duplicates."""
    identity_links: Links = defaultdict(list)
    optional_links: Links = defaultdict(list)
    fuzzy_links: Links = defaultdict(list)
    for row_index, keys in enumerate(rows):
        for key in keys:
            role = get_role(key)
            if role is KeyRole.IDENTITY:
                identity_links[key].append(row_index)
            elif role is KeyRole.ATTRIBUTE:
                optional_links[key].append(row_index)
            if isinstance(key, Key) and key.is_fuzzy:
                fuzzy_links[key].append(row_index)
    for key, row_indices in optional_links.items():  # one row's paragraph can be another row's document
        row_indices.extend(identity_links.get(key, ()))
    for key, texts in near_duplicates.find_containment_links(fuzzy_links).items():
        optional_links[key] = [row_index for text in texts for row_index in fuzzy_links[text]]
    documents = [text for text in fuzzy_links if text in identity_links]
    for text, bands in near_duplicates.compute_bands(documents).items():
        for band in bands:
            optional_links[band].extend(fuzzy_links[text])
    return dict(identity_links), dict(optional_links)


def _select_rare_links(links: Links, document_ids: Sequence[int], max_group_size: int) -> Links:
    """Those of `links` that, applied from the rarest on, make no group of more than `max_group_size` documents."""
    groups = DisjointSet(document_ids)
    documents = {key: {document_ids[row_index] for row_index in row_indices} for key, row_indices in links.items()}
    selected_links = {}
    for key in sorted(links, key=lambda key: len(documents[key])):
        roots = sorted({groups[document_id] for document_id in documents[key]})
        if len(roots) == 1 or sum(map(groups.subset_size, roots)) <= max_group_size:
            selected_links[key] = links[key]
            for root in roots[1:]:
                groups.merge(roots[0], root)
    return selected_links
