"""Metrics, MLP and logit receivers, and a second source model, against PyTorch hooks on the Hugging Face model."""

import pytest
import tiny
import torch
from plain_hooks import EVERY_FAMILY, Hooks, assert_close, build_logit_weights

import headwise as hw

PROMPTS = ["The capital of Poland is", "Lima is a"]
SOURCES = ["The capital of France is", "Lima of a"]
TOWARD = [[" the capital of", " the capital is", " a"], [" 7"]]  # " 7" is a lone space and a digit


def encode(text):
    return tiny.build_tokenizer()(text)["input_ids"]


def compute_metric(hooks, metric, index, components):
    """`metric` on prompt `index`, with `components` from its source."""

    def compute_logprobs(prefix, patched_components):
        source = hooks.run(encode(SOURCES[index]) + prefix)[1]
        return hooks.run(encode(PROMPTS[index]) + prefix, patched_components, source)[0].log_softmax(-1)

    if metric == "kl":
        reference = compute_logprobs([], [])
        return (reference.exp() * (reference - compute_logprobs([], components))).sum()
    logprobs = torch.zeros(len(TOWARD[index]))
    for answer_index, token_ids in enumerate(map(encode, TOWARD[index])):
        for position, token_id in enumerate(token_ids):
            logprobs[answer_index] += compute_logprobs(token_ids[:position], components)[token_id]
    return logprobs.mean() if metric == "logprob" else logprobs.exp().mean()


@pytest.mark.parametrize("family", ["gemma2", "bloom"])
@pytest.mark.parametrize("metric", ["logprob", "probability", "kl"])
def test_named_metrics_match_hooks(family, metric):
    hf_model, model = tiny.build_model_pair(family)
    hooks = Hooks(hf_model)
    baseline, one_head, one_set = (
        torch.stack([compute_metric(hooks, metric, index, components) for index in range(2)])
        for components in ([], [(1, 2)], [(0, 1), (1, "mlp")])
    )
    effects = model.patch(PROMPTS, SOURCES, TOWARD, metric=metric)
    set_effects = model.patch_sets(PROMPTS, SOURCES, TOWARD, metric=metric, sets=[["0.1", "1.mlp"]])
    tolerances = {"atol": 1e-9 if metric == "probability" else 2e-5, "rtol": 5e-3}
    torch.testing.assert_close(effects.baseline, baseline, **tolerances)
    torch.testing.assert_close(effects.heads[:, 1, 2], one_head - baseline, **tolerances)
    torch.testing.assert_close(set_effects.effects[:, 0], one_set - baseline, **tolerances)


def test_kl_needs_no_answers_and_is_never_estimated():
    model = tiny.build_model_pair("llama")[1]
    edit = hw.Edit.scale("0.1", -1)
    effects = model.ablate(PROMPTS, to="zero", metric="kl", top=2, edit=edit)
    reference, ablated = (
        model.logits(PROMPTS, variant).log_softmax(-1) for variant in (edit, edit + hw.Edit.scale("1.2", 0))
    )
    assert effects.exact.all()
    assert_close(effects.heads[:, 1, 2], (reference.exp() * (reference - ablated)).sum(-1))
    assert_close(model.ablate_sets(PROMPTS, metric="kl", sets=[[]]).baseline, [0.0, 0.0])
    assert model.patch(PROMPTS, SOURCES, metric="kl", by="position").plot().axes


def test_callables_match_named_metrics_also_when_screened():
    model = tiny.build_model_pair("llama")[1]
    token_ids = [5, 6, 7, 8, 9, 10]
    arguments = PROMPTS * 3, SOURCES * 3
    expected = model.patch(*arguments, token_ids, metric="probability", top=3)
    actual = model.patch(*arguments, metric=lambda logits, index: logits.softmax(-1)[:, token_ids[index]], top=3)
    assert actual.exact.equal(expected.exact)
    torch.testing.assert_close(actual.heads, expected.heads, atol=1e-7, rtol=1e-3)
    actual = model.ablate(PROMPTS, metric=lambda logits: logits[:, 5] - logits[:, 6])
    assert_close(actual.heads, model.ablate(PROMPTS, 5, 6).heads)


