"""Trains a few of a model's layers, and leaves the rest as it is."""

import logging

from transformers import PreTrainedModel

from llmtune.config.options import FreezeOptions
from llmtune.errors import UsageError
from llmtune.models.modules import decoder_layers, select

logger = logging.getLogger(__name__)


def freeze(model: PreTrainedModel, options: FreezeOptions, has_new_tokens: bool) -> None:
    layers, count = list(decoder_layers(model)), options.freeze_trainable_layers
    if abs(count) > len(layers) or not (count or options.freeze_extra_modules):
        raise UsageError(
            f"--freeze_trainable_layers must be from 1 to the model's {len(layers)}, not {count}."
        )
    trained = layers[-count:] if count > 0 else layers[:-count]
    if (names := options.freeze_trainable_modules) != ["all"]:
        inside = {module for layer in trained for module in layer.modules()}
        trained = []
        for name in names:
            named = select(model, "freeze_trainable_modules", [name]).values()
            if not (found := [module for module in named if module in inside]):
                raise UsageError(f"The trained layers have no {name}. Name it in --freeze_extra_modules.")
            trained += found
    trained += select(model, "freeze_extra_modules", options.freeze_extra_modules).values()
    if has_new_tokens:
        logger.info("The embeddings and the head are trained too, since they have tokens to learn.")
        trained += [model.get_input_embeddings(), model.get_output_embeddings()]
    model.requires_grad_(False)
    for module in trained:
        module.requires_grad_(True)
