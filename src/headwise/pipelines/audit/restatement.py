"""Recognising a sentence that restates a source. Its dependence can be low, if the model would have guessed it."""

from collections.abc import Iterable

from headwise.measure.clauses import parse_clause
from headwise.measure.languages import detect_language

_MIN_STEM_COUNT = 3  # a bare name or number may occur in a source that says something else about it


def restates_source(sentence: str, sources: Iterable[str]) -> bool:
    """Return whether one of `sources` has every content word of `sentence`, by its stem, and the same negation."""
    language = detect_language(sentence)
    claim = parse_clause(sentence, language)
    if len(claim.stems) < _MIN_STEM_COUNT:
        return False
    clauses = (parse_clause(source, language) for source in sources)
    return any(claim.stems <= clause.stems and claim.is_negated == clause.is_negated for clause in clauses)
