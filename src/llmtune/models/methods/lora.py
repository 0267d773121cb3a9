"""Trains a LoRA adapter: a new one, or one that the model comes with."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from llmtune.core.config.tuning_options import LoraOptions, TuningConfig
from llmtune.core.upgrade.models import continued_its_adapter, targets_with_experts
from llmtune.distributed.sharding import while_adapting
from llmtune.errors import UsageError, did_you_mean, first_line
from llmtune.models.experts import adapting_experts, compute_from_factors, fused_experts
from llmtune.models.loading.adapters import load_adapter
from llmtune.models.loading.lineage import Adapter, Start
from llmtune.models.loading.source import ModelSource
from llmtune.models.loading.vocabulary import per_layer_tables
from llmtune.models.methods.expert_targets import (
    DOWN_NAMES,
    UP_NAMES,
    expert_rank,
    expert_tensors,
    in_picked_layers,
    target_experts,
)
from llmtune.models.methods.method import Method
from llmtune.models.methods.stacking import rewrites_base
from llmtune.models.methods.targets import (
    EXPERT_LAYERS,
    are_adapted,
    briefly,
    linear_layers,
    means_all,
    named_layers,
    tower_layers,
)
from llmtune.models.modules import select

logger = logging.getLogger(__name__)

_HAVE_FLAGS = {
    "r": "lora_rank",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "target_modules": "lora_target",
    "modules_to_save": "additional_target",
    "use_dora": "use_dora",
    "use_rslora": "use_rslora",
    "trainable_token_indices": "new_special_tokens",
    "task_type": "stage",
}
_NOT_SUPPORTED = (
    "inference_mode",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "megatron_config",
)
_INITS_FROM_DATA = ("eva", "corda", "astra", "lora_ga", "loftq")
_NOT_ON_EXPERTS = re.compile(r"target_parameters|lora_bias|use_|(?!runtime)\w+_config")  # or LoRA's variants
_PICK_LAYERS = {"layers_to_transform", "layers_pattern", "exclude_modules"}
_BY_PEFT = r".*\.gate_up_proj"  # in `rank_pattern`, once peft has extended the targets to the experts
_EMBEDDINGS = re.compile("embed|wte|lm_head")


class Lora(Method):
    trains_adapter = True

    def __init__(self, config: TuningConfig, source: ModelSource) -> None:
        super().__init__(config, source)
        self.rewrites_base = rewrites_base(_settings(config))

    def plan_start(self, adapters: Sequence[Adapter]) -> Start:
        config, last = self.config, adapters[-1]
        if last.merge_error:  # which the run then raises
            return Start(merged=adapters)
        is_lora = isinstance(last.config, LoraConfig)
        if self.source.options.adapter_name_or_path and not config.create_new_adapter:
            self._refuse_new_shape(
                last.config, f"{last.at.name} is trained on as it is. For a new one, add --create_new_adapter"
            )
            if not is_lora:
                raise UsageError(
                    f"{last.at.name} is not LoRA, so cannot be trained on. Add --create_new_adapter."
                )
            return Start.continuing(adapters)
        if self._stacks_on(adapters):
            return Start(stacked=adapters)
        if is_lora and not config.create_new_adapter and not self._shape_flags():
            return Start.continuing(adapters)
        return Start(merged=adapters)

    def check_adapter_in_memory(self, model: PeftModel) -> None:
        self._refuse_new_shape(model.active_peft_config, "the model in memory has its adapter")
        if model.active_peft_config.peft_type != "LORA":
            super().check_adapter_in_memory(model)

    def apply(self, model: PreTrainedModel, token_ids: Sequence[int] = ()) -> PeftModel:
        resumed_targets = targets_with_experts(self.source.options.resumed_run)
        had_experts = self.config.lora_expert_rank == 0 and not EXPERT_LAYERS.isdisjoint(resumed_targets)
        return _add_lora(model, self.config, token_ids, had_experts, *self.trained_image_parts(model))

    def resume(self, model: PreTrainedModel | PeftModel) -> PeftModel:
        if self.start.continued:
            model = load_adapter(model, self.start.continued, trainable=True)
        is_explicit = "lora_target" in self.config.model_fields_set
        if is_explicit and not are_adapted(model.get_base_model(), "lora_target", self.config.lora_target):
            raise UsageError("--lora_target has no effect: the adapter that is trained on has other targets.")
        if self.config.lora_expert_rank not in (None, *(_expert_ranks(model) or [0])):
            raise UsageError("--lora_expert_rank has no effect: the adapter that is trained on has another.")
        compute_from_factors(model)  # one in memory comes with peft's code
        _set_dropout(model, self.config.lora_dropout)
        model.set_requires_grad(model.active_adapter, True)
        return model

    def learning_rates(self, model: nn.Module, rate: float) -> dict[nn.Module, float]:
        if not (ratio := self.config.loraplus_lr_ratio):
            return {}
        layers: list[Any] = [module for module in model.modules() if isinstance(module, LoraLayer)]
        parts = (part for layer in layers for part in (layer.lora_B, layer.lora_magnitude_vector))
        return {nn.ModuleList(parts): ratio * rate}

    def describe(self, model: PeftModel) -> str:
        lora = model.active_peft_config
        text = f"{'DoRA' if lora.use_dora else 'rsLoRA' if lora.use_rslora else 'LoRA'} rank {lora.r}"
        ranks = " or ".join(map(str, sorted(_expert_ranks(model))))
        return f"{text}, and {ranks} on each expert" if ranks else text

    def _stacks_on(self, adapters: Sequence[Adapter]) -> bool:
        """Tells whether all adapters, with the new one, only add products of two matrices to the weights."""
        config = self.config
        if not all(adapter.is_stackable for adapter in adapters):
            return False
        if any(adapter.config.target_parameters for adapter in adapters):
            names = {name.rpartition(".")[2] for name in config.lora_target}
            is_one_tensor = names.isdisjoint(UP_NAMES) != names.isdisjoint(DOWN_NAMES)
            picks_layers = config.lora_config or any(re.search(r"\.\d", name) for name in config.lora_target)
            has_other_tensors = is_one_tensor or picks_layers or "gate" in names  # which is the router's
            if has_other_tensors or continued_its_adapter(self.source.options.resumed_run):
                return False
        more = (
            config.use_dora
            or config.additional_target
            or not config.freeze_multi_modal_projector
            or config.lora_config.keys() - _PICK_LAYERS
        )
        return not more and not any(map(_EMBEDDINGS.search, config.lora_target))

    def _shape_flags(self) -> list[str]:
        flags = [name for name in LoraOptions.model_fields if name in self.config.model_fields_set]
        flags += self.config.changed_parts
        return [*flags, "new_special_tokens"] if self.config.new_special_tokens else flags

    def _refuse_new_shape(self, adapter: PeftConfig, reason: str) -> None:
        """An adapter that exists has its rank and scale. The rest is compared once it is loaded."""
        fields = {flag: field for field, flag in _HAVE_FLAGS.items()}
        for flag in self._shape_flags():
            value = getattr(self.config, flag)
            requested = value if flag == "lora_config" else {fields.get(flag, flag): value}
            has = {field: getattr(adapter, field, None) for field in requested}
            is_same = (
                set(value) == set(has["modules_to_save"] or ())
                if flag == "additional_target"
                else requested == has
            )
            # peft's config cannot hold dropout beside experts.
            is_free = flag == "lora_dropout" and getattr(adapter, "target_parameters", None)
            if flag not in ("lora_target", "lora_expert_rank") and not (is_same or is_free):
                raise UsageError(f"--{flag} has no effect: {reason}.")


def _settings(options: LoraOptions) -> LoraConfig:
    """Returns peft's config, without what depends on the model."""
    further, fields = options.lora_config, [field.name for field in dataclasses.fields(LoraConfig)]
    for name, value in further.items():
        if name not in fields:
            raise UsageError(
                f"--lora_config has {name}, and peft's LoraConfig has not.{did_you_mean(name, fields)}"
            )
        if name in _HAVE_FLAGS:
            raise UsageError(f"--lora_config cannot set {name}. Use --{_HAVE_FLAGS[name]}.")
        if name in _NOT_SUPPORTED or (name == "init_lora_weights" and value in _INITS_FROM_DATA):
            raise UsageError(
                f"{name} {value} in --lora_config needs steps of its own, which llmtune does not take."
            )
    try:
        return LoraConfig(
            task_type="CAUSAL_LM",
            r=options.lora_rank,
            lora_alpha=options.alpha,
            lora_dropout=options.lora_dropout,
            use_dora=options.use_dora,
            use_rslora=options.use_rslora,
            **further,
        )
    except (ValueError, TypeError) as error:
        raise UsageError(f"--lora_config is wrong: {first_line(error)}") from None


