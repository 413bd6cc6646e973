"""`EditTrainer`: its results, KL limits, custom losses and files."""

import logging
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F

import headwise as hw
from headwise.runs import cache
from headwise.training.activation_cache import ActivationCache
from headwise.training.config import TrainingConfig
from headwise.training.examples import Objective, make_dpo_example, make_kl_example, make_sft_example
from headwise.training.head_lora import HeadLoRA, SteeringVector
from headwise.training.trainer import EditTrainer
from headwise.training.training_steps import TrainingSteps

CONFIG = TrainingConfig(first_layer=1, heads=3, steps=30, learning_rate=0.1)
SHORT_CONFIG = replace(CONFIG, steps=4)


def run_trainer(model, objectives, config, work_directory):
    return EditTrainer(model, objectives, config, work_directory).train()


def train_edit(*arguments):
    return sum(run_trainer(*arguments).edits.values())


def make_sft_objective(model, frozen_length=0):
    pairs = model.tokens.encode_pairs(tiny.PROMPTS[:2], [" Warsaw"] * 2)
    return Objective([make_sft_example(*pair, frozen_length) for pair in pairs], 2)


def make_random_sequences(seed, count, min_token_id=20):
    return np.random.default_rng(seed).integers(min_token_id, min_token_id + 150, (count, 12)).tolist()


def make_kl_objective(sequences, max_kl):
    return Objective([make_kl_example(sequence, len(sequence)) for sequence in sequences], 2, max_kl=max_kl)


def make_objectives(model, max_kl=0.01, sequence_count=3):
    return [make_sft_objective(model, 2), make_kl_objective(make_random_sequences(0, sequence_count), max_kl)]


def measure_gain(model, edit):
    return model.logprobs(tiny.PROMPTS[:2], " Warsaw", edit) - model.logprobs(tiny.PROMPTS[:2], " Warsaw")


def measure_kl(hf_model, edit, sequences):
    base_logprobs = torch.cat([tiny.compute_logits(hf_model, sequence) for sequence in sequences]).log_softmax(-1)
    with edit.applied(hf_model):
        logprobs = torch.cat([tiny.compute_logits(hf_model, sequence) for sequence in sequences]).log_softmax(-1)
    return float((base_logprobs.exp() * (base_logprobs - logprobs)).sum(1).mean())


def spy_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "bloom"])
def test_the_trainer_reaches_a_goal_on_few_heads_and_max_kl_restrains_it(family, tmp_path):
    hf_model, model = tiny.build_model_pair(family)
    sequences = make_random_sequences(0, 1)
    kl_values = []
    for max_kl in (0.001, 10):
        objectives = [make_sft_objective(model, 1), Objective([], 1), make_kl_objective(sequences, max_kl)]
        head_edits = run_trainer(model, objectives, CONFIG, tmp_path).edits
        kl_values.append(measure_kl(hf_model, sum(head_edits.values()), sequences))
    assert len(head_edits) == 3
    assert (measure_gain(model, sum(head_edits.values())) > 1).all()
    assert kl_values[0] < kl_values[1] / 3
    for name, edit in head_edits.items():
        ((layer, layer_edit),) = edit.layers.items()
        (head,) = layer_edit.down.unflatten(1, (model.n_heads, -1)).any(2).any(0).nonzero()[:, 0]
        assert name == f"{layer}.{head}" and layer >= 1 and not layer_edit.scales and layer_edit.bias is None


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_a_hybrid_is_trained_on_the_heads_that_it_has(family, tmp_path):
    model = tiny.build_model_pair(family)[1]
    config = replace(SHORT_CONFIG, first_layer=0, heads=99)
    result = run_trainer(model, [make_sft_objective(model, 1)], config, tmp_path)
    assert len(result.edits) == result.config.heads == sum(model.architecture.head_counts)
    assert "not 99" in result.notes[0]
    assert measure_gain(model, sum(result.edits.values())).sum() > 0


