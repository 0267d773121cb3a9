"""Pretrains with the next-token loss on all of a text."""

import copy

from llmtune.data.encoders.documents import DocumentEncoder
from llmtune.errors import UsageError
from llmtune.stages.next_token import NextTokenStage
from llmtune.stages.options import PtConfig
from llmtune.training.rates import FROM_SCRATCH, layer_weights


class Pretraining(NextTokenStage):
    Config = PtConfig

    def encoder(self) -> DocumentEncoder:
        config, tokenizer = self.config, self.source.tokenizer
        if config.add_eos_token and tokenizer.eos_token_id is None:
            raise UsageError(
                "The tokenizer has no end token to join documents with. Use --add_eos_token false."
            )
        if config.split_special_tokens:  # on a copy, since the saved tokenizer would keep the switch
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.split_special_tokens = True
        joint = tokenizer.eos_token if config.add_eos_token else "nothing"
        self.summary["blocks"] = f"{self.cutoff_len:,} tokens, with {joint} between documents"
        return DocumentEncoder(tokenizer, self.cutoff_len, config.add_eos_token)

    def learning_rate(self) -> float:
        if self.config.train_from_scratch:
            return FROM_SCRATCH.at(layer_weights(self.source.config))
        return super().learning_rate()

    def next_stage(self, run: str) -> list[str]:
        return ["--stage", "sft", "--model_name_or_path", run, "--dataset", "CHATS"]
