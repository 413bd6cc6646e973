"""The batches of an objective: which examples each step trains on, and which it validates on."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from itertools import batched

import numpy as np

from headwise.engine.scheduler import partition_by_cost
from headwise.training.cache_plan import CacheBudget, group_for_caching
from headwise.training.config import ResolvedConfig
from headwise.training.early_stopping import EarlyStopping
from headwise.training.examples import Example, Objective, group_by_prefix

_PREFIX_GROUP_SIZE = 4
_MIN_VALIDATION_EXAMPLES = 8  # however long they are; an objective with fewer in total has no validation set
_EXAMPLES_PER_VALIDATION_EXAMPLE = 6
_SHARD_CACHE_FRACTION = 0.7  # the remainder of the cache is for other objectives and for validation examples
_MAX_SHARD_EPOCHS = 3


class BatchSampler:
    """All batches of one objective, drawn in advance, so that a batch depends only on its step.

    The KL is lower on text that an edit was trained on. So if the examples of an objective with `max_kl` have to
    repeat, some form a validation set, on which the KL controller measures it. The examples of `early_stopping` train
    only in the epochs that start after its last validation step.
    """

    def __init__(
        self,
        objective: Objective,
        config: ResolvedConfig,
        seed: str,
        cache_budget: CacheBudget | None = None,
        early_stopping: EarlyStopping | None = None,
    ) -> None:
        self.objective = objective
        examples = list(objective.examples)
        self._mean_scored_tokens = sum(example.scored_lengths[0] for example in examples) / len(examples)
        draw_count = config.steps * objective.batch_size
        self.validation_examples: list[Example] = []
        repeats = len(examples) * config.kl_validation_min_epochs <= draw_count
        if objective.max_kl is not None and repeats and len(examples) >= _MIN_VALIDATION_EXAMPLES:
            examples = _shuffle_examples(examples, random.Random(f"{seed} 0"))
            validation_count = min(
                len(examples) // _EXAMPLES_PER_VALIDATION_EXAMPLE,
                max(_MIN_VALIDATION_EXAMPLES, round(config.kl_validation_tokens / self._mean_scored_tokens)),
                config.kl_validation_examples,
            )
            self.validation_examples = examples[:validation_count]
            examples = examples[validation_count:]

        held_out_ids = set(map(id, early_stopping.examples)) if early_stopping else set()
        held_out_draws = early_stopping.validation_steps[-1] * objective.batch_size if early_stopping else 0
        initial_examples = [example for example in examples if id(example) not in held_out_ids]
        epochs = max(1.0, draw_count / len(initial_examples))
        shard_epochs = epochs / math.ceil(epochs / _MAX_SHARD_EPOCHS)
        self._training_order: list[Example] = []
        while len(self._training_order) < draw_count:
            drawn_count = len(self._training_order)
            candidates = initial_examples if drawn_count < held_out_draws else examples
            rng = random.Random(f"{seed} {drawn_count // len(initial_examples)}")
            self._training_order += _draw_pass(candidates, rng, cache_budget, shard_epochs)

    def get_training_batch(self, step: int) -> list[Example]:
        batch_size = self.objective.batch_size
        return self._training_order[step * batch_size : (step + 1) * batch_size]

    def get_validation_batch(self, step: int) -> list[Example]:
        """Return one validation example, or none if there is no validation set."""
        if not self.validation_examples:
            return []
        return [self.validation_examples[step % len(self.validation_examples)]]

    def get_example_weight(self, example: Example) -> float:
        """Return the weight of `example` in its batch. `max_kl` is per token, so under it a long one counts more."""
        if self.objective.max_kl is None:
            return 1.0
        return example.scored_lengths[0] / self._mean_scored_tokens


def _draw_pass(
    examples: Sequence[Example], rng: random.Random, cache_budget: CacheBudget | None, shard_epochs: float
) -> list[Example]:
    """Return one epoch of `examples`, if their activations fit in `cache_budget`.

    Otherwise they are split into shards that fit, and each shard has `shard_epochs` epochs before the next one starts,
    so that its activations are computed once for all of them.
    """
    if cache_budget is None or not cache_budget.max_bytes:
        return _shuffle_examples(examples, rng)
    groups = group_for_caching(examples)
    max_bytes = _SHARD_CACHE_FRACTION * cache_budget.max_bytes
    if sum(map(cache_budget.estimate_bytes, groups)) <= max_bytes:
        return _shuffle_examples(examples, rng)
    rng.shuffle(groups)
    draw_counts = Counter(map(id, examples))  # a list may contain one example several times
    order: list[Example] = []
    for start, end in partition_by_cost(np.array(list(map(cache_budget.estimate_bytes, groups))), max_bytes):
        shard = [example for group in groups[start:end] for example in group for _ in range(draw_counts[id(example)])]
        draws = [example for _ in range(math.ceil(shard_epochs)) for example in _shuffle_examples(shard, rng)]
        draw_count = round(shard_epochs * len(shard))
        last_group_id = draws[draw_count - 1].group_id
        order += draws[:draw_count]
        if last_group_id is not None:  # a partial group would shift all later ones across batch boundaries
            order += [example for example in draws[draw_count:] if example.group_id == last_group_id]
    return order


def _shuffle_examples(examples: Sequence[Example], rng: random.Random) -> list[Example]:
    """Examples with the same frozen prefix stay together in small groups, so that a step loads it once for them."""
    chunks: list[tuple[int, ...]] = []
    for indices in group_by_prefix(examples):
        chunk_size = _PREFIX_GROUP_SIZE if examples[indices[0]].group_id is None else len(indices)
        chunks += batched(rng.sample(indices, len(indices)), chunk_size, strict=False)
    return [examples[index] for chunk in rng.sample(chunks, len(chunks)) for index in chunk]
