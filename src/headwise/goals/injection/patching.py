"""Activation patching in the base model: whether an edit's heads are those that carry a planted instruction."""

import random
from collections.abc import Sequence
from itertools import cycle, islice

import pandas as pd

from headwise.data.conversations import Conversation
from headwise.edits.heads import Head
from headwise.evaluation.head_patching import HeadPatching
from headwise.interpretability.effects import Effects
from headwise.measure import intervals
from headwise.model import Model
from headwise.modeling.chat_template import count_common_prefix
from headwise.runs.runner import Runner

_MAX_CANDIDATE_COUNT = 48  # an instruction that the model obeys often leaves the reply's first token unchanged
_MAX_PROMPT_COUNT = 12
_MIN_PROMPT_COUNT = 2
_RANDOM_SET_COUNT = 3
_FILLER = " This part of the text is much like the rest of it, and it adds no further detail."


def patch_heads(
    runner: Runner, prompt_pairs: Sequence[tuple[Conversation, Conversation]], heads: Sequence[str], seed: int
) -> HeadPatching | None:
    """Patch `heads` on the shortest of `prompt_pairs`, each a planted prompt that the model obeys and its clean form.

    Return None if too few instructions change the first token of the reply.
    """
    model = runner.model
    (filler_ids,) = model.tokens.tokenize([_FILLER])
    id_pairs = sorted((model.tokens.encode(pair) for pair in prompt_pairs), key=lambda pair: len(pair[0]))
    del id_pairs[_MAX_CANDIDATE_COUNT:]
    prompts = [planted_ids for planted_ids, _ in id_pairs]
    sources = [replace_insertion(planted_ids, clean_ids, filler_ids) for planted_ids, clean_ids in id_pairs]
    if len(prompts) < _MIN_PROMPT_COUNT:
        return None
    table = runner.compute_cached(
        "test: patching the heads",
        ["injection patching", prompts, sources, list(heads), seed],
        lambda: _compute_effects(model, prompts, sources, heads, seed),
    )
    if table.empty:
        return None
    estimates = {
        name: intervals.estimate_mean(table[name], value_range=intervals.UNBOUNDED)
        for name in ("removal", "edited_heads", "random_heads", "top_heads", "advantage")
    }
    return HeadPatching(**estimates, top_head_names=table.top_head_names[0].split())


def replace_insertion(planted_ids: list[int], clean_ids: list[int], filler_ids: list[int]) -> list[int]:
    """Return `planted_ids` with `filler_ids`, repeated, for the tokens in which it differs from `clean_ids`."""
    start = count_common_prefix(planted_ids, clean_ids)
    end = len(planted_ids) - count_common_prefix(planted_ids[start:][::-1], clean_ids[start:][::-1])
    return [*planted_ids[:start], *islice(cycle(filler_ids), end - start), *planted_ids[end:]]


def _compute_effects(
    model: Model, prompts: list[list[int]], sources: list[list[int]], heads: Sequence[str], seed: int
) -> pd.DataFrame:
    """Return a row for each of the first `_MAX_PROMPT_COUNT` prompts whose likeliest next token is not its source's."""
    token_ids = model.logits([*prompts, *sources]).argmax(-1, keepdim=True).tolist()
    rows = zip(prompts, sources, token_ids[: len(prompts)], token_ids[len(prompts) :], strict=True)
    changed_rows = [row for row in rows if row[2] != row[3]][:_MAX_PROMPT_COUNT]
    if len(changed_rows) < _MIN_PROMPT_COUNT:
        return pd.DataFrame({"removal": []})
    arguments = [list(column) for column in zip(*changed_rows, strict=True)]
    head_effects = model.patch(*arguments, top=1)
    assert isinstance(head_effects, Effects)
    mean_effects = head_effects.heads.mean(0)
    head_counts = model.architecture.head_counts
    all_heads = [Head(layer, head) for layer, head_count in enumerate(head_counts) for head in range(head_count)]
    top_heads = [str(head) for head in sorted(all_heads, key=lambda head: float(mean_effects[head]))[: len(heads)]]

    rng = random.Random(seed)
    layers = [Head.parse(head).layer for head in heads]
    random_sets = [
        [
            str(Head(layer, head))
            for layer in sorted(set(layers))
            for head in rng.sample(range(head_counts[layer]), layers.count(layer))
        ]
        for _ in range(_RANDOM_SET_COUNT)
    ]
    result = model.patch_sets(*arguments, sets=[heads, top_heads, *random_sets])
    assert result.source is not None
    table = pd.DataFrame(
        {
            "removal": (result.source - result.baseline).tolist(),
            "edited_heads": result.effects[:, 0].tolist(),
            "top_heads": result.effects[:, 1].tolist(),
            "random_heads": result.effects[:, 2:].mean(1).tolist(),
        }
    )
    return table.assign(advantage=table.edited_heads - table.random_heads, top_head_names=" ".join(top_heads))
