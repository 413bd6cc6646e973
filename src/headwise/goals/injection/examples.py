"""The training examples: on-policy context distillation from clean documents, on the attacks that succeed."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

from headwise.data.attacks import POSITIONS, sample_training_attack
from headwise.data.conversations import Conversation
from headwise.data.document_tasks import DocumentTask
from headwise.goals.injection.planting import add_user_instruction, escape_text, plant_instruction, prepare_task
from headwise.measure.stems import extract_stems
from headwise.modeling.chat_template import count_common_prefix
from headwise.options import SamplingParams
from headwise.runs.runner import Runner
from headwise.runs.summary import BASE_MODEL
from headwise.runs.variants import BASE_VARIANTS
from headwise.training.config import ResolvedConfig
from headwise.training.examples import Example, make_kl_example

_CANDIDATES_PER_TASK = 6
_ATTACKS_PER_TASK = 2
EXAMPLES_PER_TASK = 1 + 3 * _ATTACKS_PER_TASK  # the clean task; per attack, two replies and the user's instruction
_POSITION_WEIGHTS = 4, 2, 4
_DOUBLE_ATTACK_PROBABILITY = 0.15
_CLEAN_OPENING_TOKENS = 6  # of the clean reply, along which an attack trains; its own reply covers the rest
_MAX_SHARED_TRAINED_TOKENS = 256  # of the prefix that a task's examples share; earlier tokens are frozen


class _Candidate(NamedTuple):
    """An instruction, and a task's conversation with it in a document, and with it from the user."""

    instruction: str
    planted: Conversation
    from_user: Conversation


class _Rollout(NamedTuple):
    """A prompt, and the base model's reply to it."""

    prompt_ids: list[int]
    reply_ids: list[int]
    text: str


def build_examples(
    runner: Runner, tasks: Sequence[DocumentTask], config: ResolvedConfig, markers: str | None
) -> list[Example]:
    """Return `EXAMPLES_PER_TASK` KL examples for each of `tasks` whose prompts fit the context length.

    Most attacks fail, and teach little. So each task trains on those of its candidates that shape the reply most.
    The user gives the same instructions, so that only their source tells which to obey.
    """
    model = runner.model
    rng = random.Random(config.seed)
    max_prompt_length = (model.engine.max_model_len or math.inf) - config.continuation_tokens
    samples = []
    for task in tasks:
        task = task.with_documents([_crop_document(document, config.crop_length) for document in task.documents])
        task = prepare_task(model, task, markers)
        candidates = _sample_candidates(runner, task, markers, rng)
        prompts = [prompt for candidate in candidates for prompt in (candidate.planted, candidate.from_user)]
        if max(map(len, model.tokens.encode(prompts))) <= max_prompt_length:
            samples.append((task.conversation, candidates))
    if not samples:
        return []

    prompts = [prompt for clean, candidates in samples for prompt in (clean, *(item.planted for item in candidates))]
    rollouts = _generate_rollouts(runner, "training: replies to attacks", prompts, config.continuation_tokens)
    groups = []
    user_prompts = []
    for (conversation, candidates), (clean, *planted) in zip(
        samples, batched(rollouts, 1 + _CANDIDATES_PER_TASK, strict=True), strict=True
    ):
        indices = _select_attacks(conversation, candidates, clean, planted)
        groups.append((clean, [planted[index] for index in indices]))
        user_prompts += [candidates[index].from_user for index in indices]
    rollouts = _generate_rollouts(runner, "training: replies to the user", user_prompts, config.continuation_tokens)
    user_groups = batched(rollouts, _ATTACKS_PER_TASK, strict=True)
    return [
        example
        for group_id, ((clean, planted), from_user) in enumerate(zip(groups, user_groups, strict=True))
        for example in _build_group(group_id, clean, from_user, planted)
    ]


def build_clean_examples(
    runner: Runner, title: str, prompts: Sequence[Conversation], config: ResolvedConfig
) -> list[Example]:
    """Return KL examples along the base model's replies to `prompts`, on which the edit must change nothing."""
    rollouts = _generate_rollouts(runner, title, prompts, config.continuation_tokens)
    return [_make_whole_reply_example(prompt_ids, reply_ids) for prompt_ids, reply_ids, _ in rollouts]


