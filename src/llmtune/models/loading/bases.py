"""Finds the base under a run or an adapter."""

import logging
from pathlib import Path

from huggingface_hub import snapshot_download

from llmtune.core.config.model_options import ModelOptions
from llmtune.core.config.yaml_files import is_run
from llmtune.core.file_names import KEPT_BASE
from llmtune.errors import UsageError
from llmtune.models.hypernet.adapter import with_network
from llmtune.models.loading.lineage import Adapter, without_repeats
from llmtune.models.loading.locations import Location, find_file, hub_access, locate, run_settings

logger = logging.getLogger(__name__)


def find_parts(name: str, options: ModelOptions) -> tuple[Location, list[Adapter]]:
    """Returns the base, and the adapters that go on it."""
    base, adapters = locate(name, options.model_revision, options), []
    if find_file(base, "adapter_config.json", options):
        adapters.append(_read(base, options))
        base = _base_of(adapters[0], options)
    adapters += [
        _read(locate(adapter_name, None, options), options) for adapter_name in options.adapter_name_or_path
    ]
    adapters = without_repeats(adapters)
    for adapter in adapters:
        trained_on = adapter.config.base_model_name_or_path or ""
        if Path(trained_on).name != KEPT_BASE:
            if base.name not in (trained_on, str(Path(trained_on).resolve())):
                logger.warning(
                    "%s was trained on %s, and now goes on %s.", adapter.at.name, trained_on, base.name
                )
        elif (run_base := _kept_base(adapter, options)) and run_base != base:
            began_as = run_settings(adapter.at, options).get("model_name_or_path")
            if adapter is not adapters[0] or began_as != base.name:
                raise UsageError(f"{adapter.at.name} has a base of its own. Give it alone, as the model.")
            logger.info("%s goes on the form of %s that it keeps.", adapter.at.name, name)
            base = run_base
    return base, adapters


def _read(at: Location, options: ModelOptions) -> Adapter:
    return with_network(Adapter.read(at, options), options)


def _base_of(adapter: Adapter, options: ModelOptions) -> Location:
    name = adapter.config.base_model_name_or_path or ""
    if Path(name).name == KEPT_BASE and (run_base := _kept_base(adapter, options)):
        return run_base
    run = run_settings(adapter.at, options)
    if run.get("hub") == "modelscope" and run.get("model_revision") and not Path(name).exists():
        return locate(run["model_name_or_path"], run["model_revision"], options.replace(hub="modelscope"))
    if not name or ((Path(name).is_absolute() or name.startswith("./")) and not Path(name).exists()):
        raise UsageError(
            f"The base of {adapter.at.name}, {name or 'unnamed'}, is not here. Give the base as "
            "--model_name_or_path, and this as --adapter_name_or_path."
        )
    return locate(name, None if Path(name).exists() else adapter.config.revision, options)


def _kept_base(adapter: Adapter, options: ModelOptions) -> Location | None:
    """Looks for the base beside the adapter or one level up, because the run may have moved."""
    at, folder = adapter.at, adapter.file.parent
    if at.revision and run_settings(at, options):
        snapshot_download(
            at.name, revision=at.revision, allow_patterns=f"{KEPT_BASE}/*", **hub_access(options)
        )
    runs = (run for run in (folder, folder.parent) if is_run(run) and (run / KEPT_BASE).is_dir())
    return next((Location(str(run / KEPT_BASE)) for run in runs), None)
