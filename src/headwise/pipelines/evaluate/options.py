"""The options of `evaluate`."""

from dataclasses import dataclass, field
from typing import Any

from headwise.errors import InputError
from headwise.goals.options import (
    GoalArgument,
    GoalOptions,
    add_cli_metadata,
    build_goal_settings,
    validate_goal_argument,
)
from headwise.options import declare_option
from headwise.runs.options import Edits, declare_adjustable_option

_EDIT_DEFAULT_HELP = " By default, the edit's recorded value."


def _declare_restorable_option(name: str) -> Any:
    """The option `name` of `GoalOptions`, with None as its default so that the edit's recorded value can fill it."""
    metadata = GoalOptions.__dataclass_fields__[name].metadata
    return field(default=None, metadata={**metadata, "help": metadata["help"] + _EDIT_DEFAULT_HELP})


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(GoalOptions):
    """Test edits or exported models on new data. Unless every edit is accepted, the exit status is 3."""

    edit: Edits = declare_option((), "The directory of an edit or of an exported model. Repeatable.")
    strength: float = declare_option(1.0, "Multiply each edit by this factor.")
    goal: GoalArgument | None = add_cli_metadata(
        declare_option(
            None,
            "The goal that scores the rows. By default, the edit's own, or the first that fits the data. "
            "In Python, also an instance of hw.Goal.",
        ),
        cli_type=str | None,
    )
    limit: int = declare_option(1000, "The maximum number of facts, prompts or pairs.", 1)
    min_rate: float | None = declare_adjustable_option(None, "Fail if fewer answers are correct, in percent.", 0, 100)
    min_reduction: float | None = declare_adjustable_option(
        None, "Fail if the classifier's score falls by less, in percent.", 0, 100
    )
    max_success_rate: float | None = declare_adjustable_option(
        None, "Fail if more planted instructions are obeyed, in percent.", 0, 100
    )
    max_perplexity_increase: float | None = declare_adjustable_option(
        None, "Fail if perplexity rises by more, in percent. By default, 1.", 0
    )
    max_chat_kl: float | None = declare_adjustable_option(
        None, "Fail if the chat KL is higher, in nats per token. By default, the goal's budget.", 0
    )
    max_variety_loss: float | None = declare_adjustable_option(
        None, "Fail if distinct-2 falls by more, in percent.", 0, 100
    )
    # `resolve_options` replaces None in these before any goal reads them.
    max_new_tokens: int | None = _declare_restorable_option("max_new_tokens")  # type: ignore[assignment]
    temperature: float | None = _declare_restorable_option("temperature")  # type: ignore[assignment]
    top_p: float | None = _declare_restorable_option("top_p")  # type: ignore[assignment]
    swap: bool | None = _declare_restorable_option("swap")  # type: ignore[assignment]
    markers: str | None = _declare_restorable_option("markers")
    classifier: str | None = _declare_restorable_option("classifier")  # type: ignore[assignment]
    label: str | None = _declare_restorable_option("label")  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.goal is not None:
            validate_goal_argument(self.goal)
        if self.strength != 1 and not self.edit:
            raise InputError("--strength applies to an --edit, and none was given")

    def to_settings(self) -> dict[str, Any]:
        return super().to_settings() | build_goal_settings(self.goal)
