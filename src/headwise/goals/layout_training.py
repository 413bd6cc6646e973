"""Formatting training questions under the user's prompt and under random layouts, so that an edit transfers."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

from headwise.data.cases import PASSAGE_SEPARATOR, Case
from headwise.data.layouts import AnswerForm, Layout
from headwise.data.training_layouts import Placement, sample_layout
from headwise.evaluation.context_settings import ABSTAIN
from headwise.evaluation.evidence import find_sentence_indices
from headwise.evaluation.layout_checks import (
    apply_layout,
    find_evidence_numbers,
    fits_any_layout,
    list_layout_documents,
    supports_layout,
)
from headwise.goals.answer_sentences import generate_answer_sentences
from headwise.goals.fact_examples import Demonstration
from headwise.goals.reading_cases import ReadingCase
from headwise.goals.user_prompt import UserPrompt, count_user_turns, format_answers
from headwise.measure.citations import strip_citations
from headwise.runs.runner import Runner

_FORM_WEIGHTS = {AnswerForm.SPAN: 3, AnswerForm.SENTENCE: 3, AnswerForm.CITED_SENTENCE: 3}
# Of the user's rows. Those without a sentence, or a single document to cite, fall back on a simpler form.
_USER_FORM_WEIGHTS = {AnswerForm.SPAN: 2, AnswerForm.SENTENCE: 3, AnswerForm.CITED_SENTENCE: 5}
# Documents before the question are computed once for all their questions, and those after it once for each.
_DOCUMENTS_FIRST_WEIGHTS = {Placement.BEFORE_QUESTION: 5, Placement.SYSTEM_PROMPT: 4, Placement.EARLIER_TURN: 1}
_QUESTION_FIRST_WEIGHTS = {Placement.AFTER_QUESTION: 3, Placement.TOOL_RESULT: 2}
# Both are for a context of `_TYPICAL_CHARACTERS`, and less for a longer one. A user's row shares no documents anyway.
_QUESTION_FIRST_FRACTION = 0.4
_USER_QUESTION_FIRST_FRACTION = 0.55
_TYPICAL_CHARACTERS = 400
_QUESTION_FIRST_DOCUMENTS = 2
# Both multiply `layout_fraction` for the user's rows. The user's own prompt needs most of their few abstentions.
_USER_LAYOUT_FACTOR = 0.8
_USER_ABSTENTION_LAYOUT_FACTOR = 0.4


@dataclass(frozen=True)
class LayoutSampler:
    """`layout_fraction` of the built-in contexts get a random layout, and the others `user_prompt`, if they can.

    Some of the user's rows get one too. Otherwise the edit abstains on their kind of text under every other prompt,
    or answers it in the user's form whatever the prompt asks for.
    """

    runner: Runner
    user_prompt: UserPrompt | None
    layout_fraction: float
    may_abstain: bool
    seed: int

    def apply_layouts(self, demonstrations: Sequence[Demonstration]) -> list[Demonstration]:
        """Return the user's `demonstrations`, and then the built-in ones, each with its prompt."""
        user_rows = []
        builtin_groups: dict[str, list[Demonstration]] = {}
        for demonstration in demonstrations:
            if isinstance(demonstration.case, ReadingCase) and demonstration.context:
                builtin_groups.setdefault(demonstration.context, []).append(demonstration)
            else:
                user_rows.append(demonstration)
        results = self._format_user_rows(user_rows)
        for context, group in builtin_groups.items():
            for case, demonstration in zip(self._format_builtin_cases(context, group), group, strict=True):
                if case:
                    outcome = "context" if case.context_answers else ABSTAIN
                    results.append(Demonstration(case, case.context, outcome, demonstration.setting))
        return results

    def _format_user_rows(self, rows: Sequence[Demonstration]) -> list[Demonstration]:
        """Return `rows`, some of them under a random layout that asks for a random form."""
        rng = random.Random(self.seed)
        forms = {
            index: _choose_weighted(rng, _USER_FORM_WEIGHTS)
            for index, row in enumerate(rows)
            if self._uses_layouts and rng.random() < self._get_layout_probability(row) and _is_portable(row)
        }
        cases = [row.case for row in rows]
        sentence_indices = find_sentence_indices(cases)
        span_indices = [index for index in forms if index not in sentence_indices and forms[index] != AnswerForm.SPAN]
        restatements = generate_answer_sentences(self.runner, [cases[index] for index in span_indices])
        sentences = dict(zip(span_indices, restatements, strict=True))
        results = list(rows)
        for index, form in forms.items():
            if index in sentence_indices:
                sentences[index] = strip_citations(cases[index].context_answers[0])
            results[index] = self._format_user_row(rows[index], form, sentences.get(index), rng)
        return results

    def _get_layout_probability(self, row: Demonstration) -> float:
        factor = _USER_ABSTENTION_LAYOUT_FACTOR if row.outcome == ABSTAIN else _USER_LAYOUT_FACTOR
        return factor * self.layout_fraction

    def _format_user_row(
        self, row: Demonstration, form: AnswerForm, sentence: str | None, rng: random.Random
    ) -> Demonstration:
        """Return `row` under a layout that asks for `form` if it can. Without a `sentence`, its answer is a span."""
        case = replace(row.case, context=cast(str, row.context))
        if sentence is None:
            form = AnswerForm.SPAN
        elif form is AnswerForm.SPAN:
            form = AnswerForm.SENTENCE
        is_question_first = _draw_question_first(rng, row, case.context, _USER_QUESTION_FIRST_FRACTION)
        layout = self._sample_layout(rng, form, is_question_first)
        if row.outcome == ABSTAIN and not layout.abstention:
            return row
        if sentence and form is AnswerForm.CITED_SENTENCE and row.outcome != ABSTAIN:
            numbers = find_evidence_numbers(case, layout)
            if len(numbers) != 1:
                return self._format_user_row(row, AnswerForm.SENTENCE, sentence, rng)
            sentence = layout.citation_style.add_citation(sentence, numbers.pop())
        case = apply_layout(case, layout)
        case = replace(case, context_answers=(sentence,)) if sentence else case
        return row._replace(case=case, context=case.context)

    def _format_builtin_cases(self, context: str, demonstrations: Sequence[Demonstration]) -> list[Case | None]:
        """Return the case of each of `demonstrations` on `context`, or None where its prompt allows no reference."""
        rng = random.Random(f"{self.seed} {context}")
        cases = []
        for case, _, outcome, _ in demonstrations:
            answers = () if outcome == ABSTAIN else case.context_answers
            cases.append(replace(cast(ReadingCase, case), context=context, context_answers=answers))
        if self.user_prompt and (not self._uses_layouts or rng.random() >= self.layout_fraction):
            adapted_cases = [self.user_prompt.adapt_case(case) for case in cases]
            if not self._uses_layouts or any(case and case.context_answers for case in adapted_cases):
                return adapted_cases
        if not self._uses_layouts:
            return [None] * len(cases)
        has_sentences = all(case.sentence for case in cases if case.context_answers)
        form_weights = _FORM_WEIGHTS if has_sentences else {AnswerForm.SPAN: 1}
        shared_layout = self._sample_layout(rng, _choose_weighted(rng, form_weights), is_question_first=False)
        results = []
        for case, demonstration in zip(cases, demonstrations, strict=True):
            short_case = _drop_distractors(case, rng)
            if _draw_question_first(rng, demonstration, short_case.context, _QUESTION_FIRST_FRACTION):
                layout = self._sample_layout(rng, _choose_weighted(rng, form_weights), is_question_first=True)
                results.append(_format_builtin_case(short_case, layout))
            else:
                results.append(_format_builtin_case(case, shared_layout))
        return results

    def _sample_layout(self, rng: random.Random, form: AnswerForm, is_question_first: bool) -> Layout:
        placement = _choose_weighted(rng, _QUESTION_FIRST_WEIGHTS if is_question_first else _DOCUMENTS_FIRST_WEIGHTS)
        if placement is Placement.TOOL_RESULT and not self._supports_tools:
            placement = Placement.AFTER_QUESTION
        return sample_layout(rng, form, placement, self.may_abstain)

    @property
    def _uses_layouts(self) -> bool:
        return self.runner.model.tokens.uses_chat_template and self.layout_fraction > 0

    @cached_property
    def _supports_tools(self) -> bool:
        layout = sample_layout(random.Random(0), AnswerForm.SPAN, Placement.TOOL_RESULT, may_abstain=False)
        return supports_layout(self.runner.model, layout)


