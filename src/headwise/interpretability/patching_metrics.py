"""The metrics of patching and ablation other than the logit difference, with the interface of `AnswerContrast`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from headwise.edits.hook import Deltas
from headwise.engine.engine import Engine
from headwise.engine.lm_head import LMHead
from headwise.engine.scheduler import Array
from headwise.errors import InputError
from headwise.interpretability.arguments import count_required_arguments
from headwise.interpretability.contrast import AnswerContrast, ScoredRow, TokenIds, encode_answers
from headwise.interpretability.metric import PositionMetric
from headwise.modeling.tokenizer import Prompt, Reply, TokenizerWrapper

METRIC_NAMES = ("logit_difference", "logprob", "probability", "kl")
Metric = Literal["logit_difference", "logprob", "probability", "kl"] | Callable[..., Tensor]


def build_contrast(
    engine: Engine,
    tokens: TokenizerWrapper,
    prompts: Sequence[Prompt],
    toward: Sequence[Sequence[Reply]] | None,
    against: Sequence[Sequence[Reply]] | None,
    metric: str | Callable[..., Tensor] = "logit_difference",
    deltas: Deltas | None = None,
) -> AnswerContrast:
    """`metric` on `prompts`, where `toward` and `against` hold a list of answers for each prompt.

    Only "logit_difference" reads `against`. "kl" and a callable read no answers; the reference of "kl" is the
    prediction for `prompts` under the edit `deltas`.
    """
    if not callable(metric) and metric not in METRIC_NAMES:
        raise InputError(f"metric must be a callable or one of {', '.join(METRIC_NAMES)}, not {metric!r:.60}")
    if not prompts:
        raise InputError("there are no prompts")
    lm_head = engine.lm_head
    empty_lists: list[list] = [[] for _ in prompts]
    if callable(metric):
        return _CallableMetric(lm_head, tokens.encode(prompts), empty_lists, empty_lists, None, function=metric)
    if metric == "kl":
        sequences = tokens.encode(prompts)
        layers = range(engine.architecture.n_layers)
        with torch.inference_mode(False):
            states = engine.compute_hidden_states(sequences, [1] * len(sequences), layers, deltas=deltas)
        return _KLDivergence(
            lm_head, sequences, empty_lists, empty_lists, None, reference_head=lm_head, reference_states=states
        )
    if toward is None:
        raise InputError(f'metric="{metric}" needs the correct answers, `toward`')
    if metric == "logit_difference":
        return AnswerContrast.from_prompts(lm_head, tokens, prompts, toward, against)
    sequences, answer_ids = encode_answers(tokens, prompts, toward)
    unique_answers = [list(dict.fromkeys(answers)) for answers in answer_ids]
    metric_class = _AnswerLogprob if metric == "logprob" else _AnswerProbability
    return metric_class(lm_head, sequences, empty_lists, unique_answers, None, [list(texts) for texts in toward])


class _AnswerLogprob(AnswerContrast):
    """The mean log-probability of the `toward` answers, each summed over all its tokens."""

    metric_name = "log-probability"

    @cached_property
    def metric(self) -> PositionMetric:
        return replace(super().metric, subtract_mean_logit=False)


class _LogitsMetric(AnswerContrast, ABC):
    """A metric that needs all logits of each row. By default a prompt has one row, which ends with the prompt."""

    def score_rows(self, hidden_states: Tensor, row_indices: Array) -> Tensor:
        chunk_size = self.lm_head.max_chunk_rows
        values = []
        for start in range(0, len(row_indices), chunk_size):
            logits = self.lm_head.compute_logits(hidden_states[start : start + chunk_size]).float()
            values.append(self._score_logits(logits, row_indices[start : start + chunk_size]))
        return torch.cat(values)

    @abstractmethod
    def _score_logits(self, logits: Tensor, row_indices: Array) -> Tensor:
        """The values [batch] of `row_indices`, from `logits` [batch, vocabulary]."""

    @cached_property
    def _rows(self) -> list[ScoredRow]:
        return [ScoredRow(prompt_index, (), {}, 0.0) for prompt_index in range(len(self.sequences))]


class _AnswerProbability(_LogitsMetric):
    """The mean probability of the `toward` answers.

    Answers that differ only in their last token form a group, whose log-probability is the sum of its rows' values.
    A row's value is the log of the weighted sum of its tokens' probabilities.
    """

    metric_name = "probability"

    def reduce_rows(self, values: Tensor) -> Tensor:
        return self._sum_groups(self._sum_group_rows(values).exp())

    def reduce_changes(self, baseline: Tensor, changes: Tensor, is_estimate: bool) -> Tensor:
        baseline_logprobs = self._sum_group_rows(baseline)[:, None, None]
        logprob_changes = self._sum_group_rows(changes)
        if is_estimate:
            return self._sum_groups(baseline_logprobs.exp() * logprob_changes)
        return self._sum_groups((baseline_logprobs + logprob_changes).exp() - baseline_logprobs.exp())

    def _score_logits(self, logits: Tensor, row_indices: Array) -> Tensor:
        token_ids, weights = self.metric.padded_weights
        logprobs = logits.log_softmax(-1).gather(1, token_ids[row_indices])
        return (logprobs + weights[row_indices].log()).logsumexp(-1)

    @cached_property
    def _groups(self) -> list[list[ScoredRow]]:
        groups = []
        for prompt_index, answers in enumerate(self.toward):
            last_tokens: dict[TokenIds, dict[int, float]] = {}
            for answer in answers:
                last_tokens.setdefault(answer[:-1], {})[answer[-1]] = 1 / len(answers)
            for prefix, token_weights in last_tokens.items():
                rows = [ScoredRow(prompt_index, prefix[:i], {token_id: 1.0}, 1.0) for i, token_id in enumerate(prefix)]
                groups.append([*rows, ScoredRow(prompt_index, prefix, token_weights, sum(token_weights.values()))])
        return groups

    @cached_property
    def _rows(self) -> list[ScoredRow]:
        return [row for group in self._groups for row in group]

    def _sum_group_rows(self, values: Tensor) -> Tensor:
        """Sum `values` [row, ...] to [group, ...]."""
        indices = torch.repeat_interleave(torch.tensor([len(group) for group in self._groups], device=values.device))
        return values.new_zeros(len(self._groups), *values.shape[1:]).index_add(0, indices, values)

    def _sum_groups(self, values: Tensor) -> Tensor:
        """Sum `values` [group, ...] to [prompt, ...]."""
        indices = torch.tensor([group[0].prompt_index for group in self._groups], device=values.device)
        return values.new_zeros(len(self.sequences), *values.shape[1:]).index_add(0, indices, values)


@dataclass(frozen=True, eq=False, kw_only=True)
class _KLDivergence(_LogitsMetric):
    """KL(reference ‖ prediction) for the token after each prompt, in nats."""

    reference_head: LMHead
    reference_states: Tensor  # [prompt, hidden size]: the last block's output, since logits would take more memory

    metric_name = "KL divergence"
    supports_estimates = False  # its gradient is zero at the reference

    def select_prompts(self, prompt_indices: Sequence[int]) -> Self:
        reference_states = self.reference_states[list(prompt_indices)]
        return replace(super().select_prompts(prompt_indices), reference_states=reference_states)

    def _score_logits(self, logits: Tensor, row_indices: Array) -> Tensor:
        unique_rows, inverse = np.unique(row_indices, return_inverse=True)
        reference_logits = self.reference_head.compute_logits(self.reference_states[unique_rows.tolist()])
        reference_logprobs = reference_logits.to(logits).log_softmax(-1)
        return (reference_logprobs.exp()[inverse] * (reference_logprobs[inverse] - logits.log_softmax(-1))).sum(-1)


@dataclass(frozen=True, eq=False, kw_only=True)
class _CallableMetric(_LogitsMetric):
    """`function(logits)` or `function(logits, prompt_index)`, for one prompt's next-token logits [1, vocabulary].

    Batches mix prompts and patches in any order, so a function of a batch could match rows with the wrong answers.
    """

    function: Callable[..., Tensor]
    original_indices: Sequence[int] | None = None  # of each prompt, before `select_prompts`

    metric_name = "metric"

    def select_prompts(self, prompt_indices: Sequence[int]) -> Self:
        original_indices = [self._get_original_index(index) for index in prompt_indices]
        return replace(super().select_prompts(prompt_indices), original_indices=original_indices)

    def _score_logits(self, logits: Tensor, row_indices: Array) -> Tensor:
        takes_index = count_required_arguments(self.function) > 1
        values = []
        for row_logits, row_index in zip(logits.split(1), row_indices.tolist(), strict=True):
            arguments = (row_logits, self._get_original_index(row_index)) if takes_index else (row_logits,)
            try:
                value = self.function(*arguments)
            except IndexError as error:
                raise InputError(
                    f"metric raised IndexError ({error}); it gets one prompt's logits {list(row_logits.shape)}, "
                    "which have no position axis"
                ) from error
            if isinstance(value, float):
                value = torch.tensor(value)
            if not isinstance(value, Tensor) or value.numel() != 1:
                actual = f"the shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
                raise InputError(
                    f"metric gets one prompt's logits [1, vocabulary] and must return a tensor of one value, not "
                    f"{actual}; to use each prompt's own answer, define it as metric(logits, prompt_index)"
                )
            if logits.requires_grad and not value.requires_grad:
                raise InputError("top needs a differentiable metric; omit top to measure every head")
            values.append(value.reshape(()).to(logits))
        return torch.stack(values)

    def _get_original_index(self, index: int) -> int:
        return index if self.original_indices is None else self.original_indices[index]
