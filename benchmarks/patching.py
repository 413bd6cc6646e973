"""A map of all heads by activation patching: headwise beside plain hooks, TransformerLens and nnsight.

python benchmarks/patching.py gpt2 HuggingFaceTB/SmolLM2-135M-Instruct

The peers run the whole model once for each head, so every head costs them the same. They are timed on `--heads` heads
of every layer, and the time is scaled to all heads. headwise is timed on the whole map, which includes the MLPs.

With `--residual`, the residual stream is patched at every layer and position instead, beside TransformerLens's
`get_act_patch_resid_pre`. TransformerLens runs the whole model for each pair, so it is timed on `--positions`
positions of every layer, and scaled likewise.
"""

import argparse
import gc
import random
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import peers
import torch
from count import measure_process
from torch import Tensor

import headwise as hw
from headwise.modeling.architecture import ModelArchitecture

NAMES = "Mary John Tom Anna Paul Kate Lisa Mark James Sarah David Laura Peter Emma Jack Alice".split()  # noqa: SIM905
HALF_SHARED = "half shared"
NOTHING_SHARED = "nothing shared"
TOP = 16
Heads = list[tuple[int, int]]


class Task(NamedTuple):
    prompts: list[str]
    sources: list[str]
    toward: list[str]
    against: list[str]


def build_task(tokenizer: Any, size: int, sharing: str) -> Task:
    """Sentences of 16 tokens, whose sources first differ at the ninth token or at the first."""
    names = [f" {name}" for name in NAMES if len(tokenizer.tokenize(f" {name}")) == 1]
    rng = random.Random(0)
    rows = []
    for _ in range(size):
        a, b, *others = rng.sample(names, 5)
        text = "{} and{} went to the store,{} gave a cold glass of milk to"
        changed = (a, b, others[0]) if sharing == HALF_SHARED else others
        rows.append((text.format(a, b, b), text.format(*changed), a, b))
    return Task(*map(list, zip(*rows, strict=True)))


class Hooks:
    """One batch and one pass for each head, with logits for only the two answers at the last position."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.architecture = ModelArchitecture(self.model)
        self.projections = self.architecture.projections
        self.size = self.architecture.head_size

    def encode(self, task: Task) -> list[Tensor]:
        rows = (self.tokenizer(texts, add_special_tokens=False)["input_ids"] for texts in task)
        return [torch.tensor(ids, device=self.model.device) for ids in rows]

    def prepare_task(self, task: Task) -> Callable[[Heads], Tensor]:
        """Run the prompts and the sources once. The function that is returned gives the effects, [prompt, head]."""
        ids, sources, toward, against = self.encode(task)
        unembedding = self.model.get_output_embeddings().weight
        direction = unembedding[toward[:, 0]] - unembedding[against[:, 0]]
        baseline = self.compute_last_hidden_state(ids)
        source_outputs = self.capture_head_outputs(sources)

        def compute_effect(layer: int, head: int) -> Tensor:
            columns = slice(head * self.size, (head + 1) * self.size)
            return ((self.run_patched(ids, layer, columns, source_outputs) - baseline) * direction).sum(-1)

        return lambda heads: torch.stack([compute_effect(*head) for head in heads], 1)

    def compute_last_hidden_state(self, ids: Tensor) -> Tensor:
        return self.model.base_model(ids, use_cache=False).last_hidden_state[:, -1]

    def capture_head_outputs(self, ids: Tensor) -> list[Tensor]:
        head_outputs: list[Tensor] = []
        hooks = [p.register_forward_pre_hook(lambda _, args: head_outputs.append(args[0])) for p in self.projections]
        self.compute_last_hidden_state(ids)
        for hook in hooks:
            hook.remove()
        return head_outputs

    def run_patched(self, ids: Tensor, layer: int, columns: slice, source_outputs: list[Tensor]) -> Tensor:
        def replace_head(_: Any, args: tuple[Tensor]) -> None:
            args[0][..., columns] = source_outputs[layer][..., columns]

        with self.projections[layer].register_forward_pre_hook(replace_head):
            return self.compute_last_hidden_state(ids)


class Nnsight(Hooks):
    """The same passes as traces, which stop before the unembedding."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        import nnsight

        super().__init__(model, tokenizer)
        self.traced = nnsight.TransformersModel(self.model, tokenizer=self.tokenizer, task="text-generation")

    def run_patched(self, ids: Tensor, layer: int, columns: slice, source_outputs: list[Tensor]) -> Tensor:
        projection, base = map(
            self.traced.get, (self.architecture.projection_paths[layer], self.model.base_model_prefix)
        )
        with self.traced.trace(input_ids=ids, use_cache=False) as tracer:
            projection.input[..., columns] = source_outputs[layer][..., columns]
            last = base.output.last_hidden_state[:, -1].save()
            tracer.stop()
        return last


