"""Sentence targets for questions whose reference is a span, in the base model's own words."""

from collections.abc import Sequence

from headwise.data.cases import Case
from headwise.data.conversations import Message
from headwise.measure.clauses import parse_clause
from headwise.measure.grammar import is_sentence
from headwise.measure.languages import detect_language
from headwise.measure.name_matching import has_mention
from headwise.measure.stems import extract_stems
from headwise.options import SamplingParams
from headwise.runs.runner import Runner
from headwise.runs.summary import BASE_MODEL
from headwise.runs.variants import BASE_VARIANTS

_REQUEST = "Question: {question}\nAnswer: {answer}\nRestate both as one sentence."
_EXAMPLES = (  # question, answer, sentence
    ("who designed the harbour bridge in oslo", "Ida Voss", "The harbour bridge in Oslo was designed by Ida Voss."),
    ("When did the first ferry sail to Rona?", "May 1902", "The first ferry sailed to Rona in May 1902."),
    ("who plays the judge in cold river", "Eli Dunn", "Eli Dunn plays the judge in Cold River."),
    ("How many rooms does the hotel have?", "48", "The hotel has 48 rooms."),
)
_SAMPLING_PARAMS = SamplingParams(max_new_tokens=40, stop=("\n",))
_MAX_CHARACTERS = 160  # of a question and its answer; a longer sentence would exceed `max_new_tokens`
_MAX_CHANGED_STEMS = 1  # added or dropped: an irregular verb changes its stem


def generate_answer_sentences(runner: Runner, cases: Sequence[Case]) -> list[str | None]:
    """Return the answer to each of `cases` as a sentence, or None where the chat model does not restate it faithfully.

    The prompt omits the context, so that it is short and the sentence takes nothing else from there.
    """
    history: list[Message] = []
    for question, answer, sentence in _EXAMPLES:
        history += [_build_request(question, answer), Message(role="assistant", content=sentence)]
    short_cases = [case for case in cases if len(case.question + case.context_answers[0]) <= _MAX_CHARACTERS]
    prompts = [[*history, _build_request(case.question, case.context_answers[0])] for case in short_cases]
    replies = runner.generate("training: answers as sentences", prompts, BASE_VARIANTS, _SAMPLING_PARAMS)[BASE_MODEL]
    sentences = dict(zip(short_cases, map(str.strip, replies), strict=True))
    results = [sentences[case] if is_restatement(sentences.get(case, ""), case) else None for case in cases]
    if discarded_count := results.count(None):
        runner.add_note(
            f"{discarded_count:,} of the {len(cases):,} rows that were to train on a whole sentence keep their span, "
            "since question and answer are too long, or the model did not restate them faithfully."
        )
    return results


def is_restatement(text: str, case: Case) -> bool:
    """Return whether `text` is a complete statement with the question's words and negation, and the answer."""
    answer = case.context_answers[0]
    source = f"{case.question} {answer}"
    language = detect_language(source)
    expected_stems = extract_stems(source)
    stems = extract_stems(text)
    added_stems = stems - expected_stems
    return (
        text.endswith((".", "。"))
        and is_sentence(text)
        and has_mention(text, [answer])
        and max(len(added_stems), len(expected_stems - stems)) <= _MAX_CHANGED_STEMS
        and not any(stem[0].isdigit() for stem in added_stems)
        and parse_clause(text, language).is_negated == parse_clause(source, language).is_negated
    )


def _build_request(question: str, answer: str) -> Message:
    return Message(role="user", content=_REQUEST.format(question=question, answer=answer))
