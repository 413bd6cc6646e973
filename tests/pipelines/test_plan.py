"""Which rows a `tune` run trains, validates and tests on, and what its goal reads."""

import json
import logging
from dataclasses import replace

import pandas as pd
import pytest
import tiny

import headwise as hw
from headwise.data import relations
from headwise.data.builtin_files import BUILTIN_DIRECTORY
from headwise.data.cases import NO_CONTEXT, build_prompt_keys
from headwise.data.splits import filter_unseen
from headwise.data.tables import read_requests
from headwise.evaluation.context_settings import OTHER_PASSAGE, build_contexts
from headwise.evaluation.question_answering import format_prompt, resolve_max_new_tokens
from headwise.goals.context import ContextGoal
from headwise.goals.options import GoalOptions
from headwise.goals.registry import create_goal, read_items
from headwise.pipelines.evaluate.options import EvaluateOptions
from headwise.pipelines.evaluate.settings import resolve_options
from headwise.pipelines.tune.options import TuneOptions
from headwise.pipelines.tune.plan import TunePlan
from headwise.runs.runner import open_run
from headwise.runs.variants import BASE_VARIANTS


@pytest.fixture(scope="module")
def base_model():
    return hw.load(tiny.build_model("llama", max_position_embeddings=512), tiny.build_tokenizer())


@pytest.fixture(scope="module")
def chat_model():
    return hw.load(tiny.build_model("llama", max_position_embeddings=512), tiny.build_tokenizer(chat=True))


@pytest.fixture
def runner(base_model, tmp_path):
    with open_run("tune", base_model, GoalOptions(out=tmp_path / "run"), {}) as runner:
        yield runner


def build_table(row_count):
    numbers = range(100, 100 + row_count)
    return pd.DataFrame({"context": f"{i} is Lima.", "question": f"{i}?", "answer": "Lima"} for i in numbers)


def build_messages(index):
    call = {"id": "c1", "type": "function", "function": {"name": "search", "arguments": {"q": f"mill {index}"}}}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Who built mill {index}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": f"Mill {index} was built by Owner{index}."},
        {"role": "assistant", "content": f"According to our records, Owner{index} built mill {index} long ago."},
    ]


