"""Describes a model whose weights are not loaded yet: its config, tokenizer, adapters and quantization."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from peft import PeftModel
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from llmtune.core.config.model_options import ImageOptions, LoaderConfig
from llmtune.data.encoders.contexts import ContextReader
from llmtune.data.images.reader import ImageReader
from llmtune.errors import UsageError
from llmtune.models.families.conversion import Conversion
from llmtune.models.loading import rope
from llmtune.models.loading.adapters import base_weights
from llmtune.models.loading.expert_bits import quantizes_experts
from llmtune.models.loading.heads import Head, find_head
from llmtune.models.loading.lineage import Adapter
from llmtune.models.loading.locations import Location, fingerprint
from llmtune.models.loading.nesting import IN_PEFT, Nesting
from llmtune.models.loading.quantization import Quantization, stored_format

logger = logging.getLogger(__name__)

DEFAULT_CUTOFF = 2048
CLASSIFIER_HEADS = tuple(f"{IN_PEFT}{name}.weight" for name in ("classifier", "classifier.out_proj"))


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
        flags = [name for name in ImageOptions.model_fields if getattr(self.options, name)]
        if flags and not self.images:
            raise UsageError(f"--{flags[0]} has no effect: this model reads only text.")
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
        return sum(adapter.config.num_virtual_tokens for adapter in self.adapters[-1:] if adapter.is_prefix)

    @property
    def contexts(self) -> ContextReader | None:
        """Returns how it reads a record's context, if it does so apart from the chat."""
        return self.adapters[-1].context_reader(self.tokenizer) if self.adapters else None

    @property
    def is_classifier(self) -> bool:
        """Tells whether it is a sequence classifier of transformers. A run is what its stage made of it."""
        return not self.run and classifies(self.config, self.adapters)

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
        groups = [group.get("weights") or {} for group in (stored.get("config_groups") or {}).values()]
        named = stored.get("bits") or next((group.get("num_bits") for group in groups), None)
        return named or (4 if stored.get("load_in_4bit") else 8)

    @property
    def is_of_bitsandbytes(self) -> bool:
        return bool(self.quantization) or stored_format(self.config) == "bitsandbytes"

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

    def summary(self) -> dict[str, str]:
        weights = (
            f"in {self.quantization}" if self.quantization else self.is_quantized and "quantized as stored"
        )
        if self.is_mxfp4:
            weights = f"dequantized from MXFP4{self.in_bits}"
        summary = {"rope": rope.describe(self.config), "weights": weights}
        return {name: text for name, text in summary.items() if text}

    def quantized(self, quantization: Quantization) -> "ModelSource":
        """Returns the same model, to be quantized as it loads."""
        fitted = quantization.fitted(self.config, quantization.bits == 4 and quantizes_experts(self.options))
        if fitted.experts and self.options.use_kernels:  # a kernel from the Hub reads their weights directly
            raise UsageError(
                "--use_kernels cannot go with 4-bit experts. Remove it, or add --quantize_experts false."
            )
        if fitted.experts is False:
            logger.warning(
                "The fused experts, which are most of this model, are not quantized. "
                "That takes 4 bits and --quantize_experts true, in a run that does not train them whole."
            )
        return replace(self, quantization=fitted)

    def fingerprint(self) -> str:
        if self.in_memory is None:
            return fingerprint(*filter(None, [self.origin]), *(adapter.at for adapter in self.adapters))
        samples = [weight.flatten()[:8].tolist() for weight in base_weights(self.in_memory).values()]
        return hashlib.sha256(str(samples).encode()).hexdigest()

    def reads_ids_of(self, other: "ModelSource") -> bool:
        return self.tokenizer.get_vocab() == other.tokenizer.get_vocab()

    def cutoff_len(self, requested: int | None, taken: int = 0) -> int:
        """Resolves `--cutoff_len`, given that a prefix has `taken` some positions before the text."""
        limit = self.positions and self.positions - taken
        if limit is not None and limit < 2:
            raise UsageError(f"--pre_seq_len leaves no room in the model's {self.positions} positions.")
        if requested is None:
            return min(DEFAULT_CUTOFF, limit or DEFAULT_CUTOFF)
        if limit and limit < requested:
            if not rope.rope_of(self.config):
                raise UsageError(
                    f"--cutoff_len {requested} is more than the model's {limit} positions. Lower it."
                )
            logger.warning(
                "--cutoff_len %d is beyond the %d positions that the model knows. See --rope_scaling.",
                requested,
                limit,
            )
        return requested


def classifies(config: PreTrainedConfig, adapters: Sequence[Adapter] = ()) -> bool:
    return any("SequenceClassification" in name for name in config.architectures or []) or any(
        adapter.config.task_type == "SEQ_CLS" or any(key in adapter.keys for key in CLASSIFIER_HEADS)
        for adapter in adapters
    )
