"""The forward pass of a model in which each edge carries its clean or its corrupted value."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from headwise.engine.engine import Engine
from headwise.interpretability.edge_patching.batches import LayerActivations, PairBatch, PromptPairs
from headwise.interpretability.edge_patching.graph import EdgeGraph
from headwise.interpretability.edge_patching.layers import decompose_layers

# Padded tokens times parameters in one batch: 320 tokens of GPT-2 on a CPU, and 1,000 of an 8B model on a GPU.
_BATCH_COST = {"cpu": 4e10, "accelerator": 8e12}
_MAX_BATCH_TOKENS = 2048

# By sender, its output minus that of the corrupted run: [token, hidden size]. A head's precedes any norm after it.
type _SenderChanges = dict[int, Tensor]


class EdgeModel:
    """A model as its `graph`. All calls must be inside `activate`.

    The receivers' inputs [receiver, token, hidden size] exist for one layer at a time, and are recomputed in the
    backward pass.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        architecture = engine.architecture
        with self.activate():
            self.layers = decompose_layers(engine.module_graph)
        parallel = engine.module_graph.layers[0].parallel
        self.graph = EdgeGraph(architecture.n_layers, architecture.n_heads, architecture.hidden_size, parallel)
        self._normalized_head_layers = {  # by sender, for the heads whose sum goes through a norm
            self.graph.get_head_senders(index).start + head: index
            for index, layer in enumerate(self.layers)
            if layer.modules.norm_after is not None
            for head in range(layer.head_count)
        }
        batch_cost = _BATCH_COST["cpu" if engine.device.type == "cpu" else "accelerator"]
        self.max_batch_tokens = min(_MAX_BATCH_TOKENS, int(batch_cost / engine.parameter_count))

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Hold the engine's lock, with gradients off until a caller enables them."""
        with self.engine.lock, torch.inference_mode(False), torch.no_grad():
            yield

    def build_batch(self, pairs: PromptPairs, prompt_indices: list[int]) -> PairBatch:
        return PairBatch(self.engine, self.layers, pairs.select(prompt_indices))

    def validate_decomposition(self, pairs: PromptPairs) -> None:
        """Raise InputError unless both forward passes give the model's own output for the first of `pairs`."""
        batch = self.build_batch(pairs, [0])
        clean_pairs = PromptPairs(pairs.contrast, pairs.contrast.sequences)
        expected = self.build_batch(clean_pairs, [0]).corrupted_hidden
        for hidden in (self.run_clean(batch), self.run_masked(batch, torch.ones(self.graph.edge_count))):
            if not self.engine.module_graph.is_close(hidden, expected):
                raise self.engine.architecture.make_unsupported_error(
                    "it has no edge circuits, because its heads and MLPs, run separately, do not give its own output"
                )

    def run_clean(self, batch: PairBatch) -> Tensor:
        """The last block's output [row, hidden size] on the clean prompts."""
        return self.run_unmasked(batch, batch.clean_embeddings)[0]

    def run_unmasked(self, batch: PairBatch, embeddings: Tensor) -> tuple[Tensor, list[LayerActivations]]:
        """The last block's output [row, hidden size] for `embeddings` [token, hidden size], and all activations."""
        residual = embeddings
        activations = []
        for layer, call in zip(self.layers, batch.attention_calls, strict=True):
            receiver_values = layer.project_shared(residual)
            head_outputs = layer.attend(call, receiver_values)
            attention_output = layer.project_output(head_outputs)
            after_attention = residual + layer.compute_attention_update(attention_output)
            # The copy's gradient is that through the MLP alone.
            mlp_input = (residual if self.graph.parallel else after_attention).clone()
            mlp_update = layer.compute_mlp_update(mlp_input)
            activations.append(
                LayerActivations(residual, receiver_values, head_outputs, attention_output, mlp_input, mlp_update)
            )
            residual = after_attention + mlp_update
        return residual[batch.last_tokens], activations

    def run_masked(self, batch: PairBatch, edge_mask: Tensor) -> Tensor:
        """The last block's output [row, hidden size] under `edge_mask` [edge], on the CPU, which may need gradients.

        An edge with mask 1 carries its sender's output in this run, an edge with mask 0 that of the corrupted run, and
        other values interpolate. Nodes that no non-zero edges connect to the input and the logits are not computed.
        """
        graph = self.graph
        mask = graph.to_matrix(edge_mask)
        mask = mask * graph.remove_dangling_edges(mask != 0)
        changes = {0: batch.clean_embeddings - batch.corrupted[0].attention_input}
        for index, (layer, corrupted) in enumerate(zip(self.layers, batch.corrupted, strict=True)):
            if mask[graph.get_head_receivers(index)].any():
                changes = changes | self._compute_head_changes(batch, index, changes, mask)
            mlp_mask = mask[graph.get_mlp_receiver(index), None]
            if mlp_mask.any():
                mlp_input = corrupted.mlp_input + _recompute_in_backward(self._sum_edges, batch, changes, mlp_mask)[0]
                mlp_change = layer.compute_mlp_update(mlp_input) - corrupted.mlp_update
                changes = changes | {graph.get_mlp_sender(index): mlp_change}
        return batch.corrupted_hidden + self._sum_edges(batch, changes, mask[-1:])[0, batch.last_tokens]

    def _compute_head_changes(
        self, batch: PairBatch, layer_index: int, changes: _SenderChanges, mask: Tensor
    ) -> _SenderChanges:
        """The changes of the heads of `layer_index` that have an outgoing edge in `mask` [receiver, sender]."""
        layer = self.layers[layer_index]
        corrupted = batch.corrupted[layer_index]
        receiver_mask = mask[self.graph.get_head_receivers(layer_index)]
        receivers = receiver_mask.any(1).nonzero()[:, 0]
        device_receivers = receivers.to(self.engine.device)

        def project_inputs(edge_weights: Tensor) -> Tensor:
            residuals = self._sum_edges(batch, changes, edge_weights) + corrupted.attention_input
            return layer.project_separately(residuals, device_receivers)

        values = _recompute_in_backward(project_inputs, receiver_mask[receivers])
        receiver_values = corrupted.receiver_values.index_copy(0, device_receivers, values)
        output_changes = layer.attend(batch.attention_calls[layer_index], receiver_values) - corrupted.head_outputs
        senders = self.graph.get_head_senders(layer_index)
        heads = mask[:, senders].any(0).nonzero()[:, 0].tolist()
        if layer.modules.norm_after is None:
            output_changes = layer.residual_multiplier * output_changes
        head_changes = output_changes.unbind()
        return {senders.start + head: head_changes[head] @ layer.output_weight[head] for head in heads}

    def _sum_edges(self, batch: PairBatch, changes: _SenderChanges, mask: Tensor) -> Tensor:
        """[receiver, token, hidden size]: the change in each receiver's input under `mask` [receiver, sender].

        A norm after the attention is applied to each receiver's own mixture of clean and corrupted heads.
        """
        connected_senders = [sender for sender in mask.any(0).nonzero()[:, 0].tolist() if sender != 0]
        linear_senders = [0]  # the input, so that the sum is never empty
        normalized_heads = defaultdict(list)
        for sender in connected_senders:
            if sender in self._normalized_head_layers:
                normalized_heads[self._normalized_head_layers[sender]].append(sender)
            else:
                linear_senders.append(sender)
        total = _mix_changes(changes, linear_senders, mask)
        for layer_index, senders in normalized_heads.items():
            compute_update = self.layers[layer_index].compute_attention_update
            corrupted_output = batch.corrupted[layer_index].attention_output
            patched_output = corrupted_output + _mix_changes(changes, senders, mask)
            total = total + (compute_update(patched_output) - compute_update(corrupted_output))
        return total


def _mix_changes(changes: _SenderChanges, senders: list[int], mask: Tensor) -> Tensor:
    """[receiver, token, hidden size]: the sum of the `changes` of `senders` under `mask` [receiver, sender]."""
    stacked = torch.stack([changes[sender] for sender in senders])
    return (mask[:, senders].to(stacked.device) @ stacked.flatten(1)).unflatten(1, stacked.shape[1:])


def _recompute_in_backward(function: Callable[..., Tensor], *arguments: object) -> Tensor:
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
