"""Learning a small edit for a goal within budgets for regressions, and testing it beside simpler baselines."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from headwise.data.splits import Splits, filter_unseen
from headwise.edits.edit import Edit
from headwise.edits.heads import Head
from headwise.errors import InputError
from headwise.evaluation.acceptance import Criteria, record_decision
from headwise.evaluation.assessment import Assessment, Trial
from headwise.evaluation.decision import Decision, Outcome, ReasonCode
from headwise.evaluation.evaluator import build_assessment, save_tested_edit
from headwise.evaluation.generation_measures import GENERATION_MEASURES
from headwise.evaluation.measures import Measure, Scores, combine_measures
from headwise.evaluation.regressions import (
    CHAT_KL,
    list_regression_measures,
    measure_perplexity_and_kl,
    measure_regressions,
    require_measurable_kl,
)
from headwise.goals.generation import score_goal_replies
from headwise.goals.injection.defenses import REMINDER, SYSTEM_WARNING
from headwise.measure.estimate import Estimate
from headwise.model import Model
from headwise.options import as_tuple
from headwise.pipelines.candidates import load_candidates
from headwise.pipelines.tune import advice, strength_selection
from headwise.pipelines.tune.options import TuneOptions
from headwise.pipelines.tune.plan import TunePlan
from headwise.pipelines.tune.result import FEW_SHOT, LEARNED, STEERING, LearnedHead, TuneResult
from headwise.runs.runner import Runner, open_run
from headwise.runs.summary import BASE_MODEL
from headwise.runs.variants import BASE_VARIANTS, Variant, Variants, filter_edit_variants
from headwise.training.examples import Objective
from headwise.training.trainer import EditTrainer, TrainingResult

_TOP_TOKEN_COUNT = 6
_CURVE_HEAD_COUNTS = 1, 4, 16
_MAX_CURVE_ITEMS = 32


def run(load: Callable[[], Model], options: TuneOptions) -> Path:
    """Train, validate and test an edit of the model that `load` returns, and return the run directory."""
    model = load()
    plan = TunePlan.from_options(model, options)
    goal = plan.goal
    reserved_labels = LEARNED, STEERING, FEW_SHOT, SYSTEM_WARNING, REMINDER
    compared = load_candidates(model, as_tuple(options.compare), reserved_labels=reserved_labels)
    with open_run("tune", model, options, plan.inputs, compared.variants) as runner:
        require_measurable_kl(runner, plan.regression_data.validation, plan.config.first_layer, plan.budgets[CHAT_KL])
        items = plan.select_items(runner)
        overlap_count = len(items.test) - len(filter_unseen(items.test, goal.get_keys, compared.seen))
        if overlap_count:
            runner.add_note(
                f"{overlap_count} test rows trained or validated an edit under --compare, which favours that edit."
            )
        training = _train_edit(runner, plan, items.training)
        head_edits = training.edits
        edit = replace(sum(head_edits.values(), Edit()), provenance=plan.build_provenance(items))
        trials, best_trial = strength_selection.select_strength(runner, plan, items.validation, edit)

        variants = BASE_VARIANTS | compared.variants
        steering_trials: list[Trial] = []
        if options.baselines:
            steering_trials, baselines = _select_baselines(runner, plan, items)
            variants |= baselines
        if best_trial:
            description = f"the learned edit, on {len(head_edits)} heads"
            variants[LEARNED] = Variant.from_edit(edit, best_trial.strength, description)
        measures = _list_measures(plan, items.test)
        test, tables = _run_tests(runner, plan, items.test, variants, measures)
        result = TuneResult(
            test=test,
            edit=None,
            heads=[_decode_head_update(model, head, head_edit) for head, head_edit in head_edits.items()],
            trials=trials + steering_trials,
            config=goal.get_derived_config(items.training).merge(training.config),
            loss_curve=training.loss_curve,
            row_counts=plan.selector.count_rows(items),
        )
        if not best_trial:
            closest_trial = strength_selection.find_closest_trial(trials)
            test.decisions[LEARNED] = Decision(Outcome.REJECTED, [ReasonCode.NO_CANDIDATE, closest_trial.reasons[0]])
            result.advice = advice.advise_on_trial(closest_trial)
            return runner.finish(result, **tables)

        decision = record_decision(test, Criteria(measures, plan.budgets), LEARNED)
        notes = {"heads": list(head_edits), "rank": training.config.rank, "strength": best_trial.strength}
        directory = save_tested_edit(runner, goal.name, variants[LEARNED].edit, test, LEARNED, **notes)
        if decision.outcome.passed:
            result.edit = directory
        else:
            result.candidate = directory
        result.advice = advice.advise_on_checks(test.checks)
        scaled_edits = [head_edit * best_trial.strength for head_edit in head_edits.values()]
        result.curve = _measure_head_count_curve(runner, plan, items.validation, scaled_edits)
        result.patching = goal.patch_heads(runner, items.test, list(head_edits))
        return runner.finish(result, **tables)


def _train_edit(runner: Runner, plan: TunePlan, items: Sequence[Any]) -> TrainingResult:
    """Train on the goal's objectives for the training `items`, and on the KL objectives."""
    goal = plan.goal
    objectives = goal.build_objectives(runner, items)
    if not isinstance(objectives, Sequence) or not all(isinstance(objective, Objective) for objective in objectives):
        raise InputError(f"the goal {goal.name} must return its objectives as a list of hw.Objective")
    if not any(objective.examples for objective in objectives):
        raise InputError(f"the goal {goal.name} made no training example from its {len(items):,} training rows")
    config = plan.config
    if plan.options.build_requested_config().batch_size is None and objectives[0].batch_size:
        config = replace(config, batch_size=objectives[0].batch_size)  # a default does not replace a goal's own value
    draw_count = config.steps * config.batch_size
    if draw_count < min(len(items), len(objectives[0].examples)):
        runner.add_note(
            f"The steps draw only {draw_count:,} of the goal's {len(objectives[0].examples):,} training examples. "
            "The limit is set by --steps and --batch-size."
        )
    objectives = [*objectives, *plan.build_kl_objectives(runner)]
    training = EditTrainer(runner.model, objectives, config, runner.directory.work_directory).train()
    for note in training.notes:
        runner.add_note(note)
    return training


