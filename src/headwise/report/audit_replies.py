"""Tables of audited replies, each beside its documents with the sources highlighted."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from headwise.pipelines.audit.result import GENERATED, LOGGED, MIN_WORD_OVERLAP, Origin
from headwise.report.metric_tables import get_display_name
from headwise.report.section import Cell, Highlight

HIGHLIGHT_LEGEND = (
    "Yellow marks the heads' source for each sentence of the reply, and a blue line the source by word overlap. "
    "Red marks a sentence that ignores its documents. Pale yellow marks its nearest source, or a close runner-up. "
    "Superscripts pair sentences with their sources."
)
_ORIGIN_CELLS = {
    Origin.MEMORY: ("Ignores its documents", "bad"),
    Origin.DOCUMENTS: ("Uses its documents", "good"),
    Origin.ABSTENTION: ("Abstains", "plain"),
    Origin.EMPTY: ("Empty", "plain"),
}
_MAX_SENTENCE_COUNT = 12
_MAX_TEXT_LENGTH = 400  # characters in a question, a sentence or the text between two sources
_MIN_RUNNER_UP_RATIO = 0.5  # of the top source's score

type Record = Mapping[Hashable, Any]


def format_location(row: Record) -> str:
    return f"{Path(row['file']).name}, data row {row['row']}, message {row['message_index'] + 1}"


def build_reply_table(rows: pd.DataFrame, sentences: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """Return a row for each of `rows`. Its size is bounded, whatever the length of a reply and its documents."""
    keys = ["condition", "case"]
    sentences_by_key = defaultdict(list)
    for sentence in sentences.merge(rows[keys]).to_dict("records"):
        sentences_by_key[sentence["condition"], sentence["case"]].append(sentence)
    cells = []
    for row in rows.to_dict("records"):
        row_sentences = sentences_by_key[row["condition"], row["case"]]
        listed_sentences = _select_sentences(row_sentences)
        labels = [
            str(sentence["sentence_index"] + 1) if len(row_sentences) > 1 else "" for sentence in listed_sentences
        ]
        cells.append(
            (
                _build_finding_cell(row),
                Cell(_shorten_text(row["question"]), format_location(row)),
                _build_reply_cell(row, listed_sentences, labels, len(row_sentences), threshold),
                Cell("", highlights=[*_iter_context_highlights(row["context"], listed_sentences, labels, threshold)]),
            )
        )
    return pd.DataFrame(cells, columns=["Finding", "Question", "Reply", "Documents"])


def _select_sentences(sentences: Sequence[Record]) -> list[Record]:
    """Return up to `_MAX_SENTENCE_COUNT` of `sentences` in their order, first of all those with a wrong citation."""
    ranked = sorted(sentences, key=lambda sentence: sentence["citation_agrees"] is not False)
    return sorted(ranked[:_MAX_SENTENCE_COUNT], key=lambda sentence: sentence["sentence_index"])


def _build_finding_cell(row: Record) -> Cell:
    text, tone = _ORIGIN_CELLS[row["origin"]]
    if row["origin"] == Origin.DOCUMENTS and row["word_overlap"] < MIN_WORD_OVERLAP:
        tone = "doubtful"
    remarks = [f"dependence {row['dependence']:.2f}", f"word overlap {row['word_overlap']:.0%}"]
    if row["restates_source"]:
        remarks.append("restates its source")
    if not row["has_new_documents"]:
        remarks.append("no new documents")
    if row["condition"] != LOGGED:
        remarks.append("generated" if row["condition"] == GENERATED else f"by {get_display_name(row['condition'])}")
    return Cell(text, "\n".join(remarks), tone)


def _build_reply_cell(
    row: Record, sentences: Sequence[Record], labels: Sequence[str], sentence_count: int, threshold: float
) -> Cell:
    highlights = []
    remarks = []
    for sentence, label in zip(sentences, labels, strict=True):
        is_from_memory = _ignores_documents(sentence, threshold) and row["origin"] != Origin.ABSTENTION
        highlights.append(Highlight(_shorten_text(sentence["text"]), "from-memory" if is_from_memory else "", label))
        highlights.append(Highlight(f" {_format_numbers(sentence['cited_documents'])}".rstrip() + " "))
        if sentence["citation_agrees"] is False:
            remarks.append(_describe_disagreement(sentence, label))
    if sentence_count > len(sentences):
        remarks.append(f"{len(sentences)} of {sentence_count:,} sentences are shown.")
    if row["is_truncated"]:
        remarks.append("It reached the token limit.")
    return Cell("" if sentences else "(empty)", " ".join(remarks), highlights=highlights)


def _ignores_documents(sentence: Record, threshold: float) -> bool:
    return sentence["dependence"] < threshold and not sentence["restates_source"]


def _format_numbers(numbers: Sequence[int]) -> str:
    return "".join(f"[{number}]" for number in numbers)


def _describe_disagreement(sentence: Record, label: str) -> str:
    heads, overlap = (
        "no numbered document" if pd.isna(number) else _format_numbers([number])
        for number in (sentence["source_document"], sentence["overlap_document"])
    )
    subject = f"Sentence {label}" if label else "It"
    cited = _format_numbers(sentence["cited_documents"])
    return f"{subject} cites {cited}, but the heads point to {heads}; word overlap points to {overlap}."


def _iter_context_highlights(
    context: str, sentences: Sequence[Record], labels: Sequence[str], threshold: float
) -> Iterator[Highlight]:
    """Yield the parts of `context`: the sources of `sentences`, and the shortened text between them."""
    styles: defaultdict[tuple[int, int], set[str]] = defaultdict(set)
    source_labels = defaultdict(list)
    for sentence, label in zip(sentences, labels, strict=True):
        for rank, span in enumerate(sentence["source_spans"]):
            if rank == 0:
                styles[_get_range(span)].add("minor-source" if _ignores_documents(sentence, threshold) else "source")
                source_labels[_get_range(span)].append(label)
            elif span["score"] >= _MIN_RUNNER_UP_RATIO * sentence["source_spans"][0]["score"]:
                styles[_get_range(span)].add("minor-source")
        if sentence["overlap_span"]:
            styles[_get_range(sentence["overlap_span"])].add("overlap")
    boundaries = sorted({0, len(context), *(offset for span_range in styles for offset in span_range)})
    for start, end in pairwise(boundaries):
        style = styles[start, end] - {"minor-source"} if "source" in styles[start, end] else styles[start, end]
        label = ",".join(filter(None, source_labels[start, end]))
        yield Highlight(_shorten_text(context[start:end]), " ".join(sorted(style)), label)


def _get_range(span: Mapping[str, Any]) -> tuple[int, int]:
    return int(span["start"]), int(span["end"])


def _shorten_text(text: str) -> str:
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    end_length = _MAX_TEXT_LENGTH // 3
    return f"{text[:end_length]} […] {text[-end_length:]}"
