"""Loading, tokenization, perplexity and input validation."""

import copy
import math

import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import PROMPTS

import headwise as hw
from headwise.interpretability import likelihood


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "bloom"])
def test_the_callers_model_is_unchanged_even_after_an_error(family):
    hf_model = tiny.build_model(family).train()
    calls = []
    next(hf_model.children()).register_forward_hook(lambda *_: calls.append(1))

    def get_state():
        hooks = [
            (type(module), module.training, len(module._forward_hooks), len(module._forward_pre_hooks))
            for module in hf_model.modules()
        ]
        flags = [parameter.requires_grad for parameter in hf_model.parameters()]
        return (
            hooks,
            flags,
            hf_model.config._attn_implementation,
            hf_model.config.to_dict(),
            hf_model.generation_config.to_dict(),
        )

    initial_state = get_state()
    weights = copy.deepcopy(hf_model.state_dict())
    model = hw.load(hf_model, tiny.build_tokenizer())
    model.sweep(PROMPTS, [None, tiny.build_mixed_edit(model)])
    with pytest.raises(ZeroDivisionError), tiny.build_mixed_edit(model).applied(hf_model):
        1 / 0  # noqa: B018
    assert get_state() == initial_state and not calls
    torch.testing.assert_close(hf_model.state_dict(), weights, atol=0, rtol=0)
    assert model.engine.lm_head.weight.data_ptr() == hf_model.get_output_embeddings().weight.data_ptr()


@pytest.mark.parametrize("prepack", [True, False])
def test_logprobs_match_transformers_for_small_and_large_batches(model_directory, prepack):
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(model_directory).to(tiny.DEVICE)
    model = hw.load(model_directory, prepack=prepack)
    for count in (1, 40):
        prompts = [f"{i} {tiny.TEXT[:60]}" for i in range(count)]
        pairs = model.tokens.encode_pairs(prompts, [" the"] * count)
        expected = [
            tiny.compute_logits(hf_model, prompt_ids + reply_ids)
            .log_softmax(-1)[range(len(prompt_ids) - 1, len(prompt_ids + reply_ids) - 1), reply_ids]
            .sum()
            for prompt_ids, reply_ids in pairs
        ]
        torch.testing.assert_close(model.logprobs(prompts, " the"), torch.stack(expected), atol=1e-3, rtol=1e-4)


def test_a_loaded_model_keeps_one_copy_of_its_block_weights(model_directory):
    model = hw.load(model_directory, device="cpu")
    linears = [
        module
        for block in model.architecture.blocks
        for module in block.modules()
        if isinstance(module, torch.nn.Linear)
    ]
    assert linears and all(module.kernel.weight.is_mkldnn and "weight" not in module._parameters for module in linears)


@pytest.mark.parametrize(
    ("adds_bos", "setting", "count"), [(True, None, 1), (False, None, 0), (False, True, 1), (True, False, 0)]
)
def test_bos_follows_the_tokenizer_or_the_setting_and_is_never_doubled(adds_bos, setting, count):
    tokens = hw.load(tiny.build_model("llama"), tiny.build_tokenizer(bos=adds_bos, chat=True), bos=setting).tokens
    plain, with_bos, chat = tokens.encode(["The capital", "<s>The capital", [{"role": "user", "content": "Hi"}]])
    assert (plain.count(0), with_bos.count(0), chat.count(0)) == (count, 1, 1)


def test_chat_prompts_go_through_the_template():
    hf_model = tiny.build_model("llama")
    tokenizer = tiny.build_tokenizer(chat=True)
    messages = [{"role": "user", "content": "You are kind"}]
    expected = [
        tiny.generate_greedy(
            hf_model, tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True), 5
        )
    ]
    assert hw.load(hf_model, tokenizer, chat=True).generate("You are kind", max_new_tokens=5) == expected
    assert hw.load(hf_model, tokenizer).generate([messages], max_new_tokens=5) == expected
    assert (
        hw.load(hf_model, tokenizer).tokens.uses_chat_template
        and not tiny.build_model_pair("llama")[1].tokens.uses_chat_template
    )


