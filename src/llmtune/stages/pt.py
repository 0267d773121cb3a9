"""Pretrains with the next-token loss on all of a text."""

import copy
from typing import Any

from llmtune.config.stage_options import PtConfig
from llmtune.config.tuning_options import TuningConfig
from llmtune.data.encoders.documents import DocumentEncoder
from llmtune.errors import UsageError
from llmtune.models.companions import Policy
from llmtune.stages.next_token import METRIC_NAMES, NextToken
from llmtune.training.stage import Context, Setup, Stage


class PtStage(Stage):
    metric_names = METRIC_NAMES

    def __init__(self, config: PtConfig, context: Context) -> None:
        super().__init__(config, context)
        tokenizer = context.source.tokenizer
        if config.add_eos_token and tokenizer.eos_token_id is None:
            raise UsageError(
                "The tokenizer has no end token to join documents with. Use --add_eos_token false."
            )
        if config.split_special_tokens:  # on a copy, since the saved tokenizer would keep the switch
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.split_special_tokens = True
        self.encoder = DocumentEncoder(tokenizer, context.cutoff_len, config.add_eos_token)
        joint = tokenizer.eos_token if config.add_eos_token else "nothing"
        self.facts = {"blocks": f"{context.cutoff_len:,} tokens, with {joint} between documents"}

    @classmethod
    def defaults(cls, config: PtConfig, tuning: TuningConfig) -> dict[str, Any]:
        return {"learning_rate": 5e-4} if config.train_from_scratch else super().defaults(config, tuning)

    def setup(self, policy: Policy) -> Setup:
        return Setup(NextToken(), policy.scorer)
