"""The options that find, read and shape data. Each docstring is the option's help text."""

import codecs
from datetime import date
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from llmtune.config.stage_kinds import ONLINE_STAGES, PAIR_STAGES
from llmtune.config.types import (
    JsonObject,
    Location,
    NamedSources,
    Options,
    Pattern,
    Scope,
    Sources,
    comma_list,
)


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("Python knows no such encoding") from None
    return codecs.lookup(name).name


class DataOptions(Options):
    """Data"""

    dataset: Annotated[Sources, Field(min_length=1)]
    """Files, folders, globs or Hub names (NAME:SUBSET@SPLIT), separated by commas."""
    dataset_dir: Location | None = None
    """A folder of data files, or with LLaMA-Factory's dataset_info.json. Default: data, if it has that."""
    mix_strategy: Literal["concat", "interleave_under", "interleave_over"] | None = None
    """concat; or interleave_under or _over, until one set or every set is used up. Default: concat."""
    interleave_probs: Annotated[list[PositiveFloat], BeforeValidator(comma_list)] = []
    """A weight for each set, separated by commas. They imply interleave_over."""
    eval_dataset: NamedSources = {}
    """Evaluation sets, separated by commas. NAME=FILE names one."""
    val_size: NonNegativeFloat = 0
    """Training examples to hold out for evaluation: a share below 1, or a number."""
    max_samples: PositiveInt | None = None
    """Read only the first rows of each training set."""
    max_eval_samples: PositiveInt | None = None
    """Read only the first rows of each evaluation set."""
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    """Of text files that have no byte-order mark. Default: UTF-8."""
    skip_bad_rows: bool = False
    """Count and list the rows that cannot be read, rather than stop at the first."""
    preprocessing_num_workers: PositiveInt | None = None
    """Processes that tokenize. Default: one."""
    split_special_tokens: bool = False
    """Read special tokens in the data as ordinary text, which a server does not."""
    overwrite_cache: bool = False
    """Tokenize again, even if the cache has this data."""
    streaming: bool = False
    """Read and tokenize the training data as it is needed. It takes --max_steps."""
    buffer_size: PositiveInt = 16384
    """Rows that --streaming shuffles together."""

    @property
    def interleaves(self) -> bool:
        return bool(self.interleave_probs) or self.mix_strategy not in (None, "concat")


class ChatOptions(Options):
    """Chats"""

    only_with: ClassVar[Scope] = ("stage", ("sft", *PAIR_STAGES, *ONLINE_STAGES))

    template: Location | None = None
    """A built-in chat template's name, or a Jinja file. Default: the model's own."""
    chat_template_kwargs: JsonObject = {}
    """The template's options as JSON, such as {"enable_thinking": false}. They are saved into it."""
    template_date: date | None = None
    """What a template prints as today. Default: the day on which the run began."""
    prompt_column: str | None = None
    """The column that holds the question, or a list of messages."""
    context_column: str | None = None
    """The column whose text follows the question."""
    history_column: str | None = None
    """The column that holds earlier exchanges."""
    system_column: str | None = None
    """The column that holds the system message."""
    response_column: str | None = None
    """The column that holds the answer, or in rm and dpo a ranked list of them."""
    system_prompt: str | None = None
    """The system message of rows that have none."""
    source_prefix: str | None = None
    """Text to put before each chat's first question."""
    max_source_length: PositiveInt | None = None
    """Tokens in the longest prompt. Old exchanges are dropped first, and then the question's end."""
    max_target_length: PositiveInt | None = None
    """Tokens in the longest answer. A cut one gets no end token."""


class LabelOptions(Options):
    """Labels"""

    only_with: ClassVar[Scope] = ("stage", ("sft", "dpo"))

    train_on_prompt: bool = False
    """Put the next-token loss on the whole chat, not only on the answers."""


class SftOptions(Options):
    """Supervised fine-tuning"""

    only_with: ClassVar[Scope] = ("stage", ("sft",))

    mask_history: bool = False
    """Put loss only on each chat's last answer."""
    predict_with_generate: bool = False
    """In evaluation, also answer each chat's last question, for ROUGE, BLEU and exact match."""
    answer_pattern: Pattern | None = None
    """A regular expression whose last match is a text's final answer. Default: GSM8K's, or the whole text."""


class PtOptions(Options):
    """Pretraining"""

    only_with: ClassVar[Scope] = ("stage", ("pt",))

    text_column: str | None = None
    """The column that holds a document. Default: text, or the only column."""
    add_eos_token: bool = True
    """Put the end token after each document."""
    train_from_scratch: bool = False
    """Start from random weights, built from the model's config. Implies full tuning."""


class PairOptions(Options):
    """Preferences"""

    only_with: ClassVar[Scope] = ("stage", (*PAIR_STAGES, *ONLINE_STAGES))

    chosen_column: str | None = None
    """The column that holds the better answer."""
    rejected_column: str | None = None
    """The column that holds the worse answer."""
