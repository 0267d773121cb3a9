"""Declares the options of the commands that do not train: `chat`, `predict`, `eval` and `export`."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from llmtune.config.declaration import Markers, Options, Use
from llmtune.config.model_options import HubOptions, ModelOptions
from llmtune.config.options import Config
from llmtune.config.types import Location, Names, Pattern, Share, Sources
from llmtune.errors import UsageError


class DecodingOptions(Options):
    """Decoding"""

    markers: ClassVar[Markers] = (Use.CHAT | Use.COMPLETING,)

    max_new_tokens: PositiveInt = 512
    """Maximum length of a completion, in tokens."""
    do_sample: bool | None = None
    """Whether to sample. Default: true with one of the next four flags. In chat, the model's setting."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature. With 0, decoding is greedy."""
    top_k: NonNegativeInt | None = None
    """Sample from this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Sample from the likeliest tokens whose probabilities add up to this."""
    min_p: Share | None = None
    """Sample from the tokens that have at least this fraction of the likeliest one's probability."""
    repetition_penalty: PositiveFloat | None = None
    """Above 1, tokens that are in the prompt or the completion already become less likely."""
    seed: NonNegativeInt | None = None
    """The seed for sampling. Default: 42, and a random one in chat."""
    generation_batch_size: Annotated[PositiveInt, Use.COMPLETING | Use.HARNESS] = 32
    """Number of completions to generate at once. It affects only memory and speed."""


class CommandOptions(Options):
    """Input and output"""

    prompt: Annotated[str | None, Use.CHAT] = None
    """Reply to this prompt, and end."""
    output_file: Annotated[Location | None, Use.PREDICT | Use.EVAL] = None
    """Where predict writes a JSON line for each record, and eval writes its results with every item."""
    task: Annotated[Names, Use.EVAL] = []
    """loss, generation, preference, mmlu, ceval, cmmlu, or tasks of lm-evaluation-harness."""
    compare: Annotated[Location | None, Use.EVAL] = None
    """A second model to evaluate, or base for the one that the run started from."""
    answer_pattern: Annotated[Pattern | None, Use.GENERATION] = None
    """A regular expression whose last match is a text's final answer. Default: GSM8K's, or the whole text."""
    n_shot: Annotated[NonNegativeInt | None, Use.BENCHMARK] = None
    """Number of solved examples before each question. Default: 5, and in the harness the task's own."""
    subjects: Annotated[Names, Use.CHOICE] = []
    """The subjects of mmlu, ceval or cmmlu to ask, separated by commas. Default: all."""
    split: Annotated[str | None, Use.CHOICE] = None
    """The split of mmlu, ceval or cmmlu to ask. Default: test, and val for ceval."""
    apply_chat_template: Annotated[bool, Use.BENCHMARK] = False
    """Put a benchmark's questions as a chat, rather than as the plain text that published scores use."""
    include_path: Annotated[Location | None, Use.HARNESS] = None
    """A folder of your own tasks for the harness."""


class SharedConfig(Config):
    """Holds the options that `chat`, `predict` and `eval` have in common with training."""

    dataset: Sources = []
    reward_label: str | None = None  # the model itself may be the reward model


class Request(DecodingOptions, CommandOptions):
    """Holds every setting of `chat`, `predict` or `eval`."""

    shared: SharedConfig
    given: set[str]
    takes: set[str]  # the options of its command and task

    def refuse(self, names: Iterable[str], reason: str) -> None:
        if unused := sorted(self.given.intersection(names)):
            raise UsageError(f"--{unused[0]} has no effect {reason}. Remove it.")


class ExportOptions(Options):
    """Export"""

    markers: ClassVar[Markers] = (Use.EXPORT,)

    export_dir: Location
    """Where the standalone model is saved."""
    overwrite_export_dir: bool = False
    """Replace the export that is there."""
    export_dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """float32, bfloat16 or float16. auto is the type that the weights are stored in."""
    export_size: PositiveFloat = 5
    """Maximum size of a file of weights, in GB."""
    export_device: str = "cpu"
    """The device on which to merge and check the model."""
    merge_into: Literal["dequantized", "original"] | None = None
    """For a quantized run, merge into the dequantized weights (the default) or the original ones."""


class ExportConfig(ExportOptions, ModelOptions, HubOptions):
    """Holds every setting of an export."""
