"""Early stopping: its validation set, its test for a plateau, and the shortened schedule."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tiny
import torch

import headwise as hw
from headwise.training.batching import BatchSampler
from headwise.training.config import TrainingConfig
from headwise.training.early_stopping import EarlyStopping
from headwise.training.examples import Objective, make_sft_example
from headwise.training.schedule import TrainingSchedule
from headwise.training.trainer import EditTrainer
from headwise.training.training_steps import TrainingSteps

CONFIG = TrainingConfig(steps=200).fill_defaults()


def make_objective(passage_count, batch_size):
    examples = [
        make_sft_example([10 + passage, 4, 5 + question], [9], 2)
        for passage in range(passage_count)
        for question in range(2)
    ]
    return Objective(examples, batch_size)


def test_explicit_steps_run_in_full_unless_early_stopping_is_requested():
    goal_defaults = TrainingConfig(steps=400)
    assert TrainingConfig().resolve([4] * 3, goal_defaults).resolve([4] * 3).early_stopping
    assert not TrainingConfig(steps=400).resolve([4] * 3, goal_defaults).early_stopping
    assert TrainingConfig(steps=400, early_stopping=True).resolve([4] * 3).early_stopping
    with pytest.raises(hw.InputError, match="early_stop_step=30"):
        TrainingConfig(steps=50, early_stop_step=30).resolve([4] * 3)


def test_validation_prefixes_train_only_after_the_last_validation_step():
    objective = make_objective(150, 8)
    early_stopping = EarlyStopping.from_objective(objective, CONFIG)
    sampler = BatchSampler(objective, CONFIG, "seed", early_stopping=early_stopping)
    prefixes = [{tuple(example.prefix) for example in sampler.get_training_batch(step)} for step in range(200)]
    validation_prefixes = {tuple(example.prefix) for example in early_stopping.examples}
    assert len(validation_prefixes) == 16
    assert validation_prefixes.isdisjoint(set().union(*prefixes[: early_stopping.validation_steps[-1]]))
    assert len(set().union(*prefixes)) == 150
    assert EarlyStopping.from_objective(make_objective(50, 8), CONFIG) is None


@pytest.mark.parametrize(
    ("validation_means", "noise", "training_losses", "expected"),
    [
        ([3, 0.1, 0.1], 0.01, [0.1, 0.1], True),
        ([3, 0.5, 0.9], 0.2, [0.4, 0.1], True),  # overfitting
        ([3, 0.5, 0.45], 0.01, [0.5, 0.45], False),  # a small gain
        ([3, 0.5, 0.5], 0.3, [0.5, 0.5], False),  # too noisy to rule out a gain
        ([3, 0.5, 0.7], 0.01, [0.5, 0.7], False),  # pruning raised both losses
        ([3, 3.1, 3.2], 0.01, [3, 3], False),  # learning has not started
    ],
)
def test_only_a_significant_plateau_stops_training(validation_means, noise, training_losses, expected):
    early_stopping = EarlyStopping.from_objective(make_objective(150, 8), CONFIG)
    rng = np.random.default_rng(0)
    for step, mean in zip((0, 20, 40), validation_means, strict=True):
        errors = torch.tensor(rng.normal(0, noise, len(early_stopping.examples)))
        early_stopping.record_losses(step, mean + errors - errors.mean())
    assert early_stopping.has_converged(40, torch.tensor(training_losses).repeat_interleave(20)) == expected


def test_an_early_stop_decays_the_learning_rate_and_finishes_the_pruning():
    schedule = TrainingSchedule(replace(CONFIG, early_stop_step=40))
    multipliers = [schedule.get_lr_multiplier(step) for step in range(schedule.step_count)]
    assert multipliers[7:41] == [1] * 34
    assert multipliers[40:] == pytest.approx(np.linspace(1, 1 / 40, 40))
    pruning = {step: multiple for step in range(80) if (multiple := schedule.get_head_multiple(step))}
    assert pruning == {20: 4, 42: 2, 50: 1}


def test_a_converged_run_ends_early_and_its_config_and_checkpoint_reproduce_it(tmp_path, monkeypatch):
    model = tiny.build_model_pair("gpt2")[1]
    objectives = [make_objective(100, 24)]
    config = TrainingConfig(
        first_layer=2, heads=3, steps=50, learning_rate=0.3, early_stopping=True, early_stopping_min_gain=0.2
    )
    result = EditTrainer(model, objectives, config, tmp_path).train()
    stop_step = result.config.early_stop_step
    assert len(result.loss_curve) == 2 * stop_step < 50
    assert f"after {2 * stop_step} of 50 steps" in result.notes[0]
    validation_steps = [record.step - 1 for record in result.loss_curve if record.validation_loss is not None]
    assert validation_steps == list(range(0, stop_step + 1, 5))
    assert EditTrainer(model, objectives, result.config, tmp_path / "again").train() == result

    run_step = TrainingSteps._run_step

    def run_step_or_interrupt(self, runner, step):
        if step == stop_step + 2:
            raise KeyboardInterrupt
        run_step(self, runner, step)

    monkeypatch.setattr("headwise.training.loop._SECONDS_BETWEEN_CHECKPOINTS", -1)
    with mock.patch.object(TrainingSteps, "_run_step", run_step_or_interrupt), pytest.raises(KeyboardInterrupt):
        EditTrainer(model, objectives, config, tmp_path / "resumed").train()
    assert EditTrainer(model, objectives, config, tmp_path / "resumed").train() == result
