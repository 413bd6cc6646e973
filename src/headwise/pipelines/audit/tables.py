"""The tables of an audit: `rows`, `sentences` and `skipped`, and the log that `tune` can learn from."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from headwise.data.cases import PASSAGE_SEPARATOR
from headwise.data.documents import TextSpan
from headwise.data.turns import LogRow, Turn
from headwise.measure.citations import find_citations, strip_citations
from headwise.measure.squad import abstains
from headwise.pipelines.audit.citation_check import DocumentIndex, assign_citations, check_citations
from headwise.pipelines.audit.jobs import Evidence, ReplyEvidence, ScoredSource
from headwise.pipelines.audit.replies import AuditedReply
from headwise.pipelines.audit.restatement import restates_source
from headwise.pipelines.audit.result import Origin
from headwise.pipelines.audit.turn_selection import SkippedTurn

_NULLABLE_TYPES = {
    **dict.fromkeys(("source_document", "overlap_document"), "Int64"),
    **dict.fromkeys(("source_score", "overlap_score"), "float64"),
    **dict.fromkeys(("source", "overlap_source"), "string"),
    **dict.fromkeys(("citation_agrees", "overlap_citation_agrees"), "boolean"),
}
_EVIDENCE_COLUMNS = (
    *("dependence", "source", "source_score", "source_document"),
    *("overlap_source", "overlap_score", "overlap_document"),
    *("cited_documents", "citation_agrees", "overlap_citation_agrees", "restates_source"),
)
_SENTENCE_COLUMNS = ("condition", "case", "sentence_index", "text", *_EVIDENCE_COLUMNS, "source_spans", "overlap_span")
_LOCATION_COLUMNS = ("file", "row", "message_index", "conversation_id")

type Record = dict[str, Any]


def build_tables(
    replies: Iterable[AuditedReply], case_ids: Mapping[Turn, int], threshold: float, abstain: str | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the tables `rows`, in the order of `replies`, and `sentences`. `condition` and `case` join them."""
    rows = []
    sentences = []
    contexts: dict[Turn, _Context] = {}
    for label, turn, reply, evidence in replies:
        if turn not in contexts:
            contexts[turn] = _Context(turn)
        context = contexts[turn]
        key = {"condition": label, "case": case_ids[turn]}
        sentence_records = _describe_sentences(context, reply.text, evidence.sentences)
        sentences += [key | record for record in sentence_records]
        is_restatement = bool(sentence_records) and all(record["restates_source"] for record in sentence_records)
        is_from_memory = evidence.reply.dependence < threshold and not is_restatement
        rows.append(
            {
                **key,
                "group": turn.row.group,
                **_describe_location(turn),
                "question": context.question,
                "text": reply.text,
                "origin": _classify_reply(reply.text, evidence, is_from_memory, abstain).value,
                "restates_source": is_restatement,
                "word_overlap": evidence.word_overlap,
                **context.describe_evidence(evidence.reply),
                "cited_documents": sorted({citation.number for citation in find_citations(reply.text)}),
                "citation_agrees": _combine_agreements(sentence_records, "citation_agrees"),
                "overlap_citation_agrees": _combine_agreements(sentence_records, "overlap_citation_agrees"),
                "has_new_documents": turn.has_new_documents,
                "is_truncated": reply.is_truncated,
                "context": context.text,
            }
        )
    sentence_table = pd.DataFrame(sentences, columns=list(_SENTENCE_COLUMNS))
    return pd.DataFrame(rows).astype(_NULLABLE_TYPES), sentence_table.astype(_NULLABLE_TYPES)


def build_skipped_table(skipped_turns: Iterable[SkippedTurn]) -> pd.DataFrame:
    records = [
        _describe_location(turn) | {"condition": label, "reason": skip.reason.value, "detail": skip.detail}
        for turn, skip, label in skipped_turns
    ]
    return pd.DataFrame(records, columns=[*_LOCATION_COLUMNS, "condition", "reason", "detail"])


