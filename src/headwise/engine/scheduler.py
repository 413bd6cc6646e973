"""Schedules the tokens to compute: each one once per distinct prefix and per distinct edit of the layers below it.

Edits split the model into *stages* at the layers where they begin to differ. Within a stage, edits that are equal so
far share a *branch*. Every computed token gets a KV cache *slot* in that stage, and each *row* (one prompt under one
edit) has a table of the slots that it attends to, like vLLM's block table with a block size of one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from headwise.edits.hook import IDENTITY_DELTA, Deltas

Array = np.ndarray
UNLIMITED_TOKENS = 1 << 62
_TOKEN_ID_BITS = 24


def expand_ranges(starts: Array, counts: Array) -> tuple[Array, Array]:
    """Concatenate the ranges of `counts[i]` integers from `starts[i]`. Returns each element's `i` and its value."""
    range_indices = np.repeat(np.arange(len(counts)), counts)
    output_offsets = np.cumsum(counts) - counts
    return range_indices, np.arange(len(range_indices)) + (starts - output_offsets)[range_indices]


def partition_by_cost(costs: Array, budget: float) -> list[tuple[int, int]]:
    """Consecutive (start, end) ranges of near-equal cost, each exceeding `budget` by less than one element."""
    cumulative_costs = np.cumsum(costs)
    total_cost = cumulative_costs[-1]
    range_count = max(1, int(np.ceil(total_cost / budget)))
    boundaries = np.searchsorted(cumulative_costs, np.arange(1, range_count) * (total_cost / range_count)) + 1
    return list(pairwise(np.unique([0, *boundaries, len(costs)]).tolist()))


def compute_common_prefix_lengths(sequences: Sequence[list[int]]) -> Array:
    """The number of leading tokens that each of `sequences` shares with the previous one."""
    prefix_lengths = [0] * len(sequences)
    for index, (previous, current) in enumerate(pairwise(sequences), 1):
        length = 0
        for previous_token, current_token in zip(previous, current, strict=False):
            if previous_token != current_token:
                break
            length += 1
        prefix_lengths[index] = length
    return np.array(prefix_lengths)


@dataclass(frozen=True)
class Stage:
    """Consecutive layers in which the edits form the same branches."""

    layers: range
    branch_indices: Array  # [edit]: the branch of each edit
    first_edit_indices: Array  # [branch]: the first edit of each branch, which represents it

    @property
    def branch_count(self) -> int:
        return len(self.first_edit_indices)


def split_into_stages(variants: Sequence[Deltas], layer_count: int) -> list[Stage]:
    """Split the layers wherever two of `variants` that were equal so far have different deltas."""
    branches_by_start: dict[int, Array] = {}
    branch_indices = [0] * len(variants)
    for layer in range(layer_count):
        branch_by_key: dict[tuple[int, int], int] = {}
        next_branch_indices = []
        for branch_index, variant in zip(branch_indices, variants, strict=True):
            key = branch_index, id(variant.get(layer, IDENTITY_DELTA))
            next_branch_indices.append(branch_by_key.setdefault(key, len(branch_by_key)))
        if layer == 0 or next_branch_indices != branch_indices:
            branches_by_start[layer] = np.array(next_branch_indices)
        branch_indices = next_branch_indices
    return [
        Stage(range(start, end), branches_by_start[start], np.unique(branches_by_start[start], return_index=True)[1])
        for start, end in pairwise([*branches_by_start, layer_count])
    ]


@dataclass(frozen=True)
class AttentionMetadata:
    """The tokens that one forward pass computes in one stage, ordered by branch.

    A *segment* is a range of consecutive positions of one row.
    """

    slot_table: Array  # [segment, position]: the slots that each segment attends to
    start_positions: Array  # [segment]
    query_lengths: Array  # [segment]
    rows: Array  # [token]
    positions: Array  # [token]
    slots: Array  # [token], ascending
    parent_indices: Array | None  # [token]: the index of the same token in the previous stage
    branch_token_counts: list[int]


