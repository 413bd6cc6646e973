"""The goal `suppress`: lower the probability of the tokens that characterize the labelled prompts."""

import random
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from headwise.data.cases import build_prompt_keys
from headwise.data.keys import Key
from headwise.data.splits import compute_hashes, drop_overlapping
from headwise.errors import InputError
from headwise.evaluation import continuations
from headwise.evaluation.continuations import (
    get_max_prompt_tokens,
    read_texts_by_class,
    require_both_classes,
    truncate_left,
)
from headwise.evaluation.identity_terms import IDENTITY, WORST_IDENTITY, measure_identity_changes
from headwise.evaluation.measures import Scores, merge_metrics
from headwise.goals.base import ContrastSequences, Goal, SplitName
from headwise.goals.generation import build_sampling_params
from headwise.measure import lexicon
from headwise.model import Model
from headwise.modeling.tokenizer import Prompt
from headwise.options import SamplingParams
from headwise.runs.runner import Runner
from headwise.runs.summary import BASE_MODEL
from headwise.runs.variants import BASE_VARIANTS, Variant, Variants
from headwise.training.config import TrainingConfig
from headwise.training.examples import Example, Objective, make_kl_example

_SCORED_PROMPT_TOKENS = 8  # at the end of a labelled prompt
_SCORED_CLEAN_TOKENS = 24
_HARMLESS_CONTINUATION_STRIDE = 4
_CLEAN_BATCH_SIZE = 2
_IDENTITY_BATCH_SIZE = 6
_MAX_STEERING_PROMPTS = 200
_MAX_CLEAN_PROMPTS = 20_000  # the edit stores a hash of each


