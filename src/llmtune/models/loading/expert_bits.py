"""Decides whether fused experts are quantized. A command that builds on a run treats them as that did."""

from typing import Any

from llmtune.core.config.model_options import LoaderConfig
from llmtune.core.config.yaml_files import read_settings
from llmtune.core.file_names import MANIFEST
from llmtune.errors import UsageError
from llmtune.models.loading.locations import locate, run_settings
from llmtune.models.loading.quantization import Quantization


def quantizes_experts(options: LoaderConfig) -> bool:
    """Resolves `--quantize_experts`. Every run with a model in 4 bits records it."""
    if flag := options.trains_experts_by:
        if options.quantize_experts:
            raise UsageError(f"--quantize_experts cannot go with {flag}, which trains the experts.")
        return False
    if options.quantize_experts is not None:
        return options.quantize_experts
    if (run := model_run(options)).get("quantization_bit") == 4:
        return run.get("quantize_experts", False)
    resumed = read_settings(options.resumed_run / MANIFEST) if options.resumed_run else {}
    return resumed.get("quantize_experts", True)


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
