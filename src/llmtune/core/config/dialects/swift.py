"""Reads the settings of ms-swift's `sft`, `pt` and `rlhf`."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from llmtune.core.config.dialects.recipe import Choices, Recipe
from llmtune.core.config.recipes import OWN_KERNELS
from llmtune.core.config.types import Names

_DEFAULTS = {
    "hub": "modelscope",
    "per_device_train_batch_size": 1,
    "num_train_epochs": 3,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0,
    "weight_decay": 0.1,
    "adam_beta2": 0.95,
}
_EXAMPLES_PER_STEP = 16  # on all processes, unless gradient_accumulation_steps is given
_RENAMED = {
    "adapters": "adapter_name_or_path",
    "freeze_aligner": "freeze_multi_modal_projector",
    "freeze_llm": "freeze_language_model",
    "freeze_vit": "freeze_vision_tower",
    "interleave_prob": "interleave_probs",
    "lorap_lr_ratio": "loraplus_lr_ratio",
    "max_pixels": "image_max_pixels",
    "quant_bits": "quantization_bit",
    "shuffle_buffer_size": "buffer_size",
    "split_dataset_ratio": "val_size",
    "target_modules": "lora_target",
    "val_dataset": "eval_dataset",
}
_TUNERS = {"lora": {"finetuning_type": "lora"}, "full": {"finetuning_type": "full"}}
_CHOICES: Choices = {
    "train_type": _TUNERS,
    "tuner_type": _TUNERS,
    "rlhf_type": {
        **{stage: {"stage": stage} for stage in ("dpo", "kto", "rm")},
        "grpo": {
            "stage": "grpo",
            "temperature": 0.9,
            "max_new_tokens": 512,
            "gradient_accumulation_steps": 1,
        },
    },
    "use_hf": {"true": {"hub": "huggingface"}, "false": {"hub": "modelscope"}},
    "torch_dtype": {"bfloat16": {}, "float16": {"fp16": True}},
    "loss_scale": {"default": {}, "last_round": {"mask_history": True}, "all": {"train_on_prompt": True}},
    "truncation_strategy": {"delete": {}, "right": {"drop_long_records": False}},
    "enable_dft_loss": {"true": {"use_dft_loss": True}, "false": {}},
    "quant_method": {"bnb": {}},
    "task_type": {"causal_lm": {}},
    "tuner_backend": {"peft": {}},
    **{key: {"true": {}} for key in ("dataset_shuffle", "train_dataloader_shuffle", "use_chat_template")},
}
_MIXES: Choices = {
    "stopping_strategy": {
        "first_exhausted": {"mix_strategy": "interleave_under"},
        "all_exhausted": {"mix_strategy": "interleave_over"},
    }
}
_OFFLOADS: Choices = {"deepspeed": {f"zero{n}_offload": {"deepspeed": f"zero{n}-offload"} for n in (2, 3)}}
_HARMLESS = {
    "attn_impl|experts_impl|use_logits_to_keep|sleep_level|offload_(model|optimizer)": OWN_KERNELS,
    "bnb_4bit_(compute_dtype|quant_storage)": "the types follow --bf16 and --fp16",
    "lazy_tokenize|load_from_cache_file|packing_num_proc": "--dataset is tokenized into --cache_dir",
    "model_type": "the classes follow the model's config",
    "add_version|check_model|create_checkpoint_symlink": "a run is saved in --output_dir itself",
}
_LACKING = {
    "model_(name|author)": "write the names into the data",
    "columns": "name them with --prompt_column, --response_column and the like",
    "freeze_parameters.*|trainable_parameters.*": "choose layers and modules with --finetuning_type freeze",
    "target_regex": "list the modules' names in target_modules",
    "use_galore|galore_.*": "choose it with --optim galore_adamw and --optim_args",
    "external_plugins|custom_(register_path|dataset_info)": "llmtune runs no plugins",
    "eval_use_evalscope": "run `llmtune eval` on the result",
    "early_stop_interval": "it counts checkpoints. --early_stopping_steps counts evaluations",
    "ENV": "set those variables in the shell",
}


def recognises(settings: Mapping[str, Any]) -> bool:
    signs = {"train_type", "tuner_type", "rlhf_type", "split_dataset_ratio", "use_hf", "attn_impl"}
    return "model" in settings and bool(signs & settings.keys())


def read(recipe: Recipe) -> None:
    recipe.imply(**_DEFAULTS)
    if os.environ.get("USE_HF", "").lower() in ("1", "true"):
        recipe.imply(hub="huggingface")
    if "quant_bits" in recipe.keys and "quant_method" not in recipe.keys:
        recipe.refuse("--quant_bits without --quant_method", "ms-swift ignores it. Add quant_method: bnb")
    cuts_prompts = recipe.keys.get("truncation_strategy") is None
    recipe.rename(_RENAMED)
    if recipe.stage != "pt":
        recipe.imply(drop_long_records=True)
    recipe.choose(_CHOICES)
    recipe.choose(_OFFLOADS, leaves_others=True)
    recipe.sift(_HARMLESS, _LACKING)
    recipe.read_quantization()
    for step in (_read_data, _read_tuning, _read_batch):
        step(recipe)
    if recipe.stage == "grpo":
        recipe.read_grpo(beta=0.04, loss="grpo")
        recipe.refuse_rewards()
        if cuts_prompts:
            recipe.refuse(
                "Cutting the start of long prompts", "give truncation_strategy: delete to drop them"
            )
    _read_reference(recipe)


def _read_reference(recipe: Recipe) -> None:
    """ms-swift's reference lacks the policy's adapters, unless `ref_adapters` names them."""
    adapters, of_reference = recipe.get("adapter_name_or_path", Names), recipe.take("ref_adapters", Names)
    has_reference = recipe.stage in ("dpo", "kto") or recipe.get("grpo_kl_coef", float)
    if of_reference and of_reference != adapters:
        recipe.refuse("--ref_adapters that differ from --adapters", "give that run as --ref_model")
    elif adapters and has_reference and not of_reference:
        base, bits = recipe.get("model_name_or_path"), recipe.get("quantization_bit")
        recipe.imply(ref_model=base, ref_model_quantization_bit=bits)


def _read_batch(recipe: Recipe) -> None:
    if not recipe.get("gradient_accumulation_steps"):
        processes = recipe.get("num_processes", PositiveInt) or int(os.environ.get("WORLD_SIZE", 1))
        size = recipe.get("per_device_train_batch_size", PositiveInt, 1) * processes
        recipe.imply(gradient_accumulation_steps=math.ceil(_EXAMPLES_PER_STEP / size))
    if not (is_packed := recipe.take("packing", bool, False)) and recipe.stage == "pt":
        recipe.refuse("Plain text without --packing", "--stage pt joins documents into full rows")
    recipe.read_batch(is_packed)


def _read_data(recipe: Recipe) -> None:
    for flag in ("dataset", "eval_dataset"):
        for spec in recipe.get(flag, Names, []):
            if re.search("::|:.+/", spec) and not Path(spec).exists():
                recipe.refuse(
                    f"The data set {spec}", "list each subset by itself, and choose the hub with use_hf"
                )
    if not recipe.get("cutoff_len"):
        recipe.refuse("A recipe without --max_length", "it would mean the model's whole context. Give one")
    if template := recipe.take("template", str):
        recipe.read_template("template", template)
    if system := recipe.take("system", str):
        if system.endswith(".txt"):
            recipe.refuse("A file as --system", "give its text")
        recipe.imply(system_prompt=system.replace("\\n", "\n"))
    if recipe.get("interleave_probs"):
        recipe.imply(mix_strategy="interleave_under")
        recipe.choose(_MIXES)
    recipe.take("stopping_strategy")
    never_evaluates = str(recipe.get("eval_strategy", default=recipe.get("save_strategy"))).lower() in (
        "no",
        "false",
    )
    if recipe.get("eval_dataset") or recipe.get("streaming", bool) or never_evaluates:
        recipe.remove("val_size")  # as ms-swift does


def _read_tuning(recipe: Recipe) -> None:
    if recipe.get("finetuning_type") == "full":
        recipe.imply(learning_rate=1e-5, moe_aux_loss_coef=0)
        return
    recipe.imply(learning_rate=1e-4, lora_alpha=32, lora_dropout=0.05)
    if recipe.get("lora_target", Names, ["all-linear"]) == ["all-linear"]:
        recipe.imply(lora_expert_rank=0)  # fused experts are no linear layers
    recipe.read_dropout()
