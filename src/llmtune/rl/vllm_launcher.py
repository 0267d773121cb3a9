"""Starts a run's own vLLM servers. Each machine has its own, which its first rank starts and commands."""

import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils.memory import clear_device_cache
from peft import PeftModel

from llmtune.core import atomic, processes, servers
from llmtune.core.config.options import Config
from llmtune.core.file_names import SENT_ADAPTERS
from llmtune.distributed.mesh import mesh
from llmtune.distributed.precision import runs_on_cpu
from llmtune.errors import RolloutError, UsageError
from llmtune.generation import vllm_plugin
from llmtune.generation.vllm_server import first_error_in
from llmtune.models.auxiliary import Policy
from llmtune.models.loading.locations import need_file
from llmtune.models.merged_layers import MergedLayers
from llmtune.models.placement import Placement
from llmtune.rewards.user_code.time_limit import TimeLimit
from llmtune.training.memory.deployment import Deployment
from llmtune.training.memory.state import VLLM_SPARE_SHARE, state_of
from llmtune.training.memory.weightless import trained_model
from llmtune.training.plan import Plan

logger = logging.getLogger(__name__)

_VARIABLES = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for the endpoints that sleep and take weights
    "VLLM_HOST_IP": servers.LOOPBACK,  # between its own processes
    "VLLM_NO_USAGE_STATS": "1",
}
TAKING_ALL_WEIGHTS = {
    "worker_extension_cls": "llmtune_weights.Extension",
    "weight_transfer_config": {"backend": "llmtune"},
}
_SAMPLING = {"logprobs_mode": "processed_logprobs", "generation_config": "vllm"}
_RESERVED = {*_SAMPLING, *TAKING_ALL_WEIGHTS, "host", "port", "uds", "max_model_len", "tensor_parallel_size"}
# With these, vLLM's processes would join the trainer's rendezvous.
_OF_LAUNCHER = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM has kernels for
_CPU_CACHE_BYTES = 2**30


class Machine(NamedTuple):
    """Holds what the ranks of one machine know of its servers."""

    logs: dict[str, Path]  # by each server's URL
    scratch: Path  # which the weights go through


class VllmLauncher:
    """Building one refuses what cannot start. Nothing starts before the weights are loaded."""

    def __init__(self, config: Any) -> None:
        self._config, self._stack = config, ExitStack()
        self._overrides = read_overrides(config.vllm_config)
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0)) if mesh.size > 1 else 0
        self._first_rank = mesh.rank - self.local_rank
        self.local_size = mesh.gather(lambda: self._first_rank).count(self._first_rank)
        # A check starts no processes, and may be about another machine. `start` refuses the same.
        if not runs_on_cpu(config.for_hardware()) and (mesh.size > 1 or not config.num_processes):
            mesh.gather(find_program)
            mesh.gather(lambda: self._gpus(torch.cuda.device_count()))

    def _gpus(self, count: int) -> list[list[str]]:
        """Returns each server's GPUs on this machine. Without any, one server runs on the CPU."""
        config = self._config
        if not (count or config.vllm_gpus or config.vllm_tensor_parallel_size > 1):
            return [[]]
        visible = visible_gpus(count)
        return divide_gpus(visible, self.local_size, config.vllm_gpus, config.vllm_tensor_parallel_size)

    def start(self, plan: Plan, policy: Policy, sends_adapter: bool, longest: int) -> Machine:
        """Every rank must call this. It returns once the servers of all machines answer."""
        is_on_gpu = plan.args.device.type == "cuda"
        gpus = mesh.gather(lambda: self._gpus(torch.cuda.device_count() if is_on_gpu else 0))[mesh.rank]
        flags = flags_for(plan.config, policy.model.placement, longest)
        if is_on_gpu and self._config.vllm_shares_gpus:
            flags["enable_sleep_mode"] = True
            clear_device_cache(garbage_collection=True)
            if "gpu_memory_utilization" not in self._overrides:
                flags["gpu_memory_utilization"] = min(mesh.gather(lambda: self._share_of_gpu(plan)))
        mesh.barrier()  # vLLM measures the free memory

        def start_all() -> Machine:
            scratch = self._stack.enter_context(_scratch_folder())
            model, model_flags = _prepare_model(policy, sends_adapter, scratch / "model")
            command = command_for(find_program(), model, flags | model_flags | self._overrides)
            folder = Path(plan.args.output_dir, SENT_ADAPTERS).resolve()
            folder.mkdir(parents=True, exist_ok=True)
            logs = [folder / f"server-{mesh.rank}-{number}.log" for number in range(len(gpus))]
            return Machine(start_servers(self._stack, command, gpus, logs), scratch)

        machine = mesh.gather_without_limit(lambda: None if self.local_rank else start_all())[
            self._first_rank
        ]
        assert machine is not None
        return machine

    def close(self) -> None:
        self._stack.close()

    def _share_of_gpu(self, plan: Plan) -> float:
        """Gives vLLM what training leaves between steps, once the optimizer has its state too."""
        deployment = Deployment.of(plan)
        state = state_of(plan, trained_model(plan), deployment)
        free, total = torch.cuda.mem_get_info(deployment.device)
        room, weights = min(free, total - state.on_device) - VLLM_SPARE_SHARE * total, state.vllm_weights
        if room <= weights and "quantization" not in self._overrides:
            raise UsageError(
                f"vLLM's copy of the model takes {weights / 1e9:.1f} GB of each GPU, and training leaves "
                f"{max(room, 0) / 1e9:.1f} GB. Add --vllm_gpus, raise --vllm_tensor_parallel_size, or use "
                "--rollout_engine native."
            )
        return round(room / total, 3)


