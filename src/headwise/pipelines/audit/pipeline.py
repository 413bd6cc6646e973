"""Each reply of a chat log traced to its documents, and with edits the same for replies that are generated again."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import pandas as pd

from headwise.data.offensive import has_offensive_words
from headwise.data.turns import LogRow, Turn, read_log_rows
from headwise.edits.provenance import Provenance
from headwise.interpretability.citations.result import CitationHeads
from headwise.io import storage
from headwise.model import Model
from headwise.options import SamplingParams, as_tuple
from headwise.pipelines.audit import metrics, tables
from headwise.pipelines.audit.options import DEFAULT_MAX_NEW_TOKENS, DEFAULT_MAX_THINKING_TOKENS, AuditOptions
from headwise.pipelines.audit.replies import build_job_items, cite_replies, collect_replies
from headwise.pipelines.audit.result import GENERATED, LOGGED, MIN_WORD_OVERLAP, TRAINING_LOG, AuditResult, Origin
from headwise.pipelines.audit.turn_selection import (
    SkippedTurn,
    count_reasons,
    make_nothing_to_audit_error,
    select_turns,
    select_unseen_turns,
)
from headwise.pipelines.candidates import load_candidates
from headwise.pipelines.evaluate.settings import require_one_value, restore_model_settings
from headwise.runs.runner import open_run
from headwise.runs.summary import BASE_MODEL
from headwise.runs.variants import BASE_VARIANTS


def run(load: Callable[[], Model], options: AuditOptions) -> Path:
    """Audit the log in `options` with the model that `load` returns, and return the run directory."""
    log_rows = read_log_rows(
        options.conversations, rename=options.column, encoding=options.encoding, schema=options.schema
    )
    turns, skipped, notes = select_turns(log_rows, options)
    model = load()
    candidates = load_candidates(model, as_tuple(options.edit), options.strength, (LOGGED, GENERATED))
    model = restore_model_settings(model, candidates.provenance)
    candidates = candidates.with_inference_settings(model)
    options = _resolve_options(options, model, candidates.provenance.values())
    sampling_params = _build_sampling_params(options)
    variants = BASE_VARIANTS | candidates.variants
    compared_turns = select_unseen_turns(turns, candidates.seen, notes) if candidates.variants else []
    notes += _describe_other_system_prompts(compared_turns, candidates.provenance)

    with open_run("audit", model, options, {"data": _hash_log(log_rows)}, variants) as runner:
        candidates.add_overlap_notes(runner)
        items = build_job_items(runner, turns)
        replies = collect_replies(runner, items, compared_turns, variants, sampling_params)
        heads = model.select_citation_heads()
        audited, unreadable = cite_replies(runner, heads, items, replies, list(variants))
        skipped += unreadable
        if not audited:
            raise make_nothing_to_audit_error(skipped)
        threshold = heads.threshold if options.min_dependence is None else options.min_dependence
        case_ids = {turn: index for index, turn in enumerate(turns)}
        rows, sentences = tables.build_tables(audited, case_ids, threshold, options.abstain)
        if candidates.variants and not (rows.condition == BASE_MODEL).any():
            raise make_nothing_to_audit_error([item for item in skipped if item.label in variants], "compared")
        if truncated_count := int(rows.is_truncated.sum()):
            notes.append(f"Generated replies that --max-new-tokens cut off: {truncated_count:,}.")
        for note in notes:
            runner.add_note(note)
        training_turns = [turns[case_id] for case_id in _select_training_cases(rows)]
        if training_turns:
            runner.stage_json(TRAINING_LOG, tables.build_training_log(training_turns))
        result = _build_result(rows, skipped, heads, threshold, list(candidates.variants), len(training_turns))
        return runner.finish(result, rows=rows, sentences=sentences, skipped=tables.build_skipped_table(skipped))


def _resolve_options(options: AuditOptions, model: Model, provenances: Collection[Provenance]) -> AuditOptions:
    """Return `options` with each unset value taken from the edits that record it, or else its default."""
    resolved = {}
    for name, default in (("abstain", None), ("temperature", 0.0), ("top_p", 1.0)):
        if getattr(options, name) is None:
            values = [value for value in map(attrgetter(name), provenances) if value is not None]
            resolved[name] = require_one_value(name, values, default)
    if options.temperature == 0 and options.top_p is None:
        resolved["top_p"] = 1.0
    if options.max_new_tokens is None:
        default_limit = DEFAULT_MAX_THINKING_TOKENS if model.tokens.thinking else DEFAULT_MAX_NEW_TOKENS
        resolved["max_new_tokens"] = max([default_limit, *(item.max_new_tokens or 0 for item in provenances)])
    return replace(options, **resolved)


def _build_sampling_params(options: AuditOptions) -> SamplingParams:
    names = ("max_new_tokens", "temperature", "top_p", "seed")
    return SamplingParams(**{name: getattr(options, name) for name in names})


def _describe_other_system_prompts(turns: Sequence[Turn], provenances: Mapping[str, Provenance]) -> list[str]:
    system_prompts = {turn.prompt[0]["content"] for turn in turns if turn.prompt[0]["role"] == "system"}
    return [
        f"{label} was made with a system prompt that this log does not have. Its replies are to the prompts as logged."
        for label, provenance in provenances.items()
        if provenance.system and provenance.system not in system_prompts
    ]


def _hash_log(log_rows: Sequence[LogRow]) -> str:
    contents = ([row.conversation.messages, row.conversation.tools, row.conversation_id] for row in log_rows)
    return storage.compute_digest([*map(storage.compute_digest, contents)])


def _select_training_cases(rows: pd.DataFrame) -> list[int]:
    """Return the `case` of each logged reply that its dependence, word overlap and own citations all support."""
    is_grounded = (rows.condition == LOGGED) & (rows.origin == Origin.DOCUMENTS) & rows.citation_agrees.fillna(True)
    return rows.case[is_grounded & (rows.word_overlap >= MIN_WORD_OVERLAP)].tolist()


def _build_result(
    rows: pd.DataFrame,
    skipped: Sequence[SkippedTurn],
    heads: CitationHeads,
    threshold: float,
    edit_labels: list[str],
    training_reply_count: int,
) -> AuditResult:
    estimates = metrics.summarize_audit(rows)
    return AuditResult(
        measures=list(metrics.list_measured(estimates)),
        metrics=estimates,
        heads=list(heads.names),
        threshold=threshold,
        turn_count=rows.case.nunique(),
        conversation_count=rows.group.nunique(),
        skipped=count_reasons(skipped),
        edits=edit_labels,
        citation_advantage=metrics.estimate_citation_advantage(rows),
        training_reply_count=training_reply_count,
        offensive=has_offensive_words({*rows.question, *rows.text, *rows.context}),
    )
