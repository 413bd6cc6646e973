"""`audit`: its rows against `cite_sources` and transformers, what it leaves out, its cache and its report."""

import json
import re
from dataclasses import replace
from unittest import mock

import pandas as pd
import pytest
import tiny
from typer.testing import CliRunner

import headwise as hw
from headwise.cli.commands import app
from headwise.data.facts import load_facts
from headwise.data.splits import compute_hashes
from headwise.measure.intervals import estimate_difference, estimate_mean
from headwise.pipelines.audit import jobs, replies
from headwise.report.run import Run
from headwise.runs.runner import Runner

HEADS = hw.CitationHeads(("1.0", "2.1"), (1.0, 1.0), threshold=0.3)
MARKUP = "<img src=x onerror=alert(1)>"
TOOL_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "search", "arguments": "{}"}}]}


def build_request(number):
    documents = f"[1] {tiny.CITIES[number]} is a city. The rain is rare.\n[2] It has {number + 11} parks."
    return {"role": "user", "content": f"Documents:\n{documents}\n\nQ: What about {tiny.COUNTRIES[number]}?"}


def build_reply(text):
    return {"role": "assistant", "content": text}


CONVERSATIONS = [
    [
        build_request(0),
        build_reply("The rain is rare today [1]."),
        build_request(1),
        build_reply("It has 12 big parks [2]."),
    ],
    [build_request(2), build_reply("Warsaw is a big city [7]. It has 13 parks.")],
    [build_request(3), build_reply("I don't know.")],
    [build_request(4)],
    [
        {"role": "user", "content": f"{MARKUP}?"},
        TOOL_CALL,
        {"role": "tool", "content": f"Use {MARKUP} here. 東京 🙂 is far."},
        build_reply(f"Use {MARKUP} today."),
    ],
    [{"role": "user", "content": "Hello"}, build_reply("Hi!")],
    [{"role": "user", "content": "Find it"}, TOOL_CALL],
    [{"role": "user", "content": f"<document>{'Lima is dry. ' * 100}</document> Is it?"}, build_reply("Yes.")],
]
RECORDS = [{"messages": messages} for messages in CONVERSATIONS]


@pytest.fixture(scope="module", autouse=True)
def fixed_heads():
    with mock.patch.object(hw.Model, "select_citation_heads", return_value=HEADS):
        yield


@pytest.fixture(scope="module")
def hf_model():
    return tiny.build_model("llama", max_position_embeddings=320)


@pytest.fixture(scope="module")
def chat_model(hf_model):
    return hw.load(hf_model, tiny.build_tokenizer(chat=True))


@pytest.fixture
def run_audit(chat_model, tmp_path):
    """Run `hw.audit` without writing the page, which takes most of its time."""
    defaults = {"conversations": RECORDS, "max_new_tokens": 6, "out": tmp_path / "run"}

    def call_audit(model=chat_model, **options):
        with mock.patch.object(Run, "write_report", lambda run: run):
            return hw.audit(model, **defaults | options)

    return call_audit


