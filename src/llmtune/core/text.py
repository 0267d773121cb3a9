"""Formats text for a terminal."""

import re
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def printable(text: str) -> str:
    """Spells out the characters that a terminal would take as commands."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Lays out a table, with the first column on the left and the others on the right. Rows may be short."""
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    lines = ("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in rows)
    return "\n".join(line.rstrip() for line in lines)
