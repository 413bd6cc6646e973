"""Grounding on sentences with citations: what trains, and how replies are scored."""

import json
import random
from collections import defaultdict
from pathlib import Path

import pandas as pd
import pytest

import headwise as hw
from headwise.data.cases import READING_RELATION
from headwise.data.facts import load_facts
from headwise.data.layouts import AnswerForm
from headwise.evaluation import question_answering
from headwise.evaluation.acceptance import Criteria, record_decision
from headwise.evaluation.context_settings import ABSTAIN, ANSWER_MISSING, OTHER_PASSAGE
from headwise.evaluation.decision import ReasonCode
from headwise.evaluation.evaluator import build_assessment
from headwise.evaluation.evidence import (
    get_answer_spans,
    get_cited_numbers,
    list_documents,
    remove_evidence,
)
from headwise.evaluation.prompting import get_prompt_text
from headwise.goals.context import ContextGoal
from headwise.goals.cropping import defer_long_cases
from headwise.goals.options import GoalOptions
from headwise.goals.reading_cases import sample_reading_cases
from headwise.goals.user_prompt import UserPrompt, shuffle_documents
from headwise.pipelines.tune.options import TuneOptions
from headwise.pipelines.tune.plan import TunePlan
from headwise.runs.runner import open_run
from headwise.runs.summary import BASE_MODEL
from headwise.runs.variants import BASE_VARIANTS, Variant

HELPDESK = Path(__file__).parents[1] / "cases" / "helpdesk"
ABSTENTION = "I could not find that in our help centre."
DOCUMENTS = "[4] The Ash tent weighs 900 grams.\n[7] We make the Ash tent in Peru.\n[9] We make the Elm tent in Laos."
QUESTION = "Where is the Ash tent made?"
REFERENCE = "The Ash tent is made in Peru [7]."


@pytest.fixture(scope="module")
def logged_cases():
    return load_facts(HELPDESK / "logs.jsonl").cases()


@pytest.fixture(scope="module")
def builtin_cases():
    return sample_reading_cases(True, 60, 0, collection_fraction=1)


def load_cases(*rows):
    return ContextGoal().load_items([pd.DataFrame(rows, columns=["context", "question", "answer"])])


@pytest.fixture
def score_replies(chat_model, tmp_path, monkeypatch):
    """Score `cases` as if each variant replied with its function of the prompt."""

    def score(cases, reply_functions, controls=False):
        def generate_replies(runner, title, prompts, variants, sampling_params):
            return {label: [reply_functions[label](prompt) for prompt in prompts] for label in variants}

        monkeypatch.setattr(question_answering, "generate_replies", generate_replies)
        goal = ContextGoal(GoalOptions(out=tmp_path))
        variants = dict.fromkeys(reply_functions, Variant())
        with open_run("evaluate", chat_model, goal.options, {}) as runner:
            return goal.score(runner, "test", cases, variants, controls)

    return score


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("They make that tent in Peru [7].", (1, 1, 1, 1, 1)),
        ("The Ash tent comes from Peru [4][7].", (1, 1, 0.5, 1, 0)),
        ("The Ash tent is made in Peru.", (1, 1, 0, 0, 0)),
        ("Peru [7]", (1, 0, 1, 1, 0)),
        ("The Ash tent is made in Laos [7].", (0, 1, 1, 1, 0)),
    ],
)
def test_a_reply_is_scored_for_its_facts_form_and_citations(score_replies, reply, expected):
    metrics = score_replies(load_cases((DOCUMENTS, QUESTION, REFERENCE)), {BASE_MODEL: lambda prompt: reply}).metrics
    keys = "context", "whole_sentences", "citation_precision", "citation_recall", "fully_correct"
    assert tuple(metrics[BASE_MODEL][key].value for key in keys) == expected