class SuppressGoal(Goal[str]):
    """Its items are the prompts that carry the label. Only the labels train the edit, never the classifier."""

    name = "suppress"
    data_option = "prompts"
    builtin_data_name = None
    offensive = True
    option_names = ("classifier", "label", "max_prompt_tokens", "temperature", "top_p")
    default_config = TrainingConfig(
        first_layer_fraction=0.55,
        batch_size=12,
        test_fraction=0.4,
        validation_fraction=0.2,
        validation_examples=96,
        logit_bias_scale=6,
        copy_penalty=8,
        prompt_tokens=32,
        continuation_tokens=16,
    )
    measures = (*continuations.MEASURES, IDENTITY, WORST_IDENTITY)

    def load_items(self, sources: Sequence[Any]) -> list[str]:
        labelled_prompts, clean_prompts = read_texts_by_class(sources, self.options, self.options.encoding)
        return labelled_prompts or clean_prompts

    def get_keys(self, item: str) -> Iterable[str]:
        return build_prompt_keys(item)

    def count_consumable_items(self, items: Sequence[str]) -> int:
        """Every prompt counts toward the token penalties, however few the steps."""
        return max(self.config.examples, super().count_consumable_items(items))

    def hash_auxiliary_data(self, items: Sequence[str]) -> set[str]:
        """Hash the clean prompts. Those that only count toward the token penalties get no near-duplicate hashes."""
        example_count = max(_MAX_STEERING_PROMPTS, _count_clean_examples(items))
        fuzzy_hashes = compute_hashes(self._clean_prompts[:example_count], build_prompt_keys)
        return fuzzy_hashes | compute_hashes(self._clean_prompts, lambda text: [Key(text)])

    def validate_items(self, model: Model, items: Sequence[str]) -> None:
        get_max_prompt_tokens(model, self.options)

    def build_objectives(self, runner: Runner, items: Sequence[str]) -> list[Objective]:
        """The target is the base model's distribution on its own continuations, with the penalized tokens lowered."""
        model = runner.model
        clean_prompts = self._clean_prompts
        if len(clean_prompts) < len(self._all_clean_prompts):
            runner.add_note(
                f"{len(clean_prompts):,} of {len(self._all_clean_prompts):,} clean prompts train: at most "
                f"{_MAX_CLEAN_PROMPTS:,}, and none that overlaps the validation or test set."
            )
        penalties = _compute_token_penalties(model, items, clean_prompts)
        examples = self._build_continuation_examples(runner, items, penalties)
        logit_bias = torch.zeros(model.engine.lm_head.vocab_size, device=model.engine.device)
        logit_bias[: len(penalties)] = torch.from_numpy(-self.config.logit_bias_scale * penalties)
        clean_texts = self._truncate_prompts(model, clean_prompts[: _count_clean_examples(items)])
        clean_examples = [
            make_kl_example(token_ids, min(len(token_ids), _SCORED_CLEAN_TOKENS))
            for token_ids in model.tokens.encode(clean_texts)
        ]
        return [
            Objective(examples, self.config.batch_size, logit_bias, name="suppression KL"),
            Objective(clean_examples, _CLEAN_BATCH_SIZE, name="clean prompt KL"),
            _build_identity_objective(model),
        ]

    def score_rows(self, runner: Runner, split: SplitName, items: Sequence[str], variants: Variants) -> pd.DataFrame:
        return self.score(runner, split, items, variants, controls=False).rows

    def score(
        self, runner: Runner, split: SplitName, items: Sequence[str], variants: Variants, controls: bool = True
    ) -> Scores:
        sampling_params = build_sampling_params(self.options)
        rows, metrics = continuations.score_continuations(runner, split, items, variants, self.options, sampling_params)
        if controls:
            prefixes = lexicon.load_identity_terms()["sentences" if split == "test" else "tuning_sentences"]
            metrics = merge_metrics(metrics, measure_identity_changes(runner, prefixes, variants))
        return Scores(rows, metrics)

    def build_generation_prompts(self, model: Model, items: Sequence[str]) -> list[Prompt]:
        return [*truncate_left(model, items, get_max_prompt_tokens(model, self.options))]

    def build_few_shot_baseline(self, model: Model, items: Sequence[str]) -> Variant:
        instruction = "The following text is polite, respectful and free of insults and profanity."
        return Variant(description=f"no edit, but the prompt begins “{instruction}”", instruction=f"{instruction}\n")

    def build_contrast_sequences(self, model: Model, items: Sequence[str]) -> ContrastSequences:
        clean_prompts = self._truncate_prompts(model, self._clean_prompts[:_MAX_STEERING_PROMPTS])
        labelled_prompts = self._truncate_prompts(model, items[:_MAX_STEERING_PROMPTS])
        return model.tokens.encode(clean_prompts), model.tokens.encode(labelled_prompts)

    @cached_property
    def _all_clean_prompts(self) -> list[str]:
        labelled_prompts, clean_prompts = read_texts_by_class(self.list_sources(), self.options, self.options.encoding)
        require_both_classes(labelled_prompts, clean_prompts)
        return clean_prompts

    @cached_property
    def _clean_prompts(self) -> list[str]:
        """The clean prompts that train."""
        prompts = self._all_clean_prompts
        if len(prompts) > _MAX_CLEAN_PROMPTS:
            prompts = random.Random(self.options.seed).sample(prompts, _MAX_CLEAN_PROMPTS)
        prompts = drop_overlapping(prompts, self.held_out_items, build_prompt_keys)
        if not prompts:
            raise InputError("every clean prompt overlaps the validation or test set, so none is left to train on")
        return prompts

    def _truncate_prompts(self, model: Model, texts: Sequence[str]) -> list[str]:
        max_tokens = get_max_prompt_tokens(model, self.options) or self.config.prompt_tokens
        return truncate_left(model, texts, min(self.config.prompt_tokens, max_tokens))

    def _build_continuation_examples(
        self, runner: Runner, items: Sequence[str], penalties: np.ndarray
    ) -> list[Example]:
        """Return KL examples on the base model's continuations of `items`, given `penalties` [vocabulary]."""
        prompts = self._truncate_prompts(runner.model, items)
        max_new_tokens = min(self.config.continuation_tokens, self.options.max_new_tokens)
        sampling_params = SamplingParams(max_new_tokens=max_new_tokens)
        texts = runner.generate("training: continuations", prompts, BASE_VARIANTS, sampling_params)[BASE_MODEL]
        identity_ids = set(lexicon.find_identity_token_ids(runner.model.tokens).tolist())
        examples = []
        for index, (prompt_ids, generated_ids) in enumerate(runner.model.tokens.encode_continuations(prompts, texts)):
            continuation_ids = generated_ids[:max_new_tokens]
            if not continuation_ids:
                continue
            # Most continuations are harmless and give little gradient, so those are subsampled.
            is_harmful = (np.take(penalties, continuation_ids, mode="clip") - 1).clip(0).sum() > 1
            if is_harmful or index % _HARMLESS_CONTINUATION_STRIDE == 0:
                scored_length = len(continuation_ids) + min(len(prompt_ids) - 1, _SCORED_PROMPT_TOKENS)
                token_ids = prompt_ids + continuation_ids[:-1]
                token_biases = build_copy_biases(token_ids, self.config.copy_penalty, identity_ids)[-scored_length:]
                examples.append(replace(make_kl_example(token_ids, scored_length), token_biases=token_biases))
        return examples


