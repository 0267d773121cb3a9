"""The options of `chat`, `predict` and `eval`. Each docstring is the option's help text."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from llmtune.config.options import Config
from llmtune.config.types import Location, Names, Options, Pattern, Share, Sources
from llmtune.errors import UsageError


class DecodingOptions(Options):
    """Answering (chat, predict and eval)"""

    max_new_tokens: PositiveInt = 512
    """Tokens in the longest answer."""
    do_sample: bool | None = None
    """Default: true with one of the next four flags; or else false, and in chat as the model says."""
    temperature: NonNegativeFloat | None = None
    """Of sampling. 0 takes the likeliest token."""
    top_k: NonNegativeInt | None = None
    """Sample from this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Sample from the likeliest tokens that have this share of the probability."""
    min_p: Share | None = None
    """Sample from the tokens that have this share of the likeliest one's probability."""
    repetition_penalty: PositiveFloat | None = None
    """Above 1, tokens of the prompt and the answer become less likely."""
    seed: NonNegativeInt | None = None
    """Of sampling. Default: 42, and a random one in chat."""
    generation_batch_size: PositiveInt = 32
    """Answers to generate at once. It decides memory and speed, never the answers."""


class CommandOptions(Options):
    """Chat, predict and eval (with the options under Model, Data and Chats, and --bf16, --fp16, --use_cpu)"""

    prompt: str | None = None
    """chat: answer this, and end."""
    output_file: Location | None = None
    """predict: a JSON line for each row. eval: the results as JSON, with every item."""
    task: Names = []
    """eval: loss, generation, preference, mmlu, ceval, cmmlu, or tasks of lm-evaluation-harness."""
    compare: Location | None = None
    """eval: a second model to measure, or base for the one that the run started from."""
    answer_pattern: Pattern | None = None
    """generation: as under Supervised fine-tuning."""
    n_shot: NonNegativeInt | None = None
    """Solved examples before each question. Default: 5, and in the harness the task's own."""
    subjects: Names = []
    """mmlu, ceval and cmmlu: the subjects to ask, separated by commas. Default: all."""
    split: str | None = None
    """mmlu, ceval and cmmlu: the questions to ask. Default: test, and val for ceval."""
    apply_chat_template: bool = False
    """Put a benchmark's questions as a chat, rather than as the plain text that published scores use."""
    include_path: Location | None = None
    """A folder of your own tasks for the harness."""


class SharedConfig(Config):
    """The options that these commands have in common with training."""

    dataset: Sources = []


class Request(DecodingOptions, CommandOptions):
    """Every setting of a command that runs a model without training it."""

    shared: SharedConfig
    given: set[str]
    takes: set[str] = set()  # the options of its command and task

    def refuse(self, names: Iterable[str], reason: str) -> None:
        if unused := sorted(self.given.intersection(names)):
            raise UsageError(f"--{unused[0]} has no effect {reason}. Remove it.")
