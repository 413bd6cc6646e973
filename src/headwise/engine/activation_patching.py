"""Replacing the outputs of heads and MLPs, and measuring the effect exactly or to first order.

A layer's components are its heads and then its MLP. A gate interpolates between a component's output and its
replacement. It is one for an exact result; at zero, its gradient estimates the effects of all components at once.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from headwise.edits.hook import Deltas
from headwise.engine.engine import Engine
from headwise.engine.hook_points import ForwardOutput, HookPoint, capture_activations, register_rewrite_hook
from headwise.engine.patching_experiment import (
    ExperimentRunner,
    PatchCase,
    PatchingExperiment,
    PatchingOutput,
    TreePatcher,
    gather_nodes,
)
from headwise.engine.path_patching import ReceiverGroup, Receivers, group_receivers, patch_head_inputs
from headwise.engine.prefix_tree import PatchedPass, PrefixTree, get_max_stored_tokens
from headwise.engine.scheduler import Array
from headwise.modeling.module_graph import LayerModules

_MLP_NAME = re.compile("mlp|feed_?forward|ffn|moe")


def get_head_hook_point(layer: LayerModules) -> HookPoint | None:
    """The heads' concatenated outputs, before the output projection."""
    return HookPoint(layer.projection, input=True) if layer.projection else None


def get_mlp_hook_point(layer: LayerModules) -> HookPoint | None:
    """The MLP's output as it is added to the residual stream, after any norm. Without an MLP, the token mixer's."""
    writers = layer.residual_writers or []
    if not writers:
        return HookPoint(layer.mlp) if layer.mlp else None
    mlp_writers = [child for name, child in layer.block.named_children() if child in writers and _MLP_NAME.search(name)]
    return HookPoint((mlp_writers or writers)[-1])


def compute_mean_activations(engine: Engine, sequences: Sequence[list[int]], deltas: Deltas) -> dict[HookPoint, Tensor]:
    """Each component's mean output [channel] over all tokens of `sequences`, under the edit `deltas`."""
    sums: dict[HookPoint, Tensor] = {}
    token_counts = []

    def add_activations(output: ForwardOutput) -> None:
        token_counts.append(len(output.row_indices))
        repeats = torch.from_numpy(np.bincount(output.row_indices)).float()
        for hook_point, values in output.activations.items():
            sums[hook_point] = sums.get(hook_point, 0) + (repeats.to(values.device) @ values.float()).cpu().double()

    lengths = [len(sequence) for sequence in sequences]
    engine.run_prefill(sequences, lengths, [deltas], add_activations, hook_points=_list_component_points(engine))
    return {hook_point: (total / sum(token_counts)).float() for hook_point, total in sums.items()}


class ComponentPatching:
    """The effects of heads and MLPs in one `experiment`. Consecutive calls share unpatched runs."""

    def __init__(self, engine: Engine, experiment: PatchingExperiment) -> None:
        @cache  # it runs the model, so it is first called under the engine's lock
        def get_receiver_groups() -> dict[int, list[ReceiverGroup]]:
            return group_receivers(engine.module_graph, experiment.receivers.heads) if experiment.receivers else {}

        def create_patcher(tree: PrefixTree) -> _ActivationPatcher:
            return _ActivationPatcher(engine, experiment, tree, get_receiver_groups())

        self._runner = ExperimentRunner(engine, experiment, create_patcher)

    def compute_exact_effects(self, set_masks: Array, is_required: Array | None = None) -> PatchingOutput:
        """The effect of replacing each set of components in `set_masks` [set, layer, component].

        With `is_required` [sequence, set], the other effects are undefined.
        """
        compute_changes = partial(
            _ActivationPatcher.compute_exact_changes, set_masks=set_masks, is_required=is_required
        )
        sequence_mask = None if is_required is None else np.asarray(is_required.any(1))
        return self._runner.run(len(set_masks), compute_changes, sequence_mask)

    def estimate_effects(self) -> PatchingOutput:
        """The gradient's estimate of the effect of each component alone, in the order [layer, component]."""
        architecture = self._runner.engine.architecture
        component_count = architecture.n_layers * (architecture.n_heads + 1)
        return self._runner.run(component_count, _ActivationPatcher.estimate_changes)


def _list_component_points(engine: Engine) -> list[HookPoint]:
    hook_points: list[HookPoint] = []
    for layer in engine.module_graph.layers:
        hook_points += filter(None, (get_head_hook_point(layer), get_mlp_hook_point(layer)))
    return hook_points


