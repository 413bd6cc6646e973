"""Patching and ablation against PyTorch hooks on the Hugging Face model."""

from contextlib import ExitStack

import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from plain_hooks import EVERY_FAMILY, Hooks, assert_close, build_logit_weights

import headwise as hw
from headwise.edits.heads import Head
from headwise.engine import activation_patching as engine_patching
from headwise.engine import prefix_tree
from headwise.interpretability import activation_patching
from headwise.modeling.weights import get_weight_matrix

PAIRS = [
    ("The capital of Poland is", "The capital of France is"),
    ("The capital of Poland is the capital of", "The capital of France is the capital of"),  # extends the first
    ("The capital of Poland is", "The is of Poland is"),  # the same prompt, with another source
    ("The capital of Poland is", "The capital of Poland is"),
    ("Q", "A"),
    tuple(f"The capital of {country} is the capital of the capital of the capital" for country in ("Poland", "France")),
]
PROMPTS, SOURCES = map(list, zip(*PAIRS, strict=True))
ANSWERS = " is", " the"


def sample_components(model):
    return [(layer, (layer + 1) % 4) for layer in model.architecture.attention_layers] + [(0, "mlp"), (2, "mlp")]


def get_effects(effects, component):
    layer, head = component
    return effects.mlps[:, layer] if head == "mlp" else effects.heads[:, layer, head]


def prepare_family(family):
    hf_model, model = tiny.build_model_pair(family)
    hooks = Hooks(hf_model)
    all_source_activations = [hooks.run(row)[1] for row in model.tokens.encode(SOURCES)]
    return model, hooks, list(zip(model.tokens.encode(PROMPTS), all_source_activations, strict=True))


@EVERY_FAMILY
def test_patching_matches_hooks(family):
    model, hooks, rows = prepare_family(family)
    effects = model.patch(PROMPTS, SOURCES, *ANSWERS)
    logit_weights = build_logit_weights(model, [" is"], [" the"])
    for component in sample_components(model):
        assert_close(
            get_effects(effects, component),
            [
                hooks.compute_effect(ids, [component], source_activations, logit_weights)
                for ids, source_activations in rows
            ],
        )
    assert_close(effects.baseline, model.logits(PROMPTS) @ logit_weights)
    assert_close(effects.source, model.logits(SOURCES) @ logit_weights)
    assert (
        effects.heads.shape == (6, model.n_layers, 4)
        and effects.exact[model.architecture.attention_layers].all()
        and not effects.heads[3].any()
    )


@pytest.mark.parametrize("family", ["gpt_neox", "gemma2", "granite", "falcon", "gemma4_text"])
def test_ablation_matches_hooks(family):
    hf_model, model = tiny.build_model_pair(family)
    hooks = Hooks(hf_model)
    rows = model.tokens.encode(PROMPTS[:2])
    logit_weights = build_logit_weights(model, [" is", " a"])
    runs = [hooks.run(ids)[1] for ids in rows]
    mean = {site: torch.cat([run[site] for run in runs]).mean(0) for site in hooks.sites}
    effects = model.ablate(PROMPTS[:2], {" is", " a"})
    for component in sample_components(model):
        assert_close(
            get_effects(effects, component),
            [hooks.compute_effect(ids, [component], mean, logit_weights) for ids in rows],
        )


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "bloom"])
def test_zero_ablation_is_a_scale_of_zero(family):
    model = tiny.build_model_pair(family)[1]
    effects = model.ablate(PROMPTS, *ANSWERS, to="zero")
    change = model.logits(PROMPTS, edit=effects.edit(1)) - model.logits(PROMPTS)
    assert_close(
        get_effects(effects, Head.parse(effects.top(1)[0][0])), change @ build_logit_weights(model, [" is"], [" the"])
    )


