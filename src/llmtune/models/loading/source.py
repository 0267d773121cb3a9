"""Reads all of a model but its weights, so that mistakes show before those are loaded."""

import copy
import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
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
    PreTrainedTokenizerBase,
)

from llmtune.core.config.model_options import ImageOptions, LoaderConfig
from llmtune.core.file_names import EXPORT_RECORD
from llmtune.data.chat.instructions import instructions_of, set_instructions
from llmtune.data.encoders.contexts import ContextReader
from llmtune.data.images.reader import ImageReader
from llmtune.errors import UsageError, first_line
from llmtune.models import families
from llmtune.models.experts import fused_experts
from llmtune.models.families.conversion import Conversion
from llmtune.models.loading import multimodal, rope
from llmtune.models.loading.adapters import base_weights
from llmtune.models.loading.bases import find_parts
from llmtune.models.loading.earlier import model_run, quantizes_experts, uses_4_bits
from llmtune.models.loading.foreign_adapters import as_loadable
from llmtune.models.loading.heads import Head, find_head
from llmtune.models.loading.lineage import Adapter
from llmtune.models.loading.locations import (
    Location,
    find_file,
    fingerprint,
    from_pretrained,
    locate,
    run_settings,
)
from llmtune.models.loading.nesting import IN_PEFT, Nesting
from llmtune.models.loading.provenance import require_unchanged
from llmtune.models.loading.quantization import Quantization, stored_format
from llmtune.models.loading.tokenizer import open_tokenizer, supply_special_tokens

logger = logging.getLogger(__name__)

DEFAULT_CUTOFF = 2048
_CLASSIFIER_HEADS = tuple(f"{IN_PEFT}{name}.weight" for name in ("classifier", "classifier.out_proj"))
_OF_ACCESS = ("trust_remote_code", "use_kernels", "cache_dir", "hub", "hub_token")