def _select_baselines(runner: Runner, plan: TunePlan, items: Splits[Any]) -> tuple[list[Trial], Variants]:
    """Return the steering vector's trials, and the goal's baselines, each at its best on the validation set."""
    goal = plan.goal
    few_shot_variant = goal.build_few_shot_baseline(runner.model, items.training)
    variants = {FEW_SHOT: few_shot_variant} if few_shot_variant else {}
    variants |= goal.select_baselines(runner, items.validation)
    contrast_sequences = goal.build_contrast_sequences(runner.model, items.training)
    trials, steering_variants = strength_selection.build_steering_baseline(
        runner, plan, items.validation, contrast_sequences
    )
    return trials, variants | steering_variants


def _list_measures(plan: TunePlan, items: Sequence[Any]) -> list[Measure]:
    """Return every measure that applies to the test on `items`."""
    return combine_measures(
        plan.goal.list_measures(items),
        GENERATION_MEASURES,
        list_regression_measures(plan.regression_data.test, plan.benchmarks),
    )


def _run_tests(
    runner: Runner, plan: TunePlan, items: Sequence[Any], variants: Variants, measures: Sequence[Measure]
) -> tuple[Assessment, Mapping[str, pd.DataFrame]]:
    """Score `variants` on the test `items`. Of the steering vector, only the effect and the costs are measured."""
    goal = plan.goal
    sample = plan.regression_data.test
    main_variants = {label: variant for label, variant in variants.items() if label != STEERING}
    steering_scores = []
    if STEERING in variants:
        # All edits run together, to share the layers below them. The calls that follow reuse these values.
        rows, metrics = goal.score(runner, "test", items, filter_edit_variants(variants), controls=False)
        cost_metrics = measure_perplexity_and_kl(runner, "test", sample, variants)
        steering_metrics = {STEERING: metrics[STEERING] | cost_metrics[STEERING]}
        steering_scores.append(Scores(rows[rows.condition == STEERING], steering_metrics))
    scores = [
        goal.score(runner, "test", items, main_variants),
        measure_regressions(runner, sample, plan.benchmarks, main_variants),
    ]
    if LEARNED in variants:
        scores.append(score_goal_replies(runner, goal, "test", items, BASE_VARIANTS | {LEARNED: variants[LEARNED]}))
    scores += steering_scores
    return build_assessment(scores, measures, variants, goal=goal.name, data=plan.data_name, offensive=goal.offensive)


def _measure_head_count_curve(
    runner: Runner, plan: TunePlan, items: Sequence[Any], head_edits: Sequence[Edit]
) -> dict[int, Estimate]:
    """Return the effect on `items` of the first few of `head_edits`, by their number, without training again."""
    items = items[:: math.ceil(len(items) / _MAX_CURVE_ITEMS)]
    head_counts = sorted({min(len(head_edits), count) for count in (*_CURVE_HEAD_COUNTS, len(head_edits))})
    variants = {str(count): Variant(sum(head_edits[:count], Edit())) for count in head_counts}
    metrics = plan.goal.score(runner, "validation", items, BASE_VARIANTS | variants, controls=False).metrics
    effect_key = plan.goal.effect.key
    return {0: metrics[BASE_MODEL][effect_key]} | {count: metrics[str(count)][effect_key] for count in head_counts}


def _decode_head_update(model: Model, head: str, edit: Edit) -> LearnedHead:
    """Project the top left singular vector of the update in `edit` through the final norm and the unembedding."""
    engine = model.engine
    layer = Head.parse(head).layer
    update = edit.layers[layer]
    assert update.up is not None and update.down is not None
    reduced_update = update.up @ torch.linalg.qr(update.down.T, mode="r").R.T  # [hidden size, rank]
    direction = torch.linalg.svd(reduced_update, full_matrices=False).U[:, :1].T.to(engine.device)  # [1, hidden size]
    if output_norm := engine.module_graph.layers[layer].norm_after:
        direction = output_norm.apply_linear_part(direction)
    direction = engine.module_graph.final_norm.apply_linear_part(direction)
    logits = engine.lm_head.project_to_vocabulary(direction)[0, : model.tokens.vocab_size]
    positive_ids = logits.topk(_TOP_TOKEN_COUNT).indices.tolist()
    negative_ids = logits.topk(_TOP_TOKEN_COUNT, largest=False).indices.tolist()
    return LearnedHead(head, model.tokens.get_token_labels(positive_ids), model.tokens.get_token_labels(negative_ids))
