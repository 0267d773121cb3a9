"""The options of `llmtune export`. Each docstring is the option's help text."""

from typing import Literal

from pydantic import PositiveFloat

from llmtune.config.model_options import HubOptions, ModelOptions
from llmtune.config.types import Location, Options


class ExportOptions(Options):
    """Export (`llmtune export`, with the options under Model and Uploading)"""

    export_dir: Location
    """Where the standalone model is saved."""
    overwrite_export_dir: bool = False
    """Replace the export that is there."""
    export_dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """float32, bfloat16 or float16. auto is the type that the weights are stored in."""
    export_size: PositiveFloat = 5
    """GB in the largest file of weights."""
    export_device: str = "cpu"
    """Where to merge and check."""
    merge_into: Literal["dequantized", "original"] | None = None
    """For a quantized run: dequantized, the weights that it trained with and the default; or original."""


class ExportConfig(ExportOptions, ModelOptions, HubOptions):
    """Every setting of an export."""
