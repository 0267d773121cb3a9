"""A language model's answers to the rows of a file, with a reward model's scores if there is one."""

import random
from collections.abc import Iterator
from typing import Any

from transformers import GenerationConfig

from llmtune.config.inference_options import Request
from llmtune.data.prompts import PromptEncoder
from llmtune.data.splits import first_row
from llmtune.errors import UsageError
from llmtune.inference.model import Model
from llmtune.inference.rows import Rows
from llmtune.models.decoding import Decoding
from llmtune.models.generation import Generator
from llmtune.rl.judges import open_reward_models
from llmtune.rl.rewards import Completion

DEFAULT_SEED = 42
_OF_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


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


def choose_decoding(request: Request, defaults: GenerationConfig | None = None) -> Decoding:
    """The flags, over any `defaults` of the model's."""
    asked = {
        name: value
        for name in (*_OF_SAMPLING, "repetition_penalty")
        if (value := getattr(request, name)) is not None
    }
    samples = request.do_sample
    if request.temperature == 0:
        request.refuse({*_OF_SAMPLING[1:], *["do_sample"] * bool(samples)}, "with --temperature 0")
        samples = False
    elif samples is None:
        samples = bool(asked.keys() & _OF_SAMPLING or (defaults and defaults.do_sample))
    elif not samples:
        request.refuse(_OF_SAMPLING, "with --do_sample false")
    names = ("repetition_penalty", *_OF_SAMPLING * samples)
    own = {name: value for name in names if (value := getattr(defaults, name, None)) is not None}
    chosen: dict[str, Any] = {"temperature": float(samples)} | own | asked
    return Decoding(request.max_new_tokens, **chosen)