@pytest.fixture(scope="module")
def audit_run(chat_model, tmp_path_factory):
    """A run whose threshold lies between the dependences of the log's replies."""
    directory = tmp_path_factory.mktemp("audit")
    (directory / "log.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    options = {"conversations": directory / "log.jsonl", "max_new_tokens": 6, "out": directory / "run"}
    rows = hw.audit(chat_model, **options).table()
    threshold = rows.dependence[(rows.condition == "logged") & (rows.origin != "abstention")].median()
    return hw.audit(chat_model, **options, min_dependence=float(threshold))


def test_rows_hold_the_scores_of_cite_sources_without_the_citation_markers(audit_run, chat_model):
    rows = audit_run.table()
    assert rows[["condition", "row", "message_index"]].values.tolist() == [
        *(["logged", row, index] for row, index in ((1, 1), (1, 3), (2, 1), (3, 1), (5, 3))),
        ["generated", 4, 1],
    ]
    row = rows.iloc[2]
    (citation,) = chat_model.cite_sources([CONVERSATIONS[1][:1]], ["Warsaw is a big city. It has 13 parks."])
    assert row.dependence == pytest.approx(citation.context_dependence, abs=1e-4)
    assert row.source == citation.sources[citation.scores.argmax()].text
    assert row.word_overlap == pytest.approx(citation.context_overlap)
    assert not row.citation_agrees
    sentences = audit_run.table("sentences").merge(rows[["condition", "case", "context"]])
    assert sentences[sentences.case == row.case].overlap_document.tolist() == [1, 2]
    assert sentences[sentences.case == row.case].dependence.tolist() == pytest.approx(
        citation.sentence_dependence.tolist(), abs=1e-4
    )
    for sentence in sentences.itertuples():
        assert sentence.context[sentence.source_spans[0]["start"] : sentence.source_spans[0]["end"]] == sentence.source
    assert rows.overlap_citation_agrees[:2].all()


def test_a_missing_reply_is_that_of_transformers(audit_run, hf_model):
    tokenizer = tiny.build_tokenizer(chat=True)
    prompt = tokenizer.apply_chat_template(CONVERSATIONS[3], add_generation_prompt=True, tokenize=False)
    row = audit_run.table().iloc[-1]
    assert row.text == tiny.generate_greedy(hf_model, prompt, 6).strip()
    assert row.is_truncated


def test_the_share_has_conversations_as_groups_and_no_abstention_counts(audit_run, run_audit):
    rows = audit_run.table().query("condition == 'logged'")
    is_flagged = (rows.dependence < audit_run.result.threshold) & (rows.text != "I don't know.")
    assert audit_run.result.metrics["logged"]["memory"] == estimate_mean(is_flagged, rows.row)
    assert audit_run.verdict.startswith("2 of 5 logged replies ignore their documents. That is 40.0% [")
    assert "by word overlap" in audit_run.verdict
    origins = run_audit(min_dependence=1e6, abstain="It has 12").table().origin[:5].tolist()
    assert origins == ["memory", "abstention", "memory", "abstention", "memory"]


def test_a_reply_that_restates_a_source_never_ignores_its_documents(run_audit):
    request = {
        "role": "user",
        "content": "<document>The tent is covered by a warranty of 5 years.</document> How long?",
    }
    origins = {
        "The tent has a warranty of 5 years.": "documents",
        "The tent has a warranty of 2 years.": "memory",
        "The stove has a warranty of 5 years.": "memory",
        "The tent does not have a warranty of 5 years.": "memory",
        "The tent has a warranty of 5 years. Shipping is free.": "memory",
        "5 years": "memory",
    }
    records = [{"messages": [request, build_reply(text)]} for text in origins]
    assert run_audit(conversations=records, min_dependence=1e6).table().origin.tolist() == [*origins.values()]


def test_turns_that_cannot_be_audited_are_counted_and_named(audit_run):
    skipped = audit_run.table("skipped").set_index("row")
    assert skipped.reason.to_dict() == {6: "no_documents", 7: "no_reply", 8: "too_long"}
    assert "the context length is 320" in skipped.detail[8]
    assert "Left out: 3 turns" in audit_run.verdict


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conversations": ()}, "give --conversations FILE"),
        ({"conversations": RECORDS[5:7]}, "no documents found in 1, such as the table, data row 1"),
        ({"conversations": RECORDS[7:]}, "longer than the context length in 1, .* the context length is 320"),
        ({"edit": hw.Edit.scale("1.1", 0), "max_new_tokens": 320}, "no turn can be compared: .*--max-new-tokens"),
        ({"strength": 2}, "applies to an --edit"),
    ],
)
def test_bad_input_is_refused_with_its_cause(run_audit, options, message):
    with pytest.raises(hw.InputError, match=message):
        run_audit(**options)


def test_tune_reads_only_the_replies_that_use_their_documents(run_audit):
    run = run_audit(min_dependence=-1e6)
    rows = run.table().query("condition == 'logged'")
    expected = rows.text[(rows.origin == "documents") & rows.citation_agrees.fillna(True) & (rows.word_overlap >= 0.5)]
    cases = load_facts(run.path / "grounded.json").cases()
    assert sorted(case.context_answers[0] for case in cases) == sorted(expected)
    assert 0 < len(cases) < 4
    command = f"--goal context --conversations {run.path / 'grounded.json'}"
    assert run.verdict.endswith(command if tiny.DEVICE == "cpu" else f"{command} --dtype float32")
    assert not (run_audit(min_dependence=1e6).path / "grounded.json").exists()


def test_an_interrupted_audit_resumes_and_a_threshold_needs_no_model_call(run_audit, audit_run, monkeypatch):
    monkeypatch.setattr(replies, "_CPU_SHARD_SIZE", 2)
    monkeypatch.setattr(Runner, "_get_shard_size", lambda *_: 2)  # for a GPU
    original_job = jobs.cite_replies
    reply_counts = []

    def fail_on_third_shard(heads, model, items, edits):
        reply_counts.append(len(items))
        if len(reply_counts) == 3:
            raise KeyboardInterrupt
        return original_job(heads, model, items, edits)

    monkeypatch.setattr(jobs, "cite_replies", fail_on_third_shard)
    with pytest.raises(KeyboardInterrupt):
        run_audit()
    run_audit()
    run = run_audit(min_dependence=audit_run.result.threshold)
    assert reply_counts == [2, 2, 2, 2, 1]
    pd.testing.assert_frame_equal(run.table().drop(columns="file"), audit_run.table().drop(columns="file"), atol=1e-4)


