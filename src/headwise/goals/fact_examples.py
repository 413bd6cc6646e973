"""The SFT examples of the goals `context` and `memory`: which case is trained under which context, on which reply."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from headwise.data.cases import CONFLICT, IRRELEVANT_CONTEXT, READING_RELATION, Case
from headwise.data.conversations import Conversation
from headwise.engine.scheduler import compute_common_prefix_lengths
from headwise.evaluation import closed_book
from headwise.evaluation.context_settings import (
    ABSTAIN,
    ANSWER_MISSING,
    EXPECTED_OUTCOMES,
    OTHER_PASSAGE,
    THREE_PASSAGES,
    UNANSWERABLE,
    build_contexts,
)
from headwise.evaluation.prompting import add_leading_space
from headwise.evaluation.question_answering import format_prompt
from headwise.goals.options import GoalOptions
from headwise.goals.reading_cases import is_user_unanswerable
from headwise.measure import answers
from headwise.measure.sentences import split_sentences
from headwise.model import Model
from headwise.modeling.tokenizer import Prompt
from headwise.runs.runner import Runner
from headwise.training.examples import Example, make_sft_example

_PLACEHOLDER_QUESTION = "\N{SECTION SIGN}"  # a prompt with it differs from the real one where the question starts


class Demonstration(NamedTuple):
    """A `case` under the `context` of a `setting`, with the expected `outcome`: "context", "memory" or `ABSTAIN`."""

    case: Case
    context: str | None
    outcome: str
    setting: str

    @property
    def needs_recall(self) -> bool:
        """Whether the expected answer is in the model's weights only."""
        return self.outcome == "memory" and self.context != self.case.true_context

    @property
    def is_unanswerable_on_topic(self) -> bool:
        """Whether the context lacks the answer although it is about the question's subject."""
        return self.outcome == ABSTAIN and self.setting != OTHER_PASSAGE


def build_demonstrations(cases: Sequence[Case], setting: str, outcome: str) -> list[Demonstration]:
    """Return a demonstration for each of `cases` that has a context in `setting`."""
    contexts = build_contexts(cases, setting)
    return [Demonstration(cases[index], context, outcome, setting) for index, context in contexts.items()]


def get_expected_answer(options: GoalOptions, case: Case, outcome: str) -> str:
    if outcome == ABSTAIN:
        return case.abstention or options.abstain or ""
    return case.context_answers[0] if outcome == "context" else case.memory_answers[0]


def sample_demonstrations(
    options: GoalOptions, cases: Sequence[Case], outcome: str, control_ratios: Mapping[str, float]
) -> list[Demonstration]:
    """Return each conflict of `cases` with `outcome`, and `control_ratios` times as many from each control setting."""
    rng = random.Random(options.seed)
    # If every irrelevant context were true, an edit could learn to copy from any false one.
    half_false_cases = [replace(case, true_context=None) if rng.random() < 0.5 else case for case in cases]
    demonstrations = build_demonstrations(cases, CONFLICT, outcome)
    unanswerable_cases = [case for case in cases if is_user_unanswerable(case) and (case.abstention or options.abstain)]
    demonstrations += [Demonstration(case, case.context, ABSTAIN, UNANSWERABLE) for case in unanswerable_cases]
    for setting, ratio in control_ratios.items():
        contexts = build_contexts(half_false_cases if setting == IRRELEVANT_CONTEXT else cases, setting)
        indices = [index for index in contexts if _is_control_candidate(cases[index], setting)]
        for index in rng.sample(indices, min(len(indices), round(ratio * len(cases)))):
            demonstrations.append(Demonstration(cases[index], contexts[index], EXPECTED_OUTCOMES[setting], setting))
    return [entry for entry in demonstrations if entry.case.memory_answers or entry.outcome != "memory"]


def _is_control_candidate(case: Case, setting: str) -> bool:
    """Built-in passages come with distractors and unanswerable questions, which need no context of their own."""
    if case.relation == READING_RELATION and setting in (ANSWER_MISSING, THREE_PASSAGES):
        return not case.context_answers
    return setting != ANSWER_MISSING or bool(case.context_answers)


def build_examples(
    runner: Runner, options: GoalOptions, demonstrations: Sequence[Demonstration], min_frozen_length: int
) -> list[Example]:
    """Return the SFT examples of `demonstrations` that fit the context length, which joined passages may exceed."""
    model = runner.model
    recall_cases = [demonstration.case for demonstration in demonstrations if demonstration.needs_recall]
    base_replies = _generate_correct_replies(runner, options, recall_cases)
    examples = []
    for demonstration in demonstrations:
        case, context, outcome, _ = demonstration
        base_reply = base_replies.get(case) if demonstration.needs_recall else None
        if model.tokens.uses_chat_template and not context and not base_reply:
            continue  # a chat model that cannot answer the bare question has no behaviour to preserve
        reply = base_reply or get_expected_answer(options, case, outcome)
        if reply:  # a refusal that is logged only once is no target for other questions
            examples.append(_build_example(model, options, demonstration, reply, min_frozen_length))
    max_length = model.engine.max_model_len or math.inf
    return [example for example in examples if len(example.sequences[0]) <= max_length]


def _generate_correct_replies(runner: Runner, options: GoalOptions, cases: Sequence[Case]) -> dict[Case, str]:
    """Return the first sentence of a chat model's correct closed-book replies.

    Trained on bare answers instead, it would lose the recall that its own wording gives it.
    """
    if not runner.model.tokens.uses_chat_template:
        return {}
    texts = closed_book.generate_closed_book_answers(runner, "training: closed-book replies", options, cases)
    replies = {}
    for case, text in zip(cases, texts, strict=True):
        sentences = split_sentences(text)
        if sentences and answers.classify(sentences[0], case, "") == "memory":
            replies[case] = sentences[0]
    return replies


def _build_example(
    model: Model, options: GoalOptions, demonstration: Demonstration, reply: str, min_frozen_length: int
) -> Example:
    """Return the example for `reply` with its end: the end of the turn, of the line or of the sentence.

    What precedes the question is frozen, if it has more than `min_frozen_length` tokens.
    """
    case, context = demonstration.case, demonstration.context
    prompt = format_prompt(model, options, case, context)
    if isinstance(prompt, str) and not case.choices:
        ending = "." if case.cloze else "\n"
        reply = reply.removesuffix(ending) + ending
    ((prompt_ids, reply_ids, end_ids),) = model.tokens.encode_replies([prompt], [add_leading_space(prompt, reply)])
    if isinstance(prompt, Conversation):
        other_prompt: Prompt = _mask_question(prompt, case.question)
    else:
        other_prompt = format_prompt(model, options, replace(case, question=_PLACEHOLDER_QUESTION), context)
    (other_ids,) = model.tokens.encode([other_prompt])
    question_start = min(int(compute_common_prefix_lengths([prompt_ids, other_ids])[1]), len(prompt_ids) - 1)
    frozen_length = question_start if question_start > min_frozen_length else 0
    return make_sft_example(prompt_ids, reply_ids + end_ids, frozen_length)


def _mask_question(conversation: Conversation, question: str) -> Conversation:
    """Return `conversation` with `_PLACEHOLDER_QUESTION` before the user's last mention of `question`."""
    for index, message in reversed(list(enumerate(conversation))):
        before, match, after = message["content"].rpartition(question)
        if match and message["role"] == "user":
            return conversation.replace_content(index, before + _PLACEHOLDER_QUESTION + match + after)
    return conversation
