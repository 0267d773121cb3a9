"""A hub model, run, checkpoint or export, opened to be run as it was trained."""

import copy
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache

from llmtune.config.inference_options import Request
from llmtune.config.options import Config
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.shaping import Shaper
from llmtune.data.chat.templates import apply_template_options
from llmtune.errors import UsageError
from llmtune.kernels.attention import kernel_choices
from llmtune.models.loading.loader import load_frozen
from llmtune.models.loading.source import ModelSource, open_model, open_other
from llmtune.models.loading.vocabulary import generation_config
from llmtune.models.modules import without_peft
from llmtune.models.placement import Placement, Precision, choose_precision, runs_on_cpu
from llmtune.models.probe import PROBE_TEXT, choose_paths
from llmtune.models.scorer import Scorer
from llmtune.serving.base import find_base
from llmtune.training import memory

logger = logging.getLogger(__name__)

BASE = "base"
_TOKENS_PER_ROW = 8192  # no activations are kept, so rows can be long on any device
_NO_LIMIT = 10**9
_OF_PROMPTS = ("system_prompt", "source_prefix")
OF_LABELS = ("train_on_prompt", "mask_history", "max_source_length", "max_target_length")


class Model:
    """All but its weights are read at once. `config` has what its run adds to the request's flags."""

    def __init__(self, name: str, source: ModelSource, request: Request) -> None:
        self.name, self.source, self._request = name, source, request
        self.config = config = _as_trained(request, source)
        self.budget = config.micro_batch_tokens or _TOKENS_PER_ROW
        self.placement = _placement(config)
        self.facts = {"model": name, **source.facts()}
        self.facts["hardware"] = f"{self.placement.device.type}, {self.placement.precision}"

    @classmethod
    def open(cls, request: Request) -> "Model":
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UsageError("This command runs in one process. For several GPUs, use --device_map auto.")
        return cls(request.shared.model_name_or_path, open_model(request.shared, causal=None), request)

    def other(self, name: str) -> "Model":
        """A model to compare with. The base gets this one's prompts, so that only the weights differ."""
        if name == BASE:
            return self._base()
        source = open_other(name, self.config, self.config.quantization_bit, causal=None)
        if source.gives_scores != self.source.gives_scores:
            raise UsageError(f"--compare {name}: only one of the two is a reward model.")
        return Model(name, source, self._request)

    @property
    def longest(self) -> int:
        """Tokens in the longest sequence."""
        if self.config.cutoff_len:
            return self.source.cutoff_len(self.config.cutoff_len, self.source.prefix_length)
        return self.source.text_positions or _NO_LIMIT

    def require_language_model(self, purpose: str) -> None:
        if self.source.gives_scores:
            raise UsageError(
                f"{self.name} is a reward model, and {purpose} needs a language model. "
                "`llmtune predict` and `llmtune eval --task preference` take reward models."
            )

    def use_template(self, first_row: Mapping[str, Any] | None = None) -> Shaper:
        config, tokenizer = self.config, self.source.tokenizer
        # The data decides only for a model that has no template of its own.
        template = apply_template_options(tokenizer, config, None if tokenizer.chat_template else first_row)
        renderer = ChatRenderer(
            tokenizer, self.source.stops, config.split_special_tokens, config.template_date
        )
        self.facts["template"] = f"{template}; answers end in {tokenizer.decode([renderer.end_id])}"
        return Shaper(renderer, config)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around all work with the weights."""
        clear_device_cache(garbage_collection=True)  # of a model that ran before this one
        with memory.advising(
            f"Lower --micro_batch_tokens from {self.budget} or --generation_batch_size, or for the weights "
            "use --quantization_bit or --device_map auto."
        ):
            yield

    def load(self) -> Scorer:
        lm = load_frozen(self.source, self.config, self.placement)
        base = without_peft(lm)
        base.generation_config = generation_config(self.source, [])  # the harness stops on these
        scorer = Scorer(lm, self.placement)
        choose_paths(scorer, self.source.tokenizer.encode(PROBE_TEXT), self.config.packing)
        return scorer

    def _base(self) -> "Model":
        own = self.source
        if own.gives_scores:
            raise UsageError("--compare base needs a language model: a reward model's base gives no scores.")
        name, source = find_base(self.name, own, self.config)
        base = replace(source, adapters=(), tokenizer=copy.deepcopy(own.tokenizer), generation=own.generation)
        model = Model(name, replace(base, quantization=own.quantization, run=own.run), self._request)
        model.facts["model"] += f", with the tokenizer and template of {self.name}"
        return model


def _as_trained(request: Request, source: ModelSource) -> Config:
    """A run's examples were made with these, though its template does not hold them."""
    names = [*_OF_PROMPTS, *OF_LABELS * (request.task == ["loss"])]
    given = request.given
    if request.shared.train_on_prompt or request.shared.mask_history:  # either rules out the other
        given = given | {"train_on_prompt", "mask_history"}
    inherited = {
        name: source.run[name] for name in names if name in request.takes - given and source.run.get(name)
    }
    for name in inherited:
        logger.info("Using the --%s that the run was trained with.", name)
    inherited["add_eos_token"] = source.run.get("add_eos_token", True)
    return request.shared.model_copy(update=inherited)


def _placement(config: Config) -> Placement:
    device = torch.device("cpu" if runs_on_cpu(config) else f"{torch.accelerator.current_accelerator()}:0")
    dtype = choose_precision(config).compute
    kernel_choices(config.flash_attn, device, dtype)  # refuses one that is absent
    return Placement(device, Precision(dtype, dtype), config.flash_attn, over_devices=bool(config.device_map))
