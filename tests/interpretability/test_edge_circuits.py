"""Edge circuits, against plain hooks on transformers."""

import json
import random

import numpy as np
import pytest
import tiny
import torch
from edge_oracle import EdgeOracle
from swap_task import build_swap_task

import headwise as hw
from headwise.interpretability.edge_patching import batches, edge_model, mask_learning
from headwise.interpretability.edge_patching.graph import EdgeGraph

PROMPT = "The capital of Poland is Warsaw. The capital of France is"
SOURCE = "The capital of France is Warsaw. The capital of Poland is"
ANSWERS = (" the", " of")
SUPPORTED_FAMILIES = [family for family in tiny.FAMILIES if family != "olmo2"]


def encode(text):
    return tiny.build_tokenizer()(text)["input_ids"]


def compute_logit_difference(logits):
    (toward_id,), (against_id,) = map(encode, ANSWERS)
    return float(logits[toward_id] - logits[against_id])


@pytest.fixture(scope="module")
def model():
    return tiny.build_model_pair("llama")[1]


@pytest.fixture(scope="module")
def task(model):
    return list(build_swap_task(model).to_dict("list").values())


@pytest.fixture(scope="module")
def circuit(model, task):
    return model.find_circuit(*task, edge_count=30, training_steps=0)


@pytest.mark.parametrize("family", SUPPORTED_FAMILIES)
def test_scores_and_faithfulness_match_plain_hooks(family):
    hf_model, model = tiny.build_model_pair(family)
    circuit = model.find_circuit(PROMPT, SOURCE, *ANSWERS, edge_count=10, training_steps=0)
    oracle = EdgeOracle(hf_model, encode(PROMPT), encode(SOURCE))
    expected_scores = oracle.compute_scores(*(encode(answer)[0] for answer in ANSWERS))
    tolerance = 2e-4 * max(map(abs, expected_scores.values()))
    assert circuit.scores == pytest.approx(expected_scores, abs=tolerance)

    clean, corrupted = (
        compute_logit_difference(tiny.compute_logits(hf_model, encode(text))[-1]) for text in (PROMPT, SOURCE)
    )
    all_edges = set(expected_scores)
    one_path = {"input->a0.h1<v>", "a0.h1->a2.h2<k>", "a2.h2->logits"}
    random_half = set(random.Random(0).sample(sorted(all_edges), len(all_edges) // 2))
    expected_by_edges = [(all_edges, 1.0), (set(), 0.0)]
    for edges in (all_edges - {"a0.h1->a1.h3<v>"}, one_path, random_half):
        with torch.no_grad():
            patched = compute_logit_difference(oracle.run_circuit(edges.__contains__)[0])
        expected_by_edges.append((edges, (patched - corrupted) / (clean - corrupted)))
    for edges, expected in expected_by_edges:
        actual = circuit.compute_faithfulness(PROMPT, SOURCE, *ANSWERS, edges=edges)
        assert actual == pytest.approx(expected, abs=2e-5 / abs(clean - corrupted), rel=1e-4)


@pytest.mark.parametrize("family", ["olmo2", *tiny.HYBRIDS])
def test_unsupported_families_are_rejected_by_name(family):
    with pytest.raises(hw.InputError, match=rf"\({family}\): it has no edge circuits"):
        tiny.build_model_pair(family)[1].find_circuit(PROMPT, SOURCE, *ANSWERS, edge_count=10)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "bloom", "phi3+longrope"])
def test_padded_batches_with_multi_token_answers_equal_single_prompts(family):
    hf_model, model = tiny.build_model_pair(family)
    rows = [
        (PROMPT, SOURCE, " the capital of", " a France"),
        ("The capital of Poland", "The capital of France", " is", " of"),
        (" Poland is", " France is", " a", " the capital"),
    ]
    columns = [list(column) for column in zip(*rows, strict=True)]
    circuit = model.find_circuit(*columns, edge_count=200, training_steps=0)
    single_scores = [model.find_circuit(*row, training_steps=0).scores for row in rows]
    expected_scores = {name: np.mean([scores[name] for scores in single_scores]) for name in circuit.scores}
    assert circuit.scores == pytest.approx(expected_scores, abs=1e-4)

    def compute_difference(text, toward, against):
        return np.subtract(*(tiny.compute_logprob(hf_model, encode(text), encode(x)) for x in (toward, against)))

    effects = [compute_difference(row[0], *row[2:]) - compute_difference(*row[1:]) for row in rows]
    expected = np.dot(effects, [circuit.compute_faithfulness(*row) for row in rows]) / sum(effects)
    assert circuit.compute_faithfulness(*columns) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("family", ["gpt_neox", "gemma2"])
