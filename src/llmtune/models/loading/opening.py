"""Reads all of a model but its weights, so that mistakes show before those are loaded."""

import copy
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    Mxfp4Config,
    PreTrainedConfig,
    PreTrainedModel,
)

from llmtune.core.config.model_options import LoaderConfig
from llmtune.core.file_names import EXPORT_RECORD
from llmtune.core.upgrade.models import began_without_towers
from llmtune.data.chat.instructions import instructions_of, set_instructions
from llmtune.errors import UsageError, first_line
from llmtune.models import families
from llmtune.models.experts import fused_experts
from llmtune.models.loading import rope
from llmtune.models.loading.adapters import base_weights
from llmtune.models.loading.bases import find_parts
from llmtune.models.loading.expert_bits import model_run, quantizes_experts, uses_4_bits
from llmtune.models.loading.foreign_adapters import as_loadable
from llmtune.models.loading.lineage import Adapter
from llmtune.models.loading.locations import (
    Location,
    find_file,
    from_pretrained,
    locate,
    run_settings,
)
from llmtune.models.loading.nesting import IN_PEFT, Nesting
from llmtune.models.loading.provenance import require_unchanged
from llmtune.models.loading.quantization import Quantization, stored_format
from llmtune.models.loading.source import CLASSIFIER_HEADS, ModelSource, classifies
from llmtune.models.loading.tokenizer import open_tokenizer, supply_special_tokens
from llmtune.models.vision import processor

_OF_ACCESS = ("trust_remote_code", "use_kernels", "cache_dir", "hub", "hub_token")


def open_model(options: LoaderConfig, causal: bool = True) -> ModelSource:
    """Opens a model to load with its lm_head. If not `causal`, a reward model gets its own head instead."""
    name = options.model_name_or_path
    if not isinstance(name, str):
        return _open_in_memory(name, options)

    if (path := Path(name)).suffix.lower() == ".gguf" or (
        any(path.glob("*.gguf")) and (path / EXPORT_RECORD).exists()
    ):
        raise UsageError(
            f"{name} is in GGUF, which only `llmtune serve` takes. Give the run or the model that it came "
            "from."
        )
    published, adapters = find_parts(name, options)
    base, conversion = families.native(published, options)
    newest = adapters[-1].at if adapters else base

    def newest_with(file: str) -> Location:
        return next(
            (adapter.at for adapter in reversed(adapters) if find_file(adapter.at, file, options)), base
        )

    if not find_file(base, "config.json", options):
        raise UsageError(f"{base.name} has no config.json. Is it a model, or a run that has not saved yet?")
    config = from_pretrained(AutoConfig.from_pretrained, "config", base, options)
    if stored_format(config) == "mxfp4":
        config.dtype = config.dtype or torch.bfloat16  # which holds every MXFP4 value exactly
        if options.train_from_scratch:
            del config.quantization_config
    if is_language_model := causal or not classifies(config, adapters):
        _require_causal(config, name)
    nesting, with_towers = Nesting.of(config), processor.is_multimodal(config)
    with_towers &= not (classifies(config) or (nesting and began_without_towers(options.resumed_run)))
    generation = GenerationConfig.from_model_config(config)
    if file := find_file(newest_with("generation_config.json"), "generation_config.json", options):
        try:
            generation = GenerationConfig.from_pretrained(file.parent)
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise UsageError(f"Cannot read {file}: {first_line(error)}") from None
    tokenizer = open_tokenizer(newest_with("tokenizer_config.json"), options)
    if with_towers and not options.tokenizer_name_or_path:
        processor.use_processors_template(tokenizer, newest_with("tokenizer_config.json"), options)
    for adapter in adapters:
        if max(adapter.token_ids, default=0) >= len(tokenizer):
            raise UsageError(
                f"{adapter.at.name} has tokens that the tokenizer lacks. Give it as --tokenizer_name_or_path."
            )
    if is_language_model:
        supply_special_tokens(tokenizer, generation, config.get_text_config())

    run = run_settings(newest, options)
    set_instructions(tokenizer, run | instructions_of(tokenizer))  # another tokenizer's template lacks them
    require_unchanged(base, adapters, options, is_reward_model="gives_scores" in run)
    flags = {name: value for name in Quantization.FLAGS if (value := getattr(options, name)) is not None}
    quantization = Quantization.of(run | flags)
    if getattr(config, "quantization_config", None) and stored_format(config) != "mxfp4":
        if options.quantization_bit is not None:
            raise UsageError(f"--quantization_bit has no effect: {name} is stored quantized. Remove it.")
        quantization = None
    _refuse_idle_flag(options, quantization)
    is_rescaled = rope.scale(config, options)
    adapters = as_loadable(adapters, config, len(tokenizer), options, conversion, nesting, with_towers)
    locations = [*(adapter.at for adapter in reversed(adapters)), base]
    source = ModelSource(
        *(options, base, config, tokenizer, generation, adapters),
        run=run,
        conversion=conversion,
        is_rescaled=is_rescaled,
        nesting=None if with_towers else nesting,
        images=processor.open_images(config, tokenizer, locations, run, options) if with_towers else None,
    )
    if not causal and source.is_reward_model:
        source = replace(source, options=options.replace(has_value_head=True))
    elif not causal and source.is_classifier and adapters:
        _count_classes(config, adapters[-1])
    return source.quantized(quantization) if quantization else source