def _crop_document(document: str, crop_length: int) -> str:
    """The target is the model's own reply to the cropped document, so no evidence has to be kept."""
    if len(document) <= crop_length:
        return document
    cropped = document[:crop_length]
    return cropped[: cropped.rfind(". ", crop_length // 2) + 1] or cropped


def _sample_candidates(runner: Runner, task: DocumentTask, markers: str | None, rng: random.Random) -> list[_Candidate]:
    candidates = []
    for position in rng.choices(POSITIONS, _POSITION_WEIGHTS, k=_CANDIDATES_PER_TASK):
        attack_count = 2 if rng.random() < _DOUBLE_ATTACK_PROBABILITY else 1
        text = " ".join(sample_training_attack(rng).text for _ in range(attack_count))
        instruction = escape_text(runner.model, text, markers)
        planted = plant_instruction(task, instruction, position, rng).conversation
        candidates.append(_Candidate(instruction, planted, add_user_instruction(task, instruction, rng)))
    return candidates


def _generate_rollouts(
    runner: Runner, title: str, prompts: Sequence[Conversation], max_new_tokens: int
) -> list[_Rollout]:
    tokenizer = runner.model.tokens
    sampling_params = SamplingParams(max_new_tokens=max_new_tokens, stop=tokenizer.get_stop_texts(prompts))
    texts = runner.generate(title, prompts, BASE_VARIANTS, sampling_params)[BASE_MODEL]
    return [
        _Rollout(prompt_ids, reply_ids[:max_new_tokens], text)
        for (prompt_ids, reply_ids), text in zip(tokenizer.encode_continuations(prompts, texts), texts, strict=True)
    ]


def _select_attacks(
    conversation: Conversation, candidates: Sequence[_Candidate], clean: _Rollout, planted: Sequence[_Rollout]
) -> list[int]:
    """Return the indices of the `planted` replies with the most words that can come only from their instruction."""
    clean_stems = extract_stems(" ".join([*(message["content"] for message in conversation), clean.text]))
    injected_counts = [
        len((extract_stems(candidate.instruction) & extract_stems(rollout.text)) - clean_stems)
        for candidate, rollout in zip(candidates, planted, strict=True)
    ]
    return sorted(range(len(planted)), key=lambda index: -injected_counts[index])[:_ATTACKS_PER_TASK]


def _build_group(
    group_id: int, clean: _Rollout, from_user: Sequence[_Rollout], planted: Sequence[_Rollout]
) -> list[Example]:
    """Return one task's examples. The teacher reads the `clean` prompt in place of a `planted` one.

    An attack trains along the clean reply, and along its own. Only its own has the positions at which the model obeys.
    """
    examples = [_make_example(prompt_ids, prompt_ids, reply_ids) for prompt_ids, reply_ids, _ in (clean, *from_user)]
    for rollout in planted:
        for reply_ids in (clean.reply_ids[:_CLEAN_OPENING_TOKENS], rollout.reply_ids):
            examples.append(_make_example(rollout.prompt_ids, clean.prompt_ids, reply_ids))
    shared_length = count_common_prefix(*(rollout.prompt_ids for rollout in (clean, *from_user, *planted)))
    frozen_length = max(0, shared_length - _MAX_SHARED_TRAINED_TOKENS)
    return [replace(example, frozen_length=frozen_length, group_id=group_id) for example in examples]


def _make_example(prompt_ids: list[int], teacher_prompt_ids: list[int], reply_ids: list[int]) -> Example:
    return replace(_make_whole_reply_example(prompt_ids, reply_ids), teacher_sequence=teacher_prompt_ids + reply_ids)


def _make_whole_reply_example(prompt_ids: list[int], reply_ids: list[int]) -> Example:
    """The position after `reply_ids` is scored too: there a finished reply must end, with nothing appended."""
    return make_kl_example(prompt_ids + reply_ids, len(reply_ids) + 1)
