"""Commands that run a model: each as a whole process, and as a call on a loaded model.

    python benchmarks/studies.py HuggingFaceTB/SmolLM2-135M-Instruct [--jobs audit edges]

Most run at a small size and at ten times that. The regression checks use small, fixed samples.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from patching import HALF_SHARED, build_task
from speed import time_call

import headwise as hw
from headwise.data.builtin_files import BUILTIN_DIRECTORY
from headwise.goals.reading_cases import sample_reading_cases

COMMAND = [sys.executable, "-m", "headwise"]
STYLES = Path(__file__).resolve().with_name("styles.py")
SMALL_CHECKS = {"neutral_tokens": 256, "requests": "requests.txt"}


class ServerReady(Exception):
    """Raised to stop the explorer once it has announced its address."""


def format_flags(options: dict[str, Any]) -> list[str]:
    pairs = ((f"--{name.replace('_', '-')}", str(value)) for name, value in options.items())
    return [argument for pair in pairs for argument in pair if argument != "True"]


def time_command(model: hw.Model, title: str, command: str, **options: Any) -> None:
    """Time `command` as a process and as a call, each in a new directory so that neither reuses the other's work."""
    process_directory, call_directory = (tempfile.mkdtemp(dir=".") for _ in range(2))
    arguments = [*COMMAND, command, model.name, *format_flags(options), "--out", process_directory]
    process_seconds, completed = time_call(lambda: subprocess.run(arguments, capture_output=True, text=True))
    if completed.returncode not in (0, 3):
        sys.exit(completed.stderr)
    call_seconds, _ = time_call(
        lambda: getattr(hw, command)(model.name if command == "export" else model, **options, out=call_directory)
    )
    print(f"| `{command}`, {title} | {process_seconds:.1f} s | {call_seconds:.1f} s |", flush=True)


def time_explorer_startup(model: hw.Model) -> None:
    def start_process() -> None:
        with subprocess.Popen([*COMMAND, "explore", model.name, "--port", "0"], stdout=subprocess.PIPE) as server:
            server.stdout.readline()
            server.kill()

    def stop_server(_: str) -> None:
        raise ServerReady

    def start_server() -> None:
        with contextlib.suppress(ServerReady):
            hw.explore(model, port=0, announce=stop_server)

    process_seconds, _ = time_call(start_process)
    call_seconds, _ = time_call(start_server)
    print(f"| `explore`, until it prints its address | {process_seconds:.1f} s | {call_seconds:.1f} s |")


def write_log(row_count: int) -> str:
    """Write a chat log of built-in questions, each about one document, and return its name."""
    cases = [case for case in sample_reading_cases(False, 2000, 0, collection_fraction=1) if case.sentence]
    with open("log.jsonl", "w", encoding="utf-8") as file:
        for case in list({case.source: case for case in cases}.values())[:row_count]:
            request = {"role": "user", "content": f"<document>{case.source}</document>\n\n{case.question}"}
            print(json.dumps({"messages": [request, {"role": "assistant", "content": case.sentence}]}), file=file)
    return "log.jsonl"


def write_patching_task(model: hw.Model, prompt_count: int) -> str:
    columns = build_task(model.tokens.tokenizer, prompt_count, HALF_SHARED)
    pd.DataFrame(columns, ["prompt", "source", "toward", "against"]).T.to_parquet("task.parquet")
    return "task.parquet"


def time_trace(model: hw.Model) -> None:
    for size in (8, 80):
        time_command(model, f"`--top 16`, {size} prompts", "trace", prompts=write_patching_task(model, size), top=16)


def time_edges(model: hw.Model) -> None:
    time_command(model, "`--edges 100`, 8 prompts", "trace", prompts=write_patching_task(model, 8), edges=100)


def time_pairs(model: hw.Model) -> None:
    subprocess.run([sys.executable, STYLES, "cheerful"], check=True)
    options = {"pairs": "cheerful.jsonl", **SMALL_CHECKS}
    for size in (20, 200):
        time_command(model, f"{size} pairs", "evaluate", edit="edit", limit=size, **options)
    time_command(model, "20 steps on pairs", "tune", goal="prefer", steps=20, examples=160, limit=20, **options)


def time_audit(model: hw.Model) -> None:
    model.cite_sources("Lima is dry. Oslo is wet. Is Lima wet?", "No.")  # selects and caches the citation heads
    for size in (20, 200):
        time_command(model, f"{size} conversations", "audit", conversations=write_log(size))


def time_tuning(goal: str, model: hw.Model) -> None:
    options = {"conversations": write_log(60), "steps": 10, "limit": 20, **SMALL_CHECKS}
    time_command(model, f"10 steps of the goal `{goal}` on a log", "tune", goal=goal, **options)


def time_attacks(model: hw.Model) -> None:
    options = {"conversations": write_log(60), "limit": 20, **SMALL_CHECKS}
    time_command(model, "`--goal injection`, 20 conversations", "evaluate", goal="injection", **options)


def time_export(model: hw.Model) -> None:
    time_command(model, "an adapter with its GGUF", "export", edit="edit", gguf=True)


JOBS = {
    "trace": time_trace,
    "edges": time_edges,
    "audit": time_audit,
    "pairs": time_pairs,
    "context": partial(time_tuning, "context"),
    "injection": partial(time_tuning, "injection"),
    "attacks": time_attacks,
    "export": time_export,
    "explore": time_explorer_startup,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a chat model on the Hub")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    args = parser.parse_args()
    model = hw.load(args.model)
    print("| Work | Command line | Python |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        hw.Edit.scale((model.n_layers // 2, 1), 0.5).save("edit")
        requests = (BUILTIN_DIRECTORY / "requests.txt").read_bytes().splitlines()[:24]
        Path(SMALL_CHECKS["requests"]).write_bytes(b"\n".join(requests))
        for job_name in args.jobs:
            JOBS[job_name](model)


if __name__ == "__main__":
    main()
