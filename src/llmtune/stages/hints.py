"""Suggests the command that usually follows a run."""

from llmtune.stages.online import OnlineStage
from llmtune.training.plan import Plan

_FOLLOWING = {"pt": ("sft", "CHATS"), "sft": ("rm", "PAIRS"), "dpo": ("dpo", "MORE_PAIRS")}


def next_command(plan: Plan) -> list[str]:
    config, run = plan.config, str(plan.config.output_dir)
    stage, data = _FOLLOWING.get(config.stage, (config.stage, "MORE_DATA"))
    flags = {"model_name_or_path": [run]}
    if plan.stage.gives_scores:
        start, stage, data = config.model_name_or_path, "ppo", "PROMPTS"
        policy = start if isinstance(start, str) and not plan.source.is_reward_model else "MODEL"
        flags = {"model_name_or_path": [policy], "reward_model": [run]}
    elif isinstance(plan.stage, OnlineStage):
        data = "MORE_PROMPTS"
        flags |= {
            "reward_model": config.reward_model,
            "reward_function": [each.name for each in plan.stage.rewards.functions],
            "reward_weights": [f"{weight:g}" for weight in config.reward_weights],
            "grpo_kl_coef": [f"{config.grpo_kl_coef:g}"] if config.grpo_kl_coef else [],
        }
    words = [word for flag, values in flags.items() if values for word in (f"--{flag}", ",".join(values))]
    return ["--stage", stage, *words, "--dataset", data]
