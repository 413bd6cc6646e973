"""headwise beside transformers with a hook, nnsight and TransformerLens, on the same work in one run.

    python benchmarks/speed.py
    python benchmarks/speed.py --jobs generation sweep --model EleutherAI/pythia-1.4b --batch-sizes 64

It prints a Markdown table. Every tool computes in float32, and is warmed up before it is timed.
"""

import argparse
import gc
import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
import torch
import transformers

import headwise as hw
from headwise.data.builtin_files import BUILTIN_DIRECTORY
from headwise.data.facts import load_facts
from headwise.engine.fast_modules import FastLinear
from headwise.engine.kernels.cpu_linear import create_linear_kernel

SCALES = [-3.0, -2.0, -1.5, -1.0, -0.7, -0.3, 0.0, 0.5, 2.0, 3.0, 5.0]
ANSWER_TOKENS = 15
REPLY_TOKENS = 32
REQUESTS = ["Why is the sky blue?", "Give me three tips for a job interview.", "How does a bicycle pump work?"]
PASSAGE = (
    "The Harbour Library opens at nine on weekdays and at ten on Saturdays. Members may borrow up to twelve books for "
    "three weeks, and may renew each loan twice unless another member has reserved the book. A book that is returned "
    "late costs twenty cents a day, up to a maximum of six dollars for each book. Study rooms on the second floor can "
    "be booked at the front desk or online, for at most two hours a day. The local history archive is open by "
    "appointment only, and its documents may not leave the reading room."
)
PASSAGE_QUESTIONS = ["What are the rules for borrowing?", "What does a late book cost?", "How do I get a study room?"]
PASSAGE_CHATS = [[{"role": "user", "content": f"{PASSAGE}\n\nQuestion: {text}"}] for text in PASSAGE_QUESTIONS]
PASSAGE_REPLY_TOKENS = 48
PEERS = {"transformers": peers.Transformers, "nnsight": peers.Nnsight, "TransformerLens": peers.TransformerLens}
JOBS = ["generation", "sweep", "attribution", "chat", "grounded", "passages", "memory"]


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the wall-clock seconds that `function` takes, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


@dataclass
class Job:
    """One row of the table. `run_peer(peer, setting)` must return what `run_headwise(model)` returns."""

    title: str
    run_headwise: Callable[[hw.Model], Any]
    run_peer: Callable[[Any, int], Any]
    settings: list[int]
    """The batch sizes or draft lengths to try. The peer is timed at its best."""
    tools: tuple[str, ...] = tuple(PEERS)
    seconds: dict[str, float] = field(default_factory=dict)
    expected: Any = None
    flop_count: int = 0
    differences: list[float] = field(default_factory=list)


def measure_peak_flops() -> float:
    """Return the best rate of a large float32 matrix product, in FLOP/s, through torch, oneDNN or FBGEMM."""
    matrix = torch.randn(2048, 2048)
    kernels = matrix.matmul, create_linear_kernel(matrix, None), create_linear_kernel(matrix.half().float(), None)
    return 2 * 2048**3 / min(time_call(partial(kernel, matrix))[0] for kernel in kernels for _ in range(5))


def time_and_count_flops(model: hw.Model, function: Callable[[hw.Model], Any]) -> tuple[float, Any, int]:
    """Return the seconds that `function` takes, its result, and the FLOPs of the linear layers that it runs."""
    flop_counts: list[int] = []

    def count_and_forward(layer: FastLinear, inputs: torch.Tensor) -> torch.Tensor:
        flop_counts.append(2 * inputs.numel() * layer.out_features)
        return FastLinear.forward(layer, inputs)

    modules = {*model.architecture.model.modules(), model.engine.lm_head.projection}
    with ExitStack() as cleanup:
        for module in modules:
            if isinstance(module, FastLinear):
                module.forward = partial(count_and_forward, module)
                cleanup.callback(delattr, module, "forward")
        seconds, result = time_call(lambda: function(model))
    return seconds, result, sum(flop_counts)


