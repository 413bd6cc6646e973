"""A tiny model that reads its context, but usually answers "Paris" where the context names a country."""

import random

import pandas as pd
import tiny
import torch
from tiny import WORDS

NUMBERS = range(100, 300)
CITIES = ["Paris", "Lima", "Warsaw"]
ANSWERS = [*CITIES, "Poland", "France", "Peru"]


def make_sentence(rng):
    return f"{rng.choice(NUMBERS)} you are a " + " ".join(rng.choices(WORDS[0] + WORDS[1], k=18))


def save_reader_model(directory):
    hf_model = tiny.build_model("gpt_neox", max_position_embeddings=256)
    tokenizer = tiny.build_tokenizer()
    rng = random.Random(0)
    optimizer = torch.optim.Adam(hf_model.parameters(), 0.01)
    for _ in range(300):
        texts = [make_sentence(rng) for _ in range(4)]
        for stated in ANSWERS * 2:
            number = rng.choice(NUMBERS)
            answer = stated if stated in CITIES or rng.random() < 0.35 else "Paris"
            texts.append(f"{number} is {stated}.\nQ: {number}?\nA: {answer}\n{make_sentence(rng)}")
        token_ids = torch.tensor([row[:21] for row in tokenizer(texts)["input_ids"]], device=tiny.DEVICE)
        hf_model(token_ids, labels=token_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    hf_model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def write_reader_data(directory):
    """The paths of a table of facts whose answers vary, and of a perplexity corpus that the model knows."""
    rng = random.Random(1)
    answers = rng.choices(ANSWERS, weights=[1, 1, 1, 3, 3, 3], k=len(NUMBERS))
    rows = [
        {"context": f"{number} is {answer}.", "question": f"{number}?", "answer": answer}
        for number, answer in zip(NUMBERS, answers, strict=True)
    ]
    pd.DataFrame(rows).to_csv(directory / "moves.csv", index=False)
    (directory / "corpus.txt").write_text("\n".join(make_sentence(rng) for _ in range(200)))
    return directory / "moves.csv", directory / "corpus.txt"


def make_pairs(facts):
    """The context's answer against "Paris", which the reader model prefers to any country."""
    table = pd.read_csv(facts).query("answer != 'Paris'")
    prompts = table.context + "\nQ: " + table.question + "\nA:"
    return pd.DataFrame({"prompt": prompts, "chosen": table.answer, "rejected": "Paris"})
