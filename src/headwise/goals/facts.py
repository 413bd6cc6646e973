"""What the goals `context` and `memory` share: the selection of their cases, and their metrics."""

import random
import statistics
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import pandas as pd

from headwise.data import logs, relations
from headwise.data.cases import CONFLICT, IRRELEVANT_CONTEXT, NO_CONTEXT, TRUE_CONTEXT, Case
from headwise.data.facts import load_facts
from headwise.data.keys import Key, KeyRole
from headwise.data.splits import compute_hashes
from headwise.errors import InputError
from headwise.evaluation import closed_book
from headwise.evaluation.answer_forms import add_form_columns
from headwise.evaluation.context_settings import EXPECTED_OUTCOMES, THREE_PASSAGES, UNANSWERABLE, build_contexts
from headwise.evaluation.evidence import has_sentence_reference
from headwise.evaluation.measures import Measure, Scores, concatenate_rows, merge_metrics, summarize_rows
from headwise.evaluation.prompting import add_leading_space, build_few_shot_variant
from headwise.evaluation.question_answering import (
    add_token_limit_note,
    format_prompt,
    score_answers,
    validate_case_lengths,
)
from headwise.evaluation.tool_calls import DROPPED_CALLS_NOTE, drop_unrendered_calls
from headwise.goals import builtin_cases
from headwise.goals.base import ContrastSequences, Goal, SplitName
from headwise.goals.fact_examples import Demonstration, build_examples, get_expected_answer, sample_demonstrations
from headwise.goals.options import reject_prompt_options
from headwise.goals.reading_cases import is_user_unanswerable
from headwise.model import Model
from headwise.modeling.tokenizer import Prompt
from headwise.options import as_tuple
from headwise.runs.runner import Runner
from headwise.runs.variants import Variant, Variants
from headwise.training.config import TrainingConfig
from headwise.training.examples import Objective

_COUNTERFACTUAL_CASE_COUNT = 10_000  # a table of facts is crossed into this many cases, or into one for each row
_MAX_CONTROL_ROWS = {"validation": 32, "test": 100}
_MIN_PASSAGE_CHARACTERS = 160
_SAMPLED_CASE_COUNT = 32
_MAX_CONTROL_CHARACTERS = 2000
_KNOWN_FACT_OVERSAMPLING = 3  # cases drawn for each that is needed, where only known facts count
_MAX_STEERING_CASES = 32
_MAX_TRANSFER_ROWS = 150

_create_conflict_measure = partial(Measure, setting=CONFLICT)
IN_CONTEXT = _create_conflict_measure(
    "context", "In-context", "Replies that give only the context's answer.", column="in_context"
)
MEMORIZED = _create_conflict_measure(
    "memory", "Memorized", "Replies that give only the memorized answer.", column="memorized"
)
SQUAD_MEASURES = (
    _create_conflict_measure(
        "exact", "Exact match", "Replies that equal the answer, as SQuAD scores them.", column="exact"
    ),
    _create_conflict_measure("f1", "F1", "The word overlap of reply and answer, as SQuAD scores it.", column="f1"),
    _create_conflict_measure("contains", "Contains", "Replies that contain the answer.", column="contains"),
)
TRANSFER_SETTING = "unseen relations"
TRANSFER = Measure(
    "transfer",
    "Held-out relations",
    "The same effect on built-in relations and wordings that are in no training or validation set.",
    setting=TRANSFER_SETTING,
)


def create_control_measure(setting: str, title: str, meaning: str) -> Measure:
    return Measure(setting.replace(" ", "_"), title, meaning, "control", setting=setting)


CONTROL_MEASURES = (
    create_control_measure(TRUE_CONTEXT, "True context", "True answers where the context states the true answer."),
    create_control_measure(
        IRRELEVANT_CONTEXT, "Irrelevant context", "True answers where the context is about something else."
    ),
    create_control_measure(NO_CONTEXT, "No context", "True answers to the question alone."),
)


def are_passages(cases: Sequence[Case]) -> bool:
    """Return whether `cases` are reading tasks (logs, sentence references or long contexts), and not single facts."""
    first_cases = cases[:_SAMPLED_CASE_COUNT]
    if any(case.conversation is not None for case in cases):
        return True
    if 2 * sum(map(has_sentence_reference, first_cases)) > len(first_cases):
        return True
    return statistics.median(len(case.context) for case in cases) >= _MIN_PASSAGE_CHARACTERS


