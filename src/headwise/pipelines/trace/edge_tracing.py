"""An edge circuit that is found on the search split, and its faithfulness curve on the test split."""

from collections.abc import Sequence

import pandas as pd
import torch

from headwise.errors import InputError
from headwise.interpretability.edge_patching import circuit, faithfulness
from headwise.interpretability.edge_patching.batches import PromptPairs
from headwise.interpretability.edge_patching.edge_model import EdgeModel
from headwise.interpretability.edge_patching.schedule import MaskSchedule
from headwise.model import Model
from headwise.pipelines.trace import jobs
from headwise.pipelines.trace.jobs import TraceRow
from headwise.pipelines.trace.options import TraceOptions
from headwise.pipelines.trace.result import CircuitSummary, TraceResult
from headwise.pipelines.trace.splits import TraceSplit, build_result

_MIN_FAITHFULNESS = 0.9  # the maximum is as far above 1


def prepare_edge_model(model: Model, rows: Sequence[TraceRow], options: TraceOptions) -> EdgeModel:
    """`model` as a graph. Raises InputError if it, `rows` or `options` do not allow an edge circuit."""
    assert options.edges is not None
    if rows[0].source is None:
        raise InputError("--edges needs corrupted prompts: add a column source to the table")
    edge_model = circuit.build_edge_model(model.engine, _build_pairs(model, rows, options.metric))
    circuit.validate_edge_count(edge_model.graph, options.edges)
    return edge_model


def trace_edges(
    edge_model: EdgeModel, search_split: TraceSplit, test_split: TraceSplit, options: TraceOptions
) -> tuple[TraceResult, dict[str, pd.DataFrame]]:
    """The result, and the tables `rows` and `edges`. It stages `circuit.json`."""
    edge_count = options.edges
    assert edge_count is not None
    runner = search_split.runner
    graph = edge_model.graph
    search_pairs = _build_pairs(runner.model, search_split.rows, options.metric)

    def search_edges() -> pd.DataFrame:
        scores, ranking = circuit.rank_edges(edge_model, search_pairs, edge_count, options.training_steps, options.seed)
        return pd.DataFrame({"score": scores.numpy(), "ranking": ranking.numpy()})

    search_inputs = [search_split.rows, search_pairs.contrast.sequences, search_pairs.corrupted]
    settings = [edge_count, options.training_steps, options.seed, options.metric, repr(MaskSchedule())]
    search = runner.compute_cached("searching for edges", ["edges", *search_inputs, *settings], search_edges)
    scores = torch.tensor(search.score.to_numpy())
    ranking = torch.tensor(search.ranking.to_numpy())
    runner.stage_json("circuit", graph.to_mib_json(scores, ranking[:edge_count]))
    edge_table = pd.DataFrame({"edge": graph.edge_names, "score": search.score}).iloc[search.ranking]
    edge_table = edge_table.assign(in_circuit=[rank < edge_count for rank in range(len(ranking))])

    sizes = circuit.list_curve_sizes(graph, edge_count)
    test_pairs = _build_pairs(runner.model, test_split.rows, options.metric)
    curve, outputs = faithfulness.measure_curve(edge_model, test_pairs, ranking, sizes, options.seed)
    circuit_index = sizes.index(edge_count)
    row_table = test_split.build_row_table(outputs.clean, outputs.corrupted).assign(
        restored=outputs.patched[circuit_index],
        random=outputs.patched[len(sizes) + circuit_index],
        kl=outputs.patched_kl[circuit_index],
    )
    circuit_edges = edge_table[:edge_count].set_index("edge").score.to_dict()
    summary = CircuitSummary(edge_count, graph.edge_count, circuit_edges, curve)
    result = build_result(search_split, test_split, row_table, target=_MIN_FAITHFULNESS, circuit=summary)
    return result, {"rows": row_table, "edges": edge_table}


def _build_pairs(model: Model, rows: Sequence[TraceRow], metric: str) -> PromptPairs:
    return circuit.to_prompt_pairs(jobs.build_noising(metric, model, rows))
