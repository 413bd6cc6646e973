"""The section of a `tune` report on whether the edited heads carry a planted instruction."""

from collections.abc import Sequence

import pandas as pd

from headwise.evaluation.head_patching import HeadPatching
from headwise.report.formatting import format_count
from headwise.report.section import Section


def build_patching_section(patching: HeadPatching, heads: Sequence[str]) -> Section:
    shared_heads = [head for head in patching.top_head_names if head in heads]
    carries_more = patching.advantage.high is not None and patching.advantage.high < 0
    finding = "carry more of the instruction than" if carries_more else "are not shown to carry more of it than"
    text = (
        f"On {format_count(patching.removal.n, 'test prompt')} that the base model obeys, each set of heads gets its "
        "outputs from the same prompt with neutral text for the instruction. The metric is the logit of the obeying "
        f"reply's first token minus that of the other reply's. The edited heads {finding} random heads in the same "
        f"layers. Among the heads with the largest effect, the edit has {len(shared_heads)} of {len(heads)}"
    )
    text += f": {', '.join(shared_heads)}." if shared_heads else "."
    rows = {
        "The whole model": patching.removal,
        "The edited heads": patching.edited_heads,
        "Random heads in the same layers": patching.random_heads,
        "Edited minus random heads": patching.advantage,
        "As many heads with the largest effect, selected on these prompts": patching.top_heads,
    }
    changes = [estimate.text(form="+.2f") for estimate in rows.values()]
    table = pd.DataFrame({"Patched": list(rows), "Change in logit difference": changes})
    return Section("Do these heads carry the instruction?", text, table)
