"""Tells whether files still hold what they held. The hash guards against accidents, not against attackers."""

import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

_SECONDS_TO_SETTLE = 2  # a file that changes twice within a tick of its clock keeps its time
_SAMPLED = ("config.json", "*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
# Training changes nearly every number in a tensor, so evenly spaced samples show it.
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def of_files(files: Iterable[Path], cache: Path | None = None) -> list[str]:
    """With a `cache` folder, a file is read only the first time, and again once it has changed."""
    with ThreadPoolExecutor() as pool:  # a sharded checkpoint has many large files
        return list(pool.map(functools.partial(_remembered, cache) if cache else _of_file, files))


def changed(folder: Path, expected: Mapping[str, str], cache: Path | None = None) -> list[str]:
    """Names the files whose digest is not the expected one."""
    found = of_files((folder / name for name in expected), cache)
    return [name for name, digest in zip(expected, found, strict=True) if digest != expected[name]]


def of_text(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())


def while_writing(path: Path, write: Callable[[Any], object]) -> str:
    """Has `write` fill the file, and returns its digest. The file is then on the disk, and was never read."""
    with path.open("wb") as file:
        write(hashing := _Hashing(file))
        file.flush()
        os.fsync(file.fileno())
    return hashing.digest.hexdigest()


class _Hashing:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.digest = file, xxhash.xxh3_128()
        self.name, self.flush = file.name, file.flush

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        return self._file.write(data)


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _remembered(cache: Path, path: Path) -> str:
    status = path.stat()
    entry = cache / of_text(f"{path.resolve()} {status.st_ino} {status.st_size} {status.st_ctime_ns}")
    with suppress(OSError):
        if digest := entry.read_text():
            return digest
    is_settled, digest = time.time() - status.st_ctime > _SECONDS_TO_SETTLE, _of_file(path)
    if is_settled:
        with suppress(OSError):  # without a cache, the file is only read again
            cache.mkdir(parents=True, exist_ok=True)
            entry.write_text(digest)
    return digest


def samples(model: Path) -> Iterator[bytes]:
    """Yields pieces of a model's config and weights."""
    for path in (path for pattern in _SAMPLED for path in sorted(model.glob(pattern))):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                yield file.read(_SAMPLE_BYTES)
