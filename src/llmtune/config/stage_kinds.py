"""The stages that read alike, and so share options. They are named here because `stages` imports torch."""

PAIR_STAGES = ("rm", "dpo")
ONLINE_STAGES = ("ppo", "grpo")