def _named_targets(
    model: PreTrainedModel, options: LoraOptions
) -> tuple[dict[str, nn.Module], dict[str, nn.Module]]:
    """Returns the modules that are named for an adapter, and those to train whole. `all` names none."""
    adapted = (
        {} if means_all(options.lora_target) else named_layers(model, "lora_target", options.lora_target)
    )
    to_save = select(model, "additional_target", options.additional_target)
    if set(adapted.values()) & set(to_save.values()):
        raise UsageError("--lora_target and --additional_target name the same module. Give it to one.")
    return adapted, to_save


def _expert_targets(
    model: PreTrainedModel, options: TuningConfig, to_save: dict[str, nn.Module]
) -> dict[str, nn.Parameter]:
    """Returns the fused tensors that `--lora_target` stands for, unless other settings leave them out."""
    lora, is_all = _settings(options), means_all(options.lora_target)
    saved = {weight for module in to_save.values() for weight in module.parameters()}
    tensors = expert_tensors(model, None if is_all else options.lora_target)
    tensors = {
        key: weight for key, weight in tensors.items() if weight not in saved and in_picked_layers(lora, key)
    }
    obstacles = {
        "--freeze_language_model": options.freeze_language_model,
        "--use_dora": options.use_dora,
        "init_lora_weights in --lora_config": lora.init_lora_weights not in (True, False, "gaussian"),
        **{
            f"{name} in --lora_config": value
            for name, value in options.lora_config.items()
            if _NOT_ON_EXPERTS.match(name)
        },
    }
    obstacle = next((name for name, applies in obstacles.items() if applies), None)
    if options.lora_expert_rank and (obstacle or not tensors):
        cause = f"with {obstacle}" if tensors else "where no fused experts are targeted"
        raise UsageError(f"--lora_expert_rank has no effect {cause}.")
    if options.lora_expert_rank == 0 or not tensors:
        return {}
    if obstacle and not (lora.target_parameters or options.freeze_language_model):
        logger.warning("The fused experts stay frozen, because peft cannot adapt them with %s.", obstacle)
    return {} if obstacle else tensors


