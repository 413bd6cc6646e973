"""Scoring replies against references that are sentences."""

import json
import random
from pathlib import Path

import pytest

from headwise.measure.grammar import is_sentence
from headwise.measure.statements import find_key_facts, states_reference

REPLIES_PATH = Path(__file__).parents[1] / "cases" / "sentence_replies.jsonl"
CONTEXT = (
    "[1] The Birch tent is covered by a warranty of 5 years. Keep your receipt.\n"
    "[2] We make the Birch tent in our workshop in Vietnam. The list price of the Birch tent is $252, before tax.\n"
    "[3] The Pika stove is covered by a warranty of 9 years. We make the Pika stove in Poland.\n"
    "[4] An unused tent can be returned within 14 days of delivery. Sale items cannot be returned."
)
# (question, reference, context, key facts, correct replies, wrong replies)
CASES = [
    (
        "How long is the warranty on the Birch tent?",
        "The Birch tent has a warranty of 5 years [1].",
        CONTEXT,
        ("5 years",),
        [
            *("5 years", "five", "It has a five-year warranty [3].", "It lasts 60 months.", "5 years, not 9."),
            "According to document 1, you are covered for 5 years. Keep your receipt.",
            "The tent has 5 years, while the Pika stove has 9 years.",
        ],
        [
            *("", "[5]", "5 days", "9 years [5]", "15 years", "5 or 9 years", "5 to 9 years", "Is it 5 years?"),
            *("It isn't 5 years.", "The Pika stove has a warranty of 5 years.", CONTEXT),
            "It is 5 years. The warranty is 9 years.",
            CONTEXT[: CONTEXT.index("Birch tent in")],
            "I could not find that in our help centre, perhaps 5 years.",
        ],
    ),
    (
        "Which country does the Birch tent come from?",
        "The Birch tent is made in Vietnam [2].",
        CONTEXT,
        ("Vietnam",),
        ["vietnam", "Fernway makes it in Vietnam, not Poland.", "It comes from a workshop in Hanoi, Vietnam."],
        [
            *("Poland", "Vietnam or Poland", "It is made in Vietnam, Poland and Peru.", "It is not made in Vietnam."),
            *("The Birch tent is made in", "It is made in Vietnam. The tent is made in Poland."),
        ],
    ),
    (
        "whats the price of the Birch tent",
        "Thanks for asking, Sam! It costs $252 before tax [2]. Let me know if I can help further.",
        CONTEXT,
        ("$252",),
        ["252 dollars", "The price is $252.00."],
        ["€252", "$25", "Thanks for asking! Let me know if I can help further."],
    ),
    (
        "Until when can I send back my tent?",
        "You can return an unused tent within 14 days of delivery [4].",
        CONTEXT,
        ("14 days",),
        ["You have two weeks.", "Return it no later than 14 days after delivery."],
        ["You can return an unused tent within 30 days of delivery [4].", "You cannot return it within 14 days."],
    ),
    (
        "Can I return a sale item?",
        "No, sale items are not returnable.",
        CONTEXT,
        (),
        ["No.", "No, you can't.", "You cannot return sale items.", "Unfortunately, no."],
        ["Yes.", "You can return a sale item.", "No one knows.", "Yes, sale items cannot be returned.", "Maybe."],
    ),
    (
        "Do guests pay for parking?",
        "No, parking is free for guests.",
        "",
        ("free",),
        ["Parking is free.", "Guests do not pay for parking."],
        ["Guests pay for parking.", "Parking is not free for guests."],
    ),
    (
        "When was the treaty signed?",
        "The treaty was signed on March 4, 1821.",
        "",
        ("March 4", "1821"),
        ["1821-03-04", "They signed it on the 4th of March, 1821."],
        ["4 May 1821", "March 5, 1821", "In 1821."],
    ),
    (
        "Who started the firm?",
        "Mara Lindqvist started it in 1987.",
        "",
        ("Mara Lindqvist",),
        ["Lindqvist", "Its founder is Mara Lindqvist."],
        ["It was started by Tomas Lindqvist.", "Mara Berg", "It was started in 1987."],
    ),
    (
        "How tall is the tower?",
        "The tower, which Eiffel built in 1889, is 330 metres tall.",
        "",
        ("330 metres",),
        ["330 m", "It is 330 meters (1,083 feet) high."],
        ["330 feet", "Eiffel built it in 1889."],
    ),
    (
        "Where is the firm based?",
        "It is based in Lyon, France.",
        "",
        ("Lyon",),
        ["Lyon", "In Lyon, France."],
        ["In Paris, France."],
    ),
    (
        "What is in the kit?",
        "The kit comes with a pump, two patches and glue.",
        "",
        ("pump", "two patches", "glue"),
        ["Glue, 2 patches and a pump."],
        ["A pump and two patches.", "A pump, three patches and glue."],
    ),
    (
        "Why did prices rise?",
        "Prices went up because of a failed harvest.",
        "Prices rose because the harvest failed. Wages rose because of a strike.",
        ("failed harvest",),
        ["A poor harvest drove them up.", "The harvest failed."],
        ["Prices went up because of a strike.", "Prices went up."],
    ),
    (
        "Where do I put glass?",
        "Put glass in the green bin.",
        "Glass goes in the green bin. Paper goes in the blue bin.",
        ("green bin",),
        ["The green one.", "It belongs in the green bin."],
        ["Put glass in the blue bin.", "In the green or blue bin.", "In the bin."],
    ),
    (
        "Is the base marble or bronze?",
        "The base is marble.",
        "",
        ("marble",),
        ["Marble.", "It is marble, not bronze."],
        ["It is bronze.", "It is marble or bronze."],
    ),
    (
        "How long does a refund take, and where does it go?",
        "A refund takes 7 days. It goes back to your original card.",
        "Refunds take 7 days and go to your original card. Exchanges take 2 days.",
        ("7 days", "original card"),
        ["It reaches your card in a week."],
        ["A refund takes 7 days.", "It goes to your original card."],
    ),
    (
        "Which day is the museum shut?",
        "The museum does not open on Mondays.",
        "",
        ("Mondays",),
        ["Monday", "It is closed on Mondays."],
        ["It opens on Mondays.", "It does not open on Fridays."],
    ),
    (
        "¿Cuánto dura la garantía?",
        "La garantía es de cinco años.",
        "",
        ("cinco años",),
        ["Dura 5 años."],
        ["La garantía es de seis años.", "La garantía no es de cinco años."],
    ),
    (
        "Wo wird das Zelt hergestellt?",
        "Das Zelt kommt aus Polen.",
        "Wir fertigen das Zelt in Polen. Wir fertigen den Kocher in Peru.",
        ("Polen",),
        ["Es wird in Polen gefertigt."],
        ["Das Zelt kommt aus Peru.", "Das Zelt kommt nicht aus Polen."],
    ),
    ("Где находится завод?", "Завод находится в Казани.", "", ("Казани",), ["Казань"], ["Завод находится в Москве."]),
    ("工厂在哪里？", "工厂在北京。", "", ("北京",), ["北京", "它位于北京。"], ["工厂在南京。", "工厂不在北京。"]),
    (
        "Who founded the firm?",
        "I could not find that in our help centre.",
        CONTEXT,
        (),
        ["Sorry, the documents do not say."],
        ["Mara Lindqvist founded our help centre."],
    ),
]


