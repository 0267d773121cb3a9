"""Streams several sets in the shares that their weights give. A set that ends starts again."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from llmtune.core.text import counted
from llmtune.data.examples import Example
from llmtune.data.mixing import Supply
from llmtune.data.stream import Position, Stream, Window
from llmtune.distributed.mesh import mesh

logger = logging.getLogger(__name__)

_MOST_TOKENS = 4_000_000  # in a window


class Cursor(NamedTuple):
    """A cursor says where one set has got to."""

    record: int  # the first of the chunk in use
    used: int = 0  # of that chunk's examples
    passes: int = 0
    examples: int = 0  # in all passes
    tokens: int = 0


@dataclass
class WeightedStream(Stream):
    """The set that is furthest behind its share gives the next example, so no random state is needed."""

    weights: Sequence[float] = field(kw_only=True)
    by_tokens: bool = field(kw_only=True)

    @property
    def supplies(self) -> list[Supply]:
        return [
            Supply(report.name, cursor.examples, cursor.tokens, report.examples if cursor.passes else None)
            for report, cursor in zip(self.reports, self._cursors, strict=True)
        ]

    def _windows(self, at: Position) -> Iterator[Window]:
        self._cursors = [Cursor(*cursor) for cursor in at.cursors or ()] or list(map(Cursor, self.held_out))
        self._image_folders: dict[int, set[Path]] = {}  # of each set's examples that are tokenized already
        feeds = list(map(self._feed, range(len(self.sources))))
        while True:
            self._open_image_folder(at)
            folders, examples, tokens = set().union(*self._image_folders.values()), list[Example](), 0
            while len(examples) < max(self.window_records, len(feeds)) and tokens < _MOST_TOKENS:
                examples.append(next(feeds[min(range(len(feeds)), key=self._progress)]))
                tokens += examples[-1].tokens
            mesh.barrier()  # a short window may have needed no tokenizing
            yield self._window(at, examples, folders)
            passes = min(cursor.passes for cursor in self._cursors)
            at = Position(passes, [], at.examples + len(examples), list(map(list, self._cursors)))

    def _progress(self, source: int) -> float:
        cursor = self._cursors[source]
        return (cursor.tokens if self.by_tokens else cursor.examples) / self.weights[source]

    def _feed(self, source: int) -> Iterator[Example]:
        """Yields a set's examples without end, and moves its cursor."""
        cursor, start = self._cursors[source], self.held_out[source]
        while True:
            reader, began = self._chunks(source, cursor.record), cursor
            while chunks := list(itertools.islice(reader, mesh.size)):
                encoded = self._encode(chunks, is_first_pass=not cursor.passes)
                self._image_folders[source] = self._newest_image_folder()
                for chunk, examples in zip(chunks, encoded, strict=True):
                    skipped = began.used if chunk.first_record == began.record else 0
                    for used, example in enumerate(examples[skipped:], skipped + 1):
                        totals = cursor.examples + 1, cursor.tokens + example.trained_length
                        cursor = Cursor(chunk.first_record, used, cursor.passes, *totals)
                        self._cursors[source] = cursor
                        yield example
            if cursor == began and not began.used:
                self._refuse_empty(source)
            cursor = cursor._replace(record=start, used=0, passes=cursor.passes + 1)
            if cursor.passes.bit_count() == 1 and self._open:  # the run's summary covers the first window
                name, passes = self.sources[source].name, counted(cursor.passes, "time")
                logger.info("%s has been read to its end %s, and starts again.", name, passes)
