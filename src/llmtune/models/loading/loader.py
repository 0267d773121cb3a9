"""Loads a base's weights, for every stage and command."""

import copy
import logging
import pickle
import re
from collections.abc import Collection
from types import MethodType
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from torch import nn
from transformers import AutoModelForSequenceClassification, GenerationMixin, Mxfp4Config, PreTrainedModel
from transformers.modeling_utils import load_state_dict

from llmtune.core import compat
from llmtune.core.file_names import REWARD_HEAD
from llmtune.distributed import sharding
from llmtune.distributed.precision import cast
from llmtune.errors import UsageError, first_line
from llmtune.models.experts import fused_experts, shape_of
from llmtune.models.families import quirks_of
from llmtune.models.loading.adapters import load_all
from llmtune.models.loading.heads import WRAPPERS
from llmtune.models.loading.hub_kernels import refuse_hub_kernels, use_hub_kernels
from llmtune.models.loading.layered import without_left_out
from llmtune.models.loading.locations import from_pretrained, weight_files
from llmtune.models.loading.nesting import IN_PEFT
from llmtune.models.loading.quantization import avoid_repacking
from llmtune.models.loading.source import ModelSource
from llmtune.models.loading.vocabulary import fit_vocabulary
from llmtune.models.placement import Placement

logger = logging.getLogger(__name__)


