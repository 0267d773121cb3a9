"""Defines what a tuning method is: a choice of the weights that are trained."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from llmtune.core.config.tuning_options import TuningConfig
from llmtune.data.encoders.contexts import ContextReader
from llmtune.data.encoders.encoder import Encoder
from llmtune.errors import UsageError
from llmtune.models.loading.lineage import Adapter, Start
from llmtune.models.loading.source import ModelSource
from llmtune.models.vision.parts import image_parts


class Method(ABC):
    """A method is built before any weights are loaded. The rest of llmtune knows it only by this class."""

    trains_adapter: ClassVar = False
    trains_all_weights: ClassVar = False
    takes_images: ClassVar = True
    usage: ClassVar[str | None] = None  # for the model card, if peft alone cannot run what is saved
    contexts: ContextReader | None = None  # if the model reads a record's context apart from its chat
    rewrites_base = False
    prefix_length = 0  # positions that it puts before the text, which rule out packing and checkpointing

    def __init__(self, config: TuningConfig, source: ModelSource) -> None:
        self.config, self.source = config, source
        self.start = self.plan_start(source.adapters) if source.adapters else Start()

    def plan_start(self, adapters: Sequence[Adapter]) -> Start:
        """Decides what becomes of the adapters that the model comes with."""
        return Start(merged=adapters)

    def check_adapter_in_memory(self, model: PeftModel) -> None:
        raise UsageError("A PEFT model in memory must have a LoRA adapter, which is what is trained.")

    def check_encoder(self, encoder: Encoder) -> None:  # noqa: B027
        """Refuses a stage whose examples the method cannot train on."""

    @abstractmethod
    def apply(self, model: PreTrainedModel, token_ids: Sequence[int] = ()) -> PreTrainedModel | PeftModel:
        """Makes a model with no adapter trainable. The embeddings of `token_ids` are trained too."""

    def resume(self, model: PreTrainedModel | PeftModel) -> PeftModel:
        """Makes an earlier adapter trainable, if `plan_start` chose to continue one."""
        raise NotImplementedError

    def trained_image_parts(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, nn.Module], dict[str, nn.Module]]:
        """Returns the modules of the vision tower and of the projector, or none of a part that is frozen."""
        config = self.config
        tower, projector = image_parts(model) if config.changed_parts else ({}, {})
        return (
            {} if config.freeze_vision_tower else tower,
            {} if config.freeze_multi_modal_projector else projector,
        )

    def learning_rates(self, model: nn.Module, rate: float) -> dict[nn.Module, float]:
        """Returns the modules that train at another rate than `rate`."""
        return {}

    @abstractmethod
    def describe(self, model: PreTrainedModel | PeftModel) -> str: ...
