"""Generates a completion for each record, and scores it if there are rewards."""

import random
from collections.abc import Callable, Iterator, Sequence

from transformers import TrainerState

from llmtune.commands.inference.decoding import choose_decoding
from llmtune.commands.inference.model import Model
from llmtune.core.config.command_options import Request
from llmtune.data.chat.preprocessing import ChatPreprocessor
from llmtune.data.encoders.prompts import PromptEncoder
from llmtune.data.splits import first_record
from llmtune.generation.completion import Completion
from llmtune.generation.generator import Generator
from llmtune.rewards.function import RewardFunction
from llmtune.rewards.weighted import Rewards, RewardSources, columns_read_by

DEFAULT_SEED = 42
_BATCHES_AT_ONCE = 4  # so that prompts are waiting to take the places of those that finish


class Completing:
    def __init__(
        self,
        request: Request,
        model: Model,
        preprocessor: ChatPreprocessor,
        kind: Callable[..., PromptEncoder] | None = None,
        functions: Sequence[RewardFunction] = (),
    ) -> None:
        """`functions` are the caller's, which may read the records' other columns."""
        self._request, self._model = request, model
        self._renderer, self._decoding = preprocessor.renderer, choose_decoding(request)
        if not model.rewards.reward_model:
            request.refuse(["reward_label"], "without a reward model")
        self._rewards = RewardSources(model.rewards, model.source, preprocessor)
        self._longest, passed = model.longest, columns_read_by([*self._rewards.functions, *functions])
        self.inputs = model.read(self._rewards.encoder(preprocessor, self._longest - 1, passed, kind))
        model.summary |= {"data": str(self.inputs), "decoding": str(self._decoding)}

    @staticmethod
    def open_template(model: Model) -> ChatPreprocessor:
        return model.use_template(first_record(model.data, by_line=True, for_training=False))

    def batches(self) -> Iterator[list[Completion]]:
        """Yields the completions in the order of the records. Any rewards are among their `metrics`."""
        request, budget, policy = self._request, self._model.budget, self._model.load(self.inputs.has_images)
        size, seed = request.generation_batch_size, DEFAULT_SEED if request.seed is None else request.seed
        generator = Generator(policy.model, self._renderer.stops, self._decoding, size, self._longest)
        rewards = self._rewards.load(policy)
        count_one = self.inputs.start_progress()
        for batch in self.inputs.batches(
            size or _BATCHES_AT_ONCE * generator.largest_batch, shows_progress=False
        ):
            seeds = [random.Random(f"{seed} row {prompt.index}").getrandbits(63) for prompt in batch]
            sampled = generator.generate(
                [prompt.ids for prompt in batch],
                seeds,
                budget,
                on_end=count_one,
                contexts=[prompt.context for prompt in batch],
            )
            completions = [
                Completion.of(prompt, ids, self._renderer) for prompt, ids in zip(batch, sampled, strict=True)
            ]
            if rewards.all:
                _score(completions, rewards, budget)
            yield completions


def _score(completions: Sequence[Completion], rewards: Rewards, budget: int) -> None:
    scored = [reward(completions, TrainerState(), budget) for reward in rewards.all]
    for completion, *scores in zip(completions, *scored, strict=True):
        completion.metrics["reward"] = rewards.total(completion, scores)
        for label, score in zip(rewards.labels, scores, strict=True):
            if score is not None and len(scores) > 1:
                completion.metrics[f"rewards/{label}/mean"] = score
