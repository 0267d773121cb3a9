"""Makes a model ready to train: its vocabulary, its earlier adapters and the tuning method."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from llmtune.core.config.tuning_options import TuningConfig
from llmtune.distributed import sharding
from llmtune.distributed.precision import cast
from llmtune.errors import UsageError
from llmtune.models.hypernet.method import HypernetMethod
from llmtune.models.loading.adapters import merge_all, stack_under
from llmtune.models.loading.hub_kernels import refuse_hub_kernels, use_hub_kernels
from llmtune.models.loading.loader import load_base, switch_off_dropout
from llmtune.models.loading.quantization import avoid_repacking, upcast_norms
from llmtune.models.loading.source import ModelSource
from llmtune.models.loading.vocabulary import (
    fit_vocabulary,
    generation_config,
    look_up_trained_rows,
    seed_end_token,
    seed_tokens,
)
from llmtune.models.methods import stacking
from llmtune.models.methods.freeze import Freeze, Full
from llmtune.models.methods.lora import Lora
from llmtune.models.methods.method import Method
from llmtune.models.methods.oft import Oft
from llmtune.models.methods.prefix import Prefix
from llmtune.models.modules import without_peft
from llmtune.models.placement import Placement

logger = logging.getLogger(__name__)

METHODS: dict[str, type[Method]] = {
    "lora": Lora,
    "oft": Oft,
    "full": Full,
    "freeze": Freeze,
    "prefix": Prefix,
    "hypernet": HypernetMethod,
}


@dataclass(frozen=True)
class TemplateTokens:
    """Names the special tokens that a stage's sequences rely on."""

    end: int
    control: Sequence[int]


