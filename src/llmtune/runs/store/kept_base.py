"""Keeps a copy of the base in a run, where plain peft would otherwise load the adapter on a wrong one."""

import logging
import shutil
from pathlib import Path

from peft import PeftModel

from llmtune.core import atomic
from llmtune.core.config.yaml_files import is_run
from llmtune.core.file_names import EXPORT_RECORD, KEPT_BASE
from llmtune.distributed.mesh import mesh
from llmtune.distributed.sharding import whole_on_host
from llmtune.models.loading.adapters import base_weights
from llmtune.models.loading.locations import Location, weight_files
from llmtune.models.loading.source import ModelSource
from llmtune.models.loading.spare import spare_weights
from llmtune.models.shards import save_whole

logger = logging.getLogger(__name__)


def settle_base(run: Path, model: PeftModel, source: ModelSource, is_changed: bool, writes: bool) -> Location:
    """Returns where the adapter's base is found. Every rank must call this."""
    if not (reason := _reason_to_keep(source, is_changed)):
        assert source.base is not None
        return source.base
    folder = run / KEPT_BASE
    logger.info("The adapter's base is kept in %s, because %s.", folder, reason)
    writes = writes and not folder.exists()
    staged = atomic.staging(run, KEPT_BASE) if writes else folder
    base = model.get_base_model()
    if is_changed:
        with whole_on_host(model, [], writes):
            if writes:
                save_whole(base, staged, base.dtype, spare_weights(source), base_weights(model))
    elif source.in_memory is not None:  # it may be quantized, and every process has held it whole before
        with whole_on_host(model, list(model.parameters()) if mesh.all_reduce_max(writes) else [], writes):
            if writes:
                base.save_pretrained(staged, state_dict=base_weights(model))
    elif writes:
        _link(source, staged)
    if writes:
        atomic.publish(staged, folder)
    return Location(str(folder))


def _reason_to_keep(source: ModelSource, is_changed: bool) -> str | None:
    folder = Path(source.base.name) if source.base else None
    if is_changed:
        return "this run has changed its weights"
    if source.is_rescaled:
        return "its config holds the RoPE scaling"
    if source.conversion:
        return "the adapter fits only its converted form"
    if not folder or is_run(folder) or (folder.name == KEPT_BASE and is_run(folder.parent)):
        return "it has no lasting place of its own"
    if (folder / EXPORT_RECORD).exists():
        return "an export may be replaced"
    return None


def _link(source: ModelSource, target: Path) -> None:
    """Hard-links the base, which costs no space. Overwriting a run replaces files, so the links survive."""
    assert source.base is not None
    source.config.save_pretrained(target)
    weights = weight_files(source.base, source.options)
    folder = weights[0].parent
    for file in (*weights, *folder.glob("generation_config.json"), *folder.glob("*.py")):
        if not (target / file.name).exists():
            try:
                (target / file.name).hardlink_to(file.resolve())
            except OSError:
                shutil.copy(file, target / file.name)
