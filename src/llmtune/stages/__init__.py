"""The dispatcher: a stage's name to its class."""

from llmtune.errors import UsageError, did_you_mean
from llmtune.stages.dpo import DirectPreferenceOptimisation
from llmtune.stages.grpo import GroupRelativePolicyOptimisation
from llmtune.stages.ppo import ProximalPolicyOptimisation
from llmtune.stages.pt import Pretraining
from llmtune.stages.rm import RewardModelling
from llmtune.stages.sft import SupervisedFineTuning
from llmtune.training.stage import Stage

STAGES: dict[str, type[Stage]] = {
    "pt": Pretraining,
    "sft": SupervisedFineTuning,
    "rm": RewardModelling,
    "dpo": DirectPreferenceOptimisation,
    "ppo": ProximalPolicyOptimisation,
    "grpo": GroupRelativePolicyOptimisation,
}


def find_stage(name: str) -> type[Stage]:
    if name not in STAGES:
        raise UsageError(
            f"--stage must be one of {', '.join(STAGES)}, not {name}.{did_you_mean(name, STAGES)}"
        )
    return STAGES[name]
