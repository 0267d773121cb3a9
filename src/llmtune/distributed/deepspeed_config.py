"""Reads `--deepspeed`, and makes the JSON and the flags agree."""

import copy
import importlib.util
import os
import re
import warnings
from pathlib import Path
from typing import Any

from accelerate.utils import DeepSpeedPlugin, parse_flag_from_env
from pydantic import ValidationError

from llmtune.core.config.trainer_flags import examples_per_process
from llmtune.core.config.yaml_files import TEMPLATES, read_mapping
from llmtune.errors import UsageError, did_you_mean

_SAME_SETTING = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "bf16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
}
_BETAS = ("adam_beta1", "adam_beta2")
_SECTION_REPLACES = {"optimizer": "optim", "scheduler": "lr_scheduler_type"}
_REFUSED_SECTIONS = {
    "comet": "use --report_to comet_ml, which keeps its key out of checkpoints",
    "tensor_parallel": "only data parallelism is",
    "torch_autocast": "use --bf16 or --fp16",
    "amp": "use --bf16 or --fp16",
}
# ZeRO hands an optimizer flat slices of the weights, which changes what these compute.
_NEEDS_WHOLE_WEIGHTS = re.compile("adafactor|galore|apollo|lomo|muon|schedule_free|stable_adamw")


def presets() -> list[str]:
    return sorted(path.stem for path in TEMPLATES.glob("zero*.json"))


def with_deepspeed(flags: dict[str, Any], on_cpu: bool, processes: int | None = None) -> dict[str, Any]:
    """Returns the flags, in which `deepspeed` is the JSON itself, joined by what only the JSON said."""
    flags, spec = dict(flags), flags.get("deepspeed")
    if not spec and not parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        return flags
    if importlib.util.find_spec("deepspeed") is None:
        raise UsageError("--deepspeed needs its package: pip install deepspeed")
    # DeepSpeed's own calls raise these at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    if on_cpu:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")  # read on import; it would take any GPU that is here
    settings = _read(spec) if spec else DeepSpeedPlugin().deepspeed_config  # from `accelerate launch`
    # With this, accelerate would take the JSON that it is given later for a file that contradicts its own.
    os.environ.pop("ACCELERATE_CONFIG_DS_FIELDS", None)
    settings.pop("steps_per_print", None)
    _refuse_conflicts(settings, flags)
    _check_zero_section(settings.setdefault("zero_optimization", {}))
    for key, flag in _SAME_SETTING.items():
        *sections, name = key.split(".")
        if sections[:1] == ["optimizer"] and "optimizer" not in settings:
            continue
        node = settings
        for section in sections:
            if not isinstance(node := node.setdefault(section, {}), dict):
                raise UsageError(f"{section} in --deepspeed must be an object, not {node!r}.")
        if (value := node.get(name, "auto")) != "auto" and flags.setdefault(flag, value) != value:
            raise UsageError(
                f'--{flag} is {flags[flag]}, and {key} in --deepspeed is {value}. Make that "auto".'
            )
        node[name] = "auto"  # left out, it would take DeepSpeed's default rather than the flag

    if "optimizer" in settings:
        _settle_betas(settings["optimizer"]["params"], flags)

    step = examples_per_process(flags) * (processes or int(os.environ.get("WORLD_SIZE", 1)))
    if (size := settings.get("train_batch_size", "auto")) not in ("auto", step):
        raise UsageError(
            f'train_batch_size in --deepspeed is {size}, and the flags give {step}. Make it "auto".'
        )
    settings["train_batch_size"] = "auto"
    settings["zero_optimization"].setdefault("stage", 0)
    # Otherwise accelerate swaps any optimizer for DeepSpeed's Adam, which also needs a compiler.
    settings.setdefault("zero_force_ds_cpu_optimizer", False)
    return flags | {"deepspeed": settings}


def _settle_betas(parameters: dict[str, Any], flags: dict[str, Any]) -> None:
    if (betas := parameters.get("betas", "auto")) != "auto":
        if not isinstance(betas, list) or len(betas) != len(_BETAS):
            raise UsageError(f"optimizer.params.betas in --deepspeed must be two numbers, not {betas!r}.")
        for flag, value in zip(_BETAS, betas, strict=True):
            if flags.setdefault(flag, value) != value:
                raise UsageError(
                    f"--{flag} is {flags[flag]}, and optimizer.params.betas in --deepspeed is {betas}. "
                    'Make that "auto".'
                )
    if flags.keys() & _BETAS:  # otherwise the optimizer keeps its own defaults, if it has betas at all
        parameters["betas"] = "auto"


def _read(spec: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(spec, dict):
        return copy.deepcopy(spec)
    if spec in presets():
        return read_mapping(TEMPLATES / f"{spec}.json")
    if not Path(spec).is_file():
        raise UsageError(
            f"--deepspeed {spec} is neither a JSON file nor one of: {', '.join(presets())}."
            f"{did_you_mean(spec, presets())}"
        )
    return read_mapping(Path(spec))


def _check_zero_section(section: Any) -> None:
    """Validates the section now, because DeepSpeed would do so only once the weights are loaded."""
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    if not isinstance(section, dict):
        raise UsageError('zero_optimization in --deepspeed must be an object, such as {"stage": 2}.')
    try:
        DeepSpeedZeroConfig(**section)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, ("zero_optimization", *problem["loc"])))
        raise UsageError(f"{key} in --deepspeed is wrong: {problem['msg']}.") from None


def _refuse_conflicts(settings: dict[str, Any], flags: dict[str, Any]) -> None:
    for section, remedy in _REFUSED_SECTIONS.items():
        if isinstance(values := settings.pop(section, None), dict) and values.get("enabled", True) is True:
            raise UsageError(f"The section {section} in --deepspeed is not supported: {remedy}.")
    for section, flag in _SECTION_REPLACES.items():
        if section in settings and flag in flags:
            raise UsageError(f"--{flag} has no effect with the section {section} in --deepspeed. Remove one.")
    optimizer = flags.get("optim", "adamw_torch")
    if _NEEDS_WHOLE_WEIGHTS.search(optimizer):
        raise UsageError(f"--optim {optimizer} needs whole weights, which --deepspeed does not give it.")
    if settings.get("zero_force_ds_cpu_optimizer") and not optimizer.startswith("adamw_torch"):
        raise UsageError(f"zero_force_ds_cpu_optimizer in --deepspeed would replace --optim {optimizer}.")
