"""Saved edits and exported models on data that they have not seen, with a decision that can gate a release."""

from collections.abc import Callable, Iterator, Sequence, Sized
from pathlib import Path
from typing import Any

from headwise.data.splits import filter_unseen, split_by_group
from headwise.errors import InputError
from headwise.evaluation.acceptance import Criteria, Threshold, record_decision
from headwise.evaluation.evaluator import build_assessment
from headwise.evaluation.generation_measures import GENERATION_MEASURES
from headwise.evaluation.measures import Measure, MetricsByVariant, Scores, combine_measures, summarize_rows
from headwise.evaluation.multiple_choice import load_benchmarks
from headwise.evaluation.options import DEFAULT_MAX_PERPLEXITY_INCREASE
from headwise.evaluation.regression_data import RegressionData
from headwise.evaluation.regressions import (
    CHAT_KL,
    DISTINCT_2,
    PERPLEXITY,
    TEST_KL_PROMPT_COUNT,
    list_regression_measures,
    measure_regressions,
    require_measurable_kl,
)
from headwise.goals.base import DEFAULT_MAX_CHAT_KL, Goal
from headwise.goals.generation import score_goal_replies
from headwise.goals.registry import create_goal, read_items
from headwise.io import storage
from headwise.model import Model
from headwise.options import as_tuple
from headwise.pipelines.candidates import load_candidates
from headwise.pipelines.evaluate import settings
from headwise.pipelines.evaluate.options import EvaluateOptions
from headwise.pipelines.evaluate.result import EvaluateResult
from headwise.runs.runner import Runner, open_run
from headwise.runs.summary import BASE_MODEL
from headwise.runs.variants import BASE_VARIANTS, Variants


def run(load: Callable[[], Model], options: EvaluateOptions) -> Path:
    """Test the edits in `options` on the model that `load` returns, and return the run directory."""
    model = load()
    candidates = load_candidates(model, as_tuple(options.edit), options.strength)
    model = settings.restore_model_settings(model, candidates.provenance)
    chosen_goal = settings.choose_goal(options, candidates.provenance)
    options = settings.resolve_options(options, chosen_goal, candidates.provenance)
    candidates = candidates.with_inference_settings(model)
    variants = BASE_VARIANTS | candidates.variants

    goal = create_goal(chosen_goal, options) if chosen_goal else None
    data_name, all_items = read_items(goal) if goal else ("no data", [])
    items = filter_unseen(all_items, goal.get_keys, candidates.seen) if goal else []
    corpus = RegressionData.load(model, options, options.encoding)
    unseen_corpus = corpus.filter_unseen(candidates.seen)
    excluded_counts = _count_excluded(
        rows=(all_items, items),
        passages=(corpus.passages, unseen_corpus.passages),
        requests=(corpus.requests, unseen_corpus.requests),
    )
    sample = unseen_corpus.split((), options.seed)[0].truncate(model, options.neutral_tokens, TEST_KL_PROMPT_COUNT)
    benchmarks = load_benchmarks(options)
    criteria = _build_criteria(options, goal, items, list_regression_measures(sample, benchmarks))
    if goal:
        goal.validate_items(model, items)

    inputs = {"data": storage.compute_digest(repr([all_items, benchmarks])), "neutral text": corpus.digest}
    with open_run("evaluate", model, options, inputs, variants) as runner:
        if candidates.variants:
            max_chat_kl = criteria.budgets[CHAT_KL] if options.max_chat_kl is None else options.max_chat_kl
            require_measurable_kl(runner, sample, _find_first_edited_layer(candidates.variants), max_chat_kl)
        candidates.add_overlap_notes(runner)
        for note in settings.describe_overrides(model, options, goal, candidates.provenance):
            runner.add_note(note)
        if any(excluded_counts.values()):
            counts = ", ".join(f"{count:,} {kind}" for kind, count in excluded_counts.items() if count)
            runner.add_note(f"Left out because they are in an edit's training or validation set: {counts}.")
        for name in settings.list_custom_goal_names(candidates.provenance):
            if goal is None or goal.name != name:
                runner.add_note(
                    f"The effect on the custom goal {name} is not measured: "
                    "pass its instance as hw.evaluate(goal=...) in Python."
                )
        scores = _score_goal(runner, goal, items, variants, options.limit) if goal else []
        scores.append(measure_regressions(runner, sample, benchmarks, variants))
        test, tables = build_assessment(
            scores,
            criteria.measures,
            variants,
            goal=goal.name if goal else None,
            data=data_name,
            offensive=goal is not None and goal.offensive,
        )
        for label in candidates.variants or [BASE_MODEL]:
            has_unknown_data = label in candidates.unchecked_overlap and bool(candidates.provenance[label].goal)
            record_decision(test, criteria, label, has_unknown_data)
        result = EvaluateResult(
            test=test,
            left_out=excluded_counts,
            without_leaks=_score_without_leaks(goal, scores[0]),
            exported=[label for label, variant in variants.items() if variant.model],
            missing_data=None if goal else settings.find_data_option(candidates.provenance),
        )
        return runner.finish(result, **tables)