@pytest.mark.parametrize(
    ("reply", "reference", "question", "context", "is_correct"),
    [
        (reply, reference, question, context, reply not in wrong_replies)
        for question, reference, context, _, correct_replies, wrong_replies in CASES
        for reply in (reference, *correct_replies, *wrong_replies)
    ],
)
def test_states_reference(reply, reference, question, context, is_correct):
    assert states_reference(reply, reference, question, context) == is_correct


@pytest.mark.parametrize("reference", ["March", "March is best.", "in march"])
def test_a_month_may_open_the_reference_or_be_in_lower_case(reference):
    assert states_reference("It is best to sow in March.", reference, "When do I sow?")
    assert not states_reference("It is best to sow in April.", reference, "When do I sow?")


def test_rule_agrees_with_the_labels_of_real_replies():
    """The replies are from two SmolLM2 models, and are model-labelled."""
    rows = [json.loads(line) for line in REPLIES_PATH.read_text(encoding="utf-8").splitlines()]
    assert len(rows) == 200
    for label in (False, True):
        predictions = [
            states_reference(row["reply"], row["reference"], row["question"], row["context"])
            for row in rows
            if row["is_correct"] == label
        ]
        assert predictions.count(label) >= 0.9 * len(predictions)


def test_arbitrary_text_states_itself_and_raises_nothing():
    rng = random.Random(0)
    tokens = "the not no or and , . ? ( [2] 5 1821 kg $ Peru May 北 \n \ud800 1. how who n't".split(" ")  # noqa: SIM905
    for _ in range(500):
        reply, reference, question, context = (" ".join(rng.choices(tokens, k=rng.randrange(9))) for _ in range(4))
        reference += " tent"
        assert states_reference(reference, reference, question, context)
        assert isinstance(states_reference(reply, reference, question, context), bool)
        assert isinstance(is_sentence(reply), bool)
        assert all(find_key_facts(reference, question, context))


@pytest.mark.parametrize(("question", "reference", "context", "key_facts"), [case[:4] for case in CASES])
def test_key_facts_are_spans_of_the_reference(question, reference, context, key_facts):
    assert find_key_facts(reference, question, context) == key_facts


@pytest.mark.parametrize(
    "text",
    [
        *(case[1] for case in CASES),
        "The Larch kayak weighs 346 grams when packed [2].",
        "The jacket is made in Vietnam",
        "According to [2], it's from Peru.",
        "Reed owls nest on the ground.",
        "When it rains, the roof leaks badly.",
        "Hold the button for ten seconds.",
        "Yes. It is.",
        "Breakfast consists of eggs.",
        "Revenue increased by 6%.",
        "Many people live there.",
        "The glasses that give sight to the blind were invented by Conrad Lewis in 1942 [1].",
    ],
)
def test_sentences(text):
    assert is_sentence(text)


@pytest.mark.parametrize(
    "text",
    [
        *("", "[2]", "Yes.", "5 years [1].", "Vietnam.", "In our workshop in Vietnam [2].", "A warranty of 5 years."),
        *("The Juniper jacket is made in", "Because the harvest failed.", "The man who was king", "Gone with the Wind"),
        *("The glasses that give sight to the blind.", "People who live in cities.", "Tools that people can use."),
        *("Within 21 days of delivery.", "Made in Vietnam.", "A pump, two patches and glue.", "the harvest had failed"),
        *("The United States of America.", "cinco años", "北京。"),
    ],
)
def test_fragments(text):
    assert not is_sentence(text)
