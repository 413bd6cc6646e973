"""The prompt and decoding settings under which an edit was measured, in the forms that servers take."""

import copy
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2
import transformers

from headwise.data.thinking import FINAL_CHANNEL, THINKING_TAGS
from headwise.edits.provenance import Provenance
from headwise.exporters import files
from headwise.exporters.source import SourceModel
from headwise.modeling.chat_template import CLOCK_MACRO
from headwise.modeling.tokenizer import TokenizerWrapper, has_default_bos

TEMPLATE_FILE = "serving_template.jinja"
USER_PLACEHOLDER = "zqusermessageqz"
_DEFAULT_MAX_TOKENS = 32

type Messages = list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class ServingSettings:
    prompt: str
    """The example prompt as headwise renders it."""
    prompt_pattern: str
    """`prompt`, with `USER_PLACEHOLDER` for the user's text."""
    add_special_tokens: bool
    """Whether the tokenizer must add BOS to `prompt`. Any other BOS is in the text."""
    tokenizer_adds_bos: bool
    stop_token_ids: list[int]
    temperature: float
    top_p: float
    max_tokens: int
    messages: Messages | None = None
    """The chat messages that give `prompt`. None if `prompt` must be sent as a completion."""
    template_arguments: dict[str, bool] = field(default_factory=dict)
    template: str | None = None
    """The contents of `TEMPLATE_FILE`, if the base model's own template does not give `prompt`."""


class _DeferredModel:
    """A proxy of a `SourceModel` for `TokenizerWrapper`, which loads the weights only if it is called."""

    def __init__(self, source: SourceModel) -> None:
        model = source.architecture.model
        self._load_model = source.load_model
        self.config = model.config
        self.get_output_embeddings = model.get_output_embeddings
        self.generation_config = model.generation_config
        if path := source.auxiliary_files.get(files.GENERATION_CONFIG):
            self.generation_config = transformers.GenerationConfig.from_pretrained(path.parent)

    def __call__(self, **inputs: Any) -> Any:
        return self._load_model()(**inputs)


def resolve_serving_settings(source: SourceModel, provenance: Provenance) -> ServingSettings:
    """A setting that `provenance` does not record gets the default of `load`."""
    tokens = _build_tokens(source, provenance)
    tokenizer = source.tokenizer
    is_chat = tokens.uses_chat_template
    user_text = provenance.template or "Hello"
    prompts: list[Any] = [
        _build_messages(provenance.system, text) if is_chat else _join_texts(provenance.system, text)
        for text in (user_text, USER_PLACEHOLDER)
    ]
    prompt, prompt_pattern = tokens.render_prompts(prompts)
    needs_bos = tokens.encode(prompts[:1])[0] != tokens.tokenize([prompt])[0]
    tokenizer_adds_bos = has_default_bos(tokenizer)
    add_special_tokens = needs_bos and tokenizer_adds_bos and not is_chat
    bos_text = tokenizer.bos_token if needs_bos and not add_special_tokens else ""
    settings = ServingSettings(
        prompt=bos_text + prompt,
        prompt_pattern=bos_text + prompt_pattern,
        add_special_tokens=add_special_tokens,
        tokenizer_adds_bos=tokenizer_adds_bos,
        stop_token_ids=tokens.stop_token_ids,
        temperature=provenance.temperature or 0,
        top_p=provenance.top_p or 1.0,
        max_tokens=provenance.max_new_tokens or _DEFAULT_MAX_TOKENS,
    )
    if not is_chat:
        return settings
    candidates = _iterate_message_forms(provenance.system, user_text)
    return _add_chat_form(settings, source, candidates, tokens.thinking, bos_text)


def _build_tokens(source: SourceModel, provenance: Provenance) -> TokenizerWrapper:
    tokenizer = source.tokenizer
    chat = provenance.chat if tokenizer.chat_template else False
    if provenance.goal == "suppress" and "chat" not in provenance.explicit_settings:
        chat = False  # this goal continues text, which goes through the chat template only on request
    if chat is False:  # without a template, `TokenizerWrapper` has no reason to load the model
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = None
    bos = provenance.bos if tokenizer.bos_token_id is not None else None
    if bos == has_default_bos(tokenizer) and "bos" not in provenance.explicit_settings:
        bos = None  # by default a chat template decides for itself
    return TokenizerWrapper(tokenizer, _DeferredModel(source), bos, chat, bool(provenance.thinking))


def _add_chat_form(
    settings: ServingSettings, source: SourceModel, candidates: Iterator[Messages], thinking: bool, bos_text: str
) -> ServingSettings:
    """`settings` with the first of `candidates` from which a template gives `settings.prompt`, if any does."""
    base_template = source.tokenizer.get_chat_template()
    arguments = {name: thinking for name in ("enable_thinking", "thinking") if re.search(rf"\b{name}\b", base_template)}
    template = base_template
    if bos_text:
        template = _format_jinja_text(bos_text) + template
    if "date_string" in base_template:  # llama-server sets it to today's date
        template = '{% set date_string = strftime_now("%d %b %Y") %}\n' + template
    if "strftime_now" in template:
        template = CLOCK_MACRO + template
    for messages in candidates:
        options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
        try:
            text = source.tokenizer.apply_chat_template(messages, **options, **arguments)
        except jinja2.TemplateError, TypeError, ValueError, LookupError:
            continue
        if not settings.prompt.startswith(text):
            continue
        suffix = settings.prompt.removeprefix(text)
        if suffix and not suffix.strip().endswith(tuple(THINKING_TAGS.values())):
            continue
        if suffix:  # it closes a thinking block, or selects GPT-OSS's final channel, which cannot hold a tool call
            condition = "add_generation_prompt and not tools" if suffix == FINAL_CHANNEL else "add_generation_prompt"
            template = template.removesuffix("\n") + f"{{% if {condition} %}}{_format_jinja_text(suffix)}{{% endif %}}"
        # An adapter can have a template of its own, which a server that loads the base model would not find.
        needs_file = template != base_template or source.adapter is not None
        return replace(
            settings, messages=messages, template_arguments=arguments, template=template if needs_file else None
        )
    return settings


def _iterate_message_forms(system: str | None, user_text: str) -> Iterator[Messages]:
    """The prompt with its system message separate or merged, and with contents as strings or as lists of parts."""
    for messages in (_build_messages(system, user_text), _build_messages(None, _join_texts(system, user_text))):
        yield messages
        yield [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _build_messages(system: str | None, user_text: str) -> Messages:
    messages = [{"role": "system", "content": system}] if system else []
    return [*messages, {"role": "user", "content": user_text}]


def _join_texts(system: str | None, user_text: str) -> str:
    return f"{system}\n\n{user_text}" if system else user_text


def _format_jinja_text(text: str) -> str:
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"
