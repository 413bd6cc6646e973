"""`cite_sources` and `select_citation_heads`, against eager attention and ablations in transformers."""

import copy
import json
import logging
from itertools import pairwise

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from headwise.engine import reply_attention
from headwise.interpretability.citations import head_cache, selection
from headwise.interpretability.citations.citing import build_examples
from headwise.interpretability.citations.result import CitationHeads, Span
from headwise.interpretability.citations.sources import find_sentences

SOURCES = ["The capital of Poland is Warsaw.", "Lima is a city.", "The rain is rare."]
QUESTION = "\nQ: What is the capital of Peru?\nA:"
PROMPT = " ".join(SOURCES) + QUESTION
REPLY = " The capital is Lima. You are kind."
HEADS = CitationHeads(("2.3", "0.1", "1.2", "2.0"), (4.0, 3.0, 2.0, 1.0))


@pytest.fixture(scope="module")
def chat_model():
    return hw.load(tiny.build_model("llama", max_position_embeddings=512), tiny.build_tokenizer(chat=True))


def encode_text(text):
    return tiny.build_tokenizer()(text)["input_ids"]


def build_overlap_mask(text, start, end):
    """[token]: 1 for the tokens of `text` that overlap the characters `start:end`."""
    offsets = tiny.build_tokenizer()(text, return_offsets_mapping=True)["offset_mapping"]
    return torch.tensor([float(first < end and last > start) for first, last in offsets])


def build_reply_weights():
    """[reply or sentence, token] for `REPLY`."""

    def build_mask(*texts):
        return sum(build_overlap_mask(REPLY, REPLY.index(text), REPLY.index(text) + len(text)) for text in texts)

    weights = 0.01 + 0.99 * build_mask("Lima", "You", "are", "kind")
    sentences = "The capital is Lima.", "You are kind."
    return weights * torch.stack([build_mask(*sentences), *map(build_mask, sentences)])


def compute_reply_logprobs(hf_model, prompt):
    reply_ids = encode_text(REPLY)
    logits = tiny.compute_logits(hf_model, encode_text(prompt) + reply_ids[:-1])[-len(reply_ids) :]
    return logits.log_softmax(-1)[range(len(reply_ids)), reply_ids]


def read_eager_attention(hf_model, token_ids):
    with torch.no_grad():
        output = hf_model(torch.tensor([token_ids], device=tiny.DEVICE), output_attentions=True, use_cache=False)
    return [pattern[0].cpu() for pattern in output.attentions]


def assert_matches_transformers(citation, hf_model):
    reply_ids = encode_text(REPLY)
    patterns = read_eager_attention(hf_model, encode_text(PROMPT) + reply_ids[:-1])
    pattern = 0.4 * patterns[2][3] + 0.3 * patterns[0][1] + 0.2 * patterns[1][2] + 0.1 * patterns[2][0]
    masks = torch.stack(
        [build_overlap_mask(PROMPT, PROMPT.index(text), PROMPT.index(text) + len(text)) for text in SOURCES], 1
    )
    weights = build_reply_weights()
    scores = weights @ pattern[-len(reply_ids) :, 1 : len(masks)] @ masks[1:] / weights.sum(1, keepdim=True)
    torch.testing.assert_close(torch.vstack([citation.scores, citation.sentence_scores]), scores, atol=2e-5, rtol=1e-3)

    logprobs = compute_reply_logprobs(hf_model, PROMPT)
    ablated_logprobs = compute_reply_logprobs(hf_model, QUESTION)
    dependence = weights @ (logprobs - ablated_logprobs) / (5 - weights @ ablated_logprobs)
    actual_dependence = [citation.context_dependence, *citation.sentence_dependence.tolist()]
    assert actual_dependence == pytest.approx(dependence.tolist(), abs=1e-4)


def decode_sources(model, prompt, sources=None):
    """Return the text and the position of the tokens that each source is scored on."""
    (example,) = build_examples(model.engine, model.tokens, [prompt], "Lima", sources)
    texts = model.tokens.decode(example.prompt_ids[start:end] for start, end in example.source_ranges)
    return [text.strip() for text in texts], example.source_ranges[:, 0].tolist()


def test_scores_and_dependence_match_transformers(family):
    hf_model, model = tiny.build_model_pair(family)
    (citation,) = model.cite_sources(PROMPT, REPLY, heads=HEADS)
    assert [source.text for source in citation.sources] == SOURCES
    assert_matches_transformers(citation, hf_model)


