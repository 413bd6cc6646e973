"""Log-probabilities and KL divergences under each variant."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, batched, pairwise

import numpy as np
import torch

from headwise.edits.edit import Edit, prepare_edits
from headwise.interpretability.likelihood import ScoredSequence, compute_token_logprobs
from headwise.model import Model
from headwise.modeling.tokenizer import Prompt, Reply
from headwise.runs.hidden_states import HiddenStateCache
from headwise.runs.runner import Runner
from headwise.runs.variants import Variant, Variants

TokenValues = dict[str, list[np.ndarray]]  # by variant and sequence, a value for each scored token
_PASSAGES_PER_SHARD = 16
_EDITS_PER_GROUP = 8  # whose hidden states are in memory at once


def compute_passage_logprobs(
    runner: Runner, title: str, sequences: Sequence[ScoredSequence], variants: Variants
) -> TokenValues:
    compute_shard = partial(_compute_shard_passage_logprobs, runner.state_cache)
    return runner.map_shards(title, compute_shard, "logprobs", lambda _: sequences, variants, _PASSAGES_PER_SHARD)


def compute_reply_logprobs(
    runner: Runner, title: str, prompts: Sequence[Prompt], replies: Sequence[Reply], variants: Variants
) -> TokenValues:
    """The log-probability of each token of each reply after its prompt."""
    scores = score_choices(runner, title, prompts, [[reply] for reply in replies], variants)
    return {label: [logprobs for (logprobs,) in prompt_logprobs] for label, prompt_logprobs in scores.items()}


def score_choices(
    runner: Runner,
    title: str,
    prompts: Sequence[Prompt],
    choices: Sequence[Sequence[Reply]],
    variants: Variants,
    *,
    include_end: bool = False,
) -> dict[str, list[list[np.ndarray]]]:
    """Return each token's log-probability by variant, prompt and choice. `include_end` adds the end of the turn."""

    def encode_sequences(variant: Variant) -> list[ScoredSequence]:
        model = variant.model or runner.model
        encoded = model.tokens.encode_choices(prompts, choices)
        if variant.instruction or variant.examples:
            lengths = (max(len(reply.reply_ids + reply.end_ids) for reply in replies) for replies in encoded)
            few_shot_prompts = [variant.build_prompt(model, p, n + 1) for p, n in zip(prompts, lengths, strict=True)]
            encoded = model.tokens.encode_choices(few_shot_prompts, choices)
        return [
            (prompt_ids, reply_ids + end_ids if include_end else reply_ids)
            for replies in encoded
            for prompt_ids, reply_ids, end_ids in replies
        ]

    scores: TokenValues = runner.map_shards(title, _compute_shard_logprobs, "logprobs", encode_sequences, variants)
    bounds = list(pairwise(accumulate(map(len, choices), initial=0)))
    return {label: [logprobs[start:end] for start, end in bounds] for label, logprobs in scores.items()}


def compute_kl_divergences(
    runner: Runner, title: str, sequences: Sequence[ScoredSequence], variants: Variants
) -> TokenValues:
    """Return KL(base model ‖ variant) in nats, over the whole vocabulary, at each scored token of `sequences`."""
    divergences: TokenValues = {}
    for other_model in dict.fromkeys(variant.model for variant in variants.values()):
        model_variants = {label: variant for label, variant in variants.items() if variant.model is other_model}
        compute_shard = partial(_compute_shard_kl, runner.state_cache, runner.model if other_model else None)
        divergences |= runner.map_shards(
            title, compute_shard, "divergences", lambda _: sequences, model_variants, _PASSAGES_PER_SHARD
        )
    return divergences


def _split_by_sequence(values: torch.Tensor, sequences: Sequence[ScoredSequence]) -> list[np.ndarray]:
    """Split `values` [scored token] into a float64 array for each of `sequences`."""
    return [chunk.numpy() for chunk in values.cpu().double().split([len(scored_ids) for _, scored_ids in sequences])]


def _compute_shard_logprobs(
    model: Model, sequences: Sequence[ScoredSequence], edits: Sequence[Edit]
) -> list[list[np.ndarray]]:
    return [
        _split_by_sequence(row, sequences)
        for row in compute_token_logprobs(model.engine, sequences, prepare_edits(edits, model.architecture))
    ]


@torch.no_grad()
def _compute_shard_passage_logprobs(
    state_cache: HiddenStateCache, model: Model, sequences: Sequence[ScoredSequence], edits: Sequence[Edit]
) -> list[list[np.ndarray]]:
    """As `_compute_shard_logprobs`, for a few `sequences` that are scored again under other edits."""
    engine = model.engine
    targets = torch.tensor([token_id for _, scored_ids in sequences for token_id in scored_ids], device=engine.device)
    row_indices = torch.arange(len(targets), device=engine.device)
    logprobs = []
    for deltas_group in batched(prepare_edits(edits, model.architecture), _EDITS_PER_GROUP, strict=False):
        for states in state_cache.compute_final_states(engine, sequences, deltas_group):
            logprobs.append(
                _split_by_sequence(engine.lm_head.compute_logprobs(states, row_indices, targets), sequences)
            )
    return logprobs


@torch.no_grad()
def _compute_shard_kl(
    state_cache: HiddenStateCache,
    base_model: Model | None,
    model: Model,
    sequences: Sequence[ScoredSequence],
    edits: Sequence[Edit],
) -> list[list[np.ndarray]]:
    """Return the KL by edit and sequence. The reference is `base_model`, or else `model` without an edit."""
    base_model = base_model or model
    # Each has the shape [scored token, hidden size]. The base model comes last, to reuse the edits' lower layers.
    states_by_edit = state_cache.compute_final_states(model.engine, sequences, prepare_edits(edits, model.architecture))
    (base_states,) = state_cache.compute_final_states(base_model.engine, sequences, [{}])

    def compute_logprobs(source_model: Model, states: torch.Tensor) -> torch.Tensor:
        logits = source_model.engine.lm_head.compute_logits(states)
        return logits[:, : base_model.tokens.vocab_size].float().log_softmax(-1)

    chunks = []
    for row_indices in torch.arange(len(base_states)).split(base_model.engine.lm_head.max_chunk_rows):
        base_logprobs = compute_logprobs(base_model, base_states[row_indices])
        probabilities = base_logprobs.exp()
        divergences = [
            torch.linalg.vecdot(probabilities, base_logprobs - compute_logprobs(model, states[row_indices]))
            for states in states_by_edit
        ]
        chunks.append(torch.stack(divergences))
    return [_split_by_sequence(row, sequences) for row in torch.cat(chunks, 1).clamp(min=0)]