@pytest.fixture
def log_file(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text("".join(json.dumps({"messages": build_messages(index)}) + "\n" for index in range(8)))
    return path


def test_more_than_ten_thousand_rows_are_all_read():
    _, cases = read_items(ContextGoal(GoalOptions(facts=build_table(10_050))))
    assert len(cases) == 10_050


@pytest.mark.parametrize(("row_count", "training_count"), [(100, 60), (400, 92)])
def test_the_counted_training_rows_are_those_that_the_steps_take(row_count, training_count, base_model, runner):
    plan = TunePlan.from_options(
        base_model, TuneOptions(goal="context", facts=build_table(row_count), steps=10, neutral_tokens=64)
    )
    items = plan.select_items(runner)
    counts = plan.selector.count_rows(items)
    assert (counts["total"], counts["training"], counts["test"]) == (row_count, training_count, row_count // 4)
    assert counts["training"] + counts["builtin_training"] == len(items.training)
    (objective,) = plan.goal.build_objectives(runner, items.training)
    assert len(items.training) <= len(objective.examples) <= plan.config.steps * objective.batch_size
    has_note = any(f"{training_count} of the 240 rows" in note for note in runner.header.notes)
    assert has_note == (row_count == 400)
    seen = plan.build_provenance(items).seen
    assert not filter_unseen(items.training + items.validation, plan.goal.get_keys, seen)
    assert filter_unseen(items.test, plan.goal.get_keys, seen) == items.test


def test_a_split_by_document_is_noted(base_model, runner):
    table = build_table(40).assign(subject="Billing")
    items = TunePlan.from_options(
        base_model, TuneOptions(goal="context", facts=table, steps=2, neutral_tokens=64)
    ).select_items(runner)
    assert len(items.test) == 20
    assert any("split by document: 20 test rows" in note for note in runner.header.notes)


def test_built_in_facts_in_the_test_file_neither_train_nor_validate(base_model, runner):
    facts = relations.load_relation_facts(held_out=False)[::4]
    test_table = pd.DataFrame(
        {
            "context": f"{fact.build_cloze_prompt()} Zork.",
            "question": fact.build_cloze_prompt() + " what?",
            "answer": "Zork",
        }
        for fact in facts
    )
    options = TuneOptions(goal="context", facts=build_table(40), test_prompts=test_table, steps=10, neutral_tokens=64)
    items = TunePlan.from_options(base_model, options).select_items(runner)
    used_subjects = {case.subject for case in items.training + items.validation}
    assert len(used_subjects) > 100
    assert used_subjects.isdisjoint(relations.qualify_subject(fact.relation, fact.subject) for fact in facts)


def test_built_in_requests_in_the_test_file_do_not_train(chat_model):
    requests = read_requests(BUILTIN_DIRECTORY / "requests.txt")[:100]
    test_table = pd.DataFrame(
        {"context": f"Note {i}.", "question": text, "answer": "Lima"} for i, text in enumerate(requests)
    )
    plan = TunePlan.from_options(
        chat_model, TuneOptions(goal="context", facts=build_table(40), test_prompts=test_table, neutral_tokens=64)
    )
    assert len(plan.regression_data.training.requests) == 100
    assert {request for sample in plan.regression_data for request in sample.requests}.isdisjoint(requests)


@pytest.mark.parametrize(("context_length", "min_multiline_fraction"), [(2048, 0.1), (512, 0)])
def test_kl_prompts_have_pasted_text_and_fit_the_context(context_length, min_multiline_fraction):
    model = hw.load(tiny.build_model("llama", max_position_embeddings=context_length), tiny.build_tokenizer(chat=True))
    plan = TunePlan.from_options(model, TuneOptions(goal="context", facts=build_table(40), neutral_tokens=64))
    for sample in plan.regression_data:
        assert sum("\n" in request for request in sample.requests) >= min_multiline_fraction * len(sample.requests)
        assert max(map(len, model.tokens.tokenize(sample.requests))) <= context_length / 2


def test_suppress_records_its_clean_prompts():
    table = pd.DataFrame({"text": f"Comment {i} is here.", "label": i % 2} for i in range(20))
    goal = create_goal("suppress", GoalOptions(prompts=table))
    _, labelled = read_items(goal)
    assert filter_unseen(table.text, build_prompt_keys, goal.hash_auxiliary_data(labelled)) == labelled


@pytest.mark.parametrize(
    ("goal", "options", "flag"),
    [
        ("context", {"swap": True}, "--swap"),
        ("context", {"classifier": "other"}, "--classifier"),
        ("context", {"temperature": 0.7}, "--temperature"),
        ("memory", {"abstain": "Not stated."}, "--abstain"),
        ("suppress", {"prompts": "a.csv", "known_only": False}, "--known-only"),
        ("suppress", {"prompts": "a.csv", "system": "Be brief."}, "--system"),
        ("prefer", {"pairs": "a.jsonl", "template": "{context} {question}"}, "--template"),
        ("prefer", {"conversations": "a.jsonl"}, "--conversations"),
    ],
)
def test_an_option_of_another_goal_is_refused(goal, options, flag):
    with pytest.raises(hw.InputError, match=flag):
        create_goal(goal, GoalOptions(**options, show_offensive=True))


def test_evaluate_may_hold_the_defaults_of_tune_for_another_goal():
    options = resolve_options(EvaluateOptions(), None, {})
    assert options.classifier == GoalOptions.classifier
    assert isinstance(create_goal("context", options), ContextGoal)


def test_a_log_is_the_prompt_unchanged_and_a_control_replaces_only_its_documents(base_model, log_file, caplog):
    options = GoalOptions(conversations=log_file)
    with caplog.at_level(logging.INFO, "headwise"):
        name, cases = read_items(create_goal("context", options))
    assert name == "log.jsonl"
    assert "conversations" in caplog.text
    assert "Who built mill 0?" in caplog.text
    expected = build_messages(0)[:-1]
    assert list(format_prompt(base_model, options, cases[0], cases[0].context)) == expected
    other_passage = build_contexts(cases, OTHER_PASSAGE)[0]
    expected[-1]["content"] = "Mill 4 was built by Owner4."
    assert list(format_prompt(base_model, options, cases[0], other_passage)) == expected
    assert not build_contexts(cases, NO_CONTEXT)


def test_a_logged_reply_is_the_whole_target_and_fits_max_new_tokens(base_model, runner, log_file):
    goal = create_goal("context", GoalOptions(conversations=log_file))
    _, cases = read_items(goal)
    (objective,) = goal.build_objectives(runner, cases)
    example = objective.examples[0]
    *prompt, reply = build_messages(0)
    (encoded,) = base_model.tokens.encode_replies([prompt], [reply["content"]])
    assert example.sequences[0] + example.targets[-1:] == encoded.prompt_ids + encoded.reply_ids + encoded.end_ids
    assert resolve_max_new_tokens(base_model, goal.options, cases) > len(encoded.reply_ids) > 20
    goal.score_rows(runner, "test", cases[:1], BASE_VARIANTS)
    assert any("instead of 20" in note for note in runner.header.notes)


@pytest.mark.parametrize("option", [{"system": "Be kind."}, {"template": "{context} {question}"}])
def test_a_prompt_option_is_refused_for_a_log(option, base_model, log_file):
    with pytest.raises(hw.InputError, match=f"--{next(iter(option))} does not apply"):
        TunePlan.from_options(base_model, TuneOptions(goal="context", conversations=log_file, **option))


def test_the_schema_option_reaches_the_reader():
    table = pd.DataFrame([{"context": "Write {answer} in Lima.", "question": "Where?", "answer": "Lima"}])
    _, cases = read_items(create_goal("context", GoalOptions(facts=table, schema="passages")))
    assert cases[0].context == "Write {answer} in Lima."
    with pytest.raises(hw.InputError, match="schema"):
        read_items(create_goal("context", GoalOptions(facts=table, schema="unknown")))


def test_unanswerable_questions_count_toward_f1_without_abstain(runner, monkeypatch):
    table = pd.DataFrame(
        {"context": f"Mill {i} was built by Ada.", "question": f"Who {verb} mill {i}?", "answers": answers}
        for i in range(6)
        for verb, answers in (("built", ["Ada Venn", "Ada"]), ("sold", []))
    )

    def generate(title, prompts, variants, sampling_params):
        return {"unedited": ["I do not know." if "sold mill 0" in prompt else "Ada" for prompt in prompts]}

    monkeypatch.setattr(runner, "generate", generate)
    goal = create_goal("context", GoalOptions(facts=table))
    metrics = goal.score(runner, "test", read_items(goal)[1], BASE_VARIANTS, controls=False).metrics["unedited"]
    assert (metrics["f1"].n, metrics["f1"].value) == (12, pytest.approx(7 / 12))
    assert metrics["unanswerable"].value == pytest.approx(1 / 6)
    assert (metrics["context"].value, metrics["false_abstention"].value) == (1, 0)


@pytest.mark.parametrize(
    "reference", ["Not stated.", "Mill 1 was built by Ada.", "Two steps:\n1. Open it.\n2. Shut it."]
)
def test_a_reply_that_equals_its_reference_is_right(reference, runner, monkeypatch):
    table = pd.DataFrame([{"context": "Mill 1 was built by Ada. It is red.", "question": "And?", "answer": reference}])

    def generate(title, prompts, variants, sampling_params):
        return {"unedited": [reference.partition("\n")[0] if "\n" in sampling_params.stop else reference]}

    monkeypatch.setattr(runner, "generate", generate)
    goal = create_goal("context", GoalOptions(facts=table))
    (case,) = read_items(goal)[1]
    rows = goal.score_rows(runner, "test", [replace(case, context_answers=(reference,))], BASE_VARIANTS)
    assert rows[["right", "exact", "false_abstention"]].to_numpy().tolist() == [[True, True, False]]
