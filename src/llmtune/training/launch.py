"""Settles how the job is spread over processes and devices, before anything is read."""

import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import transformers
from accelerate.utils import parse_flag_from_env
from transformers import TrainingArguments

from llmtune.core.config.options import Config
from llmtune.core.config.rules import check_engine
from llmtune.core.config.trainer_flags import flag_types
from llmtune.distributed.deepspeed_config import with_deepspeed
from llmtune.distributed.fsdp_config import asks_for_offload, layout_of, take_launcher_settings, with_fsdp
from llmtune.distributed.mesh import mesh
from llmtune.distributed.precision import choose_precision, runs_on_cpu
from llmtune.errors import UsageError
from llmtune.models.kernels import liger
from llmtune.models.placement import Placement
from llmtune.training.arguments import build_arguments, choose_compiler, resolve_flags
from llmtune.training.stage import Stage

logger = logging.getLogger(__name__)

_SWITCH = re.compile(
    r"^(ACCELERATE|FSDP)_|^DS_ACCELERATOR$|_DETERMINISTIC$|_LAUNCH_BLOCKING$|^CUBLAS_WORKSPACE"
)


@dataclass(frozen=True)
class Launch:
    config: Config
    flags: dict[str, Any]  # of `TrainingArguments`, as they are saved with the run
    args: TrainingArguments
    placement: Placement
    began: float  # before any rank went on, as a Unix time
    dry: bool

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Launch":
        """Builds the arguments again, because they copy some values into DeepSpeed's settings."""
        flags = {name: value for name, value in defaults.items() if name in flag_types()} | self.flags
        as_read = {name: value for name, value in self.config.trainer.items() if name == "deepspeed"}
        return replace(self, flags=flags, args=build_arguments(self.config, flags | as_read, self.dry))

    def saving_on_each_node(self, is_on: bool) -> "Launch":
        if is_on == self.args.save_on_each_node:
            return self
        return replace(self, flags=self.flags | {"save_on_each_node": is_on}).with_defaults({})

    def starting_over(self) -> "Launch":
        trainer = self.config.trainer | {"resume_from_checkpoint": False}
        return replace(self, config=self.config.replace(trainer=trainer))

    @property
    def processes(self) -> int:
        """Counts the processes that the run has, or that a dry one would start."""
        return self.config.num_processes or mesh.size

    @property
    def zero(self) -> dict[str, Any]:
        return self.config.trainer.get("deepspeed", {}).get("zero_optimization", {})

    @property
    def sharding(self) -> str | None:
        """Names the engine, if it divides the optimizer's state among the processes."""
        if self.zero:
            return f"DeepSpeed ZeRO-{self.zero['stage']}"
        return "FSDP" if self.config.trainer.get("fsdp") else None

    @property
    def may_lower_budget(self) -> bool:
        """Tells whether a step that runs out of memory is retried, which a sharded rank cannot do alone."""
        by_default = self.args.device.type == "cuda" and not (self.args.deepspeed or self.args.fsdp)
        return self.flags.get("auto_find_batch_size", by_default and self.config.sequence_parallel_size == 1)

    def offloads(self, part: str) -> bool:
        return (self.zero.get(f"offload_{part}") or {}).get("device", "none") != "none"

    def __str__(self) -> str:
        args, precision = self.args, self.placement.precision
        engine = self.sharding or ("DDP" if self.processes > 1 else "")
        engine += "".join(f", {part} offload" for part in ("optimizer", "param") if self.offloads(part))
        if (ways := self.config.sequence_parallel_size) > 1:
            engine += f", sequences split {ways} ways"
        if (fsdp := self.placement.fsdp) and fsdp.replicas > 1:
            engine += f", replicated on {fsdp.replicas} nodes"
        master = " with fp32 master weights" if self.zero and precision.compute != torch.float32 else ""
        hardware = f"{self.processes} x {args.device.type}, {precision}{master}"
        return f"{hardware}; {engine}" if engine else hardware


@contextmanager
def launching(stage: type[Stage], config: Config, dry: bool = False) -> Iterator[Launch]:
    """Joins the other processes. A `dry` launch checks the same settings, but starts no engine.

    transformers and accelerate pass their settings on in the environment, which is restored afterwards.
    """

    def switches() -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if _SWITCH.search(name)}

    before, verbosity = switches(), transformers.logging.get_verbosity()
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        yield _launch(stage, config, dry)
    finally:
        for name in switches():
            del os.environ[name]
        os.environ.update(before)
        transformers.logging.set_verbosity(verbosity)
        if config.trainer.get("full_determinism"):
            torch.use_deterministic_algorithms(was_deterministic)


