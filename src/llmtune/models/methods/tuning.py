"""Makes a model ready to train: its vocabulary, its earlier adapters and the tuning method."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, PreTrainedModel

from llmtune.config.options import Config
from llmtune.distributed import sharding
from llmtune.errors import UsageError
from llmtune.models.loading.adapters import load_adapter, merge_all, stack_under
from llmtune.models.loading.hub_kernels import refuse_hub_kernels, use_hub_kernels
from llmtune.models.loading.lineage import Adapter, plan_start, refuse_new_shape
from llmtune.models.loading.loader import load_base, switch_off_dropout
from llmtune.models.loading.quantization import avoid_repacking, upcast_norms
from llmtune.models.loading.source import ModelSource
from llmtune.models.loading.vocabulary import fit_vocabulary, generation_config, seed_end_token, seed_tokens
from llmtune.models.methods import lora, prefix, stacking
from llmtune.models.methods.freeze import freeze
from llmtune.models.modules import text_modules, without_peft
from llmtune.models.placement import Placement, cast

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TemplateTokens:
    """The special tokens that a stage's sequences rely on."""

    end: int
    control: Sequence[int]


class Tuning:
    """Built before any weights are loaded, and refuses what cannot be trained."""

    def __init__(self, source: ModelSource, config: Config) -> None:
        self._source, self._config, method = source, config, config.finetuning_type
        self.start = plan_start(source.adapters, config)
        self._rewrites_base = method == "lora" and lora.rewrites_base(lora.settings(config))
        self._check()
        tokenizer, known = source.tokenizer, len(source.tokenizer)
        if config.new_special_tokens:
            added = {"extra_special_tokens": config.new_special_tokens}
            tokenizer.add_special_tokens(added, replace_extra_special_tokens=False)
        self._asked: list[int] = tokenizer.convert_tokens_to_ids(config.new_special_tokens)
        self._unknown = [token for token in self._asked if token >= known]

    @property
    def changes_base(self) -> bool:
        return bool(self.start.merged) or self._rewrites_base

    @property
    def is_new_adapter(self) -> bool:
        return not self.start.continued and not isinstance(self._source.in_memory, PeftModel)

    @property
    def prefix_length(self) -> int:
        is_prefix = self._config.finetuning_type == "prefix"
        return prefix.length_of(self._config, self.start.continued) if is_prefix else 0

    def describe(self, model: PreTrainedModel | PeftModel) -> str:
        config = self._config
        if config.finetuning_type == "lora":
            own = model.active_peft_config
            return f"{'DoRA' if own.use_dora else 'rsLoRA' if own.use_rslora else 'LoRA'} rank {own.r}"
        count = config.freeze_trainable_layers
        return {
            "full": "full",
            "freeze": f"the {'first' if count < 0 else 'last'} {abs(count)} layers",
            "prefix": f"a prefix of {self.prefix_length}" + ", projected" * config.prefix_projection,
        }[config.finetuning_type]

    def load(self, placement: Placement, tokens: TemplateTokens | None) -> PreTrainedModel | PeftModel:
        """The model on its device, with `requires_grad` on just the weights to train."""
        source, config, start = self._source, self._config, self.start
        model = self._load_base(placement)
        model.generation_config = generation_config(source, [tokens.end] if tokens else [])
        if config.disable_dropout and switch_off_dropout(model, keep_adapters=True):
            logger.info("The model's own dropout is off. --disable_dropout false keeps it.")
        grown = fit_vocabulary(model, source.tokenizer)
        model = merge_all(model, start.merged)
        if self.is_new_adapter and config.finetuning_type != "prefix":
            model = add_method(model, source, config, self._prepare_tokens(model, grown, tokens))
        else:
            self._warn_of_untrained_tokens(grown, tokens)
            model = self._continue(model)
        stack_under(model, start.stacked)
        cast((weight for weight in model.parameters() if weight.requires_grad), placement.precision.master)
        if config.upcast_layernorm:
            upcast_norms(model)
        return model

    def _check(self) -> None:
        source, config = self._source, self._config
        if source.is_quantized and not config.trains_adapter:
            how = "with --quantization_bit 0, or " if source.quantization else ""
            raise UsageError(
                f"--finetuning_type {config.finetuning_type} cannot train quantized weights. Use lora, or "
                f"load the model unquantized: {how}as an export."
            )
        if source.is_quantized and self._rewrites_base:
            raise UsageError("init_lora_weights in --lora_config would have to rewrite quantized weights.")
        self.start.refuse_to_merge(source.is_quantized)
        if config.train_from_scratch and source.adapters:
            raise UsageError("--train_from_scratch needs a model's config, and this is an adapter.")
        if isinstance(source.in_memory, PeftModel):
            refuse_new_shape(config, "the model in memory has its adapter")
            if config.finetuning_type != "lora" or source.in_memory.active_peft_config.peft_type != "LORA":
                raise UsageError("A PEFT model in memory must have a LoRA adapter, which is what is trained.")
        if self.start.continued:
            logger.info("The run trains a copy of the adapter %s further.", self.start.continued.at.name)

    def _load_base(self, placement: Placement) -> PreTrainedModel | PeftModel:
        source, config, precision = self._source, self._config, placement.precision
        dtype = precision.master if config.finetuning_type == "full" else precision.compute
        if (model := source.in_memory) is not None:
            if dtype == torch.float32:  # the user's own weights are widened, but never rounded
                cast(model.parameters(), dtype)
            avoid_repacking(model)
            if not source.is_quantized:
                model.to(placement.device)
            if config.use_kernels:
                use_hub_kernels(without_peft(model))
            return model
        if config.train_from_scratch:
            return self._from_scratch(placement, dtype)
        model = load_base(source, config, placement, dtype)
        if (quantizer := getattr(model, "hf_quantizer", None)) and not quantizer.is_trainable:
            raise UsageError(f"No gradient passes through this model's {model.quantization_method} weights.")
        return model

    def _from_scratch(self, placement: Placement, dtype: torch.dtype) -> PreTrainedModel:
        source, config, attention = self._source, self._config, placement.attention_options()
        if not config.use_kernels:
            refuse_hub_kernels(source.config, attention.get("attn_implementation"), config.model_name_or_path)
        with sharding.while_loading(placement.zero3):
            model = AutoModelForCausalLM.from_config(
                source.config, dtype=dtype, trust_remote_code=config.trust_remote_code, **attention
            )
        placement.settle(model)
        model.to(placement.device)
        if config.use_kernels:
            use_hub_kernels(model)
        return model

    def _prepare_tokens(
        self, model: PreTrainedModel, grown: list[int], tokens: TemplateTokens | None
    ) -> list[int]:
        """Gives new tokens their first rows, and returns all whose rows must be trained."""
        source, trained = self._source, {*grown, *self._asked}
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
        if grown and self._config.finetuning_type == "prefix" and not source.adapters:
            raise UsageError(
                "A prefix cannot learn the tokens that this model lacks. Use lora, or another --template."
            )
        if tokens and tokens.end not in source.stops:
            logger.warning(
                "The adapter does not train the template's end token %s, so the model may not learn to stop. "
                "A new LoRA would.",
                source.tokenizer.decode([tokens.end]),
            )

    def _continue(self, model: PreTrainedModel | PeftModel) -> PeftModel:
        if self._config.finetuning_type == "prefix":
            return add_method(model, self._source, self._config, earlier=self.start.continued)
        if self.start.continued:
            model = load_adapter(model, self.start.continued, trainable=True)
        model.set_requires_grad(model.active_adapter, True)
        return model


def add_method(
    model: PreTrainedModel,
    source: ModelSource,
    config: Config,
    token_ids: Sequence[int] = (),
    earlier: Adapter | None = None,
) -> PreTrainedModel | PeftModel:
    """Applies `--finetuning_type` to a model with no adapter. The rows of `token_ids` are trained too."""
    if config.finetuning_type == "lora":
        return lora.add_lora(model, config, token_ids)
    if config.finetuning_type == "prefix":
        return prefix.add_prefix(model, config, source.tokenizer.encode(prefix.OPENING), earlier)
    if config.finetuning_type == "freeze":
        freeze(model, config, has_new_tokens=bool(token_ids))
        return model
    model.requires_grad_(False)
    for module in text_modules(model).values():
        module.requires_grad_(True)
    return model
