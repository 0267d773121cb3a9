"""A reward run as a standard sequence-classification model."""

import logging

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from llmtune.data.chat.rendering import ChatRenderer
from llmtune.errors import UsageError
from llmtune.exporting.comparison import CHATS
from llmtune.models.loading.vocabulary import fit_vocabulary
from llmtune.models.value_head import ValueHead

logger = logging.getLogger(__name__)

_NEW_PAD = "<|pad|>"


def as_classifier(lm: PreTrainedModel, head: ValueHead, renderer: ChatRenderer) -> PreTrainedModel:
    """Also gives the tokenizer what makes a classifier read the score where the run did."""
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
