"""A reward model's scores for the rows of a file."""

import itertools
from collections.abc import Iterator

from llmtune.config.inference_options import Request
from llmtune.config.requests import DECODING, REWARD, TEMPLATE
from llmtune.data.chat.shaping import instructed
from llmtune.data.encoders.candidates import CandidateEncoder
from llmtune.data.examples import Example
from llmtune.data.formats.layouts import Chat
from llmtune.data.readers.records import Record
from llmtune.data.report import Report
from llmtune.rl.rewards.loading import as_judges
from llmtune.rl.rewards.model import RewardModel
from llmtune.serving.inputs import Rows
from llmtune.serving.model import Model

_OF_A_POLICY = {*DECODING, *REWARD, *TEMPLATE, "max_source_length", "cutoff_len"} - {"generation_batch_size"}


class Scoring:
    def __init__(self, request: Request, model: Model, only_pairs: bool = False) -> None:
        request.refuse(
            _OF_A_POLICY, f"on {model.name}, a reward model, which reads whole chats as it was trained"
        )
        self._model, self._size = model, request.generation_batch_size
        self._judge = as_judges([(model.name, model.source)], model.config)[0]
        self._shaper = model.use_template() if isinstance(self._judge, RewardModel) else None
        self.rows = Rows(model.config, CandidateEncoder(self._tokenize, only_pairs))
        model.facts["data"] = str(self.rows)

    def batches(self) -> Iterator[list[tuple[Example, list[float]]]]:
        """In the order of the rows, each with a score for each of its answers."""
        self._judge.load(self._model.placement)
        for batch in self.rows.batches(self._size):
            rows = [sequence.ids for example in batch for sequence in example.sequences]
            scores = iter(self._judge.score(rows, self._model.budget))
            yield [(example, list(itertools.islice(scores, len(example.sequences)))) for example in batch]
        del self._judge.model  # a model that is compared needs the room

    def _tokenize(self, chat: Chat, record: Record, report: Report) -> list[int]:
        config = self._model.config
        shaped = self._shaper and self._shaper.shape(chat, record, report)
        return self._judge.encode(shaped or instructed(chat, config.system_prompt, config.source_prefix))
