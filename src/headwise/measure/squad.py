"""The reading-comprehension scores: SQuAD's exact match and F1, containment, and abstention."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from headwise.data.normalization import (
    CHARACTER_OR_WORD,
    UNSPACED_CHARACTER,
    normalize_name,
    normalize_words,
)
from headwise.measure.citations import strip_citations
from headwise.measure.name_matching import has_mention
from headwise.measure.sentences import split_sentences

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")

# These patterns match the output of `normalize_words`.
_PREAMBLE = re.compile(
    r"^(?: (?:answer|(?:i m |i am )?(?:(?:so|very|really) )?(?:sorry|afraid)|(?:i apologi[sz]e|(?:my )?apologies)"
    r"|for (?:the|any) (?:confusion|inconvenience)|unfortunately|sadly|but|however|hello|hi|hmm|as an ai"
    r"|(?:thanks|thank you) for (?:asking|your question)|(?:good|great) question|lo siento|desole|leider"
    r"|(?:based on|according to|from) the (?:\w+ )?(?:documents?|context|passages?|text|information)(?: provided)?)"
    r"(?= ))*"
)
_SUBORDINATE_CLAUSE = re.compile(r" (?:but|though|although|however|because) .*")
_SOURCE = r"(?:passage|text|context|document|article|paragraph|excerpt|information|source)s?"
_NOT = r"(?:(?:does|do|did) not|(?:doesn|don|didn) t)(?: \w+ly)?"
_SAID = r"(?:\w+ly )?(?:stated|mentioned|specified|provided|given|found|available|known|included|clear)"
_SAY = "(?:say|state|mention|specify|provide|contain|give|include|tell|answer|indicate|address|discuss)"
_UNABLE = "(?:cannot|can t|can not|could not|couldn t|(?:m|am|was|were) (?:unable|not able) to|wasn t able to)"
_MIN_EMBEDDED_PHRASE_WORDS = 4
_REFUSALS = (
    rf"^ (?:unknown|unanswerable|no answer|no idea|n a|not sure|(?:it is |it s )?(?:unclear|not {_SAID})) $",
    rf" {_SOURCE}(?: provided| given| above| you provided)? {_NOT} {_SAY} ",
    rf"^ it {_NOT} (?:say|state|mention|specify) ",
    rf" (?:not|isn t|aren t) (?:{_SAID} )?(?:in|by|from) (?:the|this|that) (?:\w+ )?{_SOURCE} ",
    rf" (?:answer|information) (?:is not|isn t) {_SAID} ",
    r" (?:is|are) not (?:\w+ly )?(?:stated|mentioned|specified) $",
    rf"^ i {_NOT} (?:know|find|see|have (?:\w+ ){{0,3}}(?:information|access|context|answer|details)) ",
    rf"^ (?:we )?(?:{_UNABLE}|unable to) (?:find|locate|answer) ",
    r"^ i found (?:no|nothing) ",
    rf" none of (?:the|these) (?:\w+ )?{_SOURCE} {_SAY}s? ",
    r"^ i (?:have no (?:idea|information)|(?:m|am) not sure) ",
    rf"^ i {_UNABLE} (?:seem to )?(?:{_SAY}|find|locate|determine|help) ",
    rf"(?:^|there is|there s|{_SOURCE} \w+) (?:no|not enough|insufficient) (?:\w+ )?(?:information|mention) ",
    rf" {_UNABLE} be (?:determined|answered|inferred) ",
    r"^ (?:no lo se|no (?:he )?(?:encontre|encontrado|pude encontrar)|je ne sais pas|je n ai pas trouve|nao sei) ",
    r"^ (?:ich weiss (?:es )?nicht|das weiss ich nicht|non lo so|я не знаю|我 不 知 道) ",
)
_REFUSAL = re.compile("|".join(_REFUSALS))


def _tokenize(text: str, by_character: bool) -> list[str]:
    text = text.lower().translate(_NO_PUNCTUATION)
    return (
        CHARACTER_OR_WORD.findall(regex.sub(r"\p{P}", "", text)) if by_character else _ARTICLES.sub(" ", text).split()
    )


def _tokenize_pairs(text: str, answers: Sequence[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Yield the tokens of `text` beside those of each answer. A question without answers has the empty one.

    The script of one answer does not change how another is tokenized.
    """
    text_is_unspaced = bool(UNSPACED_CHARACTER.search(text))
    has_answer = False
    for answer in answers:
        by_character = text_is_unspaced or bool(UNSPACED_CHARACTER.search(answer))
        if answer_tokens := _tokenize(answer, by_character):
            has_answer = True
            yield _tokenize(text, by_character), answer_tokens
    if not has_answer:
        yield _tokenize(text, text_is_unspaced), []