class Tuning:
    """This is built before any weights are loaded, and refuses what cannot be trained."""

    def __init__(self, source: ModelSource, config: TuningConfig) -> None:
        self._source, self._config = source, config
        self.method = METHODS[config.finetuning_type](config, source)
        self.start = self.method.start
        self._check()
        tokenizer, known = source.tokenizer, len(source.tokenizer)
        if config.new_special_tokens:
            added = {"extra_special_tokens": config.new_special_tokens}
            tokenizer.add_special_tokens(added, replace_extra_special_tokens=False)
        self._new_token_ids: list[int] = tokenizer.convert_tokens_to_ids(config.new_special_tokens)
        self._unknown = [token for token in self._new_token_ids if token >= known]

    @property
    def changes_base(self) -> bool:
        return self.start.changes_base or self.method.rewrites_base

    @property
    def is_new_adapter(self) -> bool:
        return not self.start.continued and not isinstance(self._source.in_memory, PeftModel)

    def load(self, placement: Placement, tokens: TemplateTokens | None) -> PreTrainedModel | PeftModel:
        """Returns the model on its device, with `requires_grad` on just the weights to train."""
        source, config, start = self._source, self._config, self.start
        model = self._load_base(placement)
        model.generation_config = generation_config(source, [tokens.end] if tokens else [])
        if config.disable_dropout and switch_off_dropout(model, keep_adapters=True):
            logger.info("The model's own dropout is off. --disable_dropout false keeps it.")
        grown = fit_vocabulary(model, source.tokenizer)
        model = merge_all(model, start.merged)
        if self.is_new_adapter and not self.method.prefix_length:
            model = self.method.apply(model, self._prepare_tokens(model, grown, tokens))
        else:
            self._warn_of_untrained_tokens(grown, tokens)
            model = self.method.apply(model) if self.is_new_adapter else self.method.resume(model)
        stack_under(model, start.stacked)
        look_up_trained_rows(model)
        cast((weight for weight in model.parameters() if weight.requires_grad), placement.precision.master)
        if config.upcast_layernorm:
            upcast_norms(model)
        return model

    def _check(self) -> None:
        source, config = self._source, self._config
        if config.changed_parts and not source.images:
            raise UsageError(f"--{config.changed_parts[0]} has no effect: this model reads only text.")
        if config.freeze_language_model and config.freeze_vision_tower:
            if config.freeze_multi_modal_projector:
                raise UsageError("--freeze_language_model leaves nothing to train. Unfreeze another part.")
            if self.method.trains_adapter:
                raise UsageError("The projector alone is trained whole. Use --finetuning_type full.")
        if source.is_quantized and not self.method.trains_adapter:
            how = "with --quantization_bit 0, or " if source.quantization else ""
            raise UsageError(
                f"--finetuning_type {config.finetuning_type} cannot train quantized weights. Use lora, or "
                f"load the model unquantized: {how}as an export."
            )
        if source.is_quantized and self.method.rewrites_base:
            raise UsageError("init_lora_weights in --lora_config would have to rewrite quantized weights.")
        self.start.refuse_to_merge(source.is_quantized)
        if source.options.train_from_scratch and source.adapters:
            raise UsageError("--train_from_scratch needs a model's config, and this is an adapter.")
        if isinstance(source.in_memory, PeftModel):
            self.method.check_adapter_in_memory(source.in_memory)
        if self.start.continued:
            logger.info("The run trains a copy of the adapter %s further.", self.start.continued.at.name)

    def _load_base(self, placement: Placement) -> PreTrainedModel | PeftModel:
        source, config, precision = self._source, self._source.options, placement.precision
        dtype = precision.master if self.method.trains_all_weights else precision.compute
        if (model := source.in_memory) is not None:
            if dtype == torch.float32:  # the user's own weights are widened, but never rounded
                cast(model.parameters(), dtype)
            avoid_repacking(model)
            if not source.is_quantized:
                placement.move(model)
            if config.use_kernels:
                use_hub_kernels(without_peft(model))
            return model
        if config.train_from_scratch:
            return self._from_scratch(placement, dtype)
        model = load_base(source, placement, dtype)
        if (quantizer := getattr(model, "hf_quantizer", None)) and not quantizer.is_trainable:
            raise UsageError(f"No gradient passes through this model's {model.quantization_method} weights.")
        return model

    def _from_scratch(self, placement: Placement, dtype: torch.dtype) -> PreTrainedModel:
        source, config, attention = self._source, self._source.options, placement.attention_options()
        if not config.use_kernels:
            refuse_hub_kernels(source.config, attention.get("attn_implementation"), config.model_name_or_path)
        with sharding.while_loading(placement.zero3, placement.fsdp):
            model = source.kind.from_config(
                source.config, dtype=dtype, trust_remote_code=config.trust_remote_code, **attention
            )
        placement.settle(model)
        placement.move(model)
        if config.use_kernels:
            use_hub_kernels(model)
        return model

    def _prepare_tokens(
        self, model: PreTrainedModel, grown: list[int], tokens: TemplateTokens | None
    ) -> list[int]:
        """Gives new tokens their first rows, and returns all whose rows must be trained."""
        source, trained = self._source, {*grown, *self._new_token_ids}
        seed_tokens(model, self._unknown)
        for adapter in self.start.stacked:
            trained.update(stacking.write_token_rows(model, adapter.config, adapter.weights()))
        if tokens and tokens.end not in source.stops:
            is_new = tokens.end in grown or tokens.end in self._unknown
            seed_end_token(model, tokens.end, source.tokenizer.eos_token_id, is_new)
            trained |= set(tokens.control) - set(source.stops)
        return sorted(trained)

    def _warn_of_untrained_tokens(self, grown: list[int], tokens: TemplateTokens | None) -> None:
        source = self._source
        if grown and self.method.prefix_length and not source.adapters:
            raise UsageError(
                "A prefix cannot learn the tokens that this model lacks. Use lora, or another --template."
            )
        if tokens and tokens.end not in source.stops:
            logger.warning(
                "The adapter does not train the template's end token %s, so the model may not learn to stop. "
                "A new LoRA would.",
                source.tokenizer.decode([tokens.end]),
            )
