"""Extracting the facts that a reference sentence adds to its question."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby

from headwise.measure.citations import strip_citations
from headwise.measure.clauses import Clause, parse_clause, parse_sentences, parse_yes_no
from headwise.measure.fact_selection import CALENDAR_WORDS, FactKind, KeyFact, select_asked_facts
from headwise.measure.languages import Language, detect_language

_QUESTION_WORD = re.compile(r"\b(?:whats?|which|who|whom|whose|where|when|why|how|tell|explain)\b")
_AUXILIARY_OPENING = re.compile(
    r"(?:^|[.,!?] )(?:is|are|am|was|were|do|does|did|can|could|will|would|should|may|must|has|have)(?:n['’]t)?\b"
)


@dataclass(frozen=True)
class Reference:
    """A parsed reference answer, with its question and context."""

    language: Language
    question: Clause
    sentences: tuple[Clause, ...]
    context_sentences: tuple[Clause, ...]
    evidence: tuple[Clause, ...]
    """The `context_sentences` that best support `sentences`."""
    facts: tuple[KeyFact, ...]
    """What a correct reply must state."""
    alternatives: frozenset[str]
    """The stems that the question offers as a choice: "Peru or Chile?"."""
    polarity: bool | None
    """The answer to a yes/no question; None for other questions."""

    @cached_property
    def context_stems(self) -> frozenset[str]:
        return frozenset().union(*(sentence.stems for sentence in self.context_sentences))

    @cached_property
    def topic_stems(self) -> frozenset[str]:
        """The stems of the question, the reference and its evidence."""
        return self.question.stems.union(*(sentence.stems for sentence in (*self.sentences, *self.evidence)))


@lru_cache(maxsize=1 << 10)
def parse_reference(reference: str, question: str, context: str) -> Reference:
    """Return the facts of `reference`. `context` may be empty."""
    reference = strip_citations(reference)
    language = detect_language(f"{question} {reference}")
    parsed_question = parse_clause(question, language)
    sentences = parse_sentences(reference, language)
    context_sentences = parse_sentences(strip_citations(context), language)
    alternatives = _find_alternatives(parsed_question, language)
    known_stems = Counter(term.stem for term in parsed_question.terms if term.stem not in alternatives)
    evidence: list[Clause] = []
    facts: list[KeyFact] = []
    for sentence in sentences:
        sentence_evidence = _find_evidence(sentence, parsed_question, context_sentences)
        sentence_facts = _select_facts(sentence, parsed_question, known_stems, sentence_evidence, language)
        is_supported = any(_is_supported(fact, sentence_evidence) for fact in sentence_facts)
        if is_supported or not facts or any(fact.kind == "number" for fact in sentence_facts):
            facts += sentence_facts
            evidence += sentence_evidence
    facts = _drop_greeting(facts, evidence)
    polarity = None if alternatives or not sentences else _find_polarity(sentences[0], parsed_question, language)
    return Reference(
        language, parsed_question, sentences, context_sentences, tuple(evidence), tuple(facts), alternatives, polarity
    )


def _drop_greeting(facts: list[KeyFact], evidence: Sequence[Clause]) -> list[KeyFact]:
    """Return the `facts` of the sentences that `evidence` supports; without any, of those with a number or a name."""
    sentences = {fact.sentence for fact in facts if fact.kind == "number" or _is_supported(fact, evidence)}
    sentences = sentences or {fact.sentence for fact in facts if fact.kind == "name"}
    return [fact for fact in facts if fact.sentence in sentences] or facts


def _find_alternatives(question: Clause, language: Language) -> frozenset[str]:
    terms = [term for term in question.terms if term.is_content or term.word in language.or_words]
    return frozenset(
        term.stem
        for before, conjunction, after in zip(terms, terms[1:], terms[2:], strict=False)
        if conjunction.word in language.or_words
        for term in (before, after)
    )


def _find_polarity(sentence: Clause, question: Clause, language: Language) -> bool | None:
    text = question.text.lower().strip()
    explicit_polarity = parse_yes_no(sentence.text, language)
    if explicit_polarity is not None or _QUESTION_WORD.search(text) or not _AUXILIARY_OPENING.search(text):
        return explicit_polarity
    # "Is it free?" "It costs $4." has a polarity that its words do not show.
    is_restatement = sentence.stems <= question.stems or (sentence.is_negated and sentence.stems & question.stems)
    return not sentence.is_negated if is_restatement else None


def _find_evidence(sentence: Clause, question: Clause, context_sentences: Sequence[Clause]) -> list[Clause]:
    """Return the one of `context_sentences` that best matches `sentence`, and any that adds its numbers or names."""
    new_values = {term.stem for term in sentence.terms if term.is_number or term.is_name} - question.stems

    def score_overlap(candidate: Clause) -> int:
        return sum(
            len(candidate.stems & stems) for stems in (sentence.stems, sentence.stems, new_values, question.stems)
        )

    evidence: list[Clause] = []
    for candidate in sorted(context_sentences, key=score_overlap, reverse=True):
        if not evidence or candidate.stems & new_values:
            evidence.append(candidate)
            new_values -= candidate.stems
    return evidence


def _is_supported(fact: KeyFact, evidence: Sequence[Clause]) -> bool:
    return any(sentence.contains(term) for sentence in evidence for term in fact.terms)


def _select_facts(
    sentence: Clause, question: Clause, known_stems: Counter[str], evidence: Sequence[Clause], language: Language
) -> list[KeyFact]:
    """Return the facts of `sentence` that `question` asks for. Words that `evidence` lacks are only phrasing."""
    facts = _list_facts(sentence, known_stems, evidence)
    supported_facts = [fact for fact in facts if _is_supported(fact, evidence)]
    if any(fact.kind != "words" for fact in supported_facts):
        facts = [fact for fact in facts if fact.kind == "number" or fact in supported_facts]
    elif supported_facts:
        facts = [fact for fact in facts if fact.kind != "words" or fact in supported_facts]
    return select_asked_facts(facts, question, language)


def _list_facts(sentence: Clause, known_stems: Counter[str], evidence: Sequence[Clause]) -> list[KeyFact]:
    """Return each number of `sentence` that the question lacks, and each run of new names or other content words."""
    stem_counts = Counter(term.stem for term in sentence.terms)
    evidence_terms = [term for clause in evidence for term in clause.terms]
    evidence_stems = {term.stem for term in evidence_terms}
    evidence_names = {term.stem for term in evidence_terms if term.is_name}

    def classify_term(index: int) -> tuple[FactKind | None, int]:
        """Return the kind of the term at `index`, and a key that differs between the runs of one kind."""
        term = sentence.terms[index]
        if term.is_number and stem_counts[term.stem] > known_stems[term.stem]:
            return "number", index
        if not term.is_content or term.stem in known_stems or (index and sentence.terms[index - 1].unit):
            return None, 0
        precedes_name = any(other.is_name and not other.phrase_index for other in sentence.terms[1:2])
        starts_with_name = term.stem in evidence_names or (
            precedes_name and (term.stem in evidence_stems or not evidence)
        )
        if term.is_name or (index == 0 and (starts_with_name or term.word in CALENDAR_WORDS)):
            return "name", term.phrase_index
        return "words", 2 * term.phrase_index + (term.stem in evidence_stems)

    runs = ((kind, list(indices)) for (kind, _), indices in groupby(range(len(sentence.terms)), classify_term))
    return [KeyFact(kind, sentence, indices[0], indices[-1] + 1) for kind, indices in runs if kind]
