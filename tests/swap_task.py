"""A task for circuit discovery on tiny models, whose corrupted prompts swap two words."""

import itertools

import pandas as pd

WORDS = [" Poland", " France", " of", " is", " the", " a"]


def build_swap_task(model):
    """24 rows. `toward` is the word whose logit the corruption lowers most, and `against` the one it lowers least."""
    token_ids = [token_id for (token_id,) in model.tokens.tokenize(WORDS)]
    pairs = list(itertools.permutations(WORDS, 2))[:24]
    prompts = [f"The{first}{second} capital" for first, second in pairs]
    sources = [f"The{second}{first} capital" for first, second in pairs]
    logit_changes = (model.logits(prompts) - model.logits(sources))[:, token_ids]
    toward = [WORDS[index] for index in logit_changes.argmax(1)]
    against = [WORDS[index] for index in logit_changes.argmin(1)]
    return pd.DataFrame({"prompt": prompts, "source": sources, "toward": toward, "against": against})
