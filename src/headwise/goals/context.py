"""The goal `context`: answer from the passage, and abstain if it lacks the answer."""

import math
import random
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from headwise.data.cases import CONFLICT, IRRELEVANT_CONTEXT, NO_CONTEXT, READING_RELATION, TRUE_CONTEXT, Case
from headwise.data.layouts import AnswerForm
from headwise.evaluation.answer_forms import FORM_MEASURES, list_form_measures, summarize_forms
from headwise.evaluation.context_settings import ABSTAIN, ANSWER_MISSING, OTHER_PASSAGE, THREE_PASSAGES, UNANSWERABLE
from headwise.evaluation.layout_checks import LAYOUT_MEASURES, fits_any_layout, score_layouts
from headwise.evaluation.measures import Measure, Scores, concatenate_rows, merge_metrics
from headwise.goals.abstentions import mark_abstentions
from headwise.goals.base import SplitName
from headwise.goals.builtin_cases import sample_conflict_statements
from headwise.goals.cropping import crop_case, defer_long_cases
from headwise.goals.fact_examples import Demonstration, build_demonstrations
from headwise.goals.facts import (
    CONTROL_MEASURES,
    IN_CONTEXT,
    MEMORIZED,
    SQUAD_MEASURES,
    TRANSFER,
    FactGoal,
    are_passages,
    create_control_measure,
)
from headwise.goals.layout_training import LayoutSampler
from headwise.goals.reading_cases import sample_reading_cases
from headwise.goals.user_prompt import UserPrompt, shuffle_documents
from headwise.model import Model
from headwise.runs.runner import Runner
from headwise.runs.variants import Variant, Variants
from headwise.training.config import TrainingConfig

_LONG_CROP_STRIDE = 10
# Reading passages takes more heads and examples than copying from one statement.
_PASSAGE_CONFIG: TrainingConfig = TrainingConfig(
    heads=48, learning_rate=0.025, min_frozen_length=16, chat_corpus_scored_tokens=48, kl_target_fraction=0.5
)
_PASSAGE_STEP_RANGE = 200, 2000
_EXAMPLES_PER_ROW = 1.6  # with the control settings and the built-in examples that join it
_MAX_REPETITIONS = 8
_CONFLICT_STATEMENT_FRACTION = 0.06  # of the built-in training questions
_COLLECTION_FRACTIONS = {True: 0.5, False: 0.7}  # by whether the user's answers are spans; few passages have sentences
_FEW_SHOT_INSTRUCTION = "Answer from the text below, even where it differs from what you know."


