"""Trains a block-diagonal rotation of each layer's input. See Qiu et al. (2025), arxiv.org/abs/2506.19847."""

from collections.abc import Sequence

from peft import OFTConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel

from llmtune.errors import UsageError, first_line
from llmtune.models.loading.adapters import load_adapter
from llmtune.models.loading.lineage import Adapter, Start
from llmtune.models.methods.method import Method
from llmtune.models.methods.targets import are_adapted, briefly, linear_layers, means_all
from llmtune.models.modules import select


class Oft(Method):
    trains_adapter = True

    def plan_start(self, adapters: Sequence[Adapter]) -> Start:
        *earlier, last = adapters
        if not isinstance(last.config, OFTConfig):
            return Start(merged=adapters)
        size = last.config.oft_block_size
        if "oft_block_size" in self.config.model_fields_set and self.config.oft_block_size != size:
            raise UsageError(f"--oft_block_size must be {size}, as in {last.at.name}.")
        return Start(merged=earlier, continued=last)

    def apply(self, model: PreTrainedModel, token_ids: Sequence[int] = ()) -> PeftModel:
        if token_ids:
            raise UsageError("OFT cannot learn the template's tokens. Use lora, or the model's own template.")
        names = self.config.oft_target
        targets = linear_layers(model) if means_all(names) else select(model, "oft_target", names)
        settings = OFTConfig(
            task_type="CAUSAL_LM",
            oft_block_size=self.config.oft_block_size,
            target_modules=briefly(model, targets, spare_experts=True),
        )
        try:
            return get_peft_model(model, settings)
        except (ValueError, TypeError) as error:
            raise UsageError(f"peft cannot adapt this --oft_target: {first_line(error)}") from None

    def resume(self, model: PreTrainedModel) -> PeftModel:
        assert self.start.continued is not None
        adapted = load_adapter(model, self.start.continued, trainable=True)
        if "oft_target" in self.config.model_fields_set and not are_adapted(
            model, "oft_target", self.config.oft_target
        ):
            raise UsageError("--oft_target has no effect: the adapter that is trained on has other targets.")
        return adapted

    def describe(self, model: PeftModel) -> str:
        return f"OFT in blocks of {model.active_peft_config.oft_block_size}"
