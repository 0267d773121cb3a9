"""Declares the options that find, read and render data, and the configs that are made of them."""

import codecs
from datetime import date
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from llmtune.core.config.declaration import Needs, Options, Resume, Saved, Use
from llmtune.core.config.types import Columns, Jinja, JsonObject, Location, NamedSources, Sources, comma_list

COLUMN_SUFFIXES = ("_column", "_jinja")  # of the flags that say where a field comes from
_PROMPTING = Use.RECORDS | Use.CHAT


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("Python knows no such encoding") from None
    return codecs.lookup(name).name


class DataOptions(Options):
    """Data"""

    dataset: Annotated[Sources, Field(min_length=1), Resume.BY_CONTENT, Use.RECORDS | Use.CHOICE]
    """Files, folders, globs or Hub names (NAME:SUBSET@SPLIT), with commas. SOURCE#N draws N records."""
    dataset_dir: Annotated[Location | None, Resume.FREE, Use.RECORDS] = None
    """A folder of data files, or with LLaMA-Factory's dataset_info.json. Default: data, if it has that."""
    mix_strategy: Literal["concat", "interleave_under", "interleave_over"] | None = None
    """concat (the default), interleave_under (until one set is used up) or interleave_over (all are)."""
    interleave_probs: Annotated[list[PositiveFloat], BeforeValidator(comma_list)] = []
    """A weight for each set, separated by commas. Weights imply interleave_over."""
    interleave_by: Literal["examples", "tokens"] = "examples"
    """What the weights are shares of. With tokens and no weights, the sets supply equally many."""
    deduplicate: bool = False
    """Drop training records that repeat another, exactly or nearly, or that match the evaluation data."""
    eval_dataset: Annotated[NamedSources, Resume.BY_CONTENT] = {}
    """Evaluation sets, separated by commas. NAME=FILE names one."""
    val_size: NonNegativeFloat = 0
    """Training examples to hold out for evaluation: a fraction below 1, or a number."""
    max_samples: Annotated[PositiveInt | None, Use.RECORDS | Use.BENCHMARK] = None
    """Read only this many records from the start of each --dataset."""
    max_eval_samples: Annotated[PositiveInt | None, Resume.FREE, Needs("eval_dataset")] = None
    """Read only this many records from the start of each --eval_dataset."""
    encoding: Annotated[Annotated[str, AfterValidator(_encoding)] | None, Use.RECORDS | Use.CHOICE] = None
    """The encoding of text files that have no byte-order mark. Default: UTF-8."""
    skip_bad_rows: Annotated[bool, Resume.FREE, Use.RECORDS] = False
    """Skip and list the records that cannot be read, rather than stop at the first."""
    preprocessing_num_workers: Annotated[PositiveInt | None, Resume.FREE, Use.RECORDS] = None
    """Number of processes that tokenize. Default: one."""
    split_special_tokens: Annotated[bool, _PROMPTING] = False
    """Read special tokens in the data as ordinary text. A server does not do that."""
    overwrite_cache: Annotated[bool, Resume.FREE, Saved.NEVER] = False
    """Tokenize again, even if the cache has this data."""
    streaming: bool = False
    """Read and tokenize the training data as it is needed. This requires --max_steps."""
    buffer_size: Annotated[PositiveInt, Needs("streaming"), Saved.IF_GIVEN] = 16384
    """Number of records that --streaming shuffles together."""

    @property
    def interleaves(self) -> bool:
        is_weighted = bool(self.interleave_probs) or self.interleave_by == "tokens"
        return is_weighted or self.mix_strategy not in (None, "concat")

    @property
    def weights(self) -> list[float]:
        return self.interleave_probs or [1.0] * len(self.dataset)


class ChatOptions(Options):
    """Chats"""

    template: Annotated[Location | None, Resume.BY_CONTENT, Use.INFERENCE] = None
    """A built-in template, Jinja text or its file, or a LLaMA-Factory name. Default: the model's own."""
    chat_template_kwargs: Annotated[JsonObject, Use.INFERENCE] = {}
    """The template's options as JSON, such as {"enable_thinking": false}. They are saved into it."""
    template_date: Annotated[date | None, Use.INFERENCE] = None
    """The date that a template prints as today's. Default: the day on which the run began."""
    prompt_column: Annotated[str | None, Use.RECORDS] = None
    """The column that holds the prompt, or a list of messages."""
    messages_column: Annotated[str | None, Use.RECORDS] = None
    """The column that holds the whole chat, where a record has several that could."""
    context_column: Annotated[str | None, Use.RECORDS] = None
    """The column whose text follows the prompt."""
    history_column: Annotated[str | None, Use.RECORDS] = None
    """The column that holds earlier turns."""
    system_column: Annotated[str | None, Use.RECORDS] = None
    """The column that holds the system message."""
    images_column: Annotated[str | None, Use.RECORDS] = None
    """The column that holds an image, or a list of images."""
    response_column: Annotated[Columns | None, Use.RECORDS] = None
    """The column that holds the completion, or in rm and dpo a ranked list. Several make a JSON object."""
    prompt_jinja: Annotated[Jinja | None, Use.RECORDS] = None
    """Jinja text, or a .jinja file, that builds the prompt from columns, as in "{{ title }}: {{ body }}"."""
    response_jinja: Annotated[Jinja | None, Use.RECORDS] = None
    """Jinja text, or a .jinja file, that builds the completion from columns."""
    system_prompt: Annotated[str | None, _PROMPTING] = None
    """The system message for chats that have none."""
    source_prefix: Annotated[str | None, _PROMPTING] = None
    """Text to put before each chat's first user message."""
    max_source_length: Annotated[PositiveInt | None, _PROMPTING] = None
    """Maximum length of a prompt, in tokens. Old turns are dropped first, and then the last one is cut."""
    max_target_length: Annotated[PositiveInt | None, Use.LOSS] = None
    """Maximum length of a completion, in tokens. A completion that is cut gets no end token."""
    drop_long_records: Annotated[bool, Resume.FREE] = False
    """Drop the records that --cutoff_len or another limit would cut."""


class DataConfig(DataOptions):
    """Says where records come from, and how they are read."""

    cache_dir: str | None = None
    hub: str | None = None
    hub_token: Annotated[str | None, Field(repr=False)] = None
    columns: dict[str, str] = {}  # from the flags that end in `_column`, such as {"prompt": "ticket"}
    jinja: dict[str, str] = {}  # from the flags that end in `_jinja`
    inherited_columns: list[str] = []  # those that come from a run, and that the data need not have
    is_for_training: bool = True  # else the model's own columns come before the usual ones
    reads_documents: bool = False
    reads_only_prompts: bool = False
    keeps_order: bool = False


class ChatConfig(ChatOptions):
    """Says how chats are rendered into tokens."""

    split_special_tokens: bool = False
