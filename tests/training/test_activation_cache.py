"""The activation cache: its limit, the work that it saves, and results that do not depend on it."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tiny
import torch

from headwise.engine.training_forward import compute_prefix_kv
from headwise.training.activation_cache import ActivationCache
from headwise.training.batching import BatchSampler
from headwise.training.cache_plan import CacheBudget, plan_cache_entries
from headwise.training.config import TrainingConfig
from headwise.training.examples import Objective, make_kl_example, make_sft_example
from headwise.training.trainer import EditTrainer
from headwise.training.training_steps import TrainingSteps

CACHE_BYTES = 30_000
CONFIG = TrainingConfig(first_layer=1, heads=3, steps=12, cache_gigabytes=CACHE_BYTES / 1e9)
BUDGET = CacheBudget(max_bytes=400, frozen_token_bytes=2, token_bytes=1)


def make_passage_examples(passage_count, questions_per_passage=2):
    return [
        make_sft_example([10 + passage] * 20 + [5 + question], [9], 20)
        for passage in range(passage_count)
        for question in range(questions_per_passage)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_the_plan_covers_every_use_within_the_budget(seed):
    examples = make_passage_examples(30)
    step_indices = np.random.default_rng(seed).integers(len(examples), size=(50, 4))
    step_examples = [[examples[index] for index in indices] for indices in step_indices]
    entries = plan_cache_entries(step_examples, BUDGET)
    for step, batch in enumerate(step_examples):
        counts = Counter(id(example) for entry in entries if step in entry.steps for example in entry.examples)
        assert all(counts[id(example)] == 1 for example in batch)
        cached_entries = [entry for entry in entries if entry.steps[0] <= step < entry.steps[-1]]
        assert sum(BUDGET.estimate_bytes(entry.examples) for entry in cached_entries) <= BUDGET.max_bytes
    assert 30 < len(entries) < 150


@pytest.mark.parametrize(("questions_per_passage", "epochs"), [(2, 2), (12, 1), (2, 3)])
def test_shards_compute_each_prefix_once_and_draw_each_example_equally(questions_per_passage, epochs):
    examples = make_passage_examples(60, questions_per_passage)
    config = TrainingConfig(steps=epochs * len(examples) // 4).fill_defaults()
    sampler = BatchSampler(Objective(examples, 4), config, "seed", BUDGET)
    step_examples = [sampler.get_training_batch(step) for step in range(config.steps)]
    assert Counter(id(example) for batch in step_examples for example in batch) == dict.fromkeys(
        map(id, examples), epochs
    )
    assert len(plan_cache_entries(step_examples, BUDGET)) == 60


def test_a_group_fills_one_batch_in_every_epoch_and_shard():
    examples = [replace(make_kl_example([5, 6, 7], 1), group_id=index // 6) for index in range(240)]
    config = TrainingConfig(steps=67).fill_defaults()
    sampler = BatchSampler(Objective(examples, 6), config, "seed", BUDGET)
    assert all(len({example.group_id for example in sampler.get_training_batch(step)}) == 1 for step in range(67))


def test_the_weights_do_not_depend_on_where_activations_are_stored_or_on_damage_or_resuming(tmp_path, monkeypatch):
    monkeypatch.setattr("headwise.training.cache_plan._CHUNK_TOKENS", 60)
    model = tiny.build_model_pair("llama")[1]
    objectives = [Objective(make_passage_examples(12), 4)]
    run_step = TrainingSteps._run_step
    disk_bytes = []

    def train_with_callback(name, on_step):
        def run_step_with_callback(self, runner, step):
            run_step(self, runner, step)
            on_step(step, list((tmp_path / name).glob("states/*")))

        with mock.patch.object(TrainingSteps, "_run_step", run_step_with_callback):
            return EditTrainer(model, objectives, CONFIG, tmp_path / name).train()

    def measure_files(_, paths):
        disk_bytes.append(sum(path.stat().st_size for path in paths))

    def damage_files(_, paths):
        for path in paths:
            path.write_bytes(path.read_bytes()[:-4] + b"9999")

    def interrupt_step(step, _):
        if step == 5:
            raise KeyboardInterrupt

    with mock.patch("headwise.training.activation_cache.compute_prefix_kv", wraps=compute_prefix_kv) as compute_kv:
        expected = train_with_callback("memory", measure_files)
    assert sum(len(set(map(tuple, call.args[1]))) for call in compute_kv.call_args_list) == 12
    assert max(disk_bytes) == 0

    monkeypatch.setattr("headwise.training.tensor_store._MAX_CPU_BYTES", 0)
    monkeypatch.setattr("headwise.training.tensor_store.get_free_bytes", lambda _: 0)
    assert train_with_callback("disk", measure_files) == expected
    assert 0 < max(disk_bytes) < 1.15 * CACHE_BYTES  # these files are so small that their headers count
    assert train_with_callback("damaged", damage_files) == expected
    monkeypatch.setattr("headwise.training.loop._SECONDS_BETWEEN_CHECKPOINTS", -1)
    with pytest.raises(KeyboardInterrupt):
        train_with_callback("resumed", interrupt_step)
    assert not (tmp_path / "resumed" / "states").exists()
    monkeypatch.setattr("headwise.training.tensor_store._MAX_FREE_FRACTION", 0)  # as on a full disk
    assert train_with_callback("resumed", lambda *_: None) == expected


def test_the_reference_of_an_example_with_a_teacher_is_the_base_model_on_the_teacher(tmp_path):
    hf_model, model = tiny.build_model_pair("llama")
    plain_example = make_kl_example([5, 6, 7, 8, 9], 2)
    examples = [replace(plain_example, teacher_sequence=[20, 8, 9]), plain_example]
    cache = ActivationCache(model.engine, 1, [examples], BUDGET, tmp_path, hidden_state_ids=set(map(id, examples)))
    for base, sequence in zip(cache.get_activations(0, examples), ([20, 8, 9], [5, 6, 7, 8, 9]), strict=True):
        actual = model.engine.lm_head.compute_logits(base.final_hidden_states)
        torch.testing.assert_close(actual.cpu(), tiny.compute_logits(hf_model, sequence)[-2:].cpu(), atol=1e-3, rtol=0)