def _launch(stage: type[Stage], config: Config, dry: bool) -> Launch:
    began, deepspeed_file = time.time(), config.trainer.get("deepspeed")
    on_cpu = runs_on_cpu(config.for_hardware())
    config = config.replace(
        trainer=with_deepspeed(_with_launcher_flags(config.trainer), on_cpu, config.num_processes)
    )
    check_engine(config)
    stage.check_settings(config)
    config = config.replace(trainer=with_fsdp(config.trainer))
    hardware = config.for_hardware()
    precision = choose_precision(hardware)
    flags = resolve_flags(config, stage, precision)
    gpus = 0 if on_cpu else torch.accelerator.device_count()
    _check_process_count(config, gpus)
    if not dry:
        _join(config.trainer, on_cpu)
    args = build_arguments(config, flags, dry)
    if not dry:
        mesh.begin_launch()
    mesh.linger_at_exit()
    if (
        (free := gpus - config.vllm_gpus) > 1
        and mesh.size == 1
        and not (config.device_map or config.num_processes)
    ):
        logger.warning("Using one of %d GPUs. To use them all, add --num_processes %d.", free, free)
    transformers.logging.set_verbosity(args.get_process_log_level())

    if hardware.use_liger_kernel and not liger.runs_on(args.device):
        logger.warning("Liger's kernels need a CUDA GPU, so llmtune's own fused layers run instead.")
    if (compiler := choose_compiler(flags)) and hardware.device_map:
        raise UsageError("--torch_compile cannot go with --device_map, whose hooks replace the layers' code.")
    zero3 = (
        args.hf_deepspeed_config.config if args.deepspeed and args.hf_deepspeed_config.is_zero3() else None
    )
    fsdp = layout_of(config.trainer, args.device, precision.compute)
    placement = Placement.of(hardware, args.device, precision)
    placement = replace(placement, zero3=zero3, fsdp=fsdp, compiler=compiler)
    flags |= {"deepspeed": deepspeed_file} if isinstance(deepspeed_file, str) else {}
    return Launch(config, flags, args, placement, began, dry)


def _check_process_count(config: Config, gpus: int) -> None:
    if not (count := config.num_processes):
        return
    if count > 1 and config.device_map:
        raise UsageError("--device_map spreads one process over the GPUs. Remove it or --num_processes.")
    if "LOCAL_RANK" not in os.environ:
        return
    if count != (started := int(os.environ["WORLD_SIZE"])):
        raise UsageError(f"--num_processes is {count}, and the launcher has started {started}. Remove it.")
    if 0 < gpus < mesh.local_size:
        raise UsageError(f"--num_processes {count} needs a GPU for each process, and there are only {gpus}.")


def _with_launcher_flags(user_flags: dict[str, Any]) -> dict[str, Any]:
    """Adds the flags that `accelerate launch` passes in the environment."""
    flags, mixed = dict(user_flags), os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if mixed != "no" and (mixed not in ("bf16", "fp16") or not flags.setdefault(mixed, True)):
        raise UsageError(
            f"accelerate's mixed_precision {mixed} cannot be used here. Launch with it set to no."
        )
    if (steps := os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "")).isdecimal() and int(steps) > 1:
        flags.setdefault("gradient_accumulation_steps", int(steps))
    if parse_flag_from_env("ACCELERATE_USE_FSDP"):
        flags.setdefault("fsdp", True)
        flags.setdefault("fsdp_config", take_launcher_settings())
    return flags


def _join(flags: dict[str, Any], on_cpu: bool) -> None:
    """Joins the process group on CPUs, where `TrainingArguments` would omit DeepSpeed and the time limit."""
    is_launched = "LOCAL_RANK" in os.environ
    for engine in ("deepspeed", "fsdp"):
        if flags.get(engine) and not is_launched:
            raise UsageError(f"--{engine} needs a launcher, even for one process. Add --num_processes.")
    timeout = timedelta(seconds=flags.get("ddp_timeout", TrainingArguments.ddp_timeout))
    if asks_for_offload(flags) and not on_cpu and not torch.distributed.is_initialized():
        # The shards are then in host memory, which NCCL alone cannot gather or take a norm of.
        torch.distributed.init_process_group("cpu:gloo,cuda:nccl", timeout=timeout)
    if not (on_cpu and is_launched):
        return
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(flags.get("ddp_backend") or "gloo", timeout=timeout)
    if flags.get("deepspeed"):
        import deepspeed

        # It would compile this shortcut for gloo at every first launch, and fail without a compiler.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False, verbose=False)
