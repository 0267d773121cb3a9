"""Writes an export's folder, which appears whole or not at all."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from llmtune.core import atomic
from llmtune.core.config.yaml_files import read_mapping
from llmtune.core.file_names import CHILDREN, EXPORT_RECORD
from llmtune.errors import UsageError, first_line
from llmtune.runs.store import parents


def refuse_to_replace(target: Path, overwrite: bool) -> None:
    if target.is_file():
        raise UsageError(f"--export_dir {target} is a file.")
    if target.is_mount() or target.resolve() == Path.cwd():
        raise UsageError(
            f"--export_dir {target} is a mount point or the working folder, which an export cannot take the "
            "place of. Name a folder inside it."
        )
    present = {path.name for path in target.glob("*")} - {CHILDREN}
    ours = set(read_mapping(target / EXPORT_RECORD)["files"]) if EXPORT_RECORD in present else set()
    if foreign := sorted(present - ours):
        raise UsageError(f"{target} holds {foreign[0]}, which is no export's. Choose another --export_dir.")
    if present and not overwrite:
        raise UsageError(
            f"{target} holds an export. Choose another --export_dir, or add --overwrite_export_dir."
        )
    parents.refuse_to_orphan(target)


def write_record(
    folder: Path, difference: str, base_revision: str | None, columns: dict[str, str], images: dict[str, int]
) -> list[str]:
    files = sorted([EXPORT_RECORD, *(path.name for path in folder.iterdir())])
    record = {"files": files, "difference": difference, "base_revision": base_revision, "columns": columns}
    (folder / EXPORT_RECORD).write_text(json.dumps({**record, "images": images}, indent=2) + "\n")
    return files


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a folder that replaces the target if the block succeeds."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=f".{target.name}.", suffix=".partial", dir=target.parent
        ) as scratch:
            (new := Path(scratch, "new")).mkdir()
            yield new
            atomic.publish(new, target)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Cannot write {target}: {first_line(error)}") from None
