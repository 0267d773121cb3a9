"""Turns the sampling flags into a `Decoding`."""

from typing import Any

from transformers import GenerationConfig

from llmtune.core.config.command_options import Request
from llmtune.errors import UsageError
from llmtune.generation.sampling import Decoding

OF_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def choose_decoding(request: Request, defaults: GenerationConfig | None = None) -> Decoding:
    """Applies the flags on top of the model's `defaults`, if any."""
    flags = {
        name: value
        for name in (*OF_SAMPLING, "repetition_penalty")
        if (value := getattr(request, name)) is not None
    }
    samples = request.do_sample
    if request.num_generations > 1:
        if samples is False or request.temperature == 0 or request.top_k == 1:
            raise UsageError(
                f"Greedy decoding would give {request.num_generations} equal completions of each prompt. "
                "Remove --do_sample false, --temperature 0 or --top_k 1, or give --num_generations 1."
            )
        samples = True
    if request.temperature == 0:
        request.refuse([*OF_SAMPLING[1:], *(["do_sample"] if samples else [])], "with --temperature 0")
        samples = False
    elif samples is None:
        samples = bool(flags.keys() & OF_SAMPLING or (defaults and defaults.do_sample))
    elif not samples:
        request.refuse(OF_SAMPLING, "with --do_sample false")
    names = ("repetition_penalty", *(OF_SAMPLING if samples else ()))
    model_defaults = {name: value for name in names if (value := getattr(defaults, name, None)) is not None}
    chosen: dict[str, Any] = {"temperature": float(samples)} | model_defaults | flags
    return Decoding(request.max_new_tokens, **chosen)
