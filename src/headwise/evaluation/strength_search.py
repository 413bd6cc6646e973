"""Strength selection: a search on the validation set, against the base model and within the budgets."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from headwise.data.splits import MIN_VALIDATION_GROUPS
from headwise.edits.edit import Edit
from headwise.evaluation.assessment import Trial
from headwise.evaluation.comparisons import (
    Budgets,
    Flaw,
    compute_budget_usage,
    describe_metric,
    find_budget_violations,
    find_suspected_regressions,
    get_signed_gain,
)
from headwise.evaluation.decision import ReasonCode
from headwise.evaluation.measures import Measure, Scores, merge_metrics
from headwise.evaluation.regression_data import RegressionData
from headwise.evaluation.regressions import measure_perplexity_and_kl
from headwise.measure import intervals
from headwise.runs.runner import Runner
from headwise.runs.summary import BASE_MODEL
from headwise.runs.variants import BASE_VARIANTS, Variant, Variants

_BUDGET_MARGIN = 0.97  # the fraction of the strength that would use a whole budget
_MIN_STEP_FACTOR = 0.1  # one probe keeps at least this fraction of the strength
_MAX_PROBE_COUNT = 3
_MAX_NEGLIGIBLE_FACTOR = 1.03  # up to this, the probed strength is kept, since its costs are already measured
_MAX_EXTRAPOLATION_FACTOR = 1.25
_HALVING_ROUNDS = (4, 3), (2, 2)  # the stride through the items, and the number of strengths that continue
_MIN_HALVING_ITEMS = 16


def find_max_strength(
    runner: Runner, edit: Edit, regression_data: RegressionData, budgets: Budgets, max_strength: float
) -> float:
    """Estimate the highest strength of `edit` within `budgets`, up to `max_strength`.

    Perplexity and KL grow nearly quadratically with the strength, so one probe slightly below it is enough.
    """
    strength = min(1.0, max_strength)
    for _ in range(_MAX_PROBE_COUNT):
        variants = BASE_VARIANTS | {"edit": Variant.from_edit(edit, strength)}
        usage = compute_budget_usage(
            budgets, measure_perplexity_and_kl(runner, "validation", regression_data, variants), "edit"
        )
        factors = [_BUDGET_MARGIN * (budgets[measure] / cost) ** 0.5 for measure, cost in usage.items() if cost > 0]
        factor = max(_MIN_STEP_FACTOR, min([*factors, max_strength / strength]))
        if _BUDGET_MARGIN <= factor <= _MAX_NEGLIGIBLE_FACTOR:
            break
        strength = round_strength(strength * factor)
        if 1 < factor <= _MAX_EXTRAPOLATION_FACTOR:
            break
    return strength


def screen_strengths[Item](
    name: str,
    edit: Edit,
    strengths: Iterable[float],
    items: Sequence[Item],
    score: Callable[[Sequence[Item], Variants], Scores],
) -> list[Trial]:
    """Return an unchecked trial for each of `strengths`, by descending utility on `items`, by successive halving.

    A strength that is eliminated on a subset of `items` comes after the others, without metrics or a utility.
    """

    def score_strengths(candidates: Sequence[float], subset: Sequence[Item]) -> list[Trial]:
        variants = {f"{name} {strength}": Variant.from_edit(edit, strength) for strength in candidates}
        rows, metrics = score(subset, BASE_VARIANTS | variants)
        utilities = rows.groupby("condition").utility.mean().to_dict()
        return [
            Trial(name, strength, metrics.get(label, {}), utilities.get(label))
            for strength, label in zip(candidates, variants, strict=True)
        ]

    survivors = sorted(set(strengths))
    eliminated: list[Trial] = []
    for stride, survivor_count in _HALVING_ROUNDS:
        if len(survivors) <= survivor_count or len(items[::stride]) < _MIN_HALVING_ITEMS:
            continue
        # On few items a weak edit changes nothing, so a tie goes to the higher strength here.
        trials = score_strengths(survivors, items[::stride])
        trials.sort(key=lambda trial: (trial.utility or 0, trial.strength), reverse=True)
        survivors = [trial.strength for trial in trials[:survivor_count]]
        eliminated[:0] = [Trial(name, trial.strength, {}) for trial in trials[survivor_count:]]
    return rank_trials(score_strengths(survivors, items)) + eliminated


def check_trial(
    runner: Runner,
    trial: Trial,
    edit: Edit,
    score: Callable[[Variants], Scores],
    regression_data: RegressionData,
    budgets: Budgets,
    required: Sequence[Measure] = (),
) -> Trial:
    """Add to `trial` the metrics and flaws that `run_strength_trials` finds. Return the base model's trial."""
    candidates = {trial.name: (edit, [trial.strength])}
    base_trial, checked_trial = run_strength_trials(
        runner, candidates, score, regression_data, budgets, required=required
    )
    trial.figures = trial.figures | checked_trial.figures
    trial.add_flaws(zip(checked_trial.reasons, checked_trial.flaws, strict=True))
    return base_trial


