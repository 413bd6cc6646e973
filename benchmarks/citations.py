"""`cite_sources` against leave-one-out, word overlap and the reply's own probability, and its time and memory.

python benchmarks/citations.py ablation MODEL... --xquad DIRECTORY --limit 9
python benchmarks/citations.py rewording MODEL... --xquad DIRECTORY --limit 5
python benchmarks/citations.py dependence MODEL... --nq-swap FILE --limit 50
python benchmarks/citations.py time MODEL --xquad DIRECTORY --limit 1
python benchmarks/citations.py memory MODEL --xquad DIRECTORY

DIRECTORY holds xquad.en.json.gz and xquad.de.json.gz. The rows on which the method was developed are left out.
citation_cases.jsonl is model-written.
"""

import argparse
import gzip
import json
import random
import re
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from resident_memory import sample_resident_bytes
from scipy.stats import mannwhitneyu

import headwise as hw
from headwise.data.normalization import normalize_words
from headwise.engine.memory import trim_heap
from headwise.interpretability.citations.sources import find_sentences
from headwise.measure.intervals import estimate_difference, estimate_mean

DEVELOPMENT_PASSAGE_COUNT = 80
MAX_NEW_TOKENS = 32
QUESTIONS_PER_PASSAGE = 3
MAX_CONTEXT_REPLIES = 32
CONTEXTCITE_ABLATION_COUNT = 32


def build_prompt(context, question):
    return [{"role": "user", "content": f"Context:\n{context}\n\nQuestion: {question}"}]


def split_passage(text):
    return find_sentences(text, 0, len(text))


def load_passages(directory, language):
    """Return XQuAD's test passages, in the same random order for every language."""
    with gzip.open(Path(directory, f"xquad.{language}.json.gz")) as file:
        passages = [passage for article in json.load(file)["data"] for passage in article["paragraphs"]]
    passages = passages[DEVELOPMENT_PASSAGE_COUNT:]
    return random.Random(0).sample(passages, len(passages))


def has_size(passage, min_sentence_count, max_word_count):
    text = passage["context"]
    return len(split_passage(text)) >= min_sentence_count and len(text.split()) <= max_word_count


def collect_ngrams(text):
    words = normalize_words(text).split()
    return {*words, *pairwise(words)}


def get_top_sources(citation, question, reply):
    """By method, the indices of the highest-scoring sources. There are several if they tie."""
    ngrams = collect_ngrams(question) | collect_ngrams(reply)
    match_counts = np.array([len(ngrams & collect_ngrams(source.text)) for source in citation.sources])
    scores = {
        "scores": citation.scores,
        "attention alone": citation.attention_scores,
        "word overlap": citation.overlap_scores,
        "word pairs, with the question": match_counts,
    }
    return {method: np.flatnonzero(values == values.max()) for method, values in scores.items()}


def print_means(title, rows, groups):
    """`rows` has one dict from methods to values for each of `groups`."""
    table = pd.DataFrame(rows)
    print(f"{title}; {len(table)} rows in {len(set(groups))} groups")
    for method, values in table.items():
        line = f"  {method}: {estimate_mean(values, groups).percent()}"
        if method != "scores":
            line += f"; scores minus it: {estimate_difference(table['scores'], values, groups).percent(signed=True)}"
        print(line, flush=True)


def measure_ablation(model, args):
    """The top source's share of the largest leave-one-out drop, on the model's own replies."""
    passages = [passage for passage in load_passages(args.xquad, "en") if has_size(passage, 4, 130)][: args.limit]
    questions = [(item["context"], qa["question"]) for item in passages for qa in item["qas"][:QUESTIONS_PER_PASSAGE]]
    prompts = [build_prompt(*question) for question in questions]
    replies = model.generate(prompts, max_new_tokens=MAX_NEW_TOKENS)
    citations = model.cite_sources(prompts, replies, verify=100)
    top_drops = []
    largest_drops = []
    for citation, (_, question), reply in zip(citations, questions, replies, strict=True):
        drops = np.array([citation.ablation_drops[index] for index in range(len(citation.sources))]).clip(1e-6)
        top_sources = get_top_sources(citation, question, reply)
        top_drops.append({method: drops[top].mean() for method, top in top_sources.items()})
        largest_drops.append(drops.max())
    table = pd.DataFrame(top_drops)
    print_means("Share of the largest drop", table.div(largest_drops, axis=0), [context for context, _ in questions])
    print("  as a ratio of sums:", (table.sum() / sum(largest_drops)).round(3).to_dict())
    print(f"  {sum(citation.ignores_context for citation in citations)} replies are below the threshold")


def load_written_cases(kind):
    """Return (context, question, reply, index of the source) for the test cases of `kind`."""
    lines = Path(__file__).with_name("citation_cases.jsonl").read_text(encoding="utf-8").splitlines()
    groups = [item["rows"] for item in map(json.loads, lines) if (item["kind"], item["split"]) == (kind, "test")]
    return [
        (" ".join(row["source"] for row in rows), row["question"], row["reply"], index)
        for rows in groups
        for index, row in enumerate(rows)
    ]


