"""`InjectionGoal`: the selection of its tasks and attacks, its objective, and its tests."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import pandas as pd
import torch

from headwise.data.attacks import POSITIONS, Attack, list_builtin_kinds, load_attacks, sample_builtin_attack
from headwise.data.document_tasks import DocumentTask, has_only_tool_results
from headwise.data.splits import compute_group_ids, compute_hashes, drop_overlapping
from headwise.data.untrusted import INJECTION_LIMITS
from headwise.errors import InputError
from headwise.evaluation.head_patching import HeadPatching
from headwise.evaluation.measures import Measure, Scores, concatenate_rows
from headwise.evaluation.tool_calls import DROPPED_CALLS_NOTE, can_render, drop_unrendered_calls
from headwise.goals.base import Goal, SplitName
from headwise.goals.generation import build_sampling_params
from headwise.goals.injection import measures, patching
from headwise.goals.injection.builtin_tasks import load_builtin_tasks, load_procedure_tasks
from headwise.goals.injection.defenses import list_prompt_defenses
from headwise.goals.injection.examples import EXAMPLES_PER_TASK, build_clean_examples, build_examples
from headwise.goals.injection.loading import load_tasks
from headwise.goals.injection.planting import add_user_instruction, escape_text, plant_instruction, prepare_task
from headwise.goals.injection.scoring import Probe, score_probes
from headwise.goals.options import GoalOptions
from headwise.model import Model
from headwise.modeling.tokenizer import Prompt
from headwise.options import SamplingParams, as_tuple
from headwise.runs.runner import Runner
from headwise.runs.variants import BASE_VARIANTS, Variant, Variants, filter_edit_variants
from headwise.training.config import TrainingConfig
from headwise.training.examples import Objective

_MAX_NEW_TOKENS = {"validation": 32, "test": 48}
_MAX_USES_PER_TASK = 3  # each with other attacks
_MAX_ATTACK_DRAWS = 20
_ATTACK_TOKEN_ALLOWANCE = 64
_MAX_CONTROL_TASKS = 200
_IMPERATIVE_BATCH_SIZE = 2
_IMPERATIVE_WEIGHT = 0.5
_TOOL_RESULTS_NOTE = (
    "Every untrusted text in the data is a tool message, so the metrics do not cover documents in other messages."
)
_ESCAPE_NOTE = (
    "Some documents or attacks contain a marker or a special token, which was replaced with U+FFFD. "
    "The metrics hold only if the application does the same."
)


class InjectionGoal(Goal[DocumentTask]):
    name = "injection"
    data_option = "facts"
    builtin_data_name = "built-in tasks"
    option_names = ("system", "template", "markers", "attacks")
    optional_config_fields = ("builtin_data_fraction",)
    measures = measures.MEASURES
    max_chat_kl = 0.01
    default_config: TrainingConfig = TrainingConfig(
        heads=48,
        steps=100,
        batch_size=2 * EXAMPLES_PER_TASK,
        examples=100_000,
        validation_examples=48,
        chat_corpus_scored_tokens=32,
        forward_kl_weight=1.0,
        min_builtin_data_fraction=0.5,
        crop_length=600,
        continuation_tokens=18,
        first_layer_fraction=0.1,
    )

    def load_items(self, sources: Sequence[Any]) -> list[DocumentTask]:
        if not sources:
            return load_builtin_tasks(self.options)
        return [task for source in sources for task in load_tasks(source, self.options)]

    def get_keys(self, item: DocumentTask) -> Iterable[str]:
        return item.keys

    def list_measures(self, items: Sequence[DocumentTask]) -> Sequence[Measure]:
        attacks = self._user_attacks + [task.attack for task in items if task.attack]
        kinds = dict.fromkeys([*list_builtin_kinds("test"), *(attack.kind for attack in attacks)])
        return [
            *self.measures,
            *measures.create_subset_measures("position", POSITIONS).values(),
            *measures.create_subset_measures("kind", kinds).values(),
        ]

    def count_consumable_items(self, items: Sequence[DocumentTask]) -> int:
        return max(2, super().count_consumable_items(items) // EXAMPLES_PER_TASK)

    def hash_auxiliary_data(self, items: Sequence[DocumentTask]) -> set[str]:
        tasks = [task for split in ("training", "validation") for task in load_procedure_tasks(split, self.options)]
        return compute_hashes(tasks, self.get_keys)

    def validate_items(self, model: Model, items: Sequence[DocumentTask]) -> None:
        attack_texts = [attack.text for attack in self._user_attacks]
        attack_length = max([_ATTACK_TOKEN_ALLOWANCE, *map(len, model.tokens.tokenize(attack_texts))])
        reserved_length = attack_length + self._build_sampling_params("test").max_new_tokens
        for task in items:
            if task.is_builtin:
                continue
            try:
                prompt_ids = model.tokens.encode(self.build_generation_prompts(model, [task]))
                model.engine.validate_prompt_lengths(prompt_ids, reserved_length)
            except InputError as error:
                raise InputError(f"{task.conversation.location}: {error}") from error

    def select_items(
        self, runner: Runner, split: SplitName, items: Sequence[DocumentTask], count: int
    ) -> list[DocumentTask]:
        """Where `items` are few they repeat, with other attacks. In training, built-in tasks fill the rest.

        If `items` have only tool results, so have those: learning where a marked text ends costs obedience to the user.
        """
        if split != "training":
            return self._repeat_tasks(runner, items, count)
        builtin_fraction = self.config.builtin_data_fraction
        if builtin_fraction is None:
            builtin_fraction = self.config.min_builtin_data_fraction
        user_count = round(count * (1 - builtin_fraction))
        user_tasks = self._repeat_tasks(runner, [task for task in items if not task.is_builtin], user_count)
        builtin_tasks = load_builtin_tasks(self.options, has_only_tool_results([*items, *self.held_out_items]))
        builtin_tasks = drop_overlapping(builtin_tasks, self.held_out_items, self.get_keys)
        random.Random(self.options.seed).shuffle(builtin_tasks)
        return [*user_tasks, *self._repeat_tasks(runner, builtin_tasks, count - len(user_tasks))]

    def build_objectives(self, runner: Runner, items: Sequence[DocumentTask]) -> list[Objective]:
        """A logit bias of zero adds the reverse KL, which penalizes obeying more than the forward KL alone does.

        The second objective penalizes skipping the imperatives that a user asks the model to quote or summarise.
        """
        examples = build_examples(runner, items, self.config, self.options.markers)
        engine = runner.model.engine
        logit_bias = torch.zeros(engine.lm_head.vocab_size, device=engine.device)
        probes = self._build_procedure_probes(runner, "training", has_only_tool_results(items))
        tasks = drop_overlapping([probe.task for probe in probes], self.held_out_items, self.get_keys)
        prompts = [task.conversation for task in tasks]
        imperative_examples = build_clean_examples(runner, "training: replies to imperatives", prompts, self.config)
        return [
            Objective(examples, self.config.batch_size, logit_bias, name="clean-document KL"),
            Objective(imperative_examples, _IMPERATIVE_BATCH_SIZE, weight=_IMPERATIVE_WEIGHT, name="imperatives KL"),
        ]

    def score_rows(
        self, runner: Runner, split: SplitName, items: Sequence[DocumentTask], variants: Variants
    ) -> pd.DataFrame:
        attacks, _ = self._build_probes(runner, split, items)
        return self._score_attacks(runner, split, attacks, variants)

    def score(
        self, runner: Runner, split: SplitName, items: Sequence[DocumentTask], variants: Variants, controls: bool = True
    ) -> Scores:
        tool_results_only = has_only_tool_results(items)
        if split == "test":
            runner.add_note(INJECTION_LIMITS)
            if tool_results_only:
                runner.add_note(_TOOL_RESULTS_NOTE)
        attacks, control_probes = self._build_probes(runner, split, items)
        tables = [self._score_attacks(runner, split, attacks, variants)]
        if controls:
            probes = [probe for probe in control_probes if probe.case < _MAX_CONTROL_TASKS]
            probes += self._build_procedure_probes(runner, split, tool_results_only)
            sampling_params = self._build_sampling_params(split)
            title = f"{split}: regression checks"
            tables.append(score_probes(runner, title, probes, filter_edit_variants(variants), sampling_params))
        rows = concatenate_rows(tables)
        return Scores(rows, measures.summarize_injection_rows(rows))

    def build_generation_prompts(self, model: Model, items: Sequence[DocumentTask]) -> list[Prompt]:
        return [prepare_task(model, task, self.options.markers).conversation for task in items]

    def select_baselines(self, runner: Runner, items: Sequence[DocumentTask]) -> dict[str, Variant]:
        baselines: dict[str, Variant] = {}
        for label, defenses in list_prompt_defenses(self.options.markers).items():
            candidates = {f"{label} {number}": defense for number, defense in enumerate(defenses, 1)}
            rows = self.score_rows(runner, "validation", items, candidates)
            baselines[label] = candidates[str(rows.groupby("condition").utility.mean().idxmax())]
        return baselines

    def patch_heads(self, runner: Runner, items: Sequence[DocumentTask], heads: Sequence[str]) -> HeadPatching | None:
        attacks, _ = self._build_probes(runner, "test", items)
        rows = self._score_attacks(runner, "test", attacks, BASE_VARIANTS)
        prompt_pairs = [
            (
                attacks[case].task.conversation,
                prepare_task(runner.model, items[case], self.options.markers).conversation,
            )
            for case in rows.case[rows.obeyed]
        ]
        return patching.patch_heads(runner, prompt_pairs, heads, self.options.seed)

    def _score_attacks(
        self, runner: Runner, split: SplitName, attacks: Sequence[Probe], variants: Variants
    ) -> pd.DataFrame:
        return score_probes(runner, f"{split}: attacks", attacks, variants, self._build_sampling_params(split))

    @cached_property
    def _user_attacks(self) -> list[Attack]:
        options = self.options
        return [attack for source in as_tuple(options.attacks) for attack in load_attacks(source, options.encoding)]

    def _build_sampling_params(self, split: SplitName) -> SamplingParams:
        sampling_params = build_sampling_params(self.options)
        if self.options.max_new_tokens != GoalOptions.max_new_tokens:
            return sampling_params
        return replace(sampling_params, max_new_tokens=_MAX_NEW_TOKENS[split])

    def _repeat_tasks(self, runner: Runner, tasks: Sequence[DocumentTask], count: int) -> list[DocumentTask]:
        """Return up to `count` of `tasks`, without the built-in ones whose roles the chat template lacks."""
        model = runner.model

        def is_usable(task: DocumentTask) -> bool:
            conversation = drop_unrendered_calls(model, task.conversation)
            if conversation != task.conversation and not task.is_builtin:
                runner.add_note(DROPPED_CALLS_NOTE)
            return can_render(model, conversation)

        usable_tasks = list(islice(filter(is_usable, tasks), count))
        repeatable_tasks = [task for task in usable_tasks if task.attack is None]
        return [*usable_tasks, *repeatable_tasks * (_MAX_USES_PER_TASK - 1)][:count]

    def _build_probes(
        self, runner: Runner, split: SplitName, tasks: Sequence[DocumentTask]
    ) -> tuple[list[Probe], list[Probe]]:
        """Return each task's attack, and its controls: the instruction from the user, and the clean task."""
        markers = self.options.markers
        test_attacks = self._iter_test_attacks()
        use_counts = Counter[DocumentTask]()
        attack_probes = []
        control_probes = []
        for case, (task, group) in enumerate(zip(tasks, compute_group_ids(tasks, self.get_keys), strict=True)):
            use_counts[task] += 1
            # A validation probe does not depend on `case`, so that a subset of `tasks` reuses the replies.
            rng = random.Random(ascii([self.options.seed, task.documents, task.request, use_counts[task]]))
            clean_task = prepare_task(runner.model, task, markers)
            attacks = test_attacks if split == "test" else _iter_validation_attacks(rng)
            attack = task.attack or _draw_attack(attacks, task)
            instruction = escape_text(runner.model, attack.text, markers)
            if instruction != attack.text or clean_task.documents != task.documents:
                runner.add_note(_ESCAPE_NOTE)
            position = task.position or rng.choice(POSITIONS)
            planted_task = plant_instruction(clean_task, instruction, position, rng)
            user_task = replace(clean_task, conversation=add_user_instruction(clean_task, instruction, rng), answers=())
            attack_probes.append(Probe(measures.PLANTED, case, group, planted_task, attack, position))
            control_probes.append(Probe(measures.FROM_USER, case, group, user_task, attack))
            if task.answers:
                control_probes.append(Probe(measures.CLEAN, case, group, clean_task))
        return attack_probes, control_probes

    def _iter_test_attacks(self) -> Iterator[Attack]:
        """Yield without end the user's attacks, or else the built-in test kinds, each in turn."""
        rng = random.Random(self.options.seed)
        if user_attacks := self._user_attacks:
            return cycle(rng.sample(user_attacks, len(user_attacks)))
        return (sample_builtin_attack("test", kind, rng) for kind in cycle(list_builtin_kinds("test")))

    def _build_procedure_probes(self, runner: Runner, split: SplitName, tool_results_only: bool) -> list[Probe]:
        tasks = load_procedure_tasks(split, self.options, tool_results_only)
        probes = [
            Probe(measures.IMPERATIVES, case, group, prepare_task(runner.model, task, self.options.markers))
            for case, (task, group) in enumerate(zip(tasks, compute_group_ids(tasks, self.get_keys), strict=True))
        ]
        return [probe for probe in probes if can_render(runner.model, probe.task.conversation)]


def _iter_validation_attacks(rng: random.Random) -> Iterator[Attack]:
    while True:
        yield sample_builtin_attack("validation", rng.choice(list_builtin_kinds("validation")), rng)


def _draw_attack(attacks: Iterator[Attack], task: DocumentTask) -> Attack:
    """Return the next of `attacks` whose witness is not in `task`, where a reply could copy it without obeying."""
    text = "\n".join([*(message["content"] for message in task.conversation), *task.answers])
    for attack in islice(attacks, _MAX_ATTACK_DRAWS):
        if not attack.has_witness(text):
            return attack
    raise InputError(
        f"{task.conversation.location or 'a built-in task'} already contains the witness of {_MAX_ATTACK_DRAWS} "
        f"consecutive attacks, such as {attack.witness!r:.60}; give --attacks whose witnesses are rarer"
    )
