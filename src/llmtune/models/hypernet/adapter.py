"""Reads a saved hypernetwork, which lies beside a blank LoRA, as one of a model's adapters."""

import json
from dataclasses import dataclass, replace

from peft import PeftModel
from safetensors import safe_open
from transformers import PreTrainedTokenizerBase

from llmtune.core.config.model_options import ModelOptions
from llmtune.core.file_names import HYPERNET
from llmtune.data.encoders.contexts import ContextReader
from llmtune.models.hypernet.network import Hypernet, HypernetShape
from llmtune.models.loading.lineage import Adapter, reading
from llmtune.models.loading.locations import find_file


@dataclass(frozen=True, kw_only=True)
class HypernetAdapter(Adapter):
    shape: HypernetShape

    @property
    def merge_error(self) -> str:
        return (
            f"{self.at.name} is a hypernetwork, which has an adapter only for a context. Use "
            "`llmtune export --context FILE`, or train it on with --finetuning_type hypernet."
        )

    def context_reader(self, tokenizer: PreTrainedTokenizerBase) -> ContextReader:
        return ContextReader(tokenizer, self.shape.chunk_len)

    def load_extension(self, model: PeftModel) -> None:
        Hypernet(model, self.shape).attach(model).load(self.file.parent)

    def written_by(self, network: Hypernet, chunks: int) -> Adapter:
        """Returns the plain LoRA for the context that the network is conditioned on."""
        config = replace(self.config, r=self.config.r * chunks, lora_alpha=self.config.lora_alpha * chunks)
        fields = {name: value for name, value in vars(self).items() if name != "shape"}
        return Adapter(**fields).rewritten(config, network.as_lora())


def with_network(adapter: Adapter, options: ModelOptions) -> Adapter:
    """Returns the adapter as a hypernetwork, if one is saved beside it."""
    with reading(adapter.at):
        if not (file := find_file(adapter.at, HYPERNET, options)):
            return adapter
        with safe_open(file, "pt") as weights:
            shape = HypernetShape(**json.loads(weights.metadata()["shape"]))
    return HypernetAdapter(**vars(adapter), shape=shape)