def _expert_ranks(model: PeftModel) -> set[int]:
    layers = (layer for layer in model.modules() if isinstance(layer, ParamWrapper) and layer.num_experts > 1)
    return {layer.r[model.active_adapter] for layer in layers if model.active_adapter in layer.r}


def _set_dropout(model: PeftModel, rate: float) -> None:
    """Gives the linear layers their dropout, which peft refuses in a config that targets experts too."""
    for layer in model.modules():
        is_linear_lora = isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper)
        if rate and is_linear_lora and model.active_adapter in layer.r:
            layer.lora_dropout[model.active_adapter] = nn.Dropout(rate)


def _add_lora(
    model: PreTrainedModel,
    options: TuningConfig,
    token_ids: Sequence[int],
    resumes_with_experts: bool,
    tower: dict[str, nn.Module],
    projector: dict[str, nn.Module],
) -> PeftModel:
    """Adds a LoRA. It also trains the rows of `token_ids` in the embeddings and lm_head, as no LoRA can."""
    lora, is_all = _settings(options), means_all(options.lora_target)
    named, to_save = _named_targets(model, options)
    targets = {} if options.freeze_language_model else linear_layers(model) if is_all else named
    targets, to_save = targets | tower_layers(tower, options.lora_target), to_save | projector
    inside_saved = {part for module in to_save.values() for part in module.modules()}
    if any(type(part).__module__.startswith("bitsandbytes") for part in inside_saved):
        owner = "The projector has" if projector else "--additional_target names"
        raise UsageError(f"{owner} a quantized layer, which cannot be trained whole.")
    if any(hasattr(weight, "quant_state") for module in to_save.values() for weight in module.parameters()):
        raise UsageError("--additional_target takes in 4-bit experts. Add --quantize_experts false.")
    targets = {name: module for name, module in targets.items() if module not in inside_saved}
    lora.target_modules = set(briefly(model, targets, spare_experts=not resumes_with_experts))
    lora.fan_in_fan_out = Conv1D in {getattr(layer, "source_cls", type(layer)) for layer in targets.values()}
    if experts := _expert_targets(model, options, to_save):
        target_experts(lora, model, experts, expert_rank(options, model.config))
    if lora.target_parameters:
        lora.lora_dropout = 0.0
    _train_embeddings(lora, model, to_save, token_ids)
    try:
        with while_adapting(model, lora), adapting_experts(model):
            adapted = get_peft_model(model, lora)
    except (ValueError, TypeError) as error:
        raise UsageError(f"peft cannot adapt this --lora_target: {first_line(error)}") from None
    if resumes_with_experts and lora.target_parameters:
        logger.warning("The fused experts are adapted, as they are in the run that --output_dir holds.")
    elif is_all and fused_experts(model) and not (lora.target_parameters or expert_tensors(model)):
        logger.info("These fused experts stay frozen. See target_parameters in --lora_config.")
    _set_dropout(adapted, options.lora_dropout)
    return adapted