def _choose_weighted[Option](rng: random.Random, weights: dict[Option, int]) -> Option:
    return rng.choices(list(weights), list(weights.values()))[0]


def _is_portable(row: Demonstration) -> bool:
    """A follow-up question keeps its prompt, since it may refer to the turns before it."""
    return (
        bool(row.context) and row.outcome != "memory" and fits_any_layout(row.case) and count_user_turns(row.case) < 2
    )


def _draw_question_first(rng: random.Random, demonstration: Demonstration, context: str, fraction: float) -> bool:
    """An unanswerable question on the topic of `context` never comes first.

    A causal model has then read no document at the question's tokens, and a small one can hardly tell such a question
    from an answerable one. Trained on both, it abstains on most.
    """
    if demonstration.is_unanswerable_on_topic:
        return False
    return rng.random() < fraction * min(1, _TYPICAL_CHARACTERS / len(context))


def _format_builtin_case(case: ReadingCase, layout: Layout) -> Case | None:
    """Return `case` under `layout`, or None if it has no reference in that form, or no way to abstain."""
    documents = list_layout_documents(case, layout)
    answers = format_answers(case, layout.form, documents, range(1, len(documents) + 1), layout.citation_style)
    if answers is None or not (answers or layout.abstention):
        return None
    return replace(apply_layout(case, layout), context_answers=answers)


def _drop_distractors(case: ReadingCase, rng: random.Random) -> ReadingCase:
    """Return `case` with `_QUESTION_FIRST_DOCUMENTS` of its documents, in their order. Its source is among them."""
    documents = case.context.split(PASSAGE_SEPARATOR)
    shuffled = sorted(rng.sample(documents, len(documents)), key=lambda document: document not in case.source)
    kept = shuffled[: max(_QUESTION_FIRST_DOCUMENTS, sum(document in case.source for document in documents))]
    return replace(case, context=PASSAGE_SEPARATOR.join(document for document in documents if document in kept))
