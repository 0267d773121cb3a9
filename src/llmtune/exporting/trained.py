"""Loads the model as it was trained, which an export is made from and compared with."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from llmtune.config.command_options import ExportConfig
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.distributed.precision import Precision
from llmtune.exporting.outputs import CHATS, likeliest, outputs, sample_ids
from llmtune.models.loading.loader import load_frozen
from llmtune.models.loading.locations import weight_files
from llmtune.models.loading.source import ModelSource
from llmtune.models.placement import Placement
from llmtune.models.value_head import ValueHead, find_value_head


@dataclass(frozen=True)
class Trained:
    source: ModelSource
    config: ExportConfig

    @property
    def is_reward(self) -> bool:
        return self.source.is_reward_model

    @property
    def placement(self) -> Placement:
        return Placement(torch.device(self.config.export_device), Precision(torch.float32, torch.float32))

    @property
    def dtype(self) -> torch.dtype:
        """Returns the run's type to load in, because quantizing from another would round differently."""
        run = self.source.run
        if not (self.source.quantization and run):
            return self.stored_dtype
        return torch.bfloat16 if run.get("bf16") else torch.float16 if run.get("fp16") else torch.float32

    @cached_property
    def stored_dtype(self) -> torch.dtype:
        """Reads the weights' type from their file if the config lacks it, as the first Qwen's does."""
        source = self.source
        if source.config.dtype or not source.origin or source.stays_as_stored:
            return source.config.dtype or torch.float32
        weights = load_state_dict(str(weight_files(source.origin, source.options)[0]), map_location="meta")
        return max(weights.values(), key=lambda weight: weight.is_floating_point() * weight.numel()).dtype

    @cached_property
    def renderer(self) -> ChatRenderer:
        return ChatRenderer(self.source.tokenizer, self.source.stops)

    @cached_property
    def sequences(self) -> list[list[int]]:
        """Returns the token ids that models are compared on."""
        sequences = map(self.renderer.ended, CHATS) if self.is_reward else sample_ids(self.source.tokenizer)
        return [ids[: self.source.positions] for ids in sequences]

    def outputs(self, tuned: bool = True) -> Tensor:
        """Computes the outputs with the adapters unmerged, and the weights quantized if they were."""
        source = self.source if tuned else replace(self.source, adapters=())
        model = load_frozen(source, self.placement, self.dtype)
        return outputs(model, self.sequences, self.value_head(model) if self.is_reward else None)

    def likeliest(self, sequences: list[list[int]]) -> list[list[int]]:
        """Returns the token that the model would choose after each token of each sequence."""
        return likeliest(load_frozen(self.source, self.placement, self.dtype), sequences)

    def value_head(self, model: PreTrainedModel) -> ValueHead:
        """A classifier has no bias, so neither has the head that it is made from and compared with."""
        head = ValueHead(model, find_value_head(self.source))
        head.bias = 0.0
        return head
