"""The goal and the inference settings under which `evaluate` tests edits: by default, those they were made with."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from headwise.edits.provenance import RUN_SETTINGS, Provenance
from headwise.errors import InputError
from headwise.goals.base import Goal
from headwise.goals.options import GoalOptions
from headwise.goals.registry import GOALS, find_data_kind, get_goal
from headwise.loader import restore_inference_settings
from headwise.model import Model
from headwise.options import format_flag
from headwise.pipelines.evaluate.options import EvaluateOptions

_LOADING_SETTINGS = "bos", "chat", "thinking"
_TUNE_DEFAULTS = {option.name: option.default for option in fields(GoalOptions)}


def choose_goal(options: EvaluateOptions, provenances: Mapping[str, Provenance]) -> Goal[Any] | None:
    """Return `options.goal`, an edit's own goal if it fits the data, or the first that does. None without data."""
    if options.goal:
        return get_goal(options.goal)
    data_kind = find_data_kind(options)
    if data_kind:
        matching_names = [name for name, goal in GOALS.items() if goal.data_option == data_kind]
    else:
        matching_names = [name for name, goal in GOALS.items() if goal.builtin_data_name]
    recorded_names = [provenance.goal for provenance in provenances.values() if provenance.goal]
    for name in recorded_names:
        if name in matching_names:
            return get_goal(name)
    if recorded_names and not data_kind:
        return None
    if custom_names := list_custom_goal_names(provenances):
        raise InputError(
            f"the edit was trained for the custom goal {custom_names[0]}: pass its instance as hw.evaluate(goal=...), "
            "name a built-in --goal for this data, or give no data to measure only the regressions"
        )
    return get_goal(matching_names[0])


def list_custom_goal_names(provenances: Mapping[str, Provenance]) -> list[str]:
    """Return the distinct recorded goals that are not built in."""
    names = dict.fromkeys(provenance.goal for provenance in provenances.values())
    return [name for name in names if name and name not in GOALS]


def find_data_option(provenances: Mapping[str, Provenance]) -> str | None:
    """Return the option that takes the data for the first recorded built-in goal."""
    for provenance in provenances.values():
        if provenance.goal in GOALS:
            return GOALS[provenance.goal].data_option
    return None


def resolve_options(
    options: EvaluateOptions, goal: Goal[Any] | None, provenances: Mapping[str, Provenance]
) -> EvaluateOptions:
    """`options`, with each unset value taken from the edits that were made on data of this kind, or else `tune`'s."""
    matching = _filter_by_data(goal, provenances).values()
    restorable = _list_restorable_settings(options, goal)
    resolved = {}
    for name in RUN_SETTINGS:
        if getattr(options, name) is None:
            values = [_get_recorded_value(provenance, name) for provenance in matching if name in restorable]
            resolved[name] = require_one_value(name, values, _TUNE_DEFAULTS[name])
    return replace(options, **resolved)


def restore_model_settings(model: Model, provenances: Mapping[str, Provenance]) -> Model:
    """`model` with the edits' BOS, chat and thinking settings, where it was not loaded with its own."""
    variants = [restore_inference_settings(model, provenance) for provenance in provenances.values()]
    for name in _LOADING_SETTINGS:
        require_one_value(name, [variant.describe()[name] for variant in variants], None)
    return variants[0] if variants else model


def describe_overrides(
    model: Model, options: EvaluateOptions, goal: Goal[Any] | None, provenances: Mapping[str, Provenance]
) -> list[str]:
    """A note for each edit that is tested under other settings than it was made with."""
    actual = {name: getattr(options, name) for name in RUN_SETTINGS} | model.describe()
    matching = _filter_by_data(goal, provenances)
    notes = []
    for label, provenance in provenances.items():
        names = list(_LOADING_SETTINGS)
        if label in matching:
            names = _list_restorable_settings(options, goal) + names
        flags = [format_flag(name) for name in names if getattr(provenance, name) not in (None, actual[name])]
        if flags:
            notes.append(f"{label} was made with another {', '.join(flags)} than this test uses.")
    return notes


def _list_restorable_settings(options: EvaluateOptions, goal: Goal[Any] | None) -> list[str]:
    """The run settings that the goal of this test reads. A logged conversation brings its own prompt."""
    if goal is None:
        return []
    excluded = ("system", "template") if options.conversations else ()
    names = RUN_SETTINGS if goal.option_names is None else ("max_new_tokens", *goal.option_names)
    return [name for name in RUN_SETTINGS if name in names and name not in excluded]


def _filter_by_data(goal: Goal[Any] | None, provenances: Mapping[str, Provenance]) -> dict[str, Provenance]:
    """Return the entries of `provenances` whose goal is that of this test, or reads the same kind of data."""
    if goal is None:
        return {}
    names = {goal.name, *(name for name, other in GOALS.items() if other.data_option == goal.data_option)}
    return {label: provenance for label, provenance in provenances.items() if provenance.goal in names}


def _get_recorded_value(provenance: Provenance, name: str) -> Any:
    value = getattr(provenance, name)
    return _TUNE_DEFAULTS[name] if value is None else value


def require_one_value(name: str, values: list[Any], default: Any) -> Any:
    """The value that all edits share. Of several limits on a reply's length, the highest serves them all."""
    if name == "max_new_tokens":
        return max(values, default=default)
    if len(set(values)) > 1:
        raise InputError(
            f"these edits were made with different values of {format_flag(name)}; give the one to test with"
        )
    return values[0] if values else default
