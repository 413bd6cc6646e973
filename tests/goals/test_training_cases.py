"""What the goals for facts train on."""

from dataclasses import replace

import pandas as pd
import pytest
import tiny

import headwise as hw
from headwise.data import relations
from headwise.data.facts import load_facts
from headwise.data.keys import Key
from headwise.data.splits import compute_hashes, filter_unseen
from headwise.goals import builtin_cases
from headwise.goals.context import ContextGoal
from headwise.goals.cropping import crop_case
from headwise.goals.options import GoalOptions
from headwise.goals.reading_cases import sample_reading_cases
from headwise.goals.suppress import build_copy_biases
from headwise.runs.runner import open_run

PROMPT_OPTIONS = {"system": "Be brief.", "template": "{question} ({context})", "abstain": "Not stated."}


@pytest.fixture
def runner(model, tmp_path):
    with open_run("tune", model, GoalOptions(out=tmp_path), {}) as runner:
        yield runner


def test_only_training_repeats_a_context_word_for_word_in_every_relation():
    def find_verbatim_relations(held_out):
        cases = relations.relations(held_out).cases()
        return {case.relation for case in cases if case.context == f"{case.question} {case.context_answers[0]}."}

    assert len(find_verbatim_relations(False)) == 48 and not find_verbatim_relations(True)


@pytest.mark.parametrize("case_count", [4, 2000])
def test_validation_relations_are_disjoint_from_training_relations(case_count, runner):
    training = builtin_cases.sample_relation_cases(runner, False, case_count, 0)
    validation = builtin_cases.sample_relation_cases(runner, True, 40, 0)
    assert (len(training), len(validation)) == (case_count, 40)
    assert {case.relation for case in training}.isdisjoint(case.relation for case in validation)


def test_training_keeps_the_facts_whose_answers_the_model_finds_likeliest(model, runner):
    training = builtin_cases.sample_relation_cases(runner, False, 5000, 0)
    selected_facts = {(case.subject_names[0], case.relation) for case in training}
    relation_names = {case.relation for case in training}
    scores = {True: [], False: []}
    for fact in (
        fact for fact in relations.load_relation_facts(held_out=False)[::5] if fact.relation in relation_names
    ):
        scores[(fact.subject, fact.relation) in selected_facts] += model.logprobs(
            fact.build_cloze_prompt(), f" {fact.answers[0]}"
        ).tolist()
    assert min(scores[True]) > max(scores[False]) - 1e-3


def test_built_in_passages_contain_their_answers_and_the_splits_are_disjoint():
    training, validation = (sample_reading_cases(is_validation, 9999, 0) for is_validation in (False, True))
    training_documents = {document for case in training for document in case.context.split("\n\n")}
    assert training_documents.isdisjoint(case.source for case in validation) and len(validation) > 100
    assert all(answer in case.context for case in training + validation for answer in case.context_answers)
    assert 0.1 < sum(not case.context_answers for case in training) / len(training) < 0.2


@pytest.mark.parametrize("chat", [False, True])
def test_sft_targets_include_the_end_of_turn_under_the_users_prompt(chat, facts_file, tmp_path):
    model = hw.load(tiny.build_model("llama", max_position_embeddings=512), tiny.build_tokenizer(chat=chat))
    cases = [replace(case, written=True) for case in load_facts(facts_file).cases(12)]
    options = GoalOptions(out=tmp_path, **PROMPT_OPTIONS)
    with open_run("tune", model, options, {}) as runner:
        (objective,) = ContextGoal(options).build_objectives(runner, cases)
    decode = model.tokens.tokenizer.decode
    decoded_examples = set()
    for example in objective.examples:
        prompt_length = len(example.sequences[0]) - example.scored_lengths[0] + 1
        decoded_examples.add((decode(example.sequences[0][:prompt_length]), decode(example.targets)))
    question = f"{cases[0].question} ({cases[0].context})"
    answer = cases[0].context_answers[0]
    if chat:
        assert (f"<s>system: Be brief.</s>user: {question}</s>assistant:", f" {answer}</s>") in decoded_examples
    else:
        assert (f"Be brief.\n\n{question}", f" {answer}\n") in decoded_examples
    assert any("Not stated." in reply for _, reply in decoded_examples)


