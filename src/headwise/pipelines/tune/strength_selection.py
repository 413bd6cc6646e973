"""Selecting the strength of a learned edit, and of the baseline steering vector, on the validation set."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from headwise.edits.edit import Edit
from headwise.evaluation.assessment import Trial
from headwise.evaluation.comparisons import Flaw, find_budget_violations, find_suspected_regressions
from headwise.evaluation.decision import ReasonCode
from headwise.evaluation.generation_measures import GENERATION_MEASURES
from headwise.evaluation.regressions import measure_perplexity_and_kl
from headwise.evaluation.strength_search import check_trial, find_max_strength, round_strength, screen_strengths
from headwise.goals.base import ContrastSequences
from headwise.goals.generation import score_goal_replies
from headwise.model import Model
from headwise.pipelines.tune.plan import TunePlan
from headwise.pipelines.tune.result import LEARNED, STEERING
from headwise.runs.runner import Runner
from headwise.runs.variants import BASE_VARIANTS, Variant

# Fractions of the highest strength within the budgets. The second round is tried if none of the first passes.
_STRENGTH_FRACTION_ROUNDS = (0.85, 1.0), (0.15, 0.3, 0.5, 0.7)
_STEERING_STRENGTH_FRACTIONS = 0.125, 0.25, 0.5, 0.75, 1.0
_STEERING_MAX_STRENGTH = 4.0
_STEERING_LAYER_FRACTION = 0.55


def select_strength(
    runner: Runner, plan: TunePlan, items: Sequence[Any], edit: Edit
) -> tuple[list[Trial], Trial | None]:
    """Return all trials, and the best one that beats the base model and passes every check, if there is one.

    The strengths are ranked by the effect alone, and then checked in that order until one passes.
    """
    score_variants = partial(plan.goal.score, runner, "validation", items)
    sample = plan.regression_data.validation
    max_strength = find_max_strength(runner, edit, sample, plan.budgets, plan.config.max_strength)
    trials: list[Trial] = []
    for fractions in _STRENGTH_FRACTION_ROUNDS:
        new_trials = _screen_fractions(runner, plan, items, LEARNED, edit, max_strength, fractions)
        trials += new_trials
        for trial in new_trials:
            base_trial = check_trial(runner, trial, edit, score_variants, sample, plan.budgets, plan.goal.measures)
            if not trial.flaws:
                trial.add_flaws(_confirm_strength(runner, plan, items, Variant.from_edit(edit, trial.strength)))
            if not trial.flaws:
                return [base_trial, *trials], trial
    return [base_trial, *trials], None


def _screen_fractions(
    runner: Runner,
    plan: TunePlan,
    items: Sequence[Any],
    name: str,
    edit: Edit,
    max_strength: float,
    fractions: Sequence[float],
) -> list[Trial]:
    strengths = [round_strength(fraction * max_strength) for fraction in fractions]
    score_effect = partial(plan.goal.score, runner, "validation", controls=False)
    return screen_strengths(name, edit, strengths, items, score_effect)


def _confirm_strength(runner: Runner, plan: TunePlan, items: Sequence[Any], candidate: Variant) -> list[Flaw]:
    """Run the slower checks on `candidate`: its costs on the confirmation set, and then its full replies."""
    variants = BASE_VARIANTS | {LEARNED: candidate}
    cost_metrics = measure_perplexity_and_kl(runner, "confirming the cost", plan.regression_data.confirmation, variants)
    violations = list(find_budget_violations(plan.budgets, cost_metrics, LEARNED, with_margin=False))
    if violations:
        return [(reason, f"on unused text, {text}") for reason, text in violations]
    reply_metrics = score_goal_replies(runner, plan.goal, "validation", items, variants).metrics
    regressions = find_suspected_regressions(GENERATION_MEASURES, reply_metrics, LEARNED)
    return [(ReasonCode.DEGENERATE_REPLIES, text) for _, text in regressions]


def find_closest_trial(trials: Sequence[Trial]) -> Trial:
    """Return the failed trial whose first flaw best explains the failure. `trials[0]` is the base model's."""
    trials_in_budget = [trial for trial in trials[1:] if ReasonCode.OVER_BUDGET not in trial.reasons]
    if trials_in_budget:
        return max(trials_in_budget, key=lambda trial: -math.inf if trial.utility is None else trial.utility)
    return min(trials[1:], key=lambda trial: trial.strength)


def build_steering_baseline(
    runner: Runner, plan: TunePlan, items: Sequence[Any], sequences: ContrastSequences
) -> tuple[list[Trial], dict[str, Variant]]:
    """Return the trials of a difference-of-means steering vector, and its best variant within the same budgets."""
    if not all(sequences):
        return [], {}
    vector = _compute_steering_vector(runner.model, sequences)
    trials, strength = select_vector_strength(
        runner, plan, items, vector, _STEERING_MAX_STRENGTH, _STEERING_STRENGTH_FRACTIONS
    )
    description = "a difference of mean hidden states, added just past the middle layer, within the same budgets"
    return trials, {STEERING: Variant.from_edit(vector, strength, description)}


def select_vector_strength(
    runner: Runner, plan: TunePlan, items: Sequence[Any], vector: Edit, upper_bound: float, fractions: Sequence[float]
) -> tuple[list[Trial], float]:
    """Return trials at `fractions` of the highest strength within the budgets and `upper_bound`, and the best strength.

    The goal's regression checks do not apply.
    """
    score_variants = partial(plan.goal.score, runner, "validation", items, controls=False)
    sample = plan.regression_data.validation
    max_strength = find_max_strength(runner, vector, sample, plan.budgets, upper_bound)
    trials = _screen_fractions(runner, plan, items, STEERING, vector, max_strength, fractions)
    for trial in trials:
        check_trial(runner, trial, vector, score_variants, sample, plan.budgets)
        if not trial.flaws:
            return trials, trial.strength
    return trials, 0.0


def get_steering_layer(model: Model) -> int:
    return min(round(model.n_layers * _STEERING_LAYER_FRACTION), model.n_layers - 1)


def _compute_steering_vector(model: Model, sequences: ContrastSequences) -> Edit:
    """Return the edit that adds the difference of the two sets' mean hidden states at their last tokens."""
    layer = get_steering_layer(model)

    def compute_mean_state(token_ids: list[list[int]]) -> Tensor:
        return model.engine.compute_hidden_states(token_ids, [1] * len(token_ids), range(layer + 1)).float().mean(0)

    positive_ids, negative_ids = sequences
    return Edit.add(layer, compute_mean_state(positive_ids) - compute_mean_state(negative_ids))
