import json
import statistics
from collections import defaultdict

import datasets
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

from llmtune import UsageError
from llmtune.apps.cli.main import main
from reference import assert_same, curve, load_plain, saved_weights
from tiny import CHATS, END, ROOT, make_tokenizer, save_model

PROMPTS = [{"prompt": row["messages"][:-1]} for row in CHATS[:3]]
SMALL = {"stage": "grpo", "num_generations": 4, "max_new_tokens": 6, "logging_steps": 1}


def high_ids(completion_ids, **_):
    return [statistics.fmean(ids) / 100 for ids in completion_ids]


def length(completion_ids, **_):
    return list(map(len, completion_ids))


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    """It often stops early, so that answers differ in length."""
    folder = save_model(tmp_path_factory.mktemp("terse"))
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data[make_tokenizer().convert_tokens_to_ids(END)] *= 8
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        (
            {"grpo_loss": "grpo", "grpo_kl_coef": 0.3, "scale_rewards": "batch", "micro_batch_tokens": 1},
            {"loss_type": "grpo", "beta": 0.3, "scale_rewards": "batch"},
        ),
        (
            {
                "grpo_loss": "dr_grpo",
                "grpo_kl_coef": 0.1,
                "grpo_epochs": 2,
                "grpo_clip": 0.02,
                "grpo_clip_high": 0.05,
            },
            {"loss_type": "dr_grpo", "beta": 0.1, "num_iterations": 2, "epsilon": 0.02, "epsilon_high": 0.05},
        ),
        (
            {
                "grpo_loss": "grpo",
                "grpo_epochs": 2,
                "grpo_clip": 0.01,
                "importance_sampling_level": "sequence",
            },
            {
                "loss_type": "grpo",
                "num_iterations": 2,
                "epsilon": 0.01,
                "importance_sampling_level": "sequence",
            },
        ),
    ],
    ids=["defaults", "by answer, with KL", "clipped", "gspo"],
)
def test_loss_and_gradients_equal_trls_on_the_same_samples(ours, theirs, train, terse, tmp_path):
    sampled, tokenizer = defaultdict(list), AutoTokenizer.from_pretrained(terse)

    def noted_length(prompts, completion_ids):
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            sampled[str(prompt)].append(ids)
        return length(completion_ids)

    def replay(prompts, trainer):
        starts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=False)
        answers = [sampled[str(prompt)].pop(0) for prompt in prompts]
        return {"prompt_ids": starts, "completion_ids": answers, "logprobs": None}

    shared = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.01, "max_steps": 4, "temperature": 0.8}
    shared |= {
        "reward_weights": [1.0, 0.25],
        "num_generations": 4,
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": True,
    }
    flags = {
        "model_name_or_path": terse,
        "dataset": PROMPTS,
        "finetuning_type": "full",
        "per_device_train_batch_size": 3,
    }
    result = train(**SMALL | shared | flags | ours, reward_function=[high_ids, noted_length])
    assert len({len(ids) for answers in sampled.values() for ids in answers}) > 2

    model = AutoModelForCausalLM.from_pretrained(terse)
    config = trl.GRPOConfig(
        tmp_path / "trl",
        per_device_train_batch_size=12,
        max_completion_length=6,
        activation_checkpointing=False,
        **shared | theirs,
    )
    data = datasets.Dataset.from_list(PROMPTS)
    peer = trl.GRPOTrainer(
        model, [high_ids, length], config, data, processing_class=tokenizer, rollout_func=replay
    )
    peer.train()
    for name in ("loss", "grad_norm"):
        assert curve(result.history, name) == pytest.approx(curve(peer.state.log_history, name), abs=1e-4)
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), atol=1e-6, rtol=0)
    assert (max(curve(result.history, "clip_fraction")) > 0) == ("grpo_clip" in ours)


@pytest.mark.parametrize("flags", [{}, {"quantization_bit": 4}], ids=str)
def test_the_reward_rises_and_the_run_exports(flags, train, export, tmp_path):
    def low_ids(completion_ids):
        return [statistics.fmean(token < 100 for token in ids) for ids in completion_ids]

    model = AutoModelForCausalLM.from_pretrained(folder := save_model(tmp_path / "model"))
    model.lm_head.weight.data[:100, :8] += 0.1  # the rewarded tokens are alike, as in a trained model
    model.save_pretrained(folder)
    sizes = {"num_generations": 8, "max_new_tokens": 3, "max_steps": 30, "grpo_kl_coef": 0.01}
    result = train(**SMALL | sizes | flags, model_name_or_path=folder, reward_function=low_ids)
    rewards, kl = curve(result.history, "reward"), curve(result.history, "kl")
    assert statistics.fmean(rewards[:3]) < 0.35 and statistics.fmean(rewards[-3:]) > 0.5
    assert kl[0] == pytest.approx(0, abs=1e-6) and kl[-1] > 0.1
    assert_same(load_plain(export(result)), result.model, atol=1e-3)


def test_a_group_reads_its_prompt_once_to_sample_and_once_to_train(train):
    flags, shapes = SMALL | {"dataset": CHATS[2:3], "reward_function": high_ids}, []
    prompt = len(
        make_tokenizer().apply_chat_template(
            PROMPTS[2]["prompt"], add_generation_prompt=True, return_dict=False
        )
    )
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: shapes.append(args[0].shape) if isinstance(module, torch.nn.Embedding) else None
    ):
        result = train(**flags)
    answers = 4 * result.history[0]["completion_length"]
    assert [shape for shape in shapes if shape.numel() >= prompt] == [(1, prompt), (1, prompt + answers)]