def build_capital_jobs(model: hw.Model, batch_sizes: list[int]) -> dict[str, Job]:
    facts = load_facts()
    layer, head = select_head(model)
    cases_by_country = [list(cases) for _, cases in itertools.groupby(facts.cases(), lambda case: case.subject)]
    sampled_countries = cases_by_country[:: len(cases_by_country) // 8][:8]
    grid = [case.prompt(case.context) for cases in sampled_countries for case in cases[::7][:32]]
    unrelated = [case.prompt(case.context) for case in facts.cases(64, 1)]
    edits = [hw.Edit.scale((layer, head), scale) for scale in SCALES]
    options = {"max_new_tokens": ANSWER_TOKENS, "stop": "\n"}
    return {
        "generation": Job(
            f"{len(grid)} prompts under one edit",
            lambda model: model.sweep(grid, edits[4:5], **options),
            lambda peer, batch_size: peer.generate(grid, layer, head, SCALES[4:5], ANSWER_TOKENS, batch_size),
            batch_sizes,
        ),
        "sweep": Job(
            f"{len(SCALES)} scales × {len(unrelated)} unrelated prompts",
            lambda model: model.sweep(unrelated, edits, **options),
            lambda peer, batch_size: peer.generate(unrelated, layer, head, SCALES, ANSWER_TOKENS, batch_size),
            batch_sizes,  # the same list, in which the generation job leaves the best batch size
        ),
        "attribution": build_attribution_job(model),
    }


def build_attribution_job(model: hw.Model) -> Job:
    """Every tool gets only the first token of each answer: `attribute` would score the others, and the peers not."""
    prompts = []
    answer_pairs = []
    token_id_pairs = []
    for case in load_facts().cases(210, 2):
        full_answers = [f" {case.memory_answers[0]}", f" {case.context_answers[0]}"]
        first_tokens = [token_ids[:1] for token_ids in model.tokens.tokenize(full_answers)]
        answers = model.tokens.decode(first_tokens)
        is_round_trip = model.tokens.tokenize(answers) == first_tokens  # false for part of a UTF-8 character
        if is_round_trip and answers[0] != answers[1] and all(map(str.strip, answers)) and len(prompts) < 200:
            prompts.append(case.prompt(case.context))
            answer_pairs.append(answers)
            token_id_pairs.append(first_tokens[0] + first_tokens[1])
    toward, against = map(list, zip(*answer_pairs, strict=True))
    toward_ids, against_ids = torch.tensor(token_id_pairs).T
    model.attribute(prompts[:2], " a")
    return Job(
        f"attribution of {len(prompts)} prompts",
        lambda model: model.attribute(prompts, toward, against).heads,
        lambda peer, batch_size: peer.attribute(prompts, toward_ids, against_ids, batch_size),
        [25, 50],
        ("transformers", "TransformerLens"),
    )


def build_chat_jobs(model: hw.Model, _: list[int]) -> dict[str, Job]:
    layer, head = select_head(model)
    chats = [[{"role": "user", "content": text}] for text in REQUESTS]
    edit = hw.Edit.scale((layer, head), 0.5)
    texts = model.tokens.tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    grounded_texts = model.tokens.tokenizer.apply_chat_template(
        PASSAGE_CHATS, tokenize=False, add_generation_prompt=True
    )
    token_ids = model.tokens.tokenize([(BUILTIN_DIRECTORY / "neutral.txt").read_text("utf-8")[:30_000]])[0]
    passages = model.tokens.decode(token_ids[start : start + 300] for start in range(0, 2400, 300))
    return {
        "chat": Job(
            f"{len(chats)} chats, one at a time, {REPLY_TOKENS} tokens each",
            lambda model: [[model.generate([chat], edit, max_new_tokens=REPLY_TOKENS)[0] for chat in chats]],
            lambda peer, batch_size: peer.generate(
                texts, layer, head, [0.5], REPLY_TOKENS, batch_size, stop_at_newline=False
            ),
            [1],
        ),
        "grounded": Job(
            f"{len(PASSAGE_CHATS)} replies from a passage, one at a time, against prompt lookup",
            lambda model: [
                [model.generate([chat], edit, max_new_tokens=PASSAGE_REPLY_TOKENS)[0] for chat in PASSAGE_CHATS]
            ],
            lambda peer, draft_length: peer.generate(
                grounded_texts, layer, head, [0.5], PASSAGE_REPLY_TOKENS, 1, False, draft_length
            ),
            [0, 4, 10],
            ("transformers",),
        ),
        "passages": Job(
            f"the next token of {len(passages)} passages of 300 tokens",
            lambda model: [model.generate(passages, edit, max_new_tokens=1)],
            lambda peer, batch_size: peer.generate(passages, layer, head, [0.5], 1, batch_size, stop_at_newline=False),
            [2, 8],
        ),
    }


def select_head(model: hw.Model) -> tuple[int, int]:
    """Return the layer and index of the head to scale: 15.7 on Pythia-1.4b, as in Yu et al. (2023)."""
    layer = 15 if model.n_layers == 24 else model.n_layers * 2 // 3
    return layer, 7


def time_peer(job: Job, tool: str, peer: Any) -> None:
    """Record in `job` the time of `peer` at its best setting, and how its result differs from headwise's."""
    runs = [(*time_call(partial(job.run_peer, peer, setting)), setting) for setting in job.settings]
    job.seconds[tool], result, best_setting = min(runs, key=lambda run: run[0])
    job.settings[:] = [best_setting]  # the other peers run the same kernels
    if torch.is_tensor(result):
        job.differences.append(float((result - job.expected).abs().max()))
    else:
        job.differences.append(float(np.mean(np.array(result) != np.array(job.expected))))
    print(f"{job.title}: {tool}, {job.seconds[tool]:.1f} s at the setting {best_setting}", file=sys.stderr)


def iter_timing_rows(
    name: str, build_jobs: Callable[..., dict[str, Job]], args: argparse.Namespace
) -> Iterator[list[str]]:
    model = hw.load(name, device="cpu")
    model.generate(REQUESTS, max_new_tokens=2)
    jobs = [job for key, job in build_jobs(model, list(args.batch_sizes)).items() if key in args.jobs]
    for job in jobs:
        job.seconds["headwise"], job.expected, job.flop_count = time_and_count_flops(model, job.run_headwise)
    peak_flops = measure_peak_flops()
    del model
    gc.collect()

    hf_model, tokenizer = peers.load_hf_model(name)
    for tool in [tool for tool in PEERS if tool in args.peers]:  # TransformerLens is last: it modifies `hf_model`
        peer = PEERS[tool](hf_model, tokenizer)
        peer.generate(REQUESTS, 0, 0, [1.0], 2, 4)
        for job in jobs:
            if tool in job.tools:
                time_peer(job, tool, peer)

    for job in jobs:
        headwise_seconds, *peer_seconds = job.seconds.values()
        difference = max(job.differences)
        yield [
            f"{name.rpartition('/')[2]}: {job.title}",
            *(f"{job.seconds[tool]:.1f} s" if tool in job.seconds else "" for tool in ["headwise", *PEERS]),
            f"{min(peer_seconds) / headwise_seconds:.1f}×",
            f"{job.flop_count / headwise_seconds / peak_flops:.0%} of {peak_flops / 1e9:.0f} GFLOP/s",
            f"within {difference:.0e}" if torch.is_tensor(job.expected) else f"{1 - difference:.1%} identical",
        ]


def build_memory_row(name: str) -> list[str]:
    """Measure how much memory the model `name`, with its tokenizer, adds to a process."""
    directory = Path(transformers.utils.cached_file(name, "config.json")).parent
    file_bytes = sum(path.stat().st_size for path in directory.glob("*.safetensors"))
    headwise_bytes, peer_bytes = (
        int(subprocess.check_output([sys.executable, Path(__file__).with_name("load_memory.py"), name, tool]))
        for tool in ("headwise", "transformers")
    )
    title = f"{name.rpartition('/')[2]}: memory, where the files are {file_bytes / 1e9:.2f} GB"
    ratio = f"{peer_bytes / headwise_bytes:.1f}×"
    return [title, f"{headwise_bytes / 1e9:.2f} GB", f"{peer_bytes / 1e9:.2f} GB", "", "", ratio, "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="EleutherAI/pythia-160m", help="a GPT-NeoX model, for the capitals")
    parser.add_argument("--chat-model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[128, 256], help="for the peers' generation")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    rows = [
        ["Work", "headwise", *PEERS, "Speedup over the fastest peer", "Fraction of peak FLOP/s", "Answers"],
        ["---"] * 8,
    ]
    for name, build_jobs, job_names in (
        (args.model, build_capital_jobs, JOBS[:3]),
        (args.chat_model, build_chat_jobs, JOBS[3:6]),
    ):
        if set(job_names) & set(args.jobs):
            rows += iter_timing_rows(name, build_jobs, args)
    if "memory" in args.jobs:
        rows += map(build_memory_row, (args.model, args.chat_model))
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads\n")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