def test_a_hybrid_model_is_scored_in_its_attention_layer():
    hf_model, model = tiny.build_model_pair("lfm2")
    (citation,) = model.cite_sources(PROMPT, " Lima", heads="1.2")
    reply_ids = encode_text(" Lima")
    (pattern,) = read_eager_attention(hf_model, encode_text(PROMPT) + reply_ids[:-1])
    mask = build_overlap_mask(PROMPT, PROMPT.index(SOURCES[1]), PROMPT.index(" The rain"))
    weights = build_overlap_mask(" Lima", 1, 5)
    expected = weights @ pattern[2, -len(reply_ids) :, : len(mask)] @ mask / weights.sum()
    assert float(citation.scores[1]) == pytest.approx(float(expected), rel=1e-3)
    with pytest.raises(hw.InputError, match="no attention heads"):
        model.cite_sources(PROMPT, " Lima", heads="0.0")


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_scores_and_drops_under_an_edit_match_transformers(family):
    hf_model, model = tiny.build_model_pair(family)
    edit = tiny.build_mixed_edit(model)
    (citation,) = model.cite_sources(PROMPT, REPLY, edit=edit, heads=HEADS, verify=2)
    assert list(citation.ablation_drops) == citation.scores.topk(2).indices.tolist()
    with edit.applied(hf_model):
        assert_matches_transformers(citation, hf_model)
        for index, drop in citation.ablation_drops.items():
            prompt = " ".join(SOURCES[:index] + SOURCES[index + 1 :]) + QUESTION
            expected = compute_reply_logprobs(hf_model, PROMPT) - compute_reply_logprobs(hf_model, prompt)
            assert drop == pytest.approx(float(expected.sum()), abs=1e-3)


@pytest.mark.parametrize("family", ["gpt_oss", "phi3+longrope"])
def test_results_do_not_depend_on_batches_or_query_chunks(family, monkeypatch):
    _, model = tiny.build_model_pair(family)
    prompts = [PROMPT, "The sea. Q", PROMPT, "Q", PROMPT, PROMPT + REPLY]
    replies = [REPLY, " Lima", REPLY, " Lima", " The capital", " Paris"]
    expected = [model.cite_sources(*pair, heads=HEADS, verify=1)[0] for pair in zip(prompts, replies, strict=True)]
    monkeypatch.setattr(reply_attention, "MAX_WEIGHTS_PER_BATCH", 200)
    monkeypatch.setattr(model.engine, "get_max_batched_tokens", lambda: 64)
    for actual, alone in zip(model.cite_sources(prompts, replies, heads=HEADS, verify=1), expected, strict=True):
        torch.testing.assert_close(actual.sentence_scores, alone.sentence_scores, atol=1e-5, rtol=1e-3)
        assert actual.context_dependence == pytest.approx(alone.context_dependence, abs=1e-4)
        assert actual.ablation_drops == pytest.approx(alone.ablation_drops, abs=1e-3)


def test_token_ids_give_the_scores_of_their_text():
    hf_model, model = tiny.build_model_pair("llama")
    (citation,) = model.cite_sources(torch.tensor([encode_text(PROMPT)]), torch.tensor(encode_text(REPLY)), heads=HEADS)
    assert_matches_transformers(citation, hf_model)


@pytest.mark.parametrize(
    ("messages", "message_index"),
    [
        ([("system", "Be brief.\n\nContext:\n{}"), ("user", "Where?")], 0),
        ([("user", "<document>{}</document>\nWhere?")], 0),
        ([("user", "Where?"), ("assistant", "Wait."), ("tool", "{}")], 2),
        ([("user", "Context: {}\nQuestion: Why?"), ("assistant", "No."), ("user", "Context: {}\nQuestion: Why?")], 2),
        ([("user", "{} Where?")], 0),
    ],
)
def test_default_sources_are_the_sentences_of_the_latest_documents(chat_model, messages, message_index):
    prompt = [{"role": role, "content": content.format(" ".join(SOURCES))} for role, content in messages]
    (citation,) = chat_model.cite_sources(prompt, {"role": "assistant", "content": "Lima. Yes."}, heads=HEADS)
    content = prompt[message_index]["content"]
    assert [content[source.start : source.end] for source in citation.sources] == SOURCES
    assert {source.message_index for source in citation.sources} == {message_index}
    assert citation.sentences == (Span("Lima.", 0, 5), Span("Yes.", 6, 10))
    assert decode_sources(chat_model, prompt)[0] == SOURCES


