import json
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

import llmtune
from llmtune.apps.cli.main import main
from llmtune.apps.ui.jobs import Job
from llmtune.apps.ui.workspace import Workspace
from llmtune.runs import devices
from mishaps import Crash
from web import eventually


@pytest.fixture
def busy_cpu(tmp_path, monkeypatch):
    """Jobs stay in the queue."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "queue"))
    with ExitStack() as locks:
        assert devices.Ticket(0, 1, True, bool).claim(locks)
        yield


@pytest.mark.slow
def test_of_several_submissions_at_once_one_starts_and_the_job_never_looks_killed(busy_cpu, tmp_path):
    job, statuses = Job(tmp_path / "run", "export"), set()
    with ThreadPoolExecutor() as pool:
        attempts = [pool.submit(job.submit, {"export_dir": "out"}, tmp_path) for _ in range(4)]
        while not all(attempt.done() for attempt in attempts):
            statuses |= {state.status} if (state := job.state()) else set()
    job.ask("stop")
    job.ask("start")  # which does not take the stop back
    refusals = [str(attempt.exception()) for attempt in attempts if attempt.exception()]
    assert refusals == ["An export of run is already under way."] * 3 and statuses == {"queued"}
    eventually(lambda: job.state().status == "stopped")


def test_a_page_that_is_behind_does_not_resume_a_finished_run(sft_run):
    run = Workspace(sft_run.parent).run(sft_run.name)
    with pytest.raises(llmtune.UsageError, match="is finished"):
        run.resume(sft_run.parent)
    assert not run.job.state()


def test_resume_keeps_the_checkpoints_of_a_replacing_run_whose_data_has_changed(
    settings, train, chats, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(Job, "_start_runner", lambda *_: None)  # the job's command runs in this process
    data, job = shutil.copy(chats, tmp_path / "changing.jsonl"), Job(tmp_path / "run", "train")
    flags = {"dataset": data, "output_dir": job.run, "overwrite_output_dir": True}
    flags |= {"max_steps": 3, "save_steps": 1}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(3)], **flags)
    job.submit(json.loads(json.dumps(settings(**flags), default=str)), tmp_path)
    saved = {file: file.stat().st_mtime_ns for file in job.run.glob("checkpoint-*/*.safetensors")}
    data.write_text("\n".join(chats.read_text().splitlines()[1:]))

    monkeypatch.chdir(tmp_path)
    Workspace(tmp_path).run("run").resume(tmp_path)
    assert main(job.words(1)[2:]) != 0 and "--dataset has changed" in capsys.readouterr().err
    shutil.copy(chats, data)
    Workspace(tmp_path).run("run").resume(tmp_path)
    assert main(job.words(1)[2:]) == 0
    assert saved and all(file.stat().st_mtime_ns == stamp for file, stamp in saved.items())


def test_resume_goes_on_from_the_latest_checkpoint_of_a_run_that_began_from_another(
    settings, train, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(Job, "_start_runner", lambda *_: None)
    job, flags = Job(tmp_path / "run", "train"), {"max_steps": 4, "save_steps": 1}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(2)], output_dir=tmp_path / "first", **flags)
    flags |= {"output_dir": job.run, "resume_from_checkpoint": str(tmp_path / "first/checkpoint-1")}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(4)], **flags)
    job.submit(json.loads(json.dumps(settings(**flags), default=str)), tmp_path)
    capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    Workspace(tmp_path).run("run").resume(tmp_path)
    assert main(job.words(1)[2:]) == 0
    assert re.findall(r"step (\d)/4", capsys.readouterr().out) == ["4"]


def test_an_export_ends_on_a_repeated_sigterm_and_a_further_one_spares_its_cleanup(monkeypatch):
    steps = []

    def export(**_):
        try:
            with suppress(BaseException):  # as some libraries do while they are imported
                signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
            steps.append("exported")
        finally:
            signal.raise_signal(signal.SIGTERM)
            steps.append("cleaned up")

    monkeypatch.setattr(llmtune.api, "export", export)
    with pytest.raises(SystemExit):
        main(["export", "--export_dir", "out"])
    assert steps == ["cleaned up"]
