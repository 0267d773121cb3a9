"""Rollouts on a real vLLM server."""

import os
import signal
import socket
import statistics
import threading
from contextlib import ExitStack

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import llmtune
import trained_by_heart
from llmtune import UsageError
from llmtune.core.servers import free_address, running
from llmtune.rl.losses import importance_weights
from mishaps import AtStep
from reference import curve, saved_weights
from tiny import make_tokenizer, save_model, write_records
from trained_by_heart import CALLS, rain

SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}  # that vLLM has kernels for
PROMPTS = [{"prompt": text} for text in ("Tell me", "What now?", "Why so", "And then")]
GRPO = {
    **{"stage": "grpo", "num_generations": 4, "max_new_tokens": 8, "temperature": 1.5, "cutoff_len": 500},
    **{"dataset": PROMPTS * 8, "max_steps": 3, "learning_rate": 3e-3, "logging_steps": 1},
}
ROUNDING = 1e-3
real = pytest.mark.servers("vllm")


def vowels(completions, **_):
    return [float(sum(map(text.count, "aeiou"))) for text in completions]


class Vllm:
    def __init__(self, model, log):
        self.model, self.address, self._log, self._stack = model, free_address(), log, ExitStack()

    def start(self, mode="processed_logprobs"):
        flags = [
            "--dtype=float32",
            "--enforce-eager",
            "--max-model-len=700",
            "--enable-lora",
            "--max-lora-rank=16",
        ]
        flags += ["--logprobs-mode", mode, "--host", self.address.host, "--port", str(self.address.port)]
        variables = {
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_NO_USAGE_STATS": "1",
        }
        with self._log.open("ab") as log:
            command = ["vllm", "serve", str(self.model), *flags]
            server = running(command, self.address, env=os.environ | variables, stdout=log, stderr=log)
            self.process = self._stack.enter_context(server)
        assert self.process.poll() is None, self._log.read_text()

    def signal(self, number):
        os.killpg(os.getpgid(self.process.pid), number)

    def stop(self):
        self._stack.close()

    def adapters(self):
        return self.address.request("/v1/models").json()["data"][1:]


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    run = trained_by_heart.train(save_model(folder / "base", initializer_range=0.05, **SIZES), folder)
    llmtune.export(model=run, export_dir=folder / "router-export")
    server = Vllm(folder / "router-export", folder / "log")
    try:
        server.start()
        yield server
    finally:
        server.stop()


@pytest.fixture
def flags(vllm):
    remote = {"rollout_engine": "vllm", "vllm_server_url": vllm.address.url}
    return GRPO | remote | {"model_name_or_path": vllm.model, "reward_function": vowels}


@pytest.fixture(params=["grpo", "ppo"])
def either(request, flags):
    if request.param == "grpo":
        return flags
    del flags["num_generations"]
    flags |= {"stage": "ppo", "ppo_buffer_size": 1, "ppo_epochs": 1, "per_device_train_batch_size": 16}
    return flags | {"ppo_kl_coef": 0, "missing_eos_penalty": 0}


@real
def test_the_reward_rises_and_the_server_follows_the_policy(train, either, vllm):
    result = train(**either | {"max_steps": 40, "val_size": 2})
    rewards = curve(result.history, "reward")
    assert statistics.fmean(rewards[-4:]) > 1.5 * statistics.fmean(rewards[:4])
    assert (
        max(curve(result.history, "sampling_logp_difference")) < ROUNDING
        and result.metrics["eval_reward"] > rewards[0]
    )
    assert not vllm.adapters() and not (result.output_dir / ".vllm").exists()


@real
def test_overlapped_rollouts_come_from_the_weights_of_the_step_before(train, flags, vllm):
    """Stock peft scores each rollout under two checkpoints, which gives the gap that must be logged."""
    seen = []

    def reward(prompts, completions, completion_ids, **_):
        seen.append(list(zip(prompts, completion_ids, strict=True)))
        return vowels(completions)

    changes = {"overlap_rollouts": True, "max_steps": 4, "save_steps": 1, "save_total_limit": 9}
    result = train(**flags | changes | {"reward_function": reward})
    tokenizer = AutoTokenizer.from_pretrained(result.output_dir)

    def logprobs(step, rollout):
        model = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(vllm.model), result.output_dir / f"checkpoint-{step}"
        )
        for prompt, ids in rollout:
            messages = [{"role": "user", "content": prompt}]
            start = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            logits = model(torch.tensor([start + ids])).logits[0, -len(ids) - 1 : -1]
            yield (logits / GRPO["temperature"]).log_softmax(1)[range(len(ids)), ids]

    gaps = curve(result.history, "sampling_logp_difference")
    for step in (2, 3):
        current, stale = (torch.cat([*logprobs(version, seen[step - 4])]) for version in (step, step - 1))
        assert gaps[step] == pytest.approx((current - stale).abs().mean().item(), rel=0.01)
    assert gaps[0] < ROUNDING < gaps[1]


@real
def test_the_loss_is_weighted_where_the_server_is_behind(train, either):
    low, high = (
        train(**either, overlap_rollouts=True, vllm_importance_sampling_cap=cap).history for cap in (1, 100)
    )
    assert low[1]["sampling_logp_difference"] == pytest.approx(high[1]["sampling_logp_difference"], rel=1e-2)
    assert low[1]["vllm_truncated"] > high[1]["vllm_truncated"] == 0
    assert low[1]["loss"] != pytest.approx(high[1]["loss"], abs=1e-3)


