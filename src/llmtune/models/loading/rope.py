"""Stretches a model's rotary positions to a longer context."""

import logging
from typing import Any

from transformers import PreTrainedConfig

from llmtune.core.config.model_options import ModelOptions
from llmtune.errors import UsageError, first_line
from llmtune.models.families import quirks_of

logger = logging.getLogger(__name__)

_LENGTH = "original_max_position_embeddings"
_FURTHER = {"llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}  # Llama 3.1's own
_NOT_OF_THE_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def rope_of(config: PreTrainedConfig) -> dict[str, Any]:
    """Returns the RoPE settings of the full-attention layers, as the config's own dict. It may be empty."""
    text = config.get_text_config()
    rope = {} if quirks_of(config).has_alibi else getattr(text, "rope_parameters", None) or {}
    return rope if "rope_theta" in rope else rope.get("full_attention") or {}


def positions(config: PreTrainedConfig) -> int | None:
    """Returns the length of the longest sequence that the model takes."""
    limit, rope = getattr(config.get_text_config(), "max_position_embeddings", None) or 0, rope_of(config)
    if rope.get("rope_type") == "dynamic":
        limit = round(limit * rope["factor"])
    return limit if limit > 0 else None


def describe(config: PreTrainedConfig) -> str | None:
    if "factor" not in (rope := rope_of(config)):
        return None
    return f"{rope['rope_type']} scaling by {rope['factor']:g}, for {positions(config):,} positions"


def scale(config: PreTrainedConfig, options: ModelOptions) -> bool:
    """Applies `--rope_scaling` to the config, and returns whether that changed it."""
    if not (kind := options.rope_scaling):
        return False
    text, rope, length = config.get_text_config(), rope_of(config), positions(config)
    if not rope or not length:
        raise UsageError(f"--rope_scaling has no effect: a {text.model_type} model has no RoPE to scale.")
    factor = options.rope_factor or (options.cutoff_len or 0) / length
    if rope["rope_type"] != "default":
        if rope["rope_type"] == kind and (factor == rope["factor"] if options.rope_factor else factor <= 1):
            return False
        length = rope.get(_LENGTH) or round(length / rope.get("factor", 1))
        has = f"The model has {describe(config) or rope['rope_type'] + ' scaling'}"
        if not options.rope_factor:
            raise UsageError(
                f"{has} already. To keep it, remove --rope_scaling. To replace it, give --rope_factor, "
                f"as a multiple of {length:,} positions."
            )
        logger.warning("%s, which %s scaling by %g now replaces.", has, kind, factor)
    elif factor <= 1:
        raise UsageError(
            f"--rope_scaling has no effect within the model's {length:,} positions. "
            "Give a longer --cutoff_len, or --rope_factor."
        )

    for name in rope.keys() - set(_NOT_OF_THE_SCALING):
        del rope[name]
    rope |= {"rope_type": kind, "factor": float(factor), **_FURTHER.get(kind, {})}
    if kind in ("yarn", "llama3"):
        rope[_LENGTH] = length
    # Dynamic scaling sets in only beyond this length, so raising it would switch that off.
    text.max_position_embeddings = length if kind == "dynamic" else round(length * factor)
    try:
        type(config).from_dict(config.to_dict())
    except Exception as error:  # each architecture has its own check
        raise UsageError(f"This model cannot take --rope_scaling {kind}: {first_line(error)}") from None
    return True
