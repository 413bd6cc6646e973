"""The faithfulness of an edge circuit on unseen prompts, with and without mask learning, and its time.

python benchmarks/edge_circuits.py ioi.csv --edges 500

The file is a table as `headwise trace` reads it, such as those of the EAP-IG library. Its rows are shuffled; the first
`--search-prompts` find the circuit, and the next `--test-prompts` that share no prompt with them test it, after
`--validation-prompts` that are set aside for choosing hyperparameters.
"""

import argparse
import random
import time

import headwise as hw
from headwise.interpretability.edge_patching.schedule import DEFAULT_TRAINING_STEPS
from headwise.interpretability.prompt_table import read_contrasts
from headwise.options import InputOptions


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--edges", type=int, default=250)
    parser.add_argument("--training-steps", type=int, default=DEFAULT_TRAINING_STEPS)
    parser.add_argument("--search-prompts", type=int, default=100)
    parser.add_argument("--validation-prompts", type=int, default=0)
    parser.add_argument("--test-prompts", type=int, default=100)
    parser.add_argument("--curve", action="store_true", help="also measure MIB's ten sizes, and the CMD")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    columns = read_contrasts(arguments.prompts, ["source", "toward", "against"], InputOptions(), chat=False)
    rows = list(zip(*(columns[role] for role in ("prompt", "source", "toward", "against")), strict=True))
    random.Random(0).shuffle(rows)
    search_rows = rows[: arguments.search_prompts]
    search_prompts = {row[0] for row in search_rows}
    unseen_rows = [row for row in rows if row[0] not in search_prompts]
    test_rows = unseen_rows[arguments.validation_prompts :][: arguments.test_prompts]
    search_task = [list(column) for column in zip(*search_rows, strict=True)]
    test_task = [list(column) for column in zip(*test_rows, strict=True)]

    model = hw.load(arguments.model, bos=True)
    start_time = time.perf_counter()
    circuit = model.find_circuit(*search_task, edge_count=arguments.edges, training_steps=arguments.training_steps)
    print(f"{arguments.edges} edges from {len(search_rows)} prompts in {time.perf_counter() - start_time:.0f} s")

    curve = circuit.compute_curve(*test_task, edge_counts=None if arguments.curve else [arguments.edges])
    print(f"On {len(test_rows)} unseen prompts, where the KL with no edges is {curve.corrupted_kl.text(form='.3f')}:")
    print(curve.to_frame().to_string(index=False, float_format="{:.3f}".format), flush=True)
    if curve.cmd is not None:
        print(f"CMD: {curve.cmd:.3f}")
    top_edges = sorted(circuit.scores, key=lambda name: -abs(circuit.scores[name]))[: arguments.edges]
    print(f"Faithfulness of EAP-IG's own top edges: {circuit.compute_faithfulness(*test_task, edges=top_edges):.3f}")


if __name__ == "__main__":
    main()
