"""Reads plain text in pieces, because a tokenizer needs about a hundred times a text's size in memory."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from llmtune.data.readers.records import Record, bounded_lines, make_record

PIECE_CHARACTERS, _LONGEST_PIECE, _STREAMED_CHARACTERS = 200_000, 1_000_000, 100_000
# Tokenizers split at these places anyway: the start of a line, or failing that of a word or a paragraph.
_CUTS = (re.compile(r"(?<=\S\n)(?=\w)"), re.compile(r"(?<=\S)(?= \S)"), re.compile(r"(?<=\n)(?=\S)"))


def read_lines(file: TextIO, name: str) -> Iterator[Record]:
    for number, line in enumerate(bounded_lines(file, name), 1):
        if line.strip():
            yield make_record(f"{name}, line {number}", {"text": line.removesuffix("\n")})


def read_document(file: TextIO, name: str, streaming: bool) -> Iterator[Record]:
    """Yields the pieces of one document. In a stream each is a record, so that a run can resume at it."""
    pieces: Iterator[str]
    if streaming:
        pieces = iter(lambda: file.read(_STREAMED_CHARACTERS) + file.readline(_STREAMED_CHARACTERS), "")
    else:
        pieces = in_pieces(bounded_lines(file, name))
    for number, (text, following) in enumerate(itertools.pairwise(itertools.chain(pieces, [""])), 1):
        fields, where, opens = {"text": text}, f"{name}, piece {number}" if streaming else name, number == 1
        yield Record(where, fields, fields, opens=opens, closes=not following, is_counted=opens or streaming)


def in_pieces(parts: Iterable[str]) -> Iterator[str]:
    """Cuts the joined parts into pieces that can be tokenized apart. The cuts do not depend on the parts."""
    pending, size = [], 0
    for part in parts:
        pending.append(part)
        if (size := size + len(part)) > _LONGEST_PIECE:
            text, start = "".join(pending), 0
            while len(text) - start > _LONGEST_PIECE:
                cuts = (
                    pattern.search(text, start + PIECE_CHARACTERS, start + _LONGEST_PIECE)
                    for pattern in _CUTS
                )
                end = next((cut.start() for cut in cuts if cut), start + _LONGEST_PIECE)
                yield text[start:end]
                start = end
            pending, size = [text[start:]], len(text) - start
    text = "".join(pending)
    while cut := _CUTS[0].search(text, PIECE_CHARACTERS):
        yield text[: cut.start()]
        text = text[cut.start() :]
    yield text