def build_case(context, question, answer):
    return load_facts(pd.DataFrame([{"context": context, "question": question, "answer": answer}])).cases()[0]


@pytest.mark.parametrize("position", [0, 30, 80])
def test_a_long_passage_is_cropped_around_its_evidence(position):
    filler = [f"The committee met in room {i}." for i in range(100, 180)]
    evidence = "The plant lies in Kent. Ardent runs the plant, says Ardent."
    text = " ".join([*filler[:position], evidence, *filler[position:]])
    case = build_case(text, "Who runs the plant?", "Ardent")
    cropped = crop_case(case, 700).context
    assert evidence in cropped
    assert f" {cropped} " in f" {text} "
    assert 690 < len(cropped) < 740
    assert crop_case(replace(case, context_answers=("Borealis",)), 700).context == text


@pytest.mark.parametrize(
    ("opening", "question", "answer", "evidence"),
    [
        ("There is no charge for parking.", "May I bring my dog?", "No", "Pets are forbidden in all rooms."),
        ("Breakfast costs 120 pesos.", "How many rooms are there?", "120", "We have a hundred and twenty suites."),
        ("Ardent runs the plant.", "Who runs the plant that Bo founded?", "Ardent", "Bo founded it in May."),
    ],
)
def test_cropping_keeps_evidence_that_is_far_from_a_mention_of_the_answer(opening, question, answer, evidence):
    text = " ".join([opening, *["The committee met on Monday."] * 60, evidence])
    assert evidence in crop_case(build_case(text, question, answer), 720).context


@pytest.mark.parametrize(
    ("context", "question", "answer"),
    [
        ("The currency of Japan is the peso.", "What is the currency of Japan?", "peso"),
        ("Shops there take the yen.", "What is Japanese money called?", "yen"),
    ],
)
def test_a_built_in_fact_is_recognised_in_a_users_row(context, question, answer):
    case = build_case(context, question, answer)
    facts = relations.load_relation_facts(held_out=False) + relations.load_relation_facts(held_out=True)
    (fact,) = (fact for fact in facts if fact.subject == "Japan" and "yen" in map(str.lower, fact.answers))
    assert fact not in relations.exclude_overlapping_facts(facts, [case])
    goal = ContextGoal(GoalOptions())
    seen = compute_hashes([relations.qualify_subject(fact.relation, fact.subject)], lambda subject: [Key(subject)])
    capital = build_case("The capital of Japan is Lima.", "What is the capital of Japan?", "Lima")
    assert filter_unseen([case, capital], goal.get_keys, seen) == [capital]


def test_a_built_in_passage_that_the_user_holds_out_does_not_train():
    cases = sample_reading_cases(False, 9999, 0)
    for source in (
        min((case.source for case in cases if case.source == case.sentence), key=len),
        min((case.source for case in cases if case.source and case.source != case.sentence), key=len),
        max((c.source for c in cases), key=len),
    ):
        held_out = build_case(source, "Anything else?", "Nothing")
        assert not any(source in case.context for case in sample_reading_cases(False, 9999, 0, [held_out]))


def test_the_copy_penalty_falls_on_the_token_that_last_followed_the_same_two():
    biases = build_copy_biases([1, 2, 3, 9, 1, 2, 4, 1, 2, 3], 8, exempt_ids=())
    assert {position: bias for position, bias in enumerate(biases) if bias[1]} == {5: (3, -8), 8: (4, -8), 9: (9, -8)}
    assert build_copy_biases([1, 2, 3, 1, 2], 8, exempt_ids={3}) == [(0, 0)] * 5
