"""Generates a completion for each record, and scores it if there is a reward model."""

import random
from collections.abc import Iterator

from llmtune.config.command_options import Request
from llmtune.data.encoders.prompts import PromptEncoder
from llmtune.data.splits import first_record
from llmtune.errors import UsageError
from llmtune.generation.generator import Generator
from llmtune.rl.rewards.base import Completion
from llmtune.rl.rewards.weighted import RewardSources
from llmtune.serving.decoding import choose_decoding
from llmtune.serving.inputs import Inputs
from llmtune.serving.model import Model

DEFAULT_SEED = 42


class Completing:
    def __init__(self, request: Request, model: Model, kind: type[PromptEncoder] = PromptEncoder) -> None:
        self._request, self._model = request, model
        shaper = model.use_template(first_record(model.data, by_line=True, for_training=False))
        self._renderer, self._decoding = shaper.renderer, choose_decoding(request)
        if len(model.rewards.reward_model) > 1:
            raise UsageError("--reward_model takes one model here.")
        if not model.rewards.reward_model:
            request.refuse(["reward_label"], "without a reward model")
        self._rewards = RewardSources(model.rewards, model.source, shaper)
        self._longest = model.longest
        self.inputs = Inputs(model.data, kind(shaper, self._longest - 1))
        model.facts |= {"data": str(self.inputs), "decoding": str(self._decoding)}

    def batches(self) -> Iterator[list[tuple[Completion, float | None]]]:
        """Yields the completions with their scores, in the order of the records."""
        request, budget, policy = self._request, self._model.budget, self._model.load()
        size, seed = request.generation_batch_size, DEFAULT_SEED if request.seed is None else request.seed
        generator = Generator(policy.scorer, self._renderer.stops, self._decoding, size, self._longest)
        reward = next(iter(self._rewards.load(policy).models), None)
        for batch in self.inputs.batches(size):
            seeds = [random.Random(f"{seed} row {each.index}").getrandbits(63) for each in batch]
            sampled = generator.generate([each.ids for each in batch], seeds, budget)
            made = [
                Completion.of(each, ids, self._renderer) for each, ids in zip(batch, sampled, strict=True)
            ]
            yield list(zip(made, reward(made, None, budget) if reward else [None] * len(made), strict=True))
