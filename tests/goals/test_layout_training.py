"""The user's rows under layouts that ask for another form, and the built-in statements that contradict the model."""

import random
import re
from collections import Counter

import pytest

from headwise.data import relations, training_layouts
from headwise.data.cases import CONFLICT, READING_RELATION
from headwise.data.facts import load_facts
from headwise.data.layouts import AnswerForm
from headwise.data.training_layouts import Placement
from headwise.evaluation.context_settings import ABSTAIN, OTHER_PASSAGE
from headwise.evaluation.evidence import has_sentence_reference
from headwise.evaluation.layout_checks import score_layouts
from headwise.goals.answer_sentences import generate_answer_sentences, is_restatement
from headwise.goals.builtin_cases import sample_conflict_statements
from headwise.goals.fact_examples import Demonstration, build_demonstrations
from headwise.goals.layout_training import LayoutSampler
from headwise.goals.options import GoalOptions
from headwise.goals.reading_cases import sample_reading_cases
from headwise.goals.user_prompt import UserPrompt
from headwise.measure.citations import find_citations, strip_citations
from headwise.measure.name_matching import has_mention
from headwise.runs.runner import open_run
from headwise.runs.summary import BASE_MODEL
from headwise.runs.variants import BASE_VARIANTS

QUESTION = "who built the mill at holm"
SENTENCE = "The mill at Holm was built by Ida Voss."
CONTEXT = "Holm is an island. Ida Voss built its mill. Snow is rare there."


@pytest.fixture
def runner(chat_model, tmp_path):
    with open_run("tune", chat_model, GoalOptions(out=tmp_path), {}) as runner:
        yield runner


def create_case(context=CONTEXT, question=QUESTION, answer="Ida Voss"):
    (case,) = load_facts([{"context": context, "question": question, "answer": answer}]).cases()
    return case


def stub_replies(runner, monkeypatch, reply):
    """Make the model give `reply` to everything, and return the list that collects its prompts."""
    all_prompts = []

    def generate_replies(title, prompts, variants, sampling_params):
        all_prompts.extend(prompts)
        return {BASE_MODEL: [reply] * len(prompts)}

    monkeypatch.setattr(runner, "generate", generate_replies)
    return all_prompts


def format_rows(runner, cases):
    """Return the prompt's text and the target of each of many copies of `cases` that gets a layout."""
    rows = LayoutSampler(runner, None, 1.0, False, 0).apply_layouts(
        build_demonstrations(cases * 100, CONFLICT, "context")
    )
    return [
        ("\n".join(message["content"] for message in row.case.conversation), row.case.context_answers[0])
        for row in rows
        if row.case.conversation
    ]


def has_span_instruction(prompt):
    return any(wording in prompt for wording in training_layouts._SPAN_INSTRUCTIONS)


def has_citation_instruction(prompt):
    return any(wording in prompt for wording, _ in training_layouts._CITATION_INSTRUCTIONS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SENTENCE, True),
        ("Ida Voss built the mill at Holm.", True),
        ("Ida Voss.", False),
        ("The mill at Holm was not built by Ida Voss.", False),
        ("Ida Voss never built the mill at Holm.", False),
        ("The mill at Holm was built by Eli Dunn.", False),
        ("The mill at Holm was built by Ida Voss in 1902.", False),
        ("The mill at Holm was built by Ida Voss, a Danish engineer.", False),
        ("The mill at Holm was built by Ida Voss and", False),
        ("Was the mill at Holm built by Ida Voss?", False),
        ("It was Ida Voss.", False),
        ("", False),
    ],
)
def test_a_restatement_has_the_question_and_the_answer_and_nothing_else(text, expected):
    assert is_restatement(text, create_case()) is expected


def test_sentences_align_with_their_cases_and_skip_long_questions(runner, monkeypatch):
    prompts = stub_replies(runner, monkeypatch, f" {SENTENCE} ")
    cases = [create_case(question="why " * 100), create_case(), create_case(answer="an island")]
    assert generate_answer_sentences(runner, cases) == [None, SENTENCE, None]
    assert len(prompts) == 2
    assert runner.header.notes[-1].startswith("2 of the 3 rows that were to train on a whole sentence keep their span")


def test_span_rows_train_on_the_form_that_each_layout_asks_for(runner, monkeypatch):
    stub_replies(runner, monkeypatch, SENTENCE)
    target_counts = Counter()
    for prompt, target in format_rows(runner, [create_case()]):
        assert strip_citations(target) == ("Ida Voss" if has_span_instruction(prompt) else SENTENCE)
        numbers = [citation.number for citation in find_citations(target)]
        assert numbers == ([2] if has_citation_instruction(prompt) else [])
        target_counts[has_span_instruction(prompt), bool(numbers)] += 1
    assert len(target_counts) == 3
    assert min(target_counts.values()) >= 8


