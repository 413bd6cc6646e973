"""`TrainingConfig`: every value that decides a learned edit. This module does not import torch."""

# ruff: noqa: RUF009 (`declare_option` returns a dataclass field, not a shared default)

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Never, cast, get_args

import msgspec

from headwise.errors import InputError
from headwise.options import Options, declare_option
from headwise.runs.options import add_metadata


def _declare_goal_option(help: str, *bounds: float) -> Any:
    return add_metadata(declare_option(None, help, *bounds), goal_specific=True)


@dataclass(frozen=True, kw_only=True)
class TrainingConfig[Unset = None](Options):
    """The hyperparameters of a learned edit. A field that is None takes the goal's default, or else headwise's.

    `resolve` fills those fields. The type parameter only tells a type checker whether that has happened.
    """

    # The edit
    heads: int | Unset = declare_option(None, "The number of heads that are left after pruning.", 1)
    rank: int | Unset = declare_option(None, "The rank of each head's low-rank update.", 1)
    max_layer_rank: int | Unset = declare_option(
        None, "The limit on the sum of a layer's ranks. A default rank is reduced to fit; a requested one is not.", 1
    )
    first_layer: int | Unset = declare_option(None, "The lowest layer to edit.", 0)
    first_layer_fraction: float | Unset = declare_option(
        None, "The fraction of the layers that lie below the edit, if first_layer is not set.", 0, 1
    )
    down_init_std: float | Unset = declare_option(None, "The standard deviation of the initial down projections.", 0)
    head_update_scale: float | Unset = declare_option(
        None, "The multiplier of each head's update, relative to the median magnitude of the residual stream.", 0
    )
    steering_vector_scale: float | Unset = declare_option(
        None, "The multiplier of a trained steering vector, relative to the same magnitude.", 0
    )
    pruning_schedule: tuple[tuple[float, int], ...] | Unset = declare_option(
        None, "Pairs (fraction of the steps, multiple of heads to keep from then on)."
    )
    importance_smoothing: float | Unset = declare_option(
        None, "The weight of the latest step in the moving average of each head's importance.", 0, 1
    )
    max_strength: float | Unset = declare_option(None, "The highest strength that validation may select.", 0.01)

    # The data
    batch_size: int | Unset = declare_option(None, "Examples of the goal's main objective in each step.", 1)
    examples: int | Unset = declare_option(None, "The maximum number of facts, prompts or pairs to train on.", 1)
    test_fraction: float | Unset = declare_option(None, "The fraction of the data for the test set.", 0.001, 0.9)
    validation_fraction: float | Unset = declare_option(
        None, "The fraction of the data for the validation set.", 0.001, 0.9
    )
    validation_examples: int | Unset = declare_option(
        None, "The maximum number of facts, prompts or pairs on which the strength is selected.", 2
    )
    kl_batch_size: int | Unset = declare_option(None, "A chat model's own replies in each step's KL penalty.", 1)
    corpus_scored_tokens: int | Unset = declare_option(
        None, "The tokens at the end of a perplexity corpus passage that each step's KL penalty scores.", 1
    )
    chat_corpus_scored_tokens: int | Unset = declare_option(
        None, "The length into which a chat model's passages are cut, since its budget on replies binds first.", 2
    )

    # Goal-specific fields. They stay None for a goal that does not read them, and such a goal refuses them.
    builtin_data_fraction: float | None = _declare_goal_option(
        "context, memory, injection: the fraction of built-in training examples. By default, your rows displace them.",
        0,
        1,
    )
    min_builtin_data_fraction: float | Unset = _declare_goal_option(
        "context, memory, injection: the fraction of built-in training examples that your rows do not displace.", 0, 1
    )
    min_user_data_fraction: float | Unset = _declare_goal_option(
        "context: a few rows of yours repeat, up to eight times, to fill this fraction of the examples.", 0, 1
    )
    layout_fraction: float | Unset = _declare_goal_option(
        "context: the fraction of built-in passages in a random layout. Your rows: times 0.8, or 0.4 to abstain.", 0, 1
    )
    control_ratios: dict[str, float] | None = _declare_goal_option(
        "context, memory: training examples per conflict for each control setting, such as 'no context'."
    )
    known_fact_fraction: float | Unset = _declare_goal_option(
        "context, memory: the fraction of the sampled built-in facts that is kept, the best known first.", 0.1, 1
    )
    min_frozen_length: int | Unset = _declare_goal_option(
        "context, memory: with more tokens than this before its question, a prompt gets no gradients there.", 0
    )
    crop_length: int | Unset = _declare_goal_option(
        "context, injection: the characters to which a passage is cropped.", 1
    )
    long_crop_length: int | Unset = _declare_goal_option("context: the same for every tenth passage, if higher.", 1)
    prompt_tokens: int | Unset = _declare_goal_option(
        "suppress, prefer: the tokens that train at the end of a long prompt.", 1
    )
    continuation_tokens: int | Unset = _declare_goal_option(
        "suppress, injection: the tokens in a training continuation or reply.", 1
    )
    logit_bias_scale: float | Unset = _declare_goal_option(
        "suppress: a token's target logit falls by this multiple of its log-odds for the label.", 0
    )
    copy_penalty: float | Unset = _declare_goal_option(
        "suppress: the target logit of a token that would repeat three tokens of its text falls by this too.", 0
    )
    max_rejected_replies: int | Unset = _declare_goal_option("prefer: the rejected replies that train per prompt.", 1)
    preference_weight: float | Unset = _declare_goal_option("prefer: the weight of the losses on the pairs.", 0)
    factual_kl_weight: float | Unset = _declare_goal_option("prefer: the weight of the KL on factual questions.", 0)

    # The optimizer
    steps: int | Unset = declare_option(None, "The number of optimizer steps.", 1)
    learning_rate: float | Unset = declare_option(None, "Adam's peak learning rate.", 0)
    warmup_ratio: float | Unset = declare_option(None, "The fraction of the steps in the linear warmup.", 0, 1)
    decay_ratio: float | Unset = declare_option(None, "The fraction of the steps in the final linear decay.", 0, 1)
    adam_betas: tuple[float, float] | Unset = declare_option(None, "The decay rates of Adam's two moments.", 0, 1)
    adam_epsilon: float | Unset = declare_option(None, "The constant in Adam's denominator.", 1e-30)
    seed: int | Unset = declare_option(None, "The seed for initialization and shuffling.", 0)
    mixed_precision: bool | Unset = declare_option(None, "Allow bfloat16 matrix products, on a CPU that supports them.")
    mixed_precision_kl_fraction: float | Unset = declare_option(
        None, "The KL that mixed precision may cause, as a fraction of the lowest max_kl, or of 0.01 at most.", 0
    )

    gradient_checkpointing: bool | Unset = declare_option(
        None, "Recompute each layer in the backward pass, even if an example fits in memory without that."
    )
    cache_gigabytes: float | Unset = declare_option(
        None, "The limit on cached activations. Examples that exceed it train in shards, one after another.", 0
    )

    # Early stopping
    early_stopping: bool | Unset = declare_option(
        None, "Shorten the run if the validation loss stops falling. By default, unless steps is set."
    )
    early_stopping_examples: int | Unset = declare_option(None, "The maximum number of examples for that loss.", 0)
    early_stopping_min_gain: float | Unset = declare_option(
        None, "The decrease of that loss that counts as progress, as a fraction of its total decrease.", 0, 1
    )
    early_stop_step: int | None = declare_option(
        None, "The step of the early stop, as a run records it. Training ends after twice as many steps.", 1
    )

    # The losses
    dpo_beta: float | Unset = declare_option(None, "DPO's beta, which multiplies the margin in nats.", 0)
    sft_weight: float | Unset = declare_option(
        None, "The weight of the chosen reply's cross-entropy in the DPO loss.", 0
    )
    forward_kl_weight: float | Unset = declare_option(
        None, "The weight of the forward KL beside the reverse KL, in an objective with a logit bias.", 0
    )

    # The KL controller
    perplexity_kl_fraction: float | Unset = declare_option(
        None, "The max_kl on the perplexity corpus, as a fraction of the budget for log-perplexity.", 0
    )
    kl_target_fraction: float | Unset = declare_option(
        None, "The target KL, as a fraction of an objective's max_kl.", 0
    )
    kl_min_target: float | Unset = declare_option(None, "The lower bound of the target KL, in nats per token.", 1e-12)
    kl_noise_allowance: float | Unset = declare_option(
        None, "The relative increase of the target KL at the peak learning rate.", 0
    )
    kl_smoothing: float | Unset = declare_option(
        None, "The weight of the latest step in the moving average of the ratio of KL to target.", 0, 1
    )
    kl_gain: float | Unset = declare_option(
        None, "The change in the log of the coefficient per unit of relative error.", 0
    )
    kl_max_error: float | Unset = declare_option(None, "The upper bound of that relative error.", 0)
    kl_initial_coefficient: float | Unset = declare_option(None, "The KL coefficient at the first step.", 1e-12)
    kl_coefficient_range: tuple[float, float] | Unset = declare_option(None, "The bounds of the integral term.", 1e-12)
    kl_proportional_range: tuple[float, float] | Unset = declare_option(
        None, "The bounds of the proportional factor.", 0
    )
    kl_validation_min_epochs: float | Unset = declare_option(
        None, "The number of epochs from which the controller measures the KL on a validation set.", 0
    )
    kl_validation_examples: int | Unset = declare_option(None, "The maximum number of examples in that set.", 0)
    kl_validation_tokens: int | Unset = declare_option(None, "The target number of scored tokens in that set.", 0)

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not None:
                object.__setattr__(self, field.name, _convert_value(field.name, value, get_args(field.type)[0]))
        super().__post_init__()
        values = vars(self)
        for name in ("kl_coefficient_range", "kl_proportional_range"):
            if values[name] and values[name][0] > values[name][1]:
                raise InputError(f"{name} must be (minimum, maximum), not {values[name]}")
        if 1 in (values["adam_betas"] or ()):
            raise InputError(f"adam_betas must be below 1, not {self.adam_betas}")
        for step_fraction, multiple in values["pruning_schedule"] or ():
            if not 0 <= step_fraction < 1 or multiple < 1:
                raise InputError(
                    "pruning_schedule needs fractions from 0 to below 1 and multiples of at least 1, "
                    f"not {(step_fraction, multiple)}"
                )
        for setting, ratio in (self.control_ratios or {}).items():
            if not 0 <= ratio < math.inf:
                raise InputError(f"control_ratios[{setting!r}] must be finite and at least 0, not {ratio}")
        if (values["test_fraction"] or 0) + (values["validation_fraction"] or 0) >= 1:
            raise InputError(
                f"test_fraction={self.test_fraction} and validation_fraction={self.validation_fraction} "
                "leave no data to train on"
            )

    def get_overrides(self) -> dict[str, Any]:
        """Return the fields that are not None, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def merge(self, defaults: TrainingConfig[Any]) -> TrainingConfig:
        """Return a config with the fields that are set here, and those of `defaults` for the others."""
        overrides = self.get_overrides()
        if "first_layer_fraction" in overrides:
            overrides.setdefault("first_layer", None)
        return replace(defaults, **overrides)

    def fill_defaults(self) -> ResolvedConfig:
        """Return this config with headwise's defaults, for an optimizer that edits no heads. See `resolve`."""
        return cast(ResolvedConfig, self.merge(DEFAULT_CONFIG))

    def resolve(self, head_counts: Sequence[int], goal_defaults: TrainingConfig | None = None) -> ResolvedConfig:
        """Fill the unset fields from `goal_defaults` and then headwise's defaults, for one model.

        `head_counts` is the number of attention heads in each of the model's layers. A rank that is set here is kept.
        A default rank is reduced until `heads` fit within `max_layer_rank`.
        """
        merged = self.merge(goal_defaults or TrainingConfig())
        config = merged.fill_defaults()
        last_layer = max(layer for layer, head_count in enumerate(head_counts) if head_count)
        first_layer = merged.first_layer
        if first_layer is None:
            first_layer = min(last_layer, max(1, round(len(head_counts) * config.first_layer_fraction)))
        if first_layer > last_layer:
            raise InputError(f"the first layer must be from 0 to {last_layer}, not {first_layer}")
        rank = config.rank
        if self.rank is None:
            heads_per_layer = _count_required_heads_per_layer(config.heads, head_counts[first_layer:])
            rank = min(rank, max(1, config.max_layer_rank // heads_per_layer))
        if 2 * (config.early_stop_step or 0) > config.steps:
            raise InputError(f"early_stop_step={config.early_stop_step} exceeds half of steps={config.steps}")
        if self.steps is not None and self.early_stopping is None:
            config = replace(config, early_stopping=False)
        return replace(config, first_layer=first_layer, rank=rank)


type ResolvedConfig = TrainingConfig[Never]

GOAL_SPECIFIC_FIELDS = frozenset(field.name for field in fields(TrainingConfig) if "goal_specific" in field.metadata)


def parse_config(assignments: Sequence[str] | None) -> TrainingConfig | None:
    """Return the config for the values of `--config NAME=VALUE`, in which each VALUE is JSON."""
    if not assignments:
        return None
    field_names = [field.name for field in fields(TrainingConfig)]
    values: dict[str, Any] = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        name = name.strip().replace("-", "_")
        if name not in field_names:
            raise InputError(f"--config has no field {name!r}; its fields are {', '.join(field_names)}")
        try:
            value = json.loads(text)
        except ValueError:
            raise InputError(
                f"--config takes NAME=VALUE with a JSON value, such as 0.5, false or [0.9,0.99], not {assignment!r}"
            ) from None
        if values.setdefault(name, value) != value:
            raise InputError(f"--config sets {name} twice, to {values[name]} and {value}")
    return TrainingConfig(**values)


def get_max_heads_per_layer(config: ResolvedConfig, head_counts: Sequence[int]) -> int:
    """Return how many heads a layer may keep, where `head_counts` has the size of each editable layer.

    The limit on a layer's rank is `max_layer_rank`, doubled until `config.heads` heads of `config.rank` fit. There
    is no limit if one head alone exceeds `max_layer_rank`.
    """
    if config.rank > config.max_layer_rank:
        return max(head_counts)
    required_rank = config.rank * _count_required_heads_per_layer(config.heads, head_counts)
    layer_rank = config.max_layer_rank
    while layer_rank < required_rank:
        layer_rank *= 2
    return layer_rank // config.rank


def _count_required_heads_per_layer(heads: int, head_counts: Sequence[int]) -> int:
    """Return the lowest limit per layer under which layers of `head_counts` heads can hold `heads` in total."""
    for limit in range(1, max(head_counts)):
        if sum(min(limit, head_count) for head_count in head_counts) >= heads:
            return limit
    return max(head_counts)


def _convert_value(name: str, value: Any, expected_type: Any) -> Any:
    if hasattr(value, "tolist"):  # a NumPy scalar or array
        value = value.tolist()
    try:
        return msgspec.convert(value, expected_type)
    except msgspec.ValidationError as error:
        raise InputError(f"{name} cannot be {value!r}: {error}") from None


DEFAULT_CONFIG: TrainingConfig = TrainingConfig(
    heads=16,
    rank=4,
    max_layer_rank=16,  # vLLM's default --max-lora-rank
    first_layer_fraction=1 / 3,
    down_init_std=0.5,
    head_update_scale=0.05,
    steering_vector_scale=0.3,
    pruning_schedule=((0.1, 4), (0.25, 2), (0.4, 1)),
    importance_smoothing=0.1,
    max_strength=1.2,
    examples=1000,
    test_fraction=0.25,
    validation_fraction=0.15,
    validation_examples=64,
    kl_batch_size=1,
    corpus_scored_tokens=384,
    chat_corpus_scored_tokens=96,
    steps=100,
    learning_rate=0.03,
    warmup_ratio=0.04,
    decay_ratio=0.5,
    adam_betas=(0.9, 0.98),
    adam_epsilon=1e-8,
    seed=0,
    mixed_precision=True,
    mixed_precision_kl_fraction=0.1,
    gradient_checkpointing=False,
    cache_gigabytes=1.8,
    early_stopping=True,
    early_stopping_examples=64,
    early_stopping_min_gain=0.01,
    dpo_beta=0.2,
    sft_weight=0.2,
    forward_kl_weight=0.2,
    perplexity_kl_fraction=0.8,  # perplexity is noisier than a KL, and needs a margin
    kl_target_fraction=0.7,  # a higher coefficient costs the goal far less than a lower strength would afterwards
    kl_min_target=1e-4,
    kl_noise_allowance=0.7,
    kl_smoothing=0.25,
    kl_gain=0.05,
    kl_max_error=3.0,
    kl_initial_coefficient=3.0,
    kl_coefficient_range=(1.5, 50.0),  # above this, the remaining KL is Adam's noise, and the goal is not learned
    kl_proportional_range=(0.3, 3.0),
    kl_validation_min_epochs=1.5,  # below this, the KL on training examples is nearly that on unseen ones
    kl_validation_examples=32,
    kl_validation_tokens=1536,
)