def test_mask_gradients_match_finite_differences(family):
    model = tiny.build_model_pair(family)[1]
    circuit = model.find_circuit(PROMPT, SOURCE, *ANSWERS, training_steps=0)
    replacement = circuit._build_replacement(PROMPT, SOURCE, *ANSWERS)
    graph_model = edge_model.EdgeModel(model.engine)
    batch = graph_model.build_batch(batches.PromptPairs(replacement.contrast, replacement.sources), [0])
    generator = torch.Generator().manual_seed(0)
    mask = (0.2 + 0.6 * torch.rand(graph_model.graph.edge_count, generator=generator)).requires_grad_()
    (gradient,) = torch.autograd.grad(batch.compute_metric(graph_model.run_masked(batch, mask)).sum(), mask)
    step = 1e-3 * gradient.sign()
    with torch.no_grad():
        upper, lower = (batch.compute_metric(graph_model.run_masked(batch, mask + x)) for x in (step, -step))
    assert float(upper - lower) / 2 == pytest.approx(float(gradient @ step), rel=0.01)


def test_mask_learning_beats_the_eap_ig_selection_and_is_independent_of_the_cache(model, task, circuit, monkeypatch):
    learned = model.find_circuit(*task, edge_count=30, training_steps=30)
    assert len(learned.edges) == 30
    assert learned.scores == circuit.scores
    assert circuit.compute_faithfulness(*task) + 0.1 < learned.compute_faithfulness(*task) < 1.1
    cached_order = list(model.find_circuit(*task, edge_count=30, training_steps=3).scores)
    monkeypatch.setattr(mask_learning, "_MAX_CACHE_BYTES", 0)
    with torch.inference_mode():
        assert list(model.find_circuit(*task, edge_count=30, training_steps=3).scores) == cached_order


def test_the_curve_has_mib_sizes_the_kl_and_the_cmd(model, task, circuit):
    curve = circuit.compute_curve(*task)
    fractions = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]
    sizes = [int(fraction * len(circuit.scores)) for fraction in fractions]
    values = [circuit.compute_faithfulness(*task, edges=list(circuit.scores)[:size]) for size in sizes]
    assert curve.cmd == pytest.approx(np.trapezoid(np.abs(1 - np.array(values)), fractions), abs=1e-5)
    assert curve.cpr == pytest.approx(np.trapezoid(values, fractions), abs=1e-5)
    point = curve.get_point(30)
    assert point.faithfulness.value == pytest.approx(circuit.compute_faithfulness(*task))
    assert point.random_faithfulness.value < point.faithfulness.low
    clean, corrupted = (model.logits(prompts).log_softmax(-1) for prompts in task[:2])
    assert curve.corrupted_kl.value == pytest.approx(float((clean.exp() * (clean - corrupted)).sum(1).mean()), rel=1e-4)
    assert curve.points[-1].kl.value == pytest.approx(0, abs=1e-5)
    assert circuit.compute_curve(*task, edge_counts=[5]).cmd is None
    assert list(curve.plot().axes[0].lines[0].get_xdata()) == sorted({30, *sizes} - {0})


def test_json_has_the_mib_format(circuit, tmp_path):
    circuit.save_json(tmp_path / "circuit.json")
    document = json.loads((tmp_path / "circuit.json").read_text(encoding="utf-8"))
    assert document["cfg"] == {"n_layers": 3, "n_heads": 4, "parallel_attn_mlp": False, "d_model": 32}
    assert {name: edge["score"] for name, edge in document["edges"].items()} == circuit.scores
    assert {name for name, edge in document["edges"].items() if edge["in_graph"]} == set(circuit.edges)
    drawn_nodes = {text.get_text() for text in circuit.plot().axes[0].texts} - {""}
    assert {name for name, node in document["nodes"].items() if node["in_graph"]} == drawn_nodes
    circuit.save_json(tmp_path / "ranks.json", scores="rank")
    edges = json.loads((tmp_path / "ranks.json").read_text(encoding="utf-8"))["edges"]
    assert sorted(edges, key=lambda name: -edges[name]["score"]) == list(circuit.scores)


def test_gpt2_has_the_published_edge_count():
    graph = EdgeGraph(layer_count=12, head_count=12, hidden_size=768, parallel=False)
    assert len(set(graph.edge_names)) == 32491
    assert {"a5.h5->a8.h6<v>", "input->m0", "m11->logits"} <= set(graph.edge_names)


def test_invalid_arguments_are_rejected(model, circuit):
    for arguments, message in (
        ({"edge_count": 0}, "at least 1"),
        ({"edge_count": 10**6}, "has only 262 edges"),
        ({"training_steps": -1}, "training_steps"),
    ):
        with pytest.raises(hw.InputError, match=message):
            model.find_circuit(PROMPT, SOURCE, *ANSWERS, **arguments)
    with pytest.raises(hw.InputError, match="equals its prompt"):
        model.find_circuit(PROMPT, PROMPT, *ANSWERS)
    with pytest.raises(hw.InputError, match="no edge 'm2->m0'"):
        circuit.compute_faithfulness(PROMPT, SOURCE, *ANSWERS, edges=["m2->m0"])
