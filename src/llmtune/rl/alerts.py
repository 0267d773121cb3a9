"""Lists the signs that PPO or GRPO is going wrong. docs/rlhf.md gives the same limits."""

from llmtune.training.monitor.alerts import Sign

_SLOWER = "Lower --learning_rate, or the passes over a rollout."

UNFINISHED = Sign(
    "stop_rate",
    lambda _, now: now["stop_rate"] < 0.5,
    "Most completions are cut off. Raise --max_new_tokens.",
)
_OF_BOTH = (
    Sign(
        "reward",
        lambda first, now: now["reward"] <= first["reward"],
        "It has not risen. Check that rewards differ between completions, or raise --learning_rate.",
        is_late=True,
    ),
    Sign(
        "kl",
        lambda _, now: now["kl"] > now["answer_length"],
        "That is over one nat a token from the reference model. Raise the KL coefficient.",
    ),
    Sign(
        "entropy",
        lambda first, now: now["entropy"] < first["entropy"] / 5,
        "The completions are becoming alike. Raise the KL coefficient.",
    ),
    Sign(
        "answer_length",
        lambda first, now: (
            not first["answer_length"] / 3 <= now["answer_length"] <= first["answer_length"] * 3
        ),
        "The reward may favour a length. Read rollouts.jsonl.",
    ),
    Sign("clip_fraction", lambda _, now: now["clip_fraction"] > 0.3, f"The steps are too large. {_SLOWER}"),
)
OF_GRPO = (
    Sign(
        "tied_groups",
        lambda _, now: now["tied_groups"] >= 0.95,
        "A group whose rewards are all equal teaches nothing. Check the reward, and the task's difficulty.",
        is_grave=True,
    ),
    *_OF_BOTH,
)
OF_PPO = (
    Sign(
        "clipped_scores",
        lambda _, now: now["clipped_scores"] >= 0.9,
        "All completions look alike to PPO. Raise --ppo_score_clip.",
    ),
    Sign("drift", lambda _, now: now["drift"] > 0.1, f"The steps are too large. {_SLOWER}"),
    Sign(
        "early_stop_rate",
        lambda _, now: now["early_stop_rate"] > 0.2,
        "Many rollouts are abandoned. Lower --learning_rate.",
    ),
    Sign(
        "value_loss",
        lambda first, now: now["value_loss"] > 4 * first["value_loss"],
        "The critic is diverging. Lower --critic_learning_rate.",
    ),
    Sign(
        "explained_variance",
        lambda _, now: now["explained_variance"] <= 0,
        "The critic predicts nothing. Change --critic_learning_rate, or use --critic separate.",
        is_late=True,
    ),
    *_OF_BOTH,
)
FAILING_TOOLS = Sign(
    "tool_errors",
    lambda _, now: now["tool_errors"] > 0.9 * now["tool_calls"],
    "Nearly every tool call fails. Read the errors in rollouts.jsonl.",
)


def of_servers(most_gap: float) -> Sign:
    return Sign(
        "vllm_gap",
        lambda _, now: now["vllm_gap"] > most_gap,
        "The servers sample from another distribution than the policy's. Check that vLLM supports LoRA on "
        "all "
        "the adapted layers. With --overlap_rollouts, lower --learning_rate.",
    )
