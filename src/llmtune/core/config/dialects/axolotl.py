"""Reads axolotl's settings. Its plain synonyms, such as `base_model`, are in `aliases.py`."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat

from llmtune.core.config.dialects.axolotl_data import read_data
from llmtune.core.config.dialects.recipe import Choices, Recipe
from llmtune.core.config.recipes import OWN_KERNELS
from llmtune.core.config.types import JsonObject, Names

logger = logging.getLogger(__name__)

_WARMUP_SHARE, _MOST_WARMUP_STEPS = 0.03, 100
_DEFAULTS = {
    "finetuning_type": "full",
    "per_device_train_batch_size": 1,
    "num_train_epochs": 1,
    "lr_scheduler_type": "cosine",
    "output_dir": "model-out",
    "save_total_limit": 4,
}
_RENAMED = {
    "bfloat16": "bf16",
    "context_parallel_size": "sequence_parallel_size",
    "dataset_processes": "preprocessing_num_workers",
    "dpo_loss_type": "loss_type",
    "eval_batch_size": "per_device_eval_batch_size",
    "float16": "fp16",
    "kto_desirable_weight": "kto_chosen_weight",
    "kto_undesirable_weight": "kto_rejected_weight",
    "lora_model_dir": "adapter_name_or_path",
    "orpo_alpha": "pref_beta",
    "peft_use_dora": "use_dora",
    "peft_use_rslora": "use_rslora",
    "quantize_moe_experts": "quantize_experts",
    "revision_of_model": "model_revision",
    "sequence_parallel_degree": "sequence_parallel_size",
    "tokenizer_config": "tokenizer_name_or_path",
    "tokenizer_use_fast": "use_fast_tokenizer",
    "wandb_name": "run_name",
}
# Fields of peft's LoraConfig.
_OF_PEFT = {
    "lora_alpha_pattern": "alpha_pattern",
    "lora_rank_pattern": "rank_pattern",
    "peft_init_lora_weights": "init_lora_weights",
    "peft_layers_pattern": "layers_pattern",
    "peft_layers_to_transform": "layers_to_transform",
}
_CHOICES: Choices = {
    "adapter": {name: {"finetuning_type": "lora"} for name in ("lora", "qlora")},
    "rl": {
        "dpo": {"stage": "dpo"},
        "ipo": {"stage": "dpo", "pref_loss": "ipo"},
        "orpo": {"stage": "dpo", "pref_loss": "orpo", "train_on_prompt": True},
        "kto": {"stage": "kto"},
        "grpo": {"stage": "grpo"},
    },
    "reward_model": {"true": {"stage": "rm"}, "false": {}},
    "reinit_weights": {"true": {"train_from_scratch": True}, "false": {}},
    "model_quantization_config": {"mxfp4config": {}},
    "model_quantization_config_kwargs": {"{'dequantize': true}": {}},
    "cosine_constant_lr_ratio": {"0": {}},
    "shuffle_merged_datasets": {"true": {}},
    **{key: {"1": {}} for key in ("num_labels", "tensor_parallel_size", "expert_parallel_size")},
}
_OFFLOAD = {"activation_offloading": True}
# llmtune has these flags too, but without these values.
_FURTHER_VALUES: Choices = {
    **{key: {"auto": {}} for key in ("bf16", "tf32", "torch_compile")},
    "gradient_checkpointing": {"offload": _OFFLOAD, "offload_disk": _OFFLOAD},
    "activation_offloading": {"legacy": _OFFLOAD, "disk": _OFFLOAD, "hidden_states": _OFFLOAD},
    "train_on_inputs": {"false": {}},
}
_HARMLESS = {
    "attn_implementation|(flash|sdp|flex|xformers|eager)_attention|flex_attn_.*|flash_attn_.*|fused_attn_kernel"
    "|gemma4_hybrid_attn_impl|liger_.*|(cut|chunked)_cross_entropy|lora_.*_kernel|use_(kernels|scattermoe|sonicmoe)"
    "|experts_implementation|experimental_skip_move_to_device|device_map|ddp": OWN_KERNELS,
    "eval_sample_packing|pad_to_sequence_len|sample_packing_(group|bin)_size|streaming_multipack_buffer_size"
    "|resize_token_embeddings_to_32x": "llmtune pads nothing, and packs each step by itself",
    "fsdp_version|dp_(shard|replicate)_size": "--fsdp is FSDP2, and shards among all processes",
    "dataset_prepared_path": "--dataset is tokenized into --cache_dir",
    "(model|tokenizer)_type|type_of_model|is_.*_derived_model": "the classes follow the model's config",
    "eot_tokens": "completions end as the chat template ends them",
    "loss_watchdog_.*": "llmtune warns of a loss that diverges, and stops at one that is not finite",
    "auto_resume_from_checkpoints": "the same command always resumes",
    "strict|debug|hf_use_auth_token|save_first_step|eval_table_size": "it does not affect training",
}
_LACKING = {
    "qat|ebft|diffusion|relora.*|jagged_.*|lisa_.*|llmcompressor|peft|use_(eaft|onebitllms|pose)|eaft_.*"
    "|process_reward_model|curriculum_sampling|lr_groups|embedding_lr.*": "llmtune lacks that method",
    "unfrozen_parameters": "choose layers and modules with --finetuning_type freeze",
    "batch_size": "give micro_batch_size and gradient_accumulation_steps",
    "processor_type": "only recipes for text are translated. Images need no setting of their own here",
    "tokenizer_use_mistral_common": "llmtune renders chats with Jinja. Remove it to use the model's template",
    "gptq.*": "a quantized checkpoint is recognised by itself. Remove it",
    "default_system_message": "axolotl's templates ignore it. Remove it, or give --system_prompt",
    "dataset_exact_deduplication": "--deduplicate drops near duplicates too. Give that instead",
    "vllm": "use --vllm_gpus and --vllm_config",
    "(wandb_(entity|mode|watch|log_model|run_id)|(mlflow|comet|swanlab|trackio)_.*)": (
        "set the tracker's environment variable instead"
    ),
}
_HARMLESS_PLUGINS = ("CutCrossEntropyPlugin", "KernelsPlugin", "LigerPlugin", "SwanLabPlugin")
_TRACKERS = {name: name for name in ("wandb", "tensorboard", "mlflow", "swanlab", "trackio")} | {
    "comet": "comet_ml"
}


def recognises(settings: Mapping[str, Any]) -> bool:
    return "base_model" in settings and bool(settings.keys() & {"datasets", "pretraining_dataset", "adapter"})


def read(recipe: Recipe) -> None:
    recipe.imply(**_DEFAULTS)
    recipe.choose(_CHOICES)
    if recipe.stage != "grpo":  # whose prompts have no limit there
        recipe.imply(cutoff_len=512)
    recipe.choose(_FURTHER_VALUES, leaves_others=True)
    recipe.rename(_RENAMED)
    recipe.sift(_HARMLESS, _LACKING)
    of_trl = {key: value for key, value in recipe.take("trl", JsonObject, {}).items() if value is not None}
    if recipe.stage == "grpo":
        recipe.keys = of_trl | recipe.keys
    recipe.keys = recipe.take("bnb_config_kwargs", JsonObject, {}) | recipe.keys
    recipe.read_quantization()
    for plugin in recipe.take("plugins", Names, []):
        if not plugin.endswith(_HARMLESS_PLUGINS):
            recipe.refuse(f"{plugin} in --plugins", "llmtune runs no plugins")
    read_data(recipe)
    recipe.read_batch(recipe.take("sample_packing", bool, False))
    beta = of_trl.get("beta", recipe.take("rl_beta", float))
    if recipe.stage == "grpo":
        recipe.read_grpo(beta=beta or 0.0, loss="dapo")
        if not recipe.get("max_new_tokens"):
            recipe.refuse("grpo without --max_completion_length", "completions need a limit. Give one")
    elif recipe.stage in ("dpo", "kto"):
        recipe.imply(pref_beta=beta)
    for step in (_read_lora, _read_model, _read_schedule, _read_fsdp, _read_outputs):
        step(recipe)


def _read_lora(recipe: Recipe) -> None:
    targets, is_all = recipe.take("lora_target_modules", Names, []), recipe.take("lora_target_linear", bool)
    of_peft = {field: recipe.take(key) for key, field in _OF_PEFT.items() if key in recipe.keys}
    if parameters := recipe.take("lora_target_parameters", Names):
        of_peft["target_parameters"] = parameters
    if any(re.search(r"[*+|(\[\\]", name) for name in targets):
        recipe.refuse("A pattern in --lora_target_modules", "list the modules' names, such as q_proj")
    elif is_all and any(re.search("embed|lm_head", name) for name in targets):
        recipe.refuse("--lora_target_linear beside an embedding", "list every module in lora_target_modules")
    elif is_all:
        recipe.imply(lora_target="all", lora_expert_rank=0)  # fused experts are no linear layers
    elif targets:
        recipe.imply(lora_target=targets)
    elif recipe.get("finetuning_type") == "lora" and not (
        recipe.get("lora_target") or recipe.get("adapter_name_or_path")
    ):
        recipe.refuse("--adapter without modules", "give lora_target_modules or lora_target_linear")
    recipe.imply(lora_config=of_peft or None)
    recipe.read_dropout()


def _read_model(recipe: Recipe) -> None:
    overrides = recipe.take("model_config", JsonObject, {})
    overrides |= recipe.take("overrides_of_model_config", JsonObject, {})
    if overrides.pop("output_router_logits", False):
        recipe.imply(moe_aux_loss_coef="config")
    elif recipe.get("finetuning_type") == "full":
        recipe.imply(moe_aux_loss_coef=0)  # llmtune would add the loss, because the routers are trained
    for key in overrides:
        recipe.refuse(f"{key} in --model_config", "edit the model's config.json, or use --rope_scaling")


def _read_schedule(recipe: Recipe) -> None:
    epochs = recipe.get("num_train_epochs", PositiveFloat, 1)
    for key, flag in (("evals_per_epoch", "eval_steps"), ("saves_per_epoch", "save_steps")):
        if (times := recipe.take(key, NonNegativeInt, 0) * epochs) > 1:
            recipe.imply(**{flag: 1 / times})  # a share of the run
    if not (recipe.get("save_steps") or recipe.get("streaming", bool)):
        recipe.imply(save_strategy="epoch")
    if (steps := recipe.get("max_steps", int, -1)) > 0:
        recipe.imply(warmup_steps=min(int(_WARMUP_SHARE * steps), _MOST_WARMUP_STEPS))
    elif recipe.get("warmup_steps") is None:
        logger.info(
            "axolotl ends its default warm-up after %d steps, and llmtune does not.", _MOST_WARMUP_STEPS
        )
        recipe.imply(warmup_steps=_WARMUP_SHARE)
    if (floor := recipe.take("cosine_min_lr_ratio", float)) and recipe.get("lr_scheduler_type") == "cosine":
        recipe.remove("lr_scheduler_type")
        recipe.imply(lr_scheduler_type="cosine_with_min_lr", lr_scheduler_kwargs={"min_lr_rate": floor})


def _read_fsdp(recipe: Recipe) -> None:
    if isinstance(words := recipe.keys.get("fsdp"), list):
        recipe.keys["fsdp"] = " ".join(map(str, words))
    if settings := recipe.take("fsdp_config", JsonObject):
        settings = {name.removeprefix("fsdp_"): value for name, value in settings.items()}
        settings |= {"version": 2, "cpu_offload": settings.pop("offload_params", False)}
        recipe.imply(fsdp=True, fsdp_config=settings)


def _read_outputs(recipe: Recipe) -> None:
    if recipe.get("project"):
        recipe.keys.setdefault("use_wandb", True)
    trackers = [tracker for key, tracker in _TRACKERS.items() if recipe.take(f"use_{key}", bool)]
    recipe.imply(report_to=trackers or None)
    if recipe.get("hub_model_id"):
        recipe.imply(push_to_hub=True, hub_private_repo=True)