@pytest.mark.parametrize("family", ["gpt_neox", "gemma2", "gpt_neo"])
def test_positions_and_sets_match_hooks_under_an_edit(family):
    model = tiny.build_model_pair(family)[1]
    edit = tiny.build_mixed_edit(model)
    logit_weights = build_logit_weights(model, [" is"], [" the"])
    effects = model.patch(PROMPTS[:3], SOURCES[:3], *ANSWERS, by="position", edit=edit)
    sets = [["2.3", "0.1", "1.mlp"], [], [(1, 2), "L1H0"]]
    set_effects = model.patch_sets(PROMPTS[:3], SOURCES[:3], *ANSWERS, sets=sets, edit=edit)
    hooks = Hooks(tiny.build_model(family))
    for layer, delta in model._prepare_deltas(edit).items():  # as a wrapper, so that the oracle's hooks come first
        projection = hooks.architecture.projections[layer]
        projection.forward = lambda z, forward=projection.forward, d=delta: d.add_update(z, forward(d.scale_inputs(z)))
    for row, (ids, source) in enumerate(zip(*map(model.tokens.encode, (PROMPTS[:3], SOURCES[:3])), strict=True)):
        source_activations = hooks.run(source)[1]
        for component in [(1, 2), (0, "mlp")]:
            expected = [
                hooks.compute_effect(ids, [component], source_activations, logit_weights, position)
                for position in range(len(ids))
            ]
            assert_close(get_effects(effects, component)[row], expected + [0] * (effects.heads.shape[-1] - len(ids)))
        components = [[(2, 3), (0, 1), (1, "mlp")], [], [(1, 2), (1, 0)]]
        assert_close(
            set_effects.effects[row],
            [
                hooks.compute_effect(ids, component_set, source_activations, logit_weights)
                for component_set in components
            ],
        )
    assert effects.labels[0] == ["The", " capital", " of", " Poland", " is"] and set_effects.sets[2] == ["1.2", "1.0"]


def get_qkv_channels(hooks, layer, kind):
    """By family: the module that computes queries, keys or values, and which of its outputs they are."""
    attention = hooks.architecture.attentions[layer]
    size = hooks.architecture.head_sizes[layer]
    index = "qkv".index(kind)
    modules = {n.rpartition(".")[2]: m for n, m in attention.named_modules()}
    family = hooks.architecture.family
    if f"{kind}_proj" in modules:
        return modules[f"{kind}_proj"], slice(None)
    if family in ("gpt_neox", "bloom"):
        return modules["query_key_value"], torch.arange(12 * size) // size % 3 == index
    name, shared = {"gpt2": ("c_attn", 4), "phi3": ("qkv_proj", 2), "falcon": ("query_key_value", 1)}[family]
    edges = [0, 4 * size, (4 + shared) * size, None]
    return modules[name], slice(*edges[index : index + 2])


def compute_path_effect(hooks, ids, source_activations, sender, receivers, logit_weights):
    """Wang et al.'s passes. A receiver's patched output is computed in a separate pass, since keys may be shared."""
    receiver_inputs = {}
    outputs = {}
    components = []
    with ExitStack() as capture_hooks:
        for module in {get_qkv_channels(hooks, layer, kind)[0] for layer, _, kinds in receivers for kind in kinds}:
            capture_hooks.enter_context(
                module.register_forward_hook(lambda m, _, y: receiver_inputs.update({m: y.clone()}))
            )
        frozen = hooks.run(ids)[1]
        hooks.run(ids, [sender], source_activations, frozen=frozen)
    for layer, head, kinds in receivers:
        with ExitStack() as patch_hooks:
            for module, channels in (get_qkv_channels(hooks, layer, kind) for kind in kinds):
                patch_hooks.enter_context(
                    module.register_forward_hook(
                        lambda m, _, y, channels=channels: y.__setitem__(
                            (..., channels), receiver_inputs[m][..., channels]
                        )
                    )
                )
            head_outputs = hooks.run(ids, components, outputs)[1][layer, "heads"]
        head_channels = hooks.get_head_channels(layer, head)
        outputs.setdefault((layer, "heads"), head_outputs.clone())[:, head_channels] = head_outputs[:, head_channels]
        components.append((layer, head))
    return hooks.compute_effect(ids, components, outputs, logit_weights)


@EVERY_FAMILY
def test_path_patching_matches_hooks(family):
    model, hooks, rows = prepare_family(family)
    receivers = [
        r for r in [(1, 0, "v"), (1, 3, "qk"), (2, 1, "k"), (2, 2, "q")] if r[0] in model.architecture.attention_layers
    ]
    if getattr(model.architecture.config, "num_kv_shared_layers", 0):  # layer 2 reads the keys and values of layer 0
        receivers.remove((2, 1, "k"))
        with pytest.raises(hw.InputError, match="layer 2 has no keys"):
            model.patch(*PAIRS[0], *ANSWERS, into="2.1.k")
    into = [f"{layer}.{head}.{kind}" for layer, head, kinds in receivers for kind in kinds]
    effects = model.patch(PROMPTS[1:3], SOURCES[1:3], *ANSWERS, into=into)
    logit_weights = build_logit_weights(model, [" is"], [" the"])
    for sender in sample_components(model):
        assert_close(
            get_effects(effects, sender),
            [compute_path_effect(hooks, *row, sender, receivers, logit_weights) for row in rows[1:3]],
        )
    assert effects.mlps[:, 0].abs().min() > 0 and not effects.heads[:, 2].any()