class TransformerLens(Hooks):
    """Its own `get_act_patch_attn_head_out_all_pos`, on the bridge with raw weights."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        from transformer_lens.model_bridge import TransformerBridge

        super().__init__(model, tokenizer)
        self.bridge = TransformerBridge.boot_transformers(model.name_or_path, hf_model=model, device="cpu")

    def prepare_task(self, task: Task) -> Callable[[Heads], Tensor]:
        from transformer_lens.patching import get_act_patch_attn_head_out_all_pos

        return self._prepare_patching(task, get_act_patch_attn_head_out_all_pos, "hook_z", "head")

    def prepare_residual_task(self, task: Task) -> Callable[[list[tuple[int, int]]], Tensor]:
        """As `prepare_task`, for the residual stream before a block: the function takes (layer, position) pairs."""
        from transformer_lens.patching import get_act_patch_resid_pre

        return self._prepare_patching(task, get_act_patch_resid_pre, "hook_resid_pre", "pos")

    def _prepare_patching(self, task: Task, patch: Any, hook_name: str, axis_name: str) -> Callable[[Heads], Tensor]:
        ids, sources, toward, against = self.encode(task)
        metric = partial(compute_logit_difference, toward, against)
        baseline = metric(self.bridge(ids))
        _, cache = self.bridge.run_with_cache(sources, names_filter=lambda name: name.endswith(hook_name))

        def compute_effects(indices: Heads) -> Tensor:
            index_options = {"index_axis_names": None, "index_df": pd.DataFrame(indices, columns=["layer", axis_name])}
            return patch(self.bridge, ids, cache, metric, reduce="none", **index_options).values.T - baseline[:, None]

        return compute_effects


def compute_logit_difference(toward: Tensor, against: Tensor, logits: Tensor) -> Tensor:
    return (logits[:, -1].gather(1, toward) - logits[:, -1].gather(1, against))[:, 0]


PEERS = {"hooks": Hooks, "TransformerLens": TransformerLens, "nnsight": Nnsight}


def measure_time(clock: Callable[[], float], function: Callable[[], Any]) -> tuple[float, Any]:
    start = clock()
    result = function()
    return clock() - start, result


def compare_head_patching(name: str, args: argparse.Namespace) -> None:
    time_call = partial(measure_time, time.process_time if args.cpu_time else time.perf_counter)
    model = hw.load(name, device="cpu", bos=False)
    tasks = {
        sharing: build_task(model.tokens.tokenizer, args.prompts, sharing) for sharing in (HALF_SHARED, NOTHING_SHARED)
    }
    model.patch(*(column[:1] for column in tasks[HALF_SHARED]), top=1)  # packs the weights for the backward pass
    results = {}
    for sharing, task in tasks.items():
        (exact_seconds, exact), (screened_seconds, screened) = (
            time_call(partial(model.patch, *task, top=top)) for top in (None, TOP)
        )
        results[sharing] = exact_seconds, screened_seconds, exact.heads
        recalled_count = sum(bool(screened.exact[*map(int, head.split("."))]) for head, _ in exact.top(10))
        print(
            f"{name}, {sharing}: exact {exact_seconds:.1f} s; "
            f"top={TOP} {screened_seconds:.2f} s, with {recalled_count} of the strongest 10 heads"
        )
    layers = model.n_layers
    count = model.n_heads
    heads = [(layer, (layer + i) % count) for layer in range(layers) for i in range(min(args.heads, count))]
    del model
    for label in args.peers:
        gc.collect()
        peer = PEERS[label](*peers.load_hf_model(name))
        for sharing, task in tasks.items():
            exact_seconds, screened_seconds, exact = results[sharing]
            setup, effects = time_call(partial(peer.prepare_task, task))
            effects(heads[:1])
            seconds, peer_effects = time_call(partial(effects, heads))
            seconds = setup + seconds * layers * count / len(heads)
            max_difference = (peer_effects - exact[:, *zip(*heads, strict=True)]).abs().max()
            ratios = f"{seconds / exact_seconds:.1f}× exact, {seconds / screened_seconds:.0f}× top={TOP}"
            print(
                f"  {label}, {sharing}: {seconds:.1f} s, {ratios}; results differ by at most {max_difference:.0e}",
                flush=True,
            )
        del peer, effects


def compare_residual_patching(name: str, args: argparse.Namespace) -> None:
    time_call = partial(measure_time, time.process_time if args.cpu_time else time.perf_counter)
    model = hw.load(name, device="cpu", bos=False)
    peer = TransformerLens(*peers.load_hf_model(name)) if "TransformerLens" in args.peers else None
    for sharing in (HALF_SHARED, NOTHING_SHARED):
        task = build_task(model.tokens.tokenizer, args.prompts, sharing)
        seconds, effects = time_call(partial(model.patch, *task, component="residual", by="position"))
        print(f"{name}, {sharing}: residual patching {seconds:.1f} s", flush=True)
        if peer:
            _, layer_count, position_count = effects.residual.shape
            indices = [
                (layer, (-layer - offset) % position_count)
                for layer in range(1, layer_count)
                for offset in range(args.positions)
            ]
            setup_seconds, compute_effects = time_call(partial(peer.prepare_residual_task, task))
            subset_seconds, peer_effects = time_call(partial(compute_effects, indices))
            peer_seconds = setup_seconds + subset_seconds * layer_count * position_count / len(indices)
            layers, positions = torch.tensor(indices).T
            max_difference = (peer_effects - effects.residual[:, layers - 1, positions]).abs().max()
            print(
                f"  TransformerLens: {peer_seconds:.1f} s, {peer_seconds / seconds:.1f}×; "
                f"results differ by at most {max_difference:.0e}",
                flush=True,
            )


def print_peak_memory(name: str, size: int) -> None:
    """The peak memory of a process that screens and verifies, so that both kinds of pass count."""
    with tempfile.TemporaryDirectory() as directory:
        for prompts in (size, 10 * size):
            command = [sys.executable, __file__, name, "--prompts", str(prompts), "--alone"]
            print(
                f"  peak memory, {prompts} prompts: {measure_process(command, Path(directory, 'output'))[2]:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--heads", type=int, default=1, help="how many heads of each layer the peers patch")
    parser.add_argument("--positions", type=int, default=1, help="with --residual, the same for positions")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with one thread")
    parser.add_argument("--residual", action="store_true", help="patch the residual stream by layer and position")
    parser.add_argument("--alone", action="store_true", help="only run headwise once, as the memory test does")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    if args.alone:
        loaded = hw.load(args.models[0], device="cpu", bos=False)
        loaded.patch(*build_task(loaded.tokens.tokenizer, args.prompts, HALF_SHARED), top=TOP)
    elif args.residual:
        for name in args.models:
            compare_residual_patching(name, args)
    else:
        for name in args.models:  # first, since a child's peak starts from its parent's
            print(name, flush=True)
            print_peak_memory(name, args.prompts)
        for name in args.models:
            compare_head_patching(name, args)
