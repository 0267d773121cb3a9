import json
import os
import resource
import shutil

import pytest
import torch

from llmtune import UsageError
from mishaps import AtStep, Crash
from processes import as_flags, finish, start
from reference import curve, saved_weights
from tiny import CHATS, save_model, write_records

FLAGS = {"num_train_epochs": 4, "save_steps": 2}


@pytest.fixture
def again(train, tmp_path):
    """Runs once more in the folder of a run that crashed in step 5 of 8."""

    def run(callbacks=(), **changes):
        return train(callbacks, **{"output_dir": tmp_path / "run", **FLAGS} | changes)

    with pytest.raises(ConnectionAbortedError):
        run([Crash()])
    return run


def names(run):
    return sorted(path.name for path in run.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"learning_rate": 0.5}, "--learning_rate was 0.01, and is now 0.5"),
        ({"lora_rank": 4}, "--lora_rank was 8"),
        ({"seed": 1}, "--seed"),
        ({"stage": "pt", "dataset": [{"text": "a b c"}]}, "--stage"),
        ({"gradient_accumulation_steps": 2}, "had 4 examples, and now has 8"),
        ({"dataset": CHATS[::-1]}, "--dataset"),
        ({"template": "default"}, "--template"),
        ({"num_train_epochs": 5}, "(?s)--num_train_epochs.*add --resume_from_checkpoint"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_a_change_is_refused_by_name(change, named, again, tmp_path):
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    with pytest.raises(UsageError, match=named):
        again(**change)
    assert before == {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}


def test_models_and_data_may_move_but_not_change(again, train, tmp_path, chat_model):
    with pytest.raises(UsageError, match="--model_name_or_path has changed since"):
        other = shutil.copytree(chat_model, tmp_path / "other")
        shutil.copy(save_model(tmp_path / "new", initializer_range=0.1) / "model.safetensors", other)
        again(model_name_or_path=other)
    moved = {
        "model_name_or_path": shutil.copytree(chat_model, tmp_path / "moved"),
        "dataset": write_records(tmp_path / "moved.jsonl", CHATS),
        "output_dir": (tmp_path / "run").rename(tmp_path / "moved-run"),
    }
    resumed = again(**moved, seed=42, save_steps=1)
    assert names(resumed.output_dir) == [f"checkpoint-{step}" for step in (2, 4, 5, 6, 7, 8)]
    torch.testing.assert_close(saved_weights(resumed.output_dir), saved_weights(train(**FLAGS).output_dir))


def test_a_run_is_lengthened_when_asked(again, caplog):
    assert again(num_train_epochs=5, resume_from_checkpoint=True).steps == 10
    assert "From step 4 on: --num_train_epochs" in caplog.text


@pytest.mark.parametrize("file", ["optimizer.pt", "checkpoint.json", "adapter_model.safetensors"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 9)], ids=["missing", "short"])
def test_an_incomplete_checkpoint_is_skipped_aloud(file, damage, again, train, tmp_path, caplog):
    damage(tmp_path / "run" / "checkpoint-4" / file)
    with pytest.raises(UsageError, match=f"cannot use .*{file}"):
        again(resume_from_checkpoint=tmp_path / "run" / "checkpoint-4")
    assert curve(again().history) == curve(train(**FLAGS).history)
    assert f"Skipping the incomplete {tmp_path / 'run' / 'checkpoint-4'}" in caplog.text


def test_an_earlier_checkpoint_can_be_picked_and_its_successors_are_the_newest(again, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(ConnectionAbortedError):
        again([Crash(4)], resume_from_checkpoint=run / "checkpoint-2", save_steps=3, save_total_limit=1)
    assert names(run) == ["checkpoint-3"]


def test_a_finished_run_is_left_alone_but_can_be_continued_elsewhere(again, tmp_path):
    finished = again()
    start = {"resume_from_checkpoint": finished.output_dir / "checkpoint-4"}
    for flags in ({}, start):
        with pytest.raises(UsageError, match="is finished and is left as it is"):
            again(**flags)
    assert curve(again(output_dir=tmp_path / "new", **start).history) == curve(finished.history)
    assert names(tmp_path / "new") == ["checkpoint-6", "checkpoint-8"]


def test_overwriting_starts_again_unless_the_same_command_is_repeated(again):
    first_steps = []
    note = AtStep(1, lambda: first_steps.append(1))
    with pytest.raises(ConnectionAbortedError):
        again([note, Crash()], overwrite_output_dir=True)
    assert first_steps == [1]
    assert again([note], overwrite_output_dir=True).steps == 8 and first_steps == [1]


def test_checkpoints_that_cannot_be_resumed_are_not_replaced_unasked(train, tmp_path):
    flags = {"output_dir": tmp_path / "run", "save_only_model": True, **FLAGS}
    with pytest.raises(ConnectionAbortedError):
        train([Crash()], **flags)
    with pytest.raises(UsageError, match="which this command does not continue"):
        train(**flags)


@pytest.mark.parametrize("room", [1_000, 50_000], ids=["for no weights", "for no optimizer"])
def test_a_full_disk_leaves_the_last_checkpoint(room, again, train, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = AtStep(6, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1])))
    try:
        with pytest.raises(UsageError, match=r"(?s)Cannot write to .*Earlier checkpoints are intact"):
            again([fill], save_total_limit=1, disable_tqdm=True, logging_steps=100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names(tmp_path / "run") == ["checkpoint-2", "checkpoint-4"]
    torch.testing.assert_close(saved_weights(again().output_dir), saved_weights(train(**FLAGS).output_dir))


def test_pruning_keeps_the_best_and_the_newest(train):
    worst_is_best = {"metric_for_best_model": "loss", "greater_is_better": True, "eval_dataset": CHATS}
    result = train(save_total_limit=2, eval_steps=2, **worst_is_best, **FLAGS)
    assert names(result.output_dir) == ["checkpoint-2", "checkpoint-8"]


@pytest.mark.slow
def test_two_runs_cannot_write_to_one_directory(again, settings, tmp_path):
    flags = as_flags(settings(output_dir=tmp_path / "run", overwrite_output_dir=True))
    intruders = []
    assert again([AtStep(6, lambda: intruders.append(finish(start("-m", "llmtune", *flags))))]).steps == 8
    assert intruders[0].returncode == 2 and "Another run is writing" in intruders[0].stderr


def test_a_restarted_job_keeps_a_checkpoint_from_before_an_option_existed(train, tmp_path, caplog):
    flags = {
        "output_dir": tmp_path / "run",
        "overwrite_output_dir": True,
        "num_train_epochs": 3,
        "save_steps": 2,
    }
    with pytest.raises(ConnectionAbortedError):
        train([Crash()], **flags)
    for path in (tmp_path / "run").glob("checkpoint-*/checkpoint.json"):
        record = json.loads(path.read_bytes())
        del record["identity"]["predict_with_generate"], record["record_digest"]
        path.write_text(json.dumps(record))
    with caplog.at_level("INFO", "llmtune"):
        train(**flags)
    assert "Resuming from" in caplog.text
