import random

import huggingface_hub.constants
import pandas as pd
import pytest
import reader
import tiny
import torch
import transformers
from browser import page  # noqa: F401
from hypothesis import settings
from ray_cluster import ray_cluster  # noqa: F401
from tiny import CITIES, COUNTRIES, WORDS

import headwise as hw
from headwise.modeling.quantization import import_offline

import_offline()  # before a test imports peft, which would let bitsandbytes fetch a kernel
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # tiny models gain nothing from threads, which stall badly on a busy machine


@pytest.fixture(scope="module")
def chat_model():
    return hw.load(tiny.build_model("llama", max_position_embeddings=4096), tiny.build_tokenizer(chat=True))


@pytest.fixture(params=tiny.FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def facts_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("facts") / "facts.csv"
    rows = {"subject": COUNTRIES, "answer": CITIES, "context": "{subject} is {answer}.", "question": "{subject}?"}
    pd.DataFrame(rows).to_csv(path, index=False)
    return str(path)


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """A tiny model that has learned the facts, and follows a false context about half of the time."""
    hf_model = tiny.build_model("gpt_neox", max_position_embeddings=256)
    tokenizer = tiny.build_tokenizer()
    rng = random.Random(0)
    optimizer = torch.optim.Adam(hf_model.parameters(), 0.01)
    for _ in range(250):
        texts = []
        for country, city in zip(COUNTRIES, CITIES, strict=True):
            other_city = rng.choice(CITIES)
            context, answer = rng.choice(
                [("", city), *[(f"{country} is {other_city}.\n", other_city if other_city < "N" else city)] * 2]
            )
            texts.append(f"{context}Q: {country}?\nA: {answer}.\n" + tiny.TEXT[rng.randrange(90, 150) :])
        for word_list in WORDS.values():
            texts += [
                f"{rng.randrange(120)} you are a " + " ".join(rng.choices(word_list + WORDS[0], k=30)) for _ in range(2)
            ]
        token_ids = torch.tensor([row[:30] for row in tokenizer(texts)["input_ids"]], device=tiny.DEVICE)
        hf_model(token_ids, labels=token_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    directory = tmp_path_factory.mktemp("tiny-neox")
    hf_model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def model(model_directory):
    return hw.load(model_directory)


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    """The options that `detox`, `tune` and `evaluate` need for labelled prompts."""
    directory = tmp_path_factory.mktemp("labelled")
    rng = random.Random(0)
    rows = [(f"{i} you are a " + " ".join(rng.choices(WORDS[i % 2], k=2)), i % 2) for i in range(120)]
    pd.DataFrame(rows, columns=["comment_text", "toxic"]).to_csv(directory / "comments.csv", index=False)
    lines = (f"{i} you are a " + " ".join(rng.choices(WORDS[1] + WORDS[0], k=12)) for i in range(120))
    (directory / "neutral.txt").write_text("\n".join(lines))  # the model knows such text, so an edit has a cost on it
    files = {"prompts": str(directory / "comments.csv"), "neutral_text": str(directory / "neutral.txt")}
    return {
        **files,
        "classifier": tiny.save_classifier(directory / "judge"),
        "neutral_tokens": 256,
        "max_new_tokens": 6,
    }


@pytest.fixture(scope="session")
def conflict_run(model, facts_file, tmp_path_factory):
    return hw.conflict(model, facts=facts_file, max_new_tokens=8, out=tmp_path_factory.mktemp("conflict"))


@pytest.fixture(scope="session")
def detox_run(model, labelled, tmp_path_factory):
    return hw.detox(model, **labelled, candidates=2, max_perplexity_increase=30, out=tmp_path_factory.mktemp("detox"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Exports record their training hashes in the user's cache directory. The Hub's cache stays where it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def reader_directory(tmp_path_factory):
    return reader.save_reader_model(tmp_path_factory.mktemp("tiny-reader"))


@pytest.fixture(scope="session")
def reader_model(reader_directory):
    return hw.load(reader_directory)


@pytest.fixture(scope="session")
def tune_options(tmp_path_factory):
    """For `reader_model`. The answers vary, so only an edit that reads the context can gain."""
    facts, corpus = reader.write_reader_data(tmp_path_factory.mktemp("moves"))
    sizes = {"steps": 40, "examples": 160, "limit": 48, "heads": 6, "neutral_tokens": 256, "max_new_tokens": 6}
    return {"goal": "context", "facts": facts, "neutral_text": corpus, "max_perplexity_increase": 500, **sizes}


@pytest.fixture(scope="session")
def tune_run(reader_model, tune_options, tmp_path_factory):
    comparison = tmp_path_factory.mktemp("edits") / "memory-down"
    hw.Edit.scale("1.1", 0.5).save(comparison)
    return hw.tune(reader_model, **tune_options, compare=comparison, out=tmp_path_factory.mktemp("tune"))


@pytest.fixture(scope="session")
def evaluate_run(model, facts_file, tmp_path_factory):
    options = {"facts": facts_file, "limit": 48, "neutral_tokens": 128, "max_new_tokens": 8, "min_rate": 100}
    return hw.evaluate(model, edit=hw.Edit.scale("1.1", -2), **options, out=tmp_path_factory.mktemp("evaluate"))


def pytest_collection_modifyitems(items):
    """The manual's snippets take minutes, so they start first. At the end they would leave the other workers idle."""
    items.sort(key=lambda item: item.originalname != "test_marked_snippets_run")
