"""Rewards that were written for trl's command line, or for verl."""

import asyncio
import statistics

import pandas
import pytest
import trl.rewards
from transformers import TrainerState

from llmtune import UsageError
from llmtune.data.encoders.prompts import Prompt
from llmtune.data.examples import TokenSequence
from llmtune.generation.completion import Completion
from llmtune.rewards.function import RewardFunction
from llmtune.rewards.user_code.host import Host
from tiny import read_records

QUESTION = [{"role": "user", "content": "2+2?"}]
GRPO = {"stage": "grpo", "num_generations": 2, "max_new_tokens": 4, "max_steps": 1, "logging_steps": 1}
VERL_ROW = {"data_source": "sums", "prompt": QUESTION, "ability": "math", "extra_info": {"index": 7}}
VERL_ROW |= {"reward_model": {"style": "rule", "ground_truth": "4"}}
TEXTS = ["<think>Is it 4?</think>5", "No."]


def scores(function, columns=VERL_ROW, length=3):
    """The completions come from a template with reasoning, so their `text` is the answer alone."""
    prompt = Prompt(0, [TokenSequence.unlabelled([1])], QUESTION, None, False, columns)
    completions = [
        Completion(prompt, [5] * length, text.rpartition(">")[2], True, raw_text=text) for text in TEXTS
    ]
    return RewardFunction(function, Host([print]), None)(completions, TrainerState(), 0)


def test_trls_rewards_score_as_they_do_in_trl():
    chats = [[{"role": "assistant", "content": text}] for text in TEXTS]
    assert scores("trl.rewards.think_format_reward") == trl.rewards.think_format_reward(chats) == [1, 0]
    assert scores("trl.rewards.get_soft_overlong_punishment", length=1152) == [-0.5, -0.5]


def test_a_recipe_names_trls_rewards_and_modules_in_the_working_directory(train, tmp_path, monkeypatch):
    (tmp_path / "recipe_rewards.py").write_text("def three(completions, **_): return [3] * len(completions)")
    monkeypatch.chdir(tmp_path)
    functions = ["think_format_reward", "recipe_rewards.three", lambda completions: [0] * len(completions)]
    log = train(**GRPO, dataset=[{"prompt": QUESTION}], reward_funcs=functions).history[0]
    assert (log["rewards/think_format_reward/mean"], log["rewards/three/mean"]) == (0, 3)


@pytest.mark.parametrize(
    ("spec", "message"),
    [("trl.rewards.think_reward", "Did you mean think_format_reward"), ("absent.f", "cannot import absent")],
)
def test_a_wrong_import_path_is_refused(spec, message):
    with pytest.raises(UsageError, match=message):
        scores(spec)


def test_verls_function_gets_the_rows_of_its_parquet_file(train, tmp_path):
    pandas.DataFrame([VERL_ROW]).to_parquet(tmp_path / "train.parquet")
    calls = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        calls.append((data_source, ground_truth, extra_info))
        return {"score": len(calls), "acc": len(calls) == 1, "pred": solution_str}

    result = train(**GRPO, dataset=tmp_path / "train.parquet", reward_function=compute_score)
    assert calls == [("sums", "4", {"index": 7})] * 2
    assert (result.history[0]["reward"], result.history[0]["acc"]) == (statistics.fmean([1, 2]), 0.5)
    assert all(row["pred"] == row["answer"] for row in read_records(result.output_dir / "rollouts.jsonl"))


def test_each_form_of_verls_function_sees_the_reasoning_too():
    both_started = asyncio.Barrier(2)

    def short(solution_str, ground_truth, bonus=1):
        return bonus * (ground_truth in solution_str)

    async def waiting(solution_str, **others):
        await asyncio.wait_for(both_started.wait(), 5)
        return short(solution_str, others["ground_truth"])

    def batch(data_sources, solution_strs, ground_truths, extra_infos):
        return map(short, solution_strs, ground_truths)

    assert scores(short) == scores(waiting) == scores(batch) == [1, 0]
    with pytest.raises(UsageError, match="needs a column reward_model with a ground_truth"):
        scores(short, {"answer": "4"})
