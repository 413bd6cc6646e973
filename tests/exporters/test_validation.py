"""A card shows metrics only for the weights and the strength at which they were measured."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from export_helpers import read_card, save_model, save_random_adapter

import headwise as hw
from headwise.exporters.source import open_source
from headwise.modeling.architecture import ModelArchitecture
from headwise.modeling.weight_fingerprint import WeightFingerprint

METRIC = {"measure": "In-context", "unedited": "41.0% [35.5, 46.7]", "edited": "86.2% [84.0, 88.3]", "rows": 300}
ACCEPTED = {"outcome": "accepted", "reasons": []}
RELEASED_EDIT = Path(__file__).parents[1] / "released/1/gallery/gpt2-detox"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Published in bfloat16, as most models are, so that `load` prepacks its weights."""
    hf_model = tiny.build_model("llama", hidden_size=64, intermediate_size=64, attention_bias=True).bfloat16()
    return save_model(hf_model, tmp_path_factory.mktemp("base"))


def build_measured_edit(model, acceptance=ACCEPTED):
    notes = {"strength": 0.75, "figures": [METRIC], "acceptance": acceptance, "model": model.describe()}
    return hw.Edit.scale("1.1", 1.05).for_model(model, **notes)


@pytest.fixture(scope="module")
def edit(base, tmp_path_factory):
    directory = tmp_path_factory.mktemp("edit")
    build_measured_edit(hw.load(base)).save(directory)
    return hw.Edit.load(directory)


def get_warning(card):
    """The paragraph after the title, if it is a warning."""
    paragraph = card.split("\n\n")[2]
    return paragraph if paragraph.startswith("> **Warning.**") else None


def compute_fingerprint(hf_model):
    return WeightFingerprint.compute(ModelArchitecture(hf_model))


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "gemma3_text", "mixtral", "opt", "qwen3_5_text"])
def test_a_loaded_model_and_its_files_have_one_fingerprint(name, tmp_path):
    hf_model = tiny.build_model(name)
    source = open_source(str(save_model(hf_model, tmp_path)), None, False)
    assert WeightFingerprint.compute(hw.load(tmp_path).architecture).matches(source.weights)
    for dtype in (torch.bfloat16, torch.float16):
        assert compute_fingerprint(copy.deepcopy(hf_model).to(dtype)).matches(source.weights)
    assert not compute_fingerprint(tiny.build_model(name, seed=1)).matches(source.weights)


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantize": "4bit"}, {"quantize": "8bit"}])
def test_metrics_appear_for_the_same_weights_in_another_directory_or_precision(base, options, tmp_path, caplog):
    copied_base = shutil.copytree(base, tmp_path / "copy")
    card = read_card(hw.export(copied_base, build_measured_edit(hw.load(base, **options)), tmp_path / "out"))
    assert "| In-context | 41.0% [35.5, 46.7] | 86.2% [84.0, 88.3] | 0.75 | 300 |" in card
    assert get_warning(card) is None
    assert "tested" not in caplog.text


@pytest.mark.parametrize("module", ["q_proj", "v_proj", "layers.2.mlp.down_proj", "lm_head", "embed_tokens"])
def test_metrics_are_omitted_for_a_lora_fine_tune(base, edit, module, tmp_path, caplog):
    adapted = save_random_adapter(base, tmp_path / "adapter", [module], scale=0.01)
    merged = save_model(adapted.merge_and_unload(), tmp_path / "merged")
    for directory in (tmp_path / "adapter", merged):
        card = read_card(hw.export(directory, edit, tmp_path / f"{directory.name}-out"))
        assert "86.2" not in card
        assert "never tested on these weights" in get_warning(card)
    assert "never tested on these weights" in caplog.text


def test_a_change_to_one_embedding_row_is_noticed():
    hf_model = tiny.build_model("llama")
    original = compute_fingerprint(hf_model)
    hf_model.get_input_embeddings().weight.data[123] += 0.01
    assert not compute_fingerprint(hf_model).matches(original)


