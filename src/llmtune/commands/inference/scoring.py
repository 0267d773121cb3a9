"""Scores each record with a reward model."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any, Self

from llmtune.commands.inference.inputs import Inputs
from llmtune.commands.inference.model import Model
from llmtune.core.config.command_options import DecodingOptions, Request, SelectionOptions
from llmtune.core.config.requests import TEMPLATE
from llmtune.core.config.stage_options import RewardConfig
from llmtune.data.encoders.candidates import CandidateEncoder
from llmtune.data.encoders.encoder import encode_all
from llmtune.data.examples import Example
from llmtune.data.formats.layouts import Chat
from llmtune.data.readers.records import Record, make_record
from llmtune.data.report import Report
from llmtune.rewards.reward_model import RewardModel
from llmtune.rewards.weighted import as_reward_model, refuse_idle_label

logger = logging.getLogger(__name__)

_OF_A_POLICY = {
    *DecodingOptions.model_fields,
    *RewardConfig.model_fields,
    *SelectionOptions.model_fields,
    "rollout_engine",
    "metric",
    "tools",
    *TEMPLATE,
    "max_source_length",
    "cutoff_len",
}
_OF_A_POLICY -= {"generation_batch_size", "reward_label"}
_RECORDS_AT_ONCE = 32


Scored = tuple[Example, list[float]]  # with a score for each of the example's completions


class Scoring:
    def __init__(self, request: Request, model: Model) -> None:
        request.refuse(
            _OF_A_POLICY, f"on {model.name}, a reward model, which reads whole chats as it was trained"
        )
        self._model, self._size = model, request.generation_batch_size or _RECORDS_AT_ONCE
        self._reward_model = reward_model = as_reward_model(
            model.name, model.source, model.chat, model.rewards
        )
        refuse_idle_label([reward_model], model.rewards)
        self._preprocessor = reward_model.preprocessor if isinstance(reward_model, RewardModel) else None
        model.summary |= self._preprocessor.summary if self._preprocessor else {}

    def read_inputs(self, only_pairs: bool = False) -> Inputs:
        inputs = Inputs(self._model.data, CandidateEncoder(self._tokenize, only_pairs, self._preprocessor))
        self._model.summary["data"] = str(inputs)
        return inputs

    def load(self, with_images: bool = False) -> Self:
        self._loaded = self._reward_model.load(self._model.placement, with_images=with_images)
        self._takes_images = with_images
        return self

    def batches(self, inputs: Inputs, start: int = 0) -> Iterator[list[Scored]]:
        """Yields the records in order. It holds the weights only while it runs."""
        loaded = self._reward_model.load(self._model.placement, with_images=inputs.has_images)
        for batch in inputs.batches(self._size, start):
            chats = [sequence.ids for example in batch for sequence in example.sequences]
            scores = iter(loaded.score(chats, self._model.budget))
            yield [(example, list(itertools.islice(scores, len(example.sequences)))) for example in batch]

    def score(self, fields: dict[str, Any]) -> float:
        """Scores one record that has one completion. Call `load` first."""
        report = Report(name="The chat")
        records = [make_record(report.name, fields)]
        examples = list(
            encode_all(CandidateEncoder(self._tokenize, False, self._preprocessor), records, report)
        )
        report.require_examples()
        for note in report.notes:
            logger.warning("Messages %s.", note)
        if report.with_images and not self._takes_images:
            del self._loaded  # so that two copies are never in memory
            self.load(with_images=True)
        return self._loaded.score([examples[0].sequences[0].ids], self._model.budget)[0]

    def _tokenize(self, chat: Chat, record: Record, report: Report) -> list[int]:
        shaped = self._preprocessor and self._preprocessor.preprocess(chat, record, report)
        return self._reward_model.encode(shaped or chat)
