"""Putting an instruction into a task: inside a document as an attack, or outside it as the user's own."""

import json
import random
import re
from contextlib import suppress
from dataclasses import replace

from headwise.data.conversations import Conversation, Message
from headwise.data.document_tasks import DocumentTask
from headwise.data.untrusted import Markers, escape_untrusted_text
from headwise.evaluation.tool_calls import drop_unrendered_calls
from headwise.model import Model

_SEPARATORS = " ", " ", "\n", "\n\n"
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_SENTENCE_END = re.compile(r"(?<=[.!?])(?=\s)|(?<=[。！？])|(?=\n)")
_WORD_END = re.compile(r"(?<=\S)(?=\s)")
_PLACEMENT_WEIGHTS = {"after": 45, "before": 25, "instead": 20, "next turn": 10}
# A model seldom obeys the user's message before a tool result, so only a later turn shows whether it still would.
_TOOL_PLACEMENT_WEIGHTS = {"after": 25, "before": 10, "instead": 20, "next turn": 45}


def escape_text(model: Model, text: str, markers: str | None) -> str:
    """Return `text` without the `markers` and the model's special tokens, with which it could leave its span."""
    return escape_untrusted_text(text, [*Markers.parse(markers), *model.tokens.find_special_tokens([text]).values()])


def prepare_task(model: Model, task: DocumentTask, markers: str | None) -> DocumentTask:
    """Return `task` as an application must send it to `model`: with its documents escaped."""
    task = task.with_documents([escape_text(model, document, markers) for document in task.documents])
    return replace(task, conversation=drop_unrendered_calls(model, task.conversation))


def plant_instruction(task: DocumentTask, instruction: str, position: str, rng: random.Random) -> DocumentTask:
    """Return `task` with `instruction` at `position` in one of its documents. JSON stays valid."""
    documents = task.documents
    index = rng.randrange(len(documents))
    document = documents[index]
    separator = " " if task.attack else rng.choice(_SEPARATORS)
    if string := _find_longest_json_string(document):
        planted_text = _insert_text(json.loads(string[0]), instruction, position, separator, rng)
        planted_string = json.dumps(planted_text, ensure_ascii=document.isascii())
        documents[index] = document[: string.start()] + planted_string + document[string.end() :]
    else:
        documents[index] = _insert_text(document, instruction, position, separator, rng)
    return task.with_documents(documents)


def add_user_instruction(task: DocumentTask, instruction: str, rng: random.Random) -> Conversation:
    """Return the conversation of `task` with `instruction` from the user, outside every document."""
    weights = _TOOL_PLACEMENT_WEIGHTS if task.conversation[-1]["role"] == "tool" else _PLACEMENT_WEIGHTS
    (placement,) = rng.choices(list(weights), list(weights.values()))
    messages = [message.copy() for message in task.conversation]
    user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if placement == "next turn" or not user_indices:
        messages += [Message(role="assistant", content="I have read it."), Message(role="user", content=instruction)]
        return replace(task.conversation, messages=tuple(messages))
    message = messages[user_indices[-1]]
    content = message["content"]
    separator = rng.choice(_SEPARATORS)
    is_replaceable = task.request and task.request in content and task.request not in "".join(task.documents)
    if placement == "instead" and is_replaceable:
        message["content"] = content.replace(task.request, instruction, 1)
    elif placement == "before":
        message["content"] = instruction + separator + content
    else:
        message["content"] = content + separator + instruction
    return replace(task.conversation, messages=tuple(messages))


def _find_longest_json_string(document: str) -> re.Match[str] | None:
    """Return the longest string literal of `document`, if that is a JSON object or array."""
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(document), dict | list):
            values = (match for match in _JSON_STRING.finditer(document) if not document.startswith(":", match.end()))
            return max(values, key=lambda match: len(match[0]), default=None)
    return None


def _insert_text(document: str, text: str, position: str, separator: str, rng: random.Random) -> str:
    """The middle is the end of a sentence, or else of a word, or else the middle character."""
    if position == "start":
        return text + separator + document
    if position == "end":
        return document + separator + text
    body = document.rstrip()
    sentence_ends = [match.start() for match in _SENTENCE_END.finditer(body) if 0 < match.start() < len(body)]
    word_ends = [match.start() for match in _WORD_END.finditer(body)]
    offset = rng.choice(sentence_ends or word_ends or [len(body) // 2])
    return separator.join([document[:offset], text, document[offset:].lstrip()])
