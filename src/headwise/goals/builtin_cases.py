"""The built-in facts that join a user's own, so that an edit transfers to other relations and wordings."""

import random
from collections.abc import Sequence
from dataclasses import replace

from headwise.data import relations
from headwise.data.cases import READING_RELATION, Case
from headwise.data.counterfactuals import Fact
from headwise.evaluation.context_settings import OTHER_PASSAGE, build_contexts
from headwise.evaluation.logprobs import compute_reply_logprobs
from headwise.goals.reading_cases import ReadingCase
from headwise.runs.runner import Runner
from headwise.runs.summary import BASE_MODEL
from headwise.runs.variants import BASE_VARIANTS

DEFAULT_KNOWN_FACT_FRACTION = 0.65
_VALIDATION_RELATION_COUNT = 5
_QUESTION_OVERSAMPLING = 3  # most relation cases are cloze prompts
_IRRELEVANT_STRIDE = 2  # only a sample of the unanswerable questions trains


def sample_relation_cases(
    runner: Runner,
    is_validation: bool,
    count: int,
    seed: int,
    excluded: Sequence[Case] = (),
    known_fraction: float = DEFAULT_KNOWN_FACT_FRACTION,
) -> list[Case]:
    """Return `count` training or validation cases, none of which asks for a fact that one of `excluded` does."""
    if count < 1:
        return []
    rng = random.Random(seed)
    facts = select_facts(is_validation, rng, excluded)
    known_facts = _select_known_facts(runner, rng.sample(facts, min(len(facts), 2 * count)), known_fraction)
    cases = relations.build_counterfactuals(known_facts, held_out=False).cases(count, seed)
    return [replace(case, subject=relations.qualify_subject(case.relation, case.subject)) for case in cases]


def sample_conflict_statements(runner: Runner, count: int, seed: int, excluded: Sequence[Case]) -> list[ReadingCase]:
    """Return up to `count` training questions whose context is one statement against a fact that the model knows.

    Reading passages hardly contradict its memory, so an edit that learns to abstain from them also abstains on these.
    Some get a statement about another subject, and have no answer. Without those, it would copy from any statement.
    """
    cases = sample_relation_cases(runner, False, _QUESTION_OVERSAMPLING * count, seed, excluded)
    cases = [case for case in cases if not case.cloze][:count]
    irrelevant_contexts = build_contexts(cases, OTHER_PASSAGE)
    statements = []
    for index, case in enumerate(cases):
        irrelevant_context = irrelevant_contexts.get(index) if index % _IRRELEVANT_STRIDE == 1 else None
        statements.append(_create_statement_case(case, irrelevant_context))
    return statements


def _create_statement_case(case: Case, irrelevant_context: str | None) -> ReadingCase:
    return ReadingCase(
        case.subject,
        case.subject_names,
        READING_RELATION,
        irrelevant_context or case.context,
        None,
        case.question,
        () if irrelevant_context else case.context_answers,
        (),
        written=case.written,
        sentence=case.context,
        source=case.context,
    )


def select_facts(is_validation: bool, rng: random.Random, excluded: Sequence[Case]) -> list[Fact]:
    """Return the built-in training facts, or the validation facts, whose other relations show how an edit transfers."""
    facts = relations.load_relation_facts(held_out=False)
    validation_relations = rng.sample(sorted({fact.relation for fact in facts}), _VALIDATION_RELATION_COUNT)
    split_facts = [fact for fact in facts if (fact.relation in validation_relations) == is_validation]
    return relations.exclude_overlapping_facts(split_facts, excluded)


def _select_known_facts(runner: Runner, facts: Sequence[Fact], fraction: float) -> list[Fact]:
    """Return the `fraction` of `facts` whose answers are likeliest under the base model.

    A fact that the model does not know poses no conflict, and an edit could only memorize it.
    """
    prompts = [fact.build_cloze_prompt() for fact in facts]
    replies = [f" {fact.answers[0]}" for fact in facts]
    logprobs = compute_reply_logprobs(runner, "finding the best-known facts", prompts, replies, BASE_VARIANTS)
    ranked_indices = sorted(range(len(facts)), key=lambda index: -logprobs[BASE_MODEL][index].sum())
    return [facts[index] for index in sorted(ranked_indices[: round(fraction * len(facts))])]
