"""Scoring a reply against a reference that is one or more sentences, by the facts that it states."""

import re
from collections.abc import Sequence

from headwise.data.normalization import CHARACTER_OR_WORD
from headwise.measure.citations import strip_citations
from headwise.measure.clauses import (
    Clause,
    Term,
    parse_clause,
    parse_sentences,
    parse_yes_no,
    split_clauses,
    split_list_items,
)
from headwise.measure.contradictions import (
    denies_fact,
    has_competing_value,
    has_other_subject,
    is_context_copy,
    is_document_listing,
)
from headwise.measure.fact_selection import KeyFact
from headwise.measure.key_facts import Reference, parse_reference
from headwise.measure.squad import abstains

_OUTER_PUNCTUATION = re.compile(r"^[\"'“‘(*¿¡]+|[\"'”’)*.,;:!?。，、]+$")
_MAX_EXTRA_TOKENS = 6  # "two hundred and fifty" is one term
_MIN_RESTATEMENT_OVERLAP = 0.4


def find_key_facts(reference: str, question: str, context: str = "") -> tuple[str, ...]:
    """Return the spans of `reference` that answer `question`, in order: ("5 years",), ("pump", "glue").

    They are its new numbers and names, or else its new words that `context` has. A plain yes or no has none.
    """
    if abstains(reference):
        return ()
    parsed_reference = parse_reference(reference, question, context)
    spans = dict.fromkeys(_locate_fact(fact, parsed_reference) for fact in parsed_reference.facts)
    return tuple(span for span in spans if not any(f" {span} " in f" {other} " for other in spans if other != span))


def _locate_fact(fact: KeyFact, reference: Reference) -> str:
    """Return the shortest span of the fact's sentence that has its words, and what a number counts."""
    words = " ".join(term.word for term in fact.terms)
    if fact.kind == "number":
        number = fact.terms[0]
        for term in fact.sentence.terms[fact.end : fact.end + 1]:
            is_supported = all(f" {words} {term.word} " in sentence.words for sentence in reference.evidence[:1])
            if number.unit or (term.is_content and term.phrase_index == number.phrase_index and is_supported):
                words += f" {term.word}"
    text = fact.sentence.text
    tokens = list(CHARACTER_OR_WORD.finditer(text))
    for token_count in range(1, len(fact.terms) + _MAX_EXTRA_TOKENS):
        for first, last in zip(tokens, tokens[token_count - 1 :], strict=False):
            span = text[first.start() : last.end()]
            if f" {words} " in parse_clause(span, reference.language).words:
                return _OUTER_PUNCTUATION.sub("", span)
    return words


def states_reference(reply: str, reference: str, question: str, context: str = "") -> bool:
    """Return whether `reply` states the facts that `reference` adds to `question`, in any words or as a bare span.

    A reply is wrong if it denies them, gives a competing value, attributes them to another subject of `context`,
    abstains or copies `context`. Citations are ignored. If `reference` is an abstention, the reply must be one too.
    """
    parsed_reference = parse_reference(reference, question, context)
    language = parsed_reference.language
    sentences = parse_sentences(strip_citations(reply), language)
    if [sentence.words for sentence in sentences] == [sentence.words for sentence in parsed_reference.sentences]:
        return bool(sentences)
    if abstains(reply) or abstains(reference):
        return abstains(reply) and abstains(reference)
    statements = [sentence for sentence in sentences if not sentence.text.endswith(("?", "？"))]
    if not statements or is_context_copy(statements, parsed_reference) or is_document_listing(reply, context):
        return False
    clauses = [clause for sentence in statements for clause in split_clauses(sentence, language)]
    if parsed_reference.polarity is not None:
        return _states_polarity(clauses, parsed_reference)
    return _states_facts(clauses, parsed_reference)


def _states_polarity(clauses: Sequence[Clause], reference: Reference) -> bool:
    """Return whether `clauses` answer a yes/no question as `reference` does, and do not then contradict it."""
    explicit_polarity = parse_yes_no(clauses[0].text, reference.language)
    if explicit_polarity not in (None, reference.polarity):
        return False
    # Each claim has the negation that a correct restatement of it has.
    claims = [(sentence, sentence.is_negated) for sentence in (*reference.sentences, *reference.evidence)]
    claims.append((reference.question, not reference.polarity))
    own_clauses = [clause for clause in clauses if not has_other_subject(clause, reference)]
    overlap, agrees = max(
        (
            (_compute_overlap(clause, claim), clause.is_negated == is_negated)
            for clause in own_clauses
            for claim, is_negated in claims
        ),
        default=(0, False),
    )
    if overlap < _MIN_RESTATEMENT_OVERLAP:
        return explicit_polarity is not None
    values = [fact for fact in reference.facts if fact.kind != "words"]
    return agrees and not any(has_competing_value(own_clauses, fact, reference) for fact in values)


def _compute_overlap(first: Clause, second: Clause) -> float:
    """Return the Dice coefficient of the clauses' stems."""
    return 2 * len(first.stems & second.stems) / max(1, len(first.stems) + len(second.stems))


def _states_facts(clauses: Sequence[Clause], reference: Reference) -> bool:
    if not reference.facts:
        stems = frozenset().union(*(clause.stems for clause in clauses))
        is_negated = any(clause.is_negated for clause in clauses)
        return all(sentence.stems <= stems and sentence.is_negated == is_negated for sentence in reference.sentences)
    own_clauses = [clause for clause in clauses if not has_other_subject(clause, reference)]
    stated_terms = {
        term
        for fact in reference.facts
        for term in fact.terms
        if any(clause.contains(term) and not denies_fact(clause, fact, reference) for clause in own_clauses)
    }
    # A name's last word suffices, as a surname does.
    if any(fact.kind != "words" and fact.terms[-1] not in stated_terms for fact in reference.facts):
        return False
    if any(has_competing_value(own_clauses, fact, reference) for fact in reference.facts):
        return False
    return all(_states_words(sentence, stated_terms, reference) for sentence in reference.sentences)


def _states_words(sentence: Clause, stated_terms: set[Term], reference: Reference) -> bool:
    """Return whether `stated_terms` has half of the words that are facts of `sentence`.

    It must also have a word of each list item, and one that no sentence of the context has but the evidence.
    """
    facts = (fact for fact in reference.facts if fact.sentence is sentence and fact.kind == "words")
    terms = {term for fact in facts for term in fact.terms}
    distractors = [other for other in reference.context_sentences if other not in reference.evidence]
    required_groups = [set(filter(item.contains, terms)) for item in split_list_items(sentence, reference.language)]
    required_groups.append({term for term in terms if not any(term.stem in other.stems for other in distractors)})
    if any(group and group.isdisjoint(stated_terms) for group in required_groups):
        return False
    return 2 * len(terms & stated_terms) >= len(terms)
