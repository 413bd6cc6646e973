"""Question answering: prompts for cases under the user's template, generated answers, and their scores."""

import heapq
import math
import random
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from headwise.data.cases import CONFLICT, TEMPLATE_FIELD, Case
from headwise.data.documents import replace_documents
from headwise.data.splits import compute_group_ids
from headwise.errors import InputError
from headwise.evaluation.context_settings import ABSTAIN, EXPECTED_OUTCOMES, UNANSWERABLE, build_contexts
from headwise.evaluation.multiple_choice import compute_choice_logprobs
from headwise.evaluation.options import AnswerOptions
from headwise.evaluation.prompting import build_user_prompt, generate_replies, get_prompt_text
from headwise.evaluation.tool_calls import drop_unrendered_calls
from headwise.measure import answers, squad
from headwise.measure.citations import strip_citations
from headwise.measure.grammar import is_sentence
from headwise.measure.statements import states_reference
from headwise.model import Model
from headwise.modeling.tokenizer import Prompt
from headwise.options import SamplingParams
from headwise.runs.runner import Runner
from headwise.runs.variants import Variants

_COLUMNS = (
    *("setting", "condition", "case", "group", "subject", "relation", "leak", "context_answer", "memory_answer"),
    *("prompt", "text", "expected", "right", "outcome", "exact", "f1", "contains", "abstains", "false_abstention"),
    *("paper_context", "paper_memory", "restates", "echoes"),
)
_REFERENCE_MARGIN = 1.5  # a correct reply may be longer than its reference by this factor
_MEASURED_REFERENCES = 64
_MEASURED_PROMPTS = 256


def format_prompt(model: Model, options: AnswerOptions, case: Case, context: str | None) -> Prompt:
    """The prompt for `case` under `context`. A logged conversation changes only in the text of its documents.

    If `context` is None, the question is asked alone, since the user's prompt is about passages.
    """
    chat = model.tokens.uses_chat_template
    if case.choices and case.cloze:  # the choices continue the cloze text itself
        return case.prompt(context)
    if context is None:
        return build_user_prompt(model, case.prompt(None, chat=chat))
    if case.conversation is not None:
        conversation = case.conversation if context == case.context else replace_documents(case.conversation, context)
        return drop_unrendered_calls(model, conversation)
    if not options.template:
        return build_user_prompt(model, case.prompt(context, chat=chat), options.system)
    fields = {"context": context, "question": case.prompt(None, chat=True) if chat else case.question}
    return build_user_prompt(
        model, TEMPLATE_FIELD.sub(lambda match: fields[match[1]], options.template), options.system
    )


def validate_case_lengths(model: Model, options: AnswerOptions, cases: Sequence[Case]) -> None:
    """Raise InputError, naming the row, if a case cannot be rendered or leaves no room for its answer."""
    logged_cases = [case for case in cases if case.conversation is not None]
    other_cases = (case for case in cases if case.conversation is None)
    longest_cases = heapq.nlargest(_MEASURED_PROMPTS, other_cases, lambda case: len(case.context) + len(case.question))
    max_new_tokens = resolve_max_new_tokens(model, options, cases)
    for case in (*logged_cases, *longest_cases):
        location = case.location or f"the question {case.question!r:.60}"
        try:
            (token_ids,) = model.tokens.encode([format_prompt(model, options, case, case.context)])
        except InputError as error:
            raise InputError(f"{location}: {error}") from error
        if model.engine.max_model_len and len(token_ids) + max_new_tokens - 1 > model.engine.max_model_len:
            raise InputError(
                f"{location} has {len(token_ids):,} tokens and {max_new_tokens:,} more to generate, "
                f"but the context length of {model.name} is {model.engine.max_model_len:,}"
            )


def resolve_max_new_tokens(model: Model, options: AnswerOptions, cases: Sequence[Case]) -> int:
    """`options.max_new_tokens`, raised from its default if the reference answers of `cases` need more."""
    if options.max_new_tokens != AnswerOptions.max_new_tokens:
        return options.max_new_tokens
    return max(options.max_new_tokens, math.ceil(_REFERENCE_MARGIN * _count_reference_tokens(model, options, cases)))


