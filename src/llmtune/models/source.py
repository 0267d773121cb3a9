"""Finds a model and reads all of it but the weights, so that mistakes show before those are loaded."""

import copy
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from llmtune.config.files import MANIFEST, is_run, read_settings
from llmtune.config.options import Config
from llmtune.config.parse import refuse_lora_shape
from llmtune.errors import UsageError, did_you_mean, first_line
from llmtune.models.adapters import base_weights

logger = logging.getLogger(__name__)

KEPT_BASE = "base"  # a run's own copy of a base that could otherwise change or vanish
DEFAULT_CUTOFF = 2048


@dataclass(frozen=True)
class Location:
    """An absolute path, or a Hub name with the commit that was found."""

    name: str
    revision: str | None = None


@dataclass(frozen=True)
class ModelSource:
    base: Location | None  # None for a model that exists only in memory
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    generation: GenerationConfig
    adapter: Location | None = None  # trained on `base` before this run
    in_memory: PreTrainedModel | PeftModel | None = None
    stage: str | None = None  # that made it, if it is a run

    @property
    def location(self) -> Location | None:
        """Of the weights that were trained last."""
        return self.adapter or self.base

    @property
    def positions(self) -> int | None:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None) or 0
        return limit if limit > 0 else None

    @property
    def stops(self) -> list[int]:
        """The tokens that end generation before any training."""
        declared = self.generation.eos_token_id
        tokens = [*(declared if isinstance(declared, list) else [declared]), self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(tokens) if token is not None]

    def reads_ids_of(self, other: "ModelSource") -> bool:
        return self.tokenizer.get_vocab() == other.tokenizer.get_vocab()

    def cutoff_len(self, asked: int | None) -> int:
        limit = self.positions
        if asked is None:
            return min(DEFAULT_CUTOFF, limit or DEFAULT_CUTOFF)
        if limit and limit < asked:
            if not getattr(self.config.get_text_config(), "rope_parameters", None):
                raise UsageError(
                    f"--cutoff_len {asked} is more than the model's {limit} positions. Lower it."
                )
            logger.warning("--cutoff_len %d is beyond the %d positions that the model knows.", asked, limit)
        return asked


def hub_access(config: Config) -> dict[str, Any]:
    return {"cache_dir": config.cache_dir, "token": config.trainer.get("hub_token")}


def from_pretrained(
    load: Callable[..., Any], what: str, at: Location, config: Config, /, **options: Any
) -> Any:
    """Calls one of transformers' `from_pretrained`s, and words its failure for the user."""
    options |= {"revision": at.revision, "trust_remote_code": config.trust_remote_code, **hub_access(config)}
    try:
        return load(at.name, **options)
    except (OSError, ValueError, KeyError, ImportError) as error:
        if "trust_remote_code" in str(error) and not config.trust_remote_code:
            raise UsageError(
                f"{at.name} comes with its own code. To run it, add --trust_remote_code."
            ) from None
        raise UsageError(f"Cannot load the {what} of {at.name}: {first_line(error)}") from None


def open_model(config: Config, causal: bool = True) -> ModelSource:
    given = config.model_name_or_path
    if not isinstance(given, str):
        return _open_in_memory(given, config)

    model = base = newest = locate(given, config.model_revision, config)
    adapter = None
    if find_file(model, "adapter_config.json", config):
        if config.adapter_name_or_path:
            raise UsageError(
                f"{given} is an adapter already. Give its base as the model, or drop one of them."
            )
        adapter, base = model, _base_of(model, config)
    elif config.adapter_name_or_path:
        adapter = newest = locate(config.adapter_name_or_path, None, config)
        if not find_file(adapter, "adapter_config.json", config):
            raise UsageError(f"--adapter_name_or_path {config.adapter_name_or_path} holds no adapter.")
        if (trained_on := _base_of(adapter, config).name) != base.name:
            logger.warning("The adapter was trained on %s, and now goes on %s.", trained_on, base.name)

    def newest_with(file: str) -> Location:
        return newest if find_file(newest, file, config) else base

    model_config = from_pretrained(AutoConfig.from_pretrained, "config", base, config)
    if causal:
        _require_causal(model_config, given)
    generation = GenerationConfig.from_model_config(model_config)
    if file := find_file(newest_with("generation_config.json"), "generation_config.json", config):
        generation = GenerationConfig.from_pretrained(file.parent)
    tokenizer = _open_tokenizer(newest_with("tokenizer_config.json"), config)
    manifest = find_file(newest, MANIFEST, config)
    stage = read_settings(manifest).get("stage") if manifest and is_run(manifest.parent) else None
    return ModelSource(base, model_config, tokenizer, generation, adapter, stage=stage)


def open_other(name: str, config: Config, causal: bool = True) -> ModelSource:
    """A model beside the trained one, to which the flags that pick that one's parts do not apply."""
    parts = dict.fromkeys(("model_revision", "tokenizer_name_or_path", "adapter_name_or_path"))
    return open_model(config.model_copy(update={"model_name_or_path": name, **parts}), causal)


