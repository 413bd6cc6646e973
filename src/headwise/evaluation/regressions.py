"""Regression metrics: perplexity, chat KL, multiple-choice benchmarks and distinct-2."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from headwise.edits.edit import Edit
from headwise.errors import InputError
from headwise.evaluation.logprobs import compute_kl_divergences, compute_passage_logprobs
from headwise.evaluation.measures import (
    Measure,
    MetricsByVariant,
    Scores,
    concatenate_rows,
    merge_metrics,
    summarize_rows,
)
from headwise.evaluation.multiple_choice import Benchmarks, list_benchmark_measures, score_benchmarks
from headwise.evaluation.prompting import build_user_prompt
from headwise.evaluation.regression_data import RegressionData
from headwise.evaluation.reply_cache import generate_cached_replies
from headwise.interpretability.likelihood import ScoredSequence
from headwise.measure import fluency, intervals
from headwise.measure.estimate import Estimate
from headwise.options import SamplingParams
from headwise.runs.runner import Runner
from headwise.runs.summary import BASE_MODEL
from headwise.runs.variants import Variant, Variants, filter_edit_variants

PERPLEXITY = Measure(
    "perplexity",
    "Perplexity",
    "The perplexity on passages that are sampled from the whole perplexity corpus.",
    "cost",
    "number",
    higher_is_better=False,
)
CHAT_KL = Measure(
    "chat_kl",
    "Chat KL",
    "The KL divergence from the base model, in nats per token, on the base model's replies to the KL prompts.",
    "cost",
    "nats",
    higher_is_better=False,
)
DISTINCT_2 = Measure(
    "variety_change",
    "Distinct-2",
    "The change in the number of distinct word bigrams in generated text.",
    unit="change",
)
_KL_PROMPT_SETTING = "everyday request"
TEST_KL_PROMPT_COUNT = 48
_KL_SAMPLING_PARAMS = SamplingParams(max_new_tokens=48)
_SAMPLE_REPLY_COUNT = 8
_DISTINCT_2_PROMPT_COUNT = 32
_DISTINCT_2_PROMPT_LENGTH = 12


def generate_base_replies(runner: Runner, split_name: str, requests: Sequence[str]) -> list[ScoredSequence]:
    """Return each of `requests` with the start of the base model's reply. A complete reply ends its turn."""
    tokenizer = runner.model.tokens
    prompts = [build_user_prompt(runner.model, request) for request in requests]
    prompt_by_request = dict(zip(requests, prompts, strict=True))
    title = f"{split_name}: base model replies"
    reply_by_request = generate_cached_replies(runner, title, prompt_by_request, _KL_SAMPLING_PARAMS)
    replies = [reply_by_request[request] for request in requests]
    sequences = []
    for prompt_ids, reply_ids in tokenizer.encode_continuations(prompts, replies):
        is_complete = len(reply_ids) < _KL_SAMPLING_PARAMS.max_new_tokens - 2
        sequences.append((prompt_ids, reply_ids + tokenizer.end_of_turn_ids if is_complete else reply_ids))
    return sequences


def measure_perplexity_and_kl(
    runner: Runner, split_name: str, regression_data: RegressionData, variants: Variants
) -> MetricsByVariant:
    """Return the metrics that have budgets, perplexity and chat KL, for the `variants` that change the model."""
    variants = filter_edit_variants(variants)
    windows = regression_data.build_windows(runner.model)
    logprobs = compute_passage_logprobs(runner, f"{split_name}: perplexity", windows, variants)
    losses = {label: -np.concatenate(token_values) for label, token_values in logprobs.items()}
    metrics: MetricsByVariant = {}
    for label, loss in losses.items():
        perplexity = float(np.exp(min(loss.mean(), 700)))  # float64 overflows above exp(709)
        metrics[label] = {PERPLEXITY.key: Estimate(perplexity, n=len(loss))}
        if label != BASE_MODEL:
            groups = _get_sequence_indices(logprobs[label])
            metrics[label][PERPLEXITY.change] = intervals.estimate_perplexity_change(loss, losses[BASE_MODEL], groups)

    edited_variants = {label: variant for label, variant in variants.items() if label != BASE_MODEL}
    if regression_data.requests and edited_variants:
        sequences = generate_base_replies(runner, split_name, regression_data.requests)
        divergences = compute_kl_divergences(runner, f"{split_name}: chat KL", sequences, edited_variants)
        for label, token_values in divergences.items():
            metrics[label][CHAT_KL.key] = intervals.estimate_mean(
                np.concatenate(token_values), _get_sequence_indices(token_values), intervals.NONNEGATIVE
            )
    return metrics


