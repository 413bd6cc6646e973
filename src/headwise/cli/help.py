"""`--help` as plain text, with a command's flags grouped under headings."""

from dataclasses import fields
from typing import Any

from typer.core import TyperCommand

from headwise.options import InputOptions, LoadingOptions

_OPTIONS_BY_HEADING = {
    "Data": [
        *("facts", "conversations", "prompts", "pairs", "test_prompts", "file", "texts"),
        *("limit", "swap", "known_only", "classifier", "label"),
        *(field.name for field in fields(InputOptions)),
    ],
    "Prompt format and generation": [
        *("system", "template", "context", "abstain", "max_prompt_tokens", "max_new_tokens"),
        *("temperature", "top_k", "top_p", "stop", "banned", "skip_blank", "stream"),
    ],
    "Training": ["heads", "rank", "first_layer", "steps", "batch_size", "learning_rate", "config"],
    "Budgets and thresholds": [
        *("min_rate", "min_reduction", "max_perplexity_increase", "max_chat_kl", "max_variety_loss"),
        "min_dependence",
    ],
    "Regression checks": ["neutral_text", "neutral_tokens", "requests", "abilities", "abilities_limit"],
    "Model loading": [field.name for field in fields(LoadingOptions)],
    "General": ["out", "seed", "ray", "show_offensive", "help"],
}
_HEADING_BY_OPTION = {name: heading for heading, names in _OPTIONS_BY_HEADING.items() for name in names}
_OPTION_ORDER: dict[str | None, int] = {name: index for index, name in enumerate(_HEADING_BY_OPTION)}
_HEADINGS = ["Arguments", "Required options", "Options", *_OPTIONS_BY_HEADING]


class GroupedHelpCommand(TyperCommand):
    """Lists the required flags first, then those that are specific to the command, and then the shared groups."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        records: dict[str, list[tuple[str, str]]] = {heading: [] for heading in _HEADINGS}
        for parameter in sorted(self.get_params(ctx), key=lambda parameter: _OPTION_ORDER.get(parameter.name, -1)):
            if record := parameter.get_help_record(ctx):
                records[_get_heading(parameter)].append(record)
        for heading, group in records.items():
            if group:
                with formatter.section(heading):
                    formatter.write_dl(group)


def _get_heading(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return "Arguments"
    if parameter.required:
        return "Required options"
    return _HEADING_BY_OPTION.get(parameter.name, "Options")
