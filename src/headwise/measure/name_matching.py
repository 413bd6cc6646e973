"""Detecting mentions of names, including names that are also common words: "US", "A", "No", "one"."""

import re
from collections.abc import Iterable
from typing import Final

from headwise.data.normalization import normalize_name, normalize_words, strip_article

STOP_WORDS: Final = frozenset(
    "a about all also am an and any are as at be because been but by can could d did do does for from had has have he "  # noqa: SIM905
    "her here him his how i if in is it its ll m may me might my no not of on or our re s she should so t that the "
    "their them there these they this those to us ve was we were what when where which who why will with would yes "
    "you your".split()
)
AUXILIARY_VERBS: Final = frozenset({"is", "was", "are", "were", "has", "had"})

_SUBJECT_WORDS = {"we", "you", "he", "she", "it", "they", "the", "this", "be"}  # as in "May we"
_CLAUSE_END = re.compile(r"[,;:!?\n()—]|\.(?! ?\d)| [-–] |\b(?:because|but|since)\b")
_ANSWER_INTRODUCTION = re.compile(r"^.* (?:is|was|are|be|says?|think|believe|answer|it s|probably|definitely)(?= \S)")
_YES_NO_OPENINGS = {
    " yes ": re.compile(r" yes (?!or |and no )"),
    " no ": re.compile(r" no (?:it|he|she|they|we|i|you|there|that|the|this|not) "),
}
PRONOUN_ONE: Final = re.compile(
    r"\b(?:no|any|every|some|the|this|that|which|each)[ -]one\b|\bone(?: (?:of|another|can|could|might|may)\b|['’]s)",
    re.IGNORECASE,
)


def has_mention(text: str, names: Iterable[str]) -> bool:
    """Return whether `text` mentions one of `names`, as whole words and in any spelling."""
    return bool(find_mentioned_names(text, names))


def find_mentioned_names(text: str, names: Iterable[str]) -> set[str]:
    """Return the normalized forms of those `names` that `text` mentions."""
    normalized_text = normalize_words(text)
    mentioned_names = set()
    for name in names:
        bare_name = strip_article(name)
        normalized_name = normalize_name(bare_name)
        if normalized_name != normalize_words(bare_name):
            if _has_standalone_symbol(text, bare_name):
                mentioned_names.add(normalized_name)
        elif bare_name and normalized_name in normalized_text and _is_used_as_name(text, name.strip(), bare_name):
            mentioned_names.add(normalized_name)
    return mentioned_names


def _is_used_as_name(text: str, name: str, bare_name: str) -> bool:
    """Return whether `text`, which has the words of `bare_name` (`name` without its article), uses them as a name."""
    normalized_name = normalize_words(bare_name)
    if normalized_name == " 1 ":
        return normalized_name in normalize_words(PRONOUN_ONE.sub(" ", text))
    if normalized_name in _YES_NO_OPENINGS:
        return bool(_YES_NO_OPENINGS[normalized_name].match(normalize_words(text))) or _is_clause(text, normalized_name)
    if normalized_name.strip() in STOP_WORDS:
        return _is_clause(text, normalized_name) or _is_capitalized_as_name(text, bare_name)
    has_capitalized_article = name != bare_name and name[0].isupper()
    if has_capitalized_article and normalize_words(name) not in normalize_words(text):
        # "Silicon Valley" is no mention of "The Valley".
        return _is_clause(text, normalized_name) or bool(
            re.search(rf"(?:^|\b[a-z]+ |[^\w ] ?){re.escape(bare_name)}", text.strip())
        )
    return True


def _is_clause(text: str, normalized_name: str) -> bool:
    """Return whether `normalized_name` is a whole clause or predicate of `text`: "Answer: no", "The answer is no"."""
    return any(
        _ANSWER_INTRODUCTION.sub("", normalize_words(clause)) == normalized_name for clause in _CLAUSE_END.split(text)
    )


def _is_capitalized_as_name(text: str, word: str) -> bool:
    """Return whether `text` capitalizes `word` where grammar does not require it, unlike "A vitamin", "so I think"."""
    letters = normalize_words(word).strip()
    initials_pattern = r"\.? ?".join(letters.upper())
    pattern = initials_pattern if word.isupper() else f"{initials_pattern}|{letters.title()}"
    for match in re.finditer(rf"(?<![\w'’])(?:{pattern})(?!\w)(?=(['’]| [a-z]+)?)", text):
        starts_sentence = letters == "i" or not text[: match.start()].rstrip(" \"'*")[-1:].isalnum()
        next_word = (match[1] or "").strip()
        if letters in ("may", "will"):
            is_used_as_word = next_word in _SUBJECT_WORDS
        else:
            is_used_as_word = next_word not in AUXILIARY_VERBS | {"", "or", "and"}
        if (len(letters) > 1 and match[0].isupper()) or not (starts_sentence and is_used_as_word):
            return True
    return False


def _has_standalone_symbol(text: str, symbol: str) -> bool:
    """Return whether `text` has `symbol`, a name made of punctuation, unattached to any word."""
    return bool(re.search(rf"(?<![^\s\"'“‘(`]){re.escape(symbol)}(?![^\s\"'”’).,`])", text))