@EVERY_FAMILY
def test_paths_into_mlps_and_logits_match_hooks(family):
    hf_model, model = tiny.build_model_pair(family)
    hooks = Hooks(hf_model)
    logit_weights = build_logit_weights(model, [" is"], [" the"])
    token_ids = encode(PROMPTS[0])
    clean_logits, clean = hooks.run(token_ids)
    source = hooks.run(encode(SOURCES[0]))[1]
    senders = [(model.architecture.attention_layers[0], 1), (0, "mlp"), (1, "mlp")]
    arguments = PROMPTS[0], SOURCES[0], " is", " the"
    sets = [[f"{layer}.{head}"] for layer, head in senders]
    into_logits = model.patch_sets(*arguments, sets=sets, into="logits").effects[0]
    into_mlp = model.patch_sets(*arguments, sets=sets, into="1.mlp").effects[0]
    for index, sender in enumerate(senders):
        logits, activations = hooks.run(token_ids, [sender], source, frozen=clean)
        assert_close(into_logits[index], (logits - clean_logits) @ logit_weights)
        received = clean if sender == (1, "mlp") else activations  # an MLP does not send to itself
        assert_close(into_mlp[index], hooks.compute_effect(token_ids, [(1, "mlp")], received, logit_weights))


def test_estimates_into_parallel_receivers_are_additive():
    model = tiny.build_model_pair("gpt_neox")[1]  # its MLP does not read the heads of its own layer

    def estimate_mlp_effects(into):
        return model.patch(PROMPTS, SOURCES, " is", " the", into=into, top=1).mlps

    assert not estimate_mlp_effects("0.mlp").any()
    assert estimate_mlp_effects("2.mlp")[:, 1].all()
    expected = estimate_mlp_effects("2.mlp") + estimate_mlp_effects("2.1.v")
    assert_close(estimate_mlp_effects(["2.mlp", "2.1.v"]), expected)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_source_model_matches_hooks(family):
    hf_model, model = tiny.build_model_pair(family)
    hf_source_model = tiny.build_model(family, seed=1)
    source_model = hw.load(hf_source_model, tiny.build_tokenizer())
    logit_weights = build_logit_weights(model, [" is"], [" the"])
    for sources in (None, SOURCES):
        effects = model.patch(PROMPTS, sources, " is", " the", source_model=source_model)
        for index, (prompt, source_prompt) in enumerate(zip(PROMPTS, sources or PROMPTS, strict=True)):
            source_logits, source = Hooks(hf_source_model).run(encode(source_prompt))
            expected = Hooks(hf_model).compute_effect(encode(prompt), [(1, 2)], source, logit_weights)
            assert_close(effects.heads[index, 1, 2], expected)
            assert_close(effects.source[index], source_logits @ logit_weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "accuracy"}, "metric must be"),
        ({"metric": "logprob", "toward": None}, "needs the correct answers"),
        ({"metric": lambda logits: logits[:, :2]}, "tensor of one value"),
        ({"metric": lambda logits: logits[:, -1, 0]}, "no position axis"),
        ({"metric": lambda logits: logits[0, 0].item(), "top": 1}, "differentiable"),
        ({"metric": lambda logits: logits.argmax(), "top": 1}, "differentiable"),
        ({"sources": None}, "needs `sources`"),
        ({"into": ["logits", "1.mlp"]}, "cannot combine"),
        ({"into": "9.mlp"}, "no MLP at layer 9"),
        ({"source_model": "gpt2"}, "must be a Model"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(hw.InputError, match=message):
        tiny.build_model_pair("gpt2")[1].patch(PROMPTS, **{"sources": SOURCES, "toward": " is"} | options)


def test_a_source_model_of_another_architecture_raises_input_error():
    with pytest.raises(hw.InputError, match="source_model must be a gpt2"):
        tiny.build_model_pair("gpt2")[1].patch(PROMPTS, metric="kl", source_model=tiny.build_model_pair("llama")[1])
