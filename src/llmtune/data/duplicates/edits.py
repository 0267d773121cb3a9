"""Tells a prompt that was retyped or added to from one that asks something else."""

from collections.abc import Iterator
from difflib import SequenceMatcher

from llmtune.data.examples import shared_length

_NEGATIONS = frozenset(
    {"not", "t", "cannot", "no", "never", "none", "neither", "nor", "without", "except", *"不没无非未别"}
)  # "t" is what ends "isn't"
_SHORTEST_RESPELLED = 5  # letters. One letter more or less makes a shorter word another word.


def asks_the_same(first: str, second: str, allows_synonyms: bool) -> bool:
    """Apart from typos, only one may have words that the other lacks. A synonym is any single word."""
    removes = adds = False
    for old, new in _differences(first.split(), second.split()):
        if _is_respelled("".join(old), "".join(new)):
            continue
        if len(old) == len(new) and all(map(_is_respelled, old, new)):
            continue
        if _NEGATIONS.intersection(old + new):
            return False
        longest_free = int(allows_synonyms)
        removes, adds = removes or len(old) > longest_free, adds or len(new) > longest_free
    return not (removes and adds)


def _differences(first: list[str], second: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    for _ in range(2):  # difflib is slow on a long passage, so what they share at each end goes first
        shared = shared_length(first, second)
        first, second = first[shared:][::-1], second[shared:][::-1]
    for tag, start, end, other_start, other_end in SequenceMatcher(None, first, second).get_opcodes():
        if tag != "equal":
            yield first[start:end], second[other_start:other_end]


def _is_respelled(first: str, second: str) -> bool:
    """A typo swaps two letters, or changes, adds or drops one of a long word. It spares the first letter."""
    start = shared_length(first, second)
    old, new = first[start:], second[start:]
    if not start or old == new:
        return old == new
    if old[1::-1] + old[2:] == new:
        return True
    is_long = max(len(first), len(second)) >= _SHORTEST_RESPELLED
    return is_long and (old[1:] in (new, new[1:]) or old == new[1:])
