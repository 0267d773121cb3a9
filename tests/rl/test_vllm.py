"""Rollouts on a real vLLM server."""

import json
import os
import re
import shutil
import signal
import socket
import statistics
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import llmtune
import trained_by_heart
from llmtune import UsageError
from llmtune.core.servers import free_address, running
from llmtune.rl.losses import importance_weights
from llmtune.rl.vllm_launcher import TAKING_ALL_WEIGHTS, command_for, divide_gpus, environment
from mishaps import AtStep
from processes import as_flags, finish, run_jobs, start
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
starts_vllm = pytest.mark.skipif(not shutil.which("vllm"), reason="needs vllm")


def vowels(completions, **_):
    return [float(sum(map(text.count, "aeiou"))) for text in completions]


class Vllm:
    def __init__(self, model, log):
        self.model, self.address, self._log, self._stack = model, free_address(), log, ExitStack()

    def start(self, mode="processed_logprobs"):
        flags = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 2**30}
        flags |= {"max_model_len": 700, "enable_lora": True, "max_lora_rank": 16, "logprobs_mode": mode}
        command = command_for("vllm", self.model, flags | TAKING_ALL_WEIGHTS | self.address._asdict())
        with self._log.open("ab") as log:
            server = running(command, self.address, env=environment(), stdout=log, stderr=log)
            self.process = self._stack.enter_context(server)
        assert self.process.poll() is None, self._log.read_text()

    def signal(self, number):
        os.killpg(os.getpgid(self.process.pid), number)

    def stop(self):
        self._stack.close()

    def adapters(self):
        return self.address.request("/v1/models").json()["data"][1:]

    def is_sleeping(self):
        return self.address.request("/is_sleeping").json()["is_sleeping"]

    def restore(self):
        self.address.request("/wake_up", {}).raise_for_status()
        self.address.request("/collective_rpc", {"method": "reload_weights"}).raise_for_status()
        self.address.request("/update_weight_version", {"new_version": "default"}).raise_for_status()
        self.address.request("/reset_prefix_cache", {}).raise_for_status()
        for adapter in self.adapters():
            self.address.request("/v1/unload_lora_adapter", {"lora_name": adapter["id"]})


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


@pytest.fixture
def restored(vllm):
    yield
    vllm.restore()


def install_as_vllm(script, folder, monkeypatch):
    (program := folder / "vllm").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def relayed(flags, vllm, restored, tmp_path, monkeypatch):
    """Lets a run start its server at no cost. Returns the notes of each start, by process id."""
    (notes := tmp_path / "starts").mkdir()
    install_as_vllm(
        f'exec {sys.executable} {Path(__file__).parent}/vllm_relay.py "$@"', tmp_path, monkeypatch
    )
    monkeypatch.setenv("RELAY_NOTES", str(notes))
    monkeypatch.setenv("RELAY_PORT", str(vllm.address.port))
    del flags["vllm_server_url"]
    return lambda: {int(file.stem): json.loads(file.read_text()) for file in notes.iterdir()}


def gaps_of(run):
    history = json.loads((run / "trainer_state.json").read_text())["log_history"]
    return curve(history, "sampling_logp_difference")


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
def test_the_runs_own_server_sleeps_during_each_step_and_ends_with_the_run(train, flags, relayed, vllm):
    sleeping = []

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            sleeping.append(vllm.is_sleeping())

    result = train([Watch()], **flags, lora_rank=12, val_size=2, vllm_config={"max-num-seqs": 7})
    assert sleeping == [True] * 3 and max(gaps_of(result.output_dir)) < ROUNDING
    ((pid, notes),) = relayed().items()
    assert notes["words"][:2] == ["serve", str(vllm.model)] and notes["words"][-3] == "127.0.0.1"
    assert {"--max-lora-rank=16", "--max-model-len=508", "--max-num-seqs=7"} <= set(notes["words"])
    tokenizer = next(word for word in notes["words"] if word.startswith("--tokenizer="))
    assert not psutil.pid_exists(pid) and not Path(tokenizer.partition("=")[2]).parent.exists()


@real
def test_predict_decodes_as_the_native_engine_and_makes_pairs(relayed, vllm, tmp_path):
    native = {"model": vllm.model, "dataset": PROMPTS, "max_new_tokens": 60, "use_cpu": True, "bf16": False}
    native |= {"repetition_penalty": 3}
    flags = native | {"rollout_engine": "vllm", "cache_dir": tmp_path}
    greedy = llmtune.predict(**native)
    assert greedy != llmtune.predict(**native | {"repetition_penalty": 1})
    assert llmtune.predict(**flags, temperature=2, top_k=1) == greedy
    pairs = llmtune.predict(**flags, keep="pairs", reward_function=vowels)
    for pair in pairs:
        scores = vowels([pair.record[side][-1]["content"] for side in ("chosen", "rejected")])
        assert scores == [pair.chosen_score, pair.rejected_score] and scores[0] > scores[1]
    assert pairs and len(relayed()) == 2 and not any(map(psutil.pid_exists, relayed()))


