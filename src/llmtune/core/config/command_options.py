"""Declares the options of the commands that do not train: `chat`, `predict`, `eval`, `export`, `serve`."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from llmtune.core.config.declaration import Markers, Options, Resume, Use
from llmtune.core.config.model_options import HubOptions, ModelOptions
from llmtune.core.config.options import Config
from llmtune.core.config.types import Location, Locations, Names, Share, Source, Sources, Words
from llmtune.core.config.values import refuse_idle

# These are the types of llama-quantize that need no importance matrix.
GgufType = Literal[
    "f32",
    "f16",
    "bf16",
    "q8_0",
    "q6_k",
    "q5_k_m",
    "q5_k_s",
    "q5_1",
    "q5_0",
    "q4_k_m",
    "q4_k_s",
    "q4_1",
    "q4_0",
    "iq4_nl",
    "iq4_xs",
    "q3_k_l",
    "q3_k_m",
    "q3_k_s",
    "q2_k",
]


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
    generation_batch_size: Annotated[PositiveInt | None, Resume.FREE, Use.COMPLETING | Use.HARNESS] = None
    """The most completions to generate at once. Default: 256 on a GPU, and 64 on a CPU."""


class SelectionOptions(Options):
    """Making training data"""

    markers: ClassVar[Markers] = (Use.PREDICT,)

    num_generations: PositiveInt = 1
    """Number of completions to sample for each prompt. --keep best and --keep pairs make the default 8."""
    keep: Literal["best", "pairs", "all"] | None = None
    """Write data to train on: the best completion or all of them for sft, or pairs of the best and worst."""
    min_reward: float | None = None
    """Keep only completions with at least this reward. Without --keep, it implies --keep all."""


class CommandOptions(Options):
    """Input and output"""

    prompt: Annotated[str | None, Use.CHAT] = None
    """Reply to this prompt, and end."""
    image: Annotated[Locations, Use.CHAT] = []
    """Images for the first message, separated by commas."""
    context: Annotated[Location | None, Use.CHAT] = None
    """A text file, which the model's hypernetwork turns into an adapter."""
    tools: Annotated[Source, Use.CHAT] = None
    """The tools that the model may call: a JSON list of their schemas, or a file that holds one."""
    output_file: Annotated[Location | None, Resume.FREE, Use.PREDICT | Use.EVAL] = None
    """Where predict writes a JSON line for each record, and eval writes its results with every item."""
    report_file: Annotated[Location | None, Use.EVAL] = None
    """Where eval writes its HTML page. Default: beside --output_file, or else in llmtune_eval/."""
    task: Annotated[Names, Use.EVAL] = []
    """generation (the default), loss, preference, mmlu, ceval, cmmlu, or tasks of lm-evaluation-harness."""
    compare: Annotated[Locations, Use.EVAL] = []
    """Other models to evaluate, separated by commas. base is the one that the run started from."""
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


class Request(DecodingOptions, SelectionOptions, CommandOptions):
    """Holds every setting of `chat`, `predict` or `eval`."""

    shared: SharedConfig
    flags_set: set[str]
    takes: set[str]  # the options of its command and task

    def refuse(self, names: Iterable[str], reason: str) -> None:
        refuse_idle(self.flags_set.intersection(names), reason)


class ExportOptions(Options):
    """Export"""

    markers: ClassVar[Markers] = (Use.EXPORT,)

    export_dir: Location
    """Where the standalone model is saved."""
    export_format: Literal["transformers", "gguf", "peft"] | None = None
    """transformers (the default), gguf for llama.cpp and Ollama, or with --context peft for an adapter."""
    context: Location | None = None
    """A text file, which the model's hypernetwork turns into an adapter."""
    overwrite_export_dir: bool = False
    """Replace the export that is there."""
    export_dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """float32, bfloat16 or float16. auto is the type that the weights are stored in."""
    template: Location | None = None
    """The chat template to export with, if an adapter from another tool was not trained with its base's."""
    export_size: PositiveFloat = 5
    """Maximum size of a file of weights, in GB."""
    export_device: str | None = None
    """The device on which to merge and check the model. Default: a CUDA GPU if there is one."""
    merge_into: Literal["dequantized", "original"] | None = None
    """For a quantized run, merge into the dequantized weights (the default) or the original ones."""


class GgufOptions(Options):
    """GGUF"""

    markers: ClassVar[Markers] = (Use.EXPORT | Use.SERVE,)

    gguf_type: GgufType | None = None
    """f16, bf16, f32, q8_0, q6_k, q5_k_m, q4_k_m, q4_0 and so on. Default: q8_0, and in serve f16."""
    llama_cpp_dir: Location | None = None
    """A checkout or a build of llama.cpp. Default: its programs on the PATH, and a converter fetched once."""
    verify_gguf: bool = True
    """Run the file in llama-server, and compare its prompts and completions with the run's."""


class AgreementOptions(Options):
    """Checking a GGUF file"""

    markers: ClassVar[Markers] = (Use.EXPORT,)

    dataset: Sources = []
    """The prompts to compare on. Default: the run's evaluation data, or else its training data."""
    max_samples: PositiveInt | None = None
    """Number of prompts to compare on. Default: 32."""


class ExportConfig(ExportOptions, GgufOptions, AgreementOptions, ModelOptions, HubOptions):
    """Holds every setting of an export."""

    @property
    def is_gguf(self) -> bool:
        return self.export_format == "gguf" or bool(self.gguf_type and not self.export_format)


class ServeOptions(Options):
    """Serving"""

    markers: ClassVar[Markers] = (Use.SERVE,)

    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on. 0 takes a free one."""
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. 0.0.0.0 lets other machines in, without a key."""
    engine: Literal["transformers", "vllm", "llama-server"] | None = None
    """transformers, vllm or llama-server. Default: transformers, and llama-server for GGUF."""
    served_model_name: str | None = None
    """The model's name in requests. Default: --model_name_or_path, or the last part of an absolute path."""
    engine_args: Words = []
    """Further flags for the engine. On the command line, they may follow a lone `--`."""


class ServeConfig(ServeOptions, GgufOptions, ModelOptions):
    """Holds every setting of `serve`."""

    bf16: bool | None = None
    fp16: bool | None = None
    use_cpu: bool = False