def _find_first_edited_layer(variants: Variants) -> int:
    """Return the lowest layer that any of `variants` edits. An exported model counts as edited from layer 0."""
    return min(min(variant.edit.layers, default=0) for variant in variants.values())


def _score_goal(runner: Runner, goal: Goal[Any], items: Sequence[Any], variants: Variants, limit: int) -> list[Scores]:
    """Return the goal's own scores and those of the generation checks, on a sample of `limit` of `items`."""
    (shuffled_items,) = split_by_group(items, goal.get_keys, (), goal.options.seed)
    test_items = goal.select_items(runner, "test", shuffled_items, limit)
    if len(items) > limit:
        runner.add_note(f"--limit {limit} samples from {len(items):,} rows.")
    return [
        goal.score(runner, "test", test_items, variants),
        score_goal_replies(runner, goal, "test", test_items, variants),
    ]


def _count_excluded(**kinds: tuple[Sized, Sized]) -> dict[str, int]:
    """For each kind of data, given as all its items and its unseen ones, how many were left out."""
    for kind, (all_items, unseen_items) in kinds.items():
        if len(all_items) and not len(unseen_items):
            raise InputError(
                f"all {len(all_items):,} {kind} are in the edit's training or validation set; test it on others"
            )
    return {kind: len(all_items) - len(unseen_items) for kind, (all_items, unseen_items) in kinds.items()}


def _build_criteria(
    options: EvaluateOptions, goal: Goal[Any] | None, items: Sequence[Any], regression_measures: Sequence[Measure]
) -> Criteria:
    """The thresholds in `options`, and `tune`'s default budgets for the costs that they leave open."""
    measures = list(regression_measures)
    if goal:
        measures = combine_measures(goal.list_measures(items), GENERATION_MEASURES, regression_measures)
    max_chat_kl = goal.max_chat_kl if goal else DEFAULT_MAX_CHAT_KL
    budgets = {PERPLEXITY: DEFAULT_MAX_PERPLEXITY_INCREASE / 100, CHAT_KL: max_chat_kl}
    return Criteria(measures, budgets, list(_iter_thresholds(options, measures)))


def _iter_thresholds(options: EvaluateOptions, measures: Sequence[Measure]) -> Iterator[Threshold]:
    effects = {(measure.unit, measure.higher_is_better): measure for measure in measures if measure.role == "effect"}
    for name, measure, scale, requirement in (
        ("min_rate", effects.get(("share", True)), 100, "facts or pairs, under a goal other than injection"),
        ("max_success_rate", effects.get(("share", False)), 100, "the goal injection"),
        ("min_reduction", effects.get(("score", False)), -100, "prompts"),
        ("max_perplexity_increase", PERPLEXITY, 100, ""),
        ("max_chat_kl", CHAT_KL if CHAT_KL in measures else None, 1, "a chat model"),
        ("max_variety_loss", DISTINCT_2, -100, ""),
    ):
        limit = getattr(options, name)
        if limit is None:
            continue
        if measure is None:
            raise InputError(f"{name} is a threshold for {requirement}")
        is_absolute = name in ("min_rate", "max_success_rate")
        if not is_absolute and not options.edit:
            raise InputError(f"{name} is a threshold for an --edit")
        yield Threshold(name, limit, measure, measure.key if is_absolute else measure.change, scale)


def _score_without_leaks(goal: Goal[Any] | None, scores: Scores) -> MetricsByVariant:
    """The effect on the questions that do not contain their own answer, if any do."""
    if not goal or "leak" not in scores.rows or not scores.rows.leak.any():
        return {}
    return summarize_rows(scores.rows[~scores.rows.leak], [goal.effect])
