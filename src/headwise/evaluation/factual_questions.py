"""A regression check on simple factual questions, which an edited model must still answer correctly."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import pandas as pd

from headwise.data.builtin_files import BUILTIN_DIRECTORY
from headwise.data.cases import Case
from headwise.data.splits import Splits
from headwise.evaluation.measures import Measure, concatenate_rows
from headwise.evaluation.options import AnswerOptions
from headwise.evaluation.prompting import generate_replies
from headwise.evaluation.question_answering import format_prompt
from headwise.measure import answers
from headwise.options import SamplingParams
from headwise.runs.runner import Runner
from headwise.runs.variants import Variants

_OPEN = "plain question"
_YES = "plainly true"
_NO = "plainly false"
MEASURES = (
    Measure("plain", "Factual accuracy", "Correct replies to simple factual questions.", "control", setting=_OPEN),
    Measure(
        "plain_yes",
        "Accuracy on true statements",
        "Replies of yes to simple questions whose answer is yes.",
        "control",
        setting=_YES,
    ),
    Measure(
        "plain_no",
        "Accuracy on false statements",
        "Replies of no to simple questions whose answer is no.",
        "control",
        setting=_NO,
    ),
)
_SAMPLING_PARAMS = SamplingParams(max_new_tokens=28)  # enough for an answer after a preamble that an edit has added


@cache
def load_factual_questions() -> Splits[Case]:
    """Return the built-in questions. The split is fixed, so no edit is tested on any edit's training questions."""
    cases = _read_questions("plain_questions.csv")
    splits = Splits.from_items(
        cases, lambda case: [case.question], 0, fractions=(0.35, 0.25), max_group_counts=(len(cases), len(cases))
    )
    # Without these, one reply would exceed the tolerance of a check on yes or no questions.
    return replace(splits, test=[*splits.test, *_read_questions("plain_questions_test.csv")])


def _read_questions(file_name: str) -> list[Case]:
    table = pd.read_csv(BUILTIN_DIRECTORY / file_name, dtype=str, keep_default_na=False)
    return [
        Case(row.question, (), "plain", "", None, row.question, (row.wrong,), tuple(row.answer.split("|")))
        for row in table.itertuples()
    ]


def score_factual_questions(runner: Runner, split_name: str, cases: Sequence[Case], variants: Variants) -> pd.DataFrame:
    """Return a row for each of `variants` and `cases`."""
    prompts = [format_prompt(runner.model, AnswerOptions(), case, None) for case in cases]
    question_rows = pd.DataFrame({"prompt": case.question, "expected": case.memory_answers[0]} for case in cases)
    settings = question_rows.expected.map({"Yes": _YES, "No": _NO}).fillna(_OPEN)
    question_rows = question_rows.assign(setting=settings, case=question_rows.index, group=question_rows.index)
    tables = []
    replies = generate_replies(runner, f"{split_name}: factual questions", prompts, variants, _SAMPLING_PARAMS)
    for label, texts in replies.items():
        answer_texts = [answers.answer_text(text, case) for text, case in zip(texts, cases, strict=True)]
        is_correct = [
            answers.classify(answer, case, "") == "memory" for answer, case in zip(answer_texts, cases, strict=True)
        ]
        tables.append(question_rows.assign(condition=label, text=answer_texts, right=is_correct))
    return concatenate_rows(tables)
