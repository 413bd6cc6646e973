"""Forward passes with frozen prefixes, against the Hugging Face model and its own KV cache."""

from unittest import mock

import numpy as np
import pytest
import tiny
import torch

import headwise as hw
from headwise.edits.hook import Delta, hook_all_projections
from headwise.engine.training_forward import compute_prefix_kv, compute_scored_hidden_states
from headwise.modeling.architecture import ModelArchitecture
from headwise.training.activation_cache import ActivationCache
from headwise.training.cache_plan import CacheBudget
from headwise.training.examples import make_dpo_example, make_sft_example

BUDGET = CacheBudget(max_bytes=1 << 20, frozen_token_bytes=1, token_bytes=1)


def make_random_examples(seed):
    """Over two tokens, so that prefixes are shared, and frozen to different lengths."""
    rng = np.random.default_rng(seed)
    examples = []
    for _ in range(8):
        prompt, chosen, rejected = (
            rng.integers(5, 7, rng.integers(1, max_length)).tolist() for max_length in (9, 4, 4)
        )
        frozen_length = int(rng.integers(len(prompt)))
        examples += [
            make_sft_example(prompt, chosen, frozen_length),
            make_dpo_example(prompt, chosen, rejected, frozen_length // 2),
        ]
    return examples


def compute_hf_logits(hf_model, deltas, sequence, scored_length, frozen_length):
    token_ids = torch.tensor([sequence], device=hf_model.device)
    past = None
    if frozen_length:
        with torch.no_grad():
            past = hf_model(token_ids[:, :frozen_length], use_cache=True).past_key_values
    with hook_all_projections(ModelArchitecture(hf_model), deltas):
        return hf_model(token_ids[:, frozen_length:], past_key_values=past).logits[0, -scored_length:]


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize(
    ("family", "first_layer"), [("gpt2", 0), ("llama", 1), ("gemma2", 1), ("gpt_neox", 2), ("bloom", 1)]
)
def test_logits_and_gradients_match_the_hugging_face_model(family, first_layer, tmp_path):
    hf_model = tiny.build_model(family).requires_grad_(False)
    hf_model.save_pretrained(tmp_path / "model")
    tiny.build_tokenizer().save_pretrained(tmp_path / "model")
    model = hw.load(tmp_path / "model")  # by name, so that its weights are prepacked
    examples = make_random_examples(first_layer)
    update = tiny.build_mixed_edit(model).layers[1]
    up = update.up.to(tiny.DEVICE).requires_grad_()
    deltas = {first_layer: Delta(down=update.down.to(up), up=up)}
    cache = ActivationCache(model.engine, first_layer, [examples], BUDGET, tmp_path, is_packed=family != "bloom")
    activations = cache.get_activations(0, examples)
    rows = [row for example, base in zip(examples, activations, strict=True) for row in base.build_rows(example)]
    actual = model.engine.lm_head.compute_logits(
        compute_scored_hidden_states(model.engine, rows, cache.remaining_layers, deltas)
    )
    expected = torch.cat(
        [compute_hf_logits(hf_model, deltas, row.token_ids, row.scored_length, row.frozen_length) for row in rows]
    )
    checkpointed = model.engine.lm_head.compute_logits(
        compute_scored_hidden_states(model.engine, rows, cache.remaining_layers, deltas, checkpointing=True)
    )
    assert any(row.frozen_length for row in rows) == (family != "bloom")
    gradients = [
        torch.autograd.grad(logits.log_softmax(-1)[:, 5].sum(), up)[0] for logits in (actual, expected, checkpointed)
    ]
    torch.testing.assert_close(gradients[2], gradients[0])
    assert (actual - expected).norm() < 2e-3 * expected.norm()
    assert (gradients[0] - gradients[1]).norm() < 5e-3 * gradients[1].norm()


def test_a_shared_prefix_is_computed_once_for_non_adjacent_examples(tmp_path, monkeypatch):
    monkeypatch.setattr("headwise.training.cache_plan._CHUNK_TOKENS", 30)
    examples = [
        make_sft_example([passage] * 20 + [question], [9], 20) for question in (5, 6, 7) for passage in range(10, 16)
    ]
    with mock.patch("headwise.training.activation_cache.compute_prefix_kv", wraps=compute_prefix_kv) as compute_kv:
        engine = tiny.build_model_pair("llama")[1].engine
        cache = ActivationCache(engine, 1, [[example] for example in examples], BUDGET, tmp_path)
        activations = [cache.get_activations(step, [example])[0] for step, example in enumerate(examples)]
    assert sorted(first for call in compute_kv.call_args_list for first in {row[0] for row in call.args[1]}) == [
        *range(10, 16)
    ]
    first, *others = (activations[index].prefix_kv for index in (0, 6, 1))
    assert [first.equal(other) for other in others] == [True, False]
