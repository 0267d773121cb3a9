"""Lets a stopped run resume after a run or an export that it reads has been replaced or deleted.

The child keeps hard links to its parent's model, under the parent's own absolute path within `.parents`.
"""

import logging
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from llmtune.core import atomic, digests
from llmtune.core.config.yaml_files import is_run, read_settings
from llmtune.core.file_names import CHILDREN, EXPORT_RECORD, KEPT_BASE, MANIFEST, PARENTS, RESULTS
from llmtune.errors import UsageError
from llmtune.runs.store import files

logger = logging.getLogger(__name__)

MODEL_FLAGS = (
    *("model_name_or_path", "adapter_name_or_path", "tokenizer_name_or_path"),
    *("ref_model", "reward_model", "teacher_model"),
)


def keep(run: Path) -> None:
    """Links the models that the run's manifest names, and tells their folders of the run."""
    for parent in sorted(filter(_is_replaceable, _models_of(run))):  # a run before its own checkpoints
        with suppress(OSError):  # a folder that cannot be written cannot be replaced either
            if run not in _listed_children(folder := _run_of(parent)):
                with (folder / CHILDREN).open("a", encoding="utf-8") as listing:
                    listing.write(f"{run}\n")
        if not (copy := _copy_of(parent, run)).exists():
            staged = atomic.staging(run, PARENTS)
            if _link_model(parent, staged):
                copy.parent.mkdir(parents=True, exist_ok=True)
                staged.replace(copy)
            else:
                shutil.rmtree(staged)


def release(run: Path) -> None:
    """A finished run lets go of whole models, so that deleting a parent frees its space."""
    if any((run / PARENTS).rglob("model*.safetensors")):
        atomic.remove(run / PARENTS)


def stand_ins(settings: dict[str, Any], run: Path, even_if_changed: bool) -> dict[str, Any]:
    """Returns the settings that name a model which is gone or has changed, with the run's copy instead."""

    def stand_in(path: Path) -> Path | None:
        copy = _copy_of(path := path.resolve(), run)
        if not _is_replaceable(copy) or (_is_replaceable(path) and not even_if_changed):
            return None
        if list(digests.samples(copy)) == list(digests.samples(path)):
            return None
        logger.info("%s has changed or is gone, so the run goes on with the copy that it has kept.", path)
        return copy

    return _with_models(settings, stand_in)


def originals(settings: dict[str, Any]) -> dict[str, Any]:
    """Undoes `stand_ins`, for the settings that a run saves."""

    def original(path: Path) -> Path | None:
        return (
            Path(path.anchor, *path.parts[path.parts.index(PARENTS) + 1 :]) if PARENTS in path.parts else None
        )

    return _with_models(settings, original)


def children(parent: Path, unlisted: Iterable[Path] = ()) -> list[Path]:
    """Lists the runs that read this run, one of its checkpoints, or this export."""
    candidates = dict.fromkeys([*_listed_children(parent), *unlisted])
    return [child for child in candidates if is_run(child) and _read_in(parent, child)]


def refuse_to_orphan(parent: Path, unlisted: Iterable[Path] = ()) -> None:
    """Call this before a run or an export is replaced or deleted, with any readers that it may not list."""
    readers = children(parent, unlisted)
    stranded = [
        str(child)
        for child in readers
        if not (child / RESULTS).exists()
        and not all(_copy_of(model, child).exists() for model in _read_in(parent, child))
    ]
    if stranded:
        raise UsageError(
            f"{parent} is left as it is, because {' and '.join(stranded)} could not resume without it. "
            "Finish or delete that first."
        )
    if names := " and ".join(map(str, readers)):
        logger.warning("%s began from the model in %s, and will keep its own weights.", names, parent)


def _with_models(settings: dict[str, Any], replacement: Callable[[Path], Path | None]) -> dict[str, Any]:
    def replaced(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(replaced, value))
        return str(replacement(Path(value)) or value) if isinstance(value, str) else value

    return {flag: new for flag in MODEL_FLAGS if (new := replaced(settings.get(flag))) != settings.get(flag)}


def _models_of(run: Path) -> list[Path]:
    values = map(read_settings(run / MANIFEST).get, MODEL_FLAGS)
    return [
        Path(name) for value in values if value for name in (value if isinstance(value, list) else [value])
    ]


def _read_in(parent: Path, child: Path) -> list[Path]:
    return [model for model in _models_of(child) if _run_of(model) == parent]


def _listed_children(parent: Path) -> list[Path]:
    listing = parent / CHILDREN
    return list(map(Path, listing.read_text(encoding="utf-8").splitlines())) if listing.exists() else []


def _is_replaceable(folder: Path) -> bool:
    """Tells whether llmtune wrote this model, and so may also overwrite or delete it."""
    return (is_run(folder) or (folder / EXPORT_RECORD).exists()) and any(folder.glob("*.safetensors"))


def _run_of(folder: Path) -> Path:
    return folder.parent if folder.name.startswith("checkpoint-") and is_run(folder.parent) else folder


def _copy_of(parent: Path, run: Path) -> Path:
    return run / PARENTS / parent.relative_to(parent.anchor)


def _link_model(parent: Path, target: Path) -> bool:
    """Returns false if a whole model would have to be copied, as it would to another file system."""
    paths = files.shareable(parent) if is_run(parent) else list(parent.glob("[!.]*"))
    for path in [*paths, *_run_of(parent).glob(KEPT_BASE)]:  # a checkpoint's base is in its run
        for file in sorted(path.glob("*")) if path.is_dir() else [path]:
            link = target / file.relative_to(path.parent)
            link.parent.mkdir(parents=True, exist_ok=True)
            try:
                link.hardlink_to(file.resolve())
            except FileExistsError:
                pass
            except OSError:
                if file.name.startswith(("model", "pytorch_model")):
                    return False
                shutil.copy2(file, link)
    return True
