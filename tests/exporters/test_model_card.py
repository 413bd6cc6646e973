"""The model card, checked with a Markdown parser and a shell lexer."""

import json
import shlex
from dataclasses import replace

import pytest
import tiny
from export_helpers import assert_logits_close, compute_edited_logits, find_code_blocks, read_card, save_model
from markdown_it import MarkdownIt

import headwise as hw
from headwise.edits.provenance import Provenance

EDIT = hw.Edit.scale("1.1", 2)
METRIC = {"measure": "In-context", "unedited": "41.0% [35.5, 46.7]", "edited": "86.2% [84.0, 88.3]", "rows": 300}
SPECIAL_CHARACTERS = 'It\'s "$(this)" | <b>*not*</b> [a](b) \\n\n```\n# 見出し\x1b[0m'


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tiny.build_model("llama"), tmp_path_factory.mktemp("base"), chat=True)


def find_vllm_command(card):
    return next((shlex.split(block) for block in find_code_blocks(card, "sh") if block.startswith("vllm")), None)


def test_user_text_is_escaped(base, tmp_path):
    provenance = Provenance("context", SPECIAL_CHARACTERS, "{context}\n\nQ: {question}", "Not stated.")
    notes = {
        "figures": [METRIC | {"measure": SPECIAL_CHARACTERS}],
        "acceptance": {"outcome": "rejected", "reasons": [SPECIAL_CHARACTERS]},
    }
    edit = replace(EDIT, provenance=provenance).for_model(tiny.build_model_pair("llama")[1], **notes)
    card = read_card(hw.export(base, edit, tmp_path, gguf=True))
    expected = [SPECIAL_CHARACTERS.replace("\x1b", "\\x1b"), provenance.template, provenance.abstain]
    assert find_code_blocks(card, "text") == [f"{item}\n" for item in expected] and "\x1b" not in card
    page = MarkdownIt().enable("table").render(card)
    assert (
        page.count("<td>") == 5 and page.count("<h1>") == 1 and not any(tag in page for tag in ("<b>", "<em>", "<a "))
    )
    request = json.loads(shlex.split(find_code_blocks(card, "sh")[-1])[-1])
    assert [message["content"] for message in request["messages"]] == [SPECIAL_CHARACTERS, provenance.template]
    assert all(f"### {name}\n" in card for name in ("PEFT", "vLLM", "llama-server", "Ollama"))


@pytest.mark.parametrize("lora", [False, True])
def test_the_python_snippet_loads_the_edited_model(base, lora, tmp_path, monkeypatch):
    card = read_card(
        hw.export(base, replace(EDIT, provenance=Provenance(system=SPECIAL_CHARACTERS)), tmp_path, lora=lora)
    )
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(find_code_blocks(card, "python")[0].replace(f"path/to/{base.name}", base.as_posix()), namespace)
    assert namespace["messages"][0]["content"] == SPECIAL_CHARACTERS
    assert_logits_close(namespace["model"], compute_edited_logits(tiny.build_model("llama"), EDIT))


def test_vllm_neither_rounds_a_float32_checkpoint_nor_inherits_sampling(base, tmp_path):
    """The defaults of `dtype` and `generation_config` are in vllm/config/model.py."""
    command = shlex.join(find_vllm_command(read_card(hw.export(base, EDIT, tmp_path))))
    assert "--dtype float32" in command
    assert "--generation-config vllm" in command


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "bloom", "falcon"])
def test_a_family_without_vllm_lora_support_gets_a_warning(name, tmp_path, caplog):
    card = read_card(
        hw.export(save_model(tiny.build_model(name), tmp_path / "base"), EDIT, tmp_path / "out", lora=True)
    )
    assert find_vllm_command(card) is None
    for text in (card.replace("\\", ""), caplog.text):
        assert f"vLLM has no LoRA support for the {name} family" in text


def test_the_measured_sampling_and_dtype_are_served(tmp_path):
    base = save_model(tiny.build_model("llama").bfloat16(), tmp_path / "base")
    provenance = Provenance(temperature=0.7, top_p=0.9, max_new_tokens=77)
    edit = replace(EDIT, notes={"model": {"dtype": "bfloat16"}}, provenance=provenance)
    card = read_card(hw.export(base, edit, tmp_path / "out", lora=True))
    request = json.loads(shlex.split(find_code_blocks(card, "sh")[-1])[-1])
    assert (request["temperature"], request["top_p"], request["max_tokens"]) == (0.7, 0.9, 77)
    assert "--dtype bfloat16" in shlex.join(find_vllm_command(card))
    assert "do_sample=True, temperature=0.7, top_p=0.9, top_k=0" in find_code_blocks(card, "python")[0]


def test_the_card_gives_the_format_in_which_a_base_model_read_conversations(tmp_path):
    base = save_model(tiny.build_model("llama"), tmp_path / "base")
    edit = replace(EDIT, notes={"settings": {"conversations": "logs.jsonl"}}, provenance=Provenance(chat=False))
    (template,) = find_code_blocks(read_card(hw.export(base, edit, tmp_path / "out", strength=0.5)), "jinja")
    messages = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "user")]
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
    (expected,) = tiny.build_model_pair("llama")[1].tokens.render_prompts([messages])
    assert tiny.build_tokenizer().apply_chat_template(messages, **options) == expected


def test_an_injection_card_states_its_limits_and_markers(base, tmp_path):
    provenance = Provenance("injection", markers="[[...]]")
    edit = replace(EDIT, provenance=provenance).for_model(tiny.build_model_pair("llama")[1])
    card = read_card(hw.export(base, edit, tmp_path))
    assert "no defence against an adaptive attacker" in card
    assert find_code_blocks(card, "text") == ["[[\n...\n]]\n"]
