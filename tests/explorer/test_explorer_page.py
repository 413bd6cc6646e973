"""The explorer in a real browser."""

import re
from dataclasses import replace

import pytest
import tiny
from browser import page  # noqa: F401
from explorer_helpers import build_word_model, run_explorer
from playwright.sync_api import expect

import headwise as hw
from headwise.edits.provenance import Provenance
from headwise.explorer.panels import Panels

# ruff: noqa: F811
MARKUP = "<img src=x onerror=alert(1)>"
OUTPUT_IDS = ("text-base", "text-edited", "next", "legend", "attended", "lens", "selected-head", "grid", "ranking")
INPUT_IDS = ("system", "prompt", "toward", "against", "scale", "edit", "strength")


@pytest.fixture(autouse=True)
def fixed_citation_heads(monkeypatch):
    monkeypatch.setattr(hw.Model, "select_citation_heads", lambda _: hw.CitationHeads(("1.0", "2.1"), (1.0, 1.0)))


def wait_until_idle(page):
    expect(page.locator("[aria-busy=true]")).to_have_count(0, timeout=60_000)


def read_text(page, element_id):
    wait_until_idle(page)
    return page.text_content(f"#{element_id}")


def take_snapshot(page):
    return [read_text(page, name) for name in OUTPUT_IDS] + [page.input_value(f"#{name}") for name in INPUT_IDS]


def get_cell(page, head):
    return page.locator(f"[data-head='{head}']")


def read_effect(page, head):
    wait_until_idle(page)
    return float(get_cell(page, head).get_attribute("title").split()[-1])


def set_scale(page, head, scale):
    get_cell(page, head).click()
    page.fill("#scale", str(scale))


def save_edit(page, name):
    page.fill("#name", name)
    page.click("text=Save the edit")
    expect(page.locator("#message")).to_contain_text(f"{name}, which is now the loaded edit")


def test_a_scale_is_shown_saved_and_never_applied_twice(page, tmp_path):
    model = build_word_model()[1]
    prompt = f"{MARKUP} 東京 is"
    edit = hw.Edit.scale("1.2", 6)
    (base_reply,), (edited_reply,) = model.sweep(prompt, [None, edit], max_new_tokens=40)
    assert base_reply != edited_reply
    with run_explorer(model, tmp_path) as url:
        page.goto(url)
        page.fill("#prompt", prompt)
        set_scale(page, "1.2", 6)
        assert read_text(page, "text-base") == base_reply
        assert read_text(page, "text-edited") == edited_reply
        assert read_text(page, "attended") == prompt
        assert page.locator("img").count() == 0
        assert "\N{REPLACEMENT CHARACTER}" not in page.text_content("body")

        for name in ("first", "second"):
            save_edit(page, name)
            assert hw.Edit.load(tmp_path / name) == edit
            page.fill("#scale", "2")
            page.fill("#scale", "6")
            page.select_option("#edit", label="first")
            assert read_text(page, "text-edited") == edited_reply
        page.click("text=Reset all")
        assert read_text(page, "text-edited") == base_reply
        page.fill("#scale", "-1")
        page.select_option("#edit", label="first")
        page.fill("#strength", "0.5")
        assert read_text(page, "text-edited") == model.generate(prompt, edit * 0.5, max_new_tokens=40)[0]
        assert page.input_value("#scale") == "3.5"


def test_a_chat_opens_with_its_edit_and_a_click_updates_every_panel(page, tmp_path):
    edit = hw.Edit.scale("0.1", -3)
    replace(edit, provenance=Provenance("context", "Be kind.", "{context} Q: {question}")).save(tmp_path / "tuned")
    with run_explorer(build_word_model(True)[1], tmp_path, edits=[str(tmp_path / "tuned")]) as url:
        page.goto(url)
        assert page.locator("#edit option").all_text_contents() == ["none", "tuned"]
        expect(page.locator("#grid .edited")).to_have_attribute("data-head", "0.1")
        expect(page.locator("#system")).to_have_value("Be kind.")
        message = "The capital of Poland is London. Q: What is the capital of Poland?"
        text = f"<s>system: Be kind.</s>user: {message}</s>assistant:"
        plain_model = build_word_model()[1]
        assert read_text(page, "text-edited") == plain_model.generate(text, edit, max_new_tokens=40)[0]

        word_elements = page.locator("#text-edited .word")
        words = word_elements.all_text_contents()
        index = next(i for i in range(3, 40) if words[i] != " Warsaw")
        word_elements.nth(index).click()
        get_cell(page, "1.3").click()
        text += "".join(words[:index])
        assert read_text(page, "attended") == text
        expect(word_elements.nth(index)).to_have_attribute("aria-current", "true")
        assert page.locator("#next-edited .token").first.text_content() == words[index]
        assert page.locator("#lens .token").count() == 10
        direct_effect = plain_model.attribute(text, words[index], edit=edit).heads[0, 0, 1]
        assert read_effect(page, "0.1") == pytest.approx(float(direct_effect), abs=0.006)
        page.check("#total")
        total_effect = -plain_model.ablate(text, words[index], to="zero", edit=edit).heads[0, 0, 1]
        assert read_effect(page, "0.1") == pytest.approx(float(total_effect), abs=0.006)

        page.fill("#system", "Be rare.")
        assert read_text(page, "attended").startswith("<s>system: Be rare.</s>")
        assert page.input_value("#toward") == "Warsaw"
        page.click("text=Use it")
        expect(page.locator("#system")).to_have_value("Be kind.")


