"""Formats text for a terminal or a file."""

import io
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def printable(text: str) -> str:
    """Spells out the characters that a terminal would take as commands."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def as_line(value: Any, default: Callable[[Any], str] | None = None) -> str:
    """Returns a JSON line. It escapes only the characters that some readers take as the end of a line."""
    return json.dumps(value, ensure_ascii=False, default=default).translate(
        {end: f"\\u{end:04x}" for end in (0x85, 0x2028, 0x2029)}
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Puts the first column on the left and the others on the right. Rows may be short, and never wrap."""
    grid = Table.grid(Column(), *(Column(justify="right") for _ in header[1:]), padding=(0, 2))
    for row in (header, *rows):
        grid.add_row(*map(printable, row))
    output = io.StringIO()
    Console(
        file=output, width=10**6, markup=False, emoji=False, color_system=None, force_jupyter=False
    ).print(grid)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
