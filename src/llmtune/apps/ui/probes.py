"""Opens a form's data, models and code one by one, whatever else is wrong with it. This needs torch."""

import itertools
from collections.abc import Iterator
from typing import Any

from llmtune.apps.ui.settings import Settings, as_text
from llmtune.core.config.data_options import DataConfig
from llmtune.core.config.model_options import ModelOptions
from llmtune.core.config.parse import build
from llmtune.core.config.types import NamedSources, names_in
from llmtune.core.config.values import convert
from llmtune.data.readers.records import Record
from llmtune.data.readers.sources import open_source
from llmtune.errors import UsageError
from llmtune.models.loading.locations import locate
from llmtune.rewards.user_code import calling

_DATA = ("dataset", "eval_dataset")
_MODELS = ("model_name_or_path", "reward_model", "teacher_model", "ref_model")
_CODE = ("reward_function", "metric", "tools", "environment")
_OF_ACCESS = ("hub", "cache_dir")


def unreadable(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields each option that names something which cannot be opened, with the error."""
    for name in (*_MODELS, *_DATA, *_CODE):
        try:
            for spec in names_in(as_text(settings.get(name), name)):
                _open(name, spec, settings)
        except UsageError as error:
            yield name, str(error)


def first_records(settings: Settings, count: int, are_documents: bool = False) -> list[Record]:
    columns = {
        name.removesuffix("_column"): as_text(settings[name]) for name in settings if "_column" in name
    }
    reading = _among(settings, "dataset", "dataset_dir", "encoding", "streaming", *_OF_ACCESS)
    config = build(DataConfig, reading | {"columns": columns, "reads_documents": are_documents})
    records = open_source(config.dataset[0], config).records(by_line=True)
    return list(itertools.islice((record for record in records if record.original), count))


def _open(name: str, spec: str, settings: Settings) -> None:
    if name in _MODELS:
        locate(spec, None, build(ModelOptions, {"model_name_or_path": spec, **_among(settings, *_OF_ACCESS)}))
    elif name in _DATA:
        first_records(settings | {"dataset": [*convert(name, spec, NamedSources).values()]}, 1)
    elif ":" in spec:
        calling.load(spec, {}, f"--{name}")


def _among(settings: Settings, *names: str) -> dict[str, Any]:
    return {name: settings[name] for name in names if name in settings}
