"""Tells whether files still hold what they held. The hash guards against accidents, not against attackers."""

import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash


def of_files(files: Iterable[Path]) -> list[str]:
    with ThreadPoolExecutor() as pool:  # a sharded checkpoint has many large files
        return list(pool.map(_of_file, files))


def changed(folder: Path, expected: Mapping[str, str]) -> list[str]:
    """Names the files whose digest is not the expected one."""
    found = of_files(folder / name for name in expected)
    return [name for name, digest in zip(expected, found, strict=True) if digest != expected[name]]


def of_text(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