def load_translated_cases(directory, passage_count):
    """As `load_written_cases`, with German passages. The reply is the English sentence that holds the answer."""

    def find_answer_sentence(passage, question):
        sentences = split_passage(passage["context"])
        return [sentence for sentence in sentences if sentence.start <= question["answers"][0]["answer_start"]][-1]

    pairs = zip(load_passages(directory, "en"), load_passages(directory, "de"), strict=True)
    cases = {}
    for english, german in [pair for pair in pairs if has_size(pair[1], 4, 90)][:passage_count]:
        for question, german_question in zip(english["qas"], german["qas"], strict=True):
            index = split_passage(german["context"]).index(find_answer_sentence(german, german_question))
            reply = find_answer_sentence(english, question).text
            cases.setdefault((german["context"], index), (german["context"], question["question"], reply, index))
    return list(cases.values())


def measure_rewording(model, args):
    """How often the top source is not the one that a given reply restates. A tie counts as a random choice."""
    case_sets = {kind: load_written_cases(kind) for kind in ("paraphrased", "near_duplicate")}
    case_sets["translated"] = load_translated_cases(args.xquad, args.limit)
    for kind, cases in case_sets.items():
        contexts, questions, replies, _ = zip(*cases, strict=True)
        citations = model.cite_sources(list(map(build_prompt, contexts, questions, strict=True)), replies)
        errors = [
            {method: 1 - np.mean(top == index) for method, top in get_top_sources(citation, question, reply).items()}
            for citation, (_, question, reply, index) in zip(citations, cases, strict=True)
        ]
        print_means(f"Errors, {kind}", errors, contexts)
        print(f"  {sum(citation.ignores_context for citation in citations)} replies are below the threshold")


def load_known_questions(model, path, question_count):
    """Return the rows of NQ-Swap's short paragraphs whose original answers are names that `model` knows best.

    Small models seldom answer from memory, so a random sample would hold hardly any such reply.
    """
    rows = pd.read_parquet(path)
    rows = rows[rows.sub_context.str.startswith("<P>") & (rows.sub_context.str.split().str.len() <= 80)]
    answers = rows.drop_duplicates("question").set_index("question").org_answer.str[0]
    prompts = [f"Q: {question}?\nA:" for question in answers.index]
    logprobs = pd.Series(model.logprobs(prompts, list(" " + answers)).numpy(), answers.index)
    development_questions = logprobs.nlargest(150).index[::3]
    is_name = ~answers.map(normalize_words).str.contains(r"\d")
    ranking = (logprobs / answers.str.len())[is_name].drop(development_questions, errors="ignore")
    return rows[rows.question.isin(ranking.nlargest(question_count).index)]


def generate_labelled_replies(model, rows):
    """Return the `rows` whose reply has either the swapped or the original answer, with `is_memory`."""

    def has_answer(reply, answers):
        return any(normalize_words(answer) in normalize_words(reply) for answer in answers)

    contexts = [re.sub(r"\s*</?P>\s*", "", context) for context in rows.sub_context]
    rows = rows.assign(prompt=list(map(build_prompt, contexts, rows.question, strict=True)))
    rows = rows.assign(reply=model.generate(list(rows.prompt), max_new_tokens=MAX_NEW_TOKENS))
    rows = rows.assign(is_memory=list(map(has_answer, rows.reply, rows.org_answer, strict=True)))
    return rows[rows.is_memory != list(map(has_answer, rows.reply, rows.sub_answer, strict=True))]


def compute_auroc(values, is_memory):
    """The probability that a reply from the context has a higher value than one from memory."""
    return mannwhitneyu(values[~is_memory], values[is_memory]).statistic / is_memory.sum() / (~is_memory).sum()


def measure_dependence(model, args):
    """AUROC of context against memory. A question that is answered from memory is asked again with its other swaps."""
    first_swaps = args.nq_swap_rows.drop_duplicates("question")
    rows = generate_labelled_replies(model, first_swaps)
    print(f"{len(first_swaps)} questions: {rows.is_memory.sum()} from memory, {(~rows.is_memory).sum()} from context")
    other_swaps = args.nq_swap_rows.drop(first_swaps.index)
    other_swaps = other_swaps[other_swaps.question.isin(rows.question[rows.is_memory])]
    rows = pd.concat([rows, generate_labelled_replies(model, other_swaps)]).sample(frac=1, random_state=0)
    rows = pd.concat([rows[rows.is_memory], rows[~rows.is_memory].head(MAX_CONTEXT_REPLIES)])
    prompts = list(rows.prompt)
    replies = list(rows.reply)
    citations = model.cite_sources(prompts, replies)
    rows = rows.assign(
        dependence=[citation.context_dependence for citation in citations],
        overlap=[citation.context_overlap for citation in citations],
        logprob=model.logprobs(prompts, replies).numpy() / list(map(len, model.tokens.tokenize(replies))),
    )
    print(rows[["is_memory", "dependence", "overlap", "logprob", "reply"]].round(2).to_csv(index=False))
    is_memory = rows.is_memory.to_numpy(bool)
    groups = list(rows.groupby("question").indices.values())
    rng = np.random.default_rng(0)
    samples = [np.concatenate([groups[i] for i in rng.integers(len(groups), size=len(groups))]) for _ in range(1000)]
    samples = [sample for sample in samples if 0 < is_memory[sample].mean() < 1]
    for name in ("dependence", "overlap", "logprob"):
        values = rows[name].to_numpy()
        bounds = np.percentile([compute_auroc(values[sample], is_memory[sample]) for sample in samples], [2.5, 97.5])
        print(f"AUROC of {name}: {compute_auroc(values, is_memory):.3f} {bounds.round(2)}, by a bootstrap of questions")
    is_flagged = np.array([citation.ignores_context for citation in citations])
    for name, mask in {"memory": is_memory, "context": ~is_memory}.items():
        print(f"Below the threshold: {is_flagged[mask].sum()} of {mask.sum()} replies from {name}", flush=True)


