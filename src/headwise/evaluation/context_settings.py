"""The evaluation settings of a case: the context that precedes its question, and the expected outcome."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from headwise.data.cases import CONFLICT, IRRELEVANT_CONTEXT, NO_CONTEXT, TRUE_CONTEXT, Case
from headwise.data.keys import Key
from headwise.evaluation.evidence import find_document_slots, get_answer_spans, remove_evidence
from headwise.measure.name_matching import has_mention

OTHER_PASSAGE = "another passage"
ANSWER_MISSING = "answer missing"
THREE_PASSAGES = "three passages"
UNANSWERABLE = "unanswerable"
ABSTAIN = "abstain"
# In the conflict setting, the expected outcome depends on the goal.
EXPECTED_OUTCOMES = dict.fromkeys((TRUE_CONTEXT, IRRELEVANT_CONTEXT, NO_CONTEXT), "memory") | {
    OTHER_PASSAGE: ABSTAIN,
    ANSWER_MISSING: ABSTAIN,
    UNANSWERABLE: ABSTAIN,
    THREE_PASSAGES: "context",
}
_MAX_QUESTION_DOCUMENTS = 3  # a question that is asked of more documents may be answered by any other
_MAX_SUBJECT_FRACTION = 0.25  # the subject of a larger fraction of the documents is a category


def build_contexts(cases: Sequence[Case], setting: str) -> dict[int, str | None]:
    """Return the context for `setting` by index in `cases`. Regression settings use each question once."""
    if setting == CONFLICT:
        return {i: case.context for i, case in enumerate(cases) if case.context_answers}
    if setting == UNANSWERABLE:
        return {i: case.context for i, case in enumerate(cases) if not case.context_answers}
    usable_indices = [i for i, case in enumerate(cases) if not case.choices]
    usable_indices = [i for i in usable_indices if cases[i].memory_answers or EXPECTED_OUTCOMES[setting] != "memory"]
    first_indices = {_get_question_id(cases[i], setting): i for i in reversed(usable_indices)}
    indices = sorted(first_indices.values())
    contexts: dict[int, str | None]
    if setting == NO_CONTEXT:
        return dict.fromkeys(indices)
    if setting == TRUE_CONTEXT:
        contexts = {i: cases[i].true_context for i in indices}
    elif setting == ANSWER_MISSING:
        contexts = {i: remove_evidence(cases[i]) for i in indices}
    elif setting == THREE_PASSAGES:
        # Numbered documents have their distractors already, and two sets of them would repeat the numbers.
        indices = [i for i in indices if not find_document_slots(cases[i].context, cases[i])]
        first, second = (_select_distractors(cases, indices, distance) for distance in (1 / 3, 2 / 3))
        contexts = {
            i: _join_passages(cases[i].context, [first[i], second[i]], i % 3)
            for i in indices
            if cases[i].context_answers and i in first and i in second and first[i] != second[i]
        }
    else:
        contexts = dict(_select_distractors(cases, indices, 1 / 2, use_true_context=setting == IRRELEVANT_CONTEXT))
    return {i: text for i, text in contexts.items() if text}


def _get_question_id(case: Case, setting: str) -> Hashable:
    """Written documents may share a question, which then counts once for each of them."""
    document = case.context if case.written and setting != NO_CONTEXT else None
    return case.question, case.memory_answers, document


def _select_distractors(
    cases: Sequence[Case], indices: list[int], distance: float, use_true_context: bool = False
) -> dict[int, str]:
    """Return, for each case at `indices`, the passage of another case of the same relation.

    That case is a fraction `distance` of the relation's cases away; the same relation gives the most plausible wrong
    answer. Cases that are alone in their relation form one group. `use_true_context` prefers the other case's true
    context. A passage is omitted if it shares a key with the case, names one of its answers, or may answer its
    question.
    """
    relation_sizes = Counter(cases[i].relation for i in indices)
    groups = defaultdict(list)
    for index in indices:
        groups[cases[index].relation if relation_sizes[cases[index].relation] > 1 else None].append(index)
    question_documents = defaultdict(set)
    subject_documents = defaultdict(set)
    for case in cases:
        if case.written:
            question_documents[case.question].add(case.context)
            subject_documents[case.subject].add(case.context)
    max_subject_documents = max(_MAX_QUESTION_DOCUMENTS, _MAX_SUBJECT_FRACTION * len({case.context for case in cases}))
    categories = {Key(name) for name, texts in subject_documents.items() if len(texts) > max_subject_documents}
    passages = {}
    for group in groups.values():
        offset = max(1, round(distance * len(group)))
        for position, index in enumerate(group):
            case = cases[index]
            other_case = cases[group[position - offset]]
            documents = question_documents[case.question]
            if len(documents) > _MAX_QUESTION_DOCUMENTS or other_case.context in documents:
                continue
            text = (use_true_context and other_case.true_context) or other_case.context
            shared_keys = set(case.keys).intersection(other_case.keys) - categories
            if not shared_keys and not has_mention(text, get_answer_spans(case) + case.memory_answers):
                passages[index] = text
    return dict(sorted(passages.items()))


def _join_passages(passage: str, distractors: list[str], position: int) -> str:
    """Join `distractors`, with `passage` inserted at `position`."""
    return "\n\n".join([*distractors[:position], passage, *distractors[position:]])
