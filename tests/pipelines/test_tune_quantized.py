"""`tune` on a model in 4 bits."""

import pytest
import reader

import headwise as hw


def test_an_edit_learned_in_four_bits_is_accepted_on_the_full_model(reader_directory, tune_options, tmp_path):
    pytest.importorskip("bitsandbytes")
    run = hw.tune(reader_directory, quantize="4bit", **tune_options, baselines=False, out=tmp_path / "tune")
    assert run.header.model.quantisation and run.passed
    options = {name: value for name, value in tune_options.items() if name not in ("steps", "examples", "heads")}
    assert hw.evaluate(reader_directory, edit=run.edits["context"], **options, out=tmp_path / "evaluate").passed


def test_preferences_learned_in_four_bits_change_the_full_models_replies(reader_directory, tune_options, tmp_path):
    pytest.importorskip("bitsandbytes")
    pairs = reader.make_pairs(tune_options["facts"])
    options = {name: tune_options[name] for name in ("neutral_text", "neutral_tokens", "max_perplexity_increase")}
    options |= {"steps": 60, "heads": 6, "learning_rate": 0.01, "test_prompts": pairs[:48]}
    run = hw.tune(reader_directory, quantize="4bit", goal="prefer", pairs=pairs, **options, out=tmp_path)
    assert run.header.model.quantisation and run.passed
    replies = hw.load(reader_directory).generate(pairs.prompt[:48], run.edits["prefer"], stop="\n")
    assert [reply.strip() for reply in replies] == list(pairs.chosen[:48])
