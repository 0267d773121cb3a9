"""Supervised fine-tuning: next-token loss on the answers in chats."""

import functools
from collections.abc import Iterable

from transformers import TrainerState

from llmtune.config.options import Config
from llmtune.data.encoders.chats import ChatEncoder
from llmtune.data.examples import Example
from llmtune.evaluation import text_metrics as answers
from llmtune.evaluation.items import add_up
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from llmtune.models.loading.source import ModelSource
from llmtune.stages.next_token import NextTokenStage
from llmtune.training import memory


class SupervisedFineTuning(NextTokenStage):
    def __init__(self, config: Config, source: ModelSource) -> None:
        super().__init__(config, source)
        shaper = self.use_template()
        self.renderer = shaper.renderer
        self.encoder = ChatEncoder(
            shaper, self.cutoff_len, config.train_on_prompt, config.mask_history, config.predict_with_generate
        )

    @classmethod
    def evaluated(cls, config: Config) -> tuple[str, ...]:
        return cls.metric_names + answers.NAMES * config.predict_with_generate

    def evaluate(self, batches: Iterable[list[Example]], state: TrainerState) -> dict[str, float]:
        if not self.config.predict_with_generate:
            return super().evaluate(batches, state)
        batches = list(batches)
        questions = [example for batch in batches for example in batch if example.extras]
        return super().evaluate(batches, state) | self._answer(questions)

    def next_command(self, run: str) -> list[str]:
        return ["--stage", "rm", "--model_name_or_path", run, "--dataset", "PAIRS"]

    def _answer(self, questions: list[Example]) -> dict[str, float]:
        def generate(own: list[Example]) -> list[list[int]]:
            prompts = [each.extras["prompt"] for each in own]
            with memory.advising(memory.for_generation(self.config.generation_batch_size)):
                return self._generator.answer(prompts, [0] * len(own), self.runtime.budget)

        metrics = answers.AnswerMetrics(
            (each.extras["reference"] for each in questions), self.config.answer_pattern
        )
        with self.runtime.generating(self.config):
            generated = self.runtime.spread(generate, questions)
        tallies = (
            metrics.tally(self.renderer.answer_text(each.extras["prompt"], ids), each.extras["reference"])
            | {"stop_rate": self.renderer.has_stopped(ids), "answer_length": len(ids)}
            for each, ids in zip(questions, generated, strict=True)
        )
        return answers.summarise(add_up(tallies))

    @functools.cached_property
    def _generator(self) -> Generator:
        greedy = Decoding(self.config.max_new_tokens)
        longest = self.positions and max(self.positions, self.cutoff_len)
        return Generator(
            self.runtime.scorer, self.renderer.stops, greedy, self.config.generation_batch_size, longest
        )
