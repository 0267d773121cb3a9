"""Deletes a run. A name does not show who wrote a file, so this goes by what the run has recorded."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from llmtune.core import atomic
from llmtune.core import file_names as names
from llmtune.core.config.yaml_files import is_run, read_mapping, read_settings
from llmtune.errors import UsageError
from llmtune.runs.store import files
from llmtune.runs.store.outcome import evaluations_of

_OF_AN_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_OF_A_WHOLE_MODEL = ("config.json", "model*")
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
            paths += _of_base(run)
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
    """Lists the files that a final save could have written, but that this run's did not."""
    model, record = files.find(run, files.MODEL), run / names.DIGESTS
    plot = [] if read_settings(run / names.MANIFEST).get("plot_loss") else [run / names.PLOT]
    if record.exists() and (saved := read_mapping(record).get("files")):
        return [*plot, *(path for path in model if path.name not in saved)]
    if (run / names.TRAINER_STATE).exists():  # it has saved, but has no list of the files
        return [*plot, *files.find(run, _OF_A_WHOLE_MODEL if _has_adapter(run) else _OF_AN_ADAPTER)]
    return [run / names.PLOT, run / "README.md", *model]


def _has_adapter(run: Path) -> bool:
    return read_settings(run / names.MANIFEST).get("finetuning_type") not in ("full", "freeze")


def _of_checkpoint(folder: Path) -> list[Path]:
    with suppress(UsageError, KeyError):  # without a record, nothing shows that it is the run's
        recorded = read_mapping(record := folder / names.CHECKPOINT_RECORD)["sizes"]
        inner = (path for path in folder.rglob("*") if path.relative_to(folder).as_posix() in recorded)
        return [*inner, record]
    return []


def _of_base(run: Path) -> list[Path]:
    """A kept base has no tokenizer and no settings, and any adapter that the run has saved names it."""
    folder = run / names.KEPT_BASE
    if folder.is_symlink() or files.find(folder, ["tokenizer_config.json", names.MANIFEST]):
        return []
    configs = files.find(run, ["adapter_config.json", "checkpoint-*/adapter_config.json"])
    bases = {Path(read_mapping(config).get("base_model_name_or_path") or "").name for config in configs}
    if not _has_adapter(run) or (bases and names.KEPT_BASE not in bases):
        return []
    return list(dict.fromkeys(files.find(folder, _OF_A_BASE)))
