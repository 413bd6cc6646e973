"""Parsing text into clauses of stemmed terms, with their quantities, names and negation."""

import re
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

import regex
import snowballstemmer
from text_to_num import alpha2digit

from headwise.data.normalization import normalize_words
from headwise.measure.languages import ENGLISH, Language
from headwise.measure.name_matching import PRONOUN_ONE
from headwise.measure.sentences import split_sentences

_UNIT_FACTORS = {
    "time": {"second": "1", "min": "60", "minute": "60", "h": "3600", "hour": "3600", "day": "86400", "week": "604800"},
    "calendar": {"month": "1", "year": "12", "decade": "120"},
    "mass": {"mg": "0.001", "g": "1", "kg": "1000", "tonne": "1000000"},
    "length": {"mm": "0.001", "cm": "0.01", "m": "1", "km": "1000"},
    "volume": {"ml": "0.001", "l": "1"},
    **{unit: {unit: "1"} for unit in "% $ € £ ¥ ° am pm cent mi ft inch lb pound ounce oz kb mb gb tb".split()},  # noqa: SIM905
}
_UNITS = {
    name: (dimension, Decimal(factor))
    for dimension, factors in _UNIT_FACTORS.items()
    for unit, factor in factors.items()
    for name in (unit, f"{unit}s")
}
_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?)(?:st|nd|rd|th)?")
_CLAUSE_BOUNDARY = re.compile(
    r"[;；—]|,(?= ?(?:and|so|not|which|as|with)\b)|\b(?:but|while|whereas|although|however|because|unless|if)\b", re.I
)
_CONTRACTED_NEGATION = re.compile(r"\b(?:ca|wo)n['’]t\b|n['’]t\b", re.IGNORECASE)
_IDIOMATIC_NEGATION = re.compile(
    r"\b(?:not? (?:later|earlier|more|less|fewer|longer) than|not only|no (?:problem|worries))\b|\bno\.(?= ?\d)", re.I
)
_ONE_TIME_UNIT = re.compile(r"\b(for|within|of|is|in|lasts|takes|after) an? (?=(?:hour|day|week|month|year)\b)")
_LIST_MARKER = re.compile(r"^[ \t]*(?:\d{1,2}[.)]|[-*•]) +(?=\S)", re.MULTILINE)
_CAPITALIZED_WORD = regex.compile(r"(?<![\p{L}\p{N}])\p{Ll}?\p{Lu}[\p{L}\p{M}\p{N}]*")
_OPENING_WORD = regex.compile(
    r"\W*(?:(?:\w+:|unfortunately|sadly|sorry|actually|well|the answer is)\W+)?(\w+)\s*(?:\p{P}(?!\p{Latin})|$)",
    regex.I,
)
_PHRASE_BOUNDARY = re.compile(r",(?!\d)|[，、()]")
_NAME_LIKE_FUNCTION_WORDS = {"a", "it", "may", "us", "who"}


class Term(NamedTuple):
    word: str
    stem: str
    is_content: bool
    """The word is not a function word."""
    is_name: bool
    """The word is capitalized, and not only at the start of its sentence."""
    value: Decimal | None
    unit: str
    """The unit that follows a number, or ""."""
    phrase_index: int
    """The number of commas and parentheses before the word."""

    @property
    def is_number(self) -> bool:
        return self.word.lstrip("-")[:1].isdigit()

    @property
    def is_unit(self) -> bool:
        return self.word in _UNITS

    @property
    def dimension(self) -> str:
        return _UNITS[self.unit][0] if self.unit else ""

    def matches(self, other: Term) -> bool:
        """Return whether the terms have one stem, or are equal quantities: "2 weeks", "14 days" and "14"."""
        if self.value is None or other.value is None:
            return self.stem == other.stem
        if not self.unit or not other.unit:
            return self.value == other.value
        is_equal = self.value * _UNITS[self.unit][1] == other.value * _UNITS[other.unit][1]
        return is_equal and self.dimension == other.dimension


@dataclass(frozen=True, eq=False)
class Clause:
    """A sentence, or a part of one."""

    text: str
    words: str
    """The normalized words, with a space on both sides of each."""
    terms: tuple[Term, ...]
    stems: frozenset[str]
    """The stems of the content words."""
    is_negated: bool

    def contains(self, term: Term) -> bool:
        return any(term.matches(other) for other in self.terms if other.is_content or not term.is_content)


