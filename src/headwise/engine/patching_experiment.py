"""What all patching shares: an experiment's definition, and the unpatched and source runs over each prefix tree."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headwise import progress
from headwise.edits.hook import Deltas, hook_all_projections
from headwise.engine.engine import Engine
from headwise.engine.hook_points import ForwardOutput, HookPoint, capture_activations, register_rewrite_hook
from headwise.engine.lm_head import require_finite
from headwise.engine.path_patching import Receivers
from headwise.engine.prefix_tree import PatchedPass, PrefixTree, build_prefix_trees
from headwise.engine.scheduler import Array, partition_by_cost

FIRST_NOISED_ID = 1 << 30  # above every vocabulary


class NoisedToken(NamedTuple):
    """A token whose embedding gets Gaussian noise, drawn by a CPU generator with `seed`."""

    token_id: int
    std: float
    seed: int


@dataclass(frozen=True)
class PatchingExperiment:
    """Activations of `sequences` are replaced, token by token, by those of `sources`, or else by `constants`."""

    sequences: Sequence[list[int]]
    metric: Callable[[Tensor, Array], Tensor]  # from the last block's output and the sequence indices, to [sequence]
    deltas: Deltas
    sources: Sequence[list[int]] | None = None
    constants: Mapping[HookPoint, Tensor] = field(default_factory=dict)  # a missing one is zero
    receivers: Receivers | None = None  # for path patching
    by_position: bool = False
    source_engine: Engine | None = None  # runs `sources`, without `deltas`
    noised_tokens: Sequence[NoisedToken] = ()  # in `sequences`, entry `i` has the id `FIRST_NOISED_ID + i`


@dataclass(frozen=True)
class PatchingOutput:
    clean_metric: Tensor  # [sequence]
    corrupted_metric: Tensor  # [sequence]: on `sources`; not computed for a `source_engine`
    changes: Tensor  # [sequence, patch, position], with a single position unless `by_position`


class PatchCase(NamedTuple):
    first_layer: int  # the lowest layer that is patched
    patch_index: int  # for a gradient, of the tree's row
    position: int
    affected: Array  # [node]


class TreePatcher:
    """The part of an experiment that one prefix tree covers. Subclasses define the patches."""

    def __init__(self, engine: Engine, experiment: PatchingExperiment, tree: PrefixTree) -> None:
        self.engine = engine
        self.experiment = experiment
        self.tree = tree
        self.layers = engine.module_graph.layers
        self.row_count = len(tree.prompt_indices)
        self.position_count = int(tree.lengths.max()) if experiment.by_position else 1
        self.is_replaced = tree.has_diverged  # [node]: before a source diverges, a patch changes nothing
        if experiment.sources is None or experiment.source_engine:
            self.is_replaced = np.ones(len(tree), bool)
        self.clean_metric = torch.zeros(self.row_count)
        self.corrupted_metric = torch.zeros(self.row_count)
        self.clean_activations: dict[HookPoint, Tensor] = {}  # [node, channel]
        self.source_activations: dict[HookPoint, Tensor] = {}  # [node, channel]
        self._token_ids = tree.token_ids.copy()
        self._noise: Tensor | None = None  # [node, embedding size]
        if experiment.noised_tokens:
            self._draw_noise()

    def list_patched_points(self, engine: Engine) -> list[HookPoint]:
        """The hook points of `engine` whose activations the patches replace."""
        raise NotImplementedError

    def list_frozen_points(self) -> list[HookPoint]:
        """The hook points whose unpatched activations the patches need."""
        return []

    def record_source_model(self, source_engine: Engine, sources: Sequence[list[int]]) -> None:
        """Fill `source_activations` by running the tree's `sources` through `source_engine`."""
        source_points = self.list_patched_points(source_engine)
        point_pairs = list(zip(self.list_patched_points(self.engine), source_points, strict=True))
        module_graph = self.engine.module_graph

        def store_activations(output: ForwardOutput) -> None:
            nodes = self.tree.node_table[output.sequence_indices, output.positions]
            for hook_point, source_point in point_pairs:
                values = output.activations[source_point][output.row_indices].to(
                    module_graph.device, module_graph.dtype
                )
                if hook_point not in self.source_activations:
                    self.source_activations[hook_point] = values.new_zeros(len(self.tree), values.shape[1])
                self.source_activations[hook_point][nodes] = values

        rows = [sources[index] for index in self.tree.prompt_indices]
        source_engine.run_prefill(rows, self.tree.lengths.tolist(), [{}], store_activations, hook_points=source_points)

    def record_unpatched_runs(self) -> None:
        """Run the prompts, which fills the tree's cache, and then the sources from where they diverge."""
        tree = self.tree
        clean_pass = tree.create_pass(np.ones((1, len(tree)), bool))
        with capture_activations(self.list_frozen_points(), slice(None)) as activations:
            self.clean_metric = self.compute_metric(clean_pass, self.run_pass(clean_pass, 0)).cpu()
        self.clean_activations = _index_by_node(clean_pass, activations)
        self.corrupted_metric = self.clean_metric.clone()
        if self.experiment.source_engine or not tree.has_diverged.any():
            return
        source_pass = tree.create_pass(tree.has_diverged[None])
        with capture_activations(self.list_patched_points(self.engine), slice(None)) as activations:
            hidden_states = source_pass.run(tree.source_ids, range(len(self.layers)))
        self.corrupted_metric[source_pass.output_rows] = self.compute_metric(source_pass, hidden_states).cpu()
        self.source_activations = _index_by_node(source_pass, activations)

    def run_pass(
        self, patched_pass: PatchedPass, start: int, stop: int | None = None, patched_inputs: Array | None = None
    ) -> Tensor:
        """`patched_pass.run` on the prompts, with their noise, from layer `start` to `stop` or the end."""
        layers = range(start, len(self.layers) if stop is None else stop)
        if self._noise is None:
            return patched_pass.run(self._token_ids, layers, patched_inputs)
        noise = self._noise[patched_pass.nodes]
        embedding_point = HookPoint(self.engine.architecture.model.get_input_embeddings())
        with register_rewrite_hook(embedding_point, lambda embeddings: embeddings + noise.to(embeddings)):
            return patched_pass.run(self._token_ids, layers, patched_inputs)

    def compute_metric(self, patched_pass: PatchedPass, hidden_states: Tensor) -> Tensor:
        """[output]: the metric of `hidden_states`, which `patched_pass` returned."""
        return self.experiment.metric(hidden_states, self.tree.prompt_indices[patched_pass.output_rows])

    def store_changes(
        self, changes: Tensor, cases: list[PatchCase], patched_pass: PatchedPass, hidden_states: Tensor
    ) -> None:
        """Write the metric's change in each of `cases` into `changes` [row, patch, position]."""
        rows = patched_pass.output_rows
        indices, positions = np.array([(case.patch_index, case.position) for case in cases])[
            patched_pass.output_cases
        ].T
        values = self.compute_metric(patched_pass, hidden_states).cpu()
        changes[rows, indices, positions] = values - self.clean_metric[rows]

    def iter_passes(self, cases: Iterable[PatchCase], max_tokens: int) -> Iterator[tuple[list[PatchCase], PatchedPass]]:
        """Consecutive `cases` of about `max_tokens` in total, with their pass. Cases without tokens are omitted."""
        nonempty_cases = []
        token_counts = []
        for case in cases:
            if token_count := self.tree.count_tokens(case.affected):
                nonempty_cases.append(case)
                token_counts.append(token_count)
        if not nonempty_cases:
            return
        for start, end in partition_by_cost(np.array(token_counts), max_tokens):
            batch = nonempty_cases[start:end]
            yield batch, self.tree.create_pass(np.stack([case.affected for case in batch]))

    def _draw_noise(self) -> None:
        embedding_size = self.engine.architecture.model.get_input_embeddings().embedding_dim
        self._noise = torch.zeros(len(self.tree), embedding_size)
        for node in np.flatnonzero(self.tree.token_ids >= FIRST_NOISED_ID):
            token = self.experiment.noised_tokens[self.tree.token_ids[node] - FIRST_NOISED_ID]
            generator = torch.Generator().manual_seed(token.seed)
            self._noise[node] = token.std * torch.randn(embedding_size, generator=generator)
            self._token_ids[node] = token.token_id