def test_training_ends_near_each_max_kl_on_unseen_text_though_its_examples_repeat(tmp_path):
    """The strength search then brings the KL within the limits."""
    hf_model, model = tiny.build_model_pair("gpt2")
    limits = {20: 0.1, 170: 0.04}
    kl_objectives = [make_kl_objective(make_random_sequences(0, 160, token), limit) for token, limit in limits.items()]
    config = replace(CONFIG, steps=120, learning_rate=0.05)
    edit = train_edit(model, [make_sft_objective(model), *kl_objectives], config, tmp_path)
    ratios = [measure_kl(hf_model, edit, make_random_sequences(1, 60, token)) / limits[token] for token in limits]
    assert 0.5 < min(ratios) <= max(ratios) < 1.3


def test_dpo_makes_the_chosen_reply_likelier(tmp_path):
    model = tiny.build_model_pair("llama")[1]
    for chosen, rejected in ((" Paris", " Warsaw"), (" Warsaw", " Paris")):
        reply_ids = model.tokens.tokenize([chosen, rejected])
        pairs = [make_dpo_example(prompt_ids, *reply_ids) for prompt_ids in model.tokens.encode(tiny.PROMPTS)]
        edit = train_edit(model, [Objective(pairs, 6)], CONFIG, tmp_path)
        assert (model.logprobs(tiny.PROMPTS, chosen, edit) > model.logprobs(tiny.PROMPTS, rejected, edit)).all()


def test_a_steering_vector_is_trained_at_the_first_layer(tmp_path):
    model = tiny.build_model_pair("gpt2")[1]
    (edit,) = EditTrainer(model, [make_sft_objective(model)], CONFIG, tmp_path, SteeringVector).train().edits.values()
    assert repr(edit) == "Edit(vector at layer 1)"
    assert (measure_gain(model, edit) > 1).all()


@pytest.mark.parametrize(
    ("heads", "rank", "layer_rank", "vllm_rank"),
    [(3, 8, 16, None), (4, 8, 16, None), (2, 16, 16, None), (8, 8, 32, 32), (8, 16, 64, 64), (8, 20, 80, 128)],
)
def test_the_requested_rank_is_used_and_a_note_names_the_vllm_flag(heads, rank, layer_rank, vllm_rank, tmp_path):
    model = tiny.build_model_pair("gpt2")[1]
    result = run_trainer(model, [make_sft_objective(model)], replace(SHORT_CONFIG, heads=heads, rank=rank), tmp_path)
    assert result.config.rank == rank
    assert [len(update.down) for edit in result.edits.values() for update in edit.layers.values()] == [rank] * heads
    assert max(len(update.down) for update in sum(result.edits.values()).layers.values()) == layer_rank
    if vllm_rank is None:
        assert result.notes == []
    else:
        assert f"--max-lora-rank {vllm_rank}." in result.notes[0]


def test_the_resolved_config_reproduces_the_edit(tmp_path):
    model = tiny.build_model_pair("gpt2")[1]
    result = run_trainer(model, make_objectives(model), replace(SHORT_CONFIG, heads=8, max_layer_rank=8), tmp_path)
    assert (result.config.rank, result.config.batch_size) == (2, 2)
    assert run_trainer(model, make_objectives(model), result.config, tmp_path / "again") == result


@pytest.mark.parametrize(
    "override",
    [
        {"batch_size": 1},
        {"seed": 1},
        {"warmup_ratio": 0.9, "decay_ratio": 0},
        {"adam_betas": (0.5, 0.5)},
        {"pruning_schedule": ()},
        {"down_init_std": 0.1},
        {"head_update_scale": 0.5},
        {"dpo_beta": 1},
        {"sft_weight": 0},
        {"kl_gain": 1},
        {"kl_initial_coefficient": 30},
    ],
    ids=str,
)
def test_a_config_field_changes_the_edit_despite_an_earlier_checkpoint(override, tmp_path):
    model = tiny.build_model_pair("gpt2")[1]
    objectives = [*make_objectives(model), Objective([make_dpo_example([5, 6], [7], [8])], 1)]
    default_edit = train_edit(model, objectives, SHORT_CONFIG, tmp_path)
    assert train_edit(model, objectives, replace(SHORT_CONFIG, **override), tmp_path) != default_edit


