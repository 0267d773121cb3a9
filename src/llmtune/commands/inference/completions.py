"""Generates completions for each record, and scores them if there are rewards."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from datetime import date

from transformers import TrainerState

from llmtune.commands.inference.decoding import choose_decoding
from llmtune.commands.inference.model import Model
from llmtune.commands.inference.vllm import Sampled, VllmEngine
from llmtune.core.config.command_options import Request
from llmtune.data.chat.preprocessing import ChatPreprocessor
from llmtune.data.encoders.prompts import Prompt, PromptEncoder
from llmtune.data.splits import first_record
from llmtune.generation.completion import Completion
from llmtune.generation.generator import Generator
from llmtune.models.wrapper import ModelWrapper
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
        self.rewards = RewardSources(model.rewards, model.source, preprocessor)
        self._longest, passed = model.longest, columns_read_by([*self.rewards.functions, *functions])
        self.inputs = model.read(self.rewards.encoder(preprocessor, self._longest - 1, passed, kind))
        model.summary |= {"data": str(self.inputs), "decoding": str(self._decoding)}
        if request.num_generations > 1:
            model.summary["decoding"] += f", {request.num_generations} times for each prompt"
        self._vllm = None
        if request.shared.rollout_engine == "vllm":
            self._vllm = VllmEngine(request.shared, model, self.inputs, self._renderer.stops, self._decoding)

    @staticmethod
    def open_template(model: Model, today: date | None = None) -> ChatPreprocessor:
        return model.use_template(first_record(model.data, by_line=True, for_training=False), today)

    def batches(self, start: int = 0) -> Iterator[list[Completion]]:
        """Yields the completions of the records from `start` on, in order. Rewards are in their `metrics`."""
        count_one = self.inputs.start_progress(start, self._request.num_generations)
        if self._vllm:
            rewards = self.rewards.load(self._model.placement)
            sampled = self._vllm.generate(self._requests(start, self._vllm.largest_batch), count_one)
        else:
            policy = self._model.load(self.inputs.has_images)
            rewards = self.rewards.load(policy.model.placement, policy)
            sampled = self._generate(policy.model, start, count_one)
        with closing(sampled):
            for prompts, ids in sampled:
                completions = [
                    Completion.of(*pair, self._renderer) for pair in zip(prompts, ids, strict=True)
                ]
                if rewards.all:
                    _score(completions, rewards, self._model.budget)
                yield completions

    def _generate(self, model: ModelWrapper, start: int, on_end: Callable[[], object]) -> Sampled:
        size = self._request.generation_batch_size
        generator = Generator(model, self._renderer.stops, self._decoding, size, self._longest)
        for prompts, seeds in self._requests(start, generator.largest_batch):
            ids, contexts = [prompt.ids for prompt in prompts], [prompt.context for prompt in prompts]
            yield (
                prompts,
                generator.generate(ids, seeds, self._model.budget, on_end=on_end, contexts=contexts),
            )

    def _requests(self, start: int, largest_batch: int) -> Iterator[tuple[list[Prompt], list[int]]]:
        """Yields a prompt and a seed for each completion. A seed depends only on the record's index."""
        request, repeats = self._request, self._request.num_generations
        size = request.generation_batch_size or _BATCHES_AT_ONCE * largest_batch
        seed = DEFAULT_SEED if request.seed is None else request.seed
        for batch in self.inputs.batches(math.ceil(size / repeats), start, shows_progress=False):
            noises = [random.Random(f"{seed} row {prompt.index}") for prompt in batch]
            seeds = [noise.getrandbits(63) for noise in noises for _ in range(repeats)]
            yield [prompt for prompt in batch for _ in range(repeats)], seeds


def _score(completions: Sequence[Completion], rewards: Rewards, budget: int) -> None:
    scored = [reward(completions, TrainerState(), budget) for reward in rewards.all]
    for completion, *scores in zip(completions, *scored, strict=True):
        completion.metrics["reward"] = rewards.total(completion, scores)
        for label, score in zip(rewards.labels, scores, strict=True):
            if score is not None and len(scores) > 1:
                completion.metrics[f"rewards/{label}/mean"] = score