class ExperimentRunner[Patcher: TreePatcher]:
    """Runs `experiment` tree by tree. The next call of `run` reuses the unpatched runs of the last tree."""

    def __init__(
        self, engine: Engine, experiment: PatchingExperiment, create_patcher: Callable[[PrefixTree], Patcher]
    ) -> None:
        self.engine = engine
        self.experiment = experiment
        self._create_patcher = create_patcher
        self._patcher: Patcher | None = None
        with torch.inference_mode(False):  # `run` writes to them outside inference mode
            self._clean_metric, self._corrupted_metric = torch.zeros(2, len(experiment.sequences))

    def run(
        self, patch_count: int, compute_changes: Callable[[Patcher], Tensor], sequence_mask: Array | None = None
    ) -> PatchingOutput:
        """`compute_changes` returns a tree's [row, `patch_count`, position].

        Sequences outside `sequence_mask` may be skipped: their changes are then zero, and their unpatched metrics are
        those of an earlier call.
        """
        engine = self.engine
        experiment = self.experiment
        sequences = experiment.sequences
        is_pending = np.ones(len(sequences), bool) if sequence_mask is None else sequence_mask.copy()
        position_count = max(map(len, sequences)) if experiment.by_position else 1
        with ExitStack() as contexts:
            for locked_engine in sorted({engine, experiment.source_engine or engine}, key=id):  # one order: no deadlock
                contexts.enter_context(locked_engine.lock)
            contexts.enter_context(torch.inference_mode(False))
            contexts.enter_context(torch.no_grad())
            advance_progress = contexts.enter_context(progress.track_task("patching", int(is_pending.sum())))
            changes = torch.zeros(len(sequences), patch_count, position_count)

            def patch_tree(patcher: Patcher) -> None:
                indices = patcher.tree.prompt_indices
                with hook_all_projections(engine.architecture, experiment.deltas):
                    tree_changes = compute_changes(patcher)
                changes[indices, :, : tree_changes.shape[-1]] = tree_changes
                advance_progress(int(is_pending[indices].sum()))
                is_pending[indices] = False

            if self._patcher is not None:
                patch_tree(self._patcher)
            for tree in self._build_trees(np.flatnonzero(is_pending)):
                patch_tree(self._record_tree(tree))
        return PatchingOutput(*map(require_finite, (self._clean_metric, self._corrupted_metric, changes)))

    def _build_trees(self, sequence_indices: Array) -> Iterator[PrefixTree]:
        if not len(sequence_indices):
            return
        experiment = self.experiment
        sequences = [experiment.sequences[index] for index in sequence_indices]
        sources = [(experiment.sources or experiment.sequences)[index] for index in sequence_indices]
        for tree in build_prefix_trees(self.engine, sequences, sources):
            tree.prompt_indices = sequence_indices[tree.prompt_indices]
            yield tree

    def _record_tree(self, tree: PrefixTree) -> Patcher:
        experiment = self.experiment
        self._patcher = None  # frees its activations before those of `tree` are recorded
        patcher = self._create_patcher(tree)
        if experiment.source_engine:
            patcher.record_source_model(experiment.source_engine, experiment.sources or experiment.sequences)
        with hook_all_projections(self.engine.architecture, experiment.deltas):
            patcher.record_unpatched_runs()
        self._clean_metric[tree.prompt_indices] = patcher.clean_metric
        self._corrupted_metric[tree.prompt_indices] = patcher.corrupted_metric
        self._patcher = patcher
        return patcher


def gather_nodes(activations: Tensor, nodes: Tensor) -> Tensor:
    """[token, channel]: `activations` [node, channel] at `nodes` [token]."""
    return activations[nodes.to(activations.device)]


def _index_by_node(patched_pass: PatchedPass, activations: dict[HookPoint, Tensor]) -> dict[HookPoint, Tensor]:
    """Move `activations` from [token, channel] to [node, channel]. A node that the pass lacks gets any row."""
    token_indices = np.zeros(len(patched_pass.tree), np.int64)
    token_indices[patched_pass.nodes] = np.arange(len(patched_pass.nodes))
    return {point: activations.pop(point)[torch.from_numpy(token_indices)] for point in list(activations)}
