"""Translates other tools' names for our flags, including those that transformers once used."""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

from llmtune.core.config.values import convert
from llmtune.errors import Refusals, UsageError

logger = logging.getLogger(__name__)

# Short forms for objects in memory, which have no name or path.
ALIASES = {"model": "model_name_or_path", "tokenizer": "tokenizer_name_or_path"}

RENAMED = {
    "add_special_tokens": "new_special_tokens",
    "base_model": "model_name_or_path",
    "block_size": "cutoff_len",
    "bnb_4bit_quant_type": "quantization_type",
    "bnb_4bit_use_double_quant": "double_quantization",
    "chat_template_path": "template",
    "checkpoint_dir": "adapter_name_or_path",
    "cliprange": "ppo_clip",
    "cliprange_value": "ppo_value_clip",
    "dataset_name": "dataset",
    "dataset_num_proc": "preprocessing_num_workers",
    "dataset_streaming": "streaming",
    "dataset_text_field": "text_column",
    "default_system": "system_prompt",
    "desirable_weight": "kto_chosen_weight",
    "dpo_beta": "pref_beta",
    "dpo_ftx": "pref_ftx",
    "dpo_loss": "pref_loss",
    "early_stopping_patience": "early_stopping_steps",
    "enable_liger_kernel": "use_liger_kernel",
    "epsilon": "grpo_clip",
    "epsilon_high": "grpo_clip_high",
    "evaluation_strategy": "eval_strategy",
    "export_hub_model_id": "hub_model_id",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    "hf_hub_token": "hub_token",
    "include_tokens_per_second": "include_num_input_tokens_seen",
    "infer_dtype": "export_dtype",
    "init_kl_coef": "ppo_kl_coef",
    "kl_coef": "ppo_kl_coef",
    "label_smoothing": "dpo_label_smoothing",
    "lora_modules_to_save": "additional_target",
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_target",
    "lr_scheduler": "lr_scheduler_type",
    "max_completion_length": "max_new_tokens",
    "max_length": "cutoff_len",
    "max_prompt_length": "max_source_length",
    "max_seq_length": "cutoff_len",
    "max_train_samples": "max_samples",
    "micro_batch_size": "per_device_train_batch_size",
    "modules_to_save": "additional_target",
    "name_module_trainable": "freeze_trainable_modules",
    "no_cuda": "use_cpu",
    "num_epochs": "num_train_epochs",
    "num_iterations": "grpo_epochs",
    "num_layer_trainable": "freeze_trainable_layers",
    "num_ppo_epochs": "ppo_epochs",
    "num_virtual_tokens": "pre_seq_len",
    "optimizer": "optim",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "response_length": "max_new_tokens",
    "reward_funcs": "reward_function",
    "reward_model_path": "reward_model",
    "rope_scaling_factor": "rope_factor",
    "router_aux_loss_coef": "moe_aux_loss_coef",
    "sequence_len": "cutoff_len",
    "teacher_model_name_or_path": "teacher_model",
    "tokenizer_name": "tokenizer_name_or_path",
    "torchdynamo": "torch_compile_backend",
    "train_file": "dataset",
    "train_on_inputs": "train_on_prompt",
    "undesirable_weight": "kto_rejected_weight",
    "use_bnb_nested_quant": "double_quantization",
    "val_set_size": "val_size",
    "validation_file": "eval_dataset",
    "vf_coef": "ppo_value_coef",
    "wandb_project": "project",
    "xpu_backend": "ddp_backend",
}

# The value of these changes too.
CONVERTED = {
    "disable_gradient_checkpointing": "activation_checkpointing",
    "enable_thinking": "chat_template_kwargs",
    "group_by_length": "train_sampling_strategy",
    "load_in_4bit": "quantization_bit",
    "load_in_8bit": "quantization_bit",
    "warmup_ratio": "warmup_steps",
}

# Each would make completions come from another distribution than the one that scores them.
_NEUTRAL_SAMPLING = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0, "do_sample": True}

# What llmtune always does: the values that say so, and why no other is taken.
_SETTLED: dict[str, tuple[tuple[Any, ...], str]] = {
    "export_legacy_format": ((False,), "weights are always safetensors"),
    "quantization_method": (("bnb", "bitsandbytes"), "only bitsandbytes quantizes on loading"),
    "resize_vocab": ((True,), "the embeddings always grow to hold every token"),
    "save_safetensors": ((True,), "weights are always safetensors"),
}

OLD_NAMES = {*RENAMED, *CONVERTED, *_SETTLED}


def current_name(name: str) -> str:
    name = name.replace("-", "_")
    return (ALIASES | RENAMED | CONVERTED).get(name, name)


def translate(settings: Mapping[str, Any], known: Collection[str], refusals: Refusals) -> dict[str, Any]:
    """Returns the same settings under today's names, and announces each translation."""
    translated: dict[str, Any] = {}
    spelt_as: dict[str, str] = {}
    for key, value in settings.items():
        name = str(key).replace("-", "_")
        samples_freely = name in _NEUTRAL_SAMPLING and name in known  # as the commands that do not train do
        with refusals.collecting():
            for new_name, new_value in (
                {name: value} if samples_freely else _translate_one(name, value)
            ).items():
                if new_name in translated:
                    raise UsageError(f"--{spelt_as[new_name]} and --{name} are one setting. Give only one.")
                if name in OLD_NAMES:
                    logger.info("Reading --%s as --%s.", name, new_name)
                translated[new_name], spelt_as[new_name] = new_value, name
    return translated


def _translate_one(name: str, value: Any) -> dict[str, Any]:
    if name == "warmup_ratio":
        if (ratio := convert(name, value, float | None)) is None:
            return {}
        if not 0 <= ratio <= 1:
            raise UsageError(f"--warmup_ratio must be between 0 and 1, not {value}.")
        # warmup_steps takes a value below 1 as a share, but 1 itself as one step.
        return {CONVERTED[name]: min(ratio, math.nextafter(1, 0))}
    if name == "disable_gradient_checkpointing":
        return {CONVERTED[name]: False} if convert(name, value, bool | None) else {}
    if name == "group_by_length":
        return {CONVERTED[name]: name} if convert(name, value, bool | None) else {}
    if name in ("load_in_4bit", "load_in_8bit"):
        return {CONVERTED[name]: 4 if "4" in name else 8} if convert(name, value, bool | None) else {}
    if name == "enable_thinking":
        return {} if value is None else {CONVERTED[name]: {name: convert(name, value, bool)}}
    if name in _SETTLED:
        taken, reason = _SETTLED[name]
        if convert(name, value, type(taken[0]) | None) not in (None, *taken):
            raise UsageError(f"--{name} {str(value).lower()} is not supported: {reason}.")
        return {}
    if name in _NEUTRAL_SAMPLING:
        if convert(name, value, type(_NEUTRAL_SAMPLING[name]) | None) not in (None, _NEUTRAL_SAMPLING[name]):
            raise UsageError(
                f"--{name} {value} is not supported: training samples from the distribution that it scores. "
                "Only --temperature can shape it."
            )
        return {}
    return {current_name(name): value}
