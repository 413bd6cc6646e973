"""Rows whose reference declines to answer, which are unanswerable questions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from headwise.data.cases import Case
from headwise.measure.name_matching import has_mention
from headwise.measure.squad import abstains

_MIN_STANDARD_COUNT = 2  # a refusal that occurs once may name its own question


def mark_abstentions(cases: Sequence[Case], abstention: str | None) -> list[Case]:
    """Return `cases`, in which one whose references all abstain is unanswerable, and keeps its reference as a target.

    The other cases get `abstention`, or by default the most common one of the references.
    """
    is_abstention = [_has_abstaining_reference(case, abstention) for case in cases]
    counts = Counter(case.context_answers[0] for case, flag in zip(cases, is_abstention, strict=True) if flag)
    standard_texts = [text for text, count in counts.most_common(1) if count >= _MIN_STANDARD_COUNT]
    abstention = abstention or next(iter(standard_texts), None)
    return [
        replace(case, context_answers=(), abstention=case.context_answers[0])
        if flag
        else replace(case, abstention=abstention)
        for case, flag in zip(cases, is_abstention, strict=True)
    ]


def _has_abstaining_reference(case: Case, abstention: str | None) -> bool:
    """A reference such as "unknown" is an answer if the context has it."""
    if not case.written or case.choices or not case.context_answers:
        return False
    is_refusal = all(abstains(reference, abstention) for reference in case.context_answers)
    return is_refusal and not has_mention(case.context, case.context_answers)
