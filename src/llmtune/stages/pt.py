"""Pretrains with the next-token loss on all of a text."""

import copy

from llmtune.core.config.stage_options import PtConfig
from llmtune.data.encoders.documents import DocumentEncoder
from llmtune.errors import UsageError
from llmtune.models.auxiliary import Policy
from llmtune.stages.next_token import METRIC_NAMES, NextToken
from llmtune.training.rates import FROM_SCRATCH, size_of
from llmtune.training.stage import Context, Setup, Stage


class PtStage(Stage):
    metric_names = METRIC_NAMES
    balances_router = True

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

    def learning_rate(self) -> float:
        if self.config.train_from_scratch:
            return FROM_SCRATCH.at(size_of(self.context.source.config))
        return super().learning_rate()

    def setup(self, policy: Policy) -> Setup:
        return Setup(NextToken(), policy.scorer)
