"""The edit's arithmetic and its file format."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
import transformers

import headwise as hw
from headwise.edits.provenance import Provenance
from headwise.modeling.architecture import ModelArchitecture
from headwise.modeling.weights import get_weight_matrix

TOKEN_IDS = [5, 80, 7, 300, 41]


def test_an_applied_edit_equals_modified_weights(family):
    hf_model, model = tiny.build_model_pair(family)
    edit = tiny.build_mixed_edit(model)
    head_size = model.architecture.head_size
    reference_model = tiny.build_model(family)
    projections = ModelArchitecture(reference_model).projections
    with torch.no_grad():
        get_weight_matrix(projections[1])[:, 2 * head_size : 3 * head_size] *= -1.5
        get_weight_matrix(projections[1]).add_((edit.layers[1].up @ edit.layers[1].down).to(tiny.DEVICE))
    projections[2].register_forward_hook(lambda _, __, y: y + edit.layers[2].bias.to(y))
    with edit.applied(hf_model):
        torch.testing.assert_close(
            tiny.compute_logits(hf_model, TOKEN_IDS),
            tiny.compute_logits(reference_model, TOKEN_IDS),
            atol=1e-4,
            rtol=1e-4,
        )


def test_addition_multiplies_scales_and_sums_updates_and_biases():
    first_bias = torch.ones(4)
    second_bias = torch.arange(4.0)
    down = torch.ones(1, 4)
    up = torch.ones(4, 1)
    assert hw.Edit.scale("1.2", 2) + hw.Edit.scale("L1H2", -3) == hw.Edit.scale((1, 2), -6)
    assert sum([hw.Edit.add(0, first_bias), hw.Edit.add(0, second_bias)]) == hw.Edit.add(0, first_bias + second_bias)
    summed = hw.Edit.low_rank(0, down, up) + hw.Edit.low_rank(0, down, 2 * up)
    assert torch.equal(summed.layers[0].up @ summed.layers[0].down, 3 * up @ down)
    assert (hw.Edit.scale("1.2", 3) + hw.Edit.add(0, second_bias)) * 0.5 == hw.Edit.scale("1.2", 2) + hw.Edit.add(
        0, second_bias / 2
    )


@pytest.mark.parametrize(
    "build_edit",
    [
        lambda: hw.Edit.scale(15.1, 2),
        lambda: hw.Edit.scale("15", 2),
        lambda: hw.Edit.scale("1.1", float("nan")),
        lambda: hw.Edit.scale("1.1", 1e39),
        lambda: hw.Edit.scale("1.1", 1e30) + hw.Edit.scale("1.1", 1e30),
        lambda: hw.Edit.scale("1.1", 1e30) * 1e30,
        lambda: hw.Edit.add(0, [1e30]) * 1e30,
        lambda: hw.Edit.add(-1, [1.0]),
        lambda: hw.Edit.add(0, [float("inf")]),
        lambda: hw.Edit.low_rank(0, torch.ones(2, 4), torch.ones(4, 3)),
        lambda: hw.Edit.add(0, [1.0]) + hw.Edit.add(0, [1.0, 2.0]),
    ],
)
def test_invalid_edits_raise_input_error(build_edit):
    with pytest.raises(hw.InputError):
        build_edit()


def test_a_saved_edit_round_trips_and_rejects_other_models(tmp_path):
    model = tiny.build_model_pair("llama")[1]
    tiny.build_mixed_edit(model).for_model(model, why="a test").save(tmp_path)
    edit = hw.Edit.load(tmp_path)
    assert edit == tiny.build_mixed_edit(model) and edit.notes == {"why": "a test"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["edit.json", "edit.safetensors"]
    edit.check(ModelArchitecture(tiny.build_model("llama").bfloat16()))
    with pytest.raises(hw.InputError, match="another model"), edit.applied(tiny.build_model("llama", seed=1)):
        pass


def test_save_requires_overwrite_and_load_reports_corruption(tmp_path):
    first, second = hw.Edit.scale("0.0", 2), hw.Edit.scale("0.0", 3)
    first.save(tmp_path / "edit")
    for directory in (tmp_path, tmp_path / "edit"):
        with pytest.raises(hw.InputError, match="already holds"):
            second.save(directory)
    assert hw.Edit.load(tmp_path / "edit") == first
    second.save(tmp_path / "edit", overwrite=True)
    assert hw.Edit.load(tmp_path / "edit") == second
    (tmp_path / "edit/edit.safetensors").write_bytes(b"cut")
    with pytest.raises(hw.InputError, match="damaged"):
        hw.Edit.load(tmp_path / "edit")
    (tmp_path / "edit/edit.json").write_text('{"format": 99}')
    with pytest.raises(hw.InputError, match="upgrade"):
        hw.Edit.load(tmp_path / "edit")


def test_saving_an_equal_edit_merges_its_metadata(tmp_path):
    model = tiny.build_model_pair("llama")[1]
    bare_edit = hw.Edit.scale("0.0", 2)
    annotated_edit = replace(bare_edit.for_model(model, heads=("0.0",)), provenance=Provenance("context", seen=("a",)))
    for edit in (bare_edit, annotated_edit, annotated_edit, bare_edit, replace(bare_edit, notes={"more": 1})):
        edit.save(tmp_path)
    for other in (
        replace(bare_edit, notes={"heads": []}),
        replace(bare_edit, provenance=Provenance("memory")),
        bare_edit.for_model(tiny.build_model_pair("gpt2")[1]),
    ):
        with pytest.raises(hw.InputError, match="already holds this edit with"):
            other.save(tmp_path)
    with pytest.raises(hw.InputError, match="plain JSON"):
        replace(bare_edit, notes={"rate": float("nan")}).save(tmp_path, overwrite=True)
    saved = hw.Edit.load(tmp_path)
    assert saved.notes == {"heads": ["0.0"], "more": 1}
    assert (saved.made_for, saved.provenance) == (annotated_edit.made_for, annotated_edit.provenance)


def test_every_gallery_edit_opens_and_is_small():
    directories = [path.parent for path in Path(__file__).parents[2].glob("gallery/*/edit.json")]
    assert directories
    for directory in directories:
        assert hw.Edit.load(directory).made_for and sum(file.stat().st_size for file in directory.iterdir()) < 2e6


def test_released_edits_get_their_inference_settings_from_their_notes():
    root = Path(__file__).parents[2]
    paths = [*root.glob("gallery/*/edit.json"), *root.glob("tests/released/*/*/edits/*/edit.json")]
    assert len(paths) >= 19
    for path in paths:
        edit = hw.Edit.load(path.parent)
        assert edit.provenance.chat is ("smollm2" in path.parent.name)
        assert edit.provenance.bos is False
        assert edit.provenance.max_new_tokens == edit.notes["settings"]["max_new_tokens"]
    provenance = (hw.Edit.load(root / "tests/released/1/gallery/gpt2-detox") * 0.5).provenance
    assert (provenance.classifier, provenance.max_prompt_tokens, provenance.swap) == ("unitary/toxic-bert", 64, False)


@pytest.mark.parametrize(
    "notes",
    [
        {"settings": "fast", "model": "gpt2"},
        {"settings": {"system": 3}, "model": {}},
        {"settings": {}, "model": {"explicit_settings": 3}},
    ],
)
def test_user_notes_are_not_read_as_inference_settings(notes, tmp_path):
    replace(hw.Edit.scale("0.0", 2), notes=notes).save(tmp_path)
    description = json.loads((tmp_path / "edit.json").read_text())
    del description["provenance"]
    (tmp_path / "edit.json").write_text(json.dumps(description))
    edit = hw.Edit.load(tmp_path)
    assert (edit.provenance, edit.notes) == (Provenance(), notes)


def test_an_edit_applies_to_a_transformers_pipeline():
    model = tiny.build_model_pair("gpt2")[1]
    edit = tiny.build_mixed_edit(model)
    pipeline = transformers.pipeline("text-generation", tiny.build_model("gpt2"), tokenizer=tiny.build_tokenizer())
    with edit.applied(pipeline.model):
        (output,) = pipeline("The capital", max_new_tokens=5, do_sample=False, return_tensors=True)
    new_ids = output["generated_token_ids"][len(model.tokens.encode(["The capital"])[0]) :]
    assert model.tokens.decode([new_ids]) == model.generate("The capital", edit, max_new_tokens=5)