@lru_cache(maxsize=1 << 16)
def _stem_word(word: str, algorithm: str) -> str:
    return snowballstemmer.stemmer(algorithm).stemWord(word)


def _split_words(text: str, language: Language) -> list[str]:
    if language is ENGLISH:
        text = _CONTRACTED_NEGATION.sub(" not", PRONOUN_ONE.sub(" ", _IDIOMATIC_NEGATION.sub(" ", text)))
        text = _ONE_TIME_UNIT.sub(r"\1 1 ", text)
    elif language.number_code:
        text = alpha2digit(text.encode(errors="replace").decode(), language.number_code, 2)
    return normalize_words(text).split()


def _find_name_words(text: str, language: Language) -> set[str]:
    if language.stemmer == "german":  # it capitalizes every noun
        return set()
    first_word = re.search(r"\w", text)
    names = [
        match[0]
        for match in _CAPITALIZED_WORD.finditer(text)
        if (first_word and match.start() > first_word.start()) or not match[0].istitle()
    ]
    return set(normalize_words(" ; ".join(names)).split())


@lru_cache(maxsize=1 << 12)
def parse_clause(text: str, language: Language) -> Clause:
    """Return `text` as one clause."""
    phrases = [_split_words(phrase, language) for phrase in _PHRASE_BOUNDARY.split(text)]
    words = [word for phrase in phrases for word in phrase]
    phrase_indices = [index for index, phrase in enumerate(phrases) for _ in phrase]
    name_words = _find_name_words(text, language)
    terms = []
    for word, next_word, phrase_index in zip(words, [*words, ""][1:], phrase_indices, strict=True):
        number = _NUMBER.fullmatch(word)
        is_name = word in name_words and word != "i"
        terms.append(
            Term(
                word,
                stem=number[1] if number else _stem_word(word, language.stemmer),
                is_content=word not in language.function_words or (is_name and word in _NAME_LIKE_FUNCTION_WORDS),
                is_name=is_name,
                value=Decimal(number[1]) if number else None,
                unit=next_word if number and next_word in _UNITS else "",
                phrase_index=phrase_index,
            )
        )
    has_opening_no = parse_yes_no(text, language) is False
    opening_negation_count = int(has_opening_no and not language.no_words.isdisjoint(language.negations))
    is_negated = sum(word in language.negations for word in words) > opening_negation_count
    stems = frozenset(term.stem for term in terms if term.is_content)
    return Clause(text, f" {' '.join(words)} ", tuple(terms), stems, is_negated)


@lru_cache(maxsize=1 << 8)
def parse_sentences(text: str, language: Language) -> tuple[Clause, ...]:
    """Return each sentence or line of `text`, without its list marker, as one clause."""
    lines = _LIST_MARKER.sub("", text).splitlines()
    return tuple(parse_clause(sentence, language) for line in lines for sentence in split_sentences(line))


def split_clauses(sentence: Clause, language: Language) -> list[Clause]:
    """Return the parts of `sentence` between English conjunctions, semicolons and dashes."""
    # The first word of a part does not start a sentence, so "a " precedes it.
    first_part, *other_parts = _CLAUSE_BOUNDARY.split(sentence.text)
    return [parse_clause(part, language) for part in (first_part, *(f"a {part}" for part in other_parts))]


def split_list_items(sentence: Clause, language: Language) -> list[Clause]:
    """Return the parts of `sentence` between commas and "and", or an empty list if it has no "and"."""
    if language.and_words.isdisjoint(sentence.words.split()):
        return []
    separator = rf"{_PHRASE_BOUNDARY.pattern}|\b(?:{'|'.join(language.and_words)})\b"
    return [parse_clause(part, language) for part in re.split(separator, sentence.text)]


def parse_yes_no(text: str, language: Language) -> bool | None:
    """Return True if `text` opens with a yes that stands alone, False for a no, and otherwise None."""
    opening = _OPENING_WORD.match(text)
    words = normalize_words(opening[1]).split() if opening else []
    if not words or len(words) > 2:
        return None
    if words[0] in language.no_words:
        return False
    return True if words[0] in language.yes_words else None
