"""The dispatcher: a stage's name to its class."""

from llmtune.engine.stage import Stage
from llmtune.errors import UsageError, did_you_mean
from llmtune.stages.ppo import ProximalPolicyOptimisation
from llmtune.stages.pt import Pretraining
from llmtune.stages.rm import RewardModelling
from llmtune.stages.sft import SupervisedFineTuning

STAGES: dict[str, type[Stage]] = {
    "pt": Pretraining,
    "sft": SupervisedFineTuning,
    "rm": RewardModelling,
    "ppo": ProximalPolicyOptimisation,
}


def find_stage(name: str) -> type[Stage]:
    if name not in STAGES:
        raise UsageError(
            f"--stage must be one of {', '.join(STAGES)}, not {name}.{did_you_mean(name, STAGES)}"
        )
    return STAGES[name]
