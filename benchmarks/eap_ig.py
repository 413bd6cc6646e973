"""EAP-IG's scores, time and peak memory: headwise beside the authors' library, github.com/hannamw/EAP-IG.

python benchmarks/eap_ig.py ioi.csv --prompts 16 --batch-sizes 4 16

The library and TransformerLens 3 must be importable. For a CPU, replace `device='cuda'` in its attribute.py. Its
weights are frozen, which favours it. Each run has its own process, and is timed after loading. The table must have
single-token answers as token ids.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import batched
from typing import Any, NamedTuple

from resident_memory import sample_resident_bytes

INTEGRATION_STEPS = 5
type ComputeScores = Callable[[], dict[str, float]]


class Measurement(NamedTuple):
    seconds: float
    loaded_megabytes: float
    peak_megabytes: float  # resident while scoring
    scores: dict[str, float]

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.loaded_megabytes:.0f} MB after loading, peak {self.peak_megabytes:.0f} MB"


def load_headwise(model_name: str, rows: list[Any]) -> ComputeScores:
    import headwise as hw

    model = hw.load(model_name, device="cpu", bos=True)
    return lambda: model.find_circuit(*map(list, zip(*rows, strict=True)), training_steps=0).scores


def load_library(model_name: str, rows: list[Any], batch_size: int) -> ComputeScores:
    import torch
    from eap.attribute import attribute
    from eap.graph import Graph
    from transformer_lens import HookedTransformer

    model = HookedTransformer.from_pretrained_no_processing(model_name, device="cpu").requires_grad_(False)
    model.cfg.use_split_qkv_input = True
    model.cfg.use_attn_result = True
    model.cfg.use_hook_mlp_in = True
    batches = []
    for batch in batched(sorted(rows, key=lambda row: len(model.to_str_tokens(row[0]))), batch_size, strict=False):
        prompts, sources, toward, against = map(list, zip(*batch, strict=True))
        batches.append((prompts, sources, torch.tensor([toward, against]).flatten(1).T))

    def compute_loss(logits: Any, _: Any, lengths: Any, answer_ids: Any) -> Any:
        answer_logits = logits[torch.arange(len(logits)), lengths - 1].gather(1, answer_ids)
        return (answer_logits[:, 1] - answer_logits[:, 0]).sum()

    def compute_scores() -> dict[str, float]:
        attribute(model, graph, batches, compute_loss, "EAP-IG-inputs", ig_steps=INTEGRATION_STEPS, quiet=True)
        return {name: float(edge.score) for name, edge in graph.edges.items()}

    graph = Graph.from_model(model)
    return compute_scores


def run_worker(arguments: argparse.Namespace) -> None:
    from headwise.interpretability.prompt_table import read_contrasts
    from headwise.options import InputOptions

    columns = read_contrasts(arguments.table, ["source", "toward", "against"], InputOptions(), chat=False)
    rows = list(zip(*(columns[role] for role in ("prompt", "source", "toward", "against")), strict=True))
    rows = rows[: arguments.prompts]
    if arguments.worker == "headwise":
        compute_scores = load_headwise(arguments.model, rows)
    else:
        compute_scores = load_library(arguments.model, rows, int(arguments.worker))
    start_time = time.perf_counter()
    scores, resident_bytes = sample_resident_bytes(compute_scores)
    seconds = time.perf_counter() - start_time
    print(json.dumps(Measurement(seconds, resident_bytes[0] / 1e6, max(resident_bytes) / 1e6, scores)))


def measure_worker(worker: str) -> Measurement:
    """Run "headwise", or the library with the batch size `worker`, in a new process."""
    output = subprocess.check_output([sys.executable, *sys.argv, "--worker", worker], text=True)
    return Measurement(*json.loads(output.splitlines()[-1]))


def compare_libraries(batch_sizes: list[str]) -> None:
    reference = measure_worker("headwise")
    scores = reference.scores
    print(f"headwise: {reference}; the largest of {len(scores):,} scores is {max(map(abs, scores.values())):.2f}")
    for batch_size in batch_sizes:
        peer = measure_worker(batch_size)
        max_difference = max(abs(scores[name] - peer.scores[name]) for name in scores.keys() | peer.scores.keys())
        print(
            f"EAP-IG library, batch size {batch_size}: {peer}; {peer.seconds / reference.seconds:.1f}× the time; "
            f"scores differ by at most {max_difference:.0e}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--batch-sizes", nargs="*", default=["4", "16"])
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parsed_arguments = parser.parse_args()
    if parsed_arguments.worker:
        run_worker(parsed_arguments)
    else:
        compare_libraries(parsed_arguments.batch_sizes)