def test_the_answer_boundary_handles_trailing_spaces_and_split_tokens():
    tokens = tiny.build_model_pair("gpt2")[1].tokens
    prompts, answers = ["Poland is", "Poland is ", "Poland is the cap"], [" Warsaw", "Warsaw", "ital"]
    spaced, trailing, across = tokens.encode_pairs(prompts, answers)
    assert spaced == trailing == (tokens.tokenize(["Poland is"])[0], tokens.tokenize([" Warsaw"])[0])
    assert across[0] == tokens.tokenize(prompts[2:])[0] and tokens.decode([across[1]]) == ["ital"]


@given(st.integers(2, 40), st.integers(2, 12), st.integers(1, 12), st.booleans())
def test_windows_score_every_token_once(length, window, stride, bos):
    model = tiny.build_model_pair("gpt2")[1]
    tokens = copy.copy(model.tokens)
    tokens.bos = bos
    ids = list(range(10, 10 + length))
    pairs = likelihood.build_windows(model.engine, tokens, ids, window, min(stride, window))
    assert [token for _, scored in pairs for token in scored] == ids[not bos :]
    assert all(
        context_ids and (context_ids[0] == 0) == bos and len(context_ids + scored) - 1 <= window
        for context_ids, scored in pairs
    )


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "bloom"])
def test_perplexity_matches_the_transformers_mean_over_tokens(family):
    hf_model, model = tiny.build_model_pair(family)
    ids = model.tokens.tokenize([tiny.TEXT])[0]
    edit = tiny.build_mixed_edit(model)
    total = 0
    next_index = 1
    with edit.applied(hf_model):
        for start in range(0, len(ids), 10):
            if (end := min(start + 24, len(ids))) > next_index:
                total += tiny.compute_logprob(hf_model, ids[start:next_index], ids[next_index:end])
                next_index = end
    actual = model.perplexity(tiny.TEXT, edit=edit, window=24, stride=10)
    assert actual == pytest.approx(math.exp(-total / (len(ids) - 1)), rel=1e-4)


def test_half_precision_becomes_float32_and_overflow_is_never_returned():
    model = hw.load(tiny.build_model("gpt_neox").half(), tiny.build_tokenizer())
    assert model.describe()["dtype"] == "float32"
    overflowing_edits = [hw.Edit.add(0, torch.full((32,), 3e38)) + hw.Edit.add(1, torch.full((32,), 3e38))]
    if tiny.DEVICE == "cpu":  # another device's layer norm may map an infinite variance to a finite output
        overflowing_edits.append(hw.Edit.scale("0.1", 1e38) + hw.Edit.scale("1.1", 1e38))
    for overflowing_edit in overflowing_edits:
        for call in (model.generate, lambda prompts, edit: model.logprobs(prompts, " is", edit)):
            with pytest.raises(hw.InputError, match="overflowed"):
                call(PROMPTS, overflowing_edit)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_neox"])
def test_bfloat16_logprobs_are_close_to_transformers(family):
    hf_model = tiny.build_model(family)
    model = hw.load(hf_model, tiny.build_tokenizer(), dtype="bfloat16")
    pairs = model.tokens.encode_pairs(PROMPTS, [" is a city"] * len(PROMPTS))
    expected = torch.tensor([tiny.compute_logprob(hf_model, *pair) for pair in pairs])
    assert (model.describe()["path"], model.describe()["dtype"]) == ("packed", "bfloat16")
    torch.testing.assert_close(model.logprobs(PROMPTS, " is a city"), expected, atol=0.3, rtol=0.02)


