"""Finding the highest strength that the budgets allow, and ranking strengths."""

import pandas as pd
import pytest
import tiny

import headwise as hw
from headwise.evaluation.comparisons import compute_budget_usage
from headwise.evaluation.measures import Scores
from headwise.evaluation.options import PerplexityOptions
from headwise.evaluation.regression_data import RegressionData
from headwise.evaluation.regressions import CHAT_KL, measure_perplexity_and_kl
from headwise.evaluation.strength_search import find_max_strength, screen_strengths
from headwise.runs.runner import open_run
from headwise.runs.variants import BASE_VARIANTS, Variant


@pytest.mark.parametrize("fraction", [0.01, 0.3])
def test_the_max_strength_uses_nearly_all_of_the_budget(fraction, tmp_path):
    model = hw.load(tiny.build_model("llama", max_position_embeddings=1024), tiny.build_tokenizer(chat=True))
    edit = hw.Edit.scale("1.1", 0.5)
    options = PerplexityOptions(out=tmp_path)
    regression_data = RegressionData(RegressionData.load(model, options, "utf-8").passages, tiny.PROMPTS).truncate(
        model, 64, 6
    )
    with open_run("tune", model, options, {}) as runner:

        def measure_kl(strength):
            metrics = measure_perplexity_and_kl(
                runner, "", regression_data, BASE_VARIANTS | {"edit": Variant.from_edit(edit, strength)}
            )
            return compute_budget_usage({CHAT_KL: 1}, metrics, "edit")[CHAT_KL]

        budget = fraction * measure_kl(1)
        assert (
            0.75 * budget < measure_kl(find_max_strength(runner, edit, regression_data, {CHAT_KL: budget}, 4)) <= budget
        )
        assert find_max_strength(runner, edit, regression_data, {CHAT_KL: 1e6}, 4) == 4
        assert 0 < find_max_strength(runner, edit, regression_data, {CHAT_KL: 0}, 4) <= 0.01


@pytest.mark.parametrize(("item_count", "expected_calls"), [(64, [(16, 5), (32, 3), (64, 2)]), (20, [(20, 5)])])
def test_successive_halving_ranks_the_strengths_by_utility(item_count, expected_calls):
    calls = []

    def score(items, variants):
        calls.append((len(items), len(variants) - 1))
        utilities = [-abs((variant.strength or 0) - 2.9) for variant in variants.values()]
        return Scores(pd.DataFrame({"condition": list(variants), "utility": utilities}), {})

    trials = screen_strengths("edit", hw.Edit.scale("1.1", 2), [1, 2, 3, 4, 5], range(item_count), score)
    assert [trial.strength for trial in trials] == [3, 2, 4, 1, 5] and calls == expected_calls
