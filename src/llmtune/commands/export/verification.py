"""Reloads an export with plain transformers, and refuses one that is not the model that was trained."""

import logging
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from llmtune.commands.export.outputs import CHATS, OutputGap, logprobs, runnable, sample_ids, scores
from llmtune.commands.export.trained import Trained
from llmtune.core import compat
from llmtune.errors import UsageError
from llmtune.models.loading.layered import LayeredModel, skeleton
from llmtune.models.loading.locations import Location, from_pretrained
from llmtune.models.loading.rope import rope_of

logger = logging.getLogger(__name__)

# This is the difference that rounding the weights explains, as a share of the outputs' size.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}


def reloaded_outputs(folder: Path, trained: Trained) -> Tensor:
    source, config, at = trained.source, trained.config, Location(str(folder))
    kind = trained.exported_kind
    options = {
        "device_map": {"": trained.placement.device},
        "output_loading_info": True,
        "use_kernels": False,
    }

    def load() -> PreTrainedModel:
        model, loading = from_pretrained(kind.from_pretrained, "export", at, config, **options)
        if loading["missing_keys"]:
            raise UsageError("The export is not kept: reloaded, it differs from the run in its weights.")
        return model

    exported = from_pretrained(AutoConfig.from_pretrained, "exported config", at, config)
    layered = LayeredModel(load, skeleton(kind, exported, config.trust_remote_code))
    model = layered.model
    tokenizer = from_pretrained(AutoTokenizer.from_pretrained, "exported tokenizer", at, config)
    compat.mend_tokenizer(tokenizer)
    same = {
        "RoPE settings": rope_of(model.config) == rope_of(source.config),
        "tokens": sample_ids(tokenizer) == sample_ids(source.tokenizer),
        "chat template": tokenizer.chat_template == source.tokenizer.chat_template,
    }
    if trained.is_reward:
        served = tokenizer.apply_chat_template([chat.messages for chat in CHATS], return_dict=False)
        same["chat template"] &= [ids[: source.positions] for ids in served] == trained.sequences
    elif model.can_generate():
        same["stop tokens"] = model.generation_config.eos_token_id == (source.stops or None)
    if changed := [name for name, is_same in same.items() if not is_same]:
        raise UsageError(f"The export is not kept: reloaded, it differs from the run in its {changed[0]}.")
    with runnable(layered, "the reloaded export"):
        return (
            scores(model, trained.sequences) if source.gives_scores else logprobs(model, *trained.sequences)
        )


def require_close(difference: OutputGap, dtype: torch.dtype) -> float:
    """Returns the difference that rounding explains."""
    if not difference.worst <= (allowed := _TOLERANCE[dtype] * difference.size):
        remedy = "" if dtype == torch.float32 else " Try --export_dtype float32."
        raise UsageError(
            f"The export is not kept: its outputs differ from the run's by {difference}, and rounding "
            f"explains {allowed:.2g}.{remedy}"
        )
    return allowed


def loses_tuning(expected: Tensor, found: Tensor, untuned: Tensor) -> bool:
    """Tells whether rounding outweighs half of the tuning. A small update is within 16 bits' tolerance."""
    effect = OutputGap.between(expected, untuned)
    has_effect = effect.mean >= _TOLERANCE[torch.float32] * effect.size
    return has_effect and OutputGap.between(expected, found).mean > effect.mean / 2


def require_tuning(expected: Tensor, found: Tensor, untuned: Tensor) -> bool:
    """Tells whether the tuning is kept, and refuses an export that has none of it."""
    if not loses_tuning(expected, found, untuned):
        return True
    effect, error = OutputGap.between(expected, untuned).mean, OutputGap.between(expected, found).mean
    if OutputGap.between(untuned, found).mean < effect / 100:
        raise UsageError(
            "The export is not kept: nothing of the tuning is in it. Try --export_dtype float32."
        )
    logger.warning(
        "Rounding moves the outputs by %.2g, and all of the tuning only by %.2g. "
        "--export_dtype float32 would keep it whole.",
        error,
        effect,
    )
    return False
