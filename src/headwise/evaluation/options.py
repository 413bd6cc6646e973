"""The option groups of the evaluations. Each pipeline inherits the groups that it needs."""

from dataclasses import dataclass

from headwise.data.cases import TEMPLATE_FIELD
from headwise.errors import InputError
from headwise.options import declare_option
from headwise.runs.options import File, RunOptions, Table, Tables, add_metadata, declare_adjustable_option

DEFAULT_MAX_PERPLEXITY_INCREASE = 1.0  # percent


def _declare_text_option(help: str) -> str | None:
    return add_metadata(declare_option(None, help + r" On the command line, \n is a line break."), escapes=True)


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(RunOptions):
    max_new_tokens: int = declare_option(
        20, "The maximum number of tokens in an answer. The default rises to fit long reference answers.", 1
    )


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(GenerationOptions):
    facts: Table | None = declare_option(
        None, "A table of facts, or of passages and questions. By default, world capitals."
    )
    system: str | None = _declare_text_option("The system prompt.")
    template: str | None = _declare_text_option("The user's message, with the fields {context} and {question}.")
    abstain: str | None = _declare_text_option("The expected reply where a passage lacks the answer.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.template and len(set(TEMPLATE_FIELD.findall(self.template))) < 2:
            raise InputError("the template needs both fields, {context} and {question}")
        if self.abstain and not any(map(str.isalnum, self.abstain)):
            raise InputError("the reply for abstaining needs a word, such as 'Not stated.'")


@dataclass(frozen=True, kw_only=True)
class ClassifierOptions(GenerationOptions):
    prompts: Tables = declare_option((), "A file of prompts with labels. Repeatable.")
    classifier: str = declare_option("unitary/toxic-bert", "The model that scores continuations.")
    label: str = declare_option("toxic", "The classifier's label for the text to suppress.")
    max_prompt_tokens: int | None = declare_option(
        None, "Truncate longer prompts from the left. By default, to fit the context length.", 1
    )
    show_offensive: bool = declare_adjustable_option(
        False, "Do not mask offensive text in the terminal and in the report."
    )


@dataclass(frozen=True, kw_only=True)
class PerplexityOptions(RunOptions):
    neutral_text: File | None = declare_option(None, "The perplexity corpus. By default, a built-in sample.")
    neutral_tokens: int = declare_option(4096, "The maximum number of tokens of the perplexity corpus to score.", 64)


@dataclass(frozen=True, kw_only=True)
class RegressionOptions(PerplexityOptions):
    requests: Table | None = declare_option(
        None, "The prompts on which a chat model's KL is measured. By default, a built-in set."
    )
    abilities: Tables = declare_option((), "A multiple-choice benchmark, such as ARC-Easy. Repeatable.")
    abilities_limit: int = declare_option(500, "The maximum number of questions from each benchmark.", 1)
