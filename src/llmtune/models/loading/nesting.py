"""Renames an adapter's modules between a multimodal model and the class of its language model alone."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from peft import PeftConfig
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from llmtune.models.loading.layered import skeleton

IN_PEFT = "base_model.model."
_NAMING_FIELDS = (
    "modules_to_save",
    "rank_pattern",
    "alpha_pattern",
    "trainable_token_indices",
    "target_parameters",
)


@dataclass(frozen=True)
class Nesting:
    paths: Mapping[str, str]  # of the decoder and lm_head: in the language model, and in the published class

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Nesting | None":
        if config.get_text_config() is config:  # before the mappings, which import a model's code
            return None
        kinds = [
            mapping.get(type(config), None)
            for mapping in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
        ]
        if None in kinds or kinds[0] is kinds[1]:
            return None
        found = []
        for kind, kind_config in (
            (AutoModelForCausalLM, config.get_text_config()),
            (AutoModelForImageTextToText, config),
        ):
            model = skeleton(kind, kind_config, trust_remote_code=False)
            names = {module: name for name, module in model.named_modules()}
            found.append([names[model.get_decoder()], names[model.get_output_embeddings()]])
        return cls(dict(zip(*found, strict=True)))

    def is_published(self, key: str) -> bool:
        return key.removeprefix(IN_PEFT).startswith(f"{next(iter(self.paths.values()))}.")

    def has_text_names(self, keys: Collection[str]) -> bool:
        """Tells whether an adapter was made on the language model alone."""
        return any(
            re.match(rf"{IN_PEFT}{next(iter(self.paths))}\.(layers|embed_tokens)\.", key) for key in keys
        )

    def published(
        self, config: PeftConfig, weights: Mapping[str, Tensor]
    ) -> tuple[PeftConfig, dict[str, Tensor]]:
        return _renamed(config, weights, self.paths)

    def for_language_model(
        self, config: PeftConfig, weights: Mapping[str, Tensor]
    ) -> tuple[PeftConfig, dict[str, Tensor]]:
        """Leaves out the weights of other towers. An adapter that has the language model's names stays."""
        if not any(map(self.is_published, weights)):
            return config, dict(weights)
        return _renamed(
            config, weights, {published: text_path for text_path, published in self.paths.items()}
        )


def _renamed(
    config: PeftConfig, weights: Mapping[str, Tensor], paths: Mapping[str, str]
) -> tuple[PeftConfig, dict[str, Tensor]]:
    if config.is_prompt_learning:
        return config, dict(weights)

    def path(name: str) -> str | None:
        return next(
            (new + name[len(old) :] for old, new in paths.items() if f"{name}.".startswith(f"{old}.")), None
        )

    moved = {
        IN_PEFT + name: weight for key, weight in weights.items() if (name := path(key.removeprefix(IN_PEFT)))
    }
    changes: dict[str, Any] = {}
    for field in _NAMING_FIELDS:
        if isinstance(value := getattr(config, field, None), dict):
            changes[field] = {path(name) or name: setting for name, setting in value.items()}
        elif value and isinstance(next(iter(value)), str):
            changes[field] = [path(name) or name for name in value]
    # Whole names, because a suffix or a pattern may match other modules under the other names.
    mark = f".{config.peft_type.value.lower()}_"
    if layers := {key.removeprefix(IN_PEFT).partition(mark)[0] for key in moved if mark in key}:
        is_fused = getattr(config, "target_parameters", None)
        changes["target_modules"] = {layer for layer in layers if not (is_fused and ".experts" in layer)}
    return dataclasses.replace(config, **changes), moved