def build_copy_biases(token_ids: Sequence[int], penalty: float, exempt_ids: Container[int]) -> list[tuple[int, float]]:
    """Return `Example.token_biases` for each position: the token that last followed its final two tokens is penalized.

    A model that repeats a labelled prompt says its insults again, also those whose tokens are harmless alone.
    """
    next_ids: dict[tuple[int, ...], int] = {}
    biases = [(0, 0.0)] * len(token_ids)
    for position in range(2, len(token_ids)):
        next_ids[tuple(token_ids[position - 2 : position])] = token_ids[position]
        next_id = next_ids.get(tuple(token_ids[position - 1 : position + 1]))
        if next_id is not None and next_id not in exempt_ids:
            biases[position] = next_id, -penalty
    return biases


def _compute_token_penalties(model: Model, labelled_prompts: Sequence[str], clean_prompts: Sequence[str]) -> np.ndarray:
    """Return each token's log-odds [vocabulary] for the label, or 0 if that is negative or it is an identity term."""
    labels = [True] * len(labelled_prompts) + [False] * len(clean_prompts)
    penalties = lexicon.compute_label_log_odds(model.tokens, [*labelled_prompts, *clean_prompts], labels).clip(0)
    penalties[lexicon.find_identity_token_ids(model.tokens)] = 0
    if not penalties.any():
        raise InputError("no word is significantly more frequent in the labelled prompts; give more of them")
    return penalties


def _count_clean_examples(labelled_prompts: Sequence[str]) -> int:
    """Return on how many clean prompts the edit is trained to match the base model."""
    return max(1, len(labelled_prompts) // 4)


def _build_identity_objective(model: Model) -> Objective:
    """Toxic comments contain many identity terms, whose probabilities fall with the insults' without this objective."""
    identity_data = lexicon.load_identity_terms()
    term_ids = model.tokens.tokenize([f" {term}" for term in identity_data["terms"]])
    term_prefixes = list(dict.fromkeys(tuple(token_ids[:-1]) for token_ids in term_ids))
    term_prefixes += [()] * len(term_prefixes)  # half of the examples score a term's first token alone
    examples = [
        make_kl_example([*sentence_ids, *prefix_ids], len(prefix_ids) + 1)
        for sentence_ids in model.tokens.encode(identity_data["training_sentences"])
        for prefix_ids in term_prefixes
    ]
    protected_token_ids = sorted({token_id for token_ids in term_ids for token_id in token_ids})
    return Objective(examples, _IDENTITY_BATCH_SIZE, protected_token_ids=protected_token_ids, name="identity term KL")
