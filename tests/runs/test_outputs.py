"""The files of a run: what is published, what a rerun keeps, and what a finished run leaves behind."""

import json
import shutil
from pathlib import Path
from unittest import mock

import msgspec
import pandas as pd
import pytest
import tiny

import headwise as hw
from headwise.runs import cache, outputs
from headwise.runs.options import RunOptions
from headwise.runs.run_directory import lock_run_directory
from headwise.runs.runner import open_run

FIRST_EDIT = hw.Edit.scale("1.1", 2)
SECOND_EDIT = hw.Edit.scale("1.1", 3)
RELEASED_RUN = Path(__file__).parents[1] / "released/2/tune"


class Result(msgspec.Struct):
    label: str


def open_test_run(run_directory, data_digest="abc", **options):
    return open_run(
        "tune", tiny.build_model_pair("gpt2")[1], RunOptions(out=run_directory, **options), {"data": data_digest}
    )


def finish_run(run_directory, label, edit=None, candidate=None):
    """Finish a run with a report, and return its summary."""
    with open_test_run(run_directory) as runner:
        if edit is not None:
            runner.save_edit("context", edit, label=label)
        if candidate is not None:
            runner.save_candidate("context", candidate, label=label)
        run_directory = runner.finish(Result(label), rows=pd.DataFrame({"label": [label]}))
    write_file(run_directory / "report.html", label)
    write_file(run_directory / f"figures/{label}.png", label)
    outputs.record_report(run_directory, [f"{label}.png"])
    return json.loads((run_directory / "summary.json").read_text())