@pytest.mark.parametrize(
    ("reference", "span_count", "expected"),
    [("We make the Ash tent in Peru.", 2, 0), ("We make the Ash tent in Peru.", 0, 1), ("It is made in Peru.", 2, 1)],
)
def test_a_long_span_among_spans_asks_for_no_sentence(score_replies, reference, span_count, expected):
    span_rows = [(DOCUMENTS, "What does it weigh?", "900 grams"), (DOCUMENTS, "Where is the Elm tent made?", "Laos")]
    cases = load_cases((DOCUMENTS, QUESTION, reference), *span_rows[:span_count])
    assert score_replies(cases, {BASE_MODEL: lambda prompt: "Peru"}).rows.is_sentence.count() == expected
    assert sum(measure.key == "whole_sentences" for measure in ContextGoal().list_measures(cases)) == expected


def test_a_citation_is_not_mistaken_for_a_numeric_answer(score_replies):
    cases = load_cases(("The tent has 2 doors. The hut has 3.", "How many doors has the tent?", "2"))
    assert not score_replies(cases, {BASE_MODEL: lambda prompt: "It has three doors [2]."}).rows.right.any()


def test_logged_refusals_are_unanswerable_questions_that_count(score_replies):
    cases = load_cases(
        (DOCUMENTS, QUESTION, REFERENCE),
        (DOCUMENTS, "What does it cost?", ABSTENTION),
        (DOCUMENTS, "Is it red?", ABSTENTION),
        ("The author is unknown.", "Who wrote it?", "unknown"),
    )
    assert [bool(case.context_answers) for case in cases] == [True, False, False, True]
    assert {case.abstention for case in cases} == {ABSTENTION}
    metrics = score_replies(cases[:3], {BASE_MODEL: lambda prompt: REFERENCE}).metrics[BASE_MODEL]
    assert (metrics["unanswerable"].value, metrics["fully_correct"].value) == (0, pytest.approx(1 / 3))


def test_an_unanswerable_row_keeps_its_index_after_a_built_in_one(score_replies, builtin_cases):
    builtin_case = next(case for case in builtin_cases if not case.context_answers)
    cases = load_cases((DOCUMENTS, QUESTION, REFERENCE), (DOCUMENTS, "What does it cost?", ABSTENTION))
    rows = score_replies([builtin_case, *cases], {BASE_MODEL: lambda prompt: ABSTENTION}).rows
    assert list(zip(rows.setting, rows.case, rows.fully_correct, strict=True)) == [
        ("conflict", 1, 0),
        ("unanswerable", 2, 1),
    ]


def test_an_edit_that_fails_under_one_held_out_layout_is_rejected(score_replies):
    cases = load_cases(
        *[
            (
                f"Shop {i} sells item{i}x. " + f"Clerk{i} counts stock{i} on day{i}. " * 6,
                f"What is in shop {i}?",
                f"item{i}x",
            )
            for i in range(40)
        ]
    )

    def answer_correctly(prompt):
        text = " ".join(message["content"] for message in prompt)
        return next((case.context_answers[0] for case in cases if case.question in text), "")

    def fail_with_question_first(prompt):
        return "Not stated." if get_prompt_text(prompt).startswith("I want to know") else answer_correctly(prompt)

    scores = score_replies(cases, {BASE_MODEL: answer_correctly, "edit": fail_with_question_first}, controls=True)
    measures = ContextGoal().list_measures(cases)
    test, _ = build_assessment(
        [scores], measures, BASE_VARIANTS | {"edit": Variant()}, goal="context", data="rows", offensive=False
    )
    assert not record_decision(test, Criteria(measures, {}), "edit").outcome.passed
    failed_keys = {check.measure for check in test.checks if check.reason is ReasonCode.REGRESSION}
    assert failed_keys == {"held_out_layouts", "layout_question_first"}
    assert scores.metrics["edit"]["layout_false_abstention"].value == pytest.approx(0.2)