@pytest.mark.matrix
@starts_vllm
def test_predict_starts_vllm_on_a_lora_run(train, tmp_path):
    run = train(model_name_or_path=save_model(tmp_path / "base", **SIZES))
    prompts = [{"prompt": f"{number} and so" * 12} for number in range(300)]  # more than vLLM takes at once
    flags = {"dataset": prompts, "max_new_tokens": 2, "use_cpu": True, "bf16": False}
    flags |= {"temperature": 2, "top_k": 1}  # which is greedy, but draws from each request's seed
    native = llmtune.predict(run, **flags)
    assert llmtune.predict(run, **flags, rollout_engine="vllm", cache_dir=tmp_path) == native
    assert native[:4] != llmtune.predict(tmp_path / "base", **flags, max_samples=4)


@real
def test_a_run_whose_own_server_dies_saves_at_once(train, flags, relayed):
    with pytest.raises(UsageError, match=r"(?s)has failed.*server-0-0\.log.*Step 2 is saved"):
        train([AtStep(2, lambda: os.kill(*relayed(), signal.SIGKILL))], **flags)


@real
@pytest.mark.parametrize(
    "method",
    [{"finetuning_type": "full"}, {"use_dora": True}, {"new_special_tokens": ["e"], "learning_rate": 3e-2}],
)
def test_the_server_follows_a_policy_that_is_more_than_a_lora(train, flags, relayed, method):
    gaps = gaps_of(train(**flags | method, val_size=2).output_dir)
    assert len(gaps) == 3 and max(gaps) < ROUNDING
    assert all("--load-format=dummy" in notes["words"] for notes in relayed().values())


@real
def test_the_users_server_takes_all_weights_and_is_then_no_base(train, flags, restored):
    """With overlap, the server must be exactly one step behind, as it is with an adapter."""
    full = flags | {"finetuning_type": "full", "overlap_rollouts": True, "max_new_tokens": 40}
    run = train(**full).output_dir
    first, second = gaps_of(run), gaps_of(train(**full).output_dir)
    assert first[0] < ROUNDING < first[1] and first == pytest.approx(second, abs=ROUNDING)
    assert not (run / ".vllm").exists()
    with pytest.raises(UsageError, match="has the weights that an earlier run sent it"):
        train(**flags)


@real
def test_a_server_that_loses_the_weights_stops_the_run(train, flags, vllm, restored):
    evaluates_first = {"finetuning_type": "full", "val_size": 2, "eval_strategy": "steps", "eval_steps": 1}

    class Restore(TrainerCallback):
        def on_evaluate(self, *_, **__):
            vllm.restore()

    with pytest.raises(UsageError, match=r"(?s)has lost the policy's weights.*Step 1 is saved"):
        train([Restore()], **flags | evaluates_first)


@real
def test_sharded_ranks_send_an_adapter_or_their_layers(settings, train, flags, relayed, vllm, tmp_path):
    """On two URLs, they train as one process does. Without any, they share one server of their own."""
    flags |= {"dataset": write_records(tmp_path / "asked.jsonl", PROMPTS * 4)}
    flags |= {"reward_function": f"{__file__}:vowels", "adam_epsilon": 1e-3}
    url, zero3, fsdp = vllm.address.url, {"deepspeed": "zero3"}, {"fsdp": True}
    unbroken = train(**flags, overlap_rollouts=True, vllm_server_url=url).output_dir
    flags |= {"per_device_train_batch_size": 2}
    on_urls = settings(**flags | zero3, overlap_rollouts=True, vllm_server_url=f"{url},{url}/v1")
    full, dora, tokens = {"finetuning_type": "full"}, {"use_dora": True}, {"new_special_tokens": ["e"]}
    methods = [zero3 | full, zero3 | dora, zero3 | tokens, fsdp | full, fsdp | dora | tokens]
    jobs = [settings(**flags | method | {"max_steps": 2}) for method in methods]
    done = run_jobs([on_urls, *jobs], tmp_path)
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(
        saved_weights(on_urls["output_dir"]), saved_weights(unbroken), atol=1e-4, rtol=1e-3
    )
    assert all(max(gaps_of(job["output_dir"])) < ROUNDING for job in jobs)
    assert len(starts := relayed()) == len(jobs) and not any(map(psutil.pid_exists, starts))
    assert not {"RANK", "MASTER_PORT", "TORCHELASTIC_RUN_ID"} & {*starts[min(starts)]["variables"]}


