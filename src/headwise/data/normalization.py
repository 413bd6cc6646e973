"""Text normalization, so that spellings of one name compare equal, and whole-word search."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Final

import regex

from headwise.data.numerals import normalize_numbers

UNSPACED_SCRIPTS: Final = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
"""The scripts that put no space between words, for a character class of the `regex` package."""
UNSPACED_CHARACTER = regex.compile(rf"[{UNSPACED_SCRIPTS}]")
CHARACTER_OR_WORD = regex.compile(rf"[{UNSPACED_SCRIPTS}]|[^\s{UNSPACED_SCRIPTS}]+")
CJK_PUNCTUATION: Final = r"\u3000-\u303f\u30a0\u30fb\u30fc\uff00-\uffef"
"""The punctuation, long-vowel mark and full-width forms that are used with those scripts, for a character class."""

_SUPERSCRIPT_DIGITS = "⁰¹²³⁴-⁹"
_DECORATION = regex.compile(rf"[®™©]|(?<=\p{{L}}{{3}}|[.,])[{_SUPERSCRIPT_DIGITS}]+|(?<=[^\s\[])\[\d+\]")
_POWER = regex.compile(rf"(?<=\d)(?=[{_SUPERSCRIPT_DIGITS}])")
_FRACTION = regex.compile(r"(?<=\d)(?=[¼-¾⅐-⅞])")
# Accents, the optional vowels of Hebrew and Arabic, and format characters. Other scripts' marks are letters.
_IGNORED_MARK = regex.compile(r"[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u0652\u0640\ufe0e\ufe0f\p{Cf}]")
_ASCII_EQUIVALENTS = str.maketrans("øłđıʻʼ’−–‐⁄\u200b", "oldi'''---/ ")
_INITIALS = re.compile(r"\b(?<!')[a-z](?:(?:\. ?[a-z])+(?=\.)|(?:\.[a-z])+\b)")
_SPACED_INITIALS = re.compile(r"\b[A-Z](?: [A-Z])+(?= [A-Z][a-z])")
_BLOOD_GROUP = re.compile(r"\b(?:A|B|AB|O)[ -](?:[Pp]ositive|([Nn]egative))\b(?! [a-z]{4})")
_KOREAN_PARTICLE = "입니다|입니까|이에요|예요|이었|였|습니다|에서|으로|라고|부터|까지|[이가은는을를의에와과로도다야요]"
_KOREAN_WORD_WITH_PARTICLES = regex.compile(
    rf"(?<!\p{{Hangul}})(\p{{Hangul}}+?)({_KOREAN_PARTICLE}){{1,4}}(?!\p{{Hangul}})"
)
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED_SCRIPTS}\p{{Hangul}}]]"
_WORD = regex.compile(
    rf"""(?: (?<!{_LETTER}|[-%]) - )? \d+ (?: [ ]\d/\d+ | (?:[.,:/^]\d+)* ) {_LETTER}*
    | (?: [a-z] | ab | aaa? | bbb? ) - (?![\w-])  # a grade or a blood group
    | {_LETTER}+ [+\#]*
    | [\p{{Katakana}}ー]+ | \p{{Hangul}}+ | [[{UNSPACED_SCRIPTS}]--\p{{P}}] \p{{M}}*
    | [%\p{{Sc}}[\p{{S}}--\p{{ASCII}}]]""",
    regex.VERBOSE | regex.VERSION1,
)
_UNSPACED_CHARACTER = regex.compile(rf"[{UNSPACED_SCRIPTS}ー]")
_INSIDE_NUMBER = re.compile(r"(?<=\d)[.,]\d|(?<=\d[.,])\d")
_ARTICLE = re.compile(r"^(?:the|an?) +(?=\S)", re.IGNORECASE)
_MARKUP_TAG = re.compile(r"</?[A-Za-z]\w*(?: [^<>]*)?>")


def remove_markup_tags(text: str) -> str:
    """Return `text` with a space in place of each HTML or XML tag."""
    return _MARKUP_TAG.sub(" ", text)


@lru_cache(maxsize=1 << 12)
def normalize_words(text: str) -> str:
    """Return the words of `text` without case, accents or punctuation, with a space on both sides of each.

    So `normalize_words(name) in normalize_words(text)` is a whole-word test. A number is one word however it is
    written, and so is a symbol or a character of a script without spaces.
    """
    text = _SPACED_INITIALS.sub(lambda match: match[0].replace(" ", ""), text)
    text = _BLOOD_GROUP.sub(lambda match: match[0][:-9] + ("-" if match[1] else "+"), text)
    if "[" in text or not text.isascii():
        text = _FRACTION.sub(" ", _POWER.sub("^", _DECORATION.sub("", text)))
        text = unicodedata.normalize("NFKD", text).casefold().translate(_ASCII_EQUIVALENTS)
        text = unicodedata.normalize("NFC", _IGNORED_MARK.sub("", text.encode(errors="replace").decode()))
        text = _KOREAN_WORD_WITH_PARTICLES.sub(lambda match: " ".join([match[1], *match.captures(2)]), text)
    text = _INITIALS.sub(lambda match: match[0].replace(".", "").replace(" ", ""), text.lower().replace("&", " and "))
    words = (word.replace(" ", "+") for word in _WORD.findall(normalize_numbers(text)))
    return f" {' '.join(words)} ".replace(" saint ", " st ").replace(" mount ", " mt ")


def strip_article(name: str) -> str:
    return _ARTICLE.sub("", name.strip())


def normalize_name(name: str) -> str:
    """Return `normalize_words(name)`, or `name` between spaces if it is only punctuation, such as "#"."""
    words = normalize_words(name)
    return words if words.strip() else f" {name.strip()} "


@lru_cache(maxsize=1 << 16)
def normalize_names(names: tuple[str, ...]) -> frozenset[str]:
    """Return the normalized form of each non-blank one of `names`, without a leading article."""
    return frozenset(normalize_name(strip_article(name)) for name in names if name.strip())


def is_word_character(character: str) -> bool:
    """Return whether `character` is a letter, a digit, an underscore or a combining mark."""
    return character.isalnum() or character == "_" or unicodedata.category(character).startswith("M")


def _is_inside_word(text: str, index: int) -> bool:
    """Return whether the position before `text[index]` is inside a number, or a word of a script with spaces."""
    if not 0 < index < len(text):
        return False
    neighbors = text[index - 1 : index + 1]
    if all(map(is_word_character, neighbors)):
        return not _UNSPACED_CHARACTER.search(neighbors)
    return bool(_INSIDE_NUMBER.match(text, index))


def find_whole_words(text: str, phrases: Iterable[str], *, ignore_case: bool = False) -> list[tuple[int, int]]:
    """Return the (start, end) spans at which `text` has one of `phrases` as whole words, in order.

    A space in a phrase matches any white space. Of overlapping matches, the first and then the longest is returned.
    """
    flags = re.IGNORECASE if ignore_case else re.NOFLAG
    patterns = [r"\s+".join(map(re.escape, phrase.split())) for phrase in phrases if phrase.strip()]
    candidates = [match.span() for pattern in patterns for match in re.finditer(pattern, text, flags)]
    spans: list[tuple[int, int]] = []
    for start, end in sorted(candidates, key=lambda span: (span[0], -span[1])):
        if spans and start < spans[-1][1]:
            continue
        if not _is_inside_word(text, start) and not _is_inside_word(text, end):
            spans.append((start, end))
    return spans


def replace_whole_words(text: str, phrases: Sequence[str], replacement: str) -> str | None:
    """Return `text` with `replacement` for each whole-word match of `phrases`, or None if there is no match.

    Case is ignored only if no phrase matches with its own case.
    """
    spans = find_whole_words(text, phrases) or find_whole_words(text, phrases, ignore_case=True)
    if not spans:
        return None
    for start, end in reversed(spans):
        text = text[:start] + replacement + text[end:]
    return text
