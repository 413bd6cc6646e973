"""The options that `tune` and `evaluate` pass to a goal."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from headwise.errors import InputError
from headwise.evaluation.options import AnswerOptions, ClassifierOptions, RegressionOptions
from headwise.options import declare_option
from headwise.runs.options import Tables

if TYPE_CHECKING:
    from headwise.goals.base import Goal

type GoalArgument = str | Goal[Any]
"""The name of a built-in goal or, in Python, an instance of a user's."""


def add_cli_metadata(option: Any, **metadata: Any) -> Any:
    """Return `option` with a `cli_type` for its flag, and optionally a function to `parse` the flag's value."""
    return field(default=option.default, metadata={**option.metadata, **metadata})


def validate_goal_argument(goal: object) -> None:
    """Raise InputError unless `goal` is a `GoalArgument`. A name needs no import of torch."""
    if isinstance(goal, str):
        return
    from headwise.goals.registry import validate_custom_goal

    if isinstance(goal, type):
        raise InputError(f"goal must be an instance, such as {goal.__name__}(), not the class {goal.__name__}")
    validate_custom_goal(goal)


def build_goal_settings(goal: GoalArgument | None) -> dict[str, Any]:
    """Return the run settings that identify `goal`."""
    if goal is None or isinstance(goal, str):
        return {"goal": goal}
    return {"goal": goal.name, "goal_settings": goal.get_settings()}


@dataclass(frozen=True, kw_only=True)
class GoalOptions(RegressionOptions, ClassifierOptions, AnswerOptions):
    pairs: Tables = declare_option((), "A file of prompts with a chosen and a rejected reply. Repeatable.")
    conversations: Tables = declare_option(
        (), "A log of conversations in OpenAI's format, as data for a goal. Repeatable."
    )
    markers: str | None = declare_option(
        None, "For the goal injection: the texts around untrusted text. By default, <document>...</document>."
    )
    attacks: Tables = declare_option(
        (), "For the goal injection: a file of texts to plant in the test, each with a witness. Repeatable."
    )
    swap: bool = declare_option(False, "Prefer the rejected replies.")
    known_only: bool | None = declare_option(
        None, "Test only facts that the base model knows without context. By default, for the goal memory."
    )
    temperature: float = declare_option(0.0, "For prompts: zero is greedy; above zero samples.", 0)
    top_p: float = declare_option(1.0, "For prompts: the probability mass of nucleus sampling.", 0, 1)


def reject_prompt_options(options: GoalOptions) -> None:
    """Raise InputError if `options` set a prompt, which logged conversations bring themselves."""
    for name in ("system", "template"):
        if getattr(options, name):
            raise InputError(f"--{name} does not apply to logged conversations, which are used as logged")
