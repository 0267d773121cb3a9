"""Lists the alert rules of the stages that learn from rollouts. docs/rlhf.md gives the same limits."""

from llmtune.training.monitor.alerts import AlertRule

_SLOWER = "Lower --learning_rate, or the passes over a rollout."

UNFINISHED = AlertRule(
    "stop_rate",
    lambda _, now: now["stop_rate"] < 0.5,
    "Most completions are cut off. Raise --max_new_tokens.",
)
OF_ROLLOUTS = (
    AlertRule(
        "reward",
        lambda first, now: now["reward"] <= first["reward"],
        "It has not risen. Check that rewards differ between completions, or raise --learning_rate.",
        is_late=True,
    ),
    AlertRule(
        "kl",
        lambda _, now: now["kl"] > now["completion_length"],
        "That is over one nat a token from the reference model. Raise the KL coefficient.",
    ),
    AlertRule(
        "entropy",
        lambda first, now: now["entropy"] < first["entropy"] / 5,
        "The completions are becoming alike. Raise the KL coefficient.",
    ),
    AlertRule(
        "completion_length",
        lambda first, now: (
            not first["completion_length"] / 3 <= now["completion_length"] <= first["completion_length"] * 3
        ),
        "The reward may favour a length. Read rollouts.jsonl.",
    ),
    AlertRule(
        "clip_fraction", lambda _, now: now["clip_fraction"] > 0.3, f"The steps are too large. {_SLOWER}"
    ),
)
OF_GRPO = (
    AlertRule(
        "frac_reward_zero_std",
        lambda _, now: now["frac_reward_zero_std"] >= 0.95,
        "A group whose rewards are all equal teaches nothing. Check the reward, and the task's difficulty.",
        is_grave=True,
    ),
    *OF_ROLLOUTS,
)
OF_PPO = (
    AlertRule(
        "clipped_scores",
        lambda _, now: now["clipped_scores"] >= 0.9,
        "All completions look alike to PPO. Raise --ppo_score_clip.",
    ),
    AlertRule("approx_kl", lambda _, now: now["approx_kl"] > 0.1, f"The steps are too large. {_SLOWER}"),
    AlertRule(
        "early_stop_rate",
        lambda _, now: now["early_stop_rate"] > 0.2,
        "Many rollouts are abandoned. Lower --learning_rate.",
    ),
    AlertRule(
        "value_loss",
        lambda first, now: now["value_loss"] > 4 * first["value_loss"],
        "The critic is diverging. Lower --critic_learning_rate.",
    ),
    AlertRule(
        "explained_variance",
        lambda _, now: now["explained_variance"] <= 0,
        "The critic predicts nothing. Change --critic_learning_rate, or use --critic separate.",
        is_late=True,
    ),
    *OF_ROLLOUTS,
)
FAILING_TOOLS = AlertRule(
    "tool_errors",
    lambda _, now: now["tool_errors"] > 0.9 * now["tool_calls"],
    "Nearly every tool call fails. Read the errors in rollouts.jsonl.",
)


def of_servers(max_logp_difference: float) -> AlertRule:
    return AlertRule(
        "sampling_logp_difference",
        lambda _, now: now["sampling_logp_difference"] > max_logp_difference,
        "The servers sample from another distribution than the policy's. Check that vLLM supports LoRA on "
        "all the adapted layers. With --overlap_rollouts, lower --learning_rate.",
    )