def load_base(
    source: ModelSource,
    placement: Placement,
    dtype: torch.dtype | None = None,
    kind: Any = None,
    supplied: Collection[str] = (),
) -> PreTrainedModel:
    """Loads the model without adapters. Only the weights in `supplied` may be missing from its files."""
    assert source.base is not None and source.origin is not None
    options, name = source.options, source.origin.name
    settings, kind = placement.loading_options(causal=kind is None), kind or source.kind
    settings |= {"dtype": dtype or placement.precision.compute, "config": copy.deepcopy(source.config)}
    if not options.use_kernels:
        refuse_hub_kernels(source.config, settings.get("attn_implementation"), name)
    if source.quantization:
        settings["quantization_config"] = source.quantization.config(
            placement.precision.compute, source.is_mxfp4
        )
        if source.is_mxfp4:
            del settings["config"].quantization_config  # or transformers would ignore the other
    elif source.is_mxfp4:
        if placement.zero3:
            raise UsageError(
                f"ZeRO-3 cannot shard {name} while it is dequantized from MXFP4. "
                "Use zero2, or start from the 16-bit model that `llmtune export` makes of it."
            )
        settings["quantization_config"] = Mxfp4Config(dequantize=True)
    if options.has_value_head:
        settings["key_mapping"] = WRAPPERS
    if source.conversion:
        source.conversion.write_weights()
    # transformers' own table of the weights that did not load would only repeat the error.
    report = logging.getLogger("transformers.modeling_utils")
    report.addFilter(_is_no_report)
    try:
        # Some layers draw random numbers when built, more under ZeRO-3, which would change a new adapter.
        devices = [placement.device] if placement.device.type == "cuda" else []
        with sharding.while_loading(placement.zero3, placement.fsdp), torch.random.fork_rng(devices):
            settings |= {"output_loading_info": True, "ignore_mismatched_sizes": True, "use_kernels": False}
            model, loading = from_pretrained(
                kind.from_pretrained, "weights", source.base, options, **settings
            )
    except (SafetensorError, pickle.UnpicklingError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "PytorchStreamReader" not in str(error):
            raise
        raise UsageError(f"The weights of {name} are damaged: {first_line(error)}") from None
    finally:
        report.removeFilter(_is_no_report)
    if options.has_value_head:  # its head is read apart, and stands in for lm_head
        head = next(path for path, module in model.named_modules() if module is model.get_output_embeddings())
        supplied = [*supplied, f"{head}.weight"]
        loading["unexpected_keys"] = [
            key for key in loading["unexpected_keys"] if not REWARD_HEAD.fullmatch(key)
        ]
    _require_complete(model, loading, supplied, name)
    if placement.zero3:
        files = (file for file in weight_files(source.base, options) if file.suffix != ".json")
        compat.note_stored_names(model, (key for file in files for key in load_state_dict(str(file), "meta")))
    if source.is_mxfp4:
        compat.forget_stored_format(model)
        cast(fused_experts(model).values(), settings["dtype"])  # older releases make them bf16
    avoid_repacking(model)
    _use_stock_generate(model)
    placement.settle(model)
    if options.use_kernels:  # apart from the loading, so that a failure is not blamed on the weights
        use_hub_kernels(model)
    return model


def load_classifier(
    source: ModelSource, placement: Placement, dtype: torch.dtype | None = None
) -> PreTrainedModel:
    """Loads a sequence classifier without its adapters, which may bring its head."""
    supplied = [key.removeprefix(IN_PEFT) for adapter in source.adapters for key in adapter.keys]
    return load_base(source, placement, dtype, AutoModelForSequenceClassification, supplied)


def load_frozen(
    source: ModelSource, placement: Placement, dtype: torch.dtype | None = None
) -> PreTrainedModel | PeftModel:
    """Loads the model with its adapters, for inference."""
    model = load_base(source, placement, dtype)
    fit_vocabulary(model, source.tokenizer)
    return frozen(load_all(model, source.adapters))


def frozen(model: PreTrainedModel | PeftModel) -> PreTrainedModel | PeftModel:
    switch_off_dropout(model)
    return model.requires_grad_(False).eval()


def _use_stock_generate(model: PreTrainedModel) -> None:
    """Restores the stock `generate`, because a model's own may take other arguments or sample differently."""
    if (
        isinstance(model, GenerationMixin)
        and getattr(model.generate, "__func__", None) is not GenerationMixin.generate
    ):
        model.generate = MethodType(GenerationMixin.generate, model)


def _is_no_report(record: logging.LogRecord) -> bool:
    return "LOAD REPORT" not in str(record.msg)


def _require_complete(
    model: PreTrainedModel, loading: dict[str, Any], supplied: Collection[str], name: str
) -> None:
    # transformers does not look at the shapes of what it quantizes.
    packed = [
        (path, shape, needed)
        for path, layer in model.named_modules()
        if (state := getattr(getattr(layer, "weight", None), "quant_state", None))
        and (shape := tuple(state.shape)) != (needed := (layer.out_features, layer.in_features))
    ]
    experts = fused_experts(model)
    for key, needed in getattr(getattr(model, "hf_quantizer", None), "expert_shapes", {}).items():
        if (shape := shape_of(experts[key])) != needed:
            packed.append((key, shape, needed))
    if misfits := sorted([*loading["mismatched_keys"], *packed]):
        key, stored, needed = misfits[0]
        raise UsageError(
            f"{key} in {name} has the shape {list(stored)}, and its config.json needs {list(needed)}."
        )
    if missing := sorted(set(loading["missing_keys"]).difference(supplied)):
        raise UsageError(
            f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}, "
            f"which would be random. Is it a whole {type(model).__name__}?"
        )
    spare = sorted(without_left_out(model, loading["unexpected_keys"]))
    lists = tuple(f"{path}." for path, module in model.named_modules() if isinstance(module, nn.ModuleList))
    lost = [
        key for key in spare if key.startswith(lists) and re.search(r"\.weight$|(proj|fc\d?)\.bias$", key)
    ]
    if lost and not quirks_of(model.config).has_draft_layers:
        raise UsageError(f"{name} has weights that its config.json has no place for, such as {lost[0]}.")
    if spare:
        logger.warning("%d weights of %s are not used, such as %s.", len(spare), name, spare[0])


def switch_off_dropout(model: nn.Module, keep_adapters: bool = False) -> bool:
    """Sets every dropout rate to zero, and returns whether any was above it."""
    found = False
    for path, module in model.named_modules():
        if keep_adapters and "lora_dropout" in path:
            continue
        # Attention keeps its rate as a plain number.
        names = (
            ["p"] if isinstance(module, nn.Dropout) else [name for name in vars(module) if "dropout" in name]
        )
        for name in names:
            if isinstance(rate := getattr(module, name), float) and rate > 0:
                setattr(module, name, 0.0)
                found = True
    return found
