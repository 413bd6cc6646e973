"""`trace`, from a table to its report."""

import html
import json
import re
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from swap_task import build_swap_task
from typer.testing import CliRunner

import headwise as hw
from headwise.cli.commands import app
from headwise.interpretability.activation_patching import Replacement
from headwise.measure.estimate import Estimate
from headwise.pipelines.trace.search import find_smallest_set


@pytest.fixture(scope="module")
def model():
    return tiny.build_model_pair("llama")[1]


@pytest.fixture(scope="module")
def table(model):
    return build_swap_task(model)


@pytest.fixture(scope="module")
def trace_run(model, table, tmp_path_factory):
    return hw.trace(model, prompts=table, out=tmp_path_factory.mktemp("trace"))


def get_answers(rows):
    return [list(rows[role]) for role in ("toward", "against")]


def split_table(table, run):
    """The rows of `table` in the search split of `run`, and those in its test split."""
    is_test = table.prompt.isin(run.table().prompt)
    return table[~is_test], table[is_test]


def test_maps_and_head_set_match_the_library_on_disjoint_splits(model, trace_run, table):
    result = trace_run.result
    search, test = split_table(table, trace_run)
    assert (len(search), len(test)) == (result.finding_prompts, result.unseen_prompts) == (12, 12)
    total = model.patch(search.source, search.prompt, *get_answers(search)).heads.mean(0)
    clean = model.attribute(search.prompt, *get_answers(search)).heads.mean(0)
    corrupted = model.attribute(search.source, *get_answers(search)).heads.mean(0)
    torch.testing.assert_close(torch.tensor(result.maps.total)[:, :-1], total, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(torch.tensor(result.maps.direct)[:, :-1], clean - corrupted, atol=1e-4, rtol=1e-3)
    patched = model.patch_sets(test.source, test.prompt, *get_answers(test), sets=[result.chosen.heads])
    fraction = float(patched.effects.sum() / (patched.source - patched.baseline).sum())
    assert result.chosen.unseen.value == pytest.approx(fraction, abs=1e-4)
    assert result.chosen.finding.low >= 0.8
    assert result.chosen.random.value < fraction
    page = re.sub(r"</?span[^>]*>", "", (trace_run.path / "report.html").read_text(encoding="utf-8"))
    assert page.index(result.chosen.unseen.percent()) < page.index("Direct and total effects")


def test_cached_shards_are_reused_also_with_a_new_target(model, trace_run, table, monkeypatch):
    first_result = trace_run.result
    monkeypatch.setattr(hw.Run, "write_report", lambda run: run)
    monkeypatch.setattr(Replacement, "patch_each_component", None)
    low_target_result = hw.trace(model, prompts=table, restore=20, out=trace_run.path).result
    assert len(low_target_result.chosen.heads) < len(first_result.chosen.heads)
    monkeypatch.setattr(Replacement, "patch_each_set", None)
    assert hw.trace(model, prompts=table, out=trace_run.path).result == first_result


def test_other_heads_are_mean_ablated_without_corrupted_prompts(model, table, tmp_path):
    run = hw.trace(model, prompts=table.drop(columns="source"), top=3, out=tmp_path)
    heads = run.table("heads").set_index("head")
    search, test = split_table(table, run)
    screened = model.ablate(search.prompt, *get_answers(search), top=3).to_frame().set_index("head").loc[heads.index]
    assert heads.exact.tolist() == screened.exact.tolist()
    assert heads.total.tolist() == pytest.approx((-screened["mean"]).tolist(), abs=1e-4)
    sets = [list(heads.index), list(heads.index[~heads.chosen])]
    effects = model.ablate_sets(test.prompt, *get_answers(test), sets=sets, mean_over=search.prompt).effects.sum(0)
    assert run.result.chosen.unseen.value == pytest.approx(float(1 - effects[1] / effects[0]), abs=1e-3)
    assert heads.exact.sum() == 3


def read_report(run):
    return html.unescape((run.path / "report.html").read_text(encoding="utf-8"))


def test_multi_token_answers_are_scored_in_full_and_shown_in_the_report(table, tmp_path):
    hf_model, model = tiny.build_model_pair("llama")
    prompts = table[:4].assign(toward="the capital", against="a France", prompt=table.prompt + "<b>")
    run = hw.trace(model, prompts=prompts.assign(source=table.source + "<b>"), restore=20, out=tmp_path)
    report = read_report(run)
    for row in run.table().itertuples():
        prompt_ids, *answers = tiny.build_tokenizer()([row.prompt, " the capital", " a France"])["input_ids"]
        toward, against = (tiny.compute_logprob(hf_model, prompt_ids, answer_ids) for answer_ids in answers)
        assert row.intact == pytest.approx(toward - against, abs=1e-3)
        assert row.prompt in report and row.source in report
    assert "' the' + ' capital'" in report and "' a' + ' France'" in report
    assert "capital<b>" not in (run.path / "report.html").read_text(encoding="utf-8")


def test_a_released_run_shows_its_prompts_and_says_that_it_scored_first_tokens(tmp_path):
    run = hw.Run(shutil.copytree(Path(__file__).parents[1] / "released/2/trace", tmp_path / "run"))
    run.write_report()
    assert run.table().prompt[0] in read_report(run)
    assert "scored only the first token" in read_report(run)


def test_the_command_reports_a_zero_effect(model, table, tmp_path, monkeypatch):
    monkeypatch.setattr("headwise.loader.load", lambda *_, **__: model)
    path = tmp_path / "uncorrupted.csv"
    table[:4].assign(source=table.prompt).to_csv(path, index=False)
    invocation = CliRunner().invoke(app, ["trace", "tiny", "--prompts", str(path), "--out", str(tmp_path / "run")])
    assert invocation.exit_code == 0
    assert "There is no clear effect" in invocation.stdout
    assert hw.Run(tmp_path / "run").result.chosen is None


def test_invalid_tables_are_rejected_before_the_run_directory_is_created(model, table, tmp_path):
    misaligned = table.assign(source=table.source.where(table.index != 19, "The capital of Poland is"))
    for rows, message in ((misaligned, "row 20: the prompt has 4 tokens and its .* 5"), (table[:3], "at least 4")):
        with pytest.raises(hw.InputError, match=message):
            hw.trace(model, prompts=rows, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("metric", ["probability", "kl"])
def test_total_effects_use_the_metric(model, table, tmp_path, metric):
    run = hw.trace(model, prompts=table[:8], metric=metric, restore=50, out=tmp_path)
    for row in run.table().itertuples():
        clean, corrupted = (model.logits(prompt)[0].log_softmax(-1) for prompt in (row.prompt, row.source))
        if metric == "kl":
            expected = [0, (clean.exp() * (clean - corrupted)).sum()]
        else:
            ((token_id,),) = model.tokens.tokenize(list(row.toward))
            expected = [clean[token_id].exp(), corrupted[token_id].exp()]
        assert [row.intact, row.start] == pytest.approx(list(map(float, expected)), abs=1e-5)
    assert run.result.chosen.finding.value >= 0.5
    assert "Logit difference" not in read_report(run)


def test_edges_match_the_library_and_token_id_columns_are_read(model, table, tmp_path, monkeypatch):
    toward_ids, against_ids = ([ids[0] for ids in model.tokens.tokenize(texts)] for texts in get_answers(table))
    columns = {
        "clean": table.prompt,
        "corrupted": table.source,
        "correct_idx": toward_ids,
        "incorrect_idx": against_ids,
    }
    pd.DataFrame(columns).to_csv(tmp_path / "task.csv")
    options = {"prompts": tmp_path / "task.csv", "edges": 40, "training_steps": 0, "out": tmp_path / "run"}
    run = hw.trace(model, **options)
    search, test = split_table(table, run)
    circuit = model.find_circuit(search.prompt, search.source, *get_answers(search), edge_count=40, training_steps=0)
    summary = run.result.circuit
    assert summary.edges == pytest.approx(circuit.edges, abs=1e-5)
    expected = circuit.compute_faithfulness(test.prompt, test.source, *get_answers(test))
    assert summary.point.faithfulness.value == pytest.approx(expected, abs=1e-4)
    rows = run.table()
    assert (rows.restored - rows.start).sum() / (rows.intact - rows.start).sum() == pytest.approx(expected, abs=1e-4)
    assert run.table("edges").query("in_circuit").edge.tolist() == list(summary.edges)
    edges = json.loads((run.path / "circuit.json").read_text(encoding="utf-8"))["edges"]
    assert {name for name, edge in edges.items() if edge["in_graph"]} == set(circuit.edges)
    assert all(
        text in read_report(run) for text in ("CMD", next(iter(circuit.edges)), f"[{toward_ids[test.index[0]]}]")
    )

    monkeypatch.setattr(hw.Run, "write_report", lambda run: run)
    monkeypatch.setattr("headwise.interpretability.edge_patching.circuit.rank_edges", None)
    assert hw.trace(model, **options).result.circuit == summary


def test_invalid_edge_options_are_rejected_before_the_run_directory_is_created(model, table, tmp_path):
    for options, message in (
        ({"prompts": table.drop(columns="source"), "edges": 5}, "needs corrupted prompts"),
        ({"prompts": table, "edges": 5, "top": 2}, "cannot be combined"),
        ({"prompts": table, "edges": 5, "metric": torch.sum}, "metric must be one of"),
        ({"prompts": table, "edges": 10**6}, "has only 262 edges"),
    ):
        with pytest.raises(hw.InputError, match=message):
            hw.trace(model, **options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_search_removes_redundant_heads():
    def measure_fractions(head_sets, margin=0.0):
        values = [
            0.5 * bool({"a", "b", "c"} & {*heads}) + 0.35 * ("d" in heads) + 0.1 * ("f" in heads) for heads in head_sets
        ]
        return [Estimate(value, value - margin, value + margin) for value in values]

    assert sorted(find_smallest_set("abcdef", measure_fractions, 0.8))[1:] == ["d"]
    assert sorted(find_smallest_set("abcdef", partial(measure_fractions, margin=0.1), 0.8))[1:] == ["d", "f"]
    assert sorted(find_smallest_set("abcdef", partial(measure_fractions, margin=0.3), 0.8))[1:] == ["d"]
    assert find_smallest_set("adfbce", measure_fractions, 0.99) == list("adf")


def test_ray_gives_the_same_result(trace_run, table, ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(hw.Run, "write_report", lambda run: run)
    tiny.build_model_pair("llama")[0].save_pretrained(tmp_path / "model")
    tiny.build_tokenizer().save_pretrained(tmp_path / "model")
    ray_result = hw.trace(tmp_path / "model", prompts=table, ray=ray_cluster, out=tmp_path / "run").result
    assert ray_result.chosen.heads == trace_run.result.chosen.heads
    assert ray_result.chosen.unseen.value == pytest.approx(trace_run.result.chosen.unseen.value, abs=1e-4)