def test_the_loss_curve_and_the_log_have_each_steps_losses(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("headwise.progress._LOG_INTERVAL_SECONDS", 0)
    model = tiny.build_model_pair("gpt2")[1]
    objectives = [make_sft_objective(model), *[make_kl_objective(make_random_sequences(0, 8), 0.01)] * 2]
    with caplog.at_level(logging.INFO, "headwise"):
        curve = run_trainer(model, objectives, replace(CONFIG, steps=6), tmp_path).loss_curve
    names = ["sft", "kl", "kl (2)"]
    assert [(record.step, record.objective) for record in curve] == [(n, name) for n in range(1, 7) for name in names]
    token_count = len(objectives[0].examples[0].targets)
    base_loss = -float(model.logprobs(tiny.PROMPTS[:2], " Warsaw").mean()) / token_count
    assert (curve[0].loss, curve[0].weight, curve[0].validation_loss) == (pytest.approx(base_loss, rel=1e-3), 1, None)
    assert (curve[1].loss, curve[1].weight) == pytest.approx((0, 3), abs=1e-4)
    assert curve[-3].loss < curve[0].loss
    assert curve[-1].validation_loss > 0
    assert f"training step: 6/6, loss {sum(record.loss * record.weight for record in curve[-3:]):.4f}" in caplog.text


def test_an_interrupted_run_resumes_to_the_same_weights_and_loss_curve(tmp_path, monkeypatch):
    model = tiny.build_model_pair("llama")[1]
    config = replace(CONFIG, steps=10)
    objectives = make_objectives(model, sequence_count=12)
    expected = run_trainer(model, objectives, config, tmp_path / "uninterrupted")
    steps = []
    run_step = TrainingSteps._run_step

    def interrupt_once(self, runner, step):
        steps.append(step)
        if len(steps) == 4:
            raise KeyboardInterrupt
        run_step(self, runner, step)

    monkeypatch.setattr("headwise.training.loop._SECONDS_BETWEEN_CHECKPOINTS", -1)
    monkeypatch.setattr(TrainingSteps, "_run_step", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run_trainer(model, objectives, config, tmp_path)
    resumed = run_trainer(model, objectives, config, tmp_path)
    assert resumed == expected and list(resumed.edits) == list(expected.edits)
    assert steps == [0, 1, 2, 3, *range(3, 10)]


def compute_cross_entropy(logits, base_logits, targets):
    return F.cross_entropy(logits, targets)


def compute_forward_kl(logits, base_logits, targets):
    return F.kl_div(logits.log_softmax(-1), base_logits.log_softmax(-1), reduction="batchmean", log_target=True)


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_custom_losses_in_plain_pytorch_train_like_the_built_in_ones(family, tmp_path):
    model = tiny.build_model_pair(family)[1]
    sft, kl = make_objectives(model, max_kl=None)
    expected = run_trainer(model, [sft, kl], SHORT_CONFIG, tmp_path)
    custom_objectives = [replace(sft, loss=compute_cross_entropy), replace(kl, loss=compute_forward_kl, name="drift")]
    actual = run_trainer(model, custom_objectives, SHORT_CONFIG, tmp_path)
    assert [record.objective for record in actual.loss_curve[:2]] == ["custom", "drift"]
    expected_losses = [record.loss for record in expected.loss_curve]
    assert [record.loss for record in actual.loss_curve] == pytest.approx(expected_losses, rel=1e-3, abs=1e-4)


def test_a_custom_loss_gets_the_base_models_logits_on_a_pair_that_dpo_uses_too(tmp_path):
    hf_model, model = tiny.build_model_pair("gpt2")
    pairs = [make_dpo_example([5, 6], [7, 8], [9])]
    loss = mock.Mock(side_effect=compute_cross_entropy)
    run_trainer(model, [Objective(pairs, 1), Objective(pairs, 1, loss=loss)], SHORT_CONFIG, tmp_path)
    logits, base_logits, targets = loss.call_args.args
    expected = tiny.compute_logits(hf_model, [5, 6, 7])[[1, 2, 1]]
    torch.testing.assert_close(base_logits.cpu(), expected.cpu(), atol=1e-3, rtol=1e-3)
    assert not torch.allclose(logits, base_logits, atol=1e-2)
    assert targets.tolist() == [7, 8, 9]


def test_a_custom_loss_resumes_only_under_its_own_loss_id(tmp_path):
    model = tiny.build_model_pair("gpt2")[1]

    def train_with_sign(sign, loss_id):
        loss = mock.Mock(side_effect=lambda logits, base_logits, targets: sign * F.cross_entropy(logits, targets))
        objective = replace(make_sft_objective(model), loss=loss, loss_id=loss_id)
        gain = measure_gain(model, train_edit(model, [objective], SHORT_CONFIG, tmp_path)).sum()
        assert sign * gain > 0
        return loss.called

    assert train_with_sign(1, None) and train_with_sign(-1, None)
    assert train_with_sign(1, "raise") and train_with_sign(-1, "lower")
    assert not train_with_sign(1, "raise")


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda logits, *_: 1.0, "not float"),
        (lambda logits, *_: logits.mean(1), "shape"),
        (lambda logits, *_: logits.detach().sum(), "no gradient"),
        (lambda logits, *_: logits.sum() * torch.nan, "not finite"),
    ],
)
def test_an_invalid_custom_loss_is_refused_by_name(loss, cause, tmp_path):
    model = tiny.build_model_pair("gpt2")[1]
    with pytest.raises(hw.InputError, match=f"'mine'.*{cause}"):
        run_trainer(model, [replace(make_sft_objective(model), loss=loss, name="mine")], SHORT_CONFIG, tmp_path)


