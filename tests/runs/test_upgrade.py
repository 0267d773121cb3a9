"""What earlier releases stored is read under today's names. Their real runs are among the promises."""

import json
import shutil

import pytest
import yaml

import llmtune
from llmtune.apps.ui.history import History
from llmtune.core.config.options import Config
from llmtune.core.upgrade.checkpoints import upgrade_record
from llmtune.runs.store import logs
from llmtune.runs.store.checkpoints import Checkpoint
from llmtune.training.checkpoint.resume import _compare
from tiny import CHATS, save_model, write_records


def stored_run(folder, logged, version=2, **settings):
    """Writes the logs of an unfinished run."""
    (folder / "llmtune.yaml").write_text(yaml.safe_dump({"format_version": version, **settings}))
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": [logged]}))
    write_records(folder / "metrics.jsonl", [{"status": "stopped", "step": 1, "max_steps": 2} | logged])
    return folder


@pytest.mark.parametrize(
    ("settings", "stored", "expected"),
    [
        ({"stage": "ppo"}, "drift vllm_gap", "approx_kl sampling_logp_difference"),
        ({"stage": "grpo"}, "tied_groups last_answer_length", "frac_reward_zero_std last_completion_length"),
        ({"eval_dataset": {"news": "a.json"}}, "eval_news_answer_length", "eval_news_completion_length"),
        ({}, "eval_in_memory_answer_length", "eval_in_memory_completion_length"),
        ({"stage": "ppo"}, "reward_1 rewards/a/mean", "rewards/a/mean"),
        ({"stage": "ppo", "version": 1}, "reward_1", "reward_1"),  # there is no other record of it
        # These are the user's names.
        ({"stage": "grpo"}, "drift rewards/answer_length/mean", "drift rewards/answer_length/mean"),
        ({"val_size": 1}, "eval_mean_answer_length", "eval_mean_answer_length"),
        ({"stage": "ppo", "version": 3}, "drift answer_length", "drift answer_length"),
    ],
)
def test_only_llmtunes_former_names_are_changed(settings, stored, expected, tmp_path):
    run = stored_run(tmp_path, dict.fromkeys(stored.split(), 0.5), **settings)
    assert logs.read_state(run).log_history == [dict.fromkeys(expected.split(), 0.5)]


def test_a_release_that_read_the_data_otherwise_is_named_and_its_run_resumes_on_request(tmp_path, caplog):
    record = {"format_version": 2, "step": 1, "has_optimizer": True, "overwrote": False}
    record |= {"identity": {"stage": "sft", "sharding": "whole", "dataset": ["old"]}}
    record |= {"progress": {"budget": 64, "objective": {}}}
    checkpoint = Checkpoint(path=tmp_path, **upgrade_record(record, stored_run(tmp_path, {}, stage="sft")))
    arguments = checkpoint, {"dataset": ["new"]}, Config.model_construct()
    with pytest.raises(llmtune.UsageError, match=r"(?s)An earlier release.*add --resume_from_checkpoint"):
        _compare(*arguments, is_requested=False)
    _compare(*arguments, is_requested=True)
    assert "From step 1 on: --dataset gives other examples" in caplog.text


def test_settings_logs_results_and_evaluations_are_read_under_todays_names(tmp_path):
    settings = {"ppo_max_drift": 2, "max_tokens_per_row": 64, "metric_for_best_model": "eval_answer_length"}
    run = stored_run(tmp_path, {"drift": 0.5, "eval_answer_length": 3.0}, stage="ppo", **settings)
    lengths = {"answer_length": 4.0}
    evaluation = {"task": "generation", "data": "a", "count": 1, "metrics": lengths, "base": lengths}
    (run / "llmtune_eval").mkdir()
    (run / "llmtune_eval/a.json").write_text(json.dumps(evaluation | {"intervals": {}, "flags": {}}))

    (summary,) = llmtune.list_runs(run)
    expected = {"target_kl": 2, "micro_batch_tokens": 64, "metric_for_best_model": "eval_completion_length"}
    assert expected.items() <= summary.settings.items() and "ppo_max_drift" not in summary.settings
    assert summary.metrics == {"eval_completion_length": 3}
    assert summary.evaluations == {"a": {"completion_length": 4}}
    assert {chart.title for chart in History(run / "metrics.jsonl").charts()} == {
        "approx kl",
        "eval completion length",
    }
    (run / "train_results.json").write_text(json.dumps({"last_answer_length": 5.0}))
    assert llmtune.list_runs(run)[0].metrics == {"last_completion_length": 5}


@pytest.mark.parametrize("flag", ["ppo_max_drift", "max_tokens_per_row"])
def test_a_former_flag_is_refused(flag, ppo):
    with pytest.raises(llmtune.UsageError, match=flag):
        ppo(**{flag: 64})


def test_a_run_without_a_first_model_notices_a_retrained_parent(train, evaluate, tmp_path, caplog):
    parent = train(max_steps=1).output_dir
    child = train(model_name_or_path=parent, finetuning_type="full", max_steps=1).output_dir
    expected = evaluate(child, "loss", CHATS, compare="base")["compared"]
    record = json.loads((child / "llmtune_digests.json").read_text())
    del record["first_model"]
    (child / "llmtune_digests.json").write_text(json.dumps(record))
    assert evaluate(child, "loss", CHATS, compare="base")["compared"]["metrics"] == expected["metrics"]

    other_base = save_model(tmp_path / "other", "qwen2")
    train(model_name_or_path=other_base, output_dir=parent, overwrite_output_dir=True, max_steps=1)
    with pytest.raises(llmtune.UsageError, match=f"began from {parent}, which has changed"):
        llmtune.evaluate(child, task="loss", dataset=CHATS, compare="base")
    shutil.rmtree(child / "checkpoint-1")
    evaluate(child, "loss", CHATS, compare="base")
    assert f"no checkpoint to show that {parent} is still the model" in caplog.text
