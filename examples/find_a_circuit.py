"""A researcher traces how GPT-2 completes "When Mary and John went to the shop, John gave a drink to".

The circuit is that of Wang et al. (2022), "Interpretability in the Wild". Each step works back from the heads that the
step before found; the published heads are used only for the score at the end.
"""

import random

import headwise as hw

NAMES = "Mary John Tom Anna Paul Kate Lisa Mark James Sarah David Laura Peter Emma Jack Alice".split()  # noqa: SIM905
TEMPLATES = [
    "When {} and {} went to the shop, {} gave a drink to",
    "Then, {} and {} had a long argument. Afterwards {} said to",
    "After {} and {} got to the park, {} threw a ball to",
    "While {} and {} were working at the office, {} handed a book to",
]
PUBLISHED = "9.9 9.6 10.0 10.7 11.10 7.3 7.9 8.6 8.10 5.5 5.8 5.9 6.9 0.1 0.10 3.0".split()  # noqa: SIM905

model = hw.load("gpt2", bos=True)
rng = random.Random(0)
rows = []
for i in range(32):
    receiver, giver, stranger = rng.sample(NAMES, 3)
    template = TEMPLATES[i // 2 % 4]
    pair = [receiver, giver][:: 1 if i % 2 else -1]
    # In the source no name is repeated, so nothing says who gets the drink.
    rows.append((template.format(*pair, giver), template.format(*pair, stranger), f" {receiver}", f" {giver}"))
prompts, sources, correct, incorrect = map(list, zip(*rows, strict=True))


def print_heads(role: str, ranked: list[tuple[str, float]]) -> list[str]:
    print(f"{role}: " + ", ".join(f"{head} ({effect:+.2f})" for head, effect in ranked))
    return [head for head, _ in ranked]


def patch_paths(heads: list[str], kind: str) -> hw.Effects:
    """Each head's effect along the paths into these heads' queries, keys or values. The largest ten are exact."""
    return model.patch(prompts, sources, correct, incorrect, into=[f"{head}.{kind}" for head in heads], top=10)


direct = model.attribute(prompts, correct, incorrect)
movers = print_heads("Name movers", direct.top(3))
negative = print_heads("Negative name movers", direct.top(2, against=True))
inhibitors = print_heads(
    "S-inhibition heads, which steer the movers' queries", patch_paths(movers, "q").top(4, against=True)
)
values = print_heads("Heads that feed their values", patch_paths(inhibitors, "v").top(5, against=True))
keys = print_heads("Heads that feed their keys", patch_paths(inhibitors, "k").top(4, against=True))

ablated = model.attribute(prompts, correct, incorrect, edit=direct.edit(3, scale=0))
print_heads("Backup name movers, which take over when the movers are ablated", ablated.top(4))

circuit_heads = {*movers, *negative, *inhibitors, *values, *keys}
missed = [head for head in PUBLISHED if head not in circuit_heads]
print(
    f"These {len(circuit_heads)} heads include {16 - len(missed)} of the 16 published ones; "
    f"missed: {', '.join(missed) or 'none'}"
)
