"""Deletes a run. A name does not show who wrote a file, so this goes by what the run has recorded."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from llmtune.core import atomic
from llmtune.core import file_names as names
from llmtune.core.config.yaml_files import is_run, read_mapping
from llmtune.errors import UsageError
from llmtune.runs.store import files
from llmtune.runs.store.outcome import evaluations_of

_OF_A_BASE = (*files.MODEL, "*.safetensors", "pytorch_model*", "*.py")


def owned(run: Path) -> list[Path]:
    """Lists what is the run's. Each record comes after its files, so a deletion can be repeated."""
    paths = files.find(run, [names.LOCK])
    if not is_run(run):  # it failed before it wrote anything, and a README.md here is the user's
        return paths
    for name in evaluations_of(run):
        pair = (run / names.EVALUATIONS / f"{name}.{suffix}" for suffix in ("html", "json"))
        paths += filter(Path.exists, pair)
    checkpoints, unsaved = files.checkpoint_folders(run), _unsaved(run)
    for path in [*files.find(run, [names.REPLACED, names.CHILDREN]), *files.written(run)]:
        if path in checkpoints and not path.is_symlink():
            paths += _of_checkpoint(path)
        elif path.name == names.KEPT_BASE:
            paths += _of_base(path)
        elif path not in unsaved:
            paths.append(path)
    return paths


def foreign(run: Path, removed: Collection[Path]) -> list[Path]:
    """Lists what a deletion leaves. A folder that is left entirely stands for its files."""
    folders = _folders(run, removed)
    entries = {path for folder in folders for path in folder.iterdir() if path.name != atomic.SCRATCH}
    return sorted(entries - folders - {*removed})


def delete(run: Path) -> None:
    """Removes a run, and leaves any file that llmtune did not write."""
    paths = owned(run)
    for path in paths:
        atomic.remove(path)
    for scratch in run.glob(atomic.SCRATCH):
        shutil.rmtree(scratch)
    for folder in sorted(_folders(run, paths), reverse=True):
        with suppress(OSError):  # it is not empty
            folder.rmdir()


def _folders(run: Path, paths: Collection[Path]) -> set[Path]:
    return {run} | {folder for path in paths for folder in path.parents if folder.is_relative_to(run)}


def _unsaved(run: Path) -> list[Path]:
    """Lists the files that have the name of a model's, but are not of the model that the run saved."""
    model, record = files.find(run, files.MODEL), run / names.DIGESTS
    if record.exists() and (saved := read_mapping(record).get("files")):
        return [path for path in model if path.name not in saved]
    return [] if files.find(run, files.WEIGHTS) else [*model, run / "README.md"]


def _of_checkpoint(folder: Path) -> list[Path]:
    with suppress(UsageError, KeyError):  # without a record, nothing shows that it is the run's
        recorded = read_mapping(record := folder / names.CHECKPOINT_RECORD)["sizes"]
        inner = (path for path in folder.rglob("*") if path.relative_to(folder).as_posix() in recorded)
        return [*inner, record]
    return []


def _of_base(folder: Path) -> list[Path]:
    """A kept base has no tokenizer and no settings. Another run or a user's model has."""
    if folder.is_symlink() or files.find(folder, ["tokenizer_config.json", names.MANIFEST]):
        return []
    return list(dict.fromkeys(files.find(folder, _OF_A_BASE)))
