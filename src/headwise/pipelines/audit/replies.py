"""Generating the replies of an audit and finding their sources, in shards that a runner caches and distributes."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import partial
from typing import NamedTuple

import msgspec

from headwise.data.turns import Turn
from headwise.evaluation.tool_calls import DROPPED_CALLS_NOTE, drop_unrendered_calls
from headwise.interpretability.citations.result import METHOD_VERSION, CitationHeads
from headwise.measure.citations import strip_citations
from headwise.options import SamplingParams
from headwise.pipelines.audit import jobs
from headwise.pipelines.audit.jobs import Generation, JobItem, ReplyEvidence, Skip
from headwise.pipelines.audit.result import GENERATED, LOGGED
from headwise.pipelines.audit.turn_selection import SkippedTurn
from headwise.runs.runner import Runner, ShardFunction
from headwise.runs.summary import BASE_MODEL
from headwise.runs.variants import BASE_VARIANTS, Variants

_CPU_SHARD_SIZE = 64  # a turn with its documents is far longer than the prompts that the runner's default is for

type Replies = dict[str, dict[Turn, Generation | Skip]]  # by label and turn


class AuditedReply(NamedTuple):
    label: str
    turn: Turn
    reply: Generation
    evidence: ReplyEvidence


def build_job_items(runner: Runner, turns: Sequence[Turn]) -> dict[Turn, JobItem]:
    """Return the prompt of each of `turns` as the model is served it, with its documents."""
    items = {}
    for turn in turns:
        prompt = drop_unrendered_calls(runner.model, turn.prompt)
        if prompt != turn.prompt:
            runner.add_note(DROPPED_CALLS_NOTE)
        items[turn] = JobItem(prompt.messages, prompt.tools, [*map(astuple, turn.documents)])
    return items


def _map_turns(
    runner: Runner, title: str, job: ShardFunction, settings: object, items: Sequence[JobItem], variants: Variants
) -> dict[str, list[str]]:
    """Run `job` on `items`. They are not token ids, so the cache key includes the settings that tokenise them."""
    tokens = runner.model.tokens
    cache_inputs = [title, settings, tokens.bos, tokens.forced_bos, tokens.uses_chat_template]
    shard_size = _CPU_SHARD_SIZE if runner.model.engine.device.type == "cpu" else None
    return runner.map_shards(title, job, cache_inputs, lambda _: items, variants, shard_size)


def collect_replies(
    runner: Runner,
    items: Mapping[Turn, JobItem],
    compared_turns: Sequence[Turn],
    variants: Variants,
    sampling_params: SamplingParams,
) -> Replies:
    """Return the logged replies, the missing ones from the base model, and each variant's to `compared_turns`."""

    def generate_replies(title: str, selected_turns: Sequence[Turn], selected_variants: Variants) -> Replies:
        job = partial(jobs.generate_replies, sampling_params)
        selected_items = [items[turn] for turn in selected_turns]
        values = _map_turns(runner, title, job, sampling_params.to_settings(), selected_items, selected_variants)
        decode_value = msgspec.json.Decoder(Generation | Skip).decode
        return {label: dict(zip(selected_turns, map(decode_value, values[label]), strict=True)) for label in values}

    compared = generate_replies("Generating replies with and without edits", compared_turns, variants)
    missing_turns = [turn for turn in items if turn.reply is None]
    other_turns = [turn for turn in missing_turns if turn not in compared[BASE_MODEL]]
    base_replies = generate_replies("Generating missing replies", other_turns, BASE_VARIANTS)[BASE_MODEL]
    base_replies |= compared[BASE_MODEL]
    return {
        LOGGED: {turn: Generation(turn.reply) for turn in items if turn.reply is not None},
        GENERATED: {turn: base_replies[turn] for turn in missing_turns},
        **compared,
    }


def cite_replies(
    runner: Runner,
    heads: CitationHeads,
    items: Mapping[Turn, JobItem],
    replies: Replies,
    compared_labels: Sequence[str],
) -> tuple[list[AuditedReply], list[SkippedTurn]]:
    """Score `replies` without their citation markers, which would draw the heads to the documents that they name.

    The base model reads every reply, so equal replies get equal scores. A turn is kept under all of `compared_labels`
    or under none.
    """
    job = partial(jobs.cite_replies, heads)
    settings = [METHOD_VERSION, heads.to_dict()]
    decode_value = msgspec.json.Decoder(ReplyEvidence | Skip).decode
    evidence: dict[tuple[Turn, str], ReplyEvidence | Skip] = {}
    audited = []
    skipped = []
    for label, replies_by_turn in replies.items():
        texts = {
            turn: strip_citations(item.text) for turn, item in replies_by_turn.items() if not isinstance(item, Skip)
        }
        pending = [pair for pair in texts.items() if pair not in evidence]
        pending_items = [items[turn]._replace(reply=text) for turn, text in pending]
        values = _map_turns(runner, "Finding sources", job, settings, pending_items, BASE_VARIANTS)
        evidence |= zip(pending, map(decode_value, values[BASE_MODEL]), strict=True)
        for turn, reply in replies_by_turn.items():
            if isinstance(reply, Skip):
                skipped.append(SkippedTurn(turn, reply, label))
            elif isinstance(outcome := evidence[turn, texts[turn]], Skip):
                skipped.append(SkippedTurn(turn, outcome, label))
            else:
                audited.append(AuditedReply(label, turn, reply, outcome))
    unpaired_turns = {item.turn for item in skipped if item.label in compared_labels}
    return [item for item in audited if item.label not in compared_labels or item.turn not in unpaired_turns], skipped
