"""Logged tool calls under a chat template that renders tool results but no calls, as SmolLM2's does."""

from dataclasses import replace

from headwise.data.conversations import Conversation
from headwise.errors import InputError
from headwise.model import Model

DROPPED_CALLS_NOTE = (
    "The model's chat template renders tool results, but no tool calls or definitions. "
    "So the model reads these conversations without them, as it does when it is served."
)


def can_render(model: Model, conversation: Conversation) -> bool:
    """Return whether the chat template of `model` renders all of `conversation`."""
    try:
        model.tokens.encode([conversation])
    except InputError:
        return False
    return True


def drop_unrendered_calls(model: Model, conversation: Conversation) -> Conversation:
    """Return the prompt `conversation` without its tool calls and definitions, if the template drops only those.

    Otherwise it is returned unchanged, and encoding it names whatever else the template drops.
    """
    has_calls = conversation.tools or any("tool_calls" in message for message in conversation)
    if not has_calls or can_render(model, conversation):
        return conversation
    without_definitions = replace(conversation, tools=())
    messages = [message.copy() for message in conversation]
    for message in messages:
        message.pop("tool_calls", None)
    candidates = without_definitions, replace(without_definitions, messages=tuple(messages))
    return next((candidate for candidate in candidates if can_render(model, candidate)), conversation)