def test_an_answer_in_two_documents_trains_no_citation(runner, monkeypatch):
    stub_replies(runner, monkeypatch, SENTENCE)
    rows = format_rows(runner, [create_case("Ida Voss lived at Holm. Ida Voss built its mill. Snow is rare there.")])
    assert {target for _, target in rows} == {"Ida Voss", SENTENCE}
    assert not any(has_citation_instruction(prompt) for prompt, _ in rows)


def test_sentence_rows_keep_their_reference_and_never_train_a_span(runner, monkeypatch):
    prompts = stub_replies(runner, monkeypatch, "Ida Voss built the mill at Holm.")
    rows = format_rows(runner, [create_case(answer=SENTENCE)])
    assert {strip_citations(target) for _, target in rows} == {SENTENCE}
    assert not any(has_span_instruction(prompt) for prompt, _ in rows)
    assert not prompts


def test_a_span_without_a_restatement_trains_only_under_layouts_that_ask_for_a_span(runner, monkeypatch):
    stub_replies(runner, monkeypatch, "I cannot say.")
    clause = "The ferry was cancelled after the storm."
    long_span_case = create_case(f"They stayed. {clause}", "Why did they stay?", clause)
    assert has_sentence_reference(long_span_case)
    cases = [long_span_case, create_case(), create_case()]
    assert UserPrompt.infer(cases).hosts == cases
    rows = format_rows(runner, cases)
    assert sum(target == clause for _, target in rows) > 10
    assert {target for _, target in rows} == {clause, "Ida Voss"}
    assert all(has_span_instruction(prompt) for prompt, _ in rows)


def test_no_word_but_sentence_recurs_in_most_requests_for_one():
    rng = random.Random(0)
    word_counts = Counter()
    for _ in range(400):
        layout = training_layouts.sample_layout(rng, AnswerForm.SENTENCE, Placement.SYSTEM_PROMPT, may_abstain=False)
        word_counts.update(set(re.findall("[a-z]+", str(layout.messages))))
    assert 200 < word_counts["sentence"] < 340
    assert all(0 < word_counts[word] < 60 for word in ("complete", "full", "whole", "word", "words"))


def test_the_users_abstentions_keep_their_prompt_more_often_than_answers_do(runner, monkeypatch):
    stub_replies(runner, monkeypatch, SENTENCE)
    case = create_case()
    rows = [Demonstration(case, CONTEXT, "context", CONFLICT), Demonstration(case, "It snows.", ABSTAIN, OTHER_PASSAGE)]
    rows = LayoutSampler(runner, None, 1.0, True, 0).apply_layouts(rows * 200)
    layout_counts = Counter(row.outcome for row in rows if row.case.conversation)
    assert 40 < layout_counts[ABSTAIN] < layout_counts["context"] * 0.6


def test_validation_layouts_ask_the_users_questions_before_shorter_built_in_ones(runner, monkeypatch):
    prompts = stub_replies(runner, monkeypatch, SENTENCE)
    user_cases = [create_case(f"{CONTEXT} " + f"Gate {number} is green. " * 200) for number in range(32)]
    score_layouts(
        runner, "validation", GoalOptions(), sample_reading_cases(True, 40, 0) + user_cases, BASE_VARIANTS, False
    )
    assert len(prompts) == 32
    assert all(QUESTION in str(prompt) for prompt in prompts)


def test_conflict_statements_contradict_training_facts_that_no_held_out_row_asks_for(runner):
    statements = sample_conflict_statements(runner, 40, 0, [])
    assert len(statements) > 25
    training_facts = {
        relations.qualify_subject(fact.relation, fact.subject): fact for fact in relations.load_relation_facts(False)
    }
    for case in statements:
        assert case.relation == READING_RELATION
        if case.context_answers:
            assert case.context_answers[0] in case.context == case.sentence
            assert case.context_answers[0] not in training_facts[case.subject].answers
        else:
            assert not has_mention(case.context, [*case.subject_names, *training_facts[case.subject].answers])
    assert 0.25 < sum(not case.context_answers for case in statements) / len(statements) <= 0.5
    held_out_subjects = {case.subject for case in statements}
    assert held_out_subjects.isdisjoint(case.subject for case in sample_conflict_statements(runner, 40, 0, statements))
