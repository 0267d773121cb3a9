"""Opens a Hub model, a run, a checkpoint or an export, to run it as it was trained."""

import copy
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from peft import PeftModel
from transformers import PreTrainedModel

from llmtune.commands.inference.inputs import Inputs
from llmtune.core import out_of_memory
from llmtune.core.config.command_options import Request
from llmtune.core.config.data_options import DataConfig
from llmtune.core.config.model_options import HardwareConfig, LoaderConfig
from llmtune.core.config.options import Config
from llmtune.core.config.stage_options import GradingConfig, RewardConfig
from llmtune.core.file_names import EXPORT_RECORD, KEPT_BASE
from llmtune.core.upgrade.models import require_same_parent
from llmtune.data.chat.instructions import INSTRUCTIONS
from llmtune.data.chat.preprocessing import ChatPreprocessor, open_preprocessor
from llmtune.data.encoders.contexts import ContextEncoder
from llmtune.data.encoders.encoder import Encoder
from llmtune.distributed.precision import Precision, choose_precision, runs_on_cpu
from llmtune.errors import UsageError
from llmtune.models.auxiliary import Policy
from llmtune.models.loading.inheritance import inherit
from llmtune.models.loading.lineage import Start
from llmtune.models.loading.loader import load_frozen
from llmtune.models.loading.locations import read_json
from llmtune.models.loading.opening import open_model, open_other
from llmtune.models.loading.provenance import recorded_first_model
from llmtune.models.loading.source import DEFAULT_CUTOFF, ModelSource
from llmtune.models.loading.vocabulary import generation_config
from llmtune.models.modules import without_peft
from llmtune.models.placement import Placement
from llmtune.models.probe import PROBE_TEXT, choose_paths
from llmtune.models.wrapper import ModelWrapper
from llmtune.runs.report.card import base_in_card

logger = logging.getLogger(__name__)

BASE = "base"
_MICRO_BATCH_TOKENS = 8192  # no activations are kept, so a micro-batch can be long on any device
_NO_LIMIT = 10**9
_OF_LABELS = ("train_on_prompt", "mask_history", "max_source_length", "max_target_length")