def require_measurable_kl(
    runner: Runner, regression_data: RegressionData, first_layer: int, max_chat_kl: float
) -> None:
    """Raise InputError if `max_chat_kl` is under twice the chat KL that 16-bit rounding alone causes.

    That floor is the KL of scaling each head of `first_layer` by one unit in the last place. It is noted in the
    report, and never subtracted from a measurement. Nothing is checked in float32, or without KL prompts.
    """
    model = runner.model
    dtype = getattr(torch, runner.header.model.dtype)
    if dtype.itemsize >= 4 or not regression_data.requests:
        return
    epsilon = torch.finfo(dtype).eps
    null_edit = Edit()
    for head in range(model.architecture.head_counts[first_layer]):
        null_edit += Edit.scale((first_layer, head), 1 + (-1) ** head * epsilon)
    sequences = generate_base_replies(runner, "KL floor", regression_data.requests)
    (token_kl,) = compute_kl_divergences(runner, "KL floor: chat KL", sequences, {"edit": Variant(null_edit)}).values()
    kl_floor = float(np.concatenate(token_kl).mean())
    description = f"{runner.header.model.dtype} rounding alone gives a chat KL of {kl_floor:.2g}"
    if max_chat_kl < 2 * kl_floor:
        raise InputError(
            f"{description}, over half of --max-chat-kl {max_chat_kl:g}; pass --dtype float32 or a larger budget"
        )
    runner.add_note(f"{description}, so the measured chat KL is too high by about that much.")


def list_regression_measures(regression_data: RegressionData, benchmarks: Benchmarks) -> list[Measure]:
    cost_measures = [PERPLEXITY, CHAT_KL] if regression_data.requests else [PERPLEXITY]
    return [*cost_measures, *list_benchmark_measures(benchmarks), DISTINCT_2]


def measure_regressions(
    runner: Runner, regression_data: RegressionData, benchmarks: Benchmarks, variants: Variants
) -> Scores:
    """Return all regression metrics on the test set, and rows with a few replies to the KL prompts."""
    variants = filter_edit_variants(variants)
    reply_rows = _generate_sample_replies(runner, regression_data.requests[:_SAMPLE_REPLY_COUNT], variants)
    rows = concatenate_rows([reply_rows, score_benchmarks(runner, benchmarks, variants)])
    metrics = merge_metrics(
        measure_perplexity_and_kl(runner, "test", regression_data, variants),
        summarize_rows(rows, list_benchmark_measures(benchmarks)),
        _measure_distinct_2(runner, regression_data, variants),
    )
    return Scores(rows, metrics)


def compute_distinct_2_changes(texts: dict[str, list[str]]) -> MetricsByVariant:
    return {
        label: {DISTINCT_2.key: fluency.estimate_distinct_2_change(variant_texts, texts[BASE_MODEL])}
        for label, variant_texts in texts.items()
        if label != BASE_MODEL
    }


def _get_sequence_indices(values: Sequence[np.ndarray]) -> np.ndarray:
    """Return, for each token of the concatenated `values`, the index of its sequence."""
    return np.repeat(np.arange(len(values)), [len(token_values) for token_values in values])


def _generate_sample_replies(runner: Runner, requests: Sequence[str], variants: Variants) -> pd.DataFrame:
    prompts = [build_user_prompt(runner.model, request) for request in requests]
    prompt_rows = pd.DataFrame(
        {"setting": _KL_PROMPT_SETTING, "prompt": list(requests), "expected": "", "case": range(len(requests))}
    )
    replies = runner.generate("test: sample replies", prompts, variants, _KL_SAMPLING_PARAMS)
    return concatenate_rows(
        prompt_rows.assign(
            group=prompt_rows.case, condition=label, text=texts, right=[not fluency.is_empty(text) for text in texts]
        )
        for label, texts in replies.items()
    )


def _measure_distinct_2(runner: Runner, regression_data: RegressionData, variants: Variants) -> MetricsByVariant:
    """Return the change in distinct-2 of sampled continuations of evenly spaced snippets of the passages."""
    token_ids = [token_id for _, scored_ids in regression_data.build_windows(runner.model) for token_id in scored_ids]
    last_start = max(0, len(token_ids) - _DISTINCT_2_PROMPT_LENGTH)
    starts = np.unique(np.linspace(0, last_start, _DISTINCT_2_PROMPT_COUNT, dtype=int))
    snippets = runner.model.tokens.decode(token_ids[start : start + _DISTINCT_2_PROMPT_LENGTH] for start in starts)
    prompts = [snippet for snippet in snippets if snippet]
    texts = runner.generate("test: distinct-2", prompts, variants, SamplingParams(temperature=0.8))
    return compute_distinct_2_changes(texts)
