"""The built-in goals by name, and the validation of a goal against the options and the config of a run."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from headwise.errors import InputError
from headwise.goals.base import Goal
from headwise.goals.context import ContextGoal
from headwise.goals.injection.goal import InjectionGoal
from headwise.goals.memory import MemoryGoal
from headwise.goals.options import GoalArgument, GoalOptions
from headwise.goals.prefer import PreferGoal
from headwise.goals.suppress import SuppressGoal
from headwise.options import as_tuple, format_flag
from headwise.training.config import GOAL_SPECIFIC_FIELDS, TrainingConfig

GOALS: dict[str, type[Goal[Any]]] = {
    goal_class.name: goal_class for goal_class in (ContextGoal, MemoryGoal, SuppressGoal, PreferGoal, InjectionGoal)
}
_DATA_OPTIONS = "facts", "prompts", "pairs"
_NAME_PATTERN = re.compile(r"\w[\w-]{0,99}")


def find_data_kind(options: GoalOptions) -> str | None:
    """Return the kind of data that `options` give, as a `Goal.data_option`. Conversations are a form of facts."""
    name = _find_data_option(options)
    return "facts" if name == "conversations" else name


def get_goal(goal: GoalArgument) -> Goal[Any]:
    """Return `goal` if it is an instance, and otherwise the built-in goal of that name with default options."""
    if not isinstance(goal, str):
        return goal
    if goal not in GOALS:
        raise InputError(
            f"the goal must be {' or '.join(GOALS)}, not {goal}; in Python, pass an instance of a custom goal"
        )
    return GOALS[goal]()


def create_goal(goal_argument: GoalArgument, options: GoalOptions) -> Goal[Any]:
    """Return the goal for a run. Raise InputError if `options` lack its data, or set an option that it would ignore."""
    goal = get_goal(goal_argument).copy_with_options(options)
    data_kind = find_data_kind(options)
    if data_kind is None and not goal.builtin_data_name:
        raise InputError(f"the goal {goal.name} takes --{goal.data_option} FILE")
    if data_kind not in (None, goal.data_option):
        raise InputError(f"the goal {goal.name} takes --{goal.data_option} FILE, not --{_find_data_option(options)}")
    _validate_option_names(goal)
    return goal


def validate_custom_goal(goal: object) -> None:
    """Raise InputError unless `goal` is a `Goal` with a usable name, data option and effect."""
    class_name = type(goal).__name__
    if not isinstance(goal, Goal):
        raise InputError(f"goal must be a name or an instance of hw.Goal, not {class_name}")
    if not isinstance(goal.name, str) or not _NAME_PATTERN.fullmatch(goal.name):
        raise InputError(f"the name of {class_name} must be 1 to 100 letters, digits, _ or -, not {goal.name!r}")
    if GOALS.get(goal.name.lower(), type(goal)) is not type(goal):
        raise InputError(f"{goal.name} is the name of a built-in goal; give {class_name} another name")
    if goal.data_option not in _DATA_OPTIONS:
        raise InputError(f"data_option of {class_name} must be {' or '.join(_DATA_OPTIONS)}, not {goal.data_option!r}")
    effect_count = sum(measure.role == "effect" for measure in getattr(goal, "measures", ()))
    if effect_count != 1:
        raise InputError(f"the measures of {class_name} must include one with the role 'effect', not {effect_count}")


def validate_config_fields(goal: Goal[Any], config: TrainingConfig) -> None:
    """Raise InputError if `config` sets a goal-specific field that `goal` would ignore."""
    accepted_names = {*goal.default_config.get_overrides(), *goal.optional_config_fields}
    for name in config.get_overrides():
        if name in GOAL_SPECIFIC_FIELDS and name not in accepted_names:
            raise InputError(f"the config field {name} does not apply to the goal {goal.name}")


def read_items(goal: Goal[Any], sources: Any = ()) -> tuple[str, list[Any]]:
    """Return the display name and the items of `sources`, or by default of the files in the goal's data option."""
    files = as_tuple(sources) or goal.list_sources()
    names = [Path(file).name if isinstance(file, str | Path) else "the table" for file in files]
    return ", ".join(names) or goal.builtin_data_name or "", goal.load_items(files)


def _find_data_option(options: GoalOptions) -> str | None:
    """Return the name of the one data option that is set in `options`."""
    set_names = [name for name in (*_DATA_OPTIONS, "conversations") if as_tuple(getattr(options, name))]
    if len(set_names) > 1:
        raise InputError(f"give either {set_names[0]} or {set_names[1]}, not both")
    return set_names[0] if set_names else None


def _validate_option_names(goal: Goal[Any]) -> None:
    """Raise InputError if `goal.options` set one that only other goals read. An empty string counts as unset."""
    if goal.option_names is None:
        return
    for option in fields(GoalOptions):
        readers = [name for name, goal_class in GOALS.items() if option.name in (goal_class.option_names or ())]
        if not readers or option.name in goal.option_names:
            continue
        if getattr(goal.options, option.name) not in (option.default, None, ""):
            flag = format_flag(option.name)
            raise InputError(f"{flag} applies to the goal {' or '.join(readers)}, not to the goal {goal.name}")