def open_other(
    name: str,
    options: LoaderConfig,
    bits: int | None,
    causal: bool = True,
    revision: str | None = None,
) -> ModelSource:
    """Opens a model beside the trained one. It inherits only the flags that give access."""
    access = {flag: getattr(options, flag) for flag in _OF_ACCESS}
    details = ("quantization_type", "double_quantization") if bits == options.quantization_bit else ()
    same = {flag: getattr(options, flag) for flag in details}
    model_flags: dict[str, Any] = {
        "model_name_or_path": name,
        "model_revision": revision,
        "quantization_bit": bits,
    }
    other = LoaderConfig(**model_flags, **access, **same)
    if bits == 4 and model_run(other).get("quantization_bit") != 4:  # a 4-bit run stays as it was trained
        other = other.replace(quantize_experts=quantizes_experts(options))
    return open_model(other, causal)


def _refuse_idle_flag(options: LoaderConfig, quantization: Quantization | None) -> None:
    if options.quantize_experts and not uses_4_bits(options, quantization):
        raise UsageError("--quantize_experts has no effect without --quantization_bit 4.")


def _open_in_memory(model: Any, options: LoaderConfig) -> ModelSource:
    if not isinstance(model, PreTrainedModel | PeftModel) or model.get_output_embeddings() is None:
        raise UsageError(f"The model must be a name or a causal language model, not {type(model).__name__}.")
    _refuse_idle_flag(options, None)
    if any(hasattr(weight, "quant_state") for weight in fused_experts(model).values()):
        raise UsageError("A model with 4-bit experts cannot be given in memory. Give the folder of its run.")
    origin = None
    if model.name_or_path:
        with suppress(UsageError):  # the model no longer needs its files
            origin = locate(model.name_or_path, None, options)
    tokenizer, generation = open_tokenizer(origin, options), copy.deepcopy(model.generation_config)
    supply_special_tokens(tokenizer, generation)
    images = None
    if processor.is_multimodal(model.config):
        if origin and not options.tokenizer_name_or_path:
            processor.use_processors_template(tokenizer, origin, options)
        images = processor.open_images(model.config, tokenizer, [origin] if origin else [], {}, options)
    if origin and options.trains_adapter and not _is_unchanged(model, origin, options):
        origin = None  # so the run keeps a copy, for its adapter to load on
    return ModelSource(options, origin, model.config, tokenizer, generation, in_memory=model, images=images)


def _is_unchanged(model: PreTrainedModel | PeftModel, origin: Location, options: LoaderConfig) -> bool:
    """Tells whether the model still equals the one at `origin`, whose weights are only mapped from disk."""
    settings: dict[str, Any] = {"use_kernels": False, "attn_implementation": "eager"}
    try:
        if stored_format(from_pretrained(AutoConfig.from_pretrained, "config", origin, options)) == "mxfp4":
            settings["quantization_config"] = Mxfp4Config(dequantize=True)
        kind = AutoModelForImageTextToText if processor.is_multimodal(model.config) else AutoModelForCausalLM
        stored = from_pretrained(kind.from_pretrained, "weights", origin, options, **settings)
    except UsageError:
        return False
    live, weights = base_weights(model), stored.state_dict()
    return (
        rope.rope_of(stored.config) == rope.rope_of(model.config)
        and weights.keys() == live.keys()
        and all(live[key].equal(weights[key].to(live[key])) for key in live)
    )


def _count_classes(config: PreTrainedConfig, adapter: Adapter) -> None:
    """The base's config does not know the classes of a head that an adapter brings."""
    for key in {f"{IN_PEFT}score.weight", *CLASSIFIER_HEADS}.intersection(adapter.keys):
        config.num_labels = len(adapter.weights()[key])


def _require_causal(config: PreTrainedConfig, name: str) -> None:
    kind = type(config)
    if getattr(config, "is_encoder_decoder", False):
        what = "an encoder-decoder"
    elif kind in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        what = "an encoder-only"
    elif not (
        kind in MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map") or processor.is_multimodal(config)
    ):
        what = "a"
    else:
        return
    raise UsageError(f"{name} is {what} {config.model_type} model, not a causal language model.")
