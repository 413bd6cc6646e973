"""Detecting why a reply that has a reference's facts is still wrong: denial, hedging, another subject, a copy."""

from collections.abc import Sequence, Set
from itertools import pairwise

from headwise.measure.clauses import Clause, Term, split_clauses
from headwise.measure.fact_selection import KeyFact
from headwise.measure.key_facts import Reference
from headwise.measure.languages import Language
from headwise.measure.numbered_documents import find_numbered_documents

_MIN_COPIED_WORDS = 3
_MAX_COPIED_SENTENCES = 1


def is_context_copy(sentences: Sequence[Clause], reference: Reference) -> bool:
    """Return whether `sentences` repeat all of the context, or several of its sentences that are not evidence."""
    reply_words = f" {' '.join(sentence.words.strip() for sentence in sentences)} "
    relevant_sentences = {sentence.words for sentence in (*reference.evidence, *reference.sentences)}
    unrelated_sentences = {
        sentence.words for sentence in reference.context_sentences if len(sentence.terms) >= _MIN_COPIED_WORDS
    } - relevant_sentences
    copied_count = sum(words in reply_words for words in unrelated_sentences)
    if copied_count > _MAX_COPIED_SENTENCES:
        return True
    has_copied_evidence = all(sentence.words in reply_words for sentence in reference.evidence)
    return has_copied_evidence and 0 < copied_count == len(unrelated_sentences)


def is_document_listing(reply: str, context: str) -> bool:
    """Return whether `reply` repeats several numbered documents of `context` with their numbers, even if truncated."""
    reply_ranges = find_numbered_documents(reply)
    if len(reply_ranges) < 2:
        return False
    documents = {number: context[start:end] for number, (start, end) in find_numbered_documents(context).items()}
    return all(documents.get(number, "").startswith(reply[start:end]) for number, (start, end) in reply_ranges.items())


def denies_fact(clause: Clause, fact: KeyFact, reference: Reference) -> bool:
    """Return whether the negation of `clause` is the opposite of that with which the reference states `fact`."""
    sources = [
        source
        for sentence in (fact.sentence, *reference.evidence)
        for source in split_clauses(sentence, reference.language)
        if source.contains(fact.terms[-1])
    ]
    if any(source.is_negated == clause.is_negated for source in sources):
        return False
    if clause.is_negated:
        return not reference.question.is_negated
    # "Closed on Mondays" agrees with "not open on Mondays", and "open on Mondays" does not.
    return any(_find_negated_stem(source, reference.language) in clause.stems for source in sources)


def _find_negated_stem(clause: Clause, language: Language) -> str | None:
    """Return the stem of the first content word after the negation in `clause`."""
    is_after_negation = False
    for term in clause.terms:
        if is_after_negation and term.is_content:
            return term.stem
        is_after_negation |= term.word in language.negations
    return None


def has_other_subject(clause: Clause, reference: Reference) -> bool:
    """Return whether `clause` is about a context sentence other than the evidence, apart from facts and numbers."""
    evidence_stems = frozenset().union(*(sentence.stems for sentence in reference.evidence))
    if evidence_stems & reference.question.stems <= clause.stems:
        return False
    number_stems = {term.stem for term in clause.terms if term.is_number}
    stems = clause.stems - number_stems - {term.stem for fact in reference.facts for term in fact.terms}
    own_overlap = len(stems & evidence_stems)
    return any(
        len(stems & sentence.stems) > own_overlap and stems & sentence.stems - reference.topic_stems
        for sentence in reference.context_sentences
    )


def has_competing_value(clauses: Sequence[Clause], fact: KeyFact, reference: Reference) -> bool:
    """Return whether one of `clauses` offers a value beside `fact`, or instead of it, that the reference lacks."""
    for clause in clauses:
        if clause.is_negated and not fact.sentence.is_negated:
            continue
        values = {term for term in clause.terms if _is_new_value(term, fact, reference)}
        unsupported_values = {term for term in values if not any(other.contains(term) for other in reference.evidence)}
        if _has_alternative(clause, values, unsupported_values, fact, reference):
            return True
        if _has_substitute(clause, unsupported_values, fact, reference):
            return True
    return False


def _is_new_value(term: Term, fact: KeyFact, reference: Reference) -> bool:
    """Return whether `term` is of the kind of `fact`, and neither in the reference nor a premise of the question."""
    if not term.is_content or any(sentence.contains(term) for sentence in reference.sentences):
        return False
    if reference.question.contains(term):
        return term.stem in reference.alternatives
    if fact.kind == "number":
        return term.is_number and (not term.unit or term.dimension == fact.terms[0].dimension)
    return not term.is_number


def _is_comparable(term: Term, fact: KeyFact) -> bool:
    """Return whether the new value `term` is a number, or a name as `fact` is."""
    return term.is_number or (term.is_name and fact.kind == "name")


def _has_alternative(
    clause: Clause, values: Set[Term], unsupported_values: Set[Term], fact: KeyFact, reference: Reference
) -> bool:
    """Return whether "or" joins one of `values` to `fact`, or "and" a number or name of `unsupported_values`."""
    or_words = reference.language.or_words
    conjunctions = or_words | reference.language.and_words
    has_fact = clause.contains(fact.terms[-1])
    terms = [term for term in clause.terms if term.word in conjunctions or (term.is_content and not term.is_unit)]
    for before, conjunction, after in zip(terms, terms[1:], terms[2:], strict=False):
        if conjunction.word not in conjunctions:
            continue
        is_or = conjunction.word in or_words
        for term, other in ((before, after), (after, before)):
            if term in (values if is_or else unsupported_values) and has_fact and _is_comparable(term, fact):
                return True
            if is_or and term in values and any(map(other.matches, fact.terms)):
                return True
    return False


def _has_substitute(clause: Clause, values: Set[Term], fact: KeyFact, reference: Reference) -> bool:
    """Return whether one of `values` has the role of `fact` in `clause`, or replaces one of its words: "green bin"."""
    has_fact = clause.contains(fact.terms[-1])
    if any(term.unit for term in values):
        return has_fact or not clause.stems.isdisjoint(reference.question.stems) or _is_restatement(clause, reference)
    if not has_fact:
        return any(_is_comparable(term, fact) for term in values) and _is_restatement(clause, reference)
    head_terms = [second for first, second in pairwise(fact.terms) if not clause.contains(first)]
    return any(
        term.is_name or not reference.context_sentences or term.stem in reference.context_stems
        for term, next_term in pairwise(clause.terms)
        if term in values and any(map(next_term.matches, head_terms))
    )


def _is_restatement(clause: Clause, reference: Reference) -> bool:
    """Return whether `clause` has words of the reference, question or evidence, and otherwise only values."""
    stems = {term.stem for term in clause.terms if term.is_content and not (term.is_name or term.is_number)}
    return bool(stems) and stems <= reference.topic_stems
