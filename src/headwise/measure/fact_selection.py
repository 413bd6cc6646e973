"""Selecting, among the facts of a sentence, those that a question asks for. Question types are English."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from headwise.measure.clauses import Clause, Term
from headwise.measure.languages import Language, parse_words

type FactKind = Literal["number", "name", "words"]

_EXPLANATION_QUESTION = re.compile(r" (?:why|how (?:do|does|did|can|could|should|to|is|are|was|were|will)|for what) ")
_SECOND_QUESTION = re.compile(r"(?:\band(?: \w+)?|\?) (?:what|which|who|where|when|why|how)\b", re.IGNORECASE)
_YEAR = re.compile(r"1\d{3}|20\d\d")
CALENDAR_WORDS = parse_words(
    "january february march april may june july august september october november december "
    "monday tuesday wednesday thursday friday saturday sunday"
)
_TIME_DIMENSIONS = {"time", "calendar", "am", "pm"}
_LOCATIVE_PREPOSITIONS = {"at", "in", "into", "near"}
_CLAUSE_OPENERS = {"because", "but", "if", "that", "when", "where", "which", "while", "who"}
_MAX_GAP_LENGTH = 3
_MAX_LIST_LOOKAHEAD = 8


@dataclass(frozen=True)
class KeyFact:
    """The terms `start:end` of the reference's `sentence`."""

    kind: FactKind
    sentence: Clause
    start: int
    end: int

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.sentence.terms[self.start : self.end]


def _is_year(fact: KeyFact) -> bool:
    return bool(_YEAR.fullmatch(fact.terms[0].word)) and not fact.terms[0].unit


def _is_date(fact: KeyFact) -> bool:
    terms = fact.sentence.terms[fact.start : fact.end + (fact.kind == "number")]
    return _is_year(fact) or any(term.word.removesuffix("s") in CALENDAR_WORDS for term in terms)


def _is_time(fact: KeyFact) -> bool:
    return _is_date(fact) or fact.terms[0].dimension in _TIME_DIMENSIONS or ":" in fact.terms[0].word


def _is_quantity(fact: KeyFact) -> bool:
    return fact.kind == "number" and not _is_date(fact)


def _is_name(fact: KeyFact) -> bool:
    return fact.kind == "name" and not _is_date(fact)


def _is_agent(fact: KeyFact) -> bool:
    preceding_terms = fact.sentence.terms[max(0, fact.start - 1) : fact.start]
    return _is_name(fact) and not any(term.word in _LOCATIVE_PREPOSITIONS for term in preceding_terms)


_QUESTION_TYPES: tuple[tuple[re.Pattern[str], Callable[[KeyFact], bool]], ...] = (
    (re.compile(" (?:what|which) year "), _is_year),
    (re.compile(" (?:when|what (?:time|date)) "), _is_time),
    (re.compile(" how (?:many|much|long|old|tall|high|far|big|large|heavy) "), _is_quantity),
    (re.compile(" (?:who|whom|whose) "), _is_agent),
    (re.compile(" (?:where|name|called) "), _is_name),
)


def select_asked_facts(facts: Sequence[KeyFact], question: Clause, language: Language) -> list[KeyFact]:
    """Return those of one sentence's `facts` that answer `question`.

    They are the values of the type that it asks for, or else of any type, that are nearest to its words.
    An explanation, or a sentence without numbers and names, needs all of its facts.
    """
    predicates = [predicate for pattern, predicate in _QUESTION_TYPES if pattern.search(question.words)]
    typed_facts = [fact for fact in facts if any(predicate(fact) for predicate in predicates)]
    values = typed_facts or [fact for fact in facts if fact.kind != "words"]
    has_value = any(fact.kind != "words" for fact in values)  # a date in lower case is of the kind "words"
    if not has_value or _EXPLANATION_QUESTION.search(question.words):
        return list(facts)
    if _SECOND_QUESTION.search(question.text):
        return [fact for fact in facts if fact.kind != "words" or len(typed_facts) < 2]
    groups = _group_facts(values if typed_facts else facts, language)
    value_groups = (group for group in groups if any(fact.kind != "words" for fact in group))
    group = max(value_groups, key=lambda group: _score_proximity(group, question))
    if any(_is_coordinated(*pair, language) for pair in pairwise(group)):
        return _drop_list_introduction(group, language)
    return [fact for fact in group if fact.kind != "words"]


def _drop_list_introduction(group: list[KeyFact], language: Language) -> list[KeyFact]:
    """Return `group` from its first number, name or list item."""
    for index, (fact, next_fact) in enumerate(pairwise(group)):
        if fact.kind != "words" or _crosses_comma(fact, next_fact) or _is_coordinated(fact, next_fact, language):
            return group[index:]
    return group


def _crosses_comma(first: KeyFact, second: KeyFact) -> bool:
    return first.terms[-1].phrase_index != second.terms[0].phrase_index


def _get_gap(first: KeyFact, second: KeyFact) -> tuple[Term, ...]:
    """Return the terms between two facts of one sentence."""
    return first.sentence.terms[first.end : second.start]


def _is_coordinated(first: KeyFact, second: KeyFact, language: Language) -> bool:
    return any(term.word in language.and_words for term in _get_gap(first, second))


def _group_facts(facts: Sequence[KeyFact], language: Language) -> list[list[KeyFact]]:
    """Split `facts` at commas, clause boundaries and the question's words. A date or a list stays in one group."""
    groups = [[facts[0]]]
    for index, (previous_fact, fact) in enumerate(pairwise(facts)):
        gap = _get_gap(previous_fact, fact)
        is_adjacent = len(gap) <= _MAX_GAP_LENGTH and not any(term.is_content and not term.is_unit for term in gap)
        next_pairs = pairwise(facts[index : index + _MAX_LIST_LOOKAHEAD])
        is_list_item = any(_is_coordinated(*pair, language) for pair in next_pairs)
        is_year = not gap and _is_year(fact)
        starts_clause = any(term.word in _CLAUSE_OPENERS for term in gap)
        if is_adjacent and not starts_clause and (not _crosses_comma(previous_fact, fact) or is_list_item or is_year):
            groups[-1].append(fact)
        else:
            groups.append([fact])
    return groups


def _score_proximity(group: Sequence[KeyFact], question: Clause) -> float:
    """Return the sum of the inverse distances from `group` to its sentence's words that `question` has."""
    return sum(
        1 / max(group[0].start - index, index - group[-1].end + 1, 1)
        for index, term in enumerate(group[0].sentence.terms)
        if term.stem in question.stems
    )
