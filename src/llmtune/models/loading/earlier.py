"""Finds out how an earlier run treated fused experts, so that a command that builds on it does the same."""

from contextlib import suppress
from typing import Any

from llmtune.core.config.model_options import LoaderConfig
from llmtune.core.config.yaml_files import read_mapping, read_settings
from llmtune.core.file_names import MANIFEST
from llmtune.errors import UsageError
from llmtune.models.loading.locations import locate, run_settings
from llmtune.models.loading.quantization import Quantization

_BITS = ("quantization_bit", "ref_model_quantization_bit", "reward_model_quantization_bit")


def quantizes_experts(options: LoaderConfig) -> bool:
    """Resolves `--quantize_experts`. A 4-bit run that does not record it is older, and quantized none."""
    if flag := options.trains_experts_by:
        if options.quantize_experts:
            raise UsageError(f"--quantize_experts cannot go with {flag}, which trains the experts.")
        return False
    if options.quantize_experts is not None:
        return options.quantize_experts
    if (run := model_run(options)).get("quantization_bit") == 4:
        return run.get("quantize_experts", False)
    if (folder := options.resumed_run) and _asks_for_4_bits(run := read_settings(folder / MANIFEST)):
        return run.get("quantize_experts", False)
    return True


def uses_4_bits(options: LoaderConfig, quantization: Quantization | None) -> bool:
    """Tells whether the model, or a reference or reward model beside it, is quantized to 4 bits."""
    return (
        options.has_4_bit_auxiliary or (quantization.bits if quantization else options.quantization_bit) == 4
    )


def model_run(options: LoaderConfig) -> dict[str, Any]:
    """Returns the settings of the run that the model is, if it is one."""
    if options.adapter_name_or_path:
        return run_settings(locate(options.adapter_name_or_path[-1], None, options), options)
    name = options.model_name_or_path
    return (
        run_settings(locate(name, options.model_revision, options), options) if isinstance(name, str) else {}
    )


def resumed_targets(options: LoaderConfig) -> list[str]:
    """Returns the `target_modules` of the resumed adapter, if it has `target_parameters`."""
    folder = options.resumed_run
    for file in sorted(folder.glob("**/adapter_config.json")) if folder else ():
        with suppress(UsageError):  # a damaged checkpoint is skipped, with a warning, when one is chosen
            saved = read_mapping(file)
            return saved["target_modules"] if saved.get("target_parameters") else []
    return []


def _asks_for_4_bits(settings: dict[str, Any]) -> bool:
    return any(settings.get(name) == 4 for name in _BITS)
