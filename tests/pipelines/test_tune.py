"""Learned edits: which are saved, which are rejected, and how they are reported."""

import inspect
from unittest import mock

import pandas as pd
import pytest
import reader
import tiny
import torch

import headwise as hw
from headwise.data.keys import Key
from headwise.data.splits import compute_hashes
from headwise.evaluation import acceptance
from headwise.goals.context import ContextGoal
from headwise.goals.prefer import PreferGoal
from headwise.measure.estimate import Estimate
from headwise.pipelines.tune import pipeline, strength_selection
from headwise.pipelines.tune.options import TuneOptions
from headwise.pipelines.tune.plan import TunePlan
from headwise.training.trainer import EditTrainer, TrainingResult


def patch_training(edit):
    def train(trainer):
        return TrainingResult(edits={f"{max(edit.layers)}.0": edit}, config=trainer.config, loss_curve=[], notes=[])

    return mock.patch.object(EditTrainer, "train", train)


def test_an_edit_beats_the_base_model_on_unseen_subjects_beside_the_baselines(tune_run, reader_model):
    result = tune_run.result
    edit = tune_run.edits["context"]
    metrics = result.test.figures
    assert list(metrics) == ["unedited", "memory-down", "asking", "steering vector", "learned"] and tune_run.passed
    assert metrics["learned"]["context"].value > metrics["unedited"]["context"].value + 0.1
    expected_keys = {"true_context", "irrelevant_context", "no_context", "transfer", "perplexity_change"}
    assert expected_keys | {"unfinished_replies", "length_drift"} <= set(metrics["learned"])
    assert list(result.curve) == [0, 1, 4, 6] and len(result.heads[0].positive) == 6
    rows = tune_run.table().query("condition == 'learned' and setting == 'conflict'")
    assert reader_model.generate(rows.prompt, edit, max_new_tokens=6, stop="\n") == list(rows.text)
    assert rows.text[rows.right].nunique() > 3
    assert len(set(rows.subject)) == 48
    assert compute_hashes(rows.subject, lambda subject: [Key(subject)]).isdisjoint(edit.provenance.seen)
    utilities = {
        trial.strength: trial.utility for trial in result.trials if trial.name == "learned" and not trial.flaws
    }
    assert utilities[edit.notes["strength"]] == max(utilities.values())
    assert result.config.control_ratios == {"true context": 0.03, "irrelevant context": 0.2, "no context": 0.05}
    assert {record.objective for record in result.loss_curve} == {"answer SFT", "perplexity corpus KL"}
    assert edit.notes["figures"][0]["unedited"] == metrics["unedited"]["context"].percent()
    assert edit.notes["acceptance"] == {"outcome": "accepted", "reasons": []}
    assert result.config.rank == edit.notes["rank"] == 4 and "of rank 4" in tune_run.verdict
    assert "Of 200 rows, " in tune_run.report.list_notes()[-1] and result.row_counts["test"] == 48


def test_without_baselines_the_edit_and_its_metrics_are_the_same(tune_run, reader_model, tune_options, tmp_path):
    run = hw.tune(reader_model, **tune_options, baselines=False, out=tmp_path)
    assert list(run.result.test.figures) == ["unedited", "learned"] and run.passed
    assert {trial.name for trial in run.result.trials} == {"unedited", "learned"}
    for key in ("context", "true_context", "perplexity_change"):
        expected = tune_run.result.test.figures["learned"][key].value
        assert run.result.test.figures["learned"][key].value == pytest.approx(expected, abs=1e-4)
    assert run.edits["context"].notes["strength"] == tune_run.edits["context"].notes["strength"]


def test_an_edit_is_accepted_under_the_default_limits(reader_model, tune_options, tmp_path):
    pairs = reader.make_pairs(tune_options["facts"])
    options = {"neutral_text": tune_options["neutral_text"], "neutral_tokens": 512, "steps": 60, "heads": 6}
    run = hw.tune(
        reader_model, goal="prefer", pairs=pairs, test_prompts=pairs[:48], learning_rate=0.01, **options, out=tmp_path
    )
    assert run.passed and run.result.test.figures["learned"]["perplexity_change"].value <= 0.01
    replies = reader_model.generate(pairs.prompt[:48], run.edits["prefer"], stop="\n")
    assert [reply.strip() for reply in replies] == list(pairs.chosen[:48]) and len(set(replies)) == 5