def test_an_adapter_that_quantisation_would_hide_gets_no_metrics(base, tmp_path):
    save_random_adapter(base, tmp_path / "adapter", ["q_proj"], scale=1e-4)
    edit = build_measured_edit(hw.load(base, quantize="4bit"))
    assert "86.2" not in read_card(hw.export(tmp_path / "adapter", edit, tmp_path / "out", lora=True))


def test_metrics_measured_on_a_fine_tune_appear_only_for_it(base, tmp_path):
    save_random_adapter(base, tmp_path / "adapter", ["q_proj"])
    edit = build_measured_edit(hw.load(tmp_path / "adapter"))
    assert "86.2" in read_card(hw.export(tmp_path / "adapter", edit, tmp_path / "first", lora=True))
    assert "86.2" not in read_card(hw.export(base, edit, tmp_path / "second"))
    assert "86.2" not in read_card(hw.export(base, edit.for_model(hw.load(base)), tmp_path / "third"))


@pytest.mark.parametrize("head", ["0.0", "2.3"])
def test_metrics_are_omitted_if_the_base_is_an_export(base, edit, head, tmp_path):
    rejected = replace(hw.Edit.scale(head, 1.01), notes={"acceptance": {"outcome": "rejected"}})
    card = read_card(hw.export(hw.export(base, rejected, tmp_path / "first"), edit, tmp_path / "second"))
    assert "86.2" not in card
    assert "an export of an edit whose acceptance outcome is: rejected" in get_warning(card)


@pytest.mark.parametrize(
    ("transform", "strength", "expected"),
    [
        (lambda edit: edit, -1, "at -1 times its saved strength"),
        (lambda edit: edit * 2, 1, "never tested"),
        (lambda edit: edit + hw.Edit.scale("0.0", 2), 1, "never tested"),
        (lambda edit: replace(edit, notes={"measured": {"context": {"value": 0.862}}}), 1, "never tested"),
        (lambda edit: replace(edit, measured_on=None), 1, "never tested on these weights"),
    ],
)
def test_an_untested_export_says_so_and_has_no_metrics(base, edit, transform, strength, expected, tmp_path, caplog):
    card = read_card(hw.export(base, transform(edit), tmp_path, strength=strength))
    assert "86.2" not in card
    assert expected in get_warning(card)
    assert expected in caplog.text


@pytest.mark.parametrize("strength", [1, 0.5])
@pytest.mark.parametrize("outcome", ["rejected", "inconclusive"])
def test_an_edit_that_was_not_accepted_exports_with_a_warning(base, edit, outcome, strength, tmp_path, caplog):
    notes = {**edit.notes, "acceptance": {"outcome": outcome, "reasons": ["repetition"]}}
    card = read_card(hw.export(base, replace(edit, notes=notes), tmp_path, strength=strength))
    for text in (get_warning(card), caplog.text):
        assert outcome in text
        assert "(repetition)" in text
    assert ("86.2" in card) == (strength == 1)
    assert json.loads((tmp_path / "headwise.json").read_text())["outcomes"] == [outcome]


@pytest.mark.hub
def test_a_released_edit_has_metrics_only_for_its_commit(tmp_path):
    edit = hw.Edit.load(RELEASED_EDIT)
    card = read_card(hw.export("gpt2", edit, tmp_path / "first", lora=True))
    assert "26.8% [20.7, 33.7]" in card
    assert get_warning(card) is None
    other_commit = replace(edit, notes={**edit.notes, "model": edit.notes["model"] | {"revision": "0" * 40}})
    assert "26.8%" not in read_card(hw.export("gpt2", other_commit, tmp_path / "second", lora=True))


def test_an_unmerged_adapter_has_the_fingerprint_of_its_merge(base, tmp_path):
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    adapted = save_random_adapter(save_model(hf_model, tmp_path / "base"), tmp_path / "adapter", ["q_proj", "up_proj"])
    unmerged = compute_fingerprint(adapted)
    assert not unmerged.matches(compute_fingerprint(hf_model))
    assert unmerged.matches(compute_fingerprint(adapted.merge_and_unload()))
