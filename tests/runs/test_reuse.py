"""Values and hidden states that are computed once in a run, and replies that are computed once for a user."""

from unittest import mock

import pytest
import tiny
import torch

import headwise as hw
from headwise.edits.edit import prepare_edits
from headwise.evaluation.prompting import build_user_prompt
from headwise.evaluation.regression_data import load_builtin_requests
from headwise.evaluation.reply_cache import generate_cached_replies
from headwise.options import SamplingParams
from headwise.runs import hidden_states
from headwise.runs.options import RunOptions
from headwise.runs.runner import open_run
from headwise.runs.variants import BASE_VARIANTS, Variant

SEQUENCES = [([5, 6, 7], [8, 9]), ([5, 6], [20, 21, 22]), ([30], [31])]


def test_an_item_is_computed_once_for_each_edit(tmp_path):
    _, model = tiny.build_model_pair("llama")
    calls = []

    def compute_shard(_, items, edits):
        calls.append((list(items), len(edits)))
        return [[item + 100 * len(edit.layers) for item in items] for edit in edits]

    variants = BASE_VARIANTS | {"edit": Variant(hw.Edit.scale("1.1", 2))}
    with open_run("evaluate", model, RunOptions(out=tmp_path), {}) as runner:

        def compute_values(items, variants, cache_inputs="first"):
            return list(runner.map_shards("", compute_shard, cache_inputs, lambda _: items, variants).values())

        assert compute_values([1, 3], variants) == [[1, 3], [101, 103]]
        assert compute_values([3, 2, 1, 2], variants) == [[3, 2, 1, 2], [103, 102, 101, 102]]
        assert compute_values([2], BASE_VARIANTS) == compute_values([2], BASE_VARIANTS, "second") == [[2]]
    assert calls == [([1, 3], 2), ([2], 2), ([2], 1)]


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_cached_hidden_states_give_the_logits_of_transformers(family):
    hf_model, model = tiny.build_model_pair(family)
    cache = hidden_states.HiddenStateCache()
    for edit in (hw.Edit.scale("2.1", -4), tiny.build_mixed_edit(model), hw.Edit(), hw.Edit.scale("0.0", 3)):
        (states,) = cache.compute_final_states(model.engine, SEQUENCES, prepare_edits([edit], model.architecture))
        with edit.applied(hf_model):
            expected = [
                tiny.compute_logits(hf_model, prefix + scored[:-1])[-len(scored) :] for prefix, scored in SEQUENCES
            ]
        with torch.no_grad():
            logits = model.engine.lm_head.compute_logits(states).cpu()
        torch.testing.assert_close(logits, torch.cat(expected), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("max_bytes", "expected_layers"), [(1 << 20, [range(2, 3)]), (0, [range(2), range(2, 3)])])
def test_a_later_edit_skips_the_lower_layers_unless_they_were_evicted(monkeypatch, max_bytes, expected_layers):
    _, model = tiny.build_model_pair("llama")
    monkeypatch.setattr(hidden_states, "_MAX_CACHE_BYTES", max_bytes)
    cache = hidden_states.HiddenStateCache()
    first, second = prepare_edits([hw.Edit.scale("2.1", 2), hw.Edit.scale("2.1", 3)], model.architecture)
    cache.compute_final_states(model.engine, SEQUENCES, [first])
    with mock.patch.object(model.engine, "compute_hidden_states", wraps=model.engine.compute_hidden_states) as compute:
        cache.compute_final_states(model.engine, SEQUENCES, [second])
    assert [call.args[2] for call in compute.call_args_list] == expected_layers


def test_only_replies_to_built_in_prompts_are_reused_by_later_runs_of_the_same_model(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    requests = [*load_builtin_requests()[:2], "A private request"]
    first_model, other_model = (
        hw.load(tiny.build_model("llama", seed, max_position_embeddings=512), tiny.build_tokenizer(chat=True))
        for seed in (0, 1)
    )

    def generate_replies(model, run_name):
        """Return the replies, and how many were generated."""
        with (
            open_run("tune", model, RunOptions(out=tmp_path / run_name), {}) as runner,
            mock.patch.object(runner, "generate", wraps=runner.generate) as generate,
        ):
            prompts = {request: build_user_prompt(runner.model, request) for request in requests}
            reply_by_request = generate_cached_replies(runner, "", prompts, SamplingParams(max_new_tokens=4))
            replies = [reply_by_request[request] for request in requests]
        return replies, len(generate.call_args.args[1])

    expected, generated_count = generate_replies(first_model, "first")
    assert generated_count == 3 and generate_replies(first_model, "second") == (expected, 1)
    (path,) = (tmp_path / "cache/headwise/replies").iterdir()
    assert "private" not in path.read_text()
    assert generate_replies(other_model, "other")[1] == 3
    path.write_text("[1, 2")
    assert generate_replies(first_model, "corrupt") == (expected, 3)
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # not a directory
    assert generate_replies(first_model, "unwritable") == (expected, 3)