def test_a_repeated_message_is_scored_at_its_own_position(chat_model):
    message = {"role": "user", "content": "Context: Lima is a city.\nQuestion: Why?"}
    prompt = [message, {"role": "assistant", "content": "No."}, message]
    sources = [Span("Lima is a city.", 9, 24, index) for index in (0, 2)]
    texts, positions = decode_sources(chat_model, prompt, sources)
    assert texts == ["Lima is a city."] * 2
    assert positions[0] < len(chat_model.tokens.encode([prompt[:1]])[0]) < positions[1]


def test_sources_are_found_in_a_template_that_escapes_them():
    tokenizer = copy.deepcopy(tiny.build_tokenizer(chat=True))
    tokenizer.chat_template = tiny.TEMPLATE.replace("m.content", "m.content | tojson")
    model = hw.load(tiny.build_model("llama"), tokenizer)
    prompt = [{"role": "user", "content": 'Context: Lima is "a" city.\nThe rain is rare.\n\nQuestion: Why?'}]
    assert decode_sources(model, prompt)[0] == ['Lima is \\"a\\" city.', "The rain is rare."]


def test_sources_in_other_scripts_keep_whole_characters(chat_model):
    sentences = ["北京是首都。", "上海很大。", "Größe 🙂 zählt."]
    assert decode_sources(chat_model, "".join(sentences) + "\nQ: 哪里？\nA:")[0] == sentences


@given(st.text('ab [1].?!\n\r。中\t"', max_size=40))
def test_sentences_are_ordered_and_hold_every_letter(text):
    spans = find_sentences(text, 0, len(text))
    assert all(text[span.start : span.end] == span.text == span.text.strip() for span in spans)
    assert all(first.end <= second.start for first, second in pairwise(spans))
    assert [*filter(str.isalnum, "".join(span.text for span in spans))] == [*filter(str.isalnum, text)]


def test_a_repeated_text_takes_its_occurrences_in_order_and_prefers_documents(chat_model):
    prompt = "Say Lima.\n<document>Lima is a city. Lima is rare.</document>\nWhere?"
    (citation,) = chat_model.cite_sources(prompt, " Lima", ["Lima"] * 4, heads=HEADS)
    assert [source.start for source in citation.sources] == [20, 36, 4, 20]
    assert float(citation.scores[0]) == pytest.approx(float(citation.scores[3]))


def test_near_duplicates_share_their_attention_by_wording(chat_model):
    sources = [
        "The bus from Lima to Paris leaves at nine.",
        "The bus from Paris to Lima leaves at nine.",
        "Rain is rare.",
    ]
    prompt = " ".join(sources) + "\nQ: Which buses are there?\nA:"
    (citation,) = chat_model.cite_sources(prompt, " From Paris to Lima. From Lima to Paris.", heads=HEADS)
    assert citation.sentence_scores[0, 1] > 5 * citation.sentence_scores[0, 0]
    assert citation.sentence_scores[1, 0] > 5 * citation.sentence_scores[1, 1]
    torch.testing.assert_close(citation.scores[2], citation.attention_scores[2])
    torch.testing.assert_close(citation.scores.sum(), citation.attention_scores.sum())


def test_empty_replies_and_prompts_without_sources_have_zero_scores(chat_model):
    greeting = [{"role": "user", "content": "Hello! Where is Lima?"}]
    citations = chat_model.cite_sources(
        [PROMPT, PROMPT, PROMPT, greeting], ["", [], "...", "Peru."], heads=HEADS, verify=2
    )
    assert [scores.tolist() for scores in citations.scores] == [[0, 0, 0]] * 3 + [[]]
    assert [tuple(citation.sentence_scores.shape) for citation in citations] == [(0, 3)] * 3 + [(1, 0)]
    assert not any(row.context_dependence or row.ignores_context or row.ablation_drops for row in citations)
    assert len(chat_model.cite_sources([], [], heads=HEADS)) == 0


def test_a_source_may_be_the_whole_prompt():
    hf_model, model = tiny.build_model_pair("llama")
    expected = compute_reply_logprobs(hf_model, SOURCES[0]) - compute_reply_logprobs(hf_model, "\n")
    for citation in model.cite_sources(
        [SOURCES[0], encode_text(SOURCES[0])], REPLY, SOURCES[:1], heads=HEADS, verify=5
    ):
        assert citation.ablation_drops == pytest.approx({0: float(expected.sum())}, abs=1e-3)


