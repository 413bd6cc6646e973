"""`Goal`: the interface through which `tune` and `evaluate` train for a behaviour and measure it."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, Self

import pandas as pd

from headwise.data.splits import Splits
from headwise.errors import InputError
from headwise.evaluation.head_patching import HeadPatching
from headwise.evaluation.measures import Measure, Scores, summarize_rows
from headwise.goals.options import GoalOptions
from headwise.io.storage import compute_digest
from headwise.model import Model
from headwise.modeling.tokenizer import Prompt
from headwise.options import as_tuple
from headwise.runs.runner import Runner
from headwise.runs.variants import Variant, Variants
from headwise.training.config import TrainingConfig
from headwise.training.examples import Objective

SplitName = Literal["training", "validation", "test"]
SPLIT_NAMES: tuple[SplitName, ...] = ("training", "validation", "test")
ContrastSequences = tuple[list[list[int]], list[list[int]]]  # token ids with the behaviour, and with its opposite

DEFAULT_MAX_CHAT_KL = 0.02  # nats per token
_FALLBACK_CONFIG: TrainingConfig = TrainingConfig(batch_size=16)
_RESERVED_ATTRIBUTES = {"options": GoalOptions, "config": TrainingConfig, "splits": Splits}


class Goal[Item](ABC):
    """A behaviour to train for. `ReplyGoal` is the simpler base class, for a behaviour that a reply's text shows.

    `tune` and `evaluate` work on a shallow copy of an instance, on which they set `options`, `config` and `splits`.
    """

    name: str
    """Recorded with the run and the edit, and the name of the edit's directory. By default, from the class name."""
    measures: Sequence[Measure]
    """One effect, and any regression checks and details. A measure without rows is left out of a run."""
    data_option: str = "prompts"
    """The option that names the goal's data files."""
    builtin_data_name: str | None = "the goal's own data"
    """What `load_items` returns without a file. None if the goal requires one."""
    option_names: tuple[str, ...] | None = None
    """The goal-specific options that it reads. Those of other goals are refused, unless this is None."""
    default_config: TrainingConfig = TrainingConfig()
    """The goal's defaults. Of the goal-specific fields, it accepts those set here and `optional_config_fields`."""
    optional_config_fields: tuple[str, ...] = ()
    max_chat_kl: float = DEFAULT_MAX_CHAT_KL
    """The default budget on a chat model's replies, in nats per token."""
    offensive: bool = False
    """Whether reports mask its rows by default."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def __init__(self, options: GoalOptions | None = None) -> None:
        self.options = options or GoalOptions()
        self.config = self.default_config.merge(_FALLBACK_CONFIG).fill_defaults()
        """In `tune`, the run's resolved config. Until its items are loaded, and in `evaluate`, the defaults."""
        self.splits = Splits[Item]([], [], [])
        """The user's items in `tune`, and empty in `evaluate`. Built-in data that overlaps them must be excluded."""

    def copy_with_options(self, options: GoalOptions) -> Self:
        """Return a shallow copy for a run with `options`. A subclass's `__init__` is not called again."""
        for name, expected_type in _RESERVED_ATTRIBUTES.items():
            if hasattr(self, name) and not isinstance(getattr(self, name), expected_type):
                raise InputError(f"the attribute {name} of {type(self).__name__} is reserved by hw.Goal; rename it")
        goal = copy.copy(self)
        Goal.__init__(goal, options)
        return goal

    @abstractmethod
    def load_items(self, sources: Sequence[Any]) -> list[Item]:
        """Return the items in the files or tables `sources`. The `repr` of an item must identify its content."""

    @abstractmethod
    def get_keys(self, item: Item) -> Iterable[str]:
        """Return the texts that `item` must not share with an item of another split."""

    @abstractmethod
    def build_objectives(self, runner: Runner, items: Sequence[Item]) -> list[Objective]:
        """Return the objectives for the training `items`, the main one first. `tune` adds the KL objectives."""

    @abstractmethod
    def score_rows(self, runner: Runner, split: SplitName, items: Sequence[Item], variants: Variants) -> pd.DataFrame:
        """Return the rows behind the effect, with the columns that `evaluation.measures` lists, and `utility`.

        The strength with the highest mean `utility` on the validation set is selected.
        """

    def score(
        self, runner: Runner, split: SplitName, items: Sequence[Item], variants: Variants, controls: bool = True
    ) -> Scores:
        """Return rows and metrics. If `controls` is true, a goal with regression checks adds theirs."""
        rows = self.score_rows(runner, split, items, variants)
        return Scores(rows, summarize_rows(rows, self.measures))

    @property
    def effect(self) -> Measure:
        """The measure that an edit must improve."""
        return next(measure for measure in self.measures if measure.role == "effect")

    @property
    def held_out_items(self) -> list[Item]:
        """The user's validation and test items. No built-in data that overlaps them may train."""
        return [*self.splits.validation, *self.splits.test]

    def list_other_split_items(self, split: SplitName) -> list[Item]:
        """Return the user's items that the built-in data of `split` must not overlap: those of the other splits."""
        return [item for name in SPLIT_NAMES if name != split for item in getattr(self.splits, name)]

    def list_sources(self) -> tuple[Any, ...]:
        """Return the files or tables that the options give as the goal's data. Conversations are a form of facts."""
        logs = as_tuple(self.options.conversations) if self.data_option == "facts" else ()
        return (*as_tuple(getattr(self.options, self.data_option)), *logs)

    def list_measures(self, items: Sequence[Item]) -> Sequence[Measure]:
        """Return those of `measures` that apply to `items` under the goal's options."""
        return self.measures

    def get_settings(self) -> dict[str, Any]:
        """Return JSON values that tell instances apart, for the run's settings.

        The default is a digest of the attributes that are JSON values, so that none, such as a key, is disclosed.
        """
        digests = {}
        for name, value in sorted(vars(self).items()):
            with suppress(TypeError, ValueError):
                digests[name] = compute_digest(value)
        return {"attribute_digest": compute_digest(digests)}

    def get_default_config(self, items: Sequence[Item]) -> TrainingConfig:
        """Return the goal's defaults for all of the user's `items`."""
        return self.default_config.merge(_FALLBACK_CONFIG)

    def get_derived_config(self, items: Sequence[Item]) -> TrainingConfig:
        """Return the values that the goal derives from its training `items`, to be stored with the run."""
        return TrainingConfig()

    def get_row_id(self, item: Item) -> Hashable:
        """Return a value that is equal for the items that come from one row of the data."""
        return repr(item)

    def validate_items(self, model: Model, items: Sequence[Item]) -> None:  # noqa: B027
        """Raise InputError if `items` cannot work on `model`. It is called before anything is written."""

    def filter_trainable(self, runner: Runner, items: Sequence[Item]) -> list[Item]:
        """Return those of `items` from which `build_objectives` makes an example."""
        return list(items)

    def count_consumable_items(self, items: Sequence[Item]) -> int:
        """Return how many items like `items` have all their examples drawn by the training steps."""
        return self.config.steps * self.config.batch_size

    def select_items(self, runner: Runner, split: SplitName, items: Sequence[Item], count: int) -> list[Item]:
        """Return about `count` items for `split`, from the user's `items` of that split."""
        return list(items[:count])

    def hash_auxiliary_data(self, items: Sequence[Item]) -> set[str]:
        """Return the hashes of what trains or validates besides the training `items`, for the edit's provenance."""
        return set()

    def build_generation_prompts(self, model: Model, items: Sequence[Item]) -> list[Prompt]:
        """Return the prompt of each of `items`, for the generation checks. By default, those in the rows are used."""
        return []

    def build_few_shot_baseline(self, model: Model, items: Sequence[Item]) -> Variant | None:
        """Return the baseline that only changes the prompt. It may show training `items` as examples."""
        return None

    def select_baselines(self, runner: Runner, items: Sequence[Item]) -> dict[str, Variant]:
        """Return, by label, further baselines that only change the prompt, tuned on the validation `items`."""
        return {}

    def patch_heads(self, runner: Runner, items: Sequence[Item], heads: Sequence[str]) -> HeadPatching | None:
        """Return how much of the behaviour on the test `items` passes through `heads`, if that is defined."""
        return None

    def build_contrast_sequences(self, model: Model, items: Sequence[Item]) -> ContrastSequences:
        """Return the sequences whose difference of mean hidden states is the baseline steering vector."""
        return [], []