@pytest.mark.usefixtures("no_worker")
def test_several_sources_add_by_weight_and_run_again(train, sft_run, rm_run, export, tmp_path):
    (tmp_path / "rewards.py").write_text("def one(completions):\n    return [1] * len(completions)\n")
    sources = {"reward_model": f"{rm_run},{export(rm_run)}", "reward_function": f"{tmp_path}/rewards.py:one"}
    result = train(**SMALL, **sources, model_name_or_path=sft_run, reward_weights="2,-0.5,3")
    log = result.history[0]
    of_run, of_export, _ = (score for name, score in log.items() if name.startswith("rewards/"))
    assert of_run == pytest.approx(of_export, abs=1e-4) != 0
    assert log["reward"] == pytest.approx(1.5 * of_run + 3, abs=1e-3)
    assert main([str(result.output_dir / "llmtune.yaml"), f"--output_dir={tmp_path / 'again'}"]) == 0
    torch.testing.assert_close(saved_weights(tmp_path / "again"), saved_weights(result.output_dir))


def test_a_function_may_pass_on_an_answer(train):
    def every_other(completions):
        return [None, 4.0] * (len(completions) // 2)

    log = train(**SMALL, reward_function=[length, every_other], max_steps=1).history[0]
    assert (log["rewards/every_other/mean"], log["reward"]) == (4, log["completion_length"] + 2)


@pytest.mark.usefixtures("no_worker")
def test_check_foresees_a_whole_group(command, chat_model, chats):
    flags = {
        "model": chat_model,
        "dataset": chats,
        "reward_function": f"{ROOT}/tests/first_token.py:reward",
        "json": True,
    }
    one, more = (
        json.loads(
            command("check", **SMALL | flags | {"num_generations": count}, micro_batch_tokens=9999).out
        )
        for count in (2, 5)
    )
    assert more["largest_row_tokens"] - one["largest_row_tokens"] == len(CHATS) * 3 * 6


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ({"ref_model": "any"}, "--ref_model has no effect with --grpo_kl_coef 0"),
        ({"reward_weights": "1,2"}, "one number for each of: high_ids"),
        ({"num_generations": 1}, "--num_generations cannot be 1"),
        ({"ppo_epochs": 1}, "--ppo_epochs has no effect with --stage grpo"),
        ({"grpo_clip": 0.1}, "--grpo_clip has no effect with --grpo_epochs 1"),
    ],
    ids=str,
)
def test_mistakes(flags, error, train):
    with pytest.raises(UsageError, match=error):
        train(**SMALL | flags, reward_function=high_ids)


SGD = {
    "finetuning_type": "full",
    "optim": "sgd",
    "max_grad_norm": 0,
    "max_steps": 1,
    "train_sampling_strategy": "sequential",
}


def tied_but_for_the_first(prompts, completion_ids):
    is_first = [prompt == PROMPTS[0]["prompt"] for prompt in prompts]
    return [first * score for first, score in zip(is_first, high_ids(completion_ids), strict=True)]


def test_dropping_tied_groups_equals_training_without_their_prompts(train):
    flags = SMALL | SGD | {"reward_function": tied_but_for_the_first}
    dropped, undropped = (train(dataset=PROMPTS, drop_tied_groups=drops, **flags) for drops in (True, False))
    alone = train(dataset=PROMPTS[:1], **flags)
    torch.testing.assert_close(saved_weights(dropped.output_dir), saved_weights(alone.output_dir))
    assert curve(dropped.history, "grad_norm")[0] > 2 * curve(undropped.history, "grad_norm")[0] > 0
    assert curve(dropped.history, "reward") == curve(undropped.history, "reward")
    assert curve(dropped.history, "useful_groups") == pytest.approx([1 / 3])


def test_only_tied_groups_are_sampled_again_and_only_so_often(train):
    seen_prompts = []

    def reward(prompts, completion_ids):
        """The second prompt's group is tied at first, and the third's always."""
        places = [[record["prompt"] for record in PROMPTS].index(prompt) for prompt in prompts]
        seen_prompts.append((sorted(set(places)), completion_ids[-1]))
        return [
            score * (index < min(len(seen_prompts), 2))
            for index, score in zip(places, high_ids(completion_ids), strict=True)
        ]

    [log, *_] = train(dataset=PROMPTS, reward_function=reward, resample_tied_groups=3, **SMALL | SGD).history
    assert [places for places, _ in seen_prompts] == [[0, 1, 2], [1, 2], [2], [2]]
    assert len({tuple(ids) for _, ids in seen_prompts}) == 4
    assert (log["frac_reward_zero_std"], log["useful_groups"]) == pytest.approx((2 / 3, 2 / 3))


def test_a_step_whose_groups_are_all_dropped_changes_nothing(train):
    flags = SMALL | SGD | {"dataset": PROMPTS[1:], "drop_tied_groups": True}
    assert curve(train(reward_function=tied_but_for_the_first, **flags).history, "grad_norm") == [0]
