"""Scores each record with a reward model."""

import itertools
from collections.abc import Iterator

from llmtune.config.command_options import DecodingOptions, Request
from llmtune.config.requests import TEMPLATE
from llmtune.config.stage_options import RewardOptions
from llmtune.data.chat.instructions import instructed
from llmtune.data.encoders.candidates import CandidateEncoder
from llmtune.data.examples import Example
from llmtune.data.formats.layouts import Chat
from llmtune.data.readers.records import Record
from llmtune.data.report import Report
from llmtune.rl.rewards.weighted import as_reward_models
from llmtune.serving.inputs import Inputs
from llmtune.serving.model import Model

_OF_A_POLICY = {
    *DecodingOptions.model_fields,
    *RewardOptions.model_fields,
    *TEMPLATE,
    "max_source_length",
    "cutoff_len",
}
_OF_A_POLICY -= {"generation_batch_size", "reward_label"}


class Scoring:
    def __init__(self, request: Request, model: Model, only_pairs: bool = False) -> None:
        request.refuse(
            _OF_A_POLICY, f"on {model.name}, a reward model, which reads whole chats as it was trained"
        )
        self._model, self._size = model, request.generation_batch_size
        self._shaper = model.use_template() if model.source.is_reward_model else None
        self._reward_model = as_reward_models([(model.name, model.source)], model.rewards, model.chat)[0]
        self.inputs = Inputs(model.data, CandidateEncoder(self._tokenize, only_pairs))
        model.facts["data"] = str(self.inputs)

    def batches(self) -> Iterator[list[tuple[Example, list[float]]]]:
        """Yields each example with a score for each of its completions, in the order of the records."""
        loaded = self._reward_model.load(self._model.placement)
        for batch in self.inputs.batches(self._size):
            chats = [sequence.ids for example in batch for sequence in example.sequences]
            scores = iter(loaded.score(chats, self._model.budget))
            yield [(example, list(itertools.islice(scores, len(example.sequences)))) for example in batch]

    def _tokenize(self, chat: Chat, record: Record, report: Report) -> list[int]:
        config = self._model.chat
        shaped = self._shaper and self._shaper.shape(chat, record, report)
        return self._reward_model.encode(
            shaped or instructed(chat, config.system_prompt, config.source_prefix)
        )
