"""The adapters that a model comes with, and what a new run does with each."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError

from peft import LoraConfig, PeftConfig, load_peft_weights
from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from safetensors import SafetensorError, safe_open
from torch import Tensor

from llmtune.config.model_options import ModelOptions
from llmtune.config.options import Config, LoraOptions
from llmtune.errors import UsageError, first_line
from llmtune.models.loading.locations import Location, find_file, hub_access, need_file
from llmtune.models.methods import lora, stacking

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
    """A run that was trained on top of another holds both, so naming both must not apply the first twice."""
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


def refuse_new_shape(config: Config, reason: str) -> None:
    """For an adapter that exists already, whose rank, scale and targets are settled."""
    if flags := _shape_flags(config):
        raise UsageError(f"--{flags[0]} has no effect: {reason}.")


def plan_start(adapters: Sequence[Adapter], config: Config) -> Start:
    if not adapters:
        return Start()
    last = adapters[-1]
    if config.finetuning_type == "prefix" and last.config.peft_type == "PREFIX_TUNING":
        if config.pre_seq_len not in (None, last.config.num_virtual_tokens):
            raise UsageError(f"--pre_seq_len must be {last.config.num_virtual_tokens}, as in {last.at.name}.")
        return Start(merged=adapters[:-1], continued=last)
    if config.finetuning_type != "lora" or last.is_prefix:
        return Start(merged=adapters)
    is_lora = isinstance(last.config, LoraConfig)
    if config.adapter_name_or_path and not config.create_new_adapter:
        refuse_new_shape(
            config, f"{last.at.name} is trained on as it is. For a new one, add --create_new_adapter"
        )
        if not is_lora:
            raise UsageError(
                f"{last.at.name} is not LoRA, so cannot be trained on. Add --create_new_adapter."
            )
        return Start.continuing(adapters)
    if all(each.is_stackable for each in adapters) and lora.is_plain(config):
        return Start(stacked=adapters)
    if is_lora and not config.create_new_adapter and not _shape_flags(config):
        return Start.continuing(adapters)
    return Start(merged=adapters)


def _shape_flags(config: Config) -> list[str]:
    given = [name for name in LoraOptions.model_fields if name in config.model_fields_set]
    return given + ["new_special_tokens"] * bool(config.new_special_tokens)
