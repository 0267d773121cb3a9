"""Groups the records of a run's sources, and says which are duplicates and which leak."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy

from llmtune.data.duplicates.content import Content, content_of, is_prose, key_of
from llmtune.data.duplicates.near import NOTHING, Sketch, near_pairs, shingles, template_uses
from llmtune.data.readers.records import numbered
from llmtune.data.readers.sources import Source
from llmtune.result import Match

_EXCERPT = 80  # characters
_REPEATS = "were dropped by --deduplicate: they repeat an earlier record"
_LEAKS = "were dropped by --deduplicate: they match the evaluation data"


class Member(NamedTuple):
    """A member is a record that is like at least one other."""

    source: int  # the training sources come first
    record: int  # its index there
    where: str
    text: str
    key: int  # it shares this with its exact duplicates,
    group: int = 0  # this with its near duplicates too,
    cluster: int = 0  # and this also with the records that have its prompt


class _Prompt(NamedTuple):
    key: int
    system: int
    sketch: Sketch


def find_members(sources: Sequence[Source], by_line: bool, by_prompt: bool) -> list[Member]:
    """Compares the records of all the sources. Only with `by_prompt` does it compare their prompts alone."""
    records, sketches, prompts = list[Member](), dict[int, Sketch](), dict[int, _Prompt]()
    for number, source in enumerate(sources):
        for index, record in numbered(source.records(by_line)):
            if not (record.fields and record.opens and record.closes):  # or it is a piece of a long text
                continue
            content = content_of(record)
            text = " ".join(content.opening[:_EXCERPT].split())
            records.append(Member(number, index, record.where, text, key := content.key))
            if key not in sketches:
                sketches[key], prompt = _sketch(content)
                if by_prompt and content.prompt:
                    prompts[key] = _Prompt(content.prompt_key, key_of(content.system), prompt)

    keys = list(sketches)
    near = [(keys[first], keys[second]) for first, second in near_pairs(list(sketches.values()))]
    groups, clusters = _components(keys, near), _components(keys, [*near, *_pairs_by_prompt(prompts)])
    sizes = Counter(clusters[record.key] for record in records)
    return [
        record._replace(group=groups[record.key], cluster=clusters[record.key])
        for record in records
        if sizes[clusters[record.key]] > 1
    ]


def _sketch(content: Content) -> tuple[Sketch, Sketch]:
    """Returns the sketches of the record and of its prompt."""
    prompt, prompt_numbers = shingles(content.prompt, 0)
    exact = [content.system, prompt_numbers, *content.images, content.labels, *content.decisions()]
    completions = [NOTHING]
    for part, words in enumerate(content.completions, 1):
        hashes, numbers = shingles(words, part)
        exact.append(numbers if is_prose(words) else words)
        completions.append(hashes)
    return (
        Sketch(key_of(*exact), content.prompt, prompt, numpy.concatenate(completions)),
        Sketch(key_of(prompt_numbers, *content.images), content.prompt, prompt),
    )


def _pairs_by_prompt(prompts: dict[int, _Prompt]) -> Iterator[tuple[int, int]]:
    """Yields the keys of records with one prompt. A system prompt that many share is no part of that."""
    system_uses, by_prompt = Counter(prompt.system for prompt in prompts.values()), defaultdict(list)
    for key, prompt in prompts.items():
        is_shared = system_uses[prompt.system] > template_uses(len(prompts)) or prompt.system == key_of("")
        by_prompt[prompt.key, 0 if is_shared else prompt.system].append(key)
    sketches, firsts = [], []
    for (_, system), (first, *others) in by_prompt.items():
        if len(others) < most_completions(len(prompts)):
            yield from ((first, other) for other in others)
            sketches.append(prompts[first].sketch._replace(exact=prompts[first].sketch.exact ^ system))
            firsts.append(first)
    yield from ((firsts[first], firsts[second]) for first, second in near_pairs(sketches))


def most_completions(records: int) -> int:
    """A prompt with more completions than this, such as "Write a poem", does not identify a record."""
    return min(max(records // 10, 4), 64)


def _components(keys: list[int], pairs: Iterable[tuple[int, int]]) -> dict[int, int]:
    from scipy.cluster.hierarchy import DisjointSet  # which takes long to import

    components = DisjointSet(keys)
    for pair in pairs:
        components.merge(*pair)
    return {key: components[key] for key in keys}


@dataclass(frozen=True)
class Matches:
    members: list[Member]
    training_sources: int

    @property
    def training(self) -> list[Member]:
        return [member for member in self.members if member.source < self.training_sources]

    def dropped(self) -> list[dict[int, str]]:
        """Says why `--deduplicate` drops each record that it does, by training source and index."""
        evaluated = {member.cluster for member in self.members if member.source >= self.training_sources}
        reasons, seen = [dict[int, str]() for _ in range(self.training_sources)], set()
        for member in self.training:
            if member.cluster in evaluated or member.group in seen:
                reasons[member.source][member.record] = _LEAKS if member.cluster in evaluated else _REPEATS
            seen.add(member.group)
        return reasons

    def remaining(self) -> list[Member]:
        dropped = self.dropped()
        return [member for member in self.training if member.record not in dropped[member.source]]


def match(members: Iterable[Member], others: Collection[Member]) -> list[Match]:
    """Pairs each member with the first of the others that is most like it, unless that is itself."""
    firsts: dict[tuple[str, int], Member] = {}
    for other in others:
        for likeness in _likenesses(other):
            firsts.setdefault(likeness, other)
    matches = []
    for member in members:
        for kind, key in _likenesses(member):
            if (other := firsts.get((kind, key), member)) is not member:
                matches.append(Match(member.where, other.where, kind, member.text))
                break
    return matches


def _likenesses(member: Member) -> list[tuple[str, int]]:
    return [("same", member.key), ("near", member.group), ("prompt", member.cluster)]