def locate(name: str, revision: str | None, config: Config) -> Location:
    path = Path(name)
    if path.exists():
        if revision:
            raise UsageError(f"--model_revision has no effect on the local model {name}.")
        if is_run(path):
            read_settings(path / MANIFEST)  # refuses a newer format
        return Location(str(path.resolve()))
    reason = "it has no config.json"
    try:
        for file_name in ("config.json", "adapter_config.json"):
            if file := find_file(Location(name, revision), file_name, config):
                return Location(name, file.parent.name)  # the cache names a snapshot by its commit
    except (OSError, ValueError) as error:
        reason = first_line(error)
    hint = did_you_mean(name, map(str, path.parent.glob("*")))
    raise UsageError(f"The model {name} is not a folder here, and the Hub does not give it: {reason}{hint}")


def find_file(at: Location, name: str, config: Config) -> Path | None:
    if Path(at.name).exists():
        return Path(at.name, name) if Path(at.name, name).is_file() else None
    options = {"revision": at.revision, "_raise_exceptions_for_missing_entries": False, **hub_access(config)}
    found = cached_file(at.name, name, **options)
    return Path(found) if found else None


def _base_of(adapter: Location, config: Config) -> Location:
    recorded = PeftConfig.from_pretrained(adapter.name, revision=adapter.revision, **hub_access(config))
    name, folder = recorded.base_model_name_or_path or "", Path(adapter.name)
    if Path(name).name == KEPT_BASE:
        # The recorded path is stale once the run has moved. A checkpoint is one level down.
        for run in (folder, folder.parent):
            if is_run(run) and (run / KEPT_BASE).is_dir():
                return Location(str(run / KEPT_BASE))
    if not name or (Path(name).is_absolute() and not Path(name).exists()):
        raise UsageError(
            f"The base of {adapter.name}, {name or 'unnamed'}, is gone. "
            "Set base_model_name_or_path in its adapter_config.json to where that model is now."
        )
    return locate(name, None if Path(name).exists() else recorded.revision, config)


def _open_in_memory(model: Any, config: Config) -> ModelSource:
    if not isinstance(model, PreTrainedModel | PeftModel) or model.get_output_embeddings() is None:
        raise UsageError(f"The model must be a name or a causal language model, not {type(model).__name__}.")
    for name in ("model_revision", "adapter_name_or_path", "train_from_scratch", "device_map"):
        if getattr(config, name):
            raise UsageError(f"--{name} has no effect on a model in memory.")
    if isinstance(model, PeftModel):
        refuse_lora_shape(config, "the model in memory has its adapter")
        if config.finetuning_type != "lora" or model.active_peft_config.peft_type != "LORA":
            raise UsageError("A PEFT model in memory must have a LoRA adapter, which is what is trained.")
    origin = None
    if model.name_or_path:
        with suppress(UsageError):  # the model no longer needs its files
            origin = locate(model.name_or_path, None, config)
    tokenizer = _open_tokenizer(origin, config)
    if origin and config.finetuning_type == "lora" and not _is_unchanged(model, origin, config):
        origin = None  # so the run keeps a copy, for its adapter to load on
    return ModelSource(origin, model.config, tokenizer, copy.deepcopy(model.generation_config), None, model)


def _is_unchanged(model: PreTrainedModel | PeftModel, origin: Location, config: Config) -> bool:
    """Whether the weights are still those at `origin`. Loaded as stored, those are only mapped from disk."""
    try:
        stored = from_pretrained(AutoModelForCausalLM.from_pretrained, "weights", origin, config).state_dict()
    except UsageError:
        return False
    live = base_weights(model)
    return stored.keys() == live.keys() and all(live[key].equal(stored[key].to(live[key])) for key in live)


def _open_tokenizer(default: Location | None, config: Config) -> PreTrainedTokenizerBase:
    given = config.tokenizer_name_or_path
    if isinstance(given, PreTrainedTokenizerBase):
        return copy.deepcopy(given)  # the run may give it a template
    if given is not None and not isinstance(given, str):
        raise UsageError(
            f"The tokenizer must be a name or a transformers tokenizer, not {type(given).__name__}."
        )
    at = Location(given) if given else default
    if at is None:
        raise UsageError("The model in memory has no name to find its tokenizer by. Pass tokenizer=... too.")
    tokenizer = from_pretrained(AutoTokenizer.from_pretrained, "tokenizer", at, config)
    # From a folder without tokenizer files, transformers builds an empty tokenizer rather than fail.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UsageError(f"{at.name} has no tokenizer. Name one with --tokenizer_name_or_path.")
    return tokenizer


def _require_causal(model_config: PreTrainedConfig, name: str) -> None:
    known = type(model_config) in MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(model_config, "auto_map")
    masked = any(architecture.endswith("ForMaskedLM") for architecture in model_config.architectures or [])
    if not known or masked or getattr(model_config, "is_encoder_decoder", False):
        raise UsageError(f"{name} is a {model_config.model_type} model, not a causal language model.")
