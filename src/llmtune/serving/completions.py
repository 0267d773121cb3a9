"""A language model's answers to the rows of a file, with a reward model's scores if there is one."""

import random
from collections.abc import Iterator

from llmtune.config.inference_options import Request
from llmtune.data.encoders.prompts import PromptEncoder
from llmtune.data.splits import first_row
from llmtune.errors import UsageError
from llmtune.generation.generator import Generator
from llmtune.rl.rewards.base import Completion
from llmtune.rl.rewards.loading import open_reward_models
from llmtune.serving.decoding import choose_decoding
from llmtune.serving.inputs import Rows
from llmtune.serving.model import Model

DEFAULT_SEED = 42


class Answering:
    def __init__(self, request: Request, model: Model, kind: type[PromptEncoder] = PromptEncoder) -> None:
        self._request, self._model, config = request, model, model.config
        shaper = model.use_template(first_row(config, by_line=True, for_training=False))
        self._renderer, self._decoding = shaper.renderer, choose_decoding(request)
        if config.reward_model[1:]:
            raise UsageError("--reward_model takes one model here.")
        if not config.reward_model:
            request.refuse(["reward_label"], "without a reward model")
        self._judge = next(iter(open_reward_models(config, self._renderer)), None)
        self._longest = model.longest
        self.rows = Rows(config, kind(shaper, self._longest - 1))
        model.facts |= {"data": str(self.rows), "decoding": str(self._decoding)}

    def batches(self) -> Iterator[list[tuple[Completion, float | None]]]:
        """In the order of the rows."""
        model, request, scorer = self._model, self._request, self._model.load()
        generator = Generator(
            scorer, self._renderer.stops, self._decoding, request.generation_batch_size, self._longest
        )
        if self._judge:
            self._judge.load(model.placement.moved(model.config.reward_model_device), scorer, model.source)
        seed = DEFAULT_SEED if request.seed is None else request.seed
        for batch in self.rows.batches(request.generation_batch_size):
            seeds = [random.Random(f"{seed} row {each.row}").getrandbits(63) for each in batch]
            answers = generator.answer([each.sequences[0].ids for each in batch], seeds, model.budget)
            made = [
                Completion.of(each, ids, self._renderer) for each, ids in zip(batch, answers, strict=True)
            ]
            if self._judge:
                scores = self._judge.score([self._judge.encode(each.chat) for each in made], model.budget)
                yield list(zip(made, scores, strict=True))
            else:
                yield [(each, None) for each in made]
        if self._judge:
            del self._judge.model  # a model that is compared needs the room