def test_overlap_leaves_out_the_words_of_the_question(chat_model):
    (citation,) = chat_model.cite_sources(PROMPT, " The capital is Lima, a city. Rain falls.", heads=HEADS)
    # "A:" is part of the question, so the reply's other words are lima, city, rain and falls.
    assert citation.overlap_scores.tolist() == [0, 0.5, 0.25]
    assert citation.sentence_overlap_scores.tolist() == [[0, 1, 0], [0, 0, 0.5]]
    assert citation.context_overlap == 0.75


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sources": ["Oslo"]}, "prompt 1: source 1 does not occur"),
        ({"sources": [" "]}, "not blank"),
        ({"sources": [Span("Lima", 0, 4)]}, "offsets of source 1"),
        ({"sources": [["Lima"], ["Lima"]]}, "one list for each"),
        ({"replies": ["a", "b"]}, "replies must be one"),
        ({"replies": [None]}, "a reply must be"),
        ({"replies": "Lima " * 600}, "context length"),
        ({"heads": []}, "at least one head"),
        ({"heads": ["9.0"]}, "9"),
        ({"verify": -1}, "verify must be"),
    ],
)
def test_bad_arguments_are_refused_before_heads_are_selected(chat_model, monkeypatch, arguments, message):
    monkeypatch.setattr(hw.Model, "select_citation_heads", lambda _: pytest.fail("heads were selected"))
    with pytest.raises(hw.InputError, match=message):
        chat_model.cite_sources(**{"prompts": PROMPT, "replies": REPLY, **arguments})


@pytest.mark.parametrize(("family", "global_layers"), [("llama", "012"), ("gemma2", "1"), ("gpt_neo", "02")])
def test_selected_heads_correlate_best_with_ablations_in_transformers(family, global_layers, monkeypatch):
    hf_model, model = tiny.build_model_pair(family)
    examples = selection._build_examples(model.engine, model.tokens)[::12]
    monkeypatch.setattr(selection, "_build_examples", lambda *_: examples)
    attention = []
    shares = []
    for example in examples:
        patterns = torch.cat(read_eager_attention(hf_model, example.prompt_ids + example.reply_ids[:-1]))
        rows = patterns[:, -len(example.reply_ids) :].mean(1)
        attention += [rows[:, max(start, 1) : end].sum(1) for start, end in example.source_ranges]
        prompts = [
            example.prompt_ids,
            *(example.encode_without(model.tokens, [i]) for i in range(len(example.sources))),
        ]
        logprobs = torch.tensor([tiny.compute_logprob(hf_model, prompt, example.reply_ids) for prompt in prompts])
        drops = (logprobs[0] - logprobs[1:]).clamp(min=0)
        shares.append(drops / max(1, drops.sum()))
    correlations = torch.corrcoef(torch.vstack([torch.cat(shares), torch.stack(attention, 1)]))[0, 1:]
    names = [f"{index // 4}.{index % 4}" for index in correlations.argsort(descending=True).tolist()]
    expected = [name for name in names if name[0] in global_layers][:6]
    assert list(selection.select_heads(model.engine, model.tokens).names) == expected


def test_heads_are_cached_by_weights_and_a_bad_cache_is_harmless(tmp_path, monkeypatch, caplog):
    selections = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(head_cache, "select_heads", lambda *_: selections.append(HEADS) or HEADS)
    model = hw.load(tiny.build_model("llama"), tiny.build_tokenizer())

    def count_selections(model):
        selections.clear()
        assert head_cache.load_or_select_heads(model.engine, model.tokens) == HEADS
        return len(selections)

    assert model.cite_sources(PROMPT, REPLY).heads == HEADS
    assert count_selections(tiny.build_model_pair("llama")[1]) == 0
    (path,) = tmp_path.rglob("*.json")
    entry = json.loads(path.read_text())
    changes = {"format": 99}, {"names": ["9.0"], "weights": [1]}, {"weights": None}, {"names": [1.5] * 4}
    for text in ("{", '{"format": 1}', *(json.dumps(entry | change) for change in changes)):
        path.write_text(text)
        assert [count_selections(model), count_selections(model)] == [1, 0]
    assert count_selections(hw.load(tiny.build_model("llama", seed=1), tiny.build_tokenizer())) == 1
    monkeypatch.setattr(head_cache, "SELECTION_VERSION", -1)
    assert count_selections(model) == 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # a file, under which no directory can be created
    with caplog.at_level(logging.WARNING, "headwise"):
        assert count_selections(model) == 1
    assert "Cannot write" in caplog.text
