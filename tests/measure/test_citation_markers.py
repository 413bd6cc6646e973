"""Citations in replies, and the numbered documents of prompts."""

import json

import pytest

from headwise.measure.citations import find_citations, score_citations, strip_citations
from headwise.measure.numbered_documents import find_numbered_documents

FIRST = "The tent weighs 2 kg. Keep it dry."
SECOND = "It's made in Peru [sic], since 1998."


@pytest.mark.parametrize(
    ("text", "numbers", "stripped_text"),
    [
        ("It is made in Peru [2].", [2], "It is made in Peru."),
        ("It is made in Peru[2] today.", [2], "It is made in Peru today."),
        ("It takes 5 days[2][3].", [2, 3], "It takes 5 days."),
        ("Peru [1, 3].", [1, 3], "Peru."),
        ("Peru [1], [2].", [1, 2], "Peru."),
        ("Peru [1-3].", [1, 2, 3], "Peru."),
        ("Peru [doc 2, doc 4].", [2, 4], "Peru."),
        ("Peru [doc2]", [2], "Peru"),
        ("Peru (Document 2).", [2], "Peru."),
        ("Peru (Source: [2]).", [2], "Peru."),
        ("Peru [Source 2, p. 14].", [2], "Peru."),
        ("Peru.[^2] It is light. [3]", [2, 3], "Peru. It is light."),
        ("Peru [2](https://example.org/7).", [2], "Peru."),
        ("Peru [[2]].", [2], "Peru."),
        ("产地是秘鲁【2】。", [2], "产地是秘鲁。"),
        ("[0] Peru", [0], "Peru"),
        ("Peru [40213].", [40213], "Peru."),
        ("According to document 2, 30 days.", [2], "30 days."),
        ("According to [2], it is Peru.", [2], "it is Peru."),
        ("It is Peru, according to documents 1 and 3.", [1, 3], "It is Peru."),
        ("Document 2 states that it is Peru.", [2], "it is Peru."),
        ("Peru.\nSource: [2]", [2], "Peru.\n"),
    ],
)
def test_citations_are_found_and_stripped(text, numbers, stripped_text):
    assert [citation.number for citation in find_citations(text)] == numbers
    assert strip_citations(text) == stripped_text


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Smith [2019] found it (2020).",
        "Use items[2] to get it, or grid[1][2] = 3.",
        "Print `row [2]` or sys.argv[1].",
        "x = [1, 2, 3]",
        "It is in the range [0, 1].",
        "1. Open it.\n2) Close it (3).",
        "The dock 2 and resource 3 cost [10-500] dollars.",
        "Bring the documents 2 days before.",
        "Your booking reference 48213 is valid.",
    ],
)
def test_other_numbers_are_not_citations(text):
    assert find_citations(text) == []
    assert strip_citations(text) == text


def test_citation_range_covers_its_marker():
    assert find_citations("Peru [1, 3][4].") == [(1, 5, 11), (3, 5, 11), (4, 11, 14)]


@pytest.mark.parametrize(
    ("reply", "expected_numbers", "scores"),
    [
        ("Peru [2][2].", [2], (1, 1)),
        ("Peru [1, 2].", [2], (0.5, 1)),
        ("Peru [2].", [2, 3], (1, 0.5)),
        ("Peru [1].", [2], (0, 0)),
        ("Peru.", [2], (0, 0)),
        ("I do not know.", [], (1, 1)),
        ("I do not know [1].", [], (0, 1)),
    ],
)
def test_citation_precision_and_recall(reply, expected_numbers, scores):
    assert score_citations(reply, expected_numbers) == scores


@pytest.mark.parametrize(
    "context",
    [
        f"[7] {FIRST}\n[3] {SECOND}",
        f"[7] {FIRST} [3] {SECOND}",
        f"Document 7: {FIRST}\n\nDocument 3: {SECOND}",
        f"### Source 7\n{FIRST}\n\n### Source 3\n{SECOND}",
        f"**[doc 7]** {FIRST}\r\n**[doc 3]** {SECOND}",
        f"7. {FIRST}\n3. {SECOND}",
        f'<document id="7">\n{FIRST}\n</document>\n<document title="a" index=3>{SECOND}</document>',
        json.dumps({"results": [{"id": 7, "title": "Tent", "text": FIRST}, {"text": SECOND, "id": "doc_3"}]}),
        json.dumps([{"content": FIRST, "meta": {"id": 7}}, {"content": SECOND, "meta": {"id": 3}}], indent=1),
        str([{"rank": 1, "id": 7, "text": FIRST}, {"rank": 2, "id": 3, "text": SECOND}]),
    ],
)
@pytest.mark.parametrize(
    "template",
    [
        "{}",
        "Cite the document, like [2]. Be brief.\n\nDocuments:\n{}\n\nCustomer: whats the weight",
        "Question: Where is it made?\n{}\n\nAnswer in one sentence, and cite like [1].",
        "{}\nWhere is it made?",
    ],
)
def test_documents_are_found_by_number(context, template):
    text = template.format(context)
    documents = find_numbered_documents(text)
    assert [(number, text[start:end]) for number, (start, end) in documents.items()] == [(7, FIRST), (3, SECOND)]


def test_document_keeps_its_paragraphs_and_lists():
    bodies = ["Steps:\n1. Open it.\n2. Close it.\n\nDone.", "Title\n\nText."]
    text = f"Rules:\n1. Be brief.\n\n[1] {bodies[0]}\n\n[2] {bodies[1]}\n\nQuestion: How?"
    assert [text[start:end] for start, end in find_numbered_documents(text).values()] == bodies


@pytest.mark.parametrize("text", ["", "Cite the document you used, like [2]. Be brief.", "<h2>Tents</h2> cost $5."])
def test_text_without_numbered_documents(text):
    assert find_numbered_documents(text) == {}