def test_a_changed_model_does_not_resume_from_a_checkpoint(tmp_path):
    changed_hf_model = tiny.build_model("llama")
    changed_hf_model.model.layers[0].mlp.up_proj.weight.data[3, 5] += 1
    changed_model = hw.load(changed_hf_model, tiny.build_tokenizer())
    model = tiny.build_model_pair("llama")[1]
    objectives = make_objectives(model)
    first_edit = train_edit(model, objectives, SHORT_CONFIG, tmp_path)
    expected = train_edit(changed_model, objectives, SHORT_CONFIG, tmp_path / "fresh")
    assert train_edit(changed_model, objectives, SHORT_CONFIG, tmp_path) == expected != first_edit


@pytest.mark.parametrize("upgraded", ["torch", "transformers", "source"])
def test_an_upgrade_invalidates_checkpoints(upgraded, tmp_path, monkeypatch):
    model = tiny.build_model_pair("llama")[1]
    run_trainer(model, make_objectives(model), SHORT_CONFIG, tmp_path)
    if upgraded == "source":
        monkeypatch.setattr(cache, "compute_source_digest", lambda: "later")
    else:
        monkeypatch.setitem(cache.get_versions(), upgraded, "later")
    with spy_on(ActivationCache, "_compute_activations") as compute, spy_on(HeadLoRA, "on_backward_end") as step:
        run_trainer(model, make_objectives(model), SHORT_CONFIG, tmp_path)
    assert compute.called
    assert step.call_count == SHORT_CONFIG.steps


def test_a_finished_checkpoint_needs_no_activation_cache(tmp_path):
    model = tiny.build_model_pair("llama")[1]
    expected = run_trainer(model, make_objectives(model), SHORT_CONFIG, tmp_path)
    with spy_on(ActivationCache, "_compute_activations") as compute:
        assert run_trainer(model, make_objectives(model), SHORT_CONFIG, tmp_path) == expected
    assert not compute.called
    assert [path.name.partition("-")[0] for path in tmp_path.iterdir()] == ["checkpoint"]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-9] + b"9" * 9])
def test_damaged_files_are_recomputed(damage, tmp_path):
    model = tiny.build_model_pair("llama")[1]
    expected = run_trainer(model, make_objectives(model), SHORT_CONFIG, tmp_path)
    contents = {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")}
    for path, data in contents.items():
        path.write_bytes(damage(data))
    assert run_trainer(model, make_objectives(model), SHORT_CONFIG, tmp_path) == expected
    assert len(contents) == 1 and all(path.read_bytes() == data for path, data in contents.items())


def test_what_cannot_be_trained_is_refused_before_anything_is_written(tmp_path):
    model = tiny.build_model_pair("gpt2")[1]
    for objectives, config, cause in (
        ([Objective([], 1)], CONFIG, "no examples"),
        ([make_sft_objective(model)], replace(CONFIG, first_layer=3), "from 0 to 2"),
        ([Objective([make_kl_example([5] * 129, 1)], 1)], CONFIG, "129 tokens"),
    ):
        with pytest.raises(hw.InputError, match=cause):
            run_trainer(model, objectives, config, tmp_path)
    assert not list(tmp_path.iterdir())
