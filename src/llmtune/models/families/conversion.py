"""Rewrites a family's checkpoint as a native one, in the cache."""

import hashlib
import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import torch
from filelock import FileLock
from google.protobuf.message import DecodeError
from huggingface_hub.constants import HF_HOME
from safetensors import SafetensorError
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import import_protobuf

from llmtune.core import atomic, compat
from llmtune.core.config.model_options import ModelOptions
from llmtune.errors import UsageError
from llmtune.models.loading.locations import (
    Location,
    fingerprint,
    need_file,
    read_json,
    read_weights,
    weight_files,
)

logger = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


class Family(ABC):
    """`stored` is the checkpoint's config.json. The constructor refuses what the mapping cannot express."""

    model_type: ClassVar[str]
    native_type: ClassVar[str]
    outer_modules: ClassVar[Mapping[str, str]]  # original -> native
    layers: ClassVar[str]  # the original name of the list of layers
    layer_modules: ClassVar[Mapping[str, Sequence[str]]] = {}  # three native names split query, key and value

    def __init__(self, stored: Mapping[str, Any], at: Location, options: ModelOptions) -> None:
        self.stored, self.at, self.options = stored, at, options

    @classmethod
    def takes(cls, stored: Mapping[str, Any]) -> bool:
        return stored.get("model_type") == cls.model_type

    @abstractmethod
    def config(self) -> PreTrainedConfig: ...

    @abstractmethod
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Builds the tokenizer, with its chat template."""

    @abstractmethod
    def generation(self, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig: ...

    def sampling(self) -> dict[str, Any]:
        stored = read_json(self.at, "generation_config.json", self.options)
        return {name: stored[name] for name in _SAMPLING if name in stored and stored.get("do_sample")}

    def sentencepiece(self, name: str) -> Any:
        file, proto = need_file(self.at, name, self.options), import_protobuf().ModelProto()
        try:
            proto.ParseFromString(file.read_bytes())
        except DecodeError:
            raise UsageError(f"{file} is not a SentencePiece model. Was it downloaded whole?") from None
        return proto

    def sentencepiece_backend(self) -> Tokenizer:
        proto = self.sentencepiece("tokenizer.model")
        is_bpe, pieces = proto.trainer_spec.model_type == proto.trainer_spec.BPE, proto.pieces
        ids = {piece.piece: index for index, piece in enumerate(pieces)}
        return compat.tokenizer_from_sentencepiece(
            proto, ids if is_bpe else [(piece.piece, piece.score) for piece in pieces]
        )

    def refuse(self, what: str) -> NoReturn:
        raise UsageError(
            f"{self.at.name} is {what}, which cannot be loaded as a native {self.native_type} model."
        )

    def require(self, **values: Any) -> None:
        for name, value in values.items():
            if self.stored.get(name, value) != value:
                self.refuse(f"a {self.model_type} variant with {name} {self.stored[name]}")

    def is_original(self, key: str) -> bool:
        """Tells whether an adapter's weight is on a layer that the conversion renames."""
        return any(f".{old}." in key for old, new in self.layer_modules.items() if new != [old])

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
        self.family, self.origin = family, family.at
        try:
            config, tokenizer = family.config(), family.tokenizer()
        except KeyError as error:
            raise UsageError(f"The config.json of {self.origin.name} lacks {error}.") from None
        generation = family.generation(tokenizer)
        config.dtype = family.stored.get("torch_dtype") or family.stored.get("dtype")
        config.bos_token_id, config.eos_token_id = None, generation.eos_token_id
        config.pad_token_id = generation.pad_token_id = tokenizer.pad_token_id
        self._config = config

        code = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))]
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
        family, size = self.family, 0
        weight_map: dict[str, str] = {}
        logger.info(
            "Converting %s to a native %s model, in %s.", self.origin.name, family.native_type, self.folder
        )
        shards = [file for file in weight_files(self.origin, family.options) if file.suffix != ".json"]
        for number, shard in enumerate(shards, 1):
            file = f"model-{number:05}-of-{len(shards):05}.safetensors"
            weights = {
                native: part.clone(memory_format=torch.contiguous_format)  # parts may not share storage
                for name, weight in read_weights(shard).items()
                for native, part in family.weights(name, weight, self._config)
            }
            save_file(weights, self.folder / file, {"format": "pt"})
            weight_map |= dict.fromkeys(weights, file)
            size += sum(weight.nbytes for weight in weights.values())
            del weights  # or two shards would be in memory
        return json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2)
