"""Trains a model's own weights: all of them, or those of a few layers."""

import logging
from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel

from llmtune.errors import UsageError
from llmtune.models.loading.vocabulary import per_layer_tables
from llmtune.models.methods.method import Method
from llmtune.models.modules import decoder_layers, select, text_modules

logger = logging.getLogger(__name__)


class Full(Method):
    trains_all_weights = True

    def apply(self, model: PreTrainedModel, token_ids: Sequence[int] = ()) -> PreTrainedModel:
        return _train_only(self, model, list(text_modules(model).values()))

    def describe(self, model: PreTrainedModel) -> str:
        return "full"


class Freeze(Method):
    def apply(self, model: PreTrainedModel, token_ids: Sequence[int] = ()) -> PreTrainedModel:
        config = self.config
        layers, count = list(decoder_layers(model)), config.freeze_trainable_layers
        if abs(count) > len(layers) or not (count or config.freeze_extra_modules):
            raise UsageError(
                f"--freeze_trainable_layers must be from 1 to the model's {len(layers)}, not {count}."
            )
        trained = layers[-count:] if count > 0 else layers[:-count]
        if config.use_llama_pro:
            if count < 1 or len(layers) % count:
                raise UsageError(
                    f"With --use_llama_pro, --freeze_trainable_layers must divide {len(layers)}."
                )
            trained = layers[len(layers) // count - 1 :: len(layers) // count]
        if (names := config.freeze_trainable_modules) != ["all"]:
            inside = {module for layer in trained for module in layer.modules()}
            trained = []
            for name in names:
                named = select(model, "freeze_trainable_modules", [name]).values()
                if not (found := [module for module in named if module in inside]):
                    raise UsageError(f"The trained layers have no {name}. Name it in --freeze_extra_modules.")
                trained += found
        trained += select(model, "freeze_extra_modules", config.freeze_extra_modules).values()
        if token_ids:
            logger.info("The embeddings and lm_head are trained too, since they have tokens to learn.")
            trained += [model.get_input_embeddings(), model.get_output_embeddings()]
            trained += per_layer_tables(model).values()
        return _train_only(self, model, trained)

    def describe(self, model: PreTrainedModel) -> str:
        count = self.config.freeze_trainable_layers
        if self.config.use_llama_pro:
            return f"{count} evenly spaced layers"
        return f"the {'first' if count < 0 else 'last'} {abs(count)} layers"


def _train_only(method: Method, model: PreTrainedModel, of_text: list[nn.Module]) -> PreTrainedModel:
    tower, projector = method.trained_image_parts(model)
    model.requires_grad_(False)
    for module in (
        *([] if method.config.freeze_language_model else of_text),
        *tower.values(),
        *projector.values(),
    ):
        module.requires_grad_(True)
    return model