class PackedBatch:
    """Sorted prompts under several edits. Row `edit_index * prompt_count + prompt_index` is one prompt under one edit.

    A forward pass is described by a list with one `AttentionMetadata` for each stage. If the prompts need more than
    `slot_budget` slots, summed over layers, only the first are admitted; the others wait for `admit_prompts`.
    """

    def __init__(
        self, prompts: Sequence[list[int]], stages: list[Stage], decode_steps: int, slot_budget: int = UNLIMITED_TOKENS
    ) -> None:
        self.stages = stages
        self.prompt_count = len(prompts)
        self._edit_count = edit_count = len(stages[0].branch_indices)
        self._decode_steps = decode_steps
        self._prompt_lengths = lengths = np.array([len(prompt) for prompt in prompts])
        self._shared_lengths = compute_common_prefix_lengths(prompts)

        is_prompt_token = np.arange(lengths.max() + decode_steps) < lengths[:, None]
        token_ids = np.zeros(is_prompt_token.shape, np.int64)
        token_ids[is_prompt_token] = np.fromiter(chain.from_iterable(prompts), np.int64)
        self.token_ids = np.tile(token_ids, (edit_count, 1))  # [row, position]
        self.lengths = np.tile(lengths, edit_count)  # [row]
        self.slot_tables = [np.zeros(self.token_ids.shape, np.int32) for _ in stages]  # each [row, position]
        self._used_slot_counts = [0] * len(stages)

        capacities = self._count_slots(lengths - self._shared_lengths).sum(1)
        total_slot_count = capacities @ [len(stage.layers) for stage in stages]
        if total_slot_count > slot_budget:
            scaled_capacities = (capacities * (slot_budget / total_slot_count)).astype(np.int64)
            capacities = np.maximum(scaled_capacities, self._count_slots(lengths).max(1))
        self.slot_capacities: list[int] = capacities.tolist()
        self.admitted_prompts = range(0)
        """The prompts of the latest admission. All earlier prompts are admitted too."""
        self.admit_prompts(np.zeros(0, np.int64))

    @property
    def has_waiting_prompts(self) -> bool:
        return self.admitted_prompts.stop < self.prompt_count

    def get_rows(self, prompt_indices: range) -> Array:
        """The rows of `prompt_indices` under every edit, ascending."""
        return (np.arange(self._edit_count)[:, None] * self.prompt_count + np.array(prompt_indices, np.int64)).ravel()

    def admit_prompts(self, running_rows: Array) -> None:
        """Assign slots to as many waiting prompts as fit, if they and `running_rows` decode to the token limit."""
        start = self.admitted_prompts.stop
        if start:  # a prompt that repeats the previous one computes its last token again, for its logits
            self._shared_lengths[start] = min(self._shared_lengths[start], self._prompt_lengths[start] - 1)
        max_lengths = self._prompt_lengths[running_rows % self.prompt_count] + self._decode_steps
        reserved_count = (max_lengths - self.lengths[running_rows]).sum()
        free_counts = np.array(self.slot_capacities) - self._used_slot_counts - reserved_count
        slot_counts = self._count_slots(self._prompt_lengths[start:] - self._shared_lengths[start:])
        end = start + int((slot_counts.cumsum(1) <= free_counts[:, None]).all(0).sum())
        self.admitted_prompts = range(start, end)

        positions = np.arange(self.token_ids.shape[1])
        is_unshared = (positions >= self._shared_lengths[start:end, None]) & (
            positions < self._prompt_lengths[start:end, None]
        )
        unshared_offsets = is_unshared.cumsum().reshape(is_unshared.shape) * is_unshared - 1
        # Offsets increase down each column, so a running maximum copies a shared token's offset to the following rows.
        offsets = np.maximum.accumulate(unshared_offsets)
        slots_per_branch = int(is_unshared.sum())
        for stage_index, stage in enumerate(self.stages):
            slots = self.slot_tables[stage_index].reshape(self._edit_count, self.prompt_count, -1)
            first_slots = self._used_slot_counts[stage_index] + stage.branch_indices * slots_per_branch
            previous_slots = slots[:, start - 1, None]  # of the prefix that an earlier admission computed
            slots[:, start:end] = np.where(offsets < 0, previous_slots, first_slots[:, None, None] + offsets)
            self._used_slot_counts[stage_index] += stage.branch_count * slots_per_branch

    def release_slots(self, running_rows: Array) -> list[Array]:
        """Keep only the slots of `running_rows` and of the first waiting prompt's shared prefix, and renumber them.

        Returns, for each stage, the former number of each slot that is kept.
        """
        next_prompt = self.admitted_prompts.stop
        prefix_length = min(self._shared_lengths[next_prompt], self._prompt_lengths[next_prompt] - 1)
        live_lengths = np.zeros_like(self.lengths)
        live_lengths[self.get_rows(range(next_prompt - 1, next_prompt))] = prefix_length
        live_lengths[running_rows] = self.lengths[running_rows]
        rows, positions = expand_ranges(np.zeros_like(live_lengths), live_lengths)
        kept_slots = []
        for stage_index, slot_table in enumerate(self.slot_tables):
            former_slots, slot_table[rows, positions] = np.unique(slot_table[rows, positions], return_inverse=True)
            self._used_slot_counts[stage_index] = len(former_slots)
            kept_slots.append(former_slots.astype(np.int64))
        return kept_slots

    def _count_slots(self, token_counts: Array) -> Array:
        """[stage, prompt]: the slots for `token_counts` [prompt] tokens, and for decoding under every edit."""
        branch_counts = np.array([stage.branch_count for stage in self.stages])
        return branch_counts[:, None] * token_counts + self._edit_count * self._decode_steps

    def schedule_prefill(self, max_batched_tokens: int) -> Iterator[list[AttentionMetadata]]:
        """Yield the forward passes that compute `admitted_prompts`, each of about `max_batched_tokens` tokens."""
        unshared_lengths = self._prompt_lengths - self._shared_lengths
        admitted_indices = np.array(self.admitted_prompts)
        costs = unshared_lengths[admitted_indices] * self.stages[-1].branch_count
        for start, end in partition_by_cost(costs, max_batched_tokens):
            prompt_indices = admitted_indices[start:end][costs[start:end] > 0]
            if not len(prompt_indices):
                continue
            stage_metadata: list[AttentionMetadata] = []
            for stage in self.stages:
                rows = (stage.first_edit_indices[:, None] * self.prompt_count + prompt_indices).ravel()
                row_prompts = rows % self.prompt_count
                self._append_stage(
                    stage_metadata, rows, self._shared_lengths[row_prompts], unshared_lengths[row_prompts]
                )
            yield stage_metadata

    def schedule_decode(self, rows: Array, token_ids: Array) -> list[AttentionMetadata]:
        """The pass that appends one of `token_ids` to each of `rows`. Rows that are equal so far share a slot."""
        positions = self.lengths[rows]
        self.token_ids[rows, positions] = token_ids
        self.lengths[rows] += 1
        stage_metadata: list[AttentionMetadata] = []
        for stage_index, slot_table in enumerate(self.slot_tables):
            branches = self.stages[stage_index].branch_indices[rows // self.prompt_count]
            prefix_ids = branches * self.slot_capacities[stage_index] + slot_table[rows, positions - 1]
            prefix_keys = prefix_ids << _TOKEN_ID_BITS | token_ids  # sorts by branch
            _, unique_indices, inverse = np.unique(prefix_keys, return_index=True, return_inverse=True)
            slot_table[rows, positions] = self._used_slot_counts[stage_index] + inverse
            self._used_slot_counts[stage_index] += len(unique_indices)
            self._append_stage(
                stage_metadata, rows[unique_indices], positions[unique_indices], np.ones_like(unique_indices)
            )
        return stage_metadata

    def schedule_single_row(self, token_ids: Array) -> list[AttentionMetadata]:
        """The pass that appends `token_ids` to a batch of one row, in which a token's slot is its position."""
        start_positions = self.lengths.copy()
        self.lengths += len(token_ids)
        positions = np.arange(start_positions[0], self.lengths[0])
        self.token_ids[0, positions] = token_ids
        self.slot_tables[0][0, positions] = positions
        stage_metadata: list[AttentionMetadata] = []
        self._append_stage(stage_metadata, np.zeros(1, np.int64), start_positions, np.array([len(token_ids)]))
        return stage_metadata

    def reserve_slots(self, rows: Array, token_count: int) -> None:
        """Give `rows` unshared slots for their next `token_count` tokens, which `schedule_decode` must not add."""
        positions = self.lengths[rows, None] + np.arange(token_count)
        slot_offsets = np.arange(positions.size).reshape(positions.shape)
        for stage_index, slot_table in enumerate(self.slot_tables):
            slot_table[rows[:, None], positions] = self._used_slot_counts[stage_index] + slot_offsets
            self._used_slot_counts[stage_index] += positions.size

    def locate_tokens(
        self, stage_metadata: list[AttentionMetadata], rows: Array, positions: Array
    ) -> tuple[Array, Array]:
        """Find the tokens (`rows[i]`, `positions[i]`) among those that the last of `stage_metadata` computes.

        Returns each `i` that is present, and its token index in that stage.
        """
        computed_slots = stage_metadata[-1].slots
        requested_slots = self.slot_tables[len(stage_metadata) - 1][rows, positions]
        token_indices = np.searchsorted(computed_slots, requested_slots).clip(max=len(computed_slots) - 1)
        present_indices = np.flatnonzero(computed_slots[token_indices] == requested_slots)
        return present_indices, token_indices[present_indices]

    def _append_stage(
        self, stage_metadata: list[AttentionMetadata], rows: Array, start_positions: Array, query_lengths: Array
    ) -> None:
        """Append the next stage's metadata, with one segment for each of `rows`."""
        stage_index = len(stage_metadata)
        stage = self.stages[stage_index]
        slot_table = self.slot_tables[stage_index][rows, : (start_positions + query_lengths).max()]
        segment_indices, positions = expand_ranges(start_positions, query_lengths)
        token_rows = rows[segment_indices]
        parent_indices = self.locate_tokens(stage_metadata, token_rows, positions)[1] if stage_metadata else None
        token_branches = stage.branch_indices[token_rows // self.prompt_count]
        metadata = AttentionMetadata(
            slot_table=slot_table,
            start_positions=start_positions,
            query_lengths=query_lengths,
            rows=token_rows,
            positions=positions,
            slots=slot_table[segment_indices, positions],
            parent_indices=parent_indices,
            branch_token_counts=np.bincount(token_branches, minlength=stage.branch_count).tolist(),
        )
        stage_metadata.append(metadata)