def test_unsupported_models_raise_specific_errors():
    def assert_load_raises(model, error_pattern):
        with pytest.raises(hw.InputError, match=error_pattern):
            hw.load(model, tiny.build_tokenizer())

    assert_load_raises(tiny.build_model("mamba", hidden_size=32, num_hidden_layers=2), "mamba.*no attention heads")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
    assert_load_raises(tiny.build_model("bert", **sizes), "bert.*not causal")
    gptq_model = tiny.build_model("llama")
    meta_model = tiny.build_model("llama")
    gptq_model.config.quantization_config = {"quant_method": "gptq"}
    assert_load_raises(gptq_model, "quantised with gptq")
    meta_model.model.layers[2].to("meta")
    assert_load_raises(meta_model, "meta device")
    assert_load_raises(tiny.build_model("llama").model, "no language-model head")
    assert_load_raises(object(), "expected a transformers model")


def test_pickled_weights_are_not_read(tmp_path):
    hf_model = tiny.build_model("gpt2")
    hf_model.config.save_pretrained(tmp_path)
    torch.save(hf_model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(hw.InputError, match="safetensors"):
        hw.load(tmp_path)


@pytest.mark.parametrize(
    ("call", "error_pattern"),
    [
        (lambda model: model.generate("a", hw.Edit.scale("3.0", 2)), "out of range"),
        (lambda model: model.decode_ov("0.4"), "head 0.4 is out of range"),
        (lambda model: model.generate(["a", tiny.TEXT * 4]), "prompt 2 has .* context length"),
        (lambda model: model.generate("a", max_new_tokens=500), "500 more"),
        (lambda model: model.generate(""), "empty"),
        (lambda model: model.generate("a", top_p=0.5), "temperature"),
        (lambda model: model.generate("a", banned=[10**6]), "ids .* are 0 to 351"),
        (lambda model: model.generate("a", banned=["a"]), "cannot ban"),
        (lambda model: model.generate("a", banned=range(352)), "every token"),
        (lambda model: model.generate("a", hw.Edit.add(0, torch.ones(5))), "have 5 numbers"),
        (lambda model: model.generate([[{"role": "user", "content": [{"type": "image"}]}]]), "text or text parts"),
        (lambda model: model.logprobs(PROMPTS, ["a", "b"]), "one for each"),
        (lambda model: model.perplexity("a"), "too short"),
        (lambda model: model.perplexity(tiny.TEXT, window=1024), "holds 128"),
    ],
)
def test_invalid_arguments_raise_specific_errors(call, error_pattern):
    with pytest.raises(hw.InputError, match=error_pattern):
        call(tiny.build_model_pair("gpt2")[1])


@pytest.mark.hub
@pytest.mark.parametrize("name", ["gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_models_match_transformers(name):
    model = hw.load(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = ["The capital of Poland is London.\nQ: What is it?\nA:", "The capital of Peru"]
    edit = hw.Edit.scale("4.3", -1)
    with edit.applied(hf_model):
        assert model.generate(prompts, edit, max_new_tokens=6) == [
            tiny.generate_greedy(hf_model, prompt, 6, tokenizer=tokenizer) for prompt in prompts
        ]
    (toward, *_), (against, *_) = model.tokens.tokenize([" Warsaw", " London"])
    last = tiny.compute_logits(hf_model, tokenizer(prompts[0])["input_ids"])[-1]
    total = model.attribute(prompts[0], " Warsaw", " London").total
    assert float(total) == pytest.approx(float(last[toward] - last[against]), abs=0.02)
    assert len(model.describe()["revision"]) == 40
    assert (model.describe()["path"], model.tokens.uses_chat_template) == ("packed", "Instruct" in name)


def test_sentencepiece_decoding_preserves_leading_spaces_exactly():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace()
    backend.train_from_iterator([tiny.TEXT], trainers.BpeTrainer(vocab_size=200, show_progress=False))
    tokens = hw.load(tiny.build_model("llama"), transformers.PreTrainedTokenizerFast(tokenizer_object=backend)).tokens
    answers = [" Warsaw", "ital"]
    pairs = tokens.encode_pairs(["Poland is", "the cap"], answers)
    assert tokens.decode(tail for _, tail in pairs) == answers
