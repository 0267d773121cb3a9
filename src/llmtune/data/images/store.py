"""Finds images again by their keys, so that an example need not hold its images."""

import base64
import hashlib
import json
import os
import secrets
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from llmtune.data.images import decoding
from llmtune.data.images.ids import KEY_BITS
from llmtune.data.images.scratch import Scratch
from llmtune.errors import UsageError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

_SECONDS_TO_WAIT, _LONGEST_PATH = 30, 1024
_TOO_LONG = f"has more than {decoding.MOST_BYTES // 10**6} MB, which is the limit."


class ImageStore:
    """It is a folder in the data cache. For each key, it lists the files that have that content.

    An image that is not a file already, such as a cell of a Parquet file, gets a file there. While a run
    streams, both go into a scratch area instead.
    """

    def __init__(self, folder: Path, fetches_urls: bool = False) -> None:
        self._folder, self.fetches_urls = folder.absolute(), fetches_urls
        self._scratch: Scratch | None = None

    @property
    def folders(self) -> list[Path]:
        """Lists where images are looked for. New ones go into the last folder."""
        return [self._folder, *(self._scratch.folders if self._scratch else [])]

    def open_scratch(self) -> Scratch:
        """Every rank must call this together."""
        self._scratch = Scratch(self._folder)
        return self._scratch

    def file_for(self, image: Any, folder: Path) -> Path:
        """Returns the file of an image, however a record gives it. A relative path starts at `folder`."""
        if isinstance(found := _locate(image, folder), str):
            return self._written(_digest(found.encode()), lambda: self._fetch(found))
        return self._keep(found) if isinstance(found, bytes) else found

    def add(self, file: Path) -> tuple[int, "Image"]:
        """Checks an image by decoding it, and returns its key with it."""
        content, stamp = self._read(file), _stamp(file)
        image, key = decoding.decode(content, self._name(file)), _key(content)
        entry = _entry(self.folders[-1], key)
        if (known := _files_in(entry)).get(str(file)) != stamp or not _are_unchanged(known):
            unchanged = {name: before for name, before in known.items() if _stamp(Path(name)) == before}
            self._write(entry, json.dumps(unchanged | {str(file): stamp}).encode())
        return key, image

    def open(self, key: int) -> "Image":
        files = [Path(name) for folder in self.folders for name in _files_in(_entry(folder, key))]
        for file in filter(Path.is_file, files):
            if _key(content := self._read(file)) == key:
                return decoding.decode(content, self._name(file))
        raise UsageError(
            f"The image {files[0] if files else f'with the key {key:x}'} has changed or gone since the data "
            "was read. Put it back, and run the command again."
        )

    def is_unchanged(self, key: int, since: float) -> bool:
        """Tells whether every file that had this content at that Unix time still has it."""
        known = _files_in(entry := _entry(self._folder, key))
        return bool(known) and entry.stat().st_mtime <= since and _are_unchanged(known)

    def _name(self, file: Path) -> str:
        return "the image" if file.is_relative_to(self._folder) else f"the image {file}"

    def _read(self, file: Path) -> bytes:
        try:
            if not file.is_file():
                raise UsageError(
                    f"there is no image {file}. A relative path starts at its data file's folder."
                )
            if file.stat().st_size > decoding.MOST_BYTES:
                raise UsageError(f"{self._name(file)} {_TOO_LONG}")
            return file.read_bytes()
        except OSError as error:
            raise UsageError(f"cannot read {self._name(file)}: {error.strerror}.") from None

    def _fetch(self, url: str) -> bytes:
        if not self.fetches_urls:
            raise UsageError(
                f"the image {url:.200} is a URL. Add --fetch_image_urls to download such images."
            )
        try:
            with urllib.request.urlopen(url, timeout=_SECONDS_TO_WAIT) as response:
                content = response.read(decoding.MOST_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise UsageError(f"cannot download the image {url:.200}: {first_line(error)}.") from None
        if len(content) > decoding.MOST_BYTES:
            raise UsageError(f"the image {url:.200} {_TOO_LONG}")
        decoding.decode(content, f"the image {url:.200}")  # so that an error page is not kept
        return content

    def _keep(self, content: bytes) -> Path:
        return self._written(_digest(content), lambda: content)

    def _written(self, name: str, content: Callable[[], bytes]) -> Path:
        if not (file := self.folders[-1] / name[:2] / name).is_file():
            self._write(file, content())
        return file

    def _write(self, file: Path, content: bytes) -> None:
        """Several processes may write one file at once, so each has a scratch file of its own."""
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            (scratch := file.with_name(secrets.token_hex())).write_bytes(content)
            scratch.replace(file)
        except OSError as error:
            raise UsageError(f"cannot write the data cache: {error}. Set --cache_dir.") from None


def image_digest(image: Any, folder: Path) -> str:
    """Identifies an image by its content. One that is a URL, or cannot be read, goes by its name."""
    with suppress(UsageError, OSError, ValueError):
        if isinstance(found := _locate(image, folder), bytes):
            return _digest(found)
        if isinstance(found, Path) and found.is_file():
            with found.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return str(image)


def _locate(image: Any, folder: Path) -> bytes | Path | str:
    """Returns an image's content, its file or its URL."""
    if isinstance(image, dict):  # as the datasets library or OpenAI's API has it
        image = next((image[key] for key in ("bytes", "path", "url") if image.get(key)), image)
    if isinstance(image, os.PathLike):
        image = os.fspath(image)
    if hasattr(image, "getexif"):  # one of Pillow's, which a run on text must not import
        return decoding.as_png(decoding.in_rgb(image, "the image"))
    if isinstance(image, bytes):
        return image
    if not isinstance(image, str):
        raise UsageError(f"an image must be a path, a URL, bytes or a PIL image, not {image!r:.60}.")
    if (scheme := image[:8].lower()).startswith(("http://", "https://")):
        return image
    if scheme.startswith("data:"):
        try:
            return base64.b64decode(image.partition(",")[2])
        except ValueError as error:
            raise UsageError(f"the data: URL of an image is not valid base64: {error}.") from None
    if len(image) > _LONGEST_PATH:
        raise UsageError("an image is too long for a path. Base64 needs data:image/png;base64, before it.")
    if scheme.startswith("file://"):
        image = urllib.request.url2pathname(urlsplit(image).path)
    return (folder / image.strip()).absolute()


def _entry(folder: Path, key: int) -> Path:
    return folder / f"{key % 256:02x}" / f"{key:x}.json"


def _files_in(entry: Path) -> dict[str, list[int]]:
    return json.loads(entry.read_bytes()) if entry.is_file() else {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _key(content: bytes) -> int:
    return int(_digest(content)[: KEY_BITS // 4], 16)


def _stamp(file: Path) -> list[int]:
    return [(status := file.stat()).st_size, status.st_mtime_ns] if file.is_file() else []


def _are_unchanged(files: dict[str, list[int]]) -> bool:
    return all(_stamp(Path(name)) == stamp for name, stamp in files.items())