def test_an_edit_is_compared_on_the_same_unseen_turns_with_its_settings(run_audit, chat_model):
    seen_hashes = compute_hashes(load_facts(RECORDS[1:2]).cases(), lambda case: case.keys)
    provenance = hw.Provenance("context", "Be brief.", abstain="It has 12", seen=tuple(seen_hashes), chat=False)
    edit = replace(tiny.build_mixed_edit(chat_model), provenance=provenance)
    run = run_audit(edit=edit)
    rows = run.table()
    base_rows, edited_rows = (rows[rows.condition == label] for label in ("unedited", "edit"))
    assert base_rows.row.tolist() == edited_rows.row.tolist() == [1, 1, 3, 4, 5]
    assert not run.header.model.chat
    assert rows.origin[1] == "abstention"
    transcript = chat_model.tokens._plain_template.render_prompt(CONVERSATIONS[0][:1])
    (base_reply,), (edited_reply,) = chat_model.sweep(transcript, [None, edit], max_new_tokens=6)
    assert base_rows.text.iloc[0] == base_reply.strip() != edited_rows.text.iloc[0] == edited_reply.strip()
    expected_change = estimate_difference(edited_rows.origin == "memory", base_rows.origin == "memory", base_rows.row)
    assert run.result.metrics["edit"]["memory_change"] == expected_change
    notes = " ".join(run.header.notes)
    assert "are not compared: 1." in notes
    assert "made with a system prompt that this log does not have" in notes
    assert "On 5 turns, generated with and without it" in run.verdict
    with pytest.raises(hw.InputError, match="all 1 turns are in the edit's training or validation set"):
        run_audit(edit=edit, conversations=RECORDS[1:2])


def test_an_edit_that_only_abstains_is_no_improvement(run_audit, monkeypatch):
    def generate_abstentions(sampling_params, model, items, edits):
        texts = ["I don't know." if edit.layers else "Lima is dry." for edit in edits]
        return [jobs._encode_results([None] * len(items), [jobs.Generation(text)] * len(items)) for text in texts]

    monkeypatch.setattr(jobs, "generate_replies", generate_abstentions)
    options = {"conversations": [{"messages": [build_request(number)]} for number in range(12)]}
    edit = hw.Edit.scale("1.1", 0)
    assert "fewer replies ignore their documents, but no more use them" in (
        run_audit(**options, edit=edit, min_dependence=1e6).verdict
    )
    run = run_audit(**options, edit=edit, min_dependence=-1e6)
    assert run.verdict.startswith("With “edit”, fewer replies use their documents.")
    (regressions,) = (section for section in run.report.iter_sections() if "only without" in section.title)
    assert [cell.text for cell in regressions.table.Finding[:2]] == ["Uses its documents", "Abstains"]


def test_ray_workers_give_the_same_rows(run_audit, audit_run, hf_model, ray_cluster, tmp_path):
    hf_model.save_pretrained(tmp_path / "model")
    tiny.build_tokenizer(chat=True).save_pretrained(tmp_path / "model")
    run = run_audit(tmp_path / "model", ray=ray_cluster, min_dependence=audit_run.result.threshold)
    pd.testing.assert_frame_equal(run.table().drop(columns="file"), audit_run.table().drop(columns="file"), atol=1e-4)


def test_the_page_lists_the_worst_first_with_its_sources_as_text(audit_run, page):
    page.goto((audit_run.path / "report.html").as_uri())
    flagged_rows = audit_run.table().query("origin == 'memory'").sort_values("dependence")
    table_rows = page.locator("section", has_text="Replies that ignore their documents").locator("tbody tr")
    assert [int(re.search(r"data row (\d+)", text)[1]) for text in table_rows.all_text_contents()] == [
        *flagged_rows.row
    ]
    assert flagged_rows.source.iloc[0] in table_rows.first.locator("mark.source, mark.minor-source").all_text_contents()
    assert "Sentence 1 cites [7], but the heads point to" in page.text_content("body")
    assert "If another model wrote the log" in page.text_content("body")
    assert f"Use {MARKUP} here." in page.locator("mark.overlap").all_text_contents()
    assert page.locator("td img").count() == 0


def test_the_size_of_the_page_does_not_grow_with_the_log(audit_run):
    def count_characters(copy_count):
        report = Run(audit_run.path).report
        for name, table in (("_rows", audit_run.table()), ("_sentences", audit_run.table("sentences"))):
            copies = [table.assign(case=table.case + 10 * index) for index in range(copy_count)]
            setattr(report, name, pd.concat(copies, ignore_index=True))
        report._rows["context"] += " Lima is dry." * copy_count
        tables = [section.table for section in report.iter_sections() if section.is_subsection]
        return sum(len(repr(table.values.tolist())) for table in tables)

    assert count_characters(200) == count_characters(100) > 0


def test_the_commands_report_and_compare_read_an_audit(audit_run, tmp_path):
    (audit_run.path / "report.html").unlink()
    result = CliRunner().invoke(app, ["report", str(audit_run.path)])
    assert result.exit_code == 0
    assert audit_run.verdict in result.stdout
    assert (audit_run.path / "report.html").is_file()
    assert "2 of 5 logged replies" in hw.compare([audit_run], tmp_path / "comparison").verdict
