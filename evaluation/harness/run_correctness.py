"""Holds every stage's gradient against stock transformers in fp32, and then kills, resumes and exports a run.

A model with random weights has nearly the same loss whatever it computes, so the gradients are what tells.
llmtune's may be twice as far from fp32 as those of stock transformers in the same 16 bits.
"""

import json
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback

import llmtune
from harness import stock, synthetic
from harness.commands import write_records
from harness.device import DEVICE, HAS_GPU
from harness.job import LORA, new_output_dir, receive_job, write_result
from harness.reward import token_sum
from harness.shapes import SIZES
from harness.watch import Watch

_RECORDS, _LOSS_SCALE = 8, 1024  # the scale keeps fp16's gradients from vanishing
_KILLED = """
import json, os, signal, sys, llmtune
class Kill(llmtune.Callback):
    def on_log(self, logs):
        if logs["step"] == 3:
            os.kill(os.getpid(), signal.SIGKILL)
llmtune.train(callbacks=[Kill()], **json.loads(sys.argv[1]))
"""


class LastGradient(TrainerCallback):
    def on_pre_optimizer_step(self, *_: object, model, **__: object) -> None:
        self.value = lora_gradient(model)


def lora_gradient(model: torch.nn.Module) -> Tensor:
    weights = [weight for name, weight in sorted(model.named_parameters()) if "lora_" in name]
    return torch.cat([weight.grad.flatten().float() for weight in weights if weight.requires_grad])


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()


def load_stock(adapter: Path | None, dtype: torch.dtype = torch.float32, bits: int | None = None):
    options = {"dtype": dtype, "device_map": {"": DEVICE}, "use_kernels": False}
    if bits:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    model = AutoModelForCausalLM.from_pretrained(base, **options)
    return PeftModel.from_pretrained(model, adapter, is_trainable=True).train() if adapter else model


def make_adapter() -> Path:
    """Both factors are random, so that both get a gradient."""
    model = get_peft_model(load_stock(None), LoraConfig(task_type="CAUSAL_LM", **LORA))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.01)
    model.save_pretrained(folder / "adapter")
    return folder / "adapter"


def records_for(stage: str) -> list[dict]:
    return synthetic.make_rounds(stage, size, "small", _RECORDS)[0]


def settings(**flags: object) -> dict:
    folders = {"output_dir": new_output_dir(), "cache_dir": str(folder / "cache")}
    steps = {"per_device_train_batch_size": _RECORDS, "logging_steps": 1}
    start = {"model": str(base), "adapter_name_or_path": str(adapter)}
    return {**start, "bf16": not flags.get("fp16"), **steps, **folders} | flags


def compare(loss: Callable[[PeftModel], Iterator[Tensor]], **flags: object) -> dict:
    """Takes two steps with a learning rate of zero, and compares the second."""
    flags = settings(learning_rate=0, max_grad_norm=0, max_steps=2, save_strategy="no", **flags)
    gradient, watch = LastGradient(), Watch()
    history = watch.train(callbacks=[gradient], **flags).history
    references, half = [], torch.float16 if flags.get("fp16") else torch.bfloat16
    for dtype in (torch.float32, half):
        model, total = load_stock(flags["adapter_name_or_path"], dtype, flags.get("quantization_bit")), 0.0
        with torch.autocast(DEVICE.type, half, enabled=dtype == half):
            for part in loss(model):
                (part * _LOSS_SCALE).backward()
                total += part.item()
        references.append((total, lora_gradient(model) / _LOSS_SCALE))
    (exact_loss, exact), (_, rounded) = references
    result = {
        "loss": history[1].get("policy_loss", history[1]["loss"]),
        "stock_loss": exact_loss,
        "gradient_error": relative_error(gradient.value, exact),
        "stock_gradient_error": relative_error(rounded, exact),
    }
    if not abs(result["loss"] - exact_loss) <= 0.02 * max(abs(exact_loss), 1):
        watch.faults.append("The loss differs from that of stock transformers.")
    if not result["gradient_error"] <= 2 * result["stock_gradient_error"] < 1:
        watch.faults.append("The gradient differs from that of stock transformers.")
    return result | {"paths": watch.paths, "faults": watch.faults}


def pt() -> dict:
    """One document is one block."""
    record = records_for("sft")[-1]
    ids = synthetic.completion_ids(record)[0]
    text = [{"text": record["completion"][0]["content"]}]
    return compare(partial(stock.next_token, sequences=[(ids[:1], ids[1:])]), stage="pt", dataset=text)


def sft(**flags: object) -> dict:
    records = records_for("sft")
    sequences = [(synthetic.prompt_ids(record), *synthetic.completion_ids(record)) for record in records]
    return compare(partial(stock.next_token, sequences=sequences), dataset=records, **flags)


