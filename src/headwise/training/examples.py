"""The training data of an edit: SFT, KL and DPO examples, grouped into objectives."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from torch import Tensor

from headwise.errors import InputError

type LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""`loss(logits, base_logits, targets)` returns the scalar loss of one example; see `Objective`."""


@dataclass(frozen=True)
class Example:
    """Token sequences that are scored at their last positions. The `make_*_example` functions build one."""

    kind: Literal["answered", "imitated", "preferred"]
    sequences: list[list[int]]
    """The input token ids: two sequences in a DPO example, and otherwise one."""
    scored_lengths: list[int]
    """The number of scored positions at the end of each sequence."""
    targets: list[int]
    """The target token id at each scored position. A KL example has none."""
    frozen_length: int = 0
    """The length of the prefix whose keys and values may come from the base model, without gradients."""
    teacher_sequence: list[int] | None = None
    """In a KL example, the input that the base model reads instead. It ends with the same scored tokens."""
    group_id: int | None = None
    """Examples with one `group_id` stay adjacent in every epoch, so that a step computes their common prefix once."""
    token_biases: list[tuple[int, float]] | None = None
    """In a KL example, a token id for each scored position, and what is added to its target logit there."""

    def __post_init__(self) -> None:
        for sequence, scored_count in zip(self.sequences, self.scored_lengths, strict=True):
            if not 0 <= self.frozen_length <= len(sequence) - scored_count < len(sequence):
                raise ValueError("an example needs a token to score, after a token of its prompt that is not frozen")

    @property
    def prefix(self) -> list[int]:
        """The token ids of the frozen prefix."""
        return self.sequences[0][: self.frozen_length]

    @property
    def scored_token_count(self) -> int:
        return sum(self.scored_lengths)

    @property
    def trained_token_count(self) -> int:
        """The number of tokens that a forward pass with gradients computes. Two replies share their prompt."""
        return len(self.sequences[0]) - self.frozen_length + sum(self.scored_lengths[1:])


def make_sft_example(prompt_ids: list[int], answer_ids: list[int], frozen_length: int = 0) -> Example:
    """Build an SFT example: the cross-entropy of `answer_ids` after `prompt_ids`.

    The keys and values of the first `frozen_length` tokens may come from the base model, without gradients.
    """
    return Example("answered", [prompt_ids + answer_ids[:-1]], [len(answer_ids)], answer_ids, frozen_length)


def make_kl_example(token_ids: list[int], scored_length: int) -> Example:
    """Build a KL example: the KL from the base model at the last `scored_length` positions of `token_ids`."""
    return Example("imitated", [token_ids], [scored_length], [])


def make_reply_kl_example(prompt_ids: list[int], reply_ids: list[int]) -> Example:
    """Build a KL example that is scored at the positions that predict `reply_ids` after `prompt_ids`."""
    return make_kl_example(prompt_ids + reply_ids[:-1], len(reply_ids))


def make_dpo_example(
    prompt_ids: list[int], chosen_ids: list[int], rejected_ids: list[int], frozen_length: int = 0
) -> Example:
    """Build a DPO example, in which `chosen_ids` should be likelier than `rejected_ids`."""
    sequences = [prompt_ids + reply_ids[:-1] for reply_ids in (chosen_ids, rejected_ids)]
    return Example(
        "preferred", sequences, [len(chosen_ids), len(rejected_ids)], chosen_ids + rejected_ids, frozen_length
    )


@dataclass(frozen=True, eq=False)
class Objective:
    """One term of the training loss: `weight` times the mean loss of the `batch_size` examples in a step."""

    examples: Sequence[Example]
    batch_size: int
    logit_bias: Tensor | None = None
    """[vocabulary]: added to the base model's logits, to give the target distribution of KL examples."""
    weight: float = 1.0
    max_kl: float | None = None
    """In nats per token. The weight then adapts, so that the KL on unseen examples ends a little below this."""
    protected_token_ids: Sequence[int] = ()
    """Token ids whose mean squared change in log-probability is minimized too, since a KL ignores rare tokens."""
    _: KW_ONLY
    name: str | None = None
    """The label in the loss curve. By default, the name of the loss."""
    loss: LossFunction | None = None
    """Replaces the built-in loss with `loss(logits, base_logits, targets)`, which autograd differentiates.

    It gets one example's float32 logits under the edited and the base model, both [scored position, vocabulary],
    and its `targets` as a tensor, and returns a scalar. A DPO example has the chosen reply's positions first.
    """
    loss_id: str | None = None
    """Identifies `loss`, and every value that it reads, in the checkpoint's key. Without it, training never resumes."""

    def __post_init__(self) -> None:
        if not isinstance(self.examples, Sequence) or not all(isinstance(item, Example) for item in self.examples):
            raise InputError("examples must be a list from make_sft_example, make_kl_example or make_dpo_example")
        if self.max_kl is not None and any(example.kind != "imitated" for example in self.examples):
            raise InputError("max_kl needs an objective that has only KL examples")
        has_kl_settings = self.max_kl is not None or self.logit_bias is not None or len(self.protected_token_ids) > 0
        if self.loss is not None and has_kl_settings:
            raise InputError(
                "max_kl, logit_bias and protected_token_ids belong to the built-in KL loss, which `loss` replaces"
            )


def group_by_prefix(examples: Sequence[Example]) -> list[list[int]]:
    """Return the indices of `examples`, grouped by frozen prefix and `group_id`. One with neither is alone."""
    groups: dict[object, list[int]] = {}
    for index, example in enumerate(examples):
        is_grouped = example.frozen_length > 0 or example.group_id is not None
        groups.setdefault((example.group_id, *example.prefix) if is_grouped else index, []).append(index)
    return list(groups.values())
