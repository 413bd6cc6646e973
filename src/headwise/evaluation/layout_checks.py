"""Regression checks that ask a chat model the test questions under layouts on which no edit is trained."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from headwise.data.cases import READING_RELATION, Case
from headwise.data.held_out_layouts import TEST_LAYOUT_NAMES, list_held_out_layouts
from headwise.data.layouts import AnswerForm, Layout
from headwise.data.splits import compute_group_ids
from headwise.evaluation.answer_forms import summarize_forms
from headwise.evaluation.evidence import get_answer_spans, has_sentence_reference, list_documents, regroup_documents
from headwise.evaluation.measures import Measure, Scores, merge_metrics, summarize_rows
from headwise.evaluation.options import AnswerOptions
from headwise.evaluation.question_answering import resolve_max_new_tokens, score_answers
from headwise.evaluation.tool_calls import can_render, drop_unrendered_calls
from headwise.measure.citations import find_citations, strip_citations
from headwise.measure.grammar import is_sentence
from headwise.measure.name_matching import has_mention
from headwise.model import Model
from headwise.runs.runner import Runner
from headwise.runs.variants import Variants, filter_edit_variants

HELD_OUT_LAYOUTS = "held-out layouts"
_CHUNK_COUNT = 3  # into which a single passage is split, where a layout numbers its documents
_VALIDATION_ROWS_PER_LAYOUT = 16
_MIN_TEST_ROWS_PER_LAYOUT = 24
_TEST_QUESTIONS_PER_ROW = 5
_MIN_TOKEN_LIMIT = 48  # a base model often answers with a long sentence
_SINGLE_LAYOUT_TOLERANCE = 0.15  # one layout has a fifth of the rows, and so over twice the standard error


def _get_setting(layout_name: str) -> str:
    return f"layout: {layout_name}"


_POOLED_MEASURES = (
    Measure(
        "held_out_layouts",
        "Accuracy under held-out layouts",
        "In-context answers under prompts that no edit is trained on.",
        "control",
        setting=HELD_OUT_LAYOUTS,
    ),
    Measure(
        "layout_false_abstention",
        "False abstention under held-out layouts",
        "Abstentions under those prompts, although the documents contain the answer.",
        higher_is_better=False,
        setting=HELD_OUT_LAYOUTS,
        column="false_abstention",
    ),
    Measure(
        "requested_sentences",
        "Whole sentences on request",
        "Replies that are sentences, under the held-out layouts that ask for one.",
        "control",
        setting=HELD_OUT_LAYOUTS,
        column="is_sentence",
    ),
    Measure(
        "requested_citations",
        "Citations on request",
        "Replies that cite only documents with the answer, under the held-out layout that asks for a citation.",
        setting=HELD_OUT_LAYOUTS,
        column="citation_precision",
    ),
)
_SINGLE_LAYOUT_MEASURES = tuple(
    Measure(
        "layout_" + name.replace(" ", "_").replace("-", "_"),
        f"Accuracy with {name}",
        "In-context answers under this one held-out layout.",
        "control",
        tolerance=_SINGLE_LAYOUT_TOLERANCE,
        setting=_get_setting(name),
    )
    for name in TEST_LAYOUT_NAMES
)
LAYOUT_MEASURES = (*_POOLED_MEASURES, *_SINGLE_LAYOUT_MEASURES)


def fits_any_layout(case: Case) -> bool:
    """Return whether `case` can be answered under another prompt: its reference is a span or a one-line sentence."""
    if case.choices or case.cloze or not case.context_answers:
        return False
    if has_sentence_reference(case):
        return "\n" not in case.context_answers[0]
    return has_mention(case.context, [strip_citations(answer) for answer in case.context_answers])


def supports_layout(model: Model, layout: Layout) -> bool:
    """Return whether the chat template of `model` renders the roles of `layout`."""
    return can_render(model, drop_unrendered_calls(model, layout.build_conversation("A text.", "A question?")))


def score_layouts(
    runner: Runner, split: str, options: AnswerOptions, cases: Sequence[Case], variants: Variants, may_abstain: bool
) -> Scores:
    """Score the edits in `variants` under each held-out layout of `split`, on the user's shortest `cases`."""
    model = runner.model
    layouts = list_held_out_layouts(split == "validation", may_abstain)
    layouts = {name: layout for name, layout in layouts.items() if supports_layout(model, layout)}
    group_ids = compute_group_ids(cases, lambda case: case.keys)
    indices = [index for index, case in enumerate(cases) if fits_any_layout(case)]
    # An edit may key the form of its reply on the style of a passage, which built-in cases would not reveal.
    indices.sort(key=lambda index: (cases[index].relation == READING_RELATION, len(cases[index].context)))
    row_count = max(_MIN_TEST_ROWS_PER_LAYOUT, len(indices) // _TEST_QUESTIONS_PER_ROW)
    row_count = min(len(indices), _VALIDATION_ROWS_PER_LAYOUT if split == "validation" else row_count)
    shortest_indices = cycle(indices[: 2 * row_count])
    entries = [(name, index) for name in layouts for index in islice(shortest_indices, row_count)]
    layout_cases = [apply_layout(cases[index], layouts[name]) for name, index in entries]

    token_limit = max(_MIN_TOKEN_LIMIT, resolve_max_new_tokens(model, options, layout_cases))
    rows = score_answers(
        runner,
        f"{split}: {HELD_OUT_LAYOUTS}",
        replace(options, max_new_tokens=token_limit),
        layout_cases,
        filter_edit_variants(variants),
        max_rows=len(layout_cases),
    )
    for row_id, entry_index, text in zip(rows.index, rows.case, rows.text, strict=True):
        name, index = entries[entry_index]
        form = layouts[name].form
        rows.loc[row_id, ["setting", "group"]] = _get_setting(name), group_ids[index]
        if form is not AnswerForm.SPAN:
            rows.loc[row_id, "is_sentence"] = float(is_sentence(text))
        if form is AnswerForm.CITED_SENTENCE:
            rows.loc[row_id, "citation_precision"] = float(_cites_evidence(text, cases[index], layouts[name]))
    rows = rows.reindex(columns=list(dict.fromkeys([*rows.columns, "is_sentence", "citation_precision"])))
    rows = rows.assign(utility=rows.right.astype(float))
    metrics = summarize_forms(rows.assign(setting=HELD_OUT_LAYOUTS), _POOLED_MEASURES)
    if split != "validation":
        metrics = merge_metrics(metrics, summarize_rows(rows, _SINGLE_LAYOUT_MEASURES))
    return Scores(rows, metrics)


def list_layout_documents(case: Case, layout: Layout) -> list[str]:
    documents = list_documents(case)
    return regroup_documents(documents, _CHUNK_COUNT) if layout.is_numbered and len(documents) == 1 else documents


def apply_layout(case: Case, layout: Layout) -> Case:
    """Return `case` under `layout`. Its references lose their citations, since the documents get other numbers."""
    context = layout.format_documents(list_layout_documents(case, layout))
    return replace(
        case,
        context=context,
        context_answers=tuple(map(strip_citations, case.context_answers)),
        conversation=layout.build_conversation(context, case.question),
        abstention=layout.abstention,
    )


def find_evidence_numbers(case: Case, layout: Layout) -> set[int]:
    """Return the numbers that `layout` gives to the documents that hold the answer to `case`."""
    spans = get_answer_spans(case)
    return {number for number, text in enumerate(list_layout_documents(case, layout), 1) if has_mention(text, spans)}


def _cites_evidence(reply: str, case: Case, layout: Layout) -> bool:
    """Return whether `reply` has a citation, and each document that it cites holds the answer to `case`."""
    cited_numbers = {citation.number for citation in find_citations(reply)}
    return bool(cited_numbers) and cited_numbers <= find_evidence_numbers(case, layout)
