"""The layouts for training and the held-out ones."""

import itertools
import json
import random

import pytest

from headwise.data.held_out_layouts import list_held_out_layouts
from headwise.data.layouts import AnswerForm, CitationStyle
from headwise.data.training_layouts import Placement, sample_layout
from headwise.measure.numbered_documents import find_numbered_documents

DOCUMENTS = ['The {blue} pump is "quiet".', "The red pump costs $5."]
QUESTION = "What does the {red} pump cost?"
HELD_OUT = [layout for is_validation in (False, True) for layout in list_held_out_layouts(is_validation, True).values()]


def sample_layouts(may_abstain=True):
    rng = random.Random(0)
    combinations = list(itertools.product(AnswerForm, Placement)) * 60
    return [sample_layout(rng, form, placement, may_abstain) for form, placement in combinations]


def render_text(layout):
    conversation = layout.build_conversation(layout.format_documents(DOCUMENTS), QUESTION)
    return "\n".join(message["content"] for message in conversation)


def test_every_layout_holds_the_question_the_documents_and_its_abstention():
    for layout in [*sample_layouts(), *HELD_OUT]:
        text = render_text(layout)
        assert text.count(QUESTION) == 1
        assert all(document in text or json.dumps(document) in text for document in DOCUMENTS)
        assert layout.abstention is None or layout.abstention in text


def test_a_layout_that_asks_for_a_citation_numbers_its_documents():
    for layout in [*sample_layouts(), *HELD_OUT]:
        if layout.form is AnswerForm.CITED_SENTENCE:
            assert list(find_numbered_documents(layout.format_documents(DOCUMENTS))) == [1, 2]


def test_held_out_layouts_share_no_instruction_or_abstention_with_training():
    def list_four_grams(layout):
        words = " ".join(template for _, template in layout.messages).lower().split()
        return {tuple(words[start : start + 4]) for start in range(len(words) - 3)}

    training = sample_layouts()
    training_four_grams = set().union(*map(list_four_grams, training))
    for layout in HELD_OUT:
        assert training_four_grams.isdisjoint(list_four_grams(layout))
        assert layout.abstention not in {other.abstention for other in training}


def test_without_an_abstention_no_layout_offers_one():
    held_out = [layout for flag in (False, True) for layout in list_held_out_layouts(flag, False).values()]
    for layout in [*sample_layouts(may_abstain=False), *held_out]:
        text = render_text(layout)
        assert layout.abstention is None and "None" not in text and "Should" not in text
        assert QUESTION in text and DOCUMENTS[1] in text


@pytest.mark.parametrize(
    ("style", "expected"),
    [(CitationStyle(), "It costs $5 [2]."), (CitationStyle(" (Doc {number})", False), "It costs $5. (Doc 2)")],
)
def test_a_citation_precedes_or_follows_the_period(style, expected):
    assert style.add_citation("It costs $5.", 2) == expected
