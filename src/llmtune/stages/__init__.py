"""Dispatches a run to its stage."""

from collections.abc import Sequence

from transformers import TrainerCallback

from llmtune.callbacks import Callback
from llmtune.core.config.options import Config
from llmtune.result import TrainResult
from llmtune.stages.distill import DistillStage
from llmtune.stages.dpo import DpoStage
from llmtune.stages.grpo import GrpoStage
from llmtune.stages.hints import next_commands
from llmtune.stages.kto import KtoStage
from llmtune.stages.ppo import PpoStage
from llmtune.stages.pt import PtStage
from llmtune.stages.rm import RmStage
from llmtune.stages.sft import SftStage
from llmtune.training.run import run
from llmtune.training.stage import Stage

STAGES: dict[str, type[Stage]] = {
    "pt": PtStage,
    "sft": SftStage,
    "rm": RmStage,
    "dpo": DpoStage,
    "kto": KtoStage,
    "ppo": PpoStage,
    "grpo": GrpoStage,
    "distill": DistillStage,
}


def dispatch(config: Config, callbacks: Sequence[Callback | TrainerCallback]) -> TrainResult:
    return run(STAGES[config.stage], config, callbacks, next_commands)