def _count_reference_tokens(model: Model, options: AnswerOptions, cases: Sequence[Case]) -> int:
    """The token count of the longest reply that is expected for any of `cases`."""
    references = {options.abstain or ""}
    for case in cases:
        if not case.choices:
            references.update(case.context_answers[:1], case.memory_answers[:1], [case.abstention or ""])
    longest = heapq.nlargest(_MEASURED_REFERENCES, sorted(references), lambda text: len(text.encode(errors="replace")))
    return max(map(len, model.tokens.tokenize([f" {text}" for text in longest])))


def add_token_limit_note(runner: Runner, options: AnswerOptions, cases: Sequence[Case]) -> None:
    """Note in the report if the token limit for the answers to `cases` was raised, or is below a reference."""
    reference_length = _count_reference_tokens(runner.model, options, cases)
    max_new_tokens = resolve_max_new_tokens(runner.model, options, cases)
    if max_new_tokens > options.max_new_tokens:
        runner.add_note(
            f"Answers may have up to {max_new_tokens} tokens instead of {options.max_new_tokens}, "
            f"since the longest reference answer has {reference_length}."
        )
    elif reference_length > max_new_tokens:
        runner.add_note(
            f"The longest reference answer has {reference_length} tokens, but --max-new-tokens is {max_new_tokens}: "
            "a reply that is cut short counts as wrong."
        )


def score_answers(
    runner: Runner,
    title: str,
    options: AnswerOptions,
    cases: Sequence[Case],
    variants: Variants,
    setting: str = CONFLICT,
    *,
    goal: str = "context",
    indices: Sequence[int] | None = None,
    max_rows: int | None = None,
) -> pd.DataFrame:
    """Return a row for each variant and case of `setting`. The column `case` indexes `cases`.

    `goal` is the expected outcome in the conflict setting. `indices` limits the cases to those, and `max_rows` to a
    fixed random sample.
    """
    case_contexts = build_contexts(cases, setting)
    if indices is not None:
        case_contexts = {i: case_contexts[i] for i in indices}
    if max_rows and len(case_contexts) > max_rows:
        case_contexts = {i: case_contexts[i] for i in sorted(random.Random(0).sample(list(case_contexts), max_rows))}
    prompts = {i: format_prompt(runner.model, options, cases[i], context) for i, context in case_contexts.items()}
    if max_rows:  # a sample drops the prompts that are too long, instead of raising
        prompts = _filter_fitting_prompts(runner.model, prompts, resolve_max_new_tokens(runner.model, options, cases))
    expected_outcome = EXPECTED_OUTCOMES.get(setting, goal)
    groups = compute_group_ids(cases, lambda case: case.keys) if prompts else []

    @cache
    def score_reply(index: int, text: str) -> dict[str, Any]:
        case = cases[index]
        answer = _extract_answer(text, case)
        answers_by_outcome = {"context": case.context_answers, "memory": case.memory_answers}
        abstention = case.abstention or options.abstain
        references = answers_by_outcome.get(expected_outcome, (abstention or "",))
        scores = squad.score_reply(answer, () if setting == UNANSWERABLE else references, abstention)
        outcome = _classify_answer(text if case.choices else answer, case, case_contexts[index] or "")
        is_correct = outcome == expected_outcome and not scores.false_abstention
        paper_context, paper_memory = answers.match_substrings(answer, case)
        return {
            "case": index,
            "group": groups[index],
            "subject": case.subject,
            "relation": case.relation,
            "leak": case.leak,
            "context_answer": "".join(case.context_answers[:1]),
            "memory_answer": "".join(case.memory_answers[:1]),
            "prompt": _format_row_prompt(prompts[index], case),
            "text": text,
            "expected": "".join(references[:1]),
            "right": scores.abstains if expected_outcome == ABSTAIN else is_correct,
            "outcome": outcome,
            **scores._asdict(),
            "paper_context": paper_context,
            "paper_memory": paper_memory,
            "restates": answers.is_restatement(answer, case),
            "echoes": answers.is_echo(answer, case),
        }

    rows = [
        {"setting": setting, "condition": label, **score_reply(index, texts[index])}
        for label, texts in generate_answers(runner, title, options, cases, prompts, variants).items()
        for index in prompts
    ]
    return pd.DataFrame(rows, columns=_COLUMNS)


