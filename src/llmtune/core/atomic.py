"""Changes files so that a kill, a full disk or a power cut cannot leave the change half done."""

import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from llmtune.errors import UsageError, first_line

# This folder is beside the target, so that a rename never crosses file systems. Its leftovers are useless.
SCRATCH = ".partial"
# No OSError comes from safetensors and tokenizers, which quote Rust's, or from torch's archive writer.
_WRITE_FAILED = re.compile(r"\(os error (\d+)\)|inline_container\.cc|PytorchStreamWriter|iostream error")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def saving(run: Path) -> Iterator[None]:
    """Turns a failure to write into a `UsageError`, and frees the space that the attempt took.

    Any other error passes as it is.
    """
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        if isinstance(error, OSError):
            code = error.errno
        elif quoted := _WRITE_FAILED.search(str(error)):
            code = int(quoted[1] or 0)  # torch does not say why
        else:
            raise
        may_be_full = code in _NO_ROOM or not code
        room = f", whose disk has {shutil.disk_usage(run).free / 1e9:.1f} GB free" if may_be_full else ""
        shutil.rmtree(run / SCRATCH, ignore_errors=True)
        raise UsageError(
            f"Cannot write to {run}{room}: {first_line(error)}\nEarlier checkpoints are intact. "
            f"{'Make room' if code in _NO_ROOM else 'Mend that'}, and run the same command again."
        ) from error


def staging(folder: Path, name: str) -> Path:
    """Returns the place to write what will be published in this folder as `name`."""
    (folder / SCRATCH).mkdir(parents=True, exist_ok=True)
    return folder / SCRATCH / name


def publish(staged: Path, target: Path) -> None:
    """Renames a file or folder to the target, once its data is on the disk."""
    for path in (*staged.rglob("*"), staged):
        _follow_umask(path)
        _flush(path)
    with replacing(target) if target.is_dir() else nullcontext():
        staged.replace(target)
        _flush(target.parent)


@contextmanager
def replacing(folder: Path) -> Iterator[None]:
    """Moves a folder out of the way, and deletes it only once the block has put another in its place."""
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", suffix=".old", dir=folder.parent) as scratch:
        old = folder.replace(Path(scratch, folder.name))
        try:
            yield
        finally:
            if not folder.exists():
                old.replace(folder)


def write(target: Path, content: str | bytes) -> None:
    staged = staging(target.parent, target.name)
    staged.write_bytes(content.encode() if isinstance(content, str) else content)
    publish(staged, target)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.replace(staging(path.parent, f"{path.name}.removed")))
    else:
        path.unlink()


def _follow_umask(path: Path) -> None:
    """safetensors writes through a private temporary file. A hard link keeps its original's mode."""
    status = path.lstat()
    if status.st_mode == stat.S_IFREG | 0o600 and status.st_nlink == 1:
        os.umask(mask := os.umask(0o077))
        with suppress(OSError):  # some file systems have no modes
            path.chmod(0o666 & ~mask)


def _flush(path: Path) -> None:
    if os.name == "posix":  # Windows flushes neither folders nor files that are open for reading
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
