"""Loads the model as it was trained, layer by layer, which an export is made from and compared with."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, PreTrainedModel
from transformers.modeling_utils import load_state_dict

from llmtune.commands.export.outputs import CHATS, likeliest, logprobs, runnable, sample_ids, scores
from llmtune.core.config.command_options import ExportConfig
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.distributed.precision import Precision, cast
from llmtune.models.loading.adapters import load_all
from llmtune.models.loading.layered import LayeredModel, skeleton
from llmtune.models.loading.lineage import Start
from llmtune.models.loading.loader import frozen, load_base, load_classifier
from llmtune.models.loading.locations import weight_files
from llmtune.models.loading.quantization import dequantize
from llmtune.models.loading.source import ModelSource
from llmtune.models.loading.vocabulary import fit_vocabulary, routing_tables
from llmtune.models.methods.stacking import rewrites_base
from llmtune.models.placement import Placement
from llmtune.models.value_head import ValueHead, find_value_head

_TOKENS_AT_ONCE = 4096


@dataclass(frozen=True)
class Trained:
    source: ModelSource
    config: ExportConfig
    export_dtype: torch.dtype | None = None
    spool: Path | None = None  # keeps the dequantized layers, which a CPU takes minutes to make

    @property
    def is_reward(self) -> bool:
        return self.source.is_reward_model

    @property
    def has_bias(self) -> bool:
        return self.is_reward and bool(find_value_head(self.source).bias)

    @property
    def exported_kind(self) -> Any:
        """Returns the auto class that loads the export. Of the two classifiers, only one has a bias."""
        if self.has_bias:
            return AutoModelForTokenClassification
        return AutoModelForSequenceClassification if self.source.gives_scores else self.source.kind

    @property
    def placement(self) -> Placement:
        device = self.config.export_device or ("cuda" if torch.cuda.is_available() else "cpu")
        return Placement(torch.device(device), Precision(torch.float32, torch.float32))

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
        if self.is_reward:
            return [self.renderer.ended(chat)[: self.source.positions] for chat in CHATS]
        return [sample_ids(self.source.tokenizer, self.source.positions)]

    def load(self, tuned: bool = True) -> tuple[LayeredModel, PreTrainedModel | PeftModel]:
        """Returns the layers, and the model around them, with its adapters unmerged."""
        source, adapters = self.source, self.source.adapters if tuned else ()
        # These are put on the base's real weights, and so need all of them at once.
        is_whole = any(rewrites_base(adapter.config) for adapter in adapters) or (
            adapters and Start.continuing(adapters).merged
        )
        kind = self.exported_kind if source.is_classifier else source.kind
        bare = None if is_whole else skeleton(kind, source.config, self.config.trust_remote_code)
        size = source.config.get_text_config().vocab_size
        if bare and len(source.tokenizer) > size and routing_tables(bare, size):
            bare = None  # its layers grow too
        layered = LayeredModel(self._load_base, bare, self.spool)
        fit_vocabulary(layered.model, source.tokenizer)
        return layered, frozen(load_all(layered.model, adapters))

    def outputs(self, name: str, tuned: bool = True) -> Tensor:
        layered, model = self.load(tuned)
        with runnable(layered, name):
            if self.is_reward:
                return scores(model, self.sequences, self.value_head(model))
            return (
                scores(model, self.sequences)
                if self.source.is_classifier
                else logprobs(model, *self.sequences)
            )

    def likeliest(self, prompts: list[list[int]], completions: list[list[int]]) -> list[list[int]]:
        """Returns the token that the model would choose at each place of each completion."""
        (layered, model), chosen = self.load(), []
        sequences = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        size = max(_TOKENS_AT_ONCE // max(map(len, sequences)), 1)
        for batch in (slice(start, start + size) for start in range(0, len(sequences), size)):
            with runnable(layered, "the run"):
                chosen += likeliest(model, sequences[batch], list(map(len, prompts[batch])))
        return chosen

    def value_head(self, model: PreTrainedModel) -> ValueHead:
        return ValueHead(model, find_value_head(self.source))

    def _load_base(self) -> PreTrainedModel:
        """A quantized base gets exactly the weights that it computed with."""
        load = load_classifier if self.source.is_classifier else load_base
        model = load(self.source, self.placement, self.dtype)
        if self.source.is_quantized:
            dequantize(model)
        # In the wider of the two types, so that each sum is rounded only once.
        cast(model.parameters(), torch.promote_types(self.dtype, self.export_dtype or self.dtype))
        return model
