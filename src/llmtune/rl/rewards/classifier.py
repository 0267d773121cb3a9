"""Any sequence-classification model as the reward. It reads text, so its tokenizer may be another."""

import logging
from collections.abc import Sequence

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedModel, TrainerState

from llmtune.config.options import Config
from llmtune.data.formats.layouts import Chat
from llmtune.errors import UsageError, first_line
from llmtune.models.loading.adapters import load_all
from llmtune.models.loading.loader import load_base
from llmtune.models.loading.source import ModelSource, is_classifier
from llmtune.models.placement import Placement
from llmtune.models.scorer import Scorer
from llmtune.rl.rewards.base import Completion

logger = logging.getLogger(__name__)

_NO_LIMIT = 10**9


class Classifier:
    """The score is a lone output as it is, or else the log-odds of the class that `--reward_label` names."""

    model: PreTrainedModel

    def __init__(self, name: str, source: ModelSource, config: Config, separator: str) -> None:
        """`separator` goes between the messages, if the model has no chat template."""
        self.name, self.source, self._config, self._separator = name, source, config, separator
        self._adapter_weights = self._read_adapter()
        if not is_classifier(source.config) and not self._adapter_weights:
            raise UsageError(
                f"--reward_model {name} has no reward head. It must be a run of --stage rm, "
                "or a sequence-classification model."
            )
        labels = self.source.config.id2label
        self.has_classes = len(labels) > 1
        is_meant = self.has_classes or not config.reward_model[1:]  # the flag may be for another model
        self._label = _find_label(labels, config.reward_label if is_meant else None, name)
        self._limit = min(source.positions or _NO_LIMIT, source.tokenizer.model_max_length, _NO_LIMIT)
        self._has_cut = False
        source.tokenizer.truncation_side, source.tokenizer.padding_side = "left", "right"

    def load(
        self, placement: Placement, policy: Scorer | None = None, policy_source: ModelSource | None = None
    ) -> str:
        self._placement = placement
        options = {"kind": AutoModelForSequenceClassification, "supplied": self._adapter_weights}
        model = load_all(load_base(self.source, self._config, placement, **options), self.source.adapters)
        self.model = model.requires_grad_(False).eval()
        return f"a classifier {placement}{self.source.in_bits}"

    def __call__(self, completions: Sequence[Completion], state: TrainerState, budget: int) -> list[float]:
        return self.score([self.encode(each.chat) for each in completions], budget)

    def score(self, rows: Sequence[list[int]], budget: int) -> list[float]:
        pad = self.source.tokenizer.pad_token_id
        # A decoder finds each text's end by the config's pad token, so without it there can be no padding.
        can_pad = pad is not None and pad == self.model.config.get_text_config().pad_token_id
        size = max(budget // max(map(len, rows)), 1) if can_pad else 1
        return [
            score for start in range(0, len(rows), size) for score in self._score(rows[start : start + size])
        ]

    def encode(self, chat: Chat) -> list[int]:
        tokenizer = self.source.tokenizer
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
    def _score(self, rows: Sequence[list[int]]) -> list[float]:
        device = self._placement.device
        batch = self.source.tokenizer.pad(
            {"input_ids": list(rows)}, padding=len(rows) > 1, return_tensors="pt"
        )
        with self._placement.precision.autocast(device):
            logits = self.model(**batch.to(device)).logits.float()  # [texts, classes]
        if logits.shape[1] == 1:
            return logits[:, 0].tolist()
        others = [label for label in range(logits.shape[1]) if label != self._label]
        return (logits[:, self._label] - logits[:, others].logsumexp(1)).tolist()

    def _read_adapter(self) -> list[str]:
        """The names of the head's weights, if an adapter brings them. Their shape gives the classes."""
        weights = self.source.adapters[-1].weights() if self.source.adapters else {}
        whole = {key.removeprefix("base_model.model."): weight for key, weight in weights.items()}
        for head in ("score.weight", "classifier.weight", "classifier.out_proj.weight"):
            if head in whole:
                self.source.config.num_labels = len(whole[head])
                return list(whole)
        return []


def _find_label(names: dict[int, str], asked: str | None, model: str) -> int:
    if len(names) == 1 and asked is None:
        return 0
    for index, name in names.items():
        if asked is not None and asked.lower() == name.lower():
            return index
    if asked is not None and asked.isdecimal() and int(asked) in names:
        return int(asked)
    raise UsageError(
        f"--reward_label must name the class to reward. {model} has: {', '.join(names.values())}."
    )