@EVERY_FAMILY
def test_estimates_match_gradients_and_top_heads_are_exact(family):
    model, hooks, rows = prepare_family(family)
    logit_weights = build_logit_weights(model, [" is"], [" the"])
    effects = model.patch(PROMPTS[:3], SOURCES[:3], *ANSWERS, top=2)
    exact = model.patch(PROMPTS[:3], SOURCES[:3], *ANSWERS)
    assert effects.exact.sum() == 2 and not effects.exact_mlps.any()
    assert_close(effects.heads[:, effects.exact], exact.heads[:, effects.exact])
    gradients = torch.stack(
        [hooks.estimate_effects(ids, source_activations, logit_weights) for ids, source_activations in rows[:3]]
    )
    assert_close(effects.heads[:, ~effects.exact], gradients[:, ~effects.exact])
    sizes = gradients.mean(0).abs()
    assert sizes[effects.exact].min() >= sizes[~effects.exact].max()


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize("into", [None, ["1.2.v", "2.0.k"]])
def test_estimates_by_position_and_along_paths_match_finite_differences(family, into, monkeypatch):
    model = tiny.build_model_pair(family)[1]
    interpolate = engine_patching._ActivationPatcher._interpolate_outputs
    effects = model.patch(PROMPTS[:3], SOURCES[:3], *ANSWERS, by="position", into=into, top=1)
    perturbed_effects = []
    for step in (0.01, -0.01):
        monkeypatch.setattr(
            engine_patching._ActivationPatcher,
            "_interpolate_outputs",
            lambda self, point, nodes, gates, outputs, step=step: interpolate(
                self, point, nodes, gates * step, outputs
            ),
        )
        perturbed_effects.append(model.patch(PROMPTS[:3], SOURCES[:3], *ANSWERS, by="position", into=into).heads)
    gradients = (perturbed_effects[0] - perturbed_effects[1]) / 0.02
    torch.testing.assert_close(effects.heads[:, ~effects.exact], gradients[:, ~effects.exact], atol=3e-3, rtol=0.02)
    assert effects.heads[:, ~effects.exact].abs().max() > 0.03


@pytest.mark.parametrize("by", ["head", "position"])
def test_screening_measures_an_underestimated_head(by, monkeypatch):
    model = tiny.build_model_pair("llama")[1]
    estimates = activation_patching.Replacement.estimate_effects
    prompts, sources = ([side] * 5 + [longer] for side, longer in zip(PAIRS[0], PAIRS[1], strict=True))
    strongest = Head.parse(model.patch(prompts, sources, *ANSWERS, by=by).top(1)[0][0])

    def underestimate_effects(self, patching):
        effects = estimates(self, patching)
        effects[:, *strongest] = 0
        return effects

    monkeypatch.setattr(activation_patching.Replacement, "estimate_effects", underestimate_effects)
    effects = model.patch(prompts, sources, *ANSWERS, by=by, top=5)
    assert effects.exact[strongest] and effects.exact.sum() == 5
    assert not model.patch(prompts[:4], sources[:4], *ANSWERS, by=by, top=5).exact[strongest]


@pytest.mark.parametrize("max_tokens", [20, 1000])
@pytest.mark.parametrize("top", [1, 4])
def test_screening_reuses_sampled_effects_without_changing_them(max_tokens, top, monkeypatch):
    model = tiny.build_model_pair("llama")[1]
    arguments = (PROMPTS, SOURCES, " the capital of", " a France")
    exact = model.patch(*arguments, by="position")
    monkeypatch.setattr(prefix_tree, "get_max_stored_tokens", lambda _: max_tokens)
    effects = model.patch(*arguments, by="position", top=top)
    assert effects.exact.sum() == top
    assert_close(effects.heads[:, effects.exact], exact.heads[:, effects.exact])
    assert_close(effects.baseline, exact.baseline)
    assert_close(effects.source, exact.source)


@settings(max_examples=8)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=8), st.integers(1, 40), st.sampled_from([None, 11]))
def test_a_row_does_not_depend_on_its_batch(order, max_tokens, top):
    model = tiny.build_model_pair("mistral")[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefix_tree, "get_max_stored_tokens", lambda _: max_tokens)
        effects = model.patch([PROMPTS[i] for i in order], [SOURCES[i] for i in order], *ANSWERS, top=top)
    unbatched = model.patch(*PAIRS[order[-1]], *ANSWERS)
    assert_close(effects.heads[-1, effects.exact], unbatched.heads[0, effects.exact])


