"""The results of `Model.cite_sources` and `Model.select_citation_heads`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

from torch import Tensor

from headwise.edits.heads import Head
from headwise.errors import InputError

METHOD_VERSION = 3
"""Increases with each change to the scores, for the cache keys of stored results."""
DEFAULT_THRESHOLD = 0.2
"""Chosen for SmolLM2-135M on built-in data, a model-written support log and NQ-Swap's development rows."""


@dataclass(frozen=True, slots=True)
class Span:
    """`text` is the characters `start:end` of a text prompt, of a reply, or of the message at `message_index`.

    The text of a prompt or reply of token ids is its decoding, with special tokens.
    """

    text: str
    start: int
    end: int
    message_index: int | None = None


@dataclass(frozen=True)
class CitationHeads:
    """The heads whose attention scores the sources, with their `weights`.

    A reply whose context dependence is below `threshold` ignores its context.
    """

    names: tuple[str, ...]
    weights: tuple[float, ...]
    threshold: float = DEFAULT_THRESHOLD

    def __post_init__(self) -> None:
        heads = [Head.parse(name) for name in self.names]
        if not heads or len(set(heads)) != len(heads):
            raise InputError(f"heads must name at least one head, and each head once, not {list(self.names)}")
        if len(self.weights) != len(heads) or not all(0 < weight < math.inf for weight in self.weights):
            raise InputError(f"weights must have one positive number for each head, not {list(self.weights)}")
        if not math.isfinite(self.threshold):
            raise InputError(f"threshold must be finite, not {self.threshold}")

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return {"names": list(self.names), "weights": list(self.weights), "threshold": self.threshold}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> CitationHeads:
        """The inverse of `to_dict`."""
        return cls(tuple(values["names"]), tuple(values["weights"]), values["threshold"])


@dataclass(frozen=True, eq=False)
class Citation:
    """How much one reply, and each of its `sentences`, uses each of its prompt's `sources`."""

    sources: tuple[Span, ...]
    sentences: tuple[Span, ...]
    scores: Tensor
    """[source]: `attention_scores`, redistributed among near-duplicate sources by their wording."""
    sentence_scores: Tensor
    """[sentence, source]"""
    attention_scores: Tensor
    """[source]: the heads' mean attention to each source, from the reply's words that the question lacks."""
    context_dependence: float
    """The share of those words' surprisal that the sources remove: below 1, and negative if the sources add to it.

    It is 0 without sources or sentences.
    """
    sentence_dependence: Tensor
    """[sentence]"""
    threshold: float
    overlap_scores: Tensor
    """[source]: the baseline, which is the share of the reply's words, less the question's, that a source has."""
    sentence_overlap_scores: Tensor
    """[sentence, source]"""
    context_overlap: float
    """The share of those words that any source has."""
    ablation_drops: dict[int, float] = field(default_factory=dict)
    """By the index of a verified source, the drop in the reply's log-probability without it, in nats."""

    @property
    def ignores_context(self) -> bool:
        """Whether `context_dependence` is below `threshold`. False without sources or sentences."""
        return bool(self.sources and self.sentences) and self.context_dependence < self.threshold


@dataclass(frozen=True, eq=False)
class Citations(Sequence[Citation]):
    """One `Citation` for each prompt, and the `heads` that scored them."""

    rows: tuple[Citation, ...]
    heads: CitationHeads

    @property
    def scores(self) -> list[Tensor]:
        """For each prompt, one score per source."""
        return [row.scores for row in self.rows]

    @overload
    def __getitem__(self, index: int) -> Citation: ...

    @overload
    def __getitem__(self, index: slice) -> Citations: ...

    def __getitem__(self, index: int | slice) -> Citation | Citations:
        if isinstance(index, slice):
            return Citations(self.rows[index], self.heads)
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Citations({len(self)} replies, heads {', '.join(self.heads.names)})"
