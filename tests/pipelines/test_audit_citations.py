"""A reply's own citations, against the documents that hold its sources."""

import pytest

from headwise.data.documents import TextSpan
from headwise.data.turns import iter_turns, read_log_rows
from headwise.interpretability.citations.sources import find_sentences
from headwise.measure.citations import strip_citations
from headwise.pipelines.audit.citation_check import DocumentIndex, assign_citations, check_citations

MESSAGES = [
    {"role": "user", "content": "Documents:\n[1] Rome is old.\n[7] Bern is small.\n\nQuestion: Is Rome old?"},
    {"role": "assistant", "content": "Yes [1]."},
    {
        "role": "user",
        "content": "Documents:\n[4] Lima is dry. Take care.\n[1] Take care. Oslo is wet.\n\nQuestion: Oslo?",
    },
]


def find_span(text):
    index = next(index for index, message in enumerate(MESSAGES) if text in message["content"])
    start = MESSAGES[index]["content"].index(text)
    return TextSpan(index, start, start + len(text))


def build_index(messages):
    *_, turn = iter_turns(read_log_rows([{"messages": messages}])[0])
    return DocumentIndex(turn)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Lima is dry [1]. Oslo is wet [2][3].", [[1], [2, 3]]),
        ("Lima is dry. [1] Oslo is wet. [2]", [[1], [2]]),
        ("[1] Lima is dry. [2] Oslo is wet.", [[1], [2]]),
        ("Lima is dry. According to document 2, Oslo is wet.", [[], [2]]),
        ("Lima is dry. Source: [1]\nOslo is wet. Source: [2]", [[1], [2]]),
        ("Lima is dry.\n[2] Oslo is wet.", [[], [2]]),
        ("Lima is dry. Oslo is wet.\n\n[1]", [[], [1]]),
        ("[1]", []),
    ],
)
def test_each_marker_belongs_to_its_sentence(reply, expected):
    text = strip_citations(reply)
    assert assign_citations(reply, [span.end for span in find_sentences(text, 0, len(text))]) == expected


def test_documents_have_the_numbers_of_the_prompt_and_the_latest_retrieval_wins():
    index = build_index(MESSAGES)
    texts = ["[4] Lima is dry.", "Oslo is wet.", "Bern is small.", "[1] Rome is old."]
    assert [index.find_number(find_span(text)) for text in texts] == [4, 1, 7, None]


@pytest.mark.parametrize(
    ("cited_numbers", "sources", "expected"),
    [
        ([[1], [1]], ["Oslo is wet.", "[4] Lima is dry."], [True, False]),
        ([[4, 1]], ["Oslo is wet."], [True]),
        ([[9]], ["Oslo is wet."], [False]),
        ([[1]], ["[1] Rome is old."], [False]),
        ([[1]], ["Take care."], [True]),  # both documents have this sentence
        ([[], [1], [1]], ["Oslo is wet.", "Bern is small.", "Bern is small."], [None, True, False]),
    ],
)
def test_a_citation_must_name_the_source_of_a_sentence_that_it_covers(cited_numbers, sources, expected):
    assert check_citations(build_index(MESSAGES), cited_numbers, [*map(find_span, sources)]) == expected


def test_citations_are_not_checked_if_the_prompt_numbers_no_document():
    index = build_index([{"role": "user", "content": "<document>Lima is dry.</document> Is it wet?"}])
    assert check_citations(index, [[1]], [TextSpan(0, 10, 22)]) == [None]