@dataclass(frozen=True)
class ModelSource:
    options: LoaderConfig  # it was opened with these
    base: Location | None  # None for a model that exists only in memory
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    generation: GenerationConfig
    adapters: Sequence[Adapter] = ()  # trained on `base` before this run, oldest first
    in_memory: PreTrainedModel | PeftModel | None = None
    run: dict[str, Any] = field(default_factory=dict)  # the settings of the run that it is, if any
    quantization: Quantization | None = None  # to apply as it loads
    conversion: Conversion | None = None  # writes `base`, if the checkpoint is not native
    is_rescaled: bool = False  # `config` has other RoPE settings than `base`
    nesting: Nesting | None = None  # if only the language model of a multimodal one is loaded
    images: ImageReader | None = None  # if the model is multimodal

    def __post_init__(self) -> None:
        given = [name for name in ImageOptions.model_fields if getattr(self.options, name)]
        if given and not self.images:
            raise UsageError(f"--{given[0]} has no effect: this model reads only text.")
        if self.is_mxfp4 and self.bits == 8:
            raise UsageError(
                "A model in MXFP4 cannot be loaded in 8 bits: nearly all of it is fused experts, which "
                "bitsandbytes quantizes only to 4. Use 4 bits, or none."
            )

    @property
    def kind(self) -> Any:
        """Returns the auto class that loads it as a language model."""
        return AutoModelForImageTextToText if self.images else AutoModelForCausalLM

    @property
    def origin(self) -> Location | None:
        """Returns the location of the base as it was published, before any conversion."""
        return self.conversion.origin if self.conversion else self.base

    @property
    def location(self) -> Location | None:
        """Returns the location of the weights that were trained last."""
        return self.adapters[-1].at if self.adapters else self.origin

    @property
    def stage(self) -> str | None:
        return self.run.get("stage")

    @property
    def positions(self) -> int | None:
        return rope.positions(self.config)

    @property
    def text_positions(self) -> int | None:
        """Counts the positions that are left for text after a trained prefix."""
        return self.positions and self.positions - self.prefix_length

    @property
    def prefix_length(self) -> int:
        return sum(each.config.num_virtual_tokens for each in self.adapters[-1:] if each.is_prefix)

    @property
    def contexts(self) -> ContextReader | None:
        """Returns how it reads a context, if it has a hypernetwork."""
        shape = self.adapters[-1].hypernet if self.adapters else None
        return ContextReader(self.tokenizer, shape.chunk_len) if shape else None

    @property
    def is_classifier(self) -> bool:
        """Tells whether it is a sequence classifier of transformers. A run is what its stage made of it."""
        return not self.run and _is_classifier(self.config, self.adapters)

    @property
    def is_reward_model(self) -> bool:
        """Tells whether it has a value head that gives rewards, from an rm run or from another tool."""
        return "gives_scores" in self.run or not (self.is_classifier or self.foreign_head is None)

    @property
    def gives_scores(self) -> bool:
        """Tells whether it gives scores rather than text. Every command goes by this."""
        return self.is_classifier or self.is_reward_model

    @property
    def if_a_policy(self) -> str:
        """Returns an ending for an error that refuses a reward model. A critic's head looks the same."""
        is_in_doubt = self.is_reward_model and not self.run
        return " If it is another tool's PPO policy, add --ignore_value_head." if is_in_doubt else ""

    @cached_property
    def foreign_head(self) -> Head | None:
        """Returns the head of another tool's reward model, or of a classifier."""
        if self.run or self.in_memory is not None or self.options.ignore_value_head:
            return None
        locations = [*(adapter.at for adapter in reversed(self.adapters)), *filter(None, [self.origin])]
        return None if self.options.train_from_scratch else find_head(locations, self.options)

    @property
    def is_mxfp4(self) -> bool:
        """Tells whether the model is dequantized from MXFP4 as it loads. That format passes no gradient."""
        return self.in_memory is None and stored_format(self.config) == "mxfp4"

    @property
    def stays_as_stored(self) -> bool:
        """Tells whether the model is stored quantized, and computes in that format."""
        return bool(getattr(self.config, "quantization_config", None)) and not self.is_mxfp4

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization) or self.stays_as_stored

    @property
    def bits(self) -> int:
        """Returns the bits of a quantized weight, or 0 if the model is not quantized."""
        if self.quantization:
            return self.quantization.bits
        if not self.stays_as_stored:
            return 0
        stored = self.config.to_dict()["quantization_config"]
        return stored.get("bits", 8 if stored.get("load_in_8bit") else 4)

    @property
    def stops(self) -> list[int]:
        """Returns the tokens that end generation before any training."""
        declared = self.generation.eos_token_id
        tokens = [*(declared if isinstance(declared, list) else [declared]), self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(tokens) if token is not None]

    @property
    def in_bits(self) -> str:
        """Returns an ending for a description, such as ", in 8 bits"."""
        return f", in {self.quantization}" if self.quantization else ""

    def facts(self) -> dict[str, str]:
        weights = (
            f"in {self.quantization}" if self.quantization else self.is_quantized and "quantized as stored"
        )
        if self.is_mxfp4:
            weights = f"dequantized from MXFP4{self.in_bits}"
        facts = {"rope": rope.describe(self.config), "weights": weights}
        return {name: text for name, text in facts.items() if text}

    def quantized(self, quantization: Quantization) -> "ModelSource":
        """Returns the same model, to be quantized as it loads."""
        fitted = quantization.fitted(self.config, quantization.bits == 4 and quantizes_experts(self.options))
        if fitted.experts:
            _require_plain_experts(self.adapters, self.options)
        elif fitted.experts is False:
            logger.warning(
                "The fused experts, which are most of this model, are not quantized. "
                "That takes 4 bits and --quantize_experts true, in a run that does not train them."
            )
        return replace(self, quantization=fitted)

    def fingerprint(self) -> str:
        if self.in_memory is None:
            return fingerprint(*filter(None, [self.origin]), *(each.at for each in self.adapters))
        samples = [weight.flatten()[:8].tolist() for weight in base_weights(self.in_memory).values()]
        return hashlib.sha256(str(samples).encode()).hexdigest()

    def reads_ids_of(self, other: "ModelSource") -> bool:
        return self.tokenizer.get_vocab() == other.tokenizer.get_vocab()

    def cutoff_len(self, asked: int | None, taken: int = 0) -> int:
        """Resolves `--cutoff_len`, given that a prefix has `taken` some positions before the text."""
        limit = self.positions and self.positions - taken
        if limit is not None and limit < 2:
            raise UsageError(f"--pre_seq_len leaves no room in the model's {self.positions} positions.")
        if asked is None:
            return min(DEFAULT_CUTOFF, limit or DEFAULT_CUTOFF)
        if limit and limit < asked:
            if not rope.rope_of(self.config):
                raise UsageError(
                    f"--cutoff_len {asked} is more than the model's {limit} positions. Lower it."
                )
            logger.warning(
                "--cutoff_len %d is beyond the %d positions that the model knows. See --rope_scaling.",
                asked,
                limit,
            )
        return asked


