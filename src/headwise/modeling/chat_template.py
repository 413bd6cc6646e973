"""Chat templates: the text of a prompt, and the position of a reply in the text of the finished conversation."""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import jinja2

from headwise.data.conversations import Conversation
from headwise.data.thinking import FINAL_CHANNEL, THINKING_TAGS, find_open_tag, split_thinking
from headwise.errors import InputError
from headwise.modeling.messages import add_markers, find_missing_text, get_structure, get_text, normalize_conversation

PLAIN_END_OF_TURN = "\n\nUser:"
"""The text that ends a reply in `PLAIN_TEMPLATE`."""
PLAIN_TEMPLATE = r"""
{%- for tool in tools or [] %}{{ 'Tool definition: ' + tool | tojson + '\n\n' }}{% endfor %}
{%- for message in messages %}
    {{- message.role | capitalize + ':' }}
    {%- if message.reasoning_content %}{{ ' <think>' + message.reasoning_content + '</think>' }}{% endif %}
    {%- if message.content %}{{ ' ' + message.content }}{% endif %}
    {%- for call in message.tool_calls or [] %}{{ '\nTool call: ' + (call.function or call) | tojson }}{% endfor %}
    {{- '\n\n' }}
{%- endfor %}
{{- 'Assistant:' if add_generation_prompt else 'User:' }}"""
"""The transcript format in which a base model reads a conversation."""

# Templates get the date from `strftime_now`. Only plain data can be passed to them, so a macro replaces it.
# The date is the one that Llama 3's templates use when they have no clock.
_FIXED_DATE = {"Y": "2024", "y": "24", "m": "07", "-m": "7", "B": "July", "b": "Jul", "d": "26", "-d": "26", "e": "26"}
_FIXED_DATE |= {"A": "Friday", "a": "Fri", "F": "2024-07-26", "H": "12", "I": "12", "M": "00", "S": "00", "p": "PM"}
_FILTERS = "".join(f" | replace('%{code}', '{value}')" for code, value in _FIXED_DATE.items())
CLOCK_MACRO = "{% macro strftime_now(format) %}{{ format" + _FILTERS + " }}{% endmacro %}\n"

_PLACEHOLDER = "zqplaceholderqz"
_SYSTEM = {"role": "system", "content": "Be brief."}
_QUESTION = {"role": "user", "content": "What is the capital of France?"}
_REPLY = {"role": "assistant", "content": "The capital of France is Paris."}
_FUNCTION = {"name": "search", "arguments": {"query": "France"}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "content": "Paris", "name": "search", "tool_call_id": "call00001"}
# For each role, a conversation that ends with a message of that role, or starts with one for the system role.
_PROBES: dict[str, list[Any]] = {
    "system": [_SYSTEM, _QUESTION],
    "user": [_QUESTION],
    "assistant": [_QUESTION, _REPLY],
    "tool": [_QUESTION, _CALL, _RESULT],
}


class RenderedReply(NamedTuple):
    """A finished conversation."""

    prompt: str
    """The text before the reply, with any prefix that the template writes there."""
    reply: str
    closing: str | None = ""
    """The text after the reply. None if `reply` includes an end of its own, as tool calls do in some templates."""


