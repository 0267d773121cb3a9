"""Rewrites a family's checkpoint as a native one, in the cache."""

import hashlib
import json
import logging
import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import torch
from filelock import FileLock
from huggingface_hub.constants import HF_HOME
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from llmtune import atomic
from llmtune.config.model_options import ModelOptions
from llmtune.errors import UsageError, first_line
from llmtune.models.loading.locations import Location, fingerprint, weight_files

logger = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"


class Family(ABC):
    """`stored` is the checkpoint's config.json. The constructor refuses what the mapping cannot express."""

    model_type: ClassVar[str]
    native_type: ClassVar[str]
    outer_modules: ClassVar[Mapping[str, str]]  # original -> native
    layers: ClassVar[str]  # the original name of the list of layers
    layer_modules: ClassVar[Mapping[str, Sequence[str]]]  # three native names split query, key and value

    def __init__(self, stored: Mapping[str, Any], at: Location, options: ModelOptions) -> None:
        self.stored, self.at, self.options = stored, at, options

    @abstractmethod
    def config(self) -> PreTrainedConfig: ...

    @abstractmethod
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Builds the tokenizer, with its chat template."""

    @abstractmethod
    def generation(self, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig: ...

    def refuse(self, what: str) -> NoReturn:
        raise UsageError(
            f"{self.at.name} is {what}, which cannot be loaded as a native {self.native_type} model."
        )

    def require(self, **values: Any) -> None:
        for name, value in values.items():
            if self.stored.get(name, value) != value:
                self.refuse(f"a {self.model_type} variant with {name} {self.stored[name]}")

    def weights(self, name: str, weight: Tensor, config: PreTrainedConfig) -> Iterator[tuple[str, Tensor]]:
        module, _, leaf = name.rpartition(".")
        in_layer = re.fullmatch(rf"{re.escape(self.layers)}\.(\d+)\.(.+)", module)
        if module in self.outer_modules:
            yield f"{self.outer_modules[module]}.{leaf}", weight
        elif in_layer and (names := self.layer_modules.get(in_layer[2])):
            keys = config.num_key_value_heads * config.head_dim
            parts = weight.split([len(weight) - 2 * keys, keys, keys]) if len(names) > 1 else [weight]
            for native, part in zip(names, parts, strict=True):
                yield f"model.layers.{in_layer[1]}.{native}.{leaf}", part
        elif leaf != "inv_freq":
            self.refuse(f"a {self.model_type} variant with the weight {name}")


class Conversion:
    """The config and tokenizer are written at once, and the weights only when they are needed."""

    def __init__(self, family: Family) -> None:
        self._family, self.origin = family, family.at
        try:
            config, tokenizer = family.config(), family.tokenizer()
        except KeyError as error:
            raise UsageError(f"The config.json of {self.origin.name} lacks {error}.") from None
        generation = family.generation(tokenizer)
        config.dtype = family.stored.get("torch_dtype") or family.stored.get("dtype")
        config.bos_token_id, config.eos_token_id = None, generation.eos_token_id
        config.pad_token_id = generation.pad_token_id = tokenizer.pad_token_id
        self._config = config

        code = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))]
        made = [config.to_json_string(), generation.to_json_string(), tokenizer.backend_tokenizer.to_str()]
        key = json.dumps([fingerprint(self.origin), tokenizer.chat_template, *made, *code])
        cache = Path(family.options.cache_dir or HF_HOME).resolve()
        self.folder = (
            cache / "llmtune" / f"{family.model_type}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
        )

        def write() -> str:
            tokenizer.save_pretrained(self.folder)
            generation.save_pretrained(self.folder)
            return config.to_json_string()

        self._once("config.json", write)

    def write_weights(self) -> None:
        self._once(_INDEX, self._write_shards)

    def _once(self, last_file: str, write: Callable[[], str]) -> None:
        """Calls `write` unless `last_file` exists. It returns that file's text, which marks it as done."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".lock"):
                if not (self.folder / last_file).exists():
                    atomic.write(self.folder / last_file, write())
        except (OSError, SafetensorError) as error:
            raise UsageError(f"Cannot convert {self.origin.name} into {self.folder}: {error}") from None

    def _write_shards(self) -> str:
        family, size = self._family, 0
        places: dict[str, str] = {}
        logger.info(
            "Converting %s to a native %s model, in %s.", self.origin.name, family.native_type, self.folder
        )
        shards = [file for file in weight_files(self.origin, family.options) if file.suffix != ".json"]
        for number, shard in enumerate(shards, 1):
            file = f"model-{number:05}-of-{len(shards):05}.safetensors"
            weights = {
                native: part.clone(memory_format=torch.contiguous_format)  # parts may not share storage
                for name, weight in _read(shard).items()
                for native, part in family.weights(name, weight, self._config)
            }
            save_file(weights, self.folder / file, {"format": "pt"})
            places |= dict.fromkeys(weights, file)
            size += sum(weight.nbytes for weight in weights.values())
            del weights  # or two shards would be in memory
        return json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2)


def _read(shard: Path) -> dict[str, Tensor]:
    try:
        if shard.suffix == ".safetensors":
            return load_file(shard)
        return torch.load(shard, "cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, SafetensorError) as error:
        raise UsageError(
            f"{shard} is damaged, or holds more than weights: {first_line(error)[:80]}"
        ) from None
