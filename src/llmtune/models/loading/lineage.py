"""Reads the adapters that a model comes with, and decides what a new run does with each."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError

from peft import PeftConfig, load_peft_weights
from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from safetensors import SafetensorError, safe_open
from torch import Tensor

from llmtune.config.model_options import ModelOptions
from llmtune.errors import UsageError, first_line
from llmtune.models.loading.locations import Location, find_file, hub_access, need_file
from llmtune.models.methods import stacking

logger = logging.getLogger(__name__)

HOLDS = "llmtune_holds"  # in an adapter's metadata: the digests of the earlier ones whose effect it includes


@dataclass(frozen=True)
class Adapter:
    at: Location
    config: PeftConfig
    file: Path
    keys: Sequence[str]
    digest: str
    holds: Sequence[str]

    @classmethod
    def read(cls, at: Location, options: ModelOptions) -> "Adapter":
        need_file(at, "adapter_config.json", options)
        found = (find_file(at, name, options) for name in (SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME))
        file = next(filter(None, found), None) or need_file(at, SAFETENSORS_WEIGHTS_NAME, options)
        try:
            config = PeftConfig.from_pretrained(at.name, revision=at.revision, **hub_access(options))
            if file.name == WEIGHTS_NAME:
                keys, holds = list(load_peft_weights(str(file.parent), "cpu")), "[]"
            else:
                with safe_open(file, "pt") as weights:
                    keys, holds = weights.keys(), (weights.metadata() or {}).get(HOLDS, "[]")
        except (
            ValueError,
            KeyError,
            TypeError,
            RuntimeError,
            EOFError,
            UnpicklingError,
            SafetensorError,
        ) as error:
            raise UsageError(f"The adapter {at.name} is damaged: {first_line(error)}") from None
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        return cls(at, config, file, keys, digest, json.loads(holds))

    @property
    def is_prefix(self) -> bool:
        return self.config.is_prompt_learning

    @property
    def is_stackable(self) -> bool:
        return stacking.is_stackable(self.config, self.keys)

    @property
    def token_ids(self) -> set[int]:
        return stacking.token_ids(self.config)

    def weights(self) -> dict[str, Tensor]:
        return load_peft_weights(str(self.file.parent), "cpu")


@dataclass(frozen=True)
class Start:
    """An earlier adapter is merged only if it must be, because the run then has to keep a base of its own."""

    merged: Sequence[Adapter] = ()
    stacked: Sequence[Adapter] = ()  # frozen beside the trained one, and saved joined to it
    continued: Adapter | None = None

    @classmethod
    def continuing(cls, adapters: Sequence[Adapter]) -> "Start":
        *earlier, last = adapters
        stacks = (
            all(each.is_stackable and not each.token_ids for each in earlier)
            and last.is_stackable
            and not (last.config.rank_pattern or last.config.alpha_pattern)
        )
        return cls(stacked=earlier, continued=last) if stacks else cls(merged=earlier, continued=last)

    def refuse_to_merge(self, into_quantized: bool) -> None:
        for adapter in self.merged:
            if adapter.is_prefix:
                raise UsageError(
                    f"{adapter.at.name} is a prefix, which cannot be merged. "
                    "It can be loaded as it is, or trained on with --finetuning_type prefix."
                )
            if into_quantized:
                raise UsageError(
                    f"{adapter.at.name} cannot be joined to the next adapter, and merging it into quantized "
                    "weights would erase it. Give no LoRA flags, to train it on, or start from its export."
                )


def without_repeats(adapters: Sequence[Adapter]) -> list[Adapter]:
    """Drops an adapter that a later one includes already, so that naming both does not apply it twice."""
    kept: list[Adapter] = []
    for adapter in reversed(adapters):
        if holder := next((later for later in kept if adapter.digest in (later.digest, *later.holds)), None):
            logger.info("%s is a part of %s already, and is applied once.", adapter.at.name, holder.at.name)
        elif holder := next((later for later in kept if later.digest in adapter.holds), None):
            raise UsageError(
                f"{adapter.at.name} was trained on {holder.at.name}. Give the oldest adapter first."
            )
        elif holder := next((later for later in kept if set(later.holds) & set(adapter.holds)), None):
            raise UsageError(
                f"{adapter.at.name} and {holder.at.name} hold one earlier adapter, which would count twice."
            )
        else:
            kept.insert(0, adapter)
    return kept