def read_overrides(vllm_config: Mapping[str, Any]) -> dict[str, Any]:
    overrides = {name.lstrip("-").replace("-", "_"): value for name, value in vllm_config.items()}
    if reserved := overrides.keys() & _RESERVED:
        raise UsageError(f"--vllm_config cannot have {min(reserved)}, which llmtune sets itself.")
    return overrides


def flags_for(config: Config, placement: Placement, longest: int) -> dict[str, Any]:
    flags: dict[str, Any] = {"max_model_len": longest, "trust_remote_code": config.trust_remote_code}
    flags["dtype"] = str(placement.precision.compute).removeprefix("torch.")
    flags["tensor_parallel_size"] = config.vllm_tensor_parallel_size
    if placement.device.type != "cuda":
        flags |= {"enforce_eager": True, "kv_cache_memory_bytes": _CPU_CACHE_BYTES}
        # The CPU build crashes once it splits a seeded prompt. A hybrid's prefix cache needs such splits.
        flags |= {"enable_chunked_prefill": False, "enable_prefix_caching": False}
    return flags


def start_servers(
    stack: ExitStack, command: list[str], gpus: list[list[str]], logs: list[Path]
) -> dict[str, Path]:
    """Returns each server's log by its URL, once all of them answer. They end with the `stack`."""
    addresses: set[servers.Address] = set()
    while len(addresses) < len(gpus):  # a port stays free until its server is up
        addresses.add(servers.free_address())
    logger.info("Starting vLLM, which can take minutes. Its log is %s.", logs[0])
    started = []
    for address, names, log in zip(addresses, gpus, logs, strict=True):
        variables = environment() | {"CUDA_VISIBLE_DEVICES": ",".join(names)}
        listening = ["--host", address.host, "--port", str(address.port)]
        with log.open("wb") as file:
            server = servers.started([*command, *listening], env=variables, stdout=file, stderr=file)
            started.append(stack.enter_context(server))

    def wait() -> None:
        for process, address, log in zip(started, addresses, logs, strict=True):
            if not servers.wait_until_ready(process, address):
                raise RolloutError(f"vLLM has ended before it was ready.\n{first_error_in(log)}")

    TimeLimit(None).run(wait)  # which a signal interrupts
    return {address.url: log for address, log in zip(addresses, logs, strict=True)}


def visible_gpus(count: int) -> list[str]:
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]


def divide_gpus(visible: Sequence[str], training: int, dedicated: int, size: int) -> list[list[str]]:
    """The first GPUs are for `training`. Servers of `size` GPUs get those too, or the last `dedicated`."""
    if training + dedicated > len(visible):
        flag = f"--vllm_gpus {dedicated}" if dedicated else f"--vllm_tensor_parallel_size {size}"
        raise UsageError(
            f"{flag} needs {max(training + dedicated, size)} GPUs with those that train, and the run has "
            f"{len(visible)} on this machine."
        )
    names = list(visible[-dedicated:] if dedicated else visible[:training])
    if len(names) % size:
        flag = "--vllm_gpus" if dedicated else "the number of processes on a machine"
        raise UsageError(f"--vllm_tensor_parallel_size {size} must divide {flag}, which is {len(names)}.")
    return [names[start : start + size] for start in range(0, len(names), size)]


def command_for(program: str, model: Path, flags: Mapping[str, Any]) -> list[str]:
    command = [program, "serve", str(model)]
    for name, value in {**_SAMPLING, **flags}.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            command.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            command.append(f"--{flag}={value if isinstance(value, str) else json.dumps(value)}")
    return command


def environment() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not _OF_LAUNCHER.fullmatch(name)}
    folders = filter(None, [*vllm_plugin.__path__, variables.get("PYTHONPATH")])
    return variables | _VARIABLES | {"PYTHONPATH": os.pathsep.join(folders)}


def find_program() -> str:
    if not (program := servers.find_program("vllm")):
        raise UsageError(
            "--rollout_engine vllm needs the program vllm: pip install vllm. It may be in an environment of "
            "its own, if that is on the PATH."
        )
    return program


def _prepare_model(policy: Policy, sends_adapter: bool, folder: Path) -> tuple[Path, dict[str, Any]]:
    """Returns the folder to serve, and its flags. A server that is sent all weights reads none from disk."""
    source, lm = policy.source, policy.model.lm
    flags: dict[str, Any] = {"tokenizer": str(folder)}
    if source.images or source.nesting:
        flags["language_model_only"] = True
    with atomic.saving(folder.parent):
        source.tokenizer.save_pretrained(folder)
        if not sends_adapter:
            MergedLayers(lm, policy.model.placement.precision.compute).save_config(folder)
            return folder, flags | TAKING_ALL_WEIGHTS | {"load_format": "dummy"}
    assert source.base is not None
    base = need_file(source.base, "config.json", source.options).parent
    return base, flags | {"enable_lora": True, "max_lora_rank": _lora_rank(lm)}


def _lora_rank(lm: PeftModel) -> int:
    """Earlier adapters are sent side by side with the new one."""
    rank = sum(max([lora.r, *lora.rank_pattern.values()]) for lora in lm.peft_config.values())
    return next((allowed for allowed in _LORA_RANKS if allowed >= rank), rank)


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    folder = tempfile.mkdtemp(prefix="llmtune-vllm-")
    with processes.finally_running("rm", "-rf", folder):
        yield Path(folder)