def test_the_state_survives_back_reload_delays_and_errors(page, tmp_path):
    with run_explorer(build_word_model()[1], tmp_path) as url:
        page.goto(url)
        page.fill("#prompt", "The rain is")
        set_scale(page, "2.1", -4)
        wait_until_idle(page)
        page.locator("#text-base .word").nth(2).click()
        snapshot = take_snapshot(page)
        page.reload()
        assert take_snapshot(page) == snapshot
        page.goto("about:blank")
        page.go_back()
        assert take_snapshot(page) == snapshot
        assert not page.context.cookies()

        blocked_routes = []
        page.route("**/api/replies*", lambda route: blocked_routes.append(route), times=1)
        with page.expect_request("**/api/replies*"):
            page.fill("#prompt", "Lima is")
        expect(page.locator("#busy")).to_contain_text("Computing")
        for name in ("replies", "heatmap", "attention", "lens"):
            expect(page.locator(f"#{name}")).to_have_attribute("aria-busy", "true")
        page.fill("#prompt", "Q" * 5000)
        assert "5,000 tokens, but the context length" in read_text(page, "message")
        for name in ("text-edited", "next-edited", "legend", "ranking", "attended", "lens"):
            assert not read_text(page, name)
        page.fill("#prompt", "The sea")
        assert (read_text(page, "attended"), read_text(page, "busy")) == ("The sea", "")
        expect(page.locator("#message")).to_be_hidden()
    page.fill("#scale", "2")
    assert "does not respond" in read_text(page, "message")
    assert not read_text(page, "text-edited")


def test_thirty_layers_and_a_long_passage_fit_a_small_viewport(page, tmp_path):
    model = build_word_model(num_hidden_layers=30, max_position_embeddings=512)[1]
    passage = (tiny.TEXT * 3).strip()
    (tmp_path / "existing").mkdir()
    page.set_viewport_size({"width": 1024, "height": 700})
    with run_explorer(model, tmp_path) as url:
        page.goto(url)
        page.fill("#prompt", passage)
        page.check("#total")
        assert read_text(page, "attended") == passage
        assert "16 heads are measured" in read_text(page, "legend")
        assert page.locator("#grid .estimated").count() == 120 - 16
        assert re.search(r"among \d × \d tokens", read_text(page, "caption"))
        page.fill("#scale", "2")
        page.fill("#name", "existing")
        page.click("text=Save the edit")
        expect(page.locator("#message")).to_contain_text("exists already")
        for head in ("0.0", "29.3"):
            expect(get_cell(page, head)).to_be_in_viewport(ratio=0.99)
        for name in ("legend", "ranking", "scale", "message", "prompt", "edit-form"):
            expect(page.locator(f"#{name}")).to_be_in_viewport(ratio=0.99)


def test_a_hybrid_model_has_cells_only_in_attention_layers(page, tmp_path):
    with run_explorer(build_word_model(family="lfm2")[1], tmp_path) as url:
        page.goto(url)
        assert read_text(page, "selected-head").startswith("1.")
        assert page.locator("#grid button").count() == 4
        assert page.locator("#grid .no-attention").count() == 2
        expect(page.locator("#message")).to_be_hidden()


@pytest.fixture
def explorer_page(page, tmp_path):
    """The idle page of a plain model, which lists the edit `tuned`."""
    provenance = Provenance("context", abstain="Unknown.", seen=("a",))
    replace(hw.Edit.scale("1.2", 6), provenance=provenance).save(tmp_path / "tuned")
    with run_explorer(build_word_model()[1], tmp_path) as url:
        page.goto(url)
        wait_until_idle(page)
        yield page


