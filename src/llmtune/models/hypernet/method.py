"""Trains a hypernetwork that turns each record's context into a LoRA for the frozen model."""

from collections.abc import Sequence
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from llmtune.core.config.tuning_options import TuningConfig
from llmtune.data.encoders.contexts import ContextEncoder, ContextReader
from llmtune.data.encoders.encoder import Encoder
from llmtune.errors import UsageError
from llmtune.models.hypernet.adapter import HypernetAdapter
from llmtune.models.hypernet.network import Hypernet, HypernetShape
from llmtune.models.loading.adapters import load_adapter
from llmtune.models.loading.lineage import Adapter, Start
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.method import Method
from llmtune.models.methods.targets import are_adapted, briefly, is_linear, linear_layers, means_all
from llmtune.models.modules import select

_USAGE = """This is a hypernetwork, which turns a document into an adapter.
By itself, peft finds only a blank adapter here.

```sh
llmtune chat --model_name_or_path path/to/this/folder --context document.txt
llmtune export --model_name_or_path path/to/this/folder --context document.txt --export_dir model
```"""


class HypernetMethod(Method):
    trains_adapter = True
    takes_images = False
    usage = _USAGE

    def __init__(self, config: TuningConfig, source: ModelSource) -> None:
        super().__init__(config, source)
        if isinstance(self.start.continued, HypernetAdapter):
            self._shape = self.start.continued.shape
        else:
            chunk_len = min(config.hypernet_chunk_len, source.positions or 2**31)
            self._shape = HypernetShape(config.hypernet_size, chunk_len)
        self.contexts = ContextReader(source.tokenizer, self._shape.chunk_len)

    def plan_start(self, adapters: Sequence[Adapter]) -> Start:
        *earlier, last = adapters
        if not isinstance(last, HypernetAdapter):
            return Start(merged=adapters)
        has = {"hypernet_size": last.shape.size, "hypernet_chunk_len": last.shape.chunk_len}
        for flag, value in (has | {"lora_rank": last.config.r, "lora_alpha": last.config.lora_alpha}).items():
            if flag in self.config.model_fields_set and getattr(self.config, flag) != value:
                raise UsageError(f"--{flag} must be {value}, as in {last.at.name}.")
        return Start(merged=earlier, continued=last)

    def check_encoder(self, encoder: Encoder) -> None:
        if not isinstance(encoder, ContextEncoder):
            raise UsageError(
                "--finetuning_type hypernet is for --stage sft, and for --stage distill on data."
            )

    def apply(self, model: PreTrainedModel, token_ids: Sequence[int] = ()) -> PeftModel:
        if token_ids:
            raise UsageError(
                "A hypernetwork cannot learn the template's tokens. Use the model's own template."
            )
        config = self.config
        targets = linear_layers(model) if means_all(config.lora_target) else self._named(model)
        blank = LoraConfig(
            task_type="CAUSAL_LM",
            r=config.lora_rank,
            lora_alpha=config.alpha,
            target_modules=briefly(model, targets, spare_experts=True),
            fan_in_fan_out=Conv1D
            in {getattr(layer, "source_cls", type(layer)) for layer in targets.values()},
        )
        adapted = get_peft_model(model, blank)
        Hypernet(adapted, self._shape).attach(adapted)
        return adapted

    def resume(self, model: PreTrainedModel) -> PeftModel:
        assert self.start.continued is not None
        adapted = load_adapter(model, self.start.continued, trainable=True)
        if "lora_target" in self.config.model_fields_set and not are_adapted(
            model, "lora_target", self.config.lora_target
        ):
            raise UsageError(
                "--lora_target has no effect: the hypernetwork that is trained on has other targets."
            )
        return adapted

    def describe(self, model: PeftModel) -> str:
        rank = model.active_peft_config.r
        return f"a hypernetwork that writes rank {rank} for each {self._shape.chunk_len} tokens"

    def _named(self, model: PreTrainedModel) -> dict[str, Any]:
        named = select(model, "lora_target", self.config.lora_target)
        for name, module in named.items():
            if not is_linear(module) or module is model.get_output_embeddings():
                raise UsageError(
                    f"--lora_target names {name}, and a hypernetwork adapts only the layers' linear modules."
                )
        return named
