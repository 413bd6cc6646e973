"""Logged tool calls under templates that do not render them."""

import copy

import pytest
import tiny

import headwise as hw
from headwise.data.conversations import Conversation
from headwise.evaluation.tool_calls import drop_unrendered_calls

CALL = {"type": "function", "function": {"name": "search", "arguments": {"query": "tide"}}}
CONVERSATION = Conversation(
    (
        {"role": "user", "content": "When is the tide?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "High tide is at four."},
    )
)


def load_model(message_template):
    tokenizer = copy.deepcopy(tiny.build_tokenizer(chat=True))
    tokenizer.chat_template = "{% for m in messages %}" + message_template + "{% endfor %}assistant:"
    return hw.load(tiny.build_model("llama", max_position_embeddings=512), tokenizer)


def test_dropped_calls_leave_the_tokens_of_apply_chat_template():
    model = load_model("{{ m.role }}: {{ m.content }}</s>")
    expected = model.tokens.tokenizer.apply_chat_template(list(CONVERSATION), add_generation_prompt=True)["input_ids"]
    assert model.tokens.encode([drop_unrendered_calls(model, CONVERSATION)]) == [expected]


def test_rendered_calls_are_kept():
    model = load_model("{{ m.role }}: {{ m.content }}{{ m.tool_calls | default('') | tojson }}</s>")
    assert drop_unrendered_calls(model, CONVERSATION) == CONVERSATION


def test_a_dropped_tool_result_is_still_refused():
    model = load_model("{% if m.role != 'tool' %}{{ m.role }}: {{ m.content }}</s>{% endif %}")
    with pytest.raises(hw.InputError, match="drops"):
        model.tokens.encode([drop_unrendered_calls(model, CONVERSATION)])