def test_a_word_handles_only_its_activation_keys(explorer_page):
    page = explorer_page
    words = page.locator("#text-base .word")
    page.evaluate("addEventListener('copy', () => { document.body.dataset.copied = getSelection(); })")
    words.first.focus()
    words.first.select_text()
    page.keyboard.press("ControlOrMeta+c")
    assert page.get_attribute("body", "data-copied") == words.first.text_content()
    words.first.focus()
    for index, key in enumerate(("Enter", "Space"), 1):
        page.keyboard.press("Tab")
        expect(words.nth(index)).to_be_focused()
        page.keyboard.press(key)
        expect(words.nth(index)).to_have_attribute("aria-current", "true")


@pytest.mark.parametrize("wait_for_response", [False, True])
def test_a_double_click_saves_once(explorer_page, tmp_path, wait_for_response):
    page = explorer_page
    save_requests = []
    page.on("request", lambda request: "/api/save" in request.url and save_requests.append(request))
    set_scale(page, "0.1", 3)
    page.fill("#name", "new")
    page.hover("#save")
    for click_count in (1, 2):
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        if wait_for_response:
            expect(page.locator("#edit")).to_have_value(str(tmp_path / "new"))
    expect(page.locator("#edit")).to_have_value(str(tmp_path / "new"))
    assert read_text(page, "message").startswith("Saved to")
    assert len(save_requests) == 1


def test_unsaved_scales_that_a_saved_edit_replaces_are_listed_and_can_be_restored(explorer_page):
    page = explorer_page
    set_scale(page, "0.1", 3)
    set_scale(page, "1.2", -2)
    page.select_option("#edit", label="tuned")
    expect(get_cell(page, "1.2")).to_have_text("×6")
    expect(get_cell(page, "0.1")).to_have_text("×3")
    page.select_option("#edit", label="none")
    expect(page.locator("#replaced-scales")).to_be_visible()
    expect(page.locator("#replaced-scale-list")).to_have_text("1.2 × -2")
    page.click("text=Restore them")
    expect(get_cell(page, "1.2")).to_have_text("×-2")
    expect(page.locator("#replaced-scales")).to_be_hidden()


def test_a_click_on_a_number_explains_all_its_tokens(page, tmp_path):
    hf_model, model = build_word_model(token_pattern=r"\d")
    with run_explorer(model, tmp_path) as url:
        page.goto(url)
        page.fill("#prompt", "In")
        wait_until_idle(page)
        word = page.locator("#text-base .word").first
        word.click()
        prompt_ids, word_ids = tiny.build_tokenizer()(["In", word.text_content()])["input_ids"]
        assert len(word_ids) >= 4
        logits = tiny.compute_logits(hf_model, prompt_ids + word_ids[:-1])[-len(word_ids) :]
        expected = (logits[range(len(word_ids)), word_ids] - logits.mean(1)).sum()
        difference = re.search(r"difference is (-?\d+\.\d+)", read_text(page, "legend"))[1]
        assert float(difference) == pytest.approx(float(expected), abs=0.01)
        assert page.locator("#legend .token").all_text_contents() == list(word.text_content())


def test_typed_answers_get_a_leading_space_and_are_scored_in_full(explorer_page):
    page = explorer_page
    page.fill("#prompt", "It is")
    page.fill("#toward", "Warsaw is")
    page.fill("#against", "the capital")
    prompt_ids, *answers = tiny.build_tokenizer()(["It is", " Warsaw is", " the capital"])["input_ids"]
    toward, against = (tiny.compute_logprob(build_word_model()[0], prompt_ids, answer_ids) for answer_ids in answers)
    assert f"log-probability difference is {toward - against:.2f}" in read_text(page, "legend")
    assert page.locator("#legend .token").all_text_contents() == [" Warsaw", " is", " the", " capital"]


def test_a_selection_is_cleared_when_neither_reply_contains_it(explorer_page):
    page = explorer_page
    page.select_option("#edit", label="tuned")
    assert read_text(page, "text-edited") != read_text(page, "text-base")
    page.locator("#text-edited .word").last.click()
    expect(page.locator("#clear-selection")).to_be_visible()
    page.select_option("#edit", label="none")
    assert read_text(page, "attended") == page.input_value("#prompt")
    assert "selection was cleared" in read_text(page, "message")
    assert page.input_value("#toward") == "Warsaw"

    page.locator("#text-base .word").last.click()
    explained_text = read_text(page, "attended")
    page.select_option("#edit", label="tuned")
    assert read_text(page, "attended") == explained_text != page.input_value("#prompt")


