"""Streams examples endlessly from data of any size, and tokenizes them as they are needed."""

import itertools
import logging
import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from llmtune.data.encoders.encoder import Encoder, encode_all
from llmtune.data.examples import Example, digest, from_row, to_row
from llmtune.data.images.scratch import Scratch
from llmtune.data.mixing import Supply
from llmtune.data.readers.records import Record
from llmtune.data.readers.sources import Source
from llmtune.data.report import Report
from llmtune.distributed.mesh import mesh
from llmtune.errors import UsageError

logger = logging.getLogger(__name__)

# A chunk is what one rank tokenizes at a time. Its size is fixed, so that no example depends on the ranks.
_CHUNK_RECORDS, _CHUNK_CHARACTERS = 256, 250_000
_MOST_CHUNKS = 64  # in a window, which bounds its memory when the records are long documents


class Position(NamedTuple):
    passes: int
    records: list[int]  # read from each source in this pass
    examples: int  # made in all passes
    cursors: list[list[int]] | None = None  # of a weighted stream's sources


class Window(NamedTuple):
    """A window holds the examples that are shuffled together."""

    start: Position
    examples: list[Example]
    images: set[Path]  # the scratch folders

    @property
    def end(self) -> int:
        return self.start.examples + len(self.examples)


class _Chunk(NamedTuple):
    source: int
    first_record: int
    records: list[Record]


@dataclass
class Stream:
    """Ranks divide the tokenizing, and each gets every example. A window draws evenly on the sources."""

    sources: Sequence[Source]
    encoder: Encoder
    window_records: int
    seed: int | None  # None keeps the order
    held_out: list[int]  # records at the start of each source
    skips_bad_records: bool
    scratch: Scratch | None = None  # if the model reads images

    def __post_init__(self) -> None:
        # These cover the first pass.
        self.reports = [
            Report(name=source.name, skips_bad_records=self.skips_bad_records) for source in self.sources
        ]
        self._open = deque[Window]()
        self._seek(Position(0, self.held_out, 0))
        for report, held_out in zip(self.reports, self.held_out, strict=True):
            if not (report.records or held_out):  # one may be held out whole
                report.require_examples()

    @property
    def supplies(self) -> list[Supply]:
        """Call this before the first step."""
        return [
            Supply(report.name, report.examples, report.targets or report.tokens, None)
            for report in self.reports
        ]

    @property
    def window(self) -> list[Example]:
        return self._open[0].examples

    def take(self, first: int, count: int) -> list[Example]:
        """Returns `count` examples from number `first` of the stream on. `first` must never go down."""
        while self._open[-1].end < first + count:
            self._open.append(next(self._coming))
        while self._open[0].end <= first:
            self._open.popleft()
        skipped = first - self._open[0].start.examples
        examples = itertools.chain.from_iterable(window.examples for window in self._open)
        return list(itertools.islice(examples, skipped, skipped + count))

    def first_pass(self) -> Iterator[Example]:
        windows = itertools.chain(self._open, self._coming)
        for window in itertools.takewhile(lambda window: not window.start.passes, windows):
            yield from window.examples

    def state(self) -> dict[str, Any]:
        return {"position": self._open[0].start, "digest": digest(self.window)}

    def restore(self, state: dict[str, Any]) -> None:
        """Goes back to a saved position. Earlier records are read again to skip them, but not tokenized."""
        if (position := Position(*state["position"])) != self._open[0].start:
            self._seek(position)
        if digest(self.window) != state["digest"]:
            raise UsageError("Cannot resume: --dataset no longer has the records that the run had reached.")

    def close(self) -> None:
        if self.scratch:
            self.scratch.close()

    def _seek(self, position: Position) -> None:
        self._coming = self._windows(position)
        self._open = deque([next(self._coming)])

    def _windows(self, at: Position) -> Iterator[Window]:
        while True:
            readers = [self._chunks(source, first) for source, first in enumerate(at.records)]
            while chunks := [chunk for reader in readers for chunk in self._share_of_window(reader)]:
                self._open_image_folder(at)
                encoded = self._encode(chunks, is_first_pass=not at.passes)
                window = self._window(at, list(itertools.chain(*encoded)), set())
                if window.examples:
                    yield window
                ends = {chunk.source: chunk.first_record + len(chunk.records) for chunk in chunks}
                read = [ends.get(source, first) for source, first in enumerate(at.records)]
                at = Position(at.passes, read, window.end)
            if not at.examples or at.records == self.held_out:
                self._refuse_empty(0)
            at = Position(at.passes + 1, self.held_out, at.examples)

    def _refuse_empty(self, source: int) -> NoReturn:
        if self.held_out[source] and not self.reports[source].records:
            raise UsageError(f"--val_size {sum(self.held_out)} holds out all of {self.sources[source].name}.")
        self.reports[source].require_examples()
        raise UsageError("--dataset has no records when it is read a second time.")

    def _open_image_folder(self, at: Position) -> None:
        if self.scratch and at.examples:
            self.scratch.add_folder()

    def _newest_image_folder(self) -> set[Path]:
        return set(self.scratch.folders[-1:] if self.scratch else ())

    def _window(self, at: Position, examples: list[Example], earlier_images: set[Path]) -> Window:
        """Call this once every rank has joined in the encoding, and so is done with closed windows."""
        if self.scratch:
            self.scratch.keep_only(earlier_images.union(*(window.images for window in self._open)))
        if self.seed is not None:
            random.Random(f"{self.seed} {at.examples}").shuffle(examples)
        return Window(at, examples, earlier_images | self._newest_image_folder())

    def _chunks(self, source: int, first: int) -> Iterator[_Chunk]:
        records = itertools.islice(self.sources[source].records(self.encoder.by_line), first, None)
        most_records = min(_CHUNK_RECORDS, self.window_records)
        chunk, characters = _Chunk(source, first, []), 0
        for record in records:
            chunk.records.append(record)
            characters += len(str(record.fields))
            if len(chunk.records) == most_records or characters >= _CHUNK_CHARACTERS:
                yield chunk
                chunk, characters = _Chunk(source, chunk.first_record + len(chunk.records), []), 0
        if chunk.records:
            yield chunk

    def _share_of_window(self, reader: Iterator[_Chunk]) -> Iterator[_Chunk]:
        records, sources = 0, len(self.sources)
        for chunk in itertools.islice(reader, max(_MOST_CHUNKS // sources, 1)):
            yield chunk
            if (records := records + len(chunk.records)) * sources >= self.window_records:
                return

    def _encode(self, chunks: list[_Chunk], is_first_pass: bool) -> list[list[Example]]:
        """Returns the examples of each chunk."""

        def encode(chunk: _Chunk) -> tuple[list[Example], Report]:
            report = self.reports[chunk.source].blank()
            encoded = encode_all(self.encoder, chunk.records, report)
            return [_as_if_cached(example, chunk.first_record) for example in encoded], report

        shares = mesh.gather(lambda: list(map(encode, chunks[mesh.rank :: mesh.size])))
        examples = []
        for index, chunk in enumerate(chunks):
            encoded, report = shares[index % len(shares)][index // len(shares)]
            examples.append(encoded)
            if is_first_pass:
                for warning in self.reports[chunk.source].absorb(report):
                    logger.warning("So far, %s", warning)
        return examples


def _as_if_cached(example: Example, first_record: int) -> Example:
    """Passes an example through JSON, so that a stage gets the same types from a stream as from the cache."""
    return from_row(to_row(example) | {"index": first_record + example.index})