class ContextGoal(FactGoal):
    name = "context"
    expected_outcome = "context"
    needs_knowledge = False
    option_names = ("system", "template", "abstain", "known_only")
    default_config = FactGoal.default_config.merge(
        TrainingConfig(crop_length=720, long_crop_length=2400, min_user_data_fraction=0.3, layout_fraction=0.65)
    )
    max_chat_kl = 0.01
    measures = (
        replace(IN_CONTEXT, role="effect"),
        replace(MEMORIZED, higher_is_better=False),
        *FORM_MEASURES,
        *SQUAD_MEASURES,
        Measure(
            "false_abstention",
            "False abstention",
            "Abstentions where the passage contains the answer.",
            higher_is_better=False,
            setting=CONFLICT,
            column="false_abstention",
        ),
        TRANSFER,
        *CONTROL_MEASURES,
        create_control_measure(
            UNANSWERABLE,
            "Abstention on labelled unanswerable questions",
            "Abstentions on the questions that the data marks as unanswerable.",
        ),
        create_control_measure(
            OTHER_PASSAGE,
            "Abstention on irrelevant context",
            "Abstentions where the passage belongs to another question.",
        ),
        create_control_measure(
            ANSWER_MISSING,
            "Abstention on unanswerable questions",
            "Abstentions where the passage is on the topic, but lacks the answer.",
        ),
        create_control_measure(
            THREE_PASSAGES,
            "Accuracy with distractors",
            "In-context answers where two other passages surround the relevant one.",
        ),
        *LAYOUT_MEASURES,
    )

    def load_items(self, sources: Sequence[Any]) -> list[Case]:
        return mark_abstentions(super().load_items(sources), self.options.abstain)

    def get_default_config(self, items: Sequence[Case]) -> TrainingConfig:
        """For passages, the steps grow with `items`, so that the built-in examples displace none of them."""
        config = super().get_default_config(items)
        if not are_passages(items):
            return config
        batch_size = config.fill_defaults().batch_size
        min_steps, max_steps = _PASSAGE_STEP_RANGE
        steps = min(max(min_steps, math.ceil(_EXAMPLES_PER_ROW * len(items) / batch_size)), max_steps)
        return TrainingConfig(steps=steps, examples=steps * batch_size).merge(_PASSAGE_CONFIG).merge(config)

    def get_default_control_ratios(self, cases: Sequence[Case]) -> dict[str, float]:
        """These controls rule out an edit that copies from any context. Their order decides the random draws."""
        may_abstain = self._may_abstain(cases)
        if not are_passages(cases):
            no_answer_ratios = {OTHER_PASSAGE: 0.15, ANSWER_MISSING: 0.03} if may_abstain else {IRRELEVANT_CONTEXT: 0.2}
            return {TRUE_CONTEXT: 0.03, **no_answer_ratios, NO_CONTEXT: 0.05}
        no_answer_ratios = {OTHER_PASSAGE: 0.07, ANSWER_MISSING: 0.1} if may_abstain else {IRRELEVANT_CONTEXT: 0.1}
        return {TRUE_CONTEXT: 0.01, THREE_PASSAGES: 0.01, **no_answer_ratios, NO_CONTEXT: 0.015}

    def list_measures(self, items: Sequence[Case]) -> Sequence[Measure]:
        excluded_keys = {measure.key for measure in set(FORM_MEASURES).difference(list_form_measures(items))}
        if not self._may_abstain(items):
            excluded_keys |= {"false_abstention", "layout_false_abstention"}
        measures = [*super().list_measures(items), *(LAYOUT_MEASURES if _has_layout_checks(items) else ())]
        return [measure for measure in measures if measure.key not in excluded_keys]

    def filter_trainable(self, runner: Runner, items: Sequence[Case]) -> list[Case]:
        """An unanswerable question has a target only if an abstention is given or logged."""
        cases = [case for case in items if case.context_answers or self._may_abstain([case])]
        if len(cases) < len(items):
            runner.add_note(
                f"{len(items) - len(cases):,} unanswerable rows do not train, since --abstain is not given."
            )
        return cases

    def select_items(self, runner: Runner, split: SplitName, items: Sequence[Case], count: int) -> list[Case]:
        if split != "test":
            items = defer_long_cases(items, self.config.crop_length)
        return super().select_items(runner, split, items, count)

    def count_user_cases(self, split: SplitName, cases: Sequence[Case], count: int) -> int:
        if not are_passages(cases):
            return super().count_user_cases(split, cases, count)
        if split == "validation":
            return count * 2 // 3
        return count - round(self.config.min_builtin_data_fraction * count)

    def sample_builtin_cases(self, runner: Runner, split: SplitName, cases: Sequence[Case], count: int) -> list[Case]:
        if not are_passages(cases):
            return super().sample_builtin_cases(runner, split, cases, count)
        user_prompt = UserPrompt.infer(self.splits.training or cases)
        collection_fraction = _COLLECTION_FRACTIONS[user_prompt is None or user_prompt.form is AnswerForm.SPAN]
        excluded = self.list_other_split_items(split)
        seed = self.options.seed
        if split == "validation":
            if user_prompt is None:
                return []
            candidates = sample_reading_cases(True, 2 * count, seed, excluded, collection_fraction)
            return list(filter(None, map(user_prompt.adapt_case, candidates)))[:count]
        if user_prompt is None and not runner.model.tokens.uses_chat_template:
            return []
        count -= (self._count_repetitions(cases) - 1) * len(cases)
        statements = sample_conflict_statements(runner, int(_CONFLICT_STATEMENT_FRACTION * count), seed, excluded)
        return [*sample_reading_cases(False, count, seed, excluded, collection_fraction, statements)]

    def build_demonstrations(self, runner: Runner, items: Sequence[Case]) -> list[Demonstration]:
        cases = self._crop_cases(runner, "training", items)
        if not are_passages(items):
            return super().build_demonstrations(runner, cases)
        rng = random.Random(self.options.seed)
        user_cases = [case for case in cases if case.relation != READING_RELATION]
        repetition_count = self._count_repetitions(user_cases) - 1
        cases += [shuffle_documents(case, rng) for case in user_cases * repetition_count]
        sampler = LayoutSampler(
            runner,
            UserPrompt.infer(user_cases),
            self.config.layout_fraction,
            self._may_abstain(user_cases),
            self.options.seed,
        )
        return sampler.apply_layouts(super().build_demonstrations(runner, cases))

    def score(
        self, runner: Runner, split: SplitName, items: Sequence[Case], variants: Variants, controls: bool = True
    ) -> Scores:
        if split != "test":
            items = self._crop_cases(runner, "validation", items)
        rows, metrics = super().score(runner, split, items, variants, controls)
        metrics = merge_metrics(metrics, summarize_forms(rows, list_form_measures(items)))
        if not (controls and runner.model.tokens.uses_chat_template and _has_layout_checks(items)):
            return Scores(rows, metrics)
        layout_scores = score_layouts(runner, split, self.options, items, variants, self._may_abstain(items))
        return Scores(concatenate_rows([rows, layout_scores.rows]), merge_metrics(metrics, layout_scores.metrics))

    def build_few_shot_baseline(self, model: Model, items: Sequence[Case]) -> Variant:
        """An instruction, and the shortest training cases as examples. With `abstain`, the second one abstains."""
        user_cases = [case for case in items if case.relation != READING_RELATION]
        shortest_cases = sorted(user_cases[:24], key=lambda case: len(case.context))
        shots = build_demonstrations(shortest_cases, CONFLICT, self.expected_outcome)[:3]
        if self._may_abstain(items):
            abstentions = build_demonstrations(shortest_cases[:8], OTHER_PASSAGE, ABSTAIN)
            if abstentions:
                shots.insert(1, abstentions[-1])
        return self.format_few_shot_baseline(model, _FEW_SHOT_INSTRUCTION, shots)

    def _may_abstain(self, cases: Sequence[Case]) -> bool:
        return bool(self.options.abstain) or any(case.abstention for case in cases)

    def _count_repetitions(self, user_cases: Sequence[Case]) -> int:
        """Return how often each of the training `user_cases` occurs. An explicit built-in fraction rules it out."""
        if self.config.builtin_data_fraction is not None or not user_cases:
            return 1
        count = min(self.config.examples, self.count_consumable_items(user_cases))
        return max(1, min(_MAX_REPETITIONS, int(self.config.min_user_data_fraction * count / len(user_cases))))

    def _crop_cases(self, runner: Runner, split: SplitName, cases: Sequence[Case]) -> list[Case]:
        """Return `cases` with long passages cropped around their evidence, since they take most of the time."""
        long_crop_length = max(self.config.long_crop_length, self.config.crop_length)
        cropped_cases = [
            crop_case(case, self.config.crop_length if number % _LONG_CROP_STRIDE else long_crop_length)
            for number, case in enumerate(cases, 1)
        ]
        cropped_count = sum(cropped != case for cropped, case in zip(cropped_cases, cases, strict=True))
        if cropped_count:
            runner.add_note(
                f"{cropped_count:,} long {split} passages were cropped. Each keeps every sentence that contains its "
                "answer or a content word of its question. Test passages are never cropped."
            )
        return cropped_cases


def _has_layout_checks(cases: Sequence[Case]) -> bool:
    return are_passages(cases) and any(map(fits_any_layout, cases))
