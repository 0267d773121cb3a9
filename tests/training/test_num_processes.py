"""`--num_processes` starts its own processes, and then behaves as a single one does."""

import os
import signal
import sys
import threading
import time

import psutil
import pytest
import torch
from transformers import TrainerCallback

import llmtune
from llmtune import UsageError
from llmtune.training import launch
from processes import as_flags, finish, start
from reference import curve, saved_weights
from tiny import CHATS, make_model

TWO = {"num_processes": 2, "per_device_train_batch_size": 2}


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def start_training(flags):
    """Returns the command once it has logged a step, and every process that it has started."""
    command = start("-m", "llmtune", *as_flags(flags))
    assert any("step " in line and "/" in line for line in command.stdout), command.stderr.read()
    return command, psutil.Process(command.pid).children(recursive=True)


def assert_gone(processes):
    alive = processes
    for _ in range(100):
        if not (alive := [process for process in alive if is_running(process)]):
            return
        time.sleep(0.1)
    raise AssertionError([process.cmdline() for process in alive])


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_python_gets_the_result_and_its_callbacks_see_and_cancel_the_run(train, tmp_path):
    class Cancelling(llmtune.Callback):
        def __init__(self):
            self.steps, self.lock = [], threading.Lock()  # which cannot be copied

        def on_log(self, logs):
            self.steps.append(logs["step"])
            if logs["step"] == 3:
                raise llmtune.Cancel

    class Noting(TrainerCallback):
        def on_train_begin(self, args, *_, **__):
            (tmp_path / f"rank{args.process_index}").write_text(str(os.getpid()))

    flags = {"dataset": CHATS, "max_steps": 5, "logging_steps": 1, "optim": "sgd", "cache_dir": tmp_path}
    result = train([watcher := Cancelling(), Noting()], **flags, **TWO)
    alone = train([Cancelling()], **flags)
    assert (result.cancelled, result.steps, watcher.steps) == (True, 3, [1, 2, 3])
    assert curve(result.history) == pytest.approx(curve(alone.history), abs=1e-5)
    torch.testing.assert_close(saved_weights(result.output_dir), saved_weights(alone.output_dir))
    assert not any(psutil.pid_exists(int((tmp_path / f"rank{rank}").read_text())) for rank in (0, 1))


@pytest.mark.matrix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(number, settings, tmp_path):
    flags = settings(max_steps=10_000, logging_steps=1, cache_dir=tmp_path, **TWO)
    command, started = start_training(flags)
    command.send_signal(number)
    done = finish(command)
    assert done.returncode == 128 + number and "Traceback" not in done.stderr, done.stderr
    assert done.stdout.count("no step is lost") == 1 and list(flags["output_dir"].glob("checkpoint-*"))
    assert_gone(started)


@pytest.mark.matrix
def test_a_rank_that_is_killed_before_it_has_saved_is_no_clean_stop(settings, tmp_path):
    command, started = start_training(settings(max_steps=10_000, logging_steps=1, cache_dir=tmp_path, **TWO))
    rank = next(process for process in started if process.environ().get("RANK") == "1")
    rank.suspend()
    command.terminate()
    time.sleep(1)
    rank.kill()
    done = finish(command, seconds=60)
    assert done.returncode == 1 and "error: Rank 1 was killed" in done.stderr


@pytest.mark.matrix
def test_a_signal_before_training_is_a_clean_stop(train):
    class Signalling(llmtune.Callback):
        def on_status(self, status):
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit) as stop:
        train([Signalling()], dataset=CHATS, **TWO)
    assert stop.value.code == 128 + signal.SIGTERM


@pytest.mark.matrix
def test_a_mistake_is_printed_once_and_ends_with_2(settings):
    done = finish(start("-m", "llmtune", *as_flags(settings(dataset="absent.jsonl", **TWO))))
    assert done.returncode == 2
    assert done.stderr.count("absent.jsonl") == 1 and done.stderr.startswith("llmtune: error:")


@pytest.mark.matrix
@pytest.mark.parametrize("victim", ["parent", "rank"])
def test_nothing_outlives_a_kill(victim, settings, tmp_path):
    command, started = start_training(settings(max_steps=10_000, logging_steps=1, cache_dir=tmp_path, **TWO))
    rank = next(process for process in started if process.environ().get("RANK") == "1")
    (command if victim == "parent" else rank).kill()
    done = finish(command, seconds=60)
    assert_gone(started)
    if victim == "rank":
        assert done.returncode == 1 and "SIGKILL" in done.stderr and "error: Rank 1 was killed" in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"num_processes": 0}, "--num_processes"),
        ({"num_processes": 2, "model_name_or_path": make_model()}, "a model in memory"),
        ({"num_processes": 2, "dataset": (record for record in CHATS)}, "cannot pickle 'generator'"),
    ],
)
def test_what_cannot_be_launched_is_refused(flags, message, train):
    with pytest.raises(UsageError, match=message):
        train(**flags)


def test_a_launcher_and_the_gpus_must_match_the_flag(train, monkeypatch):
    for name, value in {"LOCAL_RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match="is 2, and the launcher has started 4"):
        train(num_processes=2)
    monkeypatch.setattr(launch, "runs_on_cpu", lambda _: False)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    with pytest.raises(UsageError, match="there are only 2"):
        train(num_processes=4)


def test_check_plans_for_the_processes_and_unused_gpus_are_named(settings, monkeypatch, caplog):
    monkeypatch.setattr(launch, "runs_on_cpu", lambda _: False)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 8)
    assert llmtune.check(**settings(per_device_train_batch_size=1, num_processes=8)).steps == 1
    assert "GPUs" not in caplog.text
    assert llmtune.check(**settings(per_device_train_batch_size=1)).steps == len(CHATS)
    assert "Using one of 8 GPUs. To use them all, add --num_processes 8." in caplog.text
