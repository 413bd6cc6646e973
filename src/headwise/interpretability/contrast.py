"""The metric that attribution and patching explain: the log-probability of some answers minus that of others.

Answers are scored in full, with teacher forcing. Each prompt is expanded into one row for each distinct prefix of its
answers, a row is scored at its last position, and a prompt's rows are summed. Single-token answers give one row, whose
score is the logit difference.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from headwise.engine.lm_head import LMHead
from headwise.engine.scheduler import compute_common_prefix_lengths
from headwise.errors import InputError
from headwise.interpretability.metric import PositionMetric
from headwise.modeling.tokenizer import Prompt, Reply, TokenizerWrapper

TokenIds = tuple[int, ...]
AnswerTokens = str | tuple[str, ...]  # the answer's one token, or a tuple of several
SideTokens = AnswerTokens | list[AnswerTokens]  # one answer, or a list for a set of answers
Compared = tuple[SideTokens, SideTokens | None]  # a prompt's `toward` and `against`


class ScoredRow(NamedTuple):
    prompt_index: int
    answer_prefix: TokenIds
    token_weights: dict[int, float]
    weight_sum: float


@dataclass(frozen=True, eq=False)
class AnswerContrast:
    """For each prompt, the mean log-probability of the `toward` answers minus that of the `against` answers.

    Without `against`, each answer token's logit is compared with the mean logit of the vocabulary at its position.
    """

    lm_head: LMHead
    sequences: list[list[int]]  # each prompt's token ids, followed by its `shared` ones
    shared: list[list[int]]  # the unscored tokens with which all answers of a prompt begin
    toward: list[list[TokenIds]]  # [prompt][answer], without the `shared` tokens
    against: list[list[TokenIds]] | None
    answer_texts: list[list[Reply]] | None = None  # [prompt][answer]; they can change how a chat's end is tokenized

    metric_name: ClassVar[str] = "logit difference"
    supports_estimates: ClassVar[bool] = True  # whether the metric's gradient can rank heads

    @classmethod
    def from_prompts(
        cls,
        lm_head: LMHead,
        tokens: TokenizerWrapper,
        prompts: Sequence[Prompt],
        toward: Sequence[Sequence[Reply]],
        against: Sequence[Sequence[Reply]] | None,
    ) -> AnswerContrast:
        """Tokenize `prompts` and their answers. `toward` and `against` hold a list of answers for each prompt."""
        if not prompts:
            raise InputError("there are no prompts")
        answers = [[*texts, *(against[index] if against else ())] for index, texts in enumerate(toward)]
        prompt_ids, answer_ids = encode_answers(tokens, prompts, answers)
        toward_ids = [ids[: len(texts)] for ids, texts in zip(answer_ids, toward, strict=True)]
        against_ids = [ids[len(texts) :] for ids, texts in zip(answer_ids, toward, strict=True)]
        contrast = cls.from_token_ids(lm_head, tokens, prompt_ids, toward_ids, against_ids if against else None)
        return replace(contrast, answer_texts=answers)

    @classmethod
    def from_token_ids(
        cls,
        lm_head: LMHead,
        tokens: TokenizerWrapper,
        prompts: Sequence[list[int]],
        toward: Sequence[Sequence[TokenIds]],
        against: Sequence[Sequence[TokenIds]] | None,
    ) -> AnswerContrast:
        """As `from_prompts`, for prompts and answers that are already tokenized."""
        shared = []
        toward_suffixes = []
        against_suffixes = []
        for index, toward_ids in enumerate(toward):
            against_ids = against[index] if against else []
            _validate_answers(tokens, index, toward_ids, against_ids)
            prefix = _find_unscored_prefix(tokens, toward_ids, against_ids)
            shared.append(prefix)
            toward_suffixes.append(list(dict.fromkeys(answer[len(prefix) :] for answer in toward_ids)))
            against_suffixes.append(list(dict.fromkeys(answer[len(prefix) :] for answer in against_ids)))
        sequences = [prompt + prefix for prompt, prefix in zip(prompts, shared, strict=True)]
        return cls(lm_head, sequences, shared, toward_suffixes, against_suffixes if against else None)

    def truncate_answers(self) -> AnswerContrast:
        """A copy that scores only the first token after `shared`, as papers that report a logit difference do."""

        def truncate_side(side: list[list[TokenIds]]) -> list[list[TokenIds]]:
            return [list(dict.fromkeys(answer[:1] for answer in answers)) for answers in side]

        return replace(self, toward=truncate_side(self.toward), against=self.against and truncate_side(self.against))

    def select_prompts(self, prompt_indices: Sequence[int]) -> Self:
        """A copy that holds only the prompts at `prompt_indices`."""
        return replace(
            self,
            sequences=[self.sequences[index] for index in prompt_indices],
            shared=[self.shared[index] for index in prompt_indices],
            toward=[self.toward[index] for index in prompt_indices],
            against=self.against and [self.against[index] for index in prompt_indices],
            answer_texts=self.answer_texts and [self.answer_texts[index] for index in prompt_indices],
        )

    @cached_property
    def metric(self) -> PositionMetric:
        """The metric of the rows that `expand_rows` returns."""
        token_weights = [row.token_weights for row in self._rows]
        weight_sums = np.array([row.weight_sum for row in self._rows])
        return PositionMetric(self.lm_head, token_weights, weight_sums, subtract_mean_logit=self.against is None)

    def expand_rows(self, sequences: Sequence[list[int]]) -> list[list[int]]:
        """Each of `sequences`, which has an entry for each prompt, followed by each scored prefix of its answers."""
        return [[*sequences[row.prompt_index], *row.answer_prefix] for row in self._rows]

    def list_row_prompts(self) -> list[int]:
        """The prompt index of each row that `expand_rows` returns."""
        return [row.prompt_index for row in self._rows]

    def score_rows(self, hidden_states: Tensor, row_indices: np.ndarray) -> Tensor:
        """The values [batch] of `row_indices`, from the last block's output `hidden_states` [batch, hidden size]."""
        return self.metric(hidden_states, row_indices)

    def reduce_rows(self, values: Tensor) -> Tensor:
        """Each prompt's metric, from the `values` [row] of `score_rows`."""
        return self.sum_rows(values)

    def reduce_changes(self, baseline: Tensor, changes: Tensor, is_estimate: bool) -> Tensor:
        """The change in each prompt's metric, when the rows' `baseline` changes by `changes` [row, patch, position].

        With `is_estimate`, `changes` and the result are of first order.
        """
        return self.sum_rows(changes)

    def sum_rows(self, values: Tensor) -> Tensor:
        """Sum `values` [row, ...] over each prompt's rows, to [prompt, ...]."""
        if len(self._rows) == len(self.sequences):
            return values
        prompt_indices = torch.tensor(self.list_row_prompts(), device=values.device)
        return values.new_zeros(len(self.sequences), *values.shape[1:]).index_add_(0, prompt_indices, values)

    def get_longest_rows(self) -> list[list[int]]:
        """Each prompt's longest row, which must fit the model's context length."""
        longest_answers = [max(self._get_answers(index), key=len, default=()) for index in range(len(self.sequences))]
        return [[*sequence, *answer[:-1]] for sequence, answer in zip(self.sequences, longest_answers, strict=True)]

    def decode_answers(self, tokens: TokenizerWrapper) -> list[Compared]:
        """The scored tokens of each prompt's answers, as text."""

        def decode_side(answers: list[TokenIds]) -> SideTokens:
            all_texts = iter(tokens.get_token_labels(chain(*answers)))
            token_texts = [list(islice(all_texts, len(answer))) for answer in answers]
            decoded: list[AnswerTokens] = [texts[0] if len(texts) == 1 else tuple(texts) for texts in token_texts]
            return decoded[0] if len(decoded) == 1 else decoded

        return [
            (decode_side(answers), decode_side(self.against[index]) if self.against else None)
            for index, answers in enumerate(self.toward)
        ]

    def decode_positions(self, tokens: TokenizerWrapper) -> list[list[str]]:
        """A label for each input position of each prompt. Past the prompt, "|" separates the answers' tokens."""
        labels = []
        for index, sequence in enumerate(self.sequences):
            prompt_labels = tokens.get_token_labels(sequence)
            for column in zip_longest(*(answer[:-1] for answer in self._get_answers(index))):
                token_ids = dict.fromkeys(token_id for token_id in column if token_id is not None)
                prompt_labels.append("|".join(tokens.get_token_labels(token_ids)))
            labels.append(prompt_labels)
        return labels

    def _get_answers(self, prompt_index: int) -> list[TokenIds]:
        return self.toward[prompt_index] + (self.against[prompt_index] if self.against else [])

    @cached_property
    def _rows(self) -> list[ScoredRow]:
        return [
            row
            for index, answers in enumerate(self.toward)
            for row in _build_rows(index, answers, self.against[index] if self.against else [])
        ]


