"""Reads the adapters that a model comes with, and decides what a new run does with each."""

import functools
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from pickle import UnpicklingError

from peft import PeftConfig, PeftModel, load_peft_weights
from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from llmtune.core.config.model_options import ModelOptions
from llmtune.data.encoders.contexts import ContextReader
from llmtune.errors import UsageError, first_line
from llmtune.models.loading.locations import Location, find_file, hub_access, need_file, read_json
from llmtune.models.methods import stacking

logger = logging.getLogger(__name__)

HOLDS = "llmtune_holds"  # in an adapter's metadata: the digests of the earlier ones whose effect it includes
_OF_DAMAGE = (ValueError, KeyError, TypeError, RuntimeError, EOFError, UnpicklingError, SafetensorError)


@dataclass(frozen=True)
class Adapter:
    at: Location
    config: PeftConfig
    file: Path
    keys: Sequence[str]
    digest: str
    holds: Sequence[str]
    embedding_rows: int | None = None  # if it brings embeddings that its base must be resized for

    @classmethod
    def read(cls, at: Location, options: ModelOptions) -> "Adapter":
        if "lora_parameters" in read_json(at, "adapter_config.json", options):
            raise UsageError(
                f"{at.name} is an MLX adapter, which peft cannot read. Merge it with mlx_lm.fuse, and give "
                "that model."
            )
        need_file(at, "adapter_config.json", options)
        found = (find_file(at, name, options) for name in (SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME))
        file = next(filter(None, found), None) or need_file(at, SAFETENSORS_WEIGHTS_NAME, options)
        with reading(at):
            config = PeftConfig.from_pretrained(at.name, revision=at.revision, **hub_access(options))
            if file.name == WEIGHTS_NAME:
                keys, holds = list(load_peft_weights(str(file.parent), "cpu")), "[]"
            else:
                with safe_open(file, "pt") as weights:
                    keys, holds = weights.keys(), (weights.metadata() or {}).get(HOLDS, "[]")
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        return cls(at, config, file, keys, digest, json.loads(holds))

    @property
    def is_prefix(self) -> bool:
        return self.config.is_prompt_learning

    @property
    def is_stackable(self) -> bool:
        return not self.merge_error and stacking.is_stackable(self.config, self.keys)

    @property
    def token_ids(self) -> set[int]:
        return stacking.token_ids(self.config)

    @property
    def merge_error(self) -> str | None:
        """Says why the adapter cannot be added to the base's weights, if it cannot."""
        if not self.is_prefix:
            return None
        return (
            f"{self.at.name} is a prefix, which cannot be merged. "
            "It can be loaded as it is, or trained on with --finetuning_type prefix."
        )

    def context_reader(self, tokenizer: PreTrainedTokenizerBase) -> ContextReader | None:
        """Returns how it reads a record's context, if it does so apart from the chat."""
        return None

    def load_extension(self, model: PeftModel) -> None:
        """Adds to the model whatever is saved beside the weights that peft has loaded."""

    def rewritten(self, config: PeftConfig, weights: Mapping[str, Tensor]) -> "Adapter":
        """Returns the same adapter in another form."""
        return replace(self, config=config, file=write_adapter(config, weights), keys=list(weights))

    def weights(self) -> dict[str, Tensor]:
        return load_peft_weights(str(self.file.parent), "cpu")


@contextmanager
def reading(at: Location) -> Iterator[None]:
    """Turns a failure to read an adapter's files into a `UsageError`."""
    try:
        yield
    except _OF_DAMAGE as error:
        raise UsageError(f"The adapter {at.name} is damaged: {first_line(error)}") from None


def write_adapter(config: PeftConfig, weights: Mapping[str, Tensor]) -> Path:
    """peft loads only from folders, so this writes one that lasts as long as the process."""
    file = Path(tempfile.mkdtemp(dir=_scratch(os.getpid()).name), SAFETENSORS_WEIGHTS_NAME)
    config.save_pretrained(file.parent)
    save_file({key: weight.clone().contiguous() for key, weight in weights.items()}, file)
    return file


@functools.cache
def _scratch(process: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="llmtune-adapters-")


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
            all(adapter.is_stackable and not adapter.token_ids for adapter in earlier)
            and last.is_stackable
            and not stacking.has_layer_patterns(last.config)
        )
        return cls(stacked=earlier, continued=last) if stacks else cls(merged=earlier, continued=last)

    @property
    def changes_base(self) -> bool:
        return bool(self.merged or (self.continued and self.continued.embedding_rows))

    def refuse_to_merge(self, into_quantized: bool) -> None:
        for adapter in self.merged:
            if adapter.merge_error:
                raise UsageError(adapter.merge_error)
            if into_quantized:
                raise UsageError(
                    f"{adapter.at.name} cannot be joined to the next adapter, and merging it into quantized "
                    "weights would erase it. Give no LoRA flags, to train it on, or start from its export."
                )


def without_repeats(adapters: Sequence[Adapter]) -> list[Adapter]:
    """Drops an adapter that a later one includes already, so that naming both does not apply it twice."""
    distinct: list[Adapter] = []
    for adapter in reversed(adapters):
        if holder := next(
            (later for later in distinct if adapter.digest in (later.digest, *later.holds)), None
        ):
            logger.info("%s is a part of %s already, and is applied once.", adapter.at.name, holder.at.name)
        elif holder := next((later for later in distinct if later.digest in adapter.holds), None):
            raise UsageError(
                f"{adapter.at.name} was trained on {holder.at.name}. Give the oldest adapter first."
            )
        elif holder := next((later for later in distinct if set(later.holds) & set(adapter.holds)), None):
            raise UsageError(
                f"{adapter.at.name} and {holder.at.name} hold one earlier adapter, which would count twice."
            )
        else:
            distinct.insert(0, adapter)
    return distinct
