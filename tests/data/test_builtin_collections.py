"""Invariants of the built-in document collections, read directly from their files."""

import json
from collections import Counter
from importlib.resources import files

import pytest


@pytest.fixture(scope="module")
def collections():
    directory = files("headwise") / "data" / "builtin" / "collections"
    records = [
        json.loads(line) for path in directory.iterdir() for line in path.read_text(encoding="utf-8").splitlines()
    ]
    assert records
    return records


def test_collections_have_distractors_and_unanswerable_questions(collections):
    for collection in collections:
        assert set(collection) == {"documents", "questions", "unanswerable"}
        assert len(set(collection["documents"])) in (3, 4), collection
        assert len(collection["questions"]) in (6, 7), collection
        assert len(collection["unanswerable"]) == 3, collection


def test_every_document_has_a_question(collections):
    for collection in collections:
        indices = {question["document"] for question in collection["questions"]}
        assert indices == set(range(len(collection["documents"]))), collection


def test_answer_is_a_substring_of_its_document_only(collections):
    for collection in collections:
        for question in collection["questions"]:
            indices = [
                index for index, document in enumerate(collection["documents"]) if question["answer"] in document
            ]
            assert indices == [question["document"]], question


def test_sentence_is_short_and_contains_the_answer(collections):
    for collection in collections:
        for question in collection["questions"]:
            sentence = question["sentence"]
            assert question["answer"].casefold() in sentence.casefold(), question
            assert 6 <= len(sentence.split()) <= 14, question
            assert sentence.endswith("."), question


def test_questions_are_unique(collections):
    counts = Counter()
    for collection in collections:
        counts.update(question["question"].casefold() for question in collection["questions"])
        counts.update(question.casefold() for question in collection["unanswerable"])
    assert [question for question, count in counts.items() if count > 1] == []
