"""The one loader: weights, precision, vocabulary and the tuning method."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from safetensors import SafetensorError
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from llmtune.config.options import Config
from llmtune.errors import UsageError, first_line
from llmtune.models import sharding, stacking
from llmtune.models.adapters import add_lora, merged
from llmtune.models.placement import Placement
from llmtune.models.precision import cast
from llmtune.models.source import Location, ModelSource, from_pretrained, hub_access
from llmtune.models.vocabulary import fit_vocabulary, generation_config, seed_end_token

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TemplateTokens:
    """The special tokens that a stage's sequences rely on."""

    end: int
    control: Sequence[int]


def load_model(
    source: ModelSource,
    config: Config,
    placement: Placement,
    tokens: TemplateTokens | None = None,
) -> PreTrainedModel | PeftModel:
    """The model on its device, with `requires_grad` on just the weights to train."""
    is_lora, precision = config.finetuning_type == "lora", placement.precision
    model = _load_base(source, config, placement, precision.compute if is_lora else precision.master)
    model.generation_config = generation_config(source, [tokens.end] if tokens else [])
    if config.disable_dropout and switch_off_dropout(model, keep_adapters=True):
        logger.info("The model's own dropout is off. --disable_dropout false keeps it.")
    grown = fit_vocabulary(model, source.tokenizer)

    def new_tokens() -> list[int]:
        """Call once the earlier adapter's rows are in place, because those count as trained."""
        if tokens is None or tokens.end in source.stops:
            return grown
        seed_end_token(model, tokens.end, source.tokenizer.eos_token_id, is_new=tokens.end in grown)
        return sorted({*grown, *tokens.control} - set(source.stops))

    if isinstance(model, PeftModel) or config.adapter_name_or_path:
        model = _continue_adapter(model, source, config, tokens)
    elif not is_lora:
        if source.adapter:
            model = merged(load_adapter(model, source.adapter, config))
        new_tokens()
        model.requires_grad_(True)
    elif source.adapter:
        access = {"revision": source.adapter.revision, **hub_access(config)}
        earlier = PeftConfig.from_pretrained(source.adapter.name, **access)
        weights = load_peft_weights(source.adapter.name, device="cpu", **access)
        stacking.require_stackable(earlier, weights, source.adapter.name)
        inherited = stacking.write_token_rows(model, earlier, weights)
        model = add_lora(model, config, sorted({*inherited, *new_tokens()}))
        stacking.attach_earlier(model, earlier, weights)
    else:
        model = add_lora(model, config, new_tokens())
    cast((parameter for parameter in model.parameters() if parameter.requires_grad), precision.master)
    return model


def _load_base(
    source: ModelSource, config: Config, placement: Placement, dtype: torch.dtype
) -> PreTrainedModel | PeftModel:
    if source.in_memory is not None:
        if dtype == torch.float32:  # the user's own weights are widened, but never rounded
            cast(source.in_memory.parameters(), dtype)
        return source.in_memory.to(placement.device)
    if not config.train_from_scratch:
        assert source.base is not None
        return load_pretrained(source.base, config, placement, dtype=dtype)
    if source.adapter:
        raise UsageError("--train_from_scratch needs a model's config, and this is an adapter.")
    with sharding.while_loading(placement.zero3):
        model = AutoModelForCausalLM.from_config(
            source.config, dtype=dtype, trust_remote_code=config.trust_remote_code
        )
    placement.settle(model)
    return model.to(placement.device)


def load_pretrained(
    at: Location,
    config: Config,
    placement: Placement,
    /,
    kind: Any = AutoModelForCausalLM,
    supplied: Collection[str] = (),
    **options: Any,
) -> PreTrainedModel:
    """No weight may be missing from the files, but those that an adapter has `supplied`."""
    options = {"output_loading_info": True, **placement.loading_options(), **options}
    try:
        with sharding.while_loading(placement.zero3):
            model, loading = from_pretrained(kind.from_pretrained, "weights", at, config, **options)
    except SafetensorError as error:
        raise UsageError(f"The weights of {at.name} are damaged: {first_line(error)}") from None
    if missing := sorted(set(loading["missing_keys"]).difference(supplied)):
        raise UsageError(
            f"{at.name} lacks {len(missing)} of the model's weights, such as {missing[0]}, "
            f"which would be random. Is it a whole {type(model).__name__}?"
        )
    placement.settle(model)
    return model


def load_adapter(model: PreTrainedModel, at: Location, config: Config, trainable: bool = False) -> PeftModel:
    try:
        return PeftModel.from_pretrained(
            model, at.name, revision=at.revision, is_trainable=trainable, **hub_access(config)
        )
    except (ValueError, RuntimeError) as error:
        raise UsageError(f"The adapter {at.name} does not fit this model: {first_line(error)}") from None


def _continue_adapter(
    model: PreTrainedModel | PeftModel, source: ModelSource, config: Config, tokens: TemplateTokens | None
) -> PeftModel:
    if source.adapter:
        model = load_adapter(model, source.adapter, config, trainable=True)
    if model.active_peft_config.peft_type != "LORA":
        raise UsageError(
            f"Only LoRA adapters can be trained, not {model.active_peft_config.peft_type.value}."
        )
    model.set_requires_grad(model.active_adapter, True)
    if tokens and tokens.end not in source.stops:
        logger.warning(
            "The adapter does not train the template's end token %s, so the model may not learn to stop. "
            "A new adapter would.",
            source.tokenizer.decode([tokens.end]),
        )
    return model


def switch_off_dropout(model: nn.Module, keep_adapters: bool = False) -> bool:
    """Returns whether there was any."""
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