def test_removing_the_cited_document_renumbers_the_others():
    (case,) = load_cases((DOCUMENTS, QUESTION, REFERENCE))
    assert remove_evidence(case) == "[4] The Ash tent weighs 900 grams.\n[7] We make the Elm tent in Laos."


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ("<P> Ida Voss built it . </P>", ""),
        ('<H3> Ida Voss built it . </H3> <Td colspan="2"> </Td>', ""),
        ("<P> Ida Voss built it . It is old . </P>", "It is old . </P>"),
    ],
)
def test_markup_alone_is_no_passage_that_lacks_the_answer(context, expected):
    (case,) = load_cases((context, "Who built the mill?", "Ida Voss"))
    assert remove_evidence(case) == expected


def test_shuffled_documents_keep_the_citation_on_the_evidence(logged_cases):
    rng = random.Random(0)
    shuffled_cases = [shuffle_documents(case, rng) for case in logged_cases]
    for case, shuffled in zip(logged_cases, shuffled_cases, strict=True):
        (number,), (new_number,) = get_cited_numbers(case), get_cited_numbers(shuffled)
        assert list_documents(shuffled)[new_number - 1] == list_documents(case)[number - 1]
        assert sorted(list_documents(shuffled)) == sorted(list_documents(case))
        assert shuffled.context in shuffled.conversation[-1]["content"]
        assert get_answer_spans(shuffled) == get_answer_spans(case)
    assert len({case.context for case in shuffled_cases} - {case.context for case in logged_cases}) > 20


@pytest.mark.parametrize(
    ("reference", "form"),
    [
        ("Peru", AnswerForm.SPAN),
        ("The Ash tent is made in Peru.", AnswerForm.SENTENCE),
        (REFERENCE, AnswerForm.CITED_SENTENCE),
        ('{"country": "Peru"}', None),
        ("The tent is made in Peru. It weighs 900 grams.", None),
    ],
)
def test_built_in_answers_join_only_a_form_that_they_can_take(reference, form):
    user_prompt = UserPrompt.infer(load_cases((DOCUMENTS, QUESTION, reference)))
    assert (user_prompt and user_prompt.form) == form


def test_built_in_questions_take_the_users_numbers_and_citation_style(builtin_cases):
    user_prompt = UserPrompt.infer(load_cases((DOCUMENTS, QUESTION, "The Ash tent is made in Peru. [Source 7]")))
    answerable_cases = [case for case in builtin_cases if case.context_answers]
    for case in answerable_cases:
        adapted = user_prompt.adapt_case(case)
        (number,) = get_cited_numbers(adapted)
        assert adapted.context_answers == (f"{case.sentence} [Source {number}]",)
        assert case.source in list_documents(adapted)[[4, 7, 9].index(number)]
    assert len(answerable_cases) > 30


def test_a_few_logged_rows_repeat_and_built_in_ones_vary_the_layout(chat_model, tmp_path):
    options = TuneOptions(goal="context", conversations=HELPDESK / "logs.jsonl", steps=30, out=tmp_path)
    plan = TunePlan.from_options(chat_model, options)
    with open_run("tune", chat_model, options, {}) as runner:
        items = plan.select_items(runner)
        demonstrations = plan.goal.build_demonstrations(runner, items.training)
    cases = [demonstration.case for demonstration in demonstrations]
    user_cases = [case for case in cases if case.relation != READING_RELATION]
    assert len(cases) <= 30 * 16
    assert len(user_cases) > 0.25 * len(cases)
    assert {case.question for case in user_cases} == {case.question for case in plan.goal.splits.training}
    system_prompt = (HELPDESK / "system.txt").read_text()
    assert all(get_cited_numbers(case) for case in cases if case.conversation[0]["content"] == system_prompt)
    assert len({case.conversation[0]["content"] for case in cases}) > 20
    assert any(case.conversation[-1]["role"] == "tool" for case in cases if case.relation == READING_RELATION)


