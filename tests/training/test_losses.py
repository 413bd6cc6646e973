"""The losses and their gradients, against autograd on the plain formulas."""

from dataclasses import replace

import pytest
import tiny
import torch
import torch.nn.functional as F

from headwise.training import lens_trainer
from headwise.training.config import TrainingConfig
from headwise.training.examples import Objective, make_kl_example, make_sft_example
from headwise.training.losses import compute_dpo_loss, compute_kl, compute_losses

CONFIG = TrainingConfig().fill_defaults()


def test_the_kl_and_its_gradient_are_zero_at_the_biased_target():
    reference, logit_bias = torch.randn(2, 3, 9, generator=torch.Generator().manual_seed(0))
    for bias in (None, logit_bias):
        optimum = reference if bias is None else reference + bias
        assert all(tensor.abs().max() < 1e-6 for tensor in compute_kl(optimum, reference, bias, 0.2))
        assert (compute_kl(optimum + logit_bias, reference, bias, 0.2)[0] > 0.01).all()


@pytest.mark.parametrize("kind", ["sft", "kl", "biased", "protected", "token biases"])
def test_chunked_losses_match_autograd(kind, monkeypatch):
    lm_head = tiny.build_model_pair("gemma2")[1].engine.lm_head
    generator = torch.Generator().manual_seed(0)
    monkeypatch.setattr(lm_head, "max_chunk_rows", 2)
    hidden_states, reference = torch.randn(2, 5, 32, generator=generator).to(tiny.DEVICE)
    logit_bias = torch.randn(tiny.VOCAB_SIZE, generator=generator).to(tiny.DEVICE) if kind == "biased" else None
    logprobs = lm_head.compute_logits(hidden_states.requires_grad_()).log_softmax(-1)
    if kind == "sft":
        examples = [make_sft_example([3], [4, 5]), make_sft_example([3], [6, 7, 8])]
        reference = None
        token_losses = -logprobs[range(5), range(4, 9)]
    else:
        examples = [make_kl_example([3, 4], 2), make_kl_example([3, 4, 5], 3)]
        target_logits = lm_head.compute_logits(reference) + (0 if logit_bias is None else logit_bias)
        if kind == "token biases":
            examples[1] = replace(examples[1], token_biases=[(7, 3.0), (0, 0.0), (9, -2.0)])
            target_logits[[2, 4], [7, 9]] += torch.tensor([3.0, -2.0], device=tiny.DEVICE)
        target = target_logits.log_softmax(-1)
        forward, reverse = (
            F.kl_div(a, b, reduction="none", log_target=True).sum(1)
            for a, b in ((logprobs, target), (target, logprobs))
        )
        token_losses = forward if logit_bias is None else reverse + 0.2 * forward
    objective = Objective(examples, 2, logit_bias, protected_token_ids=[7, 9, 200] if kind == "protected" else ())
    actual = compute_losses(lm_head, objective, examples, hidden_states, reference, CONFIG)
    torch.testing.assert_close(actual, torch.stack([token_losses[:2].mean(), token_losses[2:].mean()]))
    if objective.protected_token_ids:
        token_losses = token_losses + (logprobs - target)[:, objective.protected_token_ids].square().mean(1)
    totals = actual[0] - 3 * actual[1], token_losses[:2].mean() - 3 * token_losses[2:].mean()
    torch.testing.assert_close(*(torch.autograd.grad(total, hidden_states) for total in totals))


def test_the_dpo_gradient_vanishes_only_above_zero_and_the_base_margin():
    def compute_gradient(margin, base_margin):
        logprobs = torch.tensor([-100.0, -100.0 - margin], requires_grad=True)
        compute_dpo_loss(logprobs, torch.tensor([-100.0, -100.0 - base_margin]), 1, CONFIG).backward()
        return float(logprobs.grad[1])

    assert (
        compute_gradient(-10, base_margin=-60)
        > compute_gradient(0, base_margin=-60)
        == pytest.approx(compute_gradient(30, base_margin=30))
    )
    assert 0 < compute_gradient(40, base_margin=-60) < compute_gradient(0, base_margin=0) / 100


def test_the_lens_gradient_is_that_of_the_kl_when_the_whole_vocabulary_is_drawn():
    model = tiny.build_model_pair("gpt_neox")[1]
    windows = model.tokens.encode(tiny.PROMPTS)
    trainer = lens_trainer.LensTrainer(model.engine, windows, range(3))
    trainer.backward(windows, 0)
    outputs, normed, _ = lens_trainer.capture_lens_inputs(model.engine, windows)
    maps, biases = trainer.build_maps()
    target, logprobs = (
        model.engine.lm_head.apply_unembedding(x).log_softmax(-1) for x in (normed, outputs @ maps + biases[:, None])
    )
    (expected,) = torch.autograd.grad((target.exp() * (target - logprobs)).sum(), trainer.map_offset)
    torch.testing.assert_close(trainer.map_offset.grad, expected, atol=1e-4, rtol=1e-3)