class _ActivationPatcher(TreePatcher):
    def __init__(
        self,
        engine: Engine,
        experiment: PatchingExperiment,
        tree: PrefixTree,
        receiver_groups: dict[int, list[ReceiverGroup]],
    ) -> None:
        super().__init__(engine, experiment, tree)
        self.receiver_groups = receiver_groups
        self.sender_layer_count = len(self.layers)
        if experiment.receivers:
            self.sender_layer_count = experiment.receivers.count_sender_layers(len(self.layers))

    def list_patched_points(self, engine: Engine) -> list[HookPoint]:
        return _list_component_points(engine)

    def list_frozen_points(self) -> list[HookPoint]:
        if not self.experiment.receivers:
            return []
        return list(filter(None, map(get_head_hook_point, self.layers)))

    def compute_exact_changes(self, set_masks: Array, is_required: Array | None) -> Tensor:
        """[row, set, position]: the change in the metric for each of `set_masks` [set, layer, component]."""
        changes = torch.zeros(self.row_count, len(set_masks), self.position_count)
        for _, layer_cases in groupby(self._iter_cases(set_masks, is_required), lambda case: case.first_layer):
            for cases, patched_pass in self.iter_passes(layer_cases, self.engine.get_max_batched_tokens()):
                set_indices, positions = np.array([(case.patch_index, case.position) for case in cases]).T
                is_patched = self.is_replaced[patched_pass.nodes]
                if self.experiment.by_position:
                    is_patched &= self.tree.positions[patched_pass.nodes] == positions[patched_pass.cases]
                gates = {}
                for layer in np.flatnonzero(set_masks[set_indices].any((0, 2))).tolist():
                    token_masks = set_masks[set_indices, layer][patched_pass.cases]
                    gates[layer] = patched_pass.to_device(token_masks & is_patched[:, None])
                self.store_changes(changes, cases, patched_pass, self._run_gated(patched_pass, gates))
        return changes

    def estimate_changes(self) -> Tensor:
        """[row, layer * component, position]. Each row is its own case, since gradients would sum in shared nodes."""
        tree = self.tree
        component_count = self.engine.architecture.n_heads + 1
        changes = torch.zeros(self.row_count * self.position_count, len(self.layers), component_count)
        rows = range(self.row_count if self.sender_layer_count else 0)
        all_cases = (PatchCase(0, row, 0, tree.get_row_mask(row) & self.is_replaced) for row in rows)
        for cases, patched_pass in self.iter_passes(all_cases, 2 * get_max_stored_tokens(self.engine)):
            case_rows = np.array([case.patch_index for case in cases])
            is_patched = patched_pass.to_device(self.is_replaced[patched_pass.nodes])
            gate_shape = self.sender_layer_count, len(is_patched), component_count
            gates = torch.zeros(gate_shape, device=is_patched.device, requires_grad=True)
            with torch.enable_grad():
                hidden_states = self._run_gated(patched_pass, dict(enumerate(gates * is_patched[:, None])))
                if not hidden_states.requires_grad:  # no sender precedes a receiver
                    continue
                values = self.compute_metric(patched_pass, hidden_states)
                is_case_row = case_rows[patched_pass.output_cases] == patched_pass.output_rows
                (gradients,) = torch.autograd.grad(values[is_case_row].sum(), gates)
            positions = tree.positions[patched_pass.nodes] % self.position_count
            flat_indices = torch.from_numpy(case_rows[patched_pass.cases] * self.position_count + positions)
            changes[:, : self.sender_layer_count].index_add_(0, flat_indices, gradients.transpose(0, 1).cpu())
        return changes.view(self.row_count, self.position_count, -1).mT

    def _iter_cases(self, set_masks: Array, is_required: Array | None) -> Iterator[PatchCase]:
        """A case for each set and position, lowest layer first, without the sets that are above every receiver."""
        is_layer_patched = np.asarray(set_masks.any(2))
        first_layers = np.where(is_layer_patched.any(1), is_layer_patched.argmax(1), len(self.layers))
        affected_by_position = [self.is_replaced]
        if self.experiment.by_position:
            positions = range(self.position_count)
            affected_by_position = [self.tree.get_subtree_mask(self.is_replaced, position) for position in positions]
        for set_index in np.argsort(first_layers, kind="stable"):
            if first_layers[set_index] < self.sender_layer_count:
                node_mask = True if is_required is None else self._select_nodes(is_required[:, set_index])
                for position, affected in enumerate(affected_by_position):
                    yield PatchCase(int(first_layers[set_index]), set_index, position, affected & node_mask)

    def _select_nodes(self, sequence_mask: Array) -> Array:
        """[node]: whether the node belongs to a sequence in `sequence_mask`."""
        tree = self.tree
        is_token = np.arange(tree.node_table.shape[1]) < tree.lengths[:, None]
        nodes = tree.node_table[is_token & sequence_mask[tree.prompt_indices, None]]
        return np.bincount(nodes, minlength=len(tree)) > 0

    def _run_gated(self, patched_pass: PatchedPass, gates: dict[int, Tensor]) -> Tensor:
        """[output, hidden size]: the last block's output, where `gates[layer]` is [token, component]."""
        if self.experiment.receivers:
            return self._run_paths(patched_pass, gates, self.experiment.receivers)
        with self._apply_gates(patched_pass, gates):
            return self.run_pass(patched_pass, min(gates))

    def _run_paths(self, patched_pass: PatchedPass, gates: dict[int, Tensor], receivers: Receivers) -> Tensor:
        """A first pass with frozen heads records what `receivers` get, and a second pass gives it to them alone."""
        first_layer = min(gates)
        if receivers.logits:
            with self._apply_gates(patched_pass, gates):
                return self.run_pass(patched_pass, first_layer)
        head_groups = {layer: groups for layer, groups in self.receiver_groups.items() if layer > first_layer}
        # An MLP's output is a function of its input alone, so the output is recorded instead.
        mlp_layers = [layer for layer in receivers.mlp_layers if layer >= first_layer]
        mlp_points = list(filter(None, (get_mlp_hook_point(self.layers[layer]) for layer in mlp_layers)))
        qkv_points = [hook_point for groups in head_groups.values() for hook_point in groups[0].input_masks]
        # The last layer of a pass computes its MLP only for the output tokens, so the pass extends one layer further.
        last_layer = max([*head_groups, *(layer + 1 for layer in mlp_layers)])
        with (
            capture_activations(qkv_points + mlp_points, slice(None)) as activations,  # before an MLP's own gate
            self._apply_gates(patched_pass, gates),
        ):
            self.run_pass(patched_pass, first_layer, min(last_layer + 1, len(self.layers)))
        with ExitStack() as hooks:
            for layer, groups in head_groups.items():
                for group in groups:
                    hooks.enter_context(patch_head_inputs(self.layers[layer], group, activations))
            for hook_point in mlp_points:
                hooks.enter_context(register_rewrite_hook(hook_point, partial(_copy_tensor, activations[hook_point])))
            return self.run_pass(patched_pass, min([*head_groups, *mlp_layers]))

    @contextmanager
    def _apply_gates(self, patched_pass: PatchedPass, gates: dict[int, Tensor]) -> Iterator[None]:
        """Hook the components in `gates`. In path patching, heads start from their unpatched outputs."""
        nodes = patched_pass.to_device(patched_pass.nodes)
        with ExitStack() as hooks:
            for layer, layer_gates in gates.items():
                head_count = self.engine.architecture.head_counts[layer]
                for hook_point, component_gates in (
                    (get_head_hook_point(self.layers[layer]), layer_gates[:, :head_count]),
                    (get_mlp_hook_point(self.layers[layer]), layer_gates[:, -1:]),
                ):
                    if hook_point:
                        rewrite = partial(self._interpolate_outputs, hook_point, nodes, component_gates)
                        hooks.enter_context(register_rewrite_hook(hook_point, rewrite))
            for hook_point, clean_outputs in self.clean_activations.items():  # registered last, so they run first
                hooks.enter_context(register_rewrite_hook(hook_point, partial(_restore_outputs, clean_outputs, nodes)))
            yield

    def _interpolate_outputs(self, hook_point: HookPoint, nodes: Tensor, gates: Tensor, outputs: Tensor) -> Tensor:
        """Move `outputs` [token, channel] toward their replacement by `gates` [token, component]."""
        if self.source_activations:
            replacement = gather_nodes(self.source_activations[hook_point], nodes).to(outputs)
        else:
            replacement = self.experiment.constants.get(hook_point, outputs.new_zeros(1)).to(outputs).expand_as(outputs)
        shape = gates.shape[1], -1
        return torch.lerp(outputs.unflatten(1, shape), replacement.unflatten(1, shape), gates.to(outputs)[..., None])


def _restore_outputs(clean_outputs: Tensor, nodes: Tensor, _: Tensor) -> Tensor:
    return gather_nodes(clean_outputs, nodes)


def _copy_tensor(replacement: Tensor, _: Tensor) -> Tensor:
    return replacement.clone()  # Falcon adds to its MLP's output in place
