import json
import os
import shutil
from contextlib import ExitStack

import pytest

import llmtune
from llmtune.apps.ui import uploads
from llmtune.apps.ui.deletion import Deletion
from llmtune.apps.ui.history import History
from llmtune.apps.ui.run_state import is_run_or_job
from llmtune.apps.ui.workspace import Workspace
from llmtune.data.formats.recognition import recognise
from llmtune.runs import devices
from llmtune.runs.store import lock
from llmtune.stages.registry import STAGE_FOR
from reference import curve
from tiny import read_records


@pytest.fixture
def workspace(sft_run, tmp_path):
    shutil.copytree(sft_run, tmp_path / "folder/runs/first")
    return Workspace(tmp_path / "folder")


def test_it_lists_runs_models_and_data_but_nothing_through_a_link(workspace, chat_model, chats):
    shutil.copytree(chat_model, workspace.root / "tiny")
    for name, target in {"linked.jsonl": chats, "linked-run": workspace.root.parent}.items():
        (workspace.root / name).symlink_to(target)
    (workspace.root / "README.md").touch()
    (workspace.root / "llmtune.yaml").write_text("stage: sft\n")  # the user's own
    samples = workspace.add_samples()
    found = workspace.contents()
    assert (found.runs, found.models, found.data) == (["runs/first"], ["tiny"], samples)
    assert workspace.unused(samples[0]) == samples[0].replace(".jsonl", "-2.jsonl")


@pytest.mark.parametrize(
    "name",
    [
        ".",
        "data",
        "runs/",
        "exports",
        "data/new",
        "rewards/new",
        ".llmtune_ui",
        "notes/a.txt",
        "notes/a.txt/new",
        "notes",
        "runs/first/checkpoint-1",
        "runs/../data",
        "../outside",
        pytest.param("runs/" + "é" * 150, id="too long"),
    ],
)
def test_a_result_is_not_saved_among_other_files(name, workspace):
    (workspace.root / "notes").mkdir()
    (workspace.root / "notes/a.txt").touch()
    with pytest.raises(llmtune.UsageError):
        workspace.output_folder("output_dir", name, is_run_or_job)
    for usable in ("runs/new", "runs/first", "notes/new"):
        assert workspace.output_folder("output_dir", usable, is_run_or_job) == workspace.root / usable


def test_an_upload_that_cannot_be_parsed_replaces_nothing_and_a_link_is_not_followed(workspace, tmp_path):
    assert uploads.name_for("new.jsonl.gz") == "data/new.jsonl.gz"
    with pytest.raises(llmtune.UsageError, match="no data file"):
        uploads.name_for("model.bin")
    for file_name, content in {
        "score.py": "def score(): ...\ndef _helper(): ...",
        "dataset_info.json": "{}",
    }.items():
        (target := workspace.root / uploads.name_for(file_name)).parent.mkdir()
        target.write_text(content)
        (received := tmp_path / file_name).write_text("{ broken")
        with pytest.raises(llmtune.UsageError, match="line 1"):
            uploads.keep(workspace, received, uploads.name_for(file_name))
        assert target.read_text() == content
    assert uploads.functions_in(workspace, "rewards/score.py") == ["rewards/score.py:score"]
    (workspace.root / "data/link.json").symlink_to(target)
    uploads.remove(workspace, "data/link.json")
    assert uploads.listed(workspace) == ["rewards/score.py", "data/dataset_info.json"]


def test_a_damaged_run_or_one_that_links_out_is_listed_with_the_cause(workspace, chats):
    shutil.copytree(first := workspace.root / "runs/first", second := workspace.root / "runs/second")
    (first / "llmtune.yaml").write_text("format_version: 2\nstage: [")
    (second / "metrics.jsonl").unlink()
    (second / "metrics.jsonl").symlink_to(chats)
    errors = {run.name: run.error for run in workspace.runs() if run.status == "unreadable"}
    assert "Cannot parse" in errors["runs/first"] and "link out of its run" in errors["runs/second"]