def round_strength(strength: float) -> float:
    """Round `strength` to 2 decimals, or to 4 below 0.1."""
    return round(strength, 2 if strength >= 0.1 else 4)


def run_strength_trials(
    runner: Runner,
    candidates: Mapping[str, tuple[Edit, Sequence[float]]],
    score: Callable[[Variants], Scores],
    regression_data: RegressionData,
    budgets: Budgets,
    *,
    required: Sequence[Measure] = (),
    score_all: bool = False,
) -> list[Trial]:
    """Return a trial for the base model, then one for each of `candidates` at each of its strengths.

    `score` must return rows with a `utility` column. A trial has a flaw if it exceeds `budgets` or fails one of the
    `required` measures: it must improve an effect, and pass a regression check. Trials over budget are scored only with
    `score_all`.
    """
    grid = {
        f"{name} {strength}": (name, strength) for name, (_, strengths) in candidates.items() for strength in strengths
    }
    variants = {label: Variant.from_edit(candidates[name][0], strength) for label, (name, strength) in grid.items()}
    cost_metrics = measure_perplexity_and_kl(runner, "validation", regression_data, BASE_VARIANTS | variants)
    flaws = {label: list(find_budget_violations(budgets, cost_metrics, label)) for label in grid}
    scored_variants = {label: variant for label, variant in variants.items() if score_all or not flaws[label]}
    scores = score(BASE_VARIANTS | scored_variants)
    metrics = merge_metrics(scores.metrics, cost_metrics)
    utilities = scores.rows.groupby("condition").utility.mean().to_dict()
    for label in grid.keys() & utilities.keys():
        flaws[label] += _check_gain(required, scores, label)
        flaws[label] += find_suspected_regressions(required, metrics, label)
    trials = [Trial(BASE_MODEL, 0.0, metrics[BASE_MODEL], utilities.get(BASE_MODEL))]
    for label, (name, strength) in grid.items():
        trial = Trial(name, strength, metrics[label], utilities.get(label))
        trial.add_flaws(flaws[label])
        trials.append(trial)
    return trials


def rank_trials(trials: Iterable[Trial]) -> list[Trial]:
    """Return the edits' trials without a flaw, by descending utility. A tie goes to the lower strength."""
    valid_trials = (trial for trial in trials if trial.name != BASE_MODEL and not trial.flaws)
    return sorted(valid_trials, key=lambda trial: (-(trial.utility or 0), trial.strength))


def _check_gain(measures: Sequence[Measure], scores: Scores, label: str) -> Iterable[Flaw]:
    """The effect must not fall, and its rows' utility must rise by more than one standard error."""
    for measure in measures:
        if measure.role != "effect":
            continue
        rows = scores.rows[scores.rows.setting == measure.setting]
        edited_rows = rows[rows.condition == label]
        gains = edited_rows.utility.to_numpy(float) - rows[rows.condition == BASE_MODEL].utility.to_numpy(float)
        has_regressed = get_signed_gain(measure, scores.metrics[label][measure.change])[0] < 0
        if not has_regressed and gains.mean() > 1.001 * intervals.compute_standard_error(gains, edited_rows.group):
            continue
        text = describe_metric(measure, scores.metrics, label)
        group_count = edited_rows.group.nunique()
        if gains.mean() > 0 and group_count < MIN_VALIDATION_GROUPS:
            yield ReasonCode.TOO_FEW_ROWS, f"too few independent validation rows ({group_count}) show a gain. {text}"
        else:
            yield ReasonCode.NO_SIGNIFICANT_GAIN, f"it is not clearly better than the base model. {text}"
