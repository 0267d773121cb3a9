"""Nothing is deleted until its replacement exists."""

import pytest

import llmtune
from llmtune import UsageError
from llmtune.runs.store.outcome import evaluations_of
from mishaps import Crash
from reference import assert_same, load_plain


def content(run):
    files = (path for path in run.rglob("*") if path.is_file() and path.name != ".llmtune.lock")
    return {path.relative_to(run): path.read_bytes() for path in files}


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_finished_run_outlives_a_replacement_that_saves_nothing(is_killed, train, monkeypatch):
    before = content(run := train().output_dir)
    with monkeypatch.context() as patch, pytest.raises(ConnectionAbortedError):
        if is_killed:  # and so cannot tidy up
            patch.setattr("llmtune.training.run.restore_replaced", lambda run: None)
        train([Crash(1)], output_dir=run, overwrite_output_dir=True, lora_rank=2)
    assert (content(run) == before) != is_killed
    with pytest.raises(UsageError, match="finished and is left as it is"):
        train(output_dir=run)
    assert content(run) == before


def test_it_goes_once_its_replacement_has_saved(train):
    flags = {"output_dir": train().output_dir, "overwrite_output_dir": True, "max_steps": 4, "save_steps": 1}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(2)], **flags)
    assert not {".replaced", "train_results.json"} & {path.name for path in flags["output_dir"].iterdir()}
    result = train([Crash(1)], **flags)
    assert_same(load_plain(result.output_dir), result.model)


def test_a_cancelled_run_keeps_its_newest_checkpoint_beside_the_best(train):
    class CancelAt5(llmtune.Callback):
        def on_log(self, logs):
            if logs["step"] == 5:
                raise llmtune.Cancel

    flags = {"val_size": 2, "eval_steps": 2, "max_steps": 8, "logging_steps": 1, "greater_is_better": True}
    run = train([CancelAt5()], save_total_limit=1, load_best_model_at_end=True, **flags).output_dir
    best, newest = sorted(path.name for path in run.glob("checkpoint-*"))
    assert best in ("checkpoint-2", "checkpoint-4") and newest == "checkpoint-5"


def test_an_evaluation_replaces_only_its_like(train, chats):
    run = train().output_dir
    for limit in (None, 2, None):
        llmtune.evaluate(run, dataset=chats, task="loss", max_samples=limit, bf16=False)
    counts = sorted(evaluation.count for evaluation in evaluations_of(run).values())
    assert len(counts) == len(list(run.glob("llmtune_eval/*.html"))) == 2 and counts[0] == 2 < counts[1]
