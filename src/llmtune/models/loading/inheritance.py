"""Finds the settings that shaped a model's inputs, which whatever builds on the model takes over."""

import logging
import shlex
from collections.abc import Collection
from typing import Any

from llmtune.core.config.data_options import COLUMN_SUFFIXES
from llmtune.core.config.options import Config
from llmtune.core.file_names import EXPORT_RECORD
from llmtune.data.chat.instructions import instructions_of
from llmtune.models.loading.locations import read_json
from llmtune.models.loading.source import ModelSource

logger = logging.getLogger(__name__)


def columns_of(source: ModelSource) -> dict[str, str]:
    """Returns the flags, such as `prompt_column`, with which a run or an export was trained."""
    if source.run or not source.location:
        return {name: value for name, value in source.run.items() if name.endswith(COLUMN_SUFFIXES)}
    return read_json(source.location, EXPORT_RECORD, source.options).get("columns", {})


def inherit(config: Config, source: ModelSource, names: Collection[str]) -> Config:
    """Fills in those of the named settings that the model was trained with, and that were not given."""
    instructions = {
        name: text
        for name, text in instructions_of(source.tokenizer).items()
        if name in names and getattr(config, name) is None
    }
    for name in instructions:
        logger.info('Using the --%s that the model was trained with. --%s "" leaves it out.', name, name)
    # The data need not have these, even where a run's saved settings repeat them.
    data = config.for_data()
    explicit = {
        _standard_column(name)
        for name, value in config
        if name.endswith(COLUMN_SUFFIXES) and value is not None
    }
    columns: dict[str, Any] = {
        name: column
        for name, column in columns_of(source).items()
        if name in names
        and (
            getattr(config, name) == column
            or not (_standard_column(name) in explicit or column in data.columns.values())
        )
    }
    if flags := " ".join(
        f"--{name} {shlex.quote(column)}" for name, column in columns.items() if not getattr(config, name)
    ):
        logger.info("Using %s as the model's run did, where the data has such columns.", flags)
    return config.replace(**instructions, **columns, inherited_columns=list(map(_standard_column, columns)))


def _standard_column(flag: str) -> str:
    return flag.rpartition("_")[0]
