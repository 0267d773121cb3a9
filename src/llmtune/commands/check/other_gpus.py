"""Lets a run be planned on this machine for the GPUs of another."""

import math
from dataclasses import replace

import torch

from llmtune.core.config.options import Config
from llmtune.core.gpus import Gpus
from llmtune.distributed.precision import Precision
from llmtune.errors import UsageError
from llmtune.training.memory.deployment import GPUS_OF_A_NODE, Deployment, sharding_of
from llmtune.training.plan import Plan

_OF_THE_DEVICE = ("use_cpu", "bf16", "fp16", "tf32", "ddp_backend")


def for_training(gpus: Gpus, config: Config) -> Gpus:
    """Leaves out the GPUs of each node that are for vLLM alone."""
    count = gpus.count - config.vllm_gpus * math.ceil(gpus.count / GPUS_OF_A_NODE)
    if count < 1:
        raise UsageError(f"--vllm_gpus {config.vllm_gpus} leaves none of {gpus} for training.")
    return gpus._replace(count=count)


def as_run_here(config: Config, gpus: Gpus) -> Config:
    """Returns the settings for as many processes as GPUs, without those that this machine might refuse."""
    changes = {name: "cpu" for name, value in config if name.endswith("_model_device") and value}
    changes |= {"flash_attn": "auto"} if config.flash_attn == "fa2" else {}
    trainer = {name: value for name, value in config.trainer.items() if name not in _OF_THE_DEVICE}
    if trainer.get("use_liger_kernel"):  # it is the default on a GPU, and draws a warning elsewhere
        del trainer["use_liger_kernel"]
    return config.replace(**changes, trainer=trainer, num_processes=1 if config.device_map else gpus.count)


def deployment_on(gpus: Gpus, plan: Plan, config: Config) -> Deployment:
    """`config` has the settings as the user gave them. fp16 is traced as bf16, which takes the same bytes."""
    hardware = config.for_hardware()
    is_fp32 = hardware.bf16 is False and not (hardware.fp16 or hardware.pure_bf16)
    compute = torch.float32 if is_fp32 else torch.bfloat16
    master = compute if hardware.pure_bf16 or hardware.has_deepspeed else torch.float32
    return replace(
        Deployment.of(plan),
        device=torch.device("cuda"),
        capacity=gpus.gpu.capacity,
        host_capacity=math.inf,  # the findings say how much the run needs
        precision=Precision(compute, master),
        sharding=sharding_of(plan, gpus.count),
    )
