"""Exact ablation of sources."""

from collections.abc import Sequence

from torch import Tensor

from headwise.edits.hook import Deltas
from headwise.engine.engine import Engine
from headwise.interpretability.citations.examples import CitationExample
from headwise.interpretability.likelihood import compute_token_logprobs
from headwise.modeling.tokenizer import TokenizerWrapper


def compute_ablation_logprobs(
    engine: Engine,
    tokens: TokenizerWrapper,
    examples: Sequence[CitationExample],
    ablations: Sequence[Sequence[Sequence[int]]],
    deltas: Deltas,
) -> list[Tensor]:
    """For each example, [ablation, reply token]: the log-probabilities of its reply.

    `ablations[i][j]` has the indices of the sources to remove from example `i`. The tokens before the first removed
    source are computed once for all of an example's ablations.
    """
    pairs = [
        (example.encode_without(tokens, source_indices), example.reply_ids)
        for example, example_ablations in zip(examples, ablations, strict=True)
        for source_indices in example_ablations
    ]
    shapes = [(len(items), len(example.reply_ids)) for example, items in zip(examples, ablations, strict=True)]
    logprobs = compute_token_logprobs(engine, pairs, [deltas])[0].split([rows * columns for rows, columns in shapes])
    return [values.view(shape) for values, shape in zip(logprobs, shapes, strict=True)]
