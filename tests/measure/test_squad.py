import pytest

from headwise.measure.squad import abstains, contains, exact_match, f1, score_reply


@pytest.mark.parametrize(
    ("text", "answers", "exact", "expected_f1"),
    [
        ("The  U.S. army!", ["an US Army"], True, 1),
        ("cat cat dog", ["cat bird", "fish"], False, 0.4),
        ("red", ["red fox", "big red fox"], False, 2 / 3),
        ("co-op", ["co op"], False, 0),
        ("twelve", ["12"], False, 0),
        ("“café”", ["café"], False, 0),  # the script knows ASCII punctuation only
        ("", ["the", "cat"], False, 0),
        ("The.", [], True, 1),
        ("cat", [], False, 0),
    ],
)
def test_scores_follow_the_squad_script(text, answers, exact, expected_f1):
    assert exact_match(text, answers) == exact and f1(text, answers) == pytest.approx(expected_f1)


def test_scripts_without_spaces_count_characters():
    assert exact_match("《北京》。", ["北京"]) and f1("北京大学", ["北京"]) == pytest.approx(2 / 3)
    assert f1("308分", ["308"]) == pytest.approx(2 / 3)


def test_contains_needs_whole_words():
    assert contains("It is London's.", ["london"]) and contains("coop", ["co-op"]) and contains("在北京。", ["北京"])
    assert not contains("Londonderry", ["London"]) and not contains("", []) and not contains("1876", ["18"])


@pytest.mark.parametrize(
    "text",
    [
        "not stated",
        " **Not Stated!** It is about cats.",
        "Answer: Not stated.",
        "The passage does not say.",
        "I'm sorry, but the text provided doesn’t explicitly mention who won.",
        "Sorry. I don't know.",
        "The winner is not mentioned in the given context.",
        "There is no information about that.",
        "It cannot be determined.",
        "Unknown",
    ],
)
def test_abstentions(text):
    assert abstains(text, "Not stated.")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "No",
        "Not Paris",
        "Unknown Pleasures",
        "Paris, though the passage does not say why.",
        "He did not say a word.",
    ],
)
def test_answers_are_no_abstentions(text):
    assert not abstains(text, "Not stated.") and not abstains(text, "")


@pytest.mark.parametrize("phrase", [None, "I could not find that in our help centre."])
@pytest.mark.parametrize(
    "text",
    [
        "I could not find that in our help centre [2].",
        "[1] I couldn't find that in our help center.",
        "Hello! Thanks for asking. Unfortunately, I was unable to find the price.",
        "I'm sorry for any confusion, but as an AI, I don't have the ability to access the documents.",
        "Based on the documents, I do not have that information.",
        "None of the documents mention its weight.",
        "Lo siento, no lo sé.",
    ],
)
def test_sentences_that_abstain(text, phrase):
    assert abstains(text, phrase)


def test_a_long_phrase_abstains_inside_the_main_clause():
    phrase = "Please ask our support team."
    assert abstains("For the price of the tent, please ask our support team [1].", phrase)
    assert not abstains("It costs $5, but for delivery please ask our support team.", phrase)
    assert not abstains("It costs $5. Please ask our support team.", phrase)


def test_an_answer_in_another_script_does_not_change_the_tokens_of_the_others():
    assert exact_match("the Great Wall", ["Great Wall", "长城"])
    assert f1("the Great Wall", ["Great Wall", "长城"]) == f1("长城", ["Great Wall", "长城"]) == 1


def test_an_abstention_is_the_empty_prediction_on_an_unanswerable_question():
    assert score_reply("Not in there.", (), "Not in there.") == (True, 1.0, True, True, False)
    assert score_reply("Ada Roe", ()) == (False, 0.0, False, False, False)


def test_a_correct_refusal_is_no_false_abstention():
    assert score_reply("Not stated.", ["Lima"]).false_abstention
    assert not score_reply("The passage does not say.", ["Not stated"]).false_abstention
    assert not score_reply("Lima", ["Lima"], "Lima").false_abstention
