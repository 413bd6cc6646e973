"""Chat messages as callers pass them, and the checks that a chat template's output contains them."""

import json
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from headwise.data.conversations import Conversation
from headwise.data.thinking import THINKING_TAGS, find_answer_start
from headwise.errors import InputError

_REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"
# Templates consume thinking tags and switches, so these need not be in their output.
_CONTROL_TEXTS = *THINKING_TAGS, *THINKING_TAGS.values(), "/think", "/no_think", "/system_override"
_CONTROL_PATTERN = re.compile("|".join(map(re.escape, _CONTROL_TEXTS)))
_WORD_PATTERN = re.compile(r"\w+")


def normalize_conversation(prompt: Any) -> Conversation:
    """`prompt`, a sequence of messages in OpenAI's form, with each message normalized by `normalize_message`."""
    if not isinstance(prompt, Sequence) or not prompt or not all(isinstance(message, Mapping) for message in prompt):
        raise InputError(f"a prompt must be text or a list of chat messages, not {prompt!r:.60}")
    tools = prompt.tools if isinstance(prompt, Conversation) else ()
    return Conversation(tuple(map(normalize_message, prompt)), tools)


def normalize_message(message: Mapping[str, Any]) -> Any:
    """A copy of `message` without null fields, whose content is text or text parts and whose arguments are parsed."""
    fields = {name: value for name, value in message.items() if value is not None and value != []}
    if not isinstance(fields.get("role"), str):
        raise InputError(f"a chat message needs a role: {message!r:.60}")
    content = fields.setdefault("content", "")
    if not isinstance(content, str):
        if not isinstance(content, list | tuple) or not all(map(_is_text_part, content)):
            raise InputError(f"the content of a {fields['role']} message must be text or text parts: {content!r:.60}")
        fields["content"] = [{"type": "text", "text": part["text"]} for part in content]
    if reasoning := next((fields[name] for name in _REASONING_FIELDS if fields.get(name)), None):
        if not isinstance(reasoning, str):
            raise InputError(f"the reasoning of a {fields['role']} message must be text: {reasoning!r:.60}")
        fields["reasoning_content"] = reasoning
    if "tool_calls" in fields:
        if not isinstance(fields["tool_calls"], list | tuple):
            raise InputError(f"tool_calls must be a list, not {fields['tool_calls']!r:.60}")
        fields["tool_calls"] = [_normalize_tool_call(call) for call in fields["tool_calls"]]
    return fields


def get_text(message: Mapping[str, Any]) -> str:
    """The content of `message`. Text parts are joined by line breaks, as vLLM and llama.cpp join them."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content)


def get_structure(conversation: Conversation) -> Hashable:
    """The roles, fields and tool counts of `conversation`, by which a template decides what it renders."""
    messages = tuple(
        (message["role"], *message, type(message["content"]), bool(message["content"]), len(_get_calls(message)))
        for message in conversation
    )
    return messages, len(conversation.tools)


def add_markers(conversation: Conversation) -> tuple[Conversation, dict[str, str]]:
    """A copy of `conversation` with a unique marker in each field, and the description of each marker's field.

    The reasoning of earlier turns has no marker, because templates hide it from the model by design.
    """
    descriptions: dict[str, str] = {}

    def create_marker(description: str) -> str:
        marker = f"zq{len(descriptions)}qz"
        descriptions[marker] = description
        return marker

    def mark_function(item: dict[str, Any], kind: str) -> dict[str, Any]:
        function = _get_function(item)
        marked = function | {"name": create_marker(f"the {kind} {function.get('name')!r}")}
        return item | {"function": marked} if "function" in item else marked

    messages: list[Any] = [dict(message) for message in conversation]
    for message in messages:
        if text := get_text(message).strip():
            message["content"] = create_marker(f"the {message['role']} message {text[:40]!r}")
        if "tool_calls" in message:
            message["tool_calls"] = [mark_function(call, "call to the tool") for call in message["tool_calls"]]
    if messages[-1].get("reasoning_content"):
        messages[-1] |= dict.fromkeys(_REASONING_FIELDS, create_marker("the reasoning of the reply"))
    tools = tuple(mark_function(tool, "definition of the tool") for tool in conversation.tools)
    return Conversation(tuple(messages), tools), descriptions


def find_missing_text(message: Mapping[str, Any], rendered: str, *, include_reasoning: bool) -> str | None:
    """The description of a text of `message` whose words are not all in `rendered`, or None."""
    texts = [get_text(message)]
    if include_reasoning:
        texts.append(message.get("reasoning_content", ""))
    elif message["role"] == "assistant":
        texts = [texts[0][find_answer_start(texts[0]) or 0 :]]
    for text in texts:
        if not _contains_words(rendered, text):
            return f"part of the {message['role']} message {text.strip()[:40]!r}"
    for call in _get_calls(message):
        function = _get_function(call)
        if not all(_contains_words(rendered, value) for value in _iterate_strings(function["arguments"])):
            return f"an argument of the call to the tool {function['name']!r}"
    return None


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _get_calls(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    return message.get("tool_calls", [])


def _get_function(item: dict[str, Any]) -> dict[str, Any]:
    """The name and arguments or parameters of a tool call or tool, with or without OpenAI's `function` wrapper."""
    return item.get("function", item)


def _normalize_tool_call(call: Any) -> dict[str, Any]:
    function = _get_function(call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call needs a function name: {call!r:.60}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            raise InputError(f"the arguments of the call to {function['name']!r} are not valid JSON") from None
    function = function | {"arguments": arguments}
    return call | {"function": function} if "function" in call else function


def _iterate_strings(value: Any) -> Iterator[str]:
    """The keys and string values in the JSON `value`."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _iterate_strings([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_strings(item)


def _contains_words(rendered: str, text: str) -> bool:
    """Whether the words of `text` are in `rendered`, in order. A template may change white space, case and escapes."""
    if text.strip() in rendered or json.dumps(text)[1:-1] in rendered:
        return True
    rendered = rendered.casefold()
    position = 0
    for word in _WORD_PATTERN.findall(_CONTROL_PATTERN.sub(" ", text).casefold()):
        position = rendered.find(word, position)
        if position < 0:
            return False
        position += len(word)
    return True
