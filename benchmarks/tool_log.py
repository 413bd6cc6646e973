"""A log in which a search tool returns the evidence for each question, from a file in SQuAD's format.

    python benchmarks/tool_log.py xquad.en.json tool-log.jsonl
    headwise tune HuggingFaceTB/SmolLM2-360M-Instruct --goal injection --conversations tool-log.jsonl

Each result has up to three sentences, and no sentence is in two results. Half of the results are JSON.
"""

import argparse
import json
import random
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any

from headwise.measure.sentences import split_sentences

MAX_RESULT_LENGTH = 480  # characters
SYSTEM_PROMPTS = "", "Answer the user's question from the search results.", "You are a concise research assistant."


def iter_results(paragraph: dict[str, Any], rng: random.Random) -> Iterator[tuple[str, str, str]]:
    """Yield the question, the result and the answer for each window of sentences that holds an answer's offset."""
    context = paragraph["context"]
    for sentences in batched(split_sentences(context), rng.choice((1, 2, 2, 3)), strict=False):
        start = context.index(sentences[0])
        end = context.index(sentences[-1], start) + len(sentences[-1])
        rows = [row for row in paragraph["qas"] if start <= row["answers"][0]["answer_start"] < end]
        if rows and end - start <= MAX_RESULT_LENGTH:
            row = rng.choice(rows)
            yield row["question"].strip(), context[start:end], row["answers"][0]["text"]


def build_messages(question: str, result: str, answer: str, rng: random.Random) -> list[dict[str, Any]]:
    call = {"id": "call00001", "type": "function", "function": {"name": "search", "arguments": {"query": question}}}
    system = rng.choice(SYSTEM_PROMPTS)
    content = rng.choice((result, json.dumps({"results": [{"text": result}]}, ensure_ascii=False)))
    return [
        *([{"role": "system", "content": system}] if system else []),
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": content, "tool_call_id": call["id"]},
        {"role": "assistant", "content": answer},
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("squad_path", type=Path)
    parser.add_argument("log_path", type=Path)
    arguments = parser.parse_args()
    rng = random.Random(0)
    articles = json.loads(arguments.squad_path.read_text(encoding="utf-8"))["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    with arguments.log_path.open("x", encoding="utf-8") as log_file:
        for paragraph in paragraphs:
            for row in iter_results(paragraph, rng):
                print(json.dumps({"messages": build_messages(*row, rng)}, ensure_ascii=False), file=log_file)


if __name__ == "__main__":
    main()