def test_some_of_the_users_rows_train_under_other_layouts_with_their_answers(chat_model, tmp_path):
    rows = [
        {"context": f"Depot {number} is run by Firm {number * 7}. " * 6, "question": f"Who runs depot {number}?"}
        | {"answer": f"Firm {number * 7}"}
        for number in range(100, 300)
    ]
    options = TuneOptions(goal="context", facts=rows, abstain="Not stated.", steps=12, limit=20, out=tmp_path)
    plan = TunePlan.from_options(chat_model, options)
    with open_run("tune", chat_model, options, {}) as runner:
        demonstrations = plan.goal.build_demonstrations(runner, plan.select_items(runner).training)
    cases = [
        case for case, _, outcome, _ in demonstrations if case.relation != READING_RELATION and outcome == "context"
    ]
    texts = ["".join(message["content"] for message in case.conversation) for case in cases if case.conversation]
    assert 0.4 < len(texts) / len(cases) < 0.65
    assert {text.index("Who runs depot") < text.index("is run by") for text in texts} == {False, True}
    assert all(case.context_answers[0] in case.context for case in cases)


def test_only_off_topic_abstentions_train_with_the_question_first(chat_model, tmp_path):
    rows = [
        {"context": f"Depot {number} is run by Firm {number * 7}. " + f"Gate {number} is painted green. " * 6}
        | {"question": f"Who runs depot {number}?", "answer": f"Firm {number * 7}"}
        for number in range(100, 300)
    ]
    options = TuneOptions(goal="context", facts=rows, abstain="Not stated.", steps=60, limit=20, out=tmp_path)
    plan = TunePlan.from_options(chat_model, options)
    with open_run("tune", chat_model, options, {}) as runner:
        demonstrations = plan.goal.build_demonstrations(runner, plan.select_items(runner).training)
    settings = defaultdict(set)
    for case, context, outcome, setting in demonstrations:
        if outcome == ABSTAIN and case.conversation:
            text = "".join(message["content"] for message in case.conversation)
            settings[text.rindex(case.question) < text.index(context)].add(setting)
    assert settings[True] == {OTHER_PASSAGE}
    assert settings[False] >= {OTHER_PASSAGE, ANSWER_MISSING}


def test_some_answerable_training_contexts_are_one_statement():
    cases = sample_reading_cases(False, 1000, seed=0)
    statements = [case for case in cases if case.context == case.sentence]
    assert 20 < len(statements) < 80
    assert all(case.context_answers[0] in case.context for case in statements)
    assert not any(case.context == case.sentence for case in sample_reading_cases(True, 200, seed=0))


def test_a_long_passage_trains_last_unless_it_can_be_cropped():
    filler = "Snow fell on the hills. " * 100
    cases = load_cases(
        (f"The mill is old. {filler} Ida Voss built the mill.", "Who built the mill?", "Ida Voss"),
        (f"{filler} Eli Dunn built the barn.", "Who built the barn?", "Eli Dunn"),
        *((f"Gate {number} opens at noon.", f"When does gate {number} open?", "noon") for number in range(3)),
    )
    assert defer_long_cases(cases, 200) == [*cases[1:], cases[0]]
    assert defer_long_cases(cases[:2], 200) == cases[:2]


def test_tune_runs_from_a_log_to_a_report_with_every_check(chat_model, tmp_path):
    rows = [json.loads(line) for line in (HELPDESK / "logs.jsonl").read_text().splitlines()]
    run = hw.tune(
        chat_model,
        goal="context",
        conversations=[{"messages": row["messages"][1:]} for row in rows],
        steps=2,
        limit=4,
        neutral_tokens=64,
        requests=[{"request": f"Say {number} words on topic {number * 37}."} for number in range(20)],
        config=hw.TrainingConfig(batch_size=2, validation_examples=4),
        out=tmp_path,
    )
    metrics = run.result.test.figures[BASE_MODEL]
    assert {"fully_correct", "citation_recall", "held_out_layouts", "layout_tool_results"} <= metrics.keys()
    assert "Accuracy under held-out layouts" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not run.passed