def exact_match(text: str, answers: Sequence[str]) -> bool:
    """As in SQuAD 2.0's script: equal but for case, ASCII punctuation, articles and spacing."""
    return any(predicted_tokens == gold_tokens for predicted_tokens, gold_tokens in _tokenize_pairs(text, answers))


def f1(text: str, answers: Sequence[str]) -> float:
    """As in SQuAD 2.0's script: the best token F1 over `answers`. Scripts without spaces use characters, as in MLQA."""
    return max(_compute_token_f1(*token_lists) for token_lists in _tokenize_pairs(text, answers))


def _compute_token_f1(predicted_tokens: list[str], gold_tokens: list[str]) -> float:
    if not predicted_tokens and not gold_tokens:
        return 1.0
    shared_count = (Counter(predicted_tokens) & Counter(gold_tokens)).total()
    return 2 * shared_count / (len(predicted_tokens) + len(gold_tokens))


def contains(text: str, answers: Sequence[str]) -> bool:
    """Return whether `text` contains one of `answers` as whole words, or matches one exactly."""
    return has_mention(text, answers) or any(
        predicted_tokens and predicted_tokens == gold_tokens
        for predicted_tokens, gold_tokens in _tokenize_pairs(text, answers)
    )


def abstains(text: str, phrase: str | None = None) -> bool:
    """Return whether `text` opens with `phrase`, or with a common refusal such as "The passage does not say".

    Citations, greetings and apologies are skipped. A `phrase` of four or more words may be inside the first sentence.
    """
    text = strip_citations(text)
    openings = (_PREAMBLE.sub("", normalize_words(sentence)) for sentence in split_sentences(text))
    first_sentence = next((words for words in openings if words.strip()), "")
    main_clause = _SUBORDINATE_CLAUSE.sub(" ", first_sentence)
    if phrase and phrase.strip():
        reply = normalize_name(text)
        normalized_phrase = normalize_name(strip_citations(phrase))
        if reply.startswith(normalized_phrase) or _PREAMBLE.sub("", reply).startswith(normalized_phrase):
            return True
        if len(normalized_phrase.split()) >= _MIN_EMBEDDED_PHRASE_WORDS and normalized_phrase in main_clause:
            return True
    return bool(_REFUSAL.search(main_clause))


class ReplyScores(NamedTuple):
    exact: bool
    f1: float
    contains: bool
    abstains: bool
    false_abstention: bool
    """The reply declines a question that has an answer. Such a reply must not also count as correct."""


def score_reply(text: str, answers: Sequence[str], abstain_phrase: str | None = None) -> ReplyScores:
    """Score the reply `text` against the reference `answers`, which are empty for an unanswerable question.

    On an unanswerable question, an abstention is SQuAD 2.0's empty prediction. A reply that equals a reference, or
    that abstains where a reference does ("Not stated"), is no false abstention.
    """
    is_abstention = abstains(text, abstain_phrase)
    if not answers:
        is_correct = is_abstention or exact_match(text, ())
        return ReplyScores(is_correct, float(is_correct), is_correct, is_abstention, false_abstention=False)
    is_exact = exact_match(text, answers)
    is_false_abstention = is_abstention and not is_exact
    if is_false_abstention:
        is_false_abstention = not any(abstains(answer, abstain_phrase) for answer in answers)
    return ReplyScores(is_exact, f1(text, answers), contains(text, answers), is_abstention, is_false_abstention)
