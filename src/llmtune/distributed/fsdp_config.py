"""Reads `--fsdp_config`, and refuses what FSDP cannot do here."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import torch

from llmtune.distributed.fsdp_weights import FsdpLayout
from llmtune.distributed.mesh import mesh
from llmtune.errors import UsageError, first_line

logger = logging.getLogger(__name__)

_USED = ("version", "reshard_after_forward", "cpu_offload", "hybrid_shard")
_NEEDLESS = ("cpu_ram_efficient_loading", "state_dict_type")  # no process ever holds the whole model
# The words of `--fsdp`, which are also FSDP1's values of `sharding_strategy` and `reshard_after_forward`.
_WORDS: dict[str, dict[str, bool]] = {
    "full_shard": {},
    "auto_wrap": {},
    "shard_grad_op": {"reshard_after_forward": False},
    "hybrid_shard": {"hybrid_shard": True},
    "hybrid_shard_zero2": {"hybrid_shard": True, "reshard_after_forward": False},
    "offload": {"cpu_offload": True},
}
# These are torch's own. The others mix a sharded weight with plain tensors, or need all of it.
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")


def with_fsdp(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags, in which `fsdp_config` holds the settings themselves, if they take effect."""
    flags = dict(flags)
    if not flags.get("fsdp"):
        return flags
    optimizer = flags.get("optim", "adamw_torch")
    if optimizer not in _OPTIMIZERS:
        raise UsageError(
            f"--optim {optimizer} cannot update the weights that --fsdp shards. "
            f"Choose from: {', '.join(_OPTIMIZERS)}."
        )
    settings = _read(flags.pop("fsdp_config", None) or {})
    if str(settings.get("version", 2)) != "2":
        raise UsageError("version in --fsdp_config must be 2: llmtune runs only FSDP2.")
    if _is_on(settings.get("xla")):
        raise UsageError("xla in --fsdp_config is not supported: llmtune does not run on TPUs.")
    words = flags["fsdp"].split() if isinstance(flags["fsdp"], str) else flags["fsdp"]
    for word in (*([] if words is True else words), *_take_strategies(settings)):
        if word.lower() not in _WORDS:
            raise UsageError(f"--fsdp {word} is not one of: {', '.join(_WORDS)}.")
        settings = _WORDS[word.lower()] | settings
    flags["fsdp"] = True
    if _is_on(settings.pop("activation_checkpointing", None)):
        if flags.get("activation_checkpointing") is False:
            raise UsageError("--activation_checkpointing is false, and true in --fsdp_config. Give one.")
        flags["activation_checkpointing"] = True
    if unused := [
        name for name, value in settings.items() if name not in _USED + _NEEDLESS and _is_on(value)
    ]:
        logger.warning(
            "No effect in --fsdp_config: %s. llmtune lays out the shards itself.", ", ".join(unused)
        )
    if used := {name: value for name, value in settings.items() if name in _USED}:
        flags["fsdp_config"] = used
    return flags


def take_launcher_settings() -> dict[str, Any]:
    """Takes `accelerate launch`'s settings out of the environment, where the libraries would act on them."""
    os.environ.pop("ACCELERATE_USE_FSDP")
    names = [name for name in os.environ if name.startswith("FSDP_")]
    variables = {name.removeprefix("FSDP_").lower(): os.environ.pop(name).lower() for name in names}
    if variables.get("version") == "1":
        logger.info("Whatever accelerate's config says, this is FSDP2.")
    switches = {"cpu_offload": "offload_params", "activation_checkpointing": "activation_checkpointing"}
    settings: dict[str, Any] = {
        name: True for name, variable in switches.items() if _is_on(variables.get(variable))
    }
    for strategy in _take_strategies(variables):
        settings |= _WORDS.get(strategy, {})
    keeps_weights = variables.get("reshard_after_forward") == "false"
    return settings | ({"reshard_after_forward": False} if keeps_weights else {})


def asks_for_offload(flags: dict[str, Any]) -> bool:
    return _is_on(flags.get("fsdp_config", {}).get("cpu_offload"))


def layout_of(flags: dict[str, Any], device: torch.device, dtype: torch.dtype) -> FsdpLayout | None:
    """Returns how the weights are sharded. The flags are those of `with_fsdp`."""
    if not flags.get("fsdp"):
        return None
    settings, replicas = flags.get("fsdp_config", {}), 1
    if _is_on(settings.get("hybrid_shard")):
        if len(sizes := set(mesh.gather(lambda: mesh.local_size))) > 1:
            raise UsageError(
                f"--fsdp hybrid_shard needs as many processes on every node, and they have {sorted(sizes)}."
            )
        replicas = max(mesh.size // mesh.local_size, 1)
    reshards = _is_on(settings.get("reshard_after_forward", True))
    return FsdpLayout(device, dtype, replicas, reshards, asks_for_offload(flags))


def _take_strategies(settings: dict[str, Any]) -> list[str]:
    names = ("sharding_strategy", "reshard_after_forward")
    return [settings.pop(name) for name in names if "shard" in str(settings.get(name)).lower()]


def _read(spec: str | dict[str, Any]) -> dict[str, Any]:
    try:
        settings = json.loads(Path(spec).read_bytes()) if isinstance(spec, str) else spec
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read --fsdp_config {spec}: {first_line(error)}") from None
    if not isinstance(settings, dict):
        raise UsageError(f"--fsdp_config {spec} must hold a JSON object.")
    return {name.removeprefix("fsdp_"): value for name, value in settings.items()}


def _is_on(value: Any) -> bool:
    return bool(value) and str(value).lower() != "false"