class Model:
    """A model reads all but its weights at once. Its configs combine the request's flags with its run's."""

    def __init__(self, name: str, source: ModelSource, request: Request, like: Config | None = None) -> None:
        """A model that is compared by loss takes its token settings from the other's config, `like`."""
        self.name, self.source, self._request = name, source, request
        if source.contexts and "n_shot" in request.takes:
            raise UsageError(
                f"{name} is a hypernetwork, and a benchmark has no contexts. Export it with --context."
            )
        self._config = config = _as_trained(request, source, like)
        self.data = config.for_data().replace(max_eval_samples=config.max_samples, is_for_training=False)
        self.chat, self.rewards = config.part(GradingConfig), config.part(RewardConfig)
        self.cutoff_len, self.add_eos_token = config.cutoff_len, config.add_eos_token
        self.budget = config.micro_batch_tokens or _MICRO_BATCH_TOKENS
        self.placement = _placement(config.for_hardware())
        self.summary = {"model": name, **source.summary()}
        self.summary["hardware"] = f"{self.placement.device.type}, {self.placement.precision}"

    @classmethod
    def open(cls, request: Request) -> "Model":
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UsageError("This command runs in one process. For several GPUs, use --device_map auto.")
        if not isinstance(request.shared.model_name_or_path, str):
            raise UsageError("The model must be a name, a folder or the result of llmtune.train.")
        options = request.shared.part(
            LoaderConfig, has_4_bit_auxiliary=request.shared.reward_model_quantization_bit == 4
        )
        return cls(options.model_name_or_path, open_model(options, causal=False), request)

    def other(self, name: str) -> "Model":
        """Opens a model to compare with. The base gets this one's prompts, so only the weights differ."""
        like, options = self._config if self._request.task == ["loss"] else None, self.source.options
        if name == BASE:
            name, base = self._base()
            model = Model(name, base, self._request, like)
            model.summary["model"] += f", with the tokenizer and template of {self.name}"
        else:
            source = open_other(name, options, options.quantization_bit, causal=False)
            if source.gives_scores != self.source.gives_scores:
                raise UsageError(f"--compare {name}: only one of the two is a reward model.")
            model = Model(name, source, self._request, like)
        model.data = self.data  # both read the same columns
        return model

    @property
    def longest(self) -> int:
        """Counts the tokens of the longest sequence."""
        if self.cutoff_len:
            return self.source.cutoff_len(self.cutoff_len, self.source.prefix_length)
        return self.source.text_positions or _NO_LIMIT

    def require_language_model(self, purpose: str) -> None:
        if self.source.gives_scores:
            raise UsageError(
                f"{self.name} is a reward model, and {purpose} needs a language model. "
                "`llmtune predict`, `llmtune eval --task preference` and `score` take reward models."
                + self.source.if_a_policy
            )

    def use_template(
        self, first_record: Mapping[str, Any] | None = None, today: date | None = None
    ) -> ChatPreprocessor:
        tokenizer = self.source.tokenizer
        # The data decides only for a model that has no template of its own.
        preprocessor = open_preprocessor(
            tokenizer,
            self.source.stops,
            self.chat,
            None if tokenizer.chat_template else first_record,
            today,
            self.source.images,
        )
        self.summary |= preprocessor.summary
        return preprocessor

    def read(self, encoder: Encoder, data: DataConfig | None = None) -> Inputs:
        """Opens the command's records. A hypernetwork gets their contexts, which others find in the chat."""
        contexts = self.source.contexts
        return Inputs(data or self.data, ContextEncoder(encoder, contexts) if contexts else encoder)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wraps all work with the weights, to give advice if memory runs out."""
        clear_device_cache(garbage_collection=True)  # of a model that ran before this one
        with self.advising():
            yield

    def advising(self) -> AbstractContextManager[None]:
        return out_of_memory.advising(
            f"Lower --micro_batch_tokens from {self.budget} or --generation_batch_size, or for the weights "
            "use --quantization_bit or --device_map auto."
        )

    def load(self, with_images: bool = False) -> Policy:
        source = self.source
        lm = load_frozen(source, self.placement)
        without_peft(lm).generation_config = generation_config(source, [])  # the harness stops on these
        model = self.wrap(lm, with_images)
        return Policy(
            model,
            source,
            has_merged=bool(source.adapters and Start.continuing(source.adapters).changes_base),
        )

    def wrap(self, lm: PreTrainedModel | PeftModel, with_images: bool) -> ModelWrapper:
        if with_images and self.source.contexts:
            raise UsageError(f"{self.name} is a hypernetwork, which cannot go with images.")
        ids, images = self.source.tokenizer.encode(PROBE_TEXT), self.source.images if with_images else None
        return ModelWrapper(lm, self.placement, choose_paths(lm, self.placement, ids, images))

    def _base(self) -> tuple[str, ModelSource]:
        tuned = self.source
        if tuned.gives_scores:
            raise UsageError("--compare base needs a language model: a reward model's base gives no scores.")
        name, source = _find_base(self.name, tuned)
        source = replace(source, options=source.options.replace(ignore_value_head=True))
        base = replace(
            source, adapters=(), tokenizer=copy.deepcopy(tuned.tokenizer), generation=tuned.generation
        )
        return name, replace(
            base, quantization=tuned.quantization, run=tuned.run, images=source.images and tuned.images
        )


def _as_trained(request: Request, source: ModelSource, like: Config | None) -> Config:
    """Adds the settings that a run's examples were made with."""
    is_loss, flags = request.task == ["loss"], request.flags_set
    if request.shared.train_on_prompt or request.shared.mask_history:  # either rules out the other
        flags = flags | {"train_on_prompt", "mask_history"}
    names = _OF_LABELS if is_loss else ()
    inherited = {
        name: source.run[name] for name in names if name in request.takes - flags and source.run.get(name)
    }
    for name in inherited:
        logger.info("Using the --%s that the run was trained with.", name)
    inherited["add_eos_token"] = source.run.get("add_eos_token", True)
    if is_loss and not request.shared.cutoff_len:  # as in the run, so that the loss is the one that it logged
        inherited["cutoff_len"] = min(
            source.run.get("cutoff_len", DEFAULT_CUTOFF), source.text_positions or _NO_LIMIT
        )
    if like:
        inherited |= {name: getattr(like, name) for name in ("cutoff_len", "add_eos_token", *_OF_LABELS)}
    return inherit(request.shared.replace(**inherited), source, {*request.takes, *INSTRUCTIONS})


def _placement(hardware: HardwareConfig) -> Placement:
    device = torch.device("cpu" if runs_on_cpu(hardware) else f"{torch.accelerator.current_accelerator()}:0")
    dtype = choose_precision(hardware).compute
    return Placement.of(hardware, device, Precision(dtype, dtype))


def _find_base(name: str, source: ModelSource) -> tuple[str, ModelSource]:
    """Traces a run or an export back to its published base. That source may still have adapters on it."""
    tuned, seen = name, set()
    # A base that a run keeps may hold earlier tuning.
    while not (source.adapters and source.origin and Path(source.origin.name).name != KEPT_BASE):
        if source.run.get("train_from_scratch"):
            raise UsageError(f"--compare base: {tuned} was trained from scratch.")
        earlier, revision = _started_from(source)
        if not earlier or earlier in seen:
            break
        seen.add(name := earlier)
        source = open_other(name, source.options, None, revision=revision)
    if source.adapters and source.origin:
        return source.origin.name, source
    if not seen:
        raise UsageError(f"--compare base: {name} has no record of a base. Give that model's name instead.")
    return name, source


def _started_from(source: ModelSource) -> tuple[str | None, str | None]:
    """Returns the name and revision of the model that this one started from. A published one has neither."""
    if source.location and (first := recorded_first_model(source.location, source.options)):
        return first.name, first.revision
    if source.location and (parent := source.run.get("model_name_or_path")):
        require_same_parent(Path(source.location.name), parent, lambda: _parent_of(source).fingerprint())
        return parent, source.run.get("model_revision")
    record = read_json(source.location, EXPORT_RECORD, source.options) if source.location else {}
    return base_in_card(source) if record else None, record.get("base_revision")


def _parent_of(source: ModelSource) -> ModelSource:
    """Opens a run's local model as that run did."""
    parent = open_other(source.run["model_name_or_path"], source.options, None)
    parts = {
        flag: source.run[flag]
        for flag in ("adapter_name_or_path", "ptuning_checkpoint")
        if flag in source.run
    }
    return open_model(parent.options.replace(**parts)) if parts else parent