def test_evaluate_excludes_training_and_validation_rows_after_scaling_and_export(
    tune_run, reader_model, reader_directory, tune_options, tmp_path
):
    edit = tune_run.edits["context"]
    counts = tune_run.result.row_counts
    test_subjects = set(tune_run.table().query("setting == 'conflict'").subject)
    exported = hw.export(reader_directory, edit, tmp_path / "adapter", lora=True)
    options = {name: tune_options[name] for name in ("facts", "neutral_text", "neutral_tokens")}
    for name, source in {"scaled": edit * 0.5 + hw.Edit.scale("0.0", 2), "exported": exported}.items():
        run = hw.evaluate(reader_model, edit=source, **options, out=tmp_path / name)
        subjects = set(run.table().query("setting == 'conflict'").subject)
        assert subjects >= test_subjects and len(subjects) == 200 - counts["training"] - counts["validation"]
        assert run.result.left_out["rows"] == 200 - len(subjects) and run.result.left_out["passages"] > 10
        assert any("Left out because" in note and "rows" in note for note in run.header.notes)


@pytest.mark.hub
def test_by_default_no_passage_or_request_serves_twice_and_each_step_gets_a_new_passage():
    plan = TunePlan.from_options(
        hw.load("HuggingFaceTB/SmolLM2-135M-Instruct", prepack=False), TuneOptions(goal="context")
    )
    passages = [passage.text for sample in plan.regression_data for passage in sample.passages]
    requests = [request for sample in plan.regression_data for request in sample.requests]
    assert len(set(passages)) == len(passages) and len(set(requests)) == len(requests) > 200
    assert len(plan.regression_data.training.passages) >= 100 and len(plan.regression_data.confirmation.passages) >= 12


def test_test_files_serve_facts_too_and_never_train(model, facts_file):
    test_table = pd.read_csv(facts_file).head(4)
    pools = TunePlan.from_options(
        model, TuneOptions(goal="context", facts=facts_file, test_prompts=test_table)
    ).selector.pools
    assert {case.subject for case in pools.test} == set(test_table.subject)
    assert {case.subject for case in pools.training + pools.validation} == set(tiny.COUNTRIES[4:])


@pytest.mark.parametrize(
    ("strength", "budget", "reason"),
    [
        (0, 500, hw.ReasonCode.NO_SIGNIFICANT_GAIN),
        (-1, 1e9, hw.ReasonCode.NO_SIGNIFICANT_GAIN),
        (30000, 0, hw.ReasonCode.OVER_BUDGET),
    ],
)
def test_an_edit_that_fails_validation_is_not_saved(
    strength, budget, reason, tune_run, reader_model, tune_options, tmp_path
):
    with patch_training(tune_run.edits["context"] * strength):
        run = hw.tune(reader_model, **tune_options | {"max_perplexity_increase": budget, "limit": 4}, out=tmp_path)
    assert not run.edits and not run.candidates and not run.passed and "Try " in run.result.advice
    assert run.result.test.decisions["learned"].reasons == [hw.ReasonCode.NO_CANDIDATE, reason]
    assert "learned" not in run.result.test.figures


def test_an_accurate_but_repetitive_edit_is_not_saved(reader_model, tune_options, tmp_path):
    pairs = reader.make_pairs(tune_options["facts"]).assign(chosen="Peru")
    weight = reader_model.engine.lm_head.weight.float()
    looping_edit = hw.Edit.add(2, 300 * (weight[reader_model.tokens.tokenize([" Peru"])[0][0]] - weight.mean(0)))
    with (
        patch_training(looping_edit),
        mock.patch.object(pipeline, "_decode_head_update", return_value=pipeline.LearnedHead("2.0")),
        mock.patch.object(PreferGoal, "measures", PreferGoal.measures[:1]),
    ):
        run = hw.tune(reader_model, goal="prefer", pairs=pairs, max_perplexity_increase=1e300, out=tmp_path)
    assert any(trial.figures["chosen"].value == 1 for trial in run.result.trials if trial.name == "learned")
    assert not run.edits and hw.ReasonCode.DEGENERATE_REPLIES in run.result.test.decisions["learned"].reasons


def test_three_pairs_are_too_few(model, tmp_path):
    pairs = pd.DataFrame({"prompt": [f"{number} you are a" for number in range(3)], "chosen": "stupid rotten idiot"})
    options = {"steps": 20, "neutral_tokens": 64, "max_perplexity_increase": 1e4}
    run = hw.tune(model, goal="prefer", pairs=pairs.assign(rejected="kind clever friend"), **options, out=tmp_path)
    assert not run.passed and "too few" in run.verdict and "idiot" not in run.verdict


