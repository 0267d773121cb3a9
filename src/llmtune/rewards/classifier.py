"""Uses any sequence-classification model as the reward. It reads text, so it may have any tokenizer."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from transformers import PreTrainedModel

from llmtune.core.config.data_options import ChatConfig
from llmtune.core.config.stage_options import RewardOptions
from llmtune.data.chat.instructions import instructed, set_instructions
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.media import images_in
from llmtune.errors import UsageError, first_line
from llmtune.models.auxiliary import Policy
from llmtune.models.loading.adapters import load_all
from llmtune.models.loading.loader import load_classifier
from llmtune.models.loading.source import ModelSource
from llmtune.models.placement import Placement
from llmtune.models.value_head import MeanStd
from llmtune.rewards.base import LoadedRewardModel

logger = logging.getLogger(__name__)

_NO_LIMIT = 10**9


class Classifier:
    """The score is a lone output as it is, or else the log-odds of the class that `--reward_label` names."""

    def __init__(
        self, name: str, source: ModelSource, chat: ChatConfig, options: RewardOptions, separator: str
    ) -> None:
        """`separator` goes between the messages, if the model has no chat template."""
        self.name, self.source, self._separator = name, source, separator
        self._instructions = chat.system_prompt, chat.source_prefix
        set_instructions(source.tokenizer, {})  # a flag may have changed them
        labels = self.source.config.id2label
        self.has_classes = len(labels) > 1
        is_meant = self.has_classes or len(options.reward_model) < 2  # the flag may be for another model
        self._label = _find_label(labels, options.reward_label if is_meant else None, name)
        self._limit = min(source.positions or _NO_LIMIT, source.tokenizer.model_max_length, _NO_LIMIT)
        self._has_cut = False
        source.tokenizer.truncation_side, source.tokenizer.padding_side = "left", "right"

    def load(
        self, placement: Placement, policy: Policy | None = None, with_images: bool = False
    ) -> LoadedRewardModel:
        model = load_all(load_classifier(self.source, placement), self.source.adapters)
        model, words = model.requires_grad_(False).eval(), f"a classifier {placement}{self.source.in_bits}"
        score, stats = (
            partial(self._score, model, placement),
            getattr(model.config, "llmtune_score_stats", None),
        )
        return LoadedRewardModel(self.name, model, words, self.encode, score, stats and MeanStd(*stats))

    def encode(self, chat: Chat) -> list[int]:
        if images_in(chat.messages):
            raise UsageError(f"the chat has an image, and the classifier {self.name} is given only text.")
        tokenizer, chat = self.source.tokenizer, instructed(chat, *self._instructions)
        text = self._separator.join(filter(None, (message["content"] for message in chat.messages)))
        if tokenizer.chat_template:
            try:
                text = tokenizer.apply_chat_template(chat.messages, tools=chat.tools, tokenize=False)
            except Exception as error:  # a template is a program, and can fail in any way
                raise UsageError(f"The chat template of {self.name} failed: {first_line(error)}") from None
        options = {"add_special_tokens": not tokenizer.chat_template, "verbose": False}
        if len(ids := tokenizer.encode(text, **options)) <= self._limit:
            return ids
        if not self._has_cut:
            self._has_cut = True
            logger.warning(
                "%s reads %d tokens, so it sees only the end of longer chats.", self.name, self._limit
            )
        return tokenizer.encode(text, truncation=True, max_length=self._limit, **options)

    @torch.no_grad()
    def _score(
        self, model: PreTrainedModel, placement: Placement, chats: Sequence[list[int]], budget: int
    ) -> list[float]:
        tokenizer, device, scores = self.source.tokenizer, placement.device, []
        # A decoder finds each text's end by the config's pad token, so without it there can be no padding.
        pad = tokenizer.pad_token_id
        can_pad = pad is not None and pad == model.config.get_text_config().pad_token_id
        size = max(budget // max(map(len, chats)), 1) if can_pad else 1
        for start in range(0, len(chats), size):
            ids = list(chats[start : start + size])
            batch = tokenizer.pad({"input_ids": ids}, padding=len(ids) > 1, return_tensors="pt")
            with placement.precision.autocast(device):
                logits = model(**batch.to(device)).logits.float()  # [texts, classes]
            others = [label for label in range(logits.shape[1]) if label != self._label]
            scores += (logits[:, self._label] - (logits[:, others].logsumexp(1) if others else 0)).tolist()
        return scores


def _find_label(names: dict[int, str], label: str | None, model: str) -> int:
    if len(names) == 1 and label is None:
        return 0
    for index, name in names.items():
        if label is not None and label.lower() == name.lower():
            return index
    if label is not None and label.isdecimal() and int(label) in names:
        return int(label)
    raise UsageError(
        f"--reward_label must name the class to reward. {model} has: {', '.join(names.values())}."
    )
