"""Finished rows leave a batch, and waiting prompts take over their KV cache slots."""

import random
from unittest import mock

import pytest
import tiny

import headwise as hw
from headwise.engine import engine
from headwise.engine.backends.packed import PackedBackend

OPTIONS = {"max_new_tokens": 10, "stop": ["a", "e", "i", "o"]}


def build_prompts(seed):
    """Prompts with duplicates and common prefixes."""
    rng = random.Random(seed)
    return [tiny.TEXT[rng.choice([0, 33]) :][: rng.randrange(3, 60, 4)] for _ in range(12)]


def limit_slots(monkeypatch, model, slot_budget, batch_factor=1000):
    monkeypatch.setattr(model.engine, "graph_pool", None)
    monkeypatch.setattr(model.engine, "compute_slot_budget", lambda _: slot_budget)
    monkeypatch.setattr(engine, "_CONTINUOUS_BATCH_FACTOR", batch_factor)


@pytest.mark.parametrize(
    ("family", "slot_budget", "temperature"),
    [("llama", 1, 0), ("llama", 400, 0), ("gemma2", 450, 0), ("gpt2", 500, 1)],
)
def test_replies_do_not_depend_on_the_slot_budget(monkeypatch, family, slot_budget, temperature):
    _, model = tiny.build_model_pair(family)
    prompts = build_prompts(slot_budget)
    edits = [hw.Edit.scale("2.1", -4), hw.Edit(), tiny.build_mixed_edit(model)]
    expected = model.sweep(prompts, edits, temperature=temperature, **OPTIONS)
    limit_slots(monkeypatch, model, slot_budget, 10_000)
    with mock.patch.object(
        PackedBackend, "_admit_prompts", autospec=True, side_effect=PackedBackend._admit_prompts
    ) as admit:
        assert model.sweep(prompts, edits, temperature=temperature, **OPTIONS) == expected
    assert admit.call_count > 1 and len({len(text) for text in expected[0]}) > 2


def test_waiting_prompts_share_decode_passes_within_the_slot_budget(monkeypatch):
    _, model = tiny.build_model_pair("llama")
    prompts = [f"{number} {tiny.PROMPTS[number % 6][:12]}" for number in range(30)]
    options = {"max_new_tokens": 12, "stop": list("aeiourstn")}
    expected = model.generate(prompts, **options)
    pass_counts = []
    for batch_factor in (1, 1000):
        limit_slots(monkeypatch, model, 300, batch_factor)
        with mock.patch.object(
            PackedBackend, "_run_decode_pass", autospec=True, side_effect=PackedBackend._run_decode_pass
        ) as decode:
            assert model.generate(prompts, **options) == expected
        assert all(call.args[1].slot_capacities[0] * model.n_layers <= 300 for call in decode.call_args_list)
        pass_counts.append(decode.call_count)
    assert pass_counts[1] < pass_counts[0]
