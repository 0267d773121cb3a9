"""Reads `--fsdp_config`, and refuses what FSDP cannot do here."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from llmtune.errors import UsageError, first_line

logger = logging.getLogger(__name__)

_USED = ("version", "reshard_after_forward", "cpu_offload", "state_dict_type")
_REFUSED = {
    "xla": "llmtune does not run on TPUs",
    "cpu_ram_efficient_loading": "every process runs the model before it is sharded",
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
    for name, reason in _REFUSED.items():
        if _is_on(settings.get(name)):
            raise UsageError(f"{name} in --fsdp_config is not supported: {reason}.")
    if _is_on(settings.pop("activation_checkpointing", None)):
        if flags.get("activation_checkpointing") is False:
            raise UsageError("--activation_checkpointing is false, and true in --fsdp_config. Give one.")
        flags["activation_checkpointing"] = True
    if unused := [name for name, value in settings.items() if name not in _USED and _is_on(value)]:
        logger.warning(
            "No effect in --fsdp_config: %s. llmtune lays out the shards itself.", ", ".join(unused)
        )
    if used := {name: value for name, value in settings.items() if name in _USED}:
        flags["fsdp_config"] = used
    return flags


def take_launcher_settings() -> dict[str, Any]:
    """Takes `accelerate launch`'s settings out of the environment, where transformers would act on them."""
    names = [name for name in os.environ if name.startswith("FSDP_")]
    variables = {name.removeprefix("FSDP_"): os.environ.pop(name).lower() for name in names}
    if variables.get("VERSION") == "1" or _is_on(variables.get("CPU_RAM_EFFICIENT_LOADING")):
        logger.info("Whatever accelerate's config says, this is FSDP2, and every process loads the model.")
    keeps_weights = {variables.get("RESHARD_AFTER_FORWARD"), variables.get("SHARDING_STRATEGY")} & {
        "false",
        "shard_grad_op",
    }
    switches = {"cpu_offload": "OFFLOAD_PARAMS", "activation_checkpointing": "ACTIVATION_CHECKPOINTING"}
    settings: dict[str, Any] = {
        name: True for name, variable in switches.items() if _is_on(variables.get(variable))
    }
    return settings | ({"reshard_after_forward": False} if keeps_weights else {})


def asks_for_offload(flags: dict[str, Any]) -> bool:
    return bool(flags.get("fsdp_config", {}).get("cpu_offload")) or "offload" in str(flags.get("fsdp"))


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