def open_model(options: LoaderConfig, causal: bool = True) -> ModelSource:
    """Opens a model to load with its lm_head. If not `causal`, a reward model gets its own head instead."""
    given = options.model_name_or_path
    if not isinstance(given, str):
        return _open_in_memory(given, options)

    if (path := Path(given)).suffix.lower() == ".gguf" or (
        any(path.glob("*.gguf")) and (path / EXPORT_RECORD).exists()
    ):
        raise UsageError(
            f"{given} is in GGUF, which only `llmtune serve` takes. Give the run or the model that it came "
            "from."
        )
    published, adapters = find_parts(given, options)
    base, conversion = families.native(published, options)
    newest = adapters[-1].at if adapters else base

    def newest_with(file: str) -> Location:
        return next((each.at for each in reversed(adapters) if find_file(each.at, file, options)), base)

    if not find_file(base, "config.json", options):
        raise UsageError(f"{base.name} has no config.json. Is it a model, or a run that has not saved yet?")
    config = from_pretrained(AutoConfig.from_pretrained, "config", base, options)
    if stored_format(config) == "mxfp4":
        config.dtype = config.dtype or torch.bfloat16  # which holds every MXFP4 value exactly
        if options.train_from_scratch:
            del config.quantization_config
    if is_language_model := causal or not _is_classifier(config, adapters):
        _require_causal(config, given)
    nesting, is_whole = Nesting.of(config), multimodal.is_multimodal(config)
    is_whole &= not (_is_classifier(config) or (nesting and multimodal.resumes_on_text_alone(options)))
    generation = GenerationConfig.from_model_config(config)
    if file := find_file(newest_with("generation_config.json"), "generation_config.json", options):
        try:
            generation = GenerationConfig.from_pretrained(file.parent)
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise UsageError(f"Cannot read {file}: {first_line(error)}") from None
    tokenizer = open_tokenizer(newest_with("tokenizer_config.json"), options)
    if is_whole and not options.tokenizer_name_or_path:
        multimodal.use_processors_template(tokenizer, newest_with("tokenizer_config.json"), options)
    for adapter in adapters:
        if max(adapter.token_ids, default=0) >= len(tokenizer):
            raise UsageError(
                f"{adapter.at.name} has tokens that the tokenizer lacks. Give it as --tokenizer_name_or_path."
            )
    if is_language_model:
        supply_special_tokens(tokenizer, generation, config.get_text_config())

    run = run_settings(newest, options)
    set_instructions(tokenizer, run | instructions_of(tokenizer))  # format version 1 has them only in `run`
    require_unchanged(base, adapters, options, is_reward_model="gives_scores" in run)
    asked = {name: value for name in Quantization.FLAGS if (value := getattr(options, name)) is not None}
    quantization = Quantization.of(run | asked)
    if getattr(config, "quantization_config", None) and stored_format(config) != "mxfp4":
        if options.quantization_bit is not None:
            raise UsageError(f"--quantization_bit has no effect: {given} is stored quantized. Remove it.")
        quantization = None
    _refuse_idle_flag(options, quantization)
    is_rescaled = rope.scale(config, options)
    adapters = as_loadable(adapters, config, len(tokenizer), options, conversion, nesting, is_whole)
    places = [*(each.at for each in reversed(adapters)), base]
    source = ModelSource(
        *(options, base, config, tokenizer, generation, adapters),
        run=run,
        conversion=conversion,
        is_rescaled=is_rescaled,
        nesting=None if is_whole else nesting,
        images=multimodal.open_images(config, tokenizer, places, run, options) if is_whole else None,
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
    own: dict[str, Any] = {"model_name_or_path": name, "model_revision": revision, "quantization_bit": bits}
    other = LoaderConfig(**own, **access, **same)
    if bits == 4 and model_run(other).get("quantization_bit") != 4:  # a 4-bit run stays as it was trained
        other = other.replace(quantize_experts=quantizes_experts(options))
    return open_model(other, causal)


def _refuse_idle_flag(options: LoaderConfig, quantization: Quantization | None) -> None:
    if options.quantize_experts and not uses_4_bits(options, quantization):
        raise UsageError("--quantize_experts has no effect without --quantization_bit 4.")


def _require_plain_experts(adapters: Sequence[Adapter], options: LoaderConfig) -> None:
    """An adapter on the experts reads their weights directly, and so does a kernel from the Hub."""
    adapting = (each.at.name for each in adapters if any(".experts." in key for key in each.keys))
    if name := next(adapting, None):
        raise UsageError(
            f"{name} adapts the experts, which needs them unquantized. Add --quantize_experts false."
        )
    if options.use_kernels:
        raise UsageError(
            "--use_kernels cannot go with 4-bit experts. Remove it, or add --quantize_experts false."
        )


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
    if multimodal.is_multimodal(model.config):
        if origin and not options.tokenizer_name_or_path:
            multimodal.use_processors_template(tokenizer, origin, options)
        images = multimodal.open_images(model.config, tokenizer, [origin] if origin else [], {}, options)
    if origin and options.trains_adapter and not _is_unchanged(model, origin, options):
        origin = None  # so the run keeps a copy, for its adapter to load on
    return ModelSource(options, origin, model.config, tokenizer, generation, in_memory=model, images=images)


def _is_unchanged(model: PreTrainedModel | PeftModel, origin: Location, options: LoaderConfig) -> bool:
    """Tells whether the model still equals the one at `origin`, whose weights are only mapped from disk."""
    settings: dict[str, Any] = {"use_kernels": False, "attn_implementation": "eager"}
    try:
        if stored_format(from_pretrained(AutoConfig.from_pretrained, "config", origin, options)) == "mxfp4":
            settings["quantization_config"] = Mxfp4Config(dequantize=True)
        kind = AutoModelForImageTextToText if multimodal.is_multimodal(model.config) else AutoModelForCausalLM
        stored = from_pretrained(kind.from_pretrained, "weights", origin, options, **settings)
    except UsageError:
        return False
    live, weights = base_weights(model), stored.state_dict()
    return (
        rope.rope_of(stored.config) == rope.rope_of(model.config)
        and weights.keys() == live.keys()
        and all(live[key].equal(weights[key].to(live[key])) for key in live)
    )


def _is_classifier(config: PreTrainedConfig, adapters: Sequence[Adapter] = ()) -> bool:
    return any("SequenceClassification" in name for name in config.architectures or []) or any(
        adapter.config.task_type == "SEQ_CLS" or any(key in adapter.keys for key in _CLASSIFIER_HEADS)
        for adapter in adapters
    )


def _count_classes(config: PreTrainedConfig, adapter: Adapter) -> None:
    """The base's config does not know the classes of a head that an adapter brings."""
    for key in {f"{IN_PEFT}score.weight", *_CLASSIFIER_HEADS}.intersection(adapter.keys):
        config.num_labels = len(adapter.weights()[key])


def _require_causal(config: PreTrainedConfig, name: str) -> None:
    kind = type(config)
    if getattr(config, "is_encoder_decoder", False):
        what = "an encoder-decoder"
    elif kind in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        what = "an encoder-only"
    elif not (
        kind in MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map") or multimodal.is_multimodal(config)
    ):
        what = "a"
    else:
        return
    raise UsageError(f"{name} is {what} {config.model_type} model, not a causal language model.")
