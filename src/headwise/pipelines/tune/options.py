"""The options of `tune`."""

from dataclasses import MISSING, dataclass
from typing import Any

from headwise.errors import InputError
from headwise.evaluation.options import DEFAULT_MAX_PERPLEXITY_INCREASE
from headwise.goals.options import (
    GoalArgument,
    GoalOptions,
    add_cli_metadata,
    build_goal_settings,
    validate_goal_argument,
)
from headwise.options import declare_option
from headwise.runs.options import Edits, Tables, declare_adjustable_option
from headwise.training.config import TrainingConfig, parse_config

_GOAL_DEFAULT_HELP = " By default, the goal's own."
_CONFIG_OPTIONS = "heads", "rank", "first_layer", "steps", "batch_size", "examples", "learning_rate", "seed"


@dataclass(frozen=True, kw_only=True)
class TuneOptions(GoalOptions):
    """Learn a small edit within budgets for regressions. If it is not accepted, the exit status is 3."""

    goal: GoalArgument = add_cli_metadata(
        declare_option(
            MISSING, "context, memory, suppress, prefer or injection. In Python, also an instance of hw.Goal."
        ),
        cli_type=str,
    )
    limit: int = declare_option(300, "The maximum number of test facts, prompts or pairs.", 1)
    test_prompts: Tables = declare_option(
        (), "Test on these files, instead of on a split of the goal's data. Repeatable."
    )
    max_perplexity_increase: float = declare_adjustable_option(
        DEFAULT_MAX_PERPLEXITY_INCREASE, "The budget on the perplexity corpus, in percent.", 0
    )
    max_chat_kl: float | None = declare_adjustable_option(
        None, "The budget on a chat model's replies, in nats per token." + _GOAL_DEFAULT_HELP, 0
    )
    compare: Edits = declare_option((), "Another edit to test as a baseline. Repeatable.")
    baselines: bool = declare_adjustable_option(
        True, "Also test the prompting and steering vector baselines. They affect neither the edit nor its acceptance."
    )
    heads: int | None = declare_option(None, "The number of heads that the edit may use." + _GOAL_DEFAULT_HELP, 1)
    rank: int | None = declare_option(None, "The rank of each head's low-rank update." + _GOAL_DEFAULT_HELP, 1)
    first_layer: int | None = declare_option(None, "The lowest layer to edit." + _GOAL_DEFAULT_HELP, 0)
    steps: int | None = declare_option(None, "Training steps." + _GOAL_DEFAULT_HELP, 2)
    batch_size: int | None = declare_option(None, "The goal's examples in each training step." + _GOAL_DEFAULT_HELP, 1)
    examples: int | None = declare_option(
        None,
        "The limit on training rows, built-in ones included. By default, as many of yours as the steps take.",
        8,
    )
    learning_rate: float | None = declare_option(None, "Adam's peak learning rate." + _GOAL_DEFAULT_HELP, 0)
    config: TrainingConfig | None = add_cli_metadata(
        declare_option(None, "NAME=VALUE: any field of hw.TrainingConfig. Repeatable. In Python, a hw.TrainingConfig."),
        cli_type=list[str] | None,
        parse=parse_config,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_goal_argument(self.goal)
        if self.config is None:
            return
        if not isinstance(self.config, TrainingConfig):
            raise InputError(f"config must be a hw.TrainingConfig, not {type(self.config).__name__}")
        overrides = self.config.get_overrides()
        if "seed" in overrides and self.seed == GoalOptions.seed:
            object.__setattr__(self, "seed", overrides["seed"])
        for name in _CONFIG_OPTIONS:
            value = getattr(self, name)
            if value is not None and overrides.get(name, value) != value:
                raise InputError(f"{name} is {value} as an option, but {overrides[name]} in config; set only one")
        if self.first_layer is not None and "first_layer_fraction" in overrides and "first_layer" not in overrides:
            raise InputError("first_layer is set as an option, and first_layer_fraction in config; set only one")

    def build_requested_config(self) -> TrainingConfig:
        """Return the training values that the user set, as options or in `config`."""
        option_config: TrainingConfig = TrainingConfig(**{name: getattr(self, name) for name in _CONFIG_OPTIONS})
        return option_config.merge(self.config or TrainingConfig())

    def to_settings(self) -> dict[str, Any]:
        overrides = self.config.get_overrides() if self.config else {}
        return super().to_settings() | build_goal_settings(self.goal) | {"config": overrides or None}