def sparing_experts(model: PeftModel) -> PeftConfig:
    """Returns the adapter's config, with targets that peft will not extend to the experts as it loads.

    peft shortens a long list of targets to the last parts of their names, which it would extend.
    """
    lora, base = model.active_peft_config, model.get_base_model()
    is_shortened = isinstance(lora, LoraConfig) and EXPERT_LAYERS.intersection(lora.target_modules or ())
    if not is_shortened or _BY_PEFT in lora.rank_pattern or not fused_experts(base):
        return lora
    layers = {
        name: module
        for name, module in base.named_modules()
        if isinstance(module, LoraLayer) and not isinstance(module, ParamWrapper)
    }
    return dataclasses.replace(lora, target_modules=set(briefly(base, layers, spare_experts=True)))


def _train_embeddings(
    lora: LoraConfig, model: PreTrainedModel, to_save: dict[str, nn.Module], token_ids: Sequence[int]
) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    embeddings = {name: module for name, module in model.named_modules() if module in (embedding, head)}
    is_tied = embedding.weight is head.weight
    if is_tied and embeddings.keys() & to_save.keys():
        to_save, lora.ensure_weight_tying = to_save | embeddings, True
    lora.modules_to_save = briefly(model, to_save) or None
    rows: Any = {name: list(token_ids) for name in embeddings if name not in to_save}
    per_layer = {
        name: [token for token in token_ids if token < table.num_embeddings]
        for name, table in per_layer_tables(model).items()
        if name not in to_save
    }
    if token_ids and (rows or per_layer):  # peft ties a list's rows, and those that a dict repeats
        lora.trainable_token_indices = list(token_ids) if is_tied and not per_layer else rows | per_layer
