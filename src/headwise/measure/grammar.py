"""Distinguishing a whole sentence from a span or a fragment, without a parser."""

import regex

from headwise.data.normalization import UNSPACED_CHARACTER
from headwise.measure.citations import strip_citations
from headwise.measure.languages import ENGLISH, detect_language, parse_words
from headwise.measure.sentences import split_sentences

_AUXILIARY_VERBS = parse_words(
    "am is are was were has have had do does did can cannot could will would shall should may might must"
)
_IRREGULAR_VERBS = parse_words(
    "ate beat became began bought broke brought built came caught chose cost drew drove fell flew fought found gave "
    "got grew held kept knew led left lost made meant met paid put ran rose said sang sank sat saw sent sold spent "
    "spoke stood taught threw told took went won wore wrote"
)
_IMPERATIVE_VERBS = parse_words(
    "add ask bring call choose click contact enter follow go hold keep make open please press put select send take try "
    "turn use visit wait"
)
_VERBS_OF_CHANGE = parse_words("declined decreased dropped fell grew increased rose")
_IRREGULAR_PLURALS = parse_words("children men people staff women")
_SUBJECT_PRONOUNS = parse_words("i you he she it we they")
_DETERMINERS = parse_words("a an the my your his her its our their")
_OBJECT_PRONOUNS = parse_words("it them us me him")
_PREPOSITIONS = parse_words(
    "about above across after against along among around as at before behind below between by during for from in "
    "inside into near of on outside over per since than through throughout to under until up upon via with "
    "within without"
)
_SUBORDINATORS = parse_words("although because how if that unless what when where whether which while who whose why")
_RELATIVE_PRONOUNS = parse_words("that which who")
_CONJUNCTIONS = parse_words("and but or")
_NON_FINAL_WORDS = _DETERMINERS | _PREPOSITIONS | _SUBORDINATORS | _CONJUNCTIONS | _AUXILIARY_VERBS
_CLOSED_CLASS_WORDS = _NON_FINAL_WORDS | parse_words("all both each every only such twice once half")
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{M}\p{N}'’-]*(?:[.,]\d+)*")
_CONTRACTED_VERB = regex.compile(r"\w+(?:n['’]t|['’](?:re|ll|ve|m))|(?:it|that|there|here|he|she)['’]s", regex.I)
_INFLECTED_WORD = regex.compile(r"\w+(?:[^suie'’]s|es|ed)")
_FINAL_PUNCTUATION = regex.compile(r"(?<!\.\.)\p{Sentence_Terminal}[\"'”’»)*」]*$")
_MIN_UNSPACED_CHARACTERS = 5
_MIN_FOREIGN_WORDS = 4


def is_sentence(text: str) -> bool:
    """Return whether `text` has a whole sentence, unlike "5 years", "In Vietnam [2]." or "The tent is made in".

    English needs a main clause with a verb. Other languages need final punctuation, and four words or five characters.
    """
    text = strip_citations(text)
    is_english = detect_language(text) is ENGLISH and not regex.search(r"[^\P{L}\p{Latin}]{3}", text)
    sentences = (sentence for line in text.splitlines() for sentence in split_sentences(line))
    return any(map(_is_english_sentence if is_english else _is_foreign_sentence, sentences))


def _is_foreign_sentence(text: str) -> bool:
    if not _FINAL_PUNCTUATION.search(text):
        return False
    if len(UNSPACED_CHARACTER.findall(text)) >= _MIN_UNSPACED_CHARACTERS:
        return True
    words = _WORD.findall(text)
    return len(words) >= _MIN_FOREIGN_WORDS and not all(word[0].isupper() for word in words)


def _is_english_sentence(text: str) -> bool:
    words = _WORD.findall(text)
    if len(words) < 2:
        return False
    is_terminated = bool(_FINAL_PUNCTUATION.search(text))
    if not is_terminated and (not words[0][0].isupper() or words[-1] in _NON_FINAL_WORDS):
        return False
    # The main clause follows a comma if a subordinate clause opens the sentence.
    is_subordinate = words[0].lower() in _SUBORDINATORS | {"to"} and not text.endswith("?")
    clauses = [_WORD.findall(part) for part in text.split(", ")[1:]] if is_subordinate else [words]
    return any(
        (is_terminated and _is_imperative(clause)) or _has_main_verb(clause, is_terminated) for clause in clauses
    )


def _is_imperative(words: list[str]) -> bool:
    if len(words) < 2:
        return False
    verb = words[0].lower()
    if verb in _CLOSED_CLASS_WORDS or verb.endswith(("ing", "ed")) or verb[0].isdigit():
        return False
    return verb in _IMPERATIVE_VERBS or words[1] in _DETERMINERS | _OBJECT_PRONOUNS


def _has_main_verb(words: list[str], is_terminated: bool) -> bool:
    """Return whether `words` have a finite verb beside that of each subordinate clause."""
    open_clause_count = 0
    follows_verb = False
    for index, (previous_word, word, next_word) in enumerate(zip(["", *words], words, [*words[1:], ""], strict=False)):
        open_clause_count += word in _SUBORDINATORS
        follows_plural_relative = previous_word in _RELATIVE_PRONOUNS and index > 1 and _is_plural(words[index - 2])
        # The verb of "glasses that give sight" has no inflection.
        follows_subject = previous_word.lower() in _SUBJECT_PRONOUNS or (
            follows_plural_relative and not _is_plural(word)
        )
        is_verb = _is_finite_verb(previous_word.lower(), word, next_word, follows_subject, is_terminated)
        if is_verb and (not follows_verb or word in _AUXILIARY_VERBS - {"have", "had"}):
            if not open_clause_count:
                return True
            open_clause_count -= 1
        follows_verb = is_verb
    return False


def _is_finite_verb(previous_word: str, word: str, next_word: str, follows_subject: bool, is_terminated: bool) -> bool:
    """Inflection alone is weak evidence, so it counts only before final punctuation (`is_terminated`)."""
    if _CONTRACTED_VERB.fullmatch(word):
        return True
    if not previous_word or not word.islower() or previous_word in _DETERMINERS | _PREPOSITIONS:
        return False
    if word in _AUXILIARY_VERBS:
        return True
    if word in _CLOSED_CLASS_WORDS or word.endswith("ing") or previous_word in _CONJUNCTIONS:
        return False
    is_inflected = word in _IRREGULAR_VERBS or bool(_INFLECTED_WORD.fullmatch(word))
    has_object = next_word in _DETERMINERS | _OBJECT_PRONOUNS or next_word[:1].isdigit()
    if follows_subject or (has_object and (is_inflected or is_terminated)):
        return True
    return is_terminated and _is_probable_verb(previous_word, word, next_word, is_inflected)


def _is_probable_verb(previous_word: str, word: str, next_word: str, is_inflected: bool) -> bool:
    """Return whether `word` agrees with `previous_word` as its subject: "gym shuts at", "owls nest on"."""
    if not is_inflected:
        return bool(next_word) and _is_plural(previous_word)
    if word.endswith("s"):
        is_count = previous_word[0].isdigit() or previous_word in ("two", "three", "four", "five", "several", "many")
        return word == "consists" or (not is_count and next_word not in ("", "of", "and", "or"))
    return next_word != "by" or word in _VERBS_OF_CHANGE


def _is_plural(word: str) -> bool:
    return word in _IRREGULAR_PLURALS or (word.endswith("s") and bool(_INFLECTED_WORD.fullmatch(word)))
