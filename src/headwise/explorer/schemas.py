"""Request bodies. The server is stateless, so each request holds everything that determines its response."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_PROMPT_CHARACTERS = 500_000
MAX_NEW_TOKENS = 2560
MAX_SCALE = 100
Variant = Literal["base", "edited"]
_Text = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]
_Scale = Annotated[float, Field(ge=-MAX_SCALE, le=MAX_SCALE)]
_TokenIds = Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(max_length=MAX_NEW_TOKENS)]


class _FrozenSchema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class WordSelection(_FrozenSchema):
    """The token ids of one word of a reply, and of the reply before that word."""

    prefix_ids: _TokenIds
    word_ids: Annotated[_TokenIds, Field(min_length=1)]


class Query(_FrozenSchema):
    """Determines which position is explained, and which answers are compared there."""

    system: _Text = ""
    prompt: _Text = ""
    max_new_tokens: Annotated[int, Field(ge=1, le=MAX_NEW_TOKENS)] = 40
    toward: _Text = ""
    against: _Text = ""
    selection: WordSelection | None = None


class EditSpec(_FrozenSchema):
    """The saved edit at `path` times `strength`, with manual `scales` that override its own for the same heads."""

    path: str = ""
    strength: _Scale = 1.0
    scales: dict[str, _Scale] = {}


class PanelRequest(_FrozenSchema):
    query: Query = Query()
    edit: EditSpec = EditSpec()
    head: str = ""
    effect: Literal["direct", "total"] = "direct"
    variant: Variant = "base"
    """The reply in which the selected word was clicked."""


class SaveRequest(_FrozenSchema):
    edit: EditSpec
    name: str
    system: _Text = ""
