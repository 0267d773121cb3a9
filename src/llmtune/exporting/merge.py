"""Merges a run's adapters into its base, and saves the result. A reward run becomes a standard classifier."""

import logging
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from llmtune.data.chat.rendering import ChatRenderer
from llmtune.distributed.precision import cast
from llmtune.errors import UsageError
from llmtune.exporting.outputs import CHATS
from llmtune.exporting.tokenizer_files import save_tokenizer
from llmtune.exporting.trained import Trained
from llmtune.models.loading.adapters import merge_all
from llmtune.models.loading.loader import load_base
from llmtune.models.loading.quantization import dequantize
from llmtune.models.loading.source import ModelSource
from llmtune.models.loading.vocabulary import fit_vocabulary, generation_config
from llmtune.models.value_head import ValueHead, find_value_head

logger = logging.getLogger(__name__)

_NEW_PAD = "<|pad|>"


def save_merged(trained: Trained, dtype: torch.dtype, folder: Path) -> None:
    source, config = trained.source, trained.config
    model = load_base(source, trained.placement, trained.dtype)
    if source.is_quantized:
        dequantize(model)
    # In the wider of the two types, so that each sum is rounded only once.
    cast(model.parameters(), torch.promote_types(trained.dtype, dtype))
    fit_vocabulary(model, source.tokenizer)
    model = merge_all(model, source.adapters)
    cast(model.parameters(), dtype)
    if name := next((name for name, each in model.named_parameters() if not each.isfinite().all()), None):
        raise UsageError(
            f"The export is not kept: {name} is not finite in {str(dtype).removeprefix('torch.')}."
        )

    model.generation_config = generation_config(source, [])
    if stops := source.stops:  # some servers read them here
        model.config.eos_token_id = stops if len(stops) > 1 else stops[0]
    if trained.is_reward:
        if bias := ValueHead(model, find_value_head(source)).bias:
            logger.warning("A classifier has no bias, so every score of the export differs by %+.4g.", -bias)
        model = _as_classifier(model, trained.value_head(model), trained.renderer)
    model.save_pretrained(folder, max_shard_size=int(config.export_size * 1e9))
    save_tokenizer(source, folder)
    save_processor(source, folder)


def save_processor(source: ModelSource, folder: Path) -> None:
    if not (images := source.images):
        return
    images.save(folder)
    if images.scales_first:
        flags = " and ".join(f"--{name} {value}" for name, value in images.bounds.items())
        logger.warning(
            "This model's processor has no place for %s. Scale images before a server gets them.", flags
        )


def _as_classifier(lm: PreTrainedModel, head: ValueHead, renderer: ChatRenderer) -> PreTrainedModel:
    """Builds the classifier, and sets up the tokenizer so that it reads the score where the run did."""
    tokenizer = renderer.tokenizer
    _choose_pad(tokenizer, renderer)
    fit_vocabulary(lm, tokenizer)
    if closing := renderer.closing:
        end = tokenizer.decode(closing)
        logger.info("The template now closes a finished chat with %s, where the score is read.", end)
        tokenizer.chat_template += "{{- '' if add_generation_prompt else " + repr(end) + " -}}"

    config = lm.config
    config.num_labels, config.pad_token_id = 1, tokenizer.pad_token_id
    config.get_text_config().pad_token_id = tokenizer.pad_token_id
    try:
        with torch.device("meta"):
            classifier = AutoModelForSequenceClassification.from_config(config, trust_remote_code=False)
    except ValueError:
        classifier = None
    if not isinstance(getattr(classifier, "score", None), nn.Linear):
        raise UsageError(f"transformers has no classifier of the usual form for a {config.model_type} model.")
    setattr(classifier, classifier.base_model_prefix, lm.base_model)
    classifier.score.weight = nn.Parameter(head.weight.detach().to(lm.device, lm.dtype))
    return classifier


def _choose_pad(tokenizer: PreTrainedTokenizerBase, renderer: ChatRenderer) -> None:
    """A classifier scores the last token that is not padding, which must be the chat's own last."""
    in_use = {*renderer.stops, *renderer.ended(CHATS[0]), None}
    if tokenizer.pad_token_id in in_use:
        tokenizer.add_special_tokens(
            {"pad_token": _NEW_PAD if tokenizer.unk_token_id in in_use else tokenizer.unk_token}
        )
        logger.info("The pad token is now %s, since it may not be one that ends a chat.", tokenizer.pad_token)