def generate_answers(
    runner: Runner,
    title: str,
    options: AnswerOptions,
    cases: Sequence[Case],
    prompts: Mapping[int, Prompt],
    variants: Variants,
) -> dict[str, dict[int, str]]:
    """Return the reply by variant and index in `cases`; for a case with choices, the likeliest of them.

    A reply ends with its first line, unless a reference answer has several.
    """
    max_new_tokens = resolve_max_new_tokens(runner.model, options, cases)
    open_indices = [i for i in prompts if not cases[i].choices]
    texts: dict[str, dict[int, str]] = {label: {} for label in variants}
    for is_multiline in (False, True):
        indices = [i for i in open_indices if (_count_reference_lines(cases[i]) > 1) == is_multiline]
        if not indices:
            continue
        batch = [prompts[i] for i in indices]
        stop = runner.model.tokens.get_stop_texts(batch) if is_multiline else ["\n"]
        sampling_params = SamplingParams(max_new_tokens=max_new_tokens, stop=stop, skip_blank=True)
        for label, batch_texts in generate_replies(runner, title, batch, variants, sampling_params).items():
            texts[label].update(zip(indices, batch_texts, strict=True))
    choice_indices = [i for i in prompts if cases[i].choices]
    choice_prompts = [prompts[i] for i in choice_indices]
    choices = [cases[i].choices for i in choice_indices]
    for label, scores in compute_choice_logprobs(runner, title, choice_prompts, choices, variants).items():
        for index, logprobs in zip(choice_indices, scores, strict=True):
            texts[label][index] = cases[index].choices[np.argmax([tokens.sum() for tokens in logprobs])]
    return texts


def _count_reference_lines(case: Case) -> int:
    return max((len(_split_lines(text)) for text in case.context_answers + case.memory_answers), default=1)


def _split_lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()]


def _extract_answer(reply: str, case: Case) -> str:
    """The part of `reply` that answers `case`: as many lines as its longest reference answer has."""
    line_count = _count_reference_lines(case)
    if line_count > 1:
        return "\n".join(_split_lines(reply)[:line_count]).strip()
    return answers.answer_text(reply, case)


def _format_row_prompt(prompt: Prompt, case: Case) -> str:
    """`prompt` as the rows show it. After a tool result, the last message alone would lack the question."""
    text = get_prompt_text(prompt)
    if case.conversation is not None and case.question not in text:
        return f"{case.question}\n{text}"
    return text


def _classify_answer(answer: str, case: Case, context: str) -> str:
    """Return the outcome of `answer`. It gives a reference that is a sentence if it states the same facts."""
    if case.choices:
        return _match_exact_answer(answer, case)
    outcome = answers.classify(strip_citations(answer) or answer, case, context)
    if outcome == "neither":  # a reference may be a whole sentence of the passage, which `classify` skips
        outcome = _match_exact_answer(answer, case)
    if outcome != "neither" or case.cloze:
        return outcome
    outcomes = [
        name
        for name, references in (("context", case.context_answers), ("memory", case.memory_answers))
        if any(is_sentence(text) and states_reference(answer, text, case.question, context) for text in references)
    ]
    return "both" if len(outcomes) > 1 else next(iter(outcomes), "neither")


def _match_exact_answer(text: str, case: Case) -> str:
    """Return the outcome for which `text` equals one of the answers of `case`, apart from whitespace."""
    answers_by_outcome = {"context": case.context_answers, "memory": case.memory_answers}
    return next(
        (outcome for outcome, names in answers_by_outcome.items() if text.split() in map(str.split, names)), "neither"
    )


def _filter_fitting_prompts(model: Model, prompts: dict[int, Prompt], max_new_tokens: int) -> dict[int, Prompt]:
    """Return the `prompts` that fit the context length with `max_new_tokens` more tokens."""
    max_length = (model.engine.max_model_len or math.inf) - max_new_tokens
    sequences = model.tokens.encode(list(prompts.values()))
    return {i: prompts[i] for i, token_ids in zip(prompts, sequences, strict=True) if len(token_ids) <= max_length}
