"""Pretraining: next-token loss on all of a text."""

import copy
from typing import Any

from llmtune.config.options import Config
from llmtune.data.encoders.documents import DocumentEncoder
from llmtune.errors import UsageError
from llmtune.models.loading.source import ModelSource
from llmtune.stages.next_token import NextTokenStage


class Pretraining(NextTokenStage):
    def __init__(self, config: Config, source: ModelSource) -> None:
        super().__init__(config, source)
        tokenizer = source.tokenizer
        if config.add_eos_token and tokenizer.eos_token_id is None:
            raise UsageError(
                "The tokenizer has no end token to join documents with. Use --add_eos_token false."
            )
        if config.split_special_tokens:  # on a copy, since the saved tokenizer would keep the switch
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.split_special_tokens = True
        self.encoder = DocumentEncoder(tokenizer, self.cutoff_len, config.add_eos_token)
        joint = tokenizer.eos_token if config.add_eos_token else "nothing"
        self.facts["blocks"] = f"{self.cutoff_len:,} tokens, with {joint} between documents"

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        return {"learning_rate": 5e-4} if config.train_from_scratch else super().defaults(config)

    def next_command(self, run: str) -> list[str]:
        return ["--stage", "sft", "--model_name_or_path", run, "--dataset", "CHATS"]