class ChatTemplate:
    """The chat template of `tokenizer`, or the Jinja text `source`. `model_name` is for error messages."""

    def __init__(self, tokenizer: Any, thinking: bool, model_name: str = "", source: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.thinking = thinking
        self._source = source
        self._name = f"the chat template of {model_name or 'this model'}"
        self._valid_structures: set[Hashable] = set()
        self._content_types: dict[str, list[type]] = {}

    def render_prompt(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The text that the model continues. A last message from the assistant is left unfinished."""
        conversation = normalize_conversation(messages)
        if conversation[-1]["role"] == "assistant":
            options = {"continue_final_message": True}
        else:
            options = {"add_generation_prompt": True}
        conversation = self._prepare_conversation(conversation, **options)
        text = self._render(conversation, **options)
        self._validate_texts(conversation, text)
        if self.thinking or "continue_final_message" in options:
            return text
        return self._skip_thinking(text, has_tools=bool(conversation.tools))

    def render_reply(self, messages: Sequence[Mapping[str, Any]], reply: Mapping[str, Any]) -> RenderedReply:
        """Render `messages` with the assistant message `reply`, which continues a last assistant message."""
        conversation = normalize_conversation(messages)
        prefill: Mapping[str, Any] = {}
        history = conversation
        if conversation[-1]["role"] == "assistant":
            prefill = conversation[-1]
            history = conversation[:-1]

        def finish_conversation(message: Mapping[str, Any]) -> Conversation:
            if prefill:
                message = {**prefill, **message, "content": get_text(prefill) + get_text(message)}
            return self._prepare_conversation(_append_message(history, message))

        with_placeholder = finish_conversation({"role": "assistant", "content": _PLACEHOLDER})
        prompt, _, closing = self._render(with_placeholder).rpartition(_PLACEHOLDER)
        self._validate_texts(with_placeholder[:-1], prompt)
        next_role = "tool" if "tool_calls" in reply else "user"
        next_turn = "" if closing.strip() else self._next_turns[next_role]
        if not any(reply.get(field) for field in ("content", "reasoning_content", "tool_calls")):
            return RenderedReply(prompt, "", next_turn or closing)

        finished = finish_conversation(reply)
        text = self._render(finished)
        thinking = split_thinking(get_text(reply))
        if thinking and text.startswith(prompt) and prompt.rstrip().endswith(tuple(THINKING_TAGS.values())):
            # The template wrote an empty thinking block before the reply's own, so it expects a separate field.
            reply = {**reply, "reasoning_content": thinking[0], "content": thinking[1]}
            finished = finish_conversation(reply)
            text = self._render(finished)
        if not text.startswith(prompt):  # reasoning and tool calls can have another prefix than text
            prompt = self._find_prompt(finished[:-1], text)

        reply_text = text[len(prompt) :]
        if missing := find_missing_text(reply, reply_text, include_reasoning=True):
            raise InputError(f"{self._name} drops {missing}")
        if not reply_text.endswith(closing):
            return RenderedReply(prompt, reply_text, None)
        return RenderedReply(prompt, reply_text.removesuffix(closing), next_turn or closing)

    def render_example(self) -> tuple[str, str]:
        """A short conversation up to the end of the reply's text, and the text with which the template ends it."""
        reply = _REPLY["content"]
        before, _, after = self._try_render([_QUESTION, _REPLY]).rpartition(reply)
        if not before:  # the template is for other input than a chat
            return "", ""
        if not after.strip():  # GLM ends a reply by opening the user's turn
            after = self._next_turns["user"]
        return before + reply, after

    def is_rendered(self, text: str) -> bool:
        """Whether `text` is already a prompt in this template: it has a user turn, and ends as prompts do."""
        return text.rstrip().endswith(self._prompt_endings) and self._user_header in text

    @cached_property
    def open_tag(self) -> str:
        """The tag with which the template itself opens a thinking block, if it does."""
        return find_open_tag(self._generation_suffix) if self.thinking else ""

    @cached_property
    def supports_system(self) -> bool:
        """Whether the template renders a system message. Some refuse it, and some drop it."""
        return _SYSTEM["content"] in self._try_render([_SYSTEM, _QUESTION])

    @cached_property
    def _generation_suffix(self) -> str:
        """The text after the user's message in a generation prompt."""
        return self._try_render([_QUESTION], add_generation_prompt=True).partition(_QUESTION["content"])[2]

    @cached_property
    def _reply_prefix(self) -> str | None:
        """The text between the generation prompt and a reply, or None if a finished conversation has another prompt."""
        after_question = self._try_render([_QUESTION, _REPLY]).partition(_QUESTION["content"])[2]
        between = after_question.rpartition(_REPLY["content"])[0]
        if not between.startswith(self._generation_suffix):
            return None
        return between.removeprefix(self._generation_suffix)

    @cached_property
    def _prompt_endings(self) -> tuple[str, ...]:
        """The texts that can follow the user's message in a prompt, with thinking on or off."""
        endings = [self._skip_thinking(self._generation_suffix, has_tools=False)]
        for options in ({}, *({"enable_thinking": value, "thinking": value} for value in (False, True))):
            for add_generation_prompt in (False, True):
                text = self._try_render([_QUESTION], add_generation_prompt=add_generation_prompt, **options)
                endings.append(text.partition(_QUESTION["content"])[2])
        return tuple({ending.strip() for ending in endings} - {""})

    @cached_property
    def _user_header(self) -> str:
        """The text that precedes every user message."""
        first = self._try_render([_QUESTION]).partition(_QUESTION["content"])[0]
        first = first.removeprefix(self.tokenizer.bos_token or "")
        return _find_common_prefix(first[::-1], self._next_turns["user"][::-1])[::-1].lstrip()

    def _skip_thinking(self, text: str, has_tools: bool) -> str:
        """For templates that have no switch: close the block that they open, or choose GPT-OSS's final channel."""
        if tag := find_open_tag(text):
            if self._reply_prefix and THINKING_TAGS[tag] in self._reply_prefix:
                return text + self._reply_prefix
            return f"{text.rstrip()}\n\n{THINKING_TAGS[tag]}\n\n"
        # The final channel cannot hold a tool call. Other templates use this header too, with their own prefix.
        if text.endswith("<|start|>assistant") and not has_tools and self._reply_prefix in (None, FINAL_CHANNEL):
            return text + FINAL_CHANNEL
        return text

    def _find_prompt(self, history: Conversation, finished_text: str) -> str:
        """The part of the generation prompt for `history` with which `finished_text` starts."""
        generation_prompt = self._render(history, add_generation_prompt=True)
        prompt = _find_common_prefix(generation_prompt, finished_text)
        if len(generation_prompt) - len(prompt) > len(self._generation_suffix):
            raise InputError(f"{self._name} changes earlier messages once this reply is added")
        return prompt

    @cached_property
    def _next_turns(self) -> dict[str, str]:
        """By role, the text between a reply and the next message's content. GLM ends a reply only with that text."""
        with_question = self._try_render([_QUESTION, _REPLY, _QUESTION | {"content": _PLACEHOLDER}])
        with_result = self._try_render([_QUESTION, _CALL, _RESULT | {"content": _PLACEHOLDER}])
        before_result = with_result.rpartition(_PLACEHOLDER)[0]
        with_call = self._try_render([_QUESTION, _CALL]).rstrip()
        return {
            "user": with_question.rpartition(_PLACEHOLDER)[0].rpartition(_REPLY["content"])[2],
            "tool": before_result.removeprefix(with_call) if before_result.startswith(with_call) else "",
        }

    def _prepare_conversation(self, conversation: Conversation, **options: bool) -> Conversation:
        """`conversation` with its system message where the template renders it. Raise if it drops any other field."""
        has_system = conversation[0]["role"] == "system"
        if has_system and not self.supports_system:
            conversation = _merge_system(conversation, 1)
        dropped = self._find_dropped_field(conversation, **options)
        if dropped and has_system and len(conversation) > 2 and conversation[-1]["role"] == "assistant":
            # Mistral's templates put the system prompt in the last user message only while that is the last message.
            merged = _merge_system(conversation, len(conversation) - 2)
            prompts = {self._render(candidate[:-1], add_generation_prompt=True) for candidate in (conversation, merged)}
            if len(prompts) == 1:
                conversation = merged
                dropped = self._find_dropped_field(merged, **options)
        if dropped:
            raise InputError(f"{self._name} drops {dropped}")
        return conversation

    def _find_dropped_field(self, conversation: Conversation, **options: bool) -> str | None:
        """The description of a field that the template never renders in a conversation of this structure, or None."""
        structure = get_structure(conversation), *options
        if structure in self._valid_structures:
            return None
        marked, descriptions = add_markers(conversation)
        text = self._render(marked, **options)
        dropped = next((description for marker, description in descriptions.items() if marker not in text), None)
        if dropped is None:
            self._valid_structures.add(structure)
        return dropped

    def _validate_texts(self, conversation: Conversation, text: str) -> None:
        for message in conversation:
            if missing := find_missing_text(message, text, include_reasoning=False):
                raise InputError(f"{self._name} drops {missing}")

    def _get_content_types(self, role: str) -> list[type]:
        """Which of `str` and `list` (of content parts) the template renders as the content of a `role` message."""
        if role not in self._content_types:
            self._content_types[role] = [
                content_type for content_type in (str, list) if self._can_render_content(role, content_type)
            ]
        return self._content_types[role]

    def _can_render_content(self, role: str, content_type: type) -> bool:
        other_type = content_type if role == "user" else next(iter(self._get_content_types("user")), str)
        messages = []
        for message in _PROBES.get(role, [_QUESTION | {"role": role}]):
            if message["role"] == role:
                messages.append(_convert_content(message | {"content": _PLACEHOLDER}, content_type))
            else:
                messages.append(_convert_content(message, other_type))
        try:
            text = self._apply_template(messages)
        except InputError:
            return False
        # A template that expects a string prints a list of parts as Python or JSON.
        return _PLACEHOLDER in text and f"text: {_PLACEHOLDER}" not in text.replace('"', "").replace("'", "")

    @cached_property
    def _needs_json_arguments(self) -> bool:
        """Whether the template takes the arguments of a tool call only as a JSON string, as DeepSeek's do."""

        def can_render_call(message: Mapping[str, Any]) -> bool:
            try:
                return '"query"' in self._apply_template([_QUESTION, message]) or message is _CALL
            except InputError:
                return False

        return not can_render_call(_CALL) and can_render_call(_serialize_arguments(_CALL))

    def _try_render(self, messages: list[Any], **options: bool) -> str:
        """The text of `messages`, or an empty string if the template refuses them."""
        try:
            return self._render(Conversation(tuple(messages)), **options)
        except InputError:
            return ""

    def _render(self, conversation: Conversation, **options: bool) -> str:
        """Apply the template, with contents and arguments converted to the types that it takes."""
        messages: list[Mapping[str, Any]] = []
        for message in conversation:
            converted: Mapping[str, Any] = message
            content_types = self._get_content_types(message["role"]) or [str]
            if type(message["content"]) not in content_types:
                converted = _convert_content(message, content_types[0])
            if "tool_calls" in message and self._needs_json_arguments:
                converted = _serialize_arguments(converted)
            messages.append(converted)
        return self._apply_template(messages, list(conversation.tools) or None, **options)

    def _apply_template(self, messages: list[Any], tools: list[Any] | None = None, **options: bool) -> str:
        options = dict.fromkeys(("enable_thinking", "thinking"), self.thinking) | options
        try:
            source = CLOCK_MACRO + (self._source or self.tokenizer.get_chat_template(tools=tools))
            return self.tokenizer.apply_chat_template(messages, tools, chat_template=source, tokenize=False, **options)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"{self._name} refuses these messages: {reason}") from None


def _append_message(conversation: Conversation, message: Any) -> Conversation:
    return replace(conversation, messages=(*conversation.messages, message))


def _merge_system(conversation: Conversation, user_index: int) -> Conversation:
    """Prepend the system message to the user message at `user_index`, or else make it a user message."""
    messages: list[Any] = list(conversation.messages)
    if user_index < len(messages) and messages[user_index]["role"] == "user":
        texts = get_text(messages[0]), get_text(messages[user_index])
        messages[user_index] = messages[user_index] | {"content": "\n\n".join(filter(None, texts))}
        del messages[0]
    else:
        messages[0] = messages[0] | {"role": "user"}
    return replace(conversation, messages=tuple(messages))


def _convert_content(message: Mapping[str, Any], content_type: type) -> dict[str, Any]:
    text = get_text(message)
    return {**message, "content": text if content_type is str else [{"type": "text", "text": text}]}


def _serialize_arguments(message: Mapping[str, Any]) -> dict[str, Any]:
    calls = []
    for call in message["tool_calls"]:
        function = call.get("function", call)
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        calls.append({"type": "function", **call, "function": function | {"arguments": arguments}})
    return {**message, "tool_calls": calls}


def _find_common_prefix(first: str, second: str) -> str:
    return first[: count_common_prefix(first, second)]


def count_common_prefix(*sequences: Any) -> int:
    """The number of leading items that are equal in all `sequences`."""
    shortest = min(sequences, key=len)
    if all(sequence[: len(shortest)] == shortest for sequence in sequences):
        return len(shortest)
    return sum(1 for _ in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False)))
