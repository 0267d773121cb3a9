"""Fine-tunes with the next-token loss on the completions in chats."""

from collections.abc import Iterable
from typing import Any

from transformers import TrainerState

from llmtune.core import out_of_memory
from llmtune.data.chat.tokenizing import encode_continuation
from llmtune.data.encoders.chats import ChatEncoder, Question
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.encoders.prompts import PromptWithReference
from llmtune.data.examples import Example
from llmtune.generation.completion import Completion
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.method import Method
from llmtune.models.wrapper import ModelWrapper
from llmtune.rewards.items import add_up
from llmtune.rewards.suite import Suite, keys_of
from llmtune.stages.next_token import NextTokenStage
from llmtune.stages.options import SftConfig
from llmtune.training.loss import Evaluation, Metrics
from llmtune.training.trainer import Trainer


class SFT(NextTokenStage):
    """With `--predict_with_generate`, an evaluation also generates and grades each chat's last completion."""

    Config = SftConfig

    def __init__(self, config: Any, source: ModelSource, method: Method) -> None:
        super().__init__(config, source, method)
        self._renderer = self.preprocessor.renderer
        self._suite = Suite(config, self._renderer)
        self._new_tokens = self.choose_new_tokens(self.positions) if config.predict_with_generate else 0

    @classmethod
    def evaluated(cls, config: Any) -> tuple[str, ...]:
        if config.metric:  # and so the first of these picks the best checkpoint
            return keys_of(config) + cls.metric_names
        return cls.metric_names + keys_of(config) if config.predict_with_generate else cls.metric_names

    def encoder(self) -> Encoder:
        config = self.config
        chats = ChatEncoder(
            self.preprocessor,
            self.cutoff_len,
            config.train_on_prompt,
            config.mask_history,
            config.predict_with_generate,
            asks_for_calls=not config.metric or "tool_call" in config.metric,
        )
        return self.with_contexts(chats)

    def setup(self, model: ModelWrapper) -> ModelWrapper:
        if self._new_tokens:
            greedy, batch_size = Decoding(self._new_tokens), self.config.generation_batch_size
            longest = self.positions and max(self.positions, self.cutoff_len)
            self._generator = Generator(model, self._renderer.stops, greedy, batch_size, longest)
        return super().setup(model)

    def evaluate(self, batches: Iterable[list[Example]], trainer: Trainer) -> Evaluation:
        if not self._new_tokens:
            return super().evaluate(batches, trainer)
        batches = list(batches)
        questions = [example for batch in batches for example in batch if isinstance(example, Question)]
        grades = self._generate_and_grade([question.as_prompt() for question in questions], trainer)
        losses = super().evaluate(batches, trainer)
        jackknife = {**trainer.jackknife(grades, self._summarise), **losses.jackknife}
        return losses._replace(metrics=self._summarise(grades) | losses.metrics, jackknife=jackknife)

    def dry_run(self, example: Any) -> dict[str, str]:
        """Grades a record's own completion, which calls each function of `--metric`."""
        if not (self._suite.functions and isinstance(example, Question)):
            return {}
        ids = encode_continuation(self._renderer.tokenizer, example.reference)
        completion = Completion(example.as_prompt(), ids, example.reference, stopped=True)
        [item] = self._suite.grade([completion], TrainerState(max_steps=1))
        scores = (f"{metric.name} gives {item.details.get(metric.label)}" for metric in self._suite.functions)
        return {"metric": f"{', and '.join(scores)} to the completion of record {example.index + 1}"}

    def next_stage(self, run: str) -> list[str]:
        return ["--stage", "rm", "--model_name_or_path", run, "--dataset", "PAIRS"]

    def _generate_and_grade(self, prompts: list[PromptWithReference], trainer: Trainer) -> list[Metrics]:
        def grade(shard: list[PromptWithReference]) -> list[dict[str, float]]:
            ids, contexts = [prompt.ids for prompt in shard], [prompt.context for prompt in shard]
            with out_of_memory.advising(out_of_memory.for_generation(self._generator.largest_batch)):
                sampled = self._generator.generate(
                    ids, [0] * len(ids), trainer.micro_batch_tokens, contexts=contexts
                )
            completions = [Completion.of(*pair, self._renderer) for pair in zip(shard, sampled, strict=True)]
            return [item.sums for item in self._suite.grade(completions, trainer.state)]

        self._suite.fit([prompt.wanted for prompt in prompts])
        with trainer.generating():
            return trainer.map_and_gather(grade, prompts)

    def _summarise(self, grades: list[Metrics]) -> Metrics:
        return self._suite.summarise(add_up(grades))
