"""Replacing the residual stream after one block at one position.

Only later layers, and only the tokens from that position on, are computed again.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headwise.engine.engine import Engine
from headwise.engine.hook_points import HookPoint, register_rewrite_hook
from headwise.engine.patching_experiment import (
    ExperimentRunner,
    PatchCase,
    PatchingExperiment,
    PatchingOutput,
    TreePatcher,
    gather_nodes,
)


def compute_residual_effects(engine: Engine, experiment: PatchingExperiment) -> PatchingOutput:
    """The exact effects [sequence, layer, position] of an `experiment` that has `sources` and `by_position`."""
    runner = ExperimentRunner(engine, experiment, partial(_ResidualPatcher, engine, experiment))
    return runner.run(engine.architecture.n_layers, _ResidualPatcher.compute_changes)


class _ResidualPatcher(TreePatcher):
    def list_patched_points(self, engine: Engine) -> list[HookPoint]:
        return [HookPoint(layer.block) for layer in engine.module_graph.layers]

    def compute_changes(self) -> Tensor:
        """[row, layer, position]: the change in the metric."""
        changes = torch.zeros(self.row_count, len(self.layers), self.position_count)
        for layer, hook_point in enumerate(self.list_patched_points(self.engine)):
            for cases, patched_pass in self.iter_passes(self._iter_cases(layer), self.engine.get_max_batched_tokens()):
                nodes = patched_pass.nodes
                case_positions = np.array([case.position for case in cases])
                is_patched = self.is_replaced[nodes] & (
                    self.tree.positions[nodes] == case_positions[patched_pass.cases]
                )
                replacement = gather_nodes(self.source_activations[hook_point], patched_pass.to_device(nodes))
                rewrite = partial(_replace_tokens, patched_pass.to_device(is_patched), replacement)
                first_layer = min(layer + 1, len(self.layers) - 1)
                with register_rewrite_hook(hook_point, rewrite):
                    hidden_states = self.run_pass(patched_pass, first_layer, patched_inputs=is_patched)
                self.store_changes(changes, cases, patched_pass, hidden_states)
        return changes

    def _iter_cases(self, layer: int) -> Iterator[PatchCase]:
        tree = self.tree
        is_last_node = np.isin(np.arange(len(tree)), tree.last_nodes)
        for position in range(self.position_count):
            affected = tree.get_subtree_mask(self.is_replaced, position)
            if layer == len(self.layers) - 1:  # no token attends to the last block's output
                affected &= is_last_node & (tree.positions == position)
            yield PatchCase(layer, layer, position, affected)


def _replace_tokens(token_mask: Tensor, replacement: Tensor, original: Tensor) -> Tensor:
    return torch.where(token_mask.to(original.device)[:, None], replacement.to(original), original)