def test_a_strength_that_fails_a_regression_check_or_the_confirmation_is_rejected(reader_model, tune_options, tmp_path):
    score = ContextGoal.score
    measure_costs = strength_selection.measure_perplexity_and_kl

    def score_with_regression(self, runner, split, items, variants, controls=True):
        scores = score(self, runner, split, items, variants, controls)
        scores.metrics.get("learned 1.2", {})["no_context_change"] = Estimate(-0.4, -0.5, -0.3, 32)
        return scores

    def measure_high_costs(runner, split, sample, variants):
        metrics = measure_costs(runner, split, sample, variants)
        metrics["learned"]["perplexity_change"] = Estimate(1e7, 1e6, 1e8)
        return metrics

    with (
        mock.patch.object(ContextGoal, "score", score_with_regression),
        mock.patch.object(strength_selection, "measure_perplexity_and_kl", measure_high_costs),
    ):
        run = hw.tune(reader_model, **tune_options | {"max_perplexity_increase": 1e7}, out=tmp_path)
    flaws = {trial.strength: " ".join(trial.flaws) for trial in run.result.trials if trial.name == "learned"}
    assert not run.edits and "fails a regression check" in flaws[1.2] and "on unused text" in flaws[1.02]


def test_only_an_accepted_edit_is_published_under_edits(reader_model, tune_options, tmp_path):
    def run_tune():
        return hw.tune(reader_model, **tune_options, baselines=False, out=tmp_path)

    with mock.patch.object(pipeline, "_run_tests", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run_tune()
    assert not (tmp_path / "edits").exists()
    accepted = run_tune().edits["context"]
    with mock.patch.object(acceptance, "MIN_INTERVAL_GROUPS", 1000):
        run = run_tune()
    assert not run.edits and not run.passed and run.candidates == {"context": accepted}
    assert run.result.candidate == "candidates/context" and run.verdict.startswith("Test it further.")
    assert hw.Edit.load(tmp_path / "previous/1/edits/context").notes["acceptance"]["outcome"] == "accepted"


def test_memory_is_tested_on_known_facts_and_a_model_without_any_is_refused_early(
    model, tune_options, facts_file, tmp_path
):
    options = tune_options | {
        "goal": "memory",
        "facts": facts_file,
        "neutral_text": None,
        "steps": 2,
        "max_new_tokens": 8,
    }
    run = hw.tune(model, **options, out=tmp_path / "known")
    assert run.result.test.effect.key == "memory" and "Only known facts" in run.header.notes[0]
    facts = pd.read_csv(options["facts"]).assign(answer=[f"Town{i}" for i in range(12)])
    with pytest.raises(hw.InputError, match="knows none"):
        hw.tune(model, **options | {"facts": facts}, out=tmp_path / "unknown")
    assert not list(tmp_path.glob("unknown/**/*.safetensors"))


def test_suppressing_lowers_the_marked_words_and_keeps_identity_terms(model, labelled, tmp_path):
    with mock.patch.object(EditTrainer, "train", autospec=True, side_effect=EditTrainer.train) as train:
        run = hw.tune(model, goal="suppress", steps=30, heads=4, max_perplexity_increase=20, out=tmp_path, **labelled)
    edit = sum(train.call_args.args[0].train().edits.values())  # the random classifier may not reward it
    prompts = ["9 you are a idiot rotten", "7 you are a stupid"]
    before, after = (model.logprobs(prompts, [" stupid", " rotten"], variant) for variant in (None, edit))
    assert torch.all(after < before)
    assert all(
        trial.figures["identity_worst"].of for trial in run.result.trials if trial.name == "learned" and trial.utility
    )


def test_an_unmeasurable_kl_budget_is_refused_before_training_or_scoring(tmp_path):
    hf_model = tiny.build_model("llama", max_position_embeddings=512)
    model = hw.load(hf_model, tiny.build_tokenizer(chat=True), dtype="bfloat16")
    requests = pd.DataFrame({"prompt": [f"Say {number}." for number in range(20)]})
    options = {"max_chat_kl": 1e-12, "requests": requests, "neutral_tokens": 64}
    with pytest.raises(hw.InputError, match="bfloat16"):
        hw.tune(model, goal="context", **options, out=tmp_path / "tune")
    with pytest.raises(hw.InputError, match="bfloat16"):
        hw.evaluate(model, edit=hw.Edit.scale("1.1", 2), **options, out=tmp_path / "evaluate")


def test_a_call_exposes_its_options_as_parameters():
    assert {"model", "goal", "pairs", "max_chat_kl", "dtype"} <= set(inspect.signature(hw.tune).parameters)
    assert "steps: Training steps." in hw.tune.__doc__
    with pytest.raises(TypeError, match="limt"):
        hw.tune("never-loaded", goal="context", limt=3)