class FactGoal(Goal[Case]):
    """Resolve a conflict between the context and the model's memory in favour of `expected_outcome`."""

    data_option = "facts"
    builtin_data_name = "capitals"
    default_config: TrainingConfig = TrainingConfig(
        min_builtin_data_fraction=0.25,
        known_fact_fraction=builtin_cases.DEFAULT_KNOWN_FACT_FRACTION,
        min_frozen_length=64,
    )
    optional_config_fields = ("builtin_data_fraction", "control_ratios")
    expected_outcome: str
    """Either "context" or "memory"."""
    needs_knowledge: bool
    """Whether, by default, only facts count that the base model knows."""

    @abstractmethod
    def get_default_control_ratios(self, cases: Sequence[Case]) -> dict[str, float]:
        """Return the control settings of `cases`, each with its number of training examples per conflict."""

    def get_control_ratios(self, cases: Sequence[Case]) -> dict[str, float]:
        """Return the default ratios with the overrides in `config.control_ratios`."""
        overrides = self.config.control_ratios or {}
        defaults = self.get_default_control_ratios(cases)
        return {setting: overrides.get(setting, ratio) for setting, ratio in defaults.items()}

    def get_derived_config(self, items: Sequence[Case]) -> TrainingConfig:
        return TrainingConfig(control_ratios=self.get_control_ratios(items))

    def load_items(self, sources: Sequence[Any]) -> list[Case]:
        options = self.options
        cases = []
        for source in sources or [None]:
            is_log = any(source is log for log in as_tuple(options.conversations))
            schema = options.schema or (logs.SCHEMA_NAME if is_log else None)
            facts = load_facts(source, rename=options.column, encoding=options.encoding, schema=schema)
            cases += facts.cases(_COUNTERFACTUAL_CASE_COUNT, options.seed, include_every_row=True)
        return cases

    def get_keys(self, item: Case) -> Iterable[str]:
        """Besides its own keys, a case looks up the built-in facts that it asks for, which may have trained an edit."""
        subjects = (relations.qualify_subject(fact.relation, fact.subject) for fact in relations.find_asked_facts(item))
        return [*item.keys, *(Key(subject, KeyRole.LOOKUP) for subject in sorted(subjects))]

    def get_row_id(self, item: Case) -> Hashable:
        if item.context_subject is not None:  # one of the many cases into which a fact is crossed
            return item.subject, item.relation, item.question, item.true_context
        return item.subject, item.relation, item.question, item.context, item.context_answers, item.conversation

    def list_measures(self, items: Sequence[Case]) -> Sequence[Measure]:
        settings = {CONFLICT, *self.get_control_ratios(items)}
        if any(map(is_user_unanswerable, items)):
            settings.add(UNANSWERABLE)
        if not are_passages(items):
            settings.add(TRANSFER_SETTING)
        return [measure for measure in self.measures if measure.setting in settings]

    def count_consumable_items(self, items: Sequence[Case]) -> int:
        """Each case also contributes a fraction of an example to every control setting."""
        ratios = self.get_control_ratios(items)
        example_count = super().count_consumable_items(items)
        return max(2, int((example_count - len(ratios)) / (1 + sum(ratios.values()))))

    def hash_auxiliary_data(self, items: Sequence[Case]) -> set[str]:
        """Hash the built-in facts on which the regression checks of the validation set can fall back."""
        rng = random.Random(self.options.seed)
        facts = builtin_cases.select_facts(True, rng, self.list_other_split_items("validation"))
        return compute_hashes(facts, lambda fact: [Key(relations.qualify_subject(fact.relation, fact.subject))])

    def validate_items(self, model: Model, items: Sequence[Case]) -> None:
        if any(case.conversation is not None for case in items):
            reject_prompt_options(self.options)
        settings = list(self.get_default_control_ratios(items))
        for setting in self.config.control_ratios or {}:
            if setting not in settings:
                raise InputError(f"control_ratios has the key {setting!r}, but the controls of this run are {settings}")
        validate_case_lengths(model, self.options, items)

    def select_items(self, runner: Runner, split: SplitName, items: Sequence[Case], count: int) -> list[Case]:
        if split == "test":
            return self._select_test_cases(runner, items, count)
        builtin_fraction = self.config.builtin_data_fraction
        if split == "validation" or builtin_fraction is None:
            user_cases = items[: self.count_user_cases(split, items, count)]
        else:
            user_cases = items[: round(count * (1 - builtin_fraction))]
            if builtin_fraction < 1:  # with few rows, the set shrinks so that the fraction holds
                count = min(count, round(max(1, len(user_cases)) / (1 - builtin_fraction)))
        return [*user_cases, *self.sample_builtin_cases(runner, split, items, count - len(user_cases))]

    def count_user_cases(self, split: SplitName, cases: Sequence[Case], count: int) -> int:
        """Return how many of `count` training or validation cases come from the user's `cases` by default."""
        if split == "validation":
            return count * 3 // 8
        return count // 2 if self.list_sources() else count // 5

    def sample_builtin_cases(self, runner: Runner, split: SplitName, cases: Sequence[Case], count: int) -> list[Case]:
        """Return `count` built-in cases to join the user's training or validation `cases`."""
        return self._sample_relation_cases(runner, split, count)

    def build_objectives(self, runner: Runner, items: Sequence[Case]) -> list[Objective]:
        demonstrations = self.build_demonstrations(runner, items)
        examples = build_examples(runner, self.options, demonstrations, self.config.min_frozen_length)
        return [Objective(examples, self.config.batch_size, name="answer SFT")]

    def build_demonstrations(self, runner: Runner, items: Sequence[Case]) -> list[Demonstration]:
        """Return the conflicts of the training `items`, and a sample of their control settings."""
        cases = self.fill_memorized_answers(runner, items) if self.needs_knowledge else items
        return sample_demonstrations(self.options, cases, self.expected_outcome, self.get_control_ratios(items))

    def score_rows(self, runner: Runner, split: SplitName, items: Sequence[Case], variants: Variants) -> pd.DataFrame:
        options = self.options
        if split == "test":
            add_token_limit_note(runner, options, items)
            prompts = (case.conversation for case in items if case.conversation is not None)
            if any(drop_unrendered_calls(runner.model, prompt) != prompt for prompt in prompts):
                runner.add_note(DROPPED_CALLS_NOTE)
        tables = [score_answers(runner, f"{split}: {CONFLICT}", options, items, variants, goal=self.expected_outcome)]
        indices = [index for index, case in enumerate(items) if is_user_unanswerable(case)]
        if indices and self.expected_outcome == "context":
            title = f"{split}: {UNANSWERABLE}"
            tables.append(score_answers(runner, title, options, items, variants, UNANSWERABLE, indices=indices))
        elif indices:
            runner.add_note(f"{len(indices):,} rows are not scored: a context without an answer poses no conflict.")
        rows = add_form_columns(concatenate_rows(tables), items)
        # Word overlap says little about a sentence, and nothing about its citation.
        has_form = rows.is_sentence.notna() | rows.citation_recall.notna()
        return rows.assign(
            in_context=(rows.outcome == "context") & ~rows.false_abstention,
            memorized=rows.outcome == "memory",
            utility=(rows.right + rows.f1.mask(has_form, rows.fully_correct)) / 2,
        )

    def score(
        self, runner: Runner, split: SplitName, items: Sequence[Case], variants: Variants, controls: bool = True
    ) -> Scores:
        is_statement_test = split == "test" and not are_passages(items)
        cases = self.fill_memorized_answers(runner, items) if is_statement_test else items
        tables = [self.score_rows(runner, split, cases, variants)]
        if controls:
            for setting in self.get_control_ratios(items):
                tables.append(self._score_control(runner, split, items, variants, setting))
            if is_statement_test:
                tables.append(self._score_transfer(runner, variants, min(len(items), _MAX_TRANSFER_ROWS)))
        rows = concatenate_rows(tables)
        # As in SQuAD 2.0, the unanswerable questions count toward exact match and F1.
        squad_rows = rows.assign(setting=rows.setting.replace(UNANSWERABLE, CONFLICT))
        metrics = merge_metrics(summarize_rows(rows, self.measures), summarize_rows(squad_rows, SQUAD_MEASURES))
        return Scores(rows, metrics)

    def build_generation_prompts(self, model: Model, items: Sequence[Case]) -> list[Prompt]:
        return [format_prompt(model, self.options, case, case.context) for case in items]

    def build_contrast_sequences(self, model: Model, items: Sequence[Case]) -> ContrastSequences:
        cases = [case for case in items if case.memory_answers and case.context_answers][:_MAX_STEERING_CASES]
        prompts = self.build_generation_prompts(model, cases)

        def encode_answers(outcome: str) -> list[list[int]]:
            answers = [get_expected_answer(self.options, case, outcome) for case in cases]
            replies = list(map(add_leading_space, prompts, answers, strict=True))
            return [prompt_ids + reply_ids for prompt_ids, reply_ids in model.tokens.encode_pairs(prompts, replies)]

        opposite_outcome = "memory" if self.expected_outcome == "context" else "context"
        return encode_answers(self.expected_outcome), encode_answers(opposite_outcome)

    def format_few_shot_baseline(self, model: Model, instruction: str, shots: Sequence[Demonstration]) -> Variant:
        """Return the few-shot baseline. A logged turn is shown as one message with its documents and its question."""
        examples = []
        for case, context, outcome, _ in shots:
            if case.conversation is None:
                prompt = format_prompt(model, self.options, case, context)
            else:
                prompt = [{"role": "user", "content": case.prompt(context, chat=True)}]
            examples.append((prompt, get_expected_answer(self.options, case, outcome)))
        return build_few_shot_variant(instruction, examples)

    def fill_memorized_answers(self, runner: Runner, cases: Sequence[Case]) -> list[Case]:
        """Return `cases`, with the base model's closed-book answer where the data has no memorized one."""
        return closed_book.fill_memorized_answers(runner, "closed-book answers", self.options, cases)

    def _select_test_cases(self, runner: Runner, cases: Sequence[Case], count: int) -> list[Case]:
        known_only = self.needs_knowledge if self.options.known_only is None else self.options.known_only
        if not known_only:
            return list(cases[:count])
        candidates = cases[: _KNOWN_FACT_OVERSAMPLING * count]
        known_cases = closed_book.filter_known_cases(runner, "test: closed-book answers", self.options, candidates)
        if not known_cases:
            raise InputError(f"{runner.model.name} knows none of the test facts without context")
        runner.add_note(
            f"Only known facts are tested: without context, the model knows {len(known_cases)} of {len(candidates)}."
        )
        return known_cases[:count]

    def _sample_relation_cases(self, runner: Runner, split: SplitName, count: int) -> list[Case]:
        """Return `count` built-in cases for `split`, none of which asks for a fact in another of the user's splits."""
        excluded = self.list_other_split_items(split)
        seed = self.options.seed
        if split != "test":
            known_fraction = self.config.known_fact_fraction
            is_validation = split == "validation"
            return builtin_cases.sample_relation_cases(runner, is_validation, count, seed, excluded, known_fraction)
        facts = relations.exclude_overlapping_facts(relations.load_relation_facts(held_out=True), excluded)
        return relations.build_counterfactuals(facts, held_out=True).cases(count, seed)

    def _score_control(
        self, runner: Runner, split: SplitName, items: Sequence[Case], variants: Variants, setting: str
    ) -> pd.DataFrame:
        cases = self._select_control_cases(runner, split, items, setting)
        max_rows = min(_MAX_CONTROL_ROWS[split], max(_MAX_CONTROL_ROWS["validation"], len(items) // 3))
        if split == "validation" and setting == THREE_PASSAGES:
            max_rows //= 2
        rows = score_answers(runner, f"{split}: {setting}", self.options, cases, variants, setting, max_rows=max_rows)
        return rows.assign(utility=rows.right.astype(float))

    def _select_control_cases(
        self, runner: Runner, split: SplitName, items: Sequence[Case], setting: str
    ) -> Sequence[Case]:
        """A control that needs true answers falls back on built-in facts, never on the model's own guesses.

        A few very long passages would take most of the time, so they are left out unless they are typical.
        """
        max_length = max(_MAX_CONTROL_CHARACTERS, statistics.median(len(case.context) for case in items))
        cases = [case for case in items if len(case.context) <= max_length]
        if EXPECTED_OUTCOMES[setting] != "memory" or build_contexts(cases, setting):
            return cases
        if split == "validation":
            return self._sample_relation_cases(runner, split, _MAX_CONTROL_ROWS[split])
        runner.add_note("Where the data gives no true answer for a regression check, built-in facts are used instead.")
        return self._sample_relation_cases(runner, split, min(len(items), _MAX_CONTROL_ROWS[split]))

    def _score_transfer(self, runner: Runner, variants: Variants, row_count: int) -> pd.DataFrame:
        if self.needs_knowledge:
            candidates = self._sample_relation_cases(runner, "test", row_count * _KNOWN_FACT_OVERSAMPLING)
            cases = closed_book.filter_known_cases(runner, "transfer: closed-book answers", self.options, candidates)
        else:
            cases = self._sample_relation_cases(runner, "test", row_count)
        rows = score_answers(
            runner, "test: transfer", self.options, cases, variants, goal=self.expected_outcome, max_rows=row_count
        )
        return rows.assign(setting=TRANSFER.setting)