@real
def test_an_earlier_adapter_is_sent_with_the_new_one(train, flags):
    earlier = train(**flags).output_dir
    history = train(**flags | {"model_name_or_path": earlier, "create_new_adapter": True}).history
    assert max(curve(history, "sampling_logp_difference")) < ROUNDING


@real
def test_episodes_keep_the_servers_log_probabilities_of_every_turn(train, flags):
    flags |= {"dataset": [{"prompt": CALLS[0]["messages"][:1]}], "tools": [rain], "temperature": 0.2}
    flags |= {"reward_function": lambda completions, **_: [1.0] * len(completions), "max_new_tokens": 200}
    log = train(**flags | {"max_steps": 1, "num_generations": 16}).history[0]
    assert log["turns"] > 1 and log["sampling_logp_difference"] < ROUNDING


@real
def test_two_sharded_ranks_on_two_urls_train_as_one_process(train, launch, flags, vllm, tmp_path):
    flags |= {"dataset": write_records(tmp_path / "asked.jsonl", PROMPTS * 4), "overlap_rollouts": True}
    flags |= {"reward_function": f"{__file__}:vowels", "adam_epsilon": 1e-3}
    unbroken = train(**flags).output_dir
    flags |= {
        "vllm_server_url": f"{vllm.address.url},{vllm.address.url}/v1",
        "per_device_train_batch_size": 2,
    }
    run = launch(**flags, deepspeed="zero3")
    torch.testing.assert_close(saved_weights(run), saved_weights(unbroken), atol=1e-4, rtol=1e-3)


@real
def test_a_server_that_does_not_fit_is_refused(train, flags, tmp_path):
    other = save_model(tmp_path / "other", **SIZES)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["upon"])
    retokenized = save_model(tmp_path / "retokenized", **SIZES, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(retokenized)
    for changes, message in [
        ({"model_name_or_path": other}, "has another model: its log-probabilities differ"),
        ({"model_name_or_path": retokenized}, "which has another tokenizer"),
        ({"cutoff_len": 693}, "takes 700 tokens, and a prompt with its completion may have 701"),
        ({"lora_rank": 32}, "(?s)does not load the adapter.*max_lora_rank 16"),
        ({"lora_config": {"bias": "none", "init_lora_weights": "pissa"}}, "this run changes the base"),
    ]:
        with pytest.raises(UsageError, match=message):
            train(**flags | changes)


@real
def test_a_server_that_hangs_has_the_run_save_and_it_continues(settings, flags, vllm):
    flags = settings(**flags, vllm_server_timeout=3)
    try:
        with pytest.raises(UsageError, match=r"(?s)has been unavailable for 3 s.*Step 2 is saved"):
            llmtune.train(callbacks=[AtStep(2, lambda: vllm.signal(signal.SIGSTOP))], **flags)
    finally:
        vllm.signal(signal.SIGCONT)
    steps = []
    llmtune.train(
        callbacks=[AtStep(step, lambda step=step: steps.append(step)) for step in (1, 2, 3)], **flags
    )
    assert steps == [3]


@real
def test_a_server_that_restarts_is_sent_the_adapter_again(train, flags, vllm, caplog):
    """The server comes back without --logprobs-mode, so this test is the last to use it."""
    restart = threading.Thread(target=vllm.start, args=["raw_logprobs"])

    def kill():
        vllm.signal(signal.SIGKILL)
        vllm.stop()
        restart.start()

    history = train([AtStep(2, kill)], **flags | {"temperature": 1}).history
    restart.join()
    assert len(gaps := curve(history, "sampling_logp_difference")) == 3 and max(gaps) < ROUNDING
    assert "is unavailable" in caplog.text
    with pytest.raises(UsageError, match="Start it with --logprobs-mode processed_logprobs"):
        train(**flags)


def test_importance_weights_make_the_servers_samples_stand_for_the_policys():
    policy, server, payoff = torch.tensor([[0.5, 0.3, 0.2], [0.2, 0.2, 0.6], [1.0, -2.0, 4.0]])
    weights, _ = importance_weights(policy.log(), server.log(), cap=3)
    torch.testing.assert_close(server @ (weights * payoff), policy @ payoff)
    weights, sums = importance_weights(policy.log(), server.log(), cap=2)
    assert weights.tolist() == pytest.approx([2, 1.5, 1 / 3]) and sums["vllm_truncated"] == 1


def test_a_server_that_is_down_is_named_without_its_login(train):
    with socket.socket() as closed:  # it is bound, and does not listen
        closed.bind(("127.0.0.1", 0))
        url = f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(UsageError, match=r"has been unavailable for 0\.1 s") as caught:
            train(
                **GRPO,
                reward_function=vowels,
                rollout_engine="vllm",
                vllm_server_url=url,
                vllm_server_timeout=0.1,
            )
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout_engine": "native"}, "has no effect without --rollout_engine vllm"),
        ({"vllm_server_url": []}, "needs --vllm_server_url"),
        ({"vllm_server_url": "server:8000"}, "must start with http://"),
        ({"finetuning_type": "full"}, "cannot go with --finetuning_type full"),
        ({"use_dora": True}, "--use_dora cannot go with --rollout_engine vllm"),
        ({"generation_batch_size": 2}, "--generation_batch_size has no effect with --rollout_engine vllm"),
        ({"overlap_rollouts": True, "tools": [rain]}, "--overlap_rollouts cannot go with --tools"),
    ],
)
def test_settings_that_cannot_work_are_refused(train, changes, message):
    remote = {"rollout_engine": "vllm", "vllm_server_url": free_address().url, "vllm_server_timeout": 0.1}
    with pytest.raises(UsageError, match=message):
        train(**GRPO | remote | changes, reward_function=vowels)