def test_a_quantized_model_matches_its_dequantized_weights(tmp_path):
    pytest.importorskip("bitsandbytes")
    dense = tiny.build_model("llama", hidden_size=64, intermediate_size=64)
    dense.save_pretrained(tmp_path)
    quantization_options = {
        "quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True),
        "device_map": tiny.DEVICE,
    }
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **quantization_options)
    for name, module in dense.named_modules():
        if name.endswith("_proj"):
            module.weight.data = get_weight_matrix(hf_model.get_submodule(name)).float()
    effects, expected = (
        hw.load(m, tiny.build_tokenizer()).patch(PROMPTS, SOURCES, *ANSWERS, top=4) for m in (hf_model, dense)
    )
    assert_close(effects.heads, expected.heads)


def test_only_affected_tokens_are_computed():
    model = tiny.build_model_pair("llama")[1]
    token_counts = {0: 0, 1: 0, 2: 0}
    with ExitStack() as hooks:
        for index, layer in enumerate(model.engine.module_graph.layers):
            count = lambda _, x, i=index: token_counts.update({i: token_counts[i] + x[0].shape[1]})  # noqa: E731
            hooks.enter_context(layer.mlp.down_proj.register_forward_pre_hook(count))
        model.patch_sets(*PAIRS[0], *ANSWERS, sets=[["1.0"], ["1.1"], ["2.0"]])
    assert token_counts == {0: 5 + 2, 1: 5 + 2 + 2 * 2, 2: 1 + 1 + 3}  # the prompt, the source, and then the cases


def test_a_common_answer_prefix_is_appended_to_the_source():
    model = tiny.build_model_pair("llama")[1]
    with_prefix = model.patch("The capital of Poland", "The capital of France", " is the capital", " is a city")
    assert_close(with_prefix.heads, model.patch(*PAIRS[0], " the capital", " a city").heads)


def test_patching_leaves_no_hooks_or_gradients_and_runs_in_inference_mode():
    hf_model, model = tiny.build_model_pair("gpt2")
    before = model.patch(PROMPTS, SOURCES, *ANSWERS, into="2.0.q", top=3)
    with pytest.raises(hw.InputError, match="overflowed"):
        model.patch(PROMPTS, SOURCES, *ANSWERS, edit=hw.Edit.scale("0.0", 3e38))
    with torch.inference_mode():
        assert_close(model.patch(PROMPTS, SOURCES, *ANSWERS, into="2.0.q", top=3).heads, before.heads)
    modules = [*hf_model.modules(), *model.architecture.model.modules()]
    assert not any(m._forward_pre_hooks or "forward" in vars(m) for m in modules)
    assert all(parameter.grad is None for parameter in hf_model.parameters())


def test_effects_have_a_ranking_tables_and_plots():
    model = tiny.build_model_pair("gpt2")[1]
    effects = model.patch(PROMPTS, SOURCES, *ANSWERS)
    means = effects.heads.mean(0)
    table = effects.to_frame()
    layer, head = divmod(int(means.abs().argmax()), 4)
    assert effects.top(1) == [(f"{layer}.{head}", float(means[layer, head]))] and f"{layer}.{head}" in repr(effects)
    assert effects.edit(1, -2) == hw.Edit.scale((layer, head), -2)
    assert table["head"].tolist() == [name for name, _ in effects.top(12)]
    assert (table.low <= table["mean"]).all() and table.high[0] == effects.interval((layer, head)).high > table["mean"][
        0
    ]
    assert effects.rows().query("prompt == 1 and head == '2.1'").value.item() == effects.heads[1, 2, 1]
    by_position = model.patch("The capital of $^$ is", "The is of $^$ is", *ANSWERS, by="position")
    for result in (effects, by_position, model.ablate_sets(PROMPTS, *ANSWERS, sets=[["0.1", "0.2"], []])):
        axes = Figure().add_subplot()
        assert result.plot(ax=axes) is axes.figure and axes.has_data() and "<table" in result._repr_html_()
    by_position.plot().draw_without_rendering()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sources": [*SOURCES[:1], "Q", *SOURCES[2:]]}, "row 2: the prompt has 8 tokens and its source 1"),
        ({"sources": SOURCES[:2]}, "one for each of the 6 prompts"),
        ({"prompts": [], "sources": []}, "no prompts"),
        ({"into": ["1.2"]}, "does not name a head's input"),
        ({"into": ["7.0.q"]}, "out of range"),
        ({"into": []}, "no input"),
        ({"by": "layer"}, "by must be"),
        ({"top": 0}, "top must be at least 1"),
        ({"toward": {" is", " the"}}, "the answer ' the' equals"),
    ],
)
def test_invalid_arguments_raise_input_error(changes, cause):
    arguments = {"prompts": PROMPTS, "sources": SOURCES, "toward": " is", "against": " the"}
    with pytest.raises(hw.InputError, match=cause):
        tiny.build_model_pair("gpt2")[1].patch(**arguments | changes)
