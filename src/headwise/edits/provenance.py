"""What an edit was made from. It stays with the edit through sums, strengths, saving and export."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

PROMPT_SETTINGS = "system", "template", "abstain", "markers"
SAMPLING_SETTINGS = "max_new_tokens", "temperature", "top_p"
SCORING_SETTINGS = "swap", "classifier", "label", "max_prompt_tokens"
RUN_SETTINGS = (*PROMPT_SETTINGS, *SAMPLING_SETTINGS, *SCORING_SETTINGS)
"""The fields of `Provenance` that are options of `tune` and `evaluate` under the same names."""


@dataclass(frozen=True)
class Provenance:
    """The goal, inference settings and training data of an edit. A field that was not recorded is None."""

    goal: str | None = None
    system: str | None = None
    template: str | None = None
    abstain: str | None = None
    seen: tuple[str, ...] | None = None
    """Hashes of the subjects, prompts and passages in the training and validation sets."""
    _: KW_ONLY
    bos: bool | None = None
    """Whether plain text began with a BOS token."""
    chat: bool | None = None
    """Whether questions went through the chat template."""
    thinking: bool | None = None
    explicit_settings: tuple[str, ...] = ()
    """Which of `bos` and `chat` were given to `load`, and so also applied to prompts that they skip by default."""
    max_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    swap: bool | None = None
    classifier: str | None = None
    label: str | None = None
    max_prompt_tokens: int | None = None
    markers: str | None = None
    """The texts around untrusted text, as OPENING...CLOSING, if the goal `injection` was given any."""

    def __add__(self, other: Provenance) -> Provenance:
        """A sum has seen what either part has, and has the settings of the first part that records any."""
        seen = None
        if self.seen is not None or other.seen is not None:
            seen = tuple(sorted({*(self.seen or ()), *(other.seen or ())}))
        has_settings = replace(self, seen=None) != Provenance()
        return replace(self if has_settings else other, seen=seen)

    def __repr__(self) -> str:
        return f"Provenance(goal={self.goal!r}, seen={len(self.seen or ())} hashes)"

    def with_run_settings(self, settings: Mapping[str, Any], model_info: Mapping[str, Any]) -> Provenance:
        """A copy whose unrecorded fields come from a run's `settings` and from `model_info` (`Model.describe`)."""
        values = {name: settings.get(name) for name in RUN_SETTINGS}
        values |= {name: model_info.get(name) for name in ("bos", "chat", "thinking")}
        missing: dict[str, Any] = {name: value for name, value in values.items() if getattr(self, name) is None}
        explicit_settings = self.explicit_settings or tuple(model_info.get("explicit_settings", ()))
        return replace(self, **missing, explicit_settings=explicit_settings)