def build_training_log(turns: Iterable[Turn]) -> list[Record]:
    """Return the conversations of `turns` in OpenAI's fine-tuning format, where any other reply has `weight` 0."""
    indices_by_row: defaultdict[LogRow, set[int]] = defaultdict(set)
    for turn in turns:
        indices_by_row[turn.row].add(turn.message_index)
    records = []
    for row, indices in indices_by_row.items():
        messages = [
            {**message, "weight": int(index in indices)} if message["role"] == "assistant" else message
            for index, message in enumerate(row.conversation.messages[: max(indices) + 1])
        ]
        records.append({"conversation_id": row.group + 1, "messages": messages, "tools": list(row.conversation.tools)})
    return records


class _Context:
    """The documents of a turn as one `text`, and the positions and numbers of sources in it."""

    def __init__(self, turn: Turn) -> None:
        self.question = turn.question
        self.index = DocumentIndex(turn)
        self._prompt = turn.prompt
        self._documents = turn.documents
        self.text = PASSAGE_SEPARATOR.join(span.get_text(self._prompt) for span in self._documents)

    def describe_evidence(self, evidence: Evidence) -> Record:
        record: Record = {"dependence": evidence.dependence}
        for names, source in (
            (("source", "source_score", "source_document"), next(iter(evidence.sources), None)),
            (("overlap_source", "overlap_score", "overlap_document"), evidence.overlap_source),
        ):
            values: Sequence[Any] = (None, None, None)
            if source is not None:
                values = (source.span.get_text(self._prompt), source.score, self.index.find_number(source.span))
            record |= zip(names, values, strict=True)
        return record

    def list_top_sources(self, evidence: Evidence) -> list[str]:
        """Return the text of the top source by the heads and of that by word overlap, without citation markers."""
        sources = filter(None, [*evidence.sources[:1], evidence.overlap_source])
        return [strip_citations(source.span.get_text(self._prompt)) for source in sources]

    def locate_source(self, source: ScoredSource) -> Record:
        """Return the score of `source`, and its character offsets in `text`."""
        span = source.span
        offset = 0
        for document in self._documents:
            if document.message_index == span.message_index and span.start < document.end:
                start = offset + max(span.start - document.start, 0)
                return {"start": start, "end": offset + span.end - document.start, "score": source.score}
            offset += document.end - document.start + len(PASSAGE_SEPARATOR)
        raise AssertionError(f"{span} is outside the documents")


def _describe_location(turn: Turn) -> Record:
    values = (turn.row.source, turn.row.number, turn.message_index, turn.row.conversation_id)
    return dict(zip(_LOCATION_COLUMNS, values, strict=True))


def _describe_sentences(context: _Context, reply: str, sentences: Sequence[Evidence]) -> list[Record]:
    cited_numbers = assign_citations(reply, [sentence.end for sentence in sentences])
    head_sources: list[TextSpan | None] = [item.sources[0].span if item.sources else None for item in sentences]
    overlap_sources = [item.overlap_source.span if item.overlap_source else None for item in sentences]
    head_agreements = check_citations(context.index, cited_numbers, head_sources)
    overlap_agreements = check_citations(context.index, cited_numbers, overlap_sources)
    scored_text = strip_citations(reply)
    return [
        {
            "sentence_index": index,
            "text": scored_text[sentence.start : sentence.end],
            **context.describe_evidence(sentence),
            "cited_documents": cited_numbers[index],
            "citation_agrees": head_agreements[index],
            "overlap_citation_agrees": overlap_agreements[index],
            "restates_source": restates_source(
                scored_text[sentence.start : sentence.end], context.list_top_sources(sentence)
            ),
            "source_spans": [*map(context.locate_source, sentence.sources)],
            "overlap_span": context.locate_source(sentence.overlap_source) if sentence.overlap_source else None,
        }
        for index, sentence in enumerate(sentences)
    ]


def _combine_agreements(sentence_records: Sequence[Record], column: str) -> bool | None:
    agreements = [record[column] for record in sentence_records if record[column] is not None]
    return all(agreements) if agreements else None


def _classify_reply(text: str, evidence: ReplyEvidence, is_from_memory: bool, abstain: str | None) -> Origin:
    if not evidence.sentences:
        return Origin.EMPTY
    if abstains(strip_citations(text), abstain):
        return Origin.ABSTENTION
    return Origin.MEMORY if is_from_memory else Origin.DOCUMENTS
