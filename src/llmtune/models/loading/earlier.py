"""How earlier runs treated fused experts, which a command that builds on them or resumes them follows."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from llmtune.config.model_options import ModelOptions
from llmtune.config.options import Config
from llmtune.config.yaml_files import MANIFEST, is_run, read_mapping, read_settings
from llmtune.errors import UsageError
from llmtune.models.loading.locations import locate, run_settings
from llmtune.models.loading.quantization import Quantization

_BITS = ("quantization_bit", "ref_model_quantization_bit", "reward_model_quantization_bit")


def quantizes_experts(options: ModelOptions) -> bool:
    """Resolves `--quantize_experts`. A 4-bit run that does not record it is older, and quantized none."""
    if flag := _flag_that_trains_experts(options):
        if options.quantize_experts:
            raise UsageError(f"--quantize_experts cannot go with {flag}, which trains the experts.")
        return False
    if options.quantize_experts is not None:
        return options.quantize_experts
    if (run := model_run(options)).get("quantization_bit") == 4:
        return run.get("quantize_experts", False)
    if (folder := _resumed(options)) and _asks_for_4_bits(run := read_settings(folder / MANIFEST)):
        return run.get("quantize_experts", False)
    return True


def uses_4_bits(options: ModelOptions, quantization: Quantization | None) -> bool:
    """Whether the model's `quantization` has 4 bits, or the options ask that for a model beside it."""
    return _asks_for_4_bits(vars(options) | (quantization.settings() if quantization else {}))


def model_run(options: ModelOptions) -> dict[str, Any]:
    """Returns the settings of the run that the model is, if it is one."""
    if options.adapter_name_or_path:
        return run_settings(locate(options.adapter_name_or_path[-1], None, options), options)
    name = options.model_name_or_path
    return (
        run_settings(locate(name, options.model_revision, options), options) if isinstance(name, str) else {}
    )


def resumed_targets(options: ModelOptions) -> list[str]:
    """Returns the `target_modules` of the resumed adapter, if it has `target_parameters`."""
    folder = _resumed(options)
    for file in sorted(folder.glob("**/adapter_config.json")) if folder else ():
        with suppress(UsageError):  # a damaged checkpoint is skipped, with a warning, when one is chosen
            saved = read_mapping(file)
            return saved["target_modules"] if saved.get("target_parameters") else []
    return []


def _asks_for_4_bits(settings: dict[str, Any]) -> bool:
    return any(settings.get(name) == 4 for name in _BITS)


def _resumed(options: ModelOptions) -> Path | None:
    """The checkpoint is chosen only once the model is open, so this finds the run that it would be from."""
    if not isinstance(options, Config) or not options.output_dir:
        return None
    asked = options.trainer.get("resume_from_checkpoint")
    folder = Path(asked if isinstance(asked, str) else options.output_dir)
    is_unfinished = any(folder.glob("checkpoint-*")) and not (folder / "train_results.json").exists()
    return folder if (asked or (asked is None and is_unfinished)) and is_run(folder) else None


def _flag_that_trains_experts(options: ModelOptions) -> str | None:
    if not isinstance(options, Config):
        return None
    # A router's matrix is called `weight`, and the experts' tensors are called after their projections.
    if any(not name.endswith("weight") for name in options.lora_config.get("target_parameters") or ()):
        return "target_parameters in --lora_config"
    is_whole = any(name.rpartition(".")[2] == "experts" for name in options.additional_target)
    return "--additional_target experts" if is_whole else None