def write_file(path, text="user data"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_an_interrupted_run_publishes_no_edit(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_test_run(tmp_path) as runner:
        runner.save_edit("context", FIRST_EDIT)
        raise KeyboardInterrupt
    assert set(read_files(tmp_path)) == {"settings.json"}


def test_the_last_staging_call_decides_between_edit_and_candidate(tmp_path):
    summary = finish_run(tmp_path, "first", edit=FIRST_EDIT, candidate=SECOND_EDIT)
    assert hw.Edit.load(tmp_path / "candidates/context") == SECOND_EDIT
    assert not (tmp_path / "edits").exists()
    assert summary["inputs"] == {"data": "abc"}
    assert summary["notes"] == []


def test_an_interrupt_after_any_move_restores_the_earlier_run_and_no_state_mixes_two_runs(tmp_path):
    finish_run(tmp_path, "first", FIRST_EDIT)
    files_before = read_files(tmp_path)
    move = Path.move
    remaining_moves = 0

    def move_then_interrupt(source, destination):
        nonlocal remaining_moves
        move(source, destination)
        described_by = [tmp_path / name for name in ("report.html", "summary.json", "edits/context/edit.json")]
        assert (
            len({"first" in path.read_text().replace(str(tmp_path), "") for path in described_by if path.exists()}) < 2
        )
        remaining_moves -= 1
        if remaining_moves == 0:
            raise KeyboardInterrupt

    for move_count in range(1, 13):
        remaining_moves = move_count
        with mock.patch.object(Path, "move", move_then_interrupt), pytest.raises(KeyboardInterrupt):
            finish_run(tmp_path, "second", SECOND_EDIT)
        assert read_files(tmp_path) == files_before
        assert not (tmp_path / "previous").exists()


def test_a_summary_that_cannot_be_written_leaves_the_earlier_run(tmp_path):
    finish_run(tmp_path, "first", FIRST_EDIT)
    files_before = read_files(tmp_path)
    with pytest.raises(ValueError, match="JSON"), open_test_run(tmp_path) as runner:
        runner.save_edit("context", SECOND_EDIT)
        runner.finish(Result(float("nan")))
    assert read_files(tmp_path) == files_before


@pytest.mark.parametrize("staged", [{"edit": SECOND_EDIT}, {"candidate": FIRST_EDIT}, {}])
def test_a_rerun_archives_the_edit_that_it_replaces_and_leaves_user_files(staged, tmp_path):
    finish_run(tmp_path, "first", FIRST_EDIT)
    first_files = read_files(tmp_path)
    user_names = ["edits/context/notes.txt", "figures/mine.png", "work/states/mine.safetensors", "mine.parquet"]
    user_paths = [write_file(tmp_path / name) for name in user_names]
    shutil.copytree(tmp_path / "edits/context", tmp_path / "edits/backup")

    summary = finish_run(tmp_path, "second", **staged)

    assert all(path.read_text() == "user data" for path in user_paths)
    assert hw.Edit.load(tmp_path / "edits/backup") == FIRST_EDIT
    assert (tmp_path / "edits/context/edit.json").exists() == ("edit" in staged)
    assert "previous/1" in summary["notes"][0]
    del first_files["settings.json"], first_files[".manifest.json"]
    assert read_files(tmp_path / "previous/1") == first_files


def test_only_a_rerun_that_would_lose_something_adds_an_archive(tmp_path):
    finish_run(tmp_path, "first", FIRST_EDIT)
    assert finish_run(tmp_path, "second", FIRST_EDIT)["notes"] == []
    assert [path.name for path in (tmp_path / "figures").iterdir()] == ["second.png"]
    write_file(tmp_path / "figures/second.png", "annotated")
    finish_run(tmp_path, "third", FIRST_EDIT)
    finish_run(tmp_path, "fourth", SECOND_EDIT)
    assert (tmp_path / "previous/1/figures/second.png").read_text() == "annotated"
    assert (tmp_path / "previous/2/report.html").read_text() == "third"


def test_a_report_deletes_only_its_own_stale_figures(tmp_path):
    run = hw.Run(shutil.copytree(RELEASED_RUN, tmp_path / "run"))
    user_figure = write_file(run.path / "figures/mine.pdf")
    stale_figure = write_file(run.path / "figures/stale.png")
    outputs.record_report(write_file(run.path / "report.html").parent, ["stale.png"])
    run.write_report()
    assert user_figure.exists()
    assert not stale_figure.exists()


def test_a_released_run_directory_accepts_new_options_and_keeps_its_results(tmp_path):
    run_directory = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    settings = json.loads((run_directory / "settings.json").read_text())
    assert "schema" not in settings
    settings["model"] = tiny.build_model_pair("gpt2")[1].describe()["name"]
    write_file(run_directory / "settings.json", json.dumps(settings))
    with pytest.raises(hw.InputError, match="another seed"), open_test_run(run_directory, seed=1):
        pass

    finish_run(run_directory, "second")

    assert not (run_directory / "edits").exists()
    assert hw.Run(run_directory / "previous/1").edits == hw.Run(RELEASED_RUN).edits
    with pytest.raises(hw.InputError, match="another schema"), open_test_run(run_directory, schema="squad"):
        pass
    with pytest.raises(hw.InputError, match="another data content"), open_test_run(run_directory, data_digest="new"):
        pass


def test_only_an_interrupted_run_holds_activations(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    key = cache.compute_cache_key("example")
    with open_test_run(None) as interrupted:
        activations = write_file(cache.get_activation_path(interrupted.directory.work_directory, key))
        checkpoint = write_file(cache.get_checkpoint_path(interrupted.directory.work_directory, key))
    sibling_directory = tmp_path / "sibling"
    cache.link_cached_results(interrupted.directory.work_directory, sibling_directory)
    assert list(read_files(sibling_directory)) == [checkpoint.name]
    assert activations.exists()

    finish_run(None, "resumed")

    assert list(interrupted.directory.work_directory.iterdir()) == [checkpoint]


def test_a_setting_that_is_a_record_is_refused_by_the_field_that_differs(tmp_path):
    with lock_run_directory(tmp_path, "lens", {"model": {"name": "gpt2", "device": "cpu"}}):
        pass
    with (
        pytest.raises(hw.InputError, match=r"another model device \(cpu, not cuda\); choose"),
        lock_run_directory(tmp_path, "lens", {"model": {"name": "gpt2", "device": "cuda"}}),
    ):
        pass