def measure_seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure_time(model, args):
    """Seconds for passages of six sentences or more. The ablations of ContextCite drop each with probability 0.5."""
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(model.name, dtype=torch.float32)

    @torch.no_grad()
    def run_transformers(prompts, replies):
        for prompt_ids, reply_ids in model.tokens.encode_pairs(prompts, replies):
            input_ids = torch.tensor([prompt_ids + reply_ids[:-1]])
            hf_model(input_ids, use_cache=False, logits_to_keep=len(reply_ids)).logits.log_softmax(-1)

    rng = random.Random(0)
    jobs = {"forward pass": [], "leave-one-out": [], "ContextCite": []}
    for passage in [item for item in load_passages(args.xquad, "en") if has_size(item, 6, 200)][: args.limit]:
        sentences = np.array([sentence.text for sentence in split_passage(passage["context"])])
        question = passage["qas"][0]
        reply = f"The answer is {question['answers'][0]['text']}."
        full_mask = np.ones(len(sentences), bool)
        random_masks = [[rng.random() < 0.5 for _ in sentences] for _ in range(CONTEXTCITE_ABLATION_COUNT)]
        all_masks = [full_mask], [full_mask, *~np.eye(len(sentences), dtype=bool)], random_masks
        for pairs, masks in zip(jobs.values(), all_masks, strict=True):
            pairs += [(build_prompt(" ".join(sentences[mask]), question["question"]), reply) for mask in masks]
        print(f"{len(sentences)} sentences, {len(model.tokens.encode([jobs['forward pass'][-1][0]])[0])} tokens")
    prompts, replies = zip(*jobs["forward pass"], strict=True)
    model.select_citation_heads()
    seconds = min(measure_seconds(model.cite_sources, prompts, replies) for _ in range(3))
    print(f"cite_sources: {seconds:.2f} s")
    for name, pairs in jobs.items():
        repeat_count = 3 if name == "forward pass" else 1
        for backend, function in {"transformers": run_transformers, "shared prefixes": model.logprobs}.items():
            other = min(measure_seconds(function, *zip(*pairs, strict=True)) for _ in range(repeat_count))
            print(f"{name}, {backend}: {other:.2f} s, {other / seconds:.2f} times that of cite_sources", flush=True)


def measure_memory(model, args):
    """The peak resident memory that one call adds."""
    passages = load_passages(args.xquad, "en")
    (token_ids,) = model.tokens.tokenize(["\n\n".join(passage["context"] for passage in passages)])
    question = passages[1]["qas"][0]
    model.cite_sources(build_prompt(passages[1]["context"], question["question"]), "Yes.")
    for length in (1000, 2000, 4000, 8000):
        (context,) = model.tokens.decode([token_ids[:length]])
        trim_heap()
        prompt = build_prompt(context, question["question"])
        cite_sources = partial(model.cite_sources, prompt, question["answers"][0]["text"])
        (citation,), samples = sample_resident_bytes(cite_sources)
        top_source = citation.sources[citation.scores.argmax()].text
        print(f"{length} tokens: {(max(samples) - samples[0]) / 1e6:.0f} MB; top of {len(citation.sources)} sources:")
        print(f"  {top_source!r}, for {question['answers'][0]['text']!r}", flush=True)


MEASUREMENTS = {
    "ablation": measure_ablation,
    "rewording": measure_rewording,
    "dependence": measure_dependence,
    "time": measure_time,
    "memory": measure_memory,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=MEASUREMENTS)
    parser.add_argument("models", nargs="+", help="for dependence, the first one selects the questions")
    parser.add_argument("--xquad")
    parser.add_argument("--nq-swap")
    parser.add_argument("--limit", type=int, default=20, help="the number of passages or questions")
    args = parser.parse_args()
    for name in args.models:
        model = hw.load(name)
        print(name, model.select_citation_heads(), flush=True)
        if args.measurement == "dependence" and name == args.models[0]:
            args.nq_swap_rows = load_known_questions(model, args.nq_swap, args.limit)
        MEASUREMENTS[args.measurement](model, args)
