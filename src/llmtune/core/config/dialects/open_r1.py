"""Reads open-r1's settings. They are trl's, with a few more keys and the defaults of trl 0.18."""

from collections.abc import Mapping
from typing import Any

from pydantic import PositiveInt

from llmtune.core.config.aliases import current_name
from llmtune.core.config.dialects.recipe import Choices, Recipe
from llmtune.core.config.recipes import OWN_KERNELS

_DEFAULTS = {
    "finetuning_type": "full",
    "per_device_train_batch_size": 8,
    "num_train_epochs": 3,
    "warmup_steps": 0,
}
_LORA = {"finetuning_type": "lora", "lora_rank": 16, "lora_alpha": 32, "lora_dropout": 0.05}
_RENAMED = {"chat_template": "template", "dataset_prompt_column": "prompt_column"}
_CHOICES: Choices = {"use_peft": {"true": _LORA, "false": {}}}
_HARMLESS = {
    "attn_implementation|vllm_device": OWN_KERNELS,
    "hub_strategy|hub_always_push": "a run is uploaded once, when it is finished",
    "wandb_log_unique_prompts": "samples are always in rollouts.jsonl and the report",
}
_LACKING = {
    "benchmarks": "run `llmtune eval` on the result",
    "callbacks|hub_model_revision|(push_to|overwrite)_hub_revision": "--hub_revision takes the finished run",
    "dataset_mixture": "list the sets in --dataset, each as NAME:SUBSET@SPLIT, with #N to draw N records",
    "(code|cosine|e2b|morph|ioi|parallel_code)_.*|repetition_(n_grams|max_penalty)|soft_punish_cache"
    "|max_completion_len": "it belongs to one of open-r1's rewards",
    "mask_truncated_completions": "llmtune trains on every completion",
    "wandb_(entity|run_group)": "set the tracker's environment variable instead",
}


def recognises(settings: Mapping[str, Any]) -> bool:
    signs = {"chat_template", "dataset_prompt_column", "benchmarks", "hub_model_revision"}
    is_of_its_time = "torch_dtype" in settings and settings.get("hub_strategy") == "every_save"
    has_sign = is_of_its_time or bool(signs & settings.keys())
    return "dataset_mixture" in settings or ("dataset_name" in settings and has_sign)


def read(recipe: Recipe) -> None:
    recipe.imply(**_DEFAULTS)
    if recipe.keys.keys() & {"dataset_prompt_column", "reward_funcs", "reward_function", "num_generations"}:
        recipe.imply(stage="grpo")
    recipe.rename(_RENAMED)
    recipe.choose(_CHOICES)
    recipe.sift(_HARMLESS, _LACKING)
    recipe.read_quantization(double_quantization=False)
    if recipe.get("finetuning_type") == "lora" and not recipe.get("lora_target"):
        recipe.refuse("--use_peft without --lora_target_modules", "list the modules, or give all")
    if recipe.stage == "grpo":
        _read_grpo(recipe)
    elif recipe.stage == "sft":
        is_masked = any(recipe.get(key, bool) for key in ("assistant_only_loss", "completion_only_loss"))
        recipe.imply(learning_rate=2e-5, cutoff_len=1024, train_on_prompt=not is_masked)
    key = "max_prompt_length" if recipe.stage == "grpo" else "max_length"
    if (limit := current_name(key)) in recipe.nulls and limit not in map(current_name, recipe.keys):
        recipe.refuse(f"--{key} null", "llmtune needs a limit. Give one that your longest record fits")
    recipe.read_batch(is_packed=recipe.take("packing", bool, False))


def _read_grpo(recipe: Recipe) -> None:
    recipe.imply(prompt_column=recipe.get("prompt_column", default="prompt"))
    recipe.imply(learning_rate=1e-6, max_source_length=512, max_new_tokens=256)
    recipe.imply(
        cutoff_len=sum(recipe.get(flag, PositiveInt, 0) for flag in ("max_source_length", "max_new_tokens"))
    )
    recipe.read_grpo(beta=0.04, loss="dapo")  # trl's bnpo, but averaged over a whole step
    recipe.refuse_rewards()