@pytest.mark.matrix
@starts_vllm
def test_each_machine_starts_its_own_server(settings, flags, relayed, tmp_path):
    flags |= {"dataset": write_records(tmp_path / "asked.jsonl", PROMPTS * 4)}
    job = settings(**flags | {"reward_function": f"{__file__}:vowels"})
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_address().port}"]
    nodes = [
        start(*torchrun, f"--node-rank={node}", "-m", "--", "llmtune", *as_flags(job)) for node in (0, 1)
    ]
    for done in list(map(finish, nodes)):
        assert done.returncode == 0, done.stderr
    assert len(relayed()) == 2 and max(gaps_of(job["output_dir"])) < ROUNDING


@pytest.mark.matrix
@starts_vllm
def test_vllm_starts_on_a_grown_vocabulary_and_ends_after_sigkill(settings, tmp_path):
    base = save_model(tmp_path / "base", initializer_range=0.05, tie_word_embeddings=True, **SIZES)
    flags = GRPO | {"model_name_or_path": base, "dataset": write_records(tmp_path / "asked.jsonl", PROMPTS)}
    flags |= {"rollout_engine": "vllm", "reward_function": f"{__file__}:vowels", "max_steps": 10_000}
    job = settings(**flags, new_special_tokens=",".join(f"<new{number}>" for number in range(70)))
    log, gaps = job["output_dir"] / "metrics.jsonl", []
    with start("-m", "llmtune", *as_flags(job)) as process:
        while len(gaps) < 4 and process.poll() is None:
            time.sleep(1)
            gaps = re.findall(
                r'"sampling_logp_difference": ?([^,}]+)', log.read_text() if log.exists() else ""
            )
        assert process.poll() is None, process.stderr.read()
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    _, alive = psutil.wait_procs(children, timeout=20)
    assert len(children) > 3 and all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    assert max(map(float, gaps)) < ROUNDING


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


def test_a_server_that_cannot_start_has_its_first_error_quoted(train, tmp_path, monkeypatch):
    script = "echo '(APIServer pid=7) WARNING 01-03 This can cause `OSError: Too many open files`.'; "
    script += "echo '(Worker) ValueError: No room.'; echo 'RuntimeError: See above.'; exit 1"
    install_as_vllm(script, tmp_path, monkeypatch)
    with pytest.raises(UsageError, match=r"before it was ready.\nValueError: No room.\nIts log is"):
        train(**GRPO, reward_function=vowels, rollout_engine="vllm")


def test_servers_get_the_training_gpus_or_the_last_ones():
    visible = ["7", "5", "3", "1", "0"]
    assert divide_gpus(visible, training=4, dedicated=0, size=2) == [["7", "5"], ["3", "1"]]
    assert divide_gpus(visible, training=2, dedicated=2, size=1) == [["1"], ["0"]]
    with pytest.raises(UsageError, match="needs 6 GPUs with those that train, and the run has 5"):
        divide_gpus(visible, training=4, dedicated=2, size=1)
    with pytest.raises(UsageError, match="size 2 must divide --vllm_gpus, which is 3"):
        divide_gpus(visible, training=2, dedicated=3, size=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout_engine": "native"}, "has no effect without --rollout_engine vllm"),
        ({"vllm_server_url": [], "overlap_rollouts": True}, "--overlap_rollouts needs --vllm_gpus"),
        ({"vllm_server_url": [], "vllm_config": {"host": "0.0.0.0"}}, "cannot have host"),
        ({"vllm_server_url": [], "vllm_gpus": 1}, "--vllm_gpus 1 needs 2 GPUs"),
        ({"vllm_gpus": 1}, "--vllm_gpus has no effect with --vllm_server_url"),
        ({"vllm_server_url": "server:8000"}, "must start with http://"),
        ({"finetuning_type": "prefix"}, "cannot go with --finetuning_type prefix"),
        ({"generation_batch_size": 2}, "--generation_batch_size has no effect with --rollout_engine vllm"),
        ({"overlap_rollouts": True, "tools": [rain]}, "--overlap_rollouts cannot go with --tools"),
    ],
)
def test_settings_that_cannot_work_are_refused(train, changes, message, tmp_path, monkeypatch):
    install_as_vllm("exit 1", tmp_path, monkeypatch)
    remote = {"rollout_engine": "vllm", "vllm_server_url": free_address().url, "vllm_server_timeout": 0.1}
    with pytest.raises(UsageError, match=message):
        train(**GRPO | remote | changes, reward_function=vowels)