def test_a_run_is_training_while_it_is_locked_and_is_not_deleted_then(workspace):
    (run := workspace.root / "runs/first").joinpath("train_results.json").unlink()
    (run / "metrics.jsonl").write_text('{"status": "training", "step": 1, "max_steps": 9}\n{"sta')
    with lock.holding(run):
        assert workspace.run("runs/first").status == "training" and workspace.has_training_run()
        with pytest.raises(llmtune.UsageError, match="in use"):
            Deletion(workspace, "runs/first")
    assert workspace.run("runs/first").status == "killed"
    for name in ("runs", ".", ".."):
        with pytest.raises(llmtune.UsageError):
            Deletion(workspace, name)
    Deletion(workspace, "runs/first").carry_out()
    assert not run.exists() and not workspace.runs()


def test_a_terminals_run_keeps_its_warnings_and_its_whole_error(train, settings, tmp_path):
    def reward(completions, trainer_state, **_):
        raise llmtune.UsageError("The cause.\nThe remedy.")

    cut = train(cutoff_len=30, max_steps=1).output_dir
    with pytest.raises(llmtune.UsageError):
        train(stage="grpo", reward_function=reward, max_new_tokens=2, output_dir=tmp_path / "failed")
    workspace = Workspace(tmp_path)
    assert any("--cutoff_len 30" in warning for warning in workspace.run(cut.name).warnings())
    assert "The remedy." in workspace.run("failed").error


def test_the_history_is_the_runs_and_follows_a_log_that_grows_or_is_replaced(train, tmp_path):
    run = train(val_size=2, eval_steps=1, logging_steps=1, max_steps=3)
    lines = (run.output_dir / "metrics.jsonl").read_bytes()
    history = History(file := tmp_path / "metrics.jsonl")
    assert history.charts() == []
    for end in range(0, len(lines) + 97, 97):  # which cuts lines in two
        with file.open("ab") as growing:
            growing.write(lines[end : end + 97])
        charts = history.charts()
    trained, evaluated = charts[0].series
    assert (list(trained.ys), list(evaluated.ys)) == (
        curve(run.history, "loss"),
        curve(run.history, "eval_loss"),
    )

    entries = (
        {"status": "training", "step": step, "max_steps": 20_000, "loss": step % 2} for step in range(10_000)
    )
    (tmp_path / "new").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    (tmp_path / "new").replace(file)
    [[series]] = [chart.series for chart in history.charts()]
    assert len(series.ys) == 400 and sum(series.ys) == pytest.approx(200)
    shutil.copy(run.output_dir / "llmtune.yaml", tmp_path)
    os.utime(tmp_path / "llmtune.yaml", (0, file.stat().st_mtime - 50))
    assert history.seconds_left(10_000, 30_000) == pytest.approx(100)

    history.charts()
    file.write_text(file.read_text().replace('"loss": 0', '"loss": 1'))  # a new run, on the old one's inode
    (tmp_path / "llmtune.yaml").touch()
    assert {*history.charts()[0].series[0].ys} == {1}
    file.unlink()
    assert history.charts() == []


def test_each_sample_is_recognised_as_something_that_its_stage_takes(workspace, settings):
    stages = {}
    for name in (path for path in workspace.add_samples() if path.endswith(".jsonl")):
        stages[name] = stage = STAGE_FOR[recognise(read_records(workspace.root / name)[0]).content]
        assert llmtune.check(**settings(stage=stage, dataset=workspace.root / name)).examples
    assert {"sft", "dpo"} <= {*stages.values()} and recognise({"title": "", "body": ""}) is None


def test_jobs_get_free_gpus_in_the_order_in_which_they_came(four_gpus, monkeypatch):
    first, second, third = (
        devices.Ticket(number, count, False, bool) for number, count in enumerate((2, 2, 1))
    )
    with ExitStack() as later:
        with ExitStack() as stack:
            assert second.claim(later) == [] and first.claim(stack) == ["0", "2"]
            assert second.claim(later) == third.claim(later) == []  # the third may not overtake
            assert devices.free_gpus() == ["3"]
        assert (second.claim(later), third.claim(later)) == (["0", "2"], ["3"])
        assert devices.Ticket(9, 1, False, bool).claim(later, at_once=True) == ["0"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-3")
    assert devices.free_gpus() == ["3"]