def rm() -> dict:
    """A new head is zero and passes no gradient on, so a first run trains one."""
    flags = {"stage": "rm", "dataset": records_for("rm")}
    start = llmtune.train(**settings(max_steps=1, learning_rate=1e-3, **flags)).output_dir
    head = load_file(start / "value_head.safetensors")["weight"][0].to(DEVICE)
    return compare(
        partial(stock.rm, records=flags["dataset"], head=head), adapter_name_or_path=str(start), **flags
    )


def dpo() -> dict:
    records = records_for("dpo")
    return compare(partial(stock.dpo, records=records), stage="dpo", dataset=records, pref_beta=stock.BETA)


def online(advantages: Callable[[list[dict]], list[list[float]]], **flags: object) -> dict:
    rollout = []

    def reward(prompts: list, completion_ids: list[list[int]]) -> list[float]:
        rewards = token_sum(completion_ids)
        columns = zip(prompts, completion_ids, rewards, strict=True)
        rollout[:] = [{"prompt": prompt, "ids": ids, "reward": score} for prompt, ids, score in columns]
        return rewards

    flags |= {"dataset": records_for("ppo"), "max_new_tokens": 24, "temperature": stock.TEMPERATURE}
    result = compare(
        lambda model: stock.policy_gradient(model, rollout, advantages(rollout)),
        reward_function=reward,
        **flags,
    )
    result["sampling_error"] = stock.sampling_error(load_stock(adapter), rollout)
    if not result["sampling_error"] < 4:
        result["faults"].append("The completions are not samples of the stock model.")
    return result


def adapter_weights(run: Path | str) -> Tensor:
    weights = load_file(Path(run, "adapter_model.safetensors"))
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def resume() -> dict:
    """A GPU adds gradients in no fixed order, so two unbroken runs differ a little as well."""
    data = write_records(folder / "chats.jsonl", records_for("sft"))
    flags = {"dataset": str(data), "per_device_train_batch_size": 2, "max_steps": 6, "save_steps": 2}
    broken = settings(**flags)
    killed = subprocess.run([sys.executable, "-c", _KILLED, json.dumps(broken)])
    assert killed.returncode == -signal.SIGKILL and Path(broken["output_dir"], "checkpoint-2").is_dir()
    commands = (broken, settings(**flags), settings(**flags))
    runs = [llmtune.train(**command).output_dir for command in commands]
    resumed, unbroken, again = (adapter_weights(run) - adapter_weights(adapter) for run in runs)
    result = {
        "update_error": relative_error(resumed, unbroken),
        "unbroken_update_error": relative_error(again, unbroken),
    }
    is_same = result["update_error"] <= 2 * result["unbroken_update_error"] < 0.2
    return result | {"faults": [] if is_same else ["The resumed run ends on other weights."]}


@torch.no_grad()
def logprobs_of(model: PeftModel, record: dict) -> Tensor:
    return stock.logprobs(model, synthetic.prompt_ids(record), *synthetic.completion_ids(record))


def export() -> dict:
    records = records_for("sft")
    run = llmtune.train(**settings(dataset=records, max_steps=2)).output_dir
    export_dir = llmtune.export(model=str(run), export_dir=f"{run}-export", export_device=DEVICE.type)
    exported = AutoModelForCausalLM.from_pretrained(export_dir, dtype=torch.float32, use_kernels=False)
    merged, tuned, untuned = (
        logprobs_of(model, records[0]) for model in (exported.to(DEVICE), load_stock(run), load_stock(None))
    )
    error = relative_error(merged - untuned, tuned - untuned)  # as a share of what the adapter changes
    return {"error": error, "faults": [] if error < 0.1 else ["The export's outputs are not the run's."]}


_PLAIN_PPO = {"ppo_buffer_size": 1, "ppo_epochs": 1, "ppo_score_norm": False, "missing_eos_penalty": 0}
CHECKS = {
    "sft": sft,
    "ppo": partial(online, stock.ppo_advantages, stage="ppo", ppo_value_coef=0, **_PLAIN_PPO),
    "pt": pt,
    "rm": rm,
    "dpo": dpo,
    "grpo": partial(online, stock.grpo_advantages, stage="grpo", num_generations=2),
    "sft in fp16": partial(sft, fp16=True) if HAS_GPU else lambda: {"skipped": "fp16 needs a GPU."},
    "sft in 4 bits": partial(sft, quantization_bit=4),
    "kill and resume": resume,
    "export": export,
}

job = receive_job()
folder, size = Path(job.folder), SIZES[job.options["size"]]
torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a new plan for each of stock's sequences
base = synthetic.save_model(Path(job.flags["model_name_or_path"]), size.models["small"])
adapter, results = make_adapter(), {}
for name, check in CHECKS.items():
    try:
        results[name] = check()
    except Exception as error:  # the other checks still run
        traceback.print_exc()
        results[name] = {"faults": [f"{type(error).__name__}: {error}"]}
    write_result(results)
