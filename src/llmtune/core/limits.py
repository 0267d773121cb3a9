"""Limits the size and depth of parsed input, so that no file can exhaust the memory or the stack."""

from typing import Any

MOST_CHARACTERS = 16 * 2**20  # a tokenizer needs about a hundred times that in memory
MOST_DEPTH = 100
TOO_LONG = f"has more than {MOST_CHARACTERS:,} characters, which is the limit."
TOO_DEEP = f"nests lists and objects more than {MOST_DEPTH} deep, which is the limit."


def excess(root: Any) -> str | None:
    """Says which limit a value exceeds. It also ends on a cycle, which YAML's aliases can make."""
    level, size = [root], 0
    for _ in range(MOST_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, dict | list):
                below += value.values() if isinstance(value, dict) else value
                size += len(value)
            if size > MOST_CHARACTERS:
                return TOO_LONG
        if not (level := below):
            return None
    return TOO_DEEP
