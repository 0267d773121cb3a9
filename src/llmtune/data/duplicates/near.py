"""Groups near duplicates. MinHash proposes pairs, and each pair is then compared exactly.

A shingle is three words in a row. One that many records have belongs to a template, and is no evidence that
two records are alike. Leaving those out of the signatures also bounds the pairs for each record, so the
time is linear.
"""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from llmtune.core import collector
from llmtune.data.duplicates.content import Memo, key_of
from llmtune.data.duplicates.edits import asks_the_same

SIMILARITY = 0.7  # the share of their shingles that near duplicates have in common
_BANDS, _ROWS = 16, 4  # these propose 99% of the pairs that are so similar
_FEWEST_USES, _MOST_USES = 4, 20
_LABEL_SHARE = 0.001  # of the records
_LONG_COMPLETION = 30  # shingles. Two different questions do not get so many in common by chance.
_NUMBER = re.compile(
    r".*\d.*|[-*/^%&]|!=|[〇零一二两三四五六七八九十百千万亿半]|zero|one|two|three|four|five|six|seven|eight|nine|ten"
    r"|eleven|twelve|first|second|third|(four|fif|six|seven|eigh|nin|ten|eleven|twelf)th"
    r"|(thir|four|for|fif|six|seven|eigh|nine|twen)(teen|ty|teenth|tieth)"
    r"|(dozen|hundred|thousand|(m|b|tr)illion)(th)?s?|half|quarter|twice|thrice|double|triple"
)
_SYMBOL_CATEGORIES = ("Sm", "Sc")  # of mathematics and currencies
_ODD_FACTORS = numpy.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D], numpy.uint32)

Hashes = NDArray[numpy.uint32]
NOTHING: Hashes = numpy.empty(0, numpy.uint32)


class Sketch(NamedTuple):
    exact: int  # a hash of all that must not differ, such as numbers and labels
    prompt_words: str
    prompt: Hashes  # of its shingles
    completion: Hashes = NOTHING

    def distinct(self) -> Hashes:
        """Sorts, because `numpy.unique` takes several times as long on so few."""
        (hashes := numpy.concatenate([self.prompt, self.completion])).sort()
        return numpy.concatenate([hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]]])


def template_uses(records: int) -> int:
    """Returns how many of the records may share a text before it counts as a template."""
    return min(max(records // 10, _FEWEST_USES), _MOST_USES)


def shingles(words: str, part: int) -> tuple[Hashes, str]:
    """Hashes a text's shingles, differently for each part of a record. Also returns a key of its numbers."""
    if not words:
        return NOTHING, ""
    hashes = numpy.array([0, 0, *map(_HASHES.__getitem__, words.split(" ")), 0, 0], numpy.uint32)
    triples = numpy.convolve(hashes, _ODD_FACTORS, "valid") ^ part
    return triples.astype(numpy.uint32, copy=False), str(hashes[hashes & 1 == 1].tolist())


def _hash(word: str) -> int:
    """The lowest bit marks a number or an operator."""
    is_symbol = unicodedata.category(word[0]) in _SYMBOL_CATEGORIES
    return key_of(word) & 0xFFFFFFFE | bool(is_symbol or _NUMBER.fullmatch(word))


_HASHES = Memo(_hash)


def near_pairs(sketches: Sequence[Sketch]) -> Iterator[tuple[int, int]]:
    """Yields the indices of each two sketches that are near duplicates."""
    from datasketch import MinHash  # which takes long to import

    repeated, uses = _repeated_shingles(sketches)
    if not len(repeated):
        return
    most_uses = template_uses(len(sketches))
    template = set(repeated[uses > most_uses].tolist())
    frequent = set(repeated[uses > max(most_uses, _LABEL_SHARE * len(sketches))].tolist())

    minhash, signatures = MinHash(_BANDS * _ROWS, hashfunc=int), dict[int, bytes]()
    for number, sketch in enumerate(sketches):
        distinct = sketch.distinct()
        positions = repeated.searchsorted(distinct).clip(max=len(repeated) - 1)
        counts = numpy.where(repeated[positions] == distinct, uses[positions], 1)
        rare = distinct[counts <= most_uses]
        if not len(rare) or numpy.count_nonzero(counts == 1) > (1 - SIMILARITY) * len(rare):
            continue  # as most do, it has too much that no other record has
        minhash.clear()
        minhash.update_batch((rare ^ (sketch.exact & 0xFFFFFFFF)).tolist())
        signatures[number] = minhash.digest().tobytes()
    for first, second in _sharing_a_band(signatures):
        if _are_near(sketches[first], sketches[second], template, frequent):
            yield first, second


@collector.paused()
def _sharing_a_band(signatures: dict[int, bytes]) -> list[tuple[int, int]]:
    """Holds one band at a time. datasketch's index holds them all, and is several times slower."""
    pairs, width = set[tuple[int, int]](), len(next(iter(signatures.values()), b"")) // _BANDS
    for band in range(_BANDS):
        buckets = defaultdict[bytes, list[int]](list)
        for number, signature in signatures.items():
            buckets[signature[band * width : (band + 1) * width]].append(number)
        for bucket in buckets.values():
            pairs.update(itertools.combinations(bucket, 2))
    return sorted(pairs)


def _repeated_shingles(sketches: Sequence[Sketch]) -> tuple[Hashes, NDArray[numpy.int64]]:
    """Returns the shingles that several sketches have, and how many do. To save memory, it sorts in place."""
    buffer = bytearray()
    for sketch in sketches:
        buffer += sketch.distinct().tobytes()
    (hashes := numpy.frombuffer(buffer, numpy.uint32)).sort()
    repeated, repeats = numpy.unique(hashes[1:][hashes[1:] == hashes[:-1]], return_counts=True)
    return repeated, repeats + 1


def _are_near(first: Sketch, second: Sketch, template: set[int], frequent: set[int]) -> bool:
    def is_similar(one: set[int], other: set[int]) -> bool:
        shared, different = len((one & other) - template), len((one ^ other) - frequent)
        # Where each has frequent words that the other lacks, those are labels or instructions.
        has_labels = (one - other) & frequent and (other - one) & frequent
        return not has_labels and shared >= SIMILARITY * (shared + different)

    prompts = set(first.prompt.tolist()), set(second.prompt.tolist())
    completions = set(first.completion.tolist()), set(second.completion.tolist())
    is_confirmed = len((completions[0] & completions[1]) - template) >= _LONG_COMPLETION
    return (
        first.exact == second.exact
        and is_similar(*completions)
        and is_similar(prompts[0] | completions[0], prompts[1] | completions[1])
        # Two questions about one long passage are different records, however much they share.
        and asks_the_same(first.prompt_words, second.prompt_words, allows_synonyms=is_confirmed)
    )