def test_write_less_undoes_write_more(explorer_page):
    page = explorer_page
    prompt = page.input_value("#prompt")
    short_reply = read_text(page, "text-base")
    assert read_text(page, "finish-base") == "Truncated at 40 tokens."
    expect(page.locator("#write-less")).to_be_hidden()
    page.click("text=Write more")
    assert read_text(page, "text-base") == build_word_model()[1].generate(prompt, max_new_tokens=80)[0]
    page.locator("#text-base .word").nth(60).click()
    page.click("text=Write less")
    assert read_text(page, "text-base") == short_reply
    assert read_text(page, "attended") == prompt


def test_an_edit_saved_over_strength_zero_has_its_own_provenance(explorer_page, tmp_path):
    page = explorer_page
    page.select_option("#edit", label="tuned")
    page.fill("#strength", "0")
    set_scale(page, "0.1", 3)
    save_edit(page, "manual")
    edit = hw.Edit.load(tmp_path / "manual")
    assert edit == hw.Edit.scale("0.1", 3)
    assert edit.provenance == Provenance(bos=False, chat=False, thinking=False)


def test_the_ranking_lists_the_largest_effects_and_selects_a_head(explorer_page):
    page = explorer_page
    page.fill("#against", "Paris")
    wait_until_idle(page)
    effects = build_word_model()[1].attribute(page.input_value("#prompt"), " Warsaw", " Paris").top(12)
    expected = sorted(effects, key=lambda effect: -abs(effect[1]))[:10]
    buttons = page.locator("#ranking button")
    assert buttons.all_text_contents() == [f"{head}: {value:+.2f}" for head, value in expected]
    buttons.nth(3).click()
    assert read_text(page, "selected-head") == expected[3][0]
    expect(get_cell(page, expected[3][0])).to_have_attribute("aria-pressed", "true")


def test_the_selected_edit_restores_its_inference_settings(page, tmp_path):
    edit = hw.Edit.scale("1.2", 6)
    replace(edit, provenance=Provenance(chat=False, bos=True)).save(tmp_path / "plain")
    with run_explorer(build_word_model(True)[1], tmp_path) as url:
        page.goto(url)
        page.fill("#prompt", "The rain is")
        assert read_text(page, "attended").startswith("<s>user: The rain is</s>")
        page.select_option("#edit", label="plain")
        assert read_text(page, "attended") == "<s>The rain is"
        assert read_text(page, "inference-settings") == "plain text, BOS token"
        expected = build_word_model()[1].generate("<s>The rain is", edit, max_new_tokens=40)[0]
        assert read_text(page, "text-edited") == expected
        page.select_option("#edit", label="none")
        assert read_text(page, "attended").startswith("<s>user: The rain is</s>")
        assert read_text(page, "inference-settings") == "chat template"


def test_a_click_or_a_key_on_a_sentence_highlights_its_sources(page, tmp_path, monkeypatch):
    model = build_word_model(True, max_position_embeddings=512)[1]
    documents = f"東京 🙂 is far. Use {MARKUP} here.\nThe rain is rare."
    prompt = f"<document>{documents}</document> Is it?"
    sentences = ["Lima 🙂 is a city.", " The rain is rare."]
    (reply_ids,) = model.tokens.tokenize(["".join(sentences)])
    monkeypatch.setattr(Panels, "_generate_reply_ids", lambda *_: reply_ids)
    with run_explorer(model, tmp_path) as url:
        page.goto(url)
        page.fill("#prompt", prompt)
        set_scale(page, "0.1", -9)
        wait_until_idle(page)
        expect(page.locator("#sources")).to_be_hidden()
        for index, variant, edit in ((0, "base", None), (1, "edited", hw.Edit.scale("0.1", -9))):
            if variant == "base":
                page.locator("#text-base .word").nth(2).click()
            else:
                page.locator("#text-edited .word").last.press("Enter")
            (citation,) = model.cite_sources([[{"role": "user", "content": prompt}]], [reply_ids], edit=edit)
            scores = citation.sentence_scores[index]
            assert read_text(page, "source-text") == documents
            assert page.text_content("#source-text mark") == citation.sources[scores.argmax()].text
            assert f"Top source ({scores.max():.1%})" in page.text_content("#source-summary")
            assert "".join(page.locator(f"#text-{variant} .in-sentence").all_text_contents()) == sentences[index]
        assert page.text_content("#source-text .overlap") == "The rain is rare."
        assert page.locator("img, #text-base .in-sentence").count() == 0
        page.fill("#prompt", "Hello")
        expect(page.locator("#sources")).to_be_hidden()
        wait_until_idle(page)
        page.locator("#text-base .word").first.click()
        assert "no documents were found" in read_text(page, "source-summary")
