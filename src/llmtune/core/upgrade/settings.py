"""Upgrades a run's settings, and the names of the metrics that they refer to."""

import re
from collections.abc import Mapping
from typing import Any

_RENAMED_SETTINGS = {"max_tokens_per_row": "micro_batch_tokens", "ppo_max_drift": "target_kl"}
_BITS = ("quantization_bit", "ref_model_quantization_bit", "reward_model_quantization_bit")
# In any other stage, such a name is that of a user's metric.
_RENAMED_METRICS = {
    "ppo": {"drift": "approx_kl", "vllm_gap": "sampling_logp_difference"},
    "grpo": {"tied_groups": "frac_reward_zero_std", "vllm_gap": "sampling_logp_difference"},
}


def upgrade_settings(stored: Mapping[str, Any], version: int) -> dict[str, Any]:
    if version >= 3:
        return dict(stored)
    implied = unrecorded_defaults(stored)
    if stored.get("stage") == "rm":
        implied["gives_scores"] = True
    if any(stored.get(name) == 4 for name in _BITS):
        implied["quantize_experts"] = False
    if stored.get("finetuning_type", "lora") == "lora" and "lora_rank" in stored:
        implied["lora_expert_rank"] = 0
    return implied | with_current_names(stored, stored)


def unrecorded_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a run of version 1 or 2 did wherever its settings say nothing."""
    of_value_head = {"critic_learning_rate": 3e-4} if settings.get("critic") == "shared" else {}
    of_router = {"moe_aux_loss_coef": "config", "moe_aux_loss_scope": "micro_batch"}
    return {"warmup_steps": 0, "save_total_limit": 0, **of_router, **of_value_head}


def with_current_names(stored: Mapping[str, Any], run: Mapping[str, Any]) -> dict[str, Any]:
    """Renames some settings of version 1 or 2. `run` has all of that run's settings."""
    settings = {_RENAMED_SETTINGS.get(name, name): value for name, value in stored.items()}
    if isinstance(metric := settings.get("metric_for_best_model"), str):
        settings["metric_for_best_model"] = current_metric_name(metric, run)
    return settings


def current_metric_name(name: str, run: Mapping[str, Any]) -> str:
    """Renames a metric that a run of version 1 or 2 logged, such as `eval_news_answer_length`."""
    if not name.endswith("answer_length"):
        return _RENAMED_METRICS.get(run.get("stage", ""), {}).get(name, name)
    # Sets that were given in memory are not saved, and may have any name.
    sets = "|".join(map(re.escape, run.get("eval_dataset") or ())) or ("" if run.get("val_size") else ".+")
    return re.sub(rf"^(last_|eval_|eval_(?:{sets})_|)answer_length$", r"\1completion_length", name)
