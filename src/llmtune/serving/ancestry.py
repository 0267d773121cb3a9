"""Traces a run or an export back to the published model that it began as."""

from pathlib import Path

from llmtune.config.yaml_files import EXPORT_RECORD
from llmtune.errors import UsageError
from llmtune.models.loading.bases import KEPT_BASE
from llmtune.models.loading.locations import read_json
from llmtune.models.loading.source import ModelSource, open_other
from llmtune.runs.card import base_in_card


def find_base(name: str, source: ModelSource) -> tuple[str, ModelSource]:
    """Its name, and a source that may still have adapters on it."""
    tuned, seen = name, set()
    # A base that a run keeps may hold earlier tuning.
    while not (source.adapters and source.origin and Path(source.origin.name).name != KEPT_BASE):
        if source.run.get("train_from_scratch"):
            raise UsageError(f"--compare base: {tuned} was trained from scratch.")
        earlier, revision = _started_from(source)
        if not earlier or earlier in seen:
            break
        seen.add(name := earlier)
        source = open_other(name, source.options, None, revision=revision)
    if source.adapters and source.origin:
        return source.origin.name, source
    if not seen:
        raise UsageError(f"--compare base: {name} has no record of a base. Give that model's name instead.")
    return name, source


def _started_from(source: ModelSource) -> tuple[str | None, str | None]:
    """A name and a revision. A published model has neither."""
    if source.run:
        return source.run.get("model_name_or_path"), source.run.get("model_revision")
    record = read_json(source.location, EXPORT_RECORD, source.options) if source.location else {}
    return base_in_card(source) if record else None, record.get("base_revision")
