"""Fine-tunes with the next-token loss on the completions in chats."""

from collections.abc import Iterable
from typing import Any

from transformers import TrainerState

from llmtune.core import out_of_memory
from llmtune.core.config.stage_options import SftConfig
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.tokenizing import encode_continuation
from llmtune.data.encoders.chats import ChatEncoder, Question
from llmtune.data.encoders.prompts import PromptWithReference
from llmtune.data.examples import Example
from llmtune.generation.completion import Completion
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from llmtune.models.auxiliary import Policy
from llmtune.rewards.items import add_up
from llmtune.rewards.suite import Suite, keys_of
from llmtune.stages.next_token import METRIC_NAMES, NextToken
from llmtune.training.loss import Evaluation, Metrics
from llmtune.training.runtime import Runtime
from llmtune.training.stage import Context, Setup, Stage


class SftStage(Stage):
    balances_router = True

    def __init__(self, config: SftConfig, context: Context) -> None:
        super().__init__(config, context)
        self.preprocessor = preprocessor = context.open_preprocessor(config)
        if config.predict_with_generate:
            self.config = config = context.with_new_tokens(config, preprocessor, context.positions)
        self._renderer, self._suite = preprocessor.renderer, Suite(config, preprocessor.renderer)
        chats = ChatEncoder(
            preprocessor,
            context.cutoff_len,
            config.train_on_prompt,
            config.mask_history,
            config.predict_with_generate,
            asks_for_calls=not config.metric or "tool_call" in config.metric,
        )
        self.encoder = context.with_contexts(chats)

    @classmethod
    def evaluated(cls, config: SftConfig) -> tuple[str, ...]:
        if config.metric:  # and so the first of these picks the best checkpoint
            return keys_of(config) + METRIC_NAMES
        return METRIC_NAMES + keys_of(config) if config.predict_with_generate else METRIC_NAMES

    def rehearse(self, example: Any) -> dict[str, str]:
        """Grades a record's own completion, which calls each function of `--metric`."""
        if not (self._suite.functions and isinstance(example, Question)):
            return {}
        ids = encode_continuation(self._renderer.tokenizer, example.reference)
        [item] = self._suite.grade(
            [Completion(example.as_prompt(), ids, example.reference, stopped=True)], TrainerState(max_steps=1)
        )
        scores = (f"{each.name} gives {item.details.get(each.label)}" for each in self._suite.functions)
        return {"metric": f"{', and '.join(scores)} to the completion of record {example.index + 1}"}

    def setup(self, policy: Policy) -> Setup:
        config, context = self.config, self.context
        if not config.predict_with_generate:
            return Setup(NextToken(config.use_dft_loss), policy.scorer)
        greedy, longest = (
            Decoding(config.max_new_tokens),
            context.positions and max(context.positions, context.cutoff_len),
        )
        generator = Generator(
            policy.scorer, self._renderer.stops, greedy, config.generation_batch_size, longest
        )
        return Setup(NextTokenWithGeneration(config, generator, self._renderer, self._suite), policy.scorer)


class NextTokenWithGeneration(NextToken):
    """In evaluation, this also generates each chat's last completion, and compares it with the record's."""

    def __init__(self, config: SftConfig, generator: Generator, renderer: ChatRenderer, suite: Suite) -> None:
        super().__init__(config.use_dft_loss)
        self._config, self._generator, self._renderer, self._suite = config, generator, renderer, suite

    def evaluate(self, batches: Iterable[list[Example]], runtime: Runtime) -> Evaluation:
        batches = list(batches)
        prompts = [each.as_prompt() for batch in batches for each in batch if isinstance(each, Question)]
        return Evaluation(self._generate(prompts, runtime) | super().evaluate(batches, runtime).metrics, [])

    def _generate(self, prompts: list[PromptWithReference], runtime: Runtime) -> Metrics:
        def grade(own: list[PromptWithReference]) -> list[dict[str, float]]:
            with out_of_memory.advising(out_of_memory.for_generation(self._generator.largest_batch)):
                sampled = self._generator.generate(
                    [each.ids for each in own],
                    [0] * len(own),
                    runtime.budget,
                    contexts=[each.context for each in own],
                )
            made = [Completion.of(each, ids, self._renderer) for each, ids in zip(own, sampled, strict=True)]
            return [item.sums for item in self._suite.grade(made, runtime.state)]

        self._suite.survey([each.wanted for each in prompts])
        with runtime.generating(self._config):
            return self._suite.summarise(add_up(runtime.spread(grade, prompts)))
