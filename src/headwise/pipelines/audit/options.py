"""The options of `audit`."""

from dataclasses import dataclass

from headwise.errors import InputError
from headwise.options import declare_option
from headwise.runs.options import Edits, RunOptions, Tables, add_metadata, declare_adjustable_option

DEFAULT_MAX_NEW_TOKENS = 128
DEFAULT_MAX_THINKING_TOKENS = 1024


@dataclass(frozen=True, kw_only=True)
class AuditOptions(RunOptions):
    """Tell for each reply of a chat log whether it came from its documents, and from which sentence."""

    conversations: Tables = declare_option((), "A log of conversations in OpenAI's format. Required, and repeatable.")
    limit: int | None = declare_option(None, "Audit a random sample of this number of turns. By default, all.", 1)
    edit: Edits = declare_option(
        (), "An edit or exported model. The replies are generated again with and without it. Repeatable."
    )
    strength: float = declare_option(1.0, "Multiply each edit by this factor.")
    min_dependence: float | None = declare_adjustable_option(
        None, "A reply with a lower context dependence ignores its documents. By default, as in cite_sources."
    )
    abstain: str | None = add_metadata(
        declare_adjustable_option(
            None, "The reply for abstaining, if it is no common English refusal. By default, the edit's recorded value."
        ),
        escapes=True,
    )
    max_new_tokens: int | None = declare_option(
        None,
        f"The maximum number of tokens in a generated reply. By default {DEFAULT_MAX_NEW_TOKENS}, or "
        f"{DEFAULT_MAX_THINKING_TOKENS:,} with thinking, or the edit's recorded value if that is higher.",
        1,
    )
    temperature: float | None = declare_option(
        None, "Zero is greedy; above zero samples. By default, the edit's recorded value, or zero.", 0
    )
    top_p: float | None = declare_option(
        None, "The probability mass of nucleus sampling. By default, the edit's recorded value, or 1.", 0, 1
    )
    show_offensive: bool = declare_adjustable_option(
        False, "Do not mask offensive text in the terminal and in the report."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.conversations:
            raise InputError("audit needs a chat log: give --conversations FILE")
        if self.strength != 1 and not self.edit:
            raise InputError("--strength applies to an --edit, and none was given")
        if self.abstain and not any(map(str.isalnum, self.abstain)):
            raise InputError("the reply for abstaining needs a word, such as 'Not stated.'")