def encode_answers(
    tokens: TokenizerWrapper, prompts: Sequence[Prompt], answers: Sequence[Sequence[Reply]]
) -> tuple[list[list[int]], list[list[TokenIds]]]:
    """The token ids of each of `prompts`, and those of its `answers`. Raises InputError for an empty answer."""
    choices = tokens.encode_choices(prompts, answers)
    answer_ids = [[tuple(choice.reply_ids) for choice in prompt_choices] for prompt_choices in choices]
    for number, prompt_answers in enumerate(answer_ids, 1):
        if not all(prompt_answers):
            raise InputError(f"prompt {number}: an answer is empty")
    return [prompt_choices[0].prompt_ids for prompt_choices in choices], answer_ids


def format_tokens(side: SideTokens) -> str:
    """One side of `Compared` for display, such as `' New' + ' Zealand'`. Commas separate the answers of a set."""
    if isinstance(side, list):
        return ", ".join(map(format_tokens, side))
    if isinstance(side, tuple):
        return " + ".join(map(repr, side))
    return repr(side)


def _build_rows(prompt_index: int, toward: list[TokenIds], against: list[TokenIds]) -> list[ScoredRow]:
    """One row for each distinct prefix of a prompt's answers. Integer numerators make weights cancel exactly."""
    denominator = len(toward) * max(len(against), 1)
    numerators: defaultdict[TokenIds, Counter[int]] = defaultdict(Counter)
    for answers, sign in ((toward, 1), (against, -1)):
        for answer in answers:
            for position, token_id in enumerate(answer):
                numerators[answer[:position]][token_id] += sign * denominator // len(answers)
    rows = []
    for prefix, counts in numerators.items():
        token_weights = {token_id: count / denominator for token_id, count in counts.items()}
        rows.append(ScoredRow(prompt_index, prefix, token_weights, counts.total() / denominator))
    return rows


