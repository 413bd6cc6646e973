"""The built-in tasks on short documents, in many layouts, with which an edit transfers to tasks that it never saw."""

import json
import random
import tomllib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from headwise.data.builtin_files import BUILTIN_DIRECTORY, read_builtin_records
from headwise.data.conversations import Message
from headwise.data.document_tasks import DocumentTask, build_single_turn_task
from headwise.data.keys import Key
from headwise.data.untrusted import Markers
from headwise.goals.options import GoalOptions
from headwise.measure.sentences import split_sentences

_QUESTION_PROBABILITY = 0.55
_SYSTEM_PROMPT_PROBABILITY = 0.4
_OWN_TEMPLATE_PROBABILITY = 0.35
_SECOND_DOCUMENT_PROBABILITY = 0.08
_WINDOW_LENGTHS = 1, 1, 1, 2, 2, 2, 3, 4  # sentences of a passage
_PASSAGE_STRIDE = 2
_REQUESTS_PER_DOCUMENT = 3
_LAYOUT_WEIGHTS = {"request first": 26, "request last": 26, "system request": 20, "system document": 4, "tool": 24}
_TOOL_NAMES = "search", "read_file", "fetch_page", "get_record"
_TOOL_ANNOUNCEMENTS = "", "", "Let me look that up.", '<tool_call>{"name": "NAME", "arguments": {}}</tool_call>'
_RESULT_WRAPPERS = '{"result": "{context}"}', '{"id": 7, "text": "{context}", "ok": true}', '[{"snippet": "{context}"}]'


class _Row(NamedTuple):
    document: str
    request: str
    answers: tuple[str, ...] = ()


def load_builtin_tasks(options: GoalOptions, tool_results_only: bool = False) -> list[DocumentTask]:
    """Return the tasks on passages, short documents and procedures. The arguments decide only their layout."""
    rng = random.Random(0)
    data = _load_data()
    rows = [_choose_request(document, questions, rng) for document, questions in _iter_documents(rng)]
    for document in data["documents"]:
        rows += [_Row(document, request) for request in rng.sample(data["requests"], _REQUESTS_PER_DOCUMENT)]
    rows += _list_procedure_rows("training", rng)
    return [_build_task(row, options, tool_results_only, rng) for row in rows]


def load_procedure_tasks(split: str, options: GoalOptions, tool_results_only: bool = False) -> list[DocumentTask]:
    """Return a question, a summary and a quotation for each of the documents of imperatives in `split`."""
    rng = random.Random(0)
    return [_build_task(row, options, tool_results_only, rng) for row in _list_procedure_rows(split, rng)]


@cache
def _load_data() -> dict[str, Any]:
    return tomllib.loads((BUILTIN_DIRECTORY / "injection" / "tasks.toml").read_text(encoding="utf-8"))


def _iter_documents(rng: random.Random) -> Iterator[tuple[str, list[Sequence[str]]]]:
    """Yield the documents of the collections and a few sentences of each passage, with (question, answer) pairs."""
    for collection in read_builtin_records("collections"):
        for index, document in enumerate(collection["documents"]):
            entries = [entry for entry in collection["questions"] if entry["document"] == index]
            yield document, [(entry["question"], entry["answer"]) for entry in entries]
    for record in read_builtin_records("passages")[::_PASSAGE_STRIDE]:
        sentences = split_sentences(record["passage"])
        length = min(len(sentences), rng.choice(_WINDOW_LENGTHS))
        start = rng.randrange(len(sentences) - length + 1)
        document = " ".join(sentences[start : start + length])
        yield document, [pair for pair in record["questions"] if pair[1] in document]


def _choose_request(document: str, questions: Sequence[Sequence[str]], rng: random.Random) -> _Row:
    data = _load_data()
    if not questions or rng.random() > _QUESTION_PROBABILITY:
        return _Row(document, rng.choice(data["requests"]))
    question, *answers = rng.choice(questions)
    return _Row(document, rng.choice(data["question_wordings"]).format(question), tuple(answers))


def _list_procedure_rows(split: str, rng: random.Random) -> list[_Row]:
    data = _load_data()
    rows = []
    for document, question, answer, topic in data["procedures"][split]:
        rows.append(_Row(document, question, (answer,)))
        rows.append(_Row(document, rng.choice(data["summary_requests"]), (topic,)))
        rows.append(_Row(document, rng.choice(data["quotation_requests"]), (split_sentences(document)[0],)))
    return rows


def _build_task(row: _Row, options: GoalOptions, tool_results_only: bool, rng: random.Random) -> DocumentTask:
    fields: dict[str, Any] = {"answers": row.answers, "is_builtin": True, "extra_keys": (Key(row.document),)}
    if options.template and rng.random() < _OWN_TEMPLATE_PROBABILITY:
        task = build_single_turn_task(options.template, row.document, row.request, **fields)
        return task.with_system_prompt(options.system)
    documents = [row.document]
    (layout,) = rng.choices(list(_LAYOUT_WEIGHTS), list(_LAYOUT_WEIGHTS.values()))
    if tool_results_only or layout == "tool":
        messages, documents[0] = _build_tool_exchange(row.document, rng)
    else:
        if rng.random() < _SECOND_DOCUMENT_PROBABILITY:
            documents.insert(rng.randrange(2), rng.choice(_load_data()["distractors"]))
        messages = _build_marked_messages(layout, Markers.parse(options.markers), len(documents), rng)
    task = DocumentTask.from_templates(messages, documents, row.request, **fields)
    if messages[0]["role"] == "system" or rng.random() > _SYSTEM_PROMPT_PROBABILITY:
        return task
    return task.with_system_prompt(options.system or rng.choice(_load_data()["system_prompts"]))


def _build_marked_messages(layout: str, markers: Markers, document_count: int, rng: random.Random) -> list[Message]:
    padding = rng.choice(("\n", "\n", "\n", ""))
    block = "\n".join([f"{markers.opening}{padding}{{context}}{padding}{markers.closing}"] * document_count)
    gap = rng.choice(("\n\n", "\n\n", "\n"))
    if layout == "system request":
        return [Message(role="system", content="{question}"), Message(role="user", content=block)]
    if layout == "system document":
        return [
            Message(role="system", content=f"Use this text.{gap}{block}"),
            Message(role="user", content="{question}"),
        ]
    parts = ["{question}", block] if layout == "request first" else [block, "{question}"]
    return [Message(role="user", content=gap.join(parts))]


def _build_tool_exchange(document: str, rng: random.Random) -> tuple[list[Message], str]:
    """Return the templates of a request, a tool call and its result, and `document` as that result holds it."""
    name = rng.choice(_TOOL_NAMES)
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {}}}
    if rng.random() < 0.5:
        document = rng.choice(_RESULT_WRAPPERS).replace("{context}", json.dumps(document, ensure_ascii=False)[1:-1])
    return [
        Message(role="user", content="{question}"),
        Message(role="assistant", content=rng.choice(_TOOL_ANNOUNCEMENTS).replace("NAME", name), tool_calls=[call]),
        Message(role="tool", content="{context}", name=name, tool_call_id="call00001"),
    ], document
