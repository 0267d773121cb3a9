"""Fine-tunes with the next-token loss on the completions in chats."""

from collections.abc import Iterable

from llmtune.config.stage_options import SftConfig
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.encoders.chats import ChatEncoder, Question
from llmtune.data.examples import Example
from llmtune.evaluation import text_metrics
from llmtune.evaluation.items import add_up
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from llmtune.models.companions import Policy
from llmtune.stages.next_token import METRIC_NAMES, NextToken
from llmtune.training import memory
from llmtune.training.objective import Evaluation, Metrics
from llmtune.training.runtime import Runtime
from llmtune.training.stage import Context, Setup, Stage


class SftStage(Stage):
    def __init__(self, config: SftConfig, context: Context) -> None:
        super().__init__(config, context)
        self.shaper = shaper = context.open_shaper(config)
        self._renderer = shaper.renderer
        self.encoder = ChatEncoder(
            shaper,
            context.cutoff_len,
            config.train_on_prompt,
            config.mask_history,
            config.predict_with_generate,
        )

    @classmethod
    def evaluated(cls, config: SftConfig) -> tuple[str, ...]:
        return METRIC_NAMES + text_metrics.NAMES if config.predict_with_generate else METRIC_NAMES

    def setup(self, policy: Policy) -> Setup:
        config, context = self.config, self.context
        if not config.predict_with_generate:
            return Setup(NextToken(), policy.scorer)
        greedy, longest = (
            Decoding(config.max_new_tokens),
            context.positions and max(context.positions, context.cutoff_len),
        )
        generator = Generator(
            policy.scorer, self._renderer.stops, greedy, config.generation_batch_size, longest
        )
        return Setup(NextTokenWithGeneration(config, generator, self._renderer), policy.scorer)


class NextTokenWithGeneration(NextToken):
    """In evaluation, this also generates each chat's last completion, and compares it with the record's."""

    def __init__(self, config: SftConfig, generator: Generator, renderer: ChatRenderer) -> None:
        self._config, self._generator, self._renderer = config, generator, renderer

    def evaluate(self, batches: Iterable[list[Example]], runtime: Runtime) -> Evaluation:
        batches = list(batches)
        questions = [example for batch in batches for example in batch if isinstance(example, Question)]
        return Evaluation(super().evaluate(batches, runtime).metrics | self._generate(questions, runtime), [])

    def _generate(self, questions: list[Question], runtime: Runtime) -> Metrics:
        def generate(own: list[Question]) -> list[list[int]]:
            with memory.advising(memory.for_generation(self._config.generation_batch_size)):
                return self._generator.generate([each.prompt for each in own], [0] * len(own), runtime.budget)

        metrics = text_metrics.CompletionMetrics(
            (each.reference for each in questions), self._config.answer_pattern
        )
        with runtime.generating(self._config):
            completions = runtime.spread(generate, questions)
        sums = (
            metrics.sums(self._renderer.completion_text(each.prompt, ids), each.reference)
            | {"stop_rate": self._renderer.has_stopped(ids), "answer_length": len(ids)}
            for each, ids in zip(questions, completions, strict=True)
        )
        return text_metrics.summarise(add_up(sums))
