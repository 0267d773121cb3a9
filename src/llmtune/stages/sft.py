"""Supervised fine-tuning: next-token loss on the answers in chats."""

from llmtune.config.options import Config
from llmtune.data.chats import ChatEncoder
from llmtune.engine.next_token import NextTokenStage
from llmtune.models.source import ModelSource


class SupervisedFineTuning(NextTokenStage):
    def __init__(self, config: Config, source: ModelSource) -> None:
        super().__init__(config, source)
        self.encoder = ChatEncoder(
            self.use_template(), self.cutoff_len, config.train_on_prompt, config.mask_history
        )

    def next_command(self, run: str) -> list[str]:
        return ["--stage", "rm", "--model_name_or_path", run, "--dataset", "PAIRS"]
