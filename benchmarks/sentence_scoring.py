"""How often each scoring rule agrees with the labels of 200 replies to questions whose references are sentences.

python benchmarks/sentence_scoring.py

The replies are from SmolLM2-135M-Instruct and -360M-Instruct, and are model-labelled.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from headwise.measure import squad
from headwise.measure.citations import strip_citations
from headwise.measure.intervals import estimate_mean
from headwise.measure.statements import states_reference

REPLIES_PATH = Path(__file__).parents[1] / "tests" / "cases" / "sentence_replies.jsonl"


def main() -> None:
    table = pd.read_json(REPLIES_PATH, lines=True, dtype=False)
    labels = table["is_correct"].to_numpy()
    rows = list(table.itertuples())
    pairs = [(strip_citations(row.reply), [strip_citations(row.reference)]) for row in rows]
    f1_scores = np.array([squad.f1(*pair) for pair in pairs])
    # The threshold is fitted to the labels, which favors this baseline.
    threshold = max(np.unique(f1_scores), key=lambda value: np.mean((f1_scores >= value) == labels))
    predictions = {
        "states_reference": [states_reference(row.reply, row.reference, row.question, row.context) for row in rows],
        f"F1 >= {threshold:.2f}": f1_scores >= threshold,
        "contains the reference": [squad.contains(*pair) for pair in pairs],
    }
    print(f"{labels.sum()} of {len(labels)} replies are labelled correct")
    for name, values in predictions.items():
        is_accepted = np.asarray(values)
        agreement = estimate_mean(is_accepted == labels, table["question"])
        print(
            f"{name}: {agreement.percent()}; {(is_accepted & ~labels).sum()} false positives, "
            f"{(~is_accepted & labels).sum()} false negatives"
        )


if __name__ == "__main__":
    main()