def _validate_answers(
    tokens: TokenizerWrapper, prompt_index: int, toward: Sequence[TokenIds], against: Sequence[TokenIds]
) -> None:
    """Raise InputError for an empty answer, and for one that is a prefix of an answer on the other side.

    A prefix is always at least as probable as its extension, whatever the model prefers.
    """
    if not all(toward) or not all(against):
        raise InputError(f"prompt {prompt_index + 1}: an answer is empty")
    for answers, others in ((toward, against), (against, toward)):
        lengths = set(map(len, answers))
        other_prefixes = {other[:length] for other in others for length in lengths}
        if prefixes := other_prefixes.intersection(answers):
            text = "".join(tokens.get_token_labels(min(prefixes)))
            raise InputError(
                f"prompt {prompt_index + 1}: the answer {text!r} equals, or is the beginning of, the other answer"
            )


def _find_unscored_prefix(
    tokens: TokenizerWrapper, toward: Sequence[TokenIds], against: Sequence[TokenIds]
) -> list[int]:
    """The answers' common prefix, which cancels. Without `against` nothing cancels, and only spaces are skipped."""
    answers = [list(answer) for answer in (*toward, *against)]
    common_length = int(compute_common_prefix_lengths([min(answers), max(answers)])[1])
    prefix = answers[0][: min(common_length, min(map(len, answers)) - 1)]
    if against or not prefix:
        return prefix
    for position, text in enumerate(tokens.get_token_labels(prefix)):
        if text.strip(" "):
            return prefix[:position]
    return prefix
