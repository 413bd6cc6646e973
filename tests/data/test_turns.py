"""The turns of a chat log: which there are, their documents, their groups and their repeats."""

import pytest

from headwise.data.document_tasks import load_logged_tasks
from headwise.data.facts import load_facts
from headwise.data.turns import iter_turns, read_log_rows, remove_repeated_turns

TOOL_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "search", "arguments": "{}"}}]}


def build_messages(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def read_turns(*records):
    return [turn for row in read_log_rows(list(records)) for turn in iter_turns(row)]


def test_each_text_reply_is_a_turn_with_all_earlier_documents():
    messages = [
        *build_messages("Hello", "Hi!", "<document>Lima is dry.</document> Is it wet?", "<think>Hm.</think> No."),
        *build_messages("Thanks", None, "And Oslo?"),
        TOOL_CALL,
        {"role": "tool", "content": "Oslo is wet."},
    ]
    turns = read_turns({"messages": messages})
    assert [(turn.message_index, turn.reply, turn.has_new_documents) for turn in turns] == [
        (1, "Hi!", False),
        (3, "No.", True),
        (5, None, False),
        (9, None, True),
    ]
    documents = [[span.get_text(turn.prompt) for span in turn.documents] for turn in turns]
    assert documents == [[], ["Lima is dry."], ["Lima is dry."], ["Lima is dry.", "Oslo is wet."]]
    assert [turn.question for turn in turns] == ["Hello", "Is it wet?", "Thanks", "And Oslo?"]


def test_a_log_of_api_calls_counts_each_turn_once_in_one_group():
    messages = build_messages("<document>Lima is dry.</document> Is it wet there?", "No.", "Never?", "Rarely.")
    other_messages = build_messages("<document>Oslo is wet.</document> Is it wet there?", "Yes.")
    records = [{"messages": messages[:length]} for length in (1, 2, 3, 4)] + [{"messages": other_messages}]
    turns = remove_repeated_turns(read_turns(*records))
    assert [(turn.row.number, turn.row.group, turn.reply) for turn in turns] == [
        (2, 0, "No."),
        (4, 0, "Rarely."),
        (5, 1, "Yes."),
    ]


def test_conversation_ids_join_different_rows_and_separate_equal_ones():
    records = [
        {"session_id": session_id, "messages": build_messages(question, "Yes.")}
        for session_id, question in (("a", "Is it wet?"), ("b", "Is it wet?"), ("a", "Is it cold?"))
    ]
    assert [turn.row.group for turn in remove_repeated_turns(read_turns(*records))] == [0, 1, 0]


@pytest.mark.parametrize("thinking", ["<think>Hm.</think>", "[THINK]Hm.[/THINK]", "Hm.</think>"])
def test_every_reader_of_logs_removes_the_thinking_of_a_reply(thinking):
    records = [{"messages": build_messages("<document>Lima is dry.</document> Is Lima wet?", f"{thinking}\nNo.")}]
    assert [turn.reply for turn in read_turns(*records)] == ["No."]
    assert [case.context_answers for case in load_facts(records).cases()] == [("No.",)]
    assert [task.answers for task in load_logged_tasks(records, None)] == [("No.",)]


def test_a_reply_that_mentions_thinking_tags_stays_whole():
    reply = "Reasoning goes between <think> and </think> in this format."
    assert [turn.reply for turn in read_turns({"messages": build_messages("How is it marked?", reply)})] == [reply]
