"""The conversation type that readers, training, evaluation, the explorer and the model card share."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict, overload


class Message(TypedDict):
    """One message in OpenAI's form. The `arguments` of a tool call are a mapping, as chat templates take them."""

    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


type Reply = str | Message
"""An assistant's reply: its text, or its whole message if it has tool calls or reasoning."""


def to_assistant_message(reply: Reply) -> Message:
    return Message(role="assistant", content=reply) if isinstance(reply, str) else reply


def format_reply(reply: Reply) -> str:
    """Return the reasoning, content and tool calls of `reply` as one text, for display and comparison."""
    if isinstance(reply, str):
        return reply
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in reply.get("tool_calls", ())]
    return "\n".join(filter(None, [reply.get("reasoning_content"), reply["content"], *calls]))


@dataclass(frozen=True)
class Conversation(Sequence[Message]):
    """A sequence of `messages`, with the JSON schemas of the `tools` that the model may call."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    location: str = field(default="", compare=False, repr=False)
    """The source and row, for error messages."""

    @overload
    def __getitem__(self, index: int) -> Message: ...

    @overload
    def __getitem__(self, index: slice) -> Conversation: ...

    def __getitem__(self, index: int | slice) -> Message | Conversation:
        if isinstance(index, slice):
            return Conversation(self.messages[index], self.tools, self.location)
        return self.messages[index]

    def __len__(self) -> int:
        return len(self.messages)

    def __eq__(self, other: object) -> bool:
        """A conversation without tools also equals the tuple of its messages."""
        if isinstance(other, tuple):
            other = Conversation(other)
        if not isinstance(other, Conversation):
            return NotImplemented
        return self.messages == other.messages and self.tools == other.tools

    def __hash__(self) -> int:
        return hash(json.dumps([self.messages, self.tools], sort_keys=True))

    def replace_content(self, message_index: int, content: str) -> Conversation:
        """Return a copy in which the message at `message_index` has `content`."""
        messages = list(self.messages)
        messages[message_index] = {**messages[message_index], "content": content}
        return Conversation(tuple(messages), self.tools, self.location)
