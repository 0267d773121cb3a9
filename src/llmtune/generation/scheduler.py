"""Decides which completions are in the KV cache, and which of its pages each one has."""

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llmtune.data.batches import Span, one_span
from llmtune.generation.sampling import PartialCompletion
from llmtune.models.kernels.adaptive_rope import AdaptiveRope

SPARE_PAGE = 0  # is never lent, so that padding can refer to it
_READ_AHEAD = 0.25  # of a batch, because reading prompts is a pass of its own
_HEADROOM = 1 / 8  # of its limit, by which every completion must have room to grow before another starts

Move = Callable[[int, int], object]  # hears that a completion goes from one index to another


def capacity_for(batch_size: int, samples: int) -> int:
    """Counts the completions that may be in the cache. When one ends, a prompt's `samples` must fit."""
    return batch_size + max(int(_READ_AHEAD * batch_size), min(samples, batch_size) - 1)


class PagePool:
    """Lends pages 1 to `count`. A full page is shared by all sequences that are alike up to its end."""

    def __init__(self, count: int, page_size: int, span: Span) -> None:
        self.count, self.page_size, self._span = count, page_size, span
        self.free = list(range(count, SPARE_PAGE, -1))
        self.highest = SPARE_PAGE  # of all that have been lent
        self._holders = Counter[int]()
        self._by_content: dict[tuple[int, ...], int] = {}  # by the page before it, its span and its tokens
        self._contents: dict[int, tuple[int, ...]] = {}

    def find(self, tokens: list[int]) -> list[int]:
        """Returns the pages that already hold the start of these tokens."""
        pages = list[int]()
        while page := self._by_content.get(self._content(pages, tokens)):
            pages.append(page)
        return pages

    def allocate(self, tokens: list[int]) -> tuple[list[int], int]:
        """Returns pages for the tokens, and how many of those tokens they hold already."""
        pages = self.find(tokens)
        self._holders.update(pages)
        stored = len(pages) * self.page_size
        for start in range(stored, len(tokens), self.page_size):
            page, content = self.take(), self._content(pages, tokens)
            if start + self.page_size <= len(tokens):
                self._by_content[content], self._contents[page] = page, content
            pages.append(page)
        return pages, stored

    def take(self) -> int:
        page = self.free.pop()
        self._holders[page], self.highest = 1, max(self.highest, page)
        return page

    def release(self, pages: list[int]) -> None:
        self._holders.subtract(pages)
        for page in pages:
            if not self._holders[page]:
                self.free.append(page)
                self._by_content.pop(self._contents.pop(page, ()), None)

    def _content(self, earlier: list[int], tokens: list[int]) -> tuple[int, ...]:
        start = len(earlier) * self.page_size
        before = earlier[-1] if earlier else SPARE_PAGE
        return (before, self._span(len(tokens)), *tokens[start : start + self.page_size])


@dataclass
class CacheEntry:
    completion: PartialCompletion
    pages: list[int]
    shared: int  # its first tokens, which another completion has stored


class Scheduler:
    """Keeps completions in at most `max_pages`, or in as many as the longest needs by itself.

    A step advances the first `batch_size` of `entries`. The others have had their prompts read, and one
    takes over as soon as a completion ends. When the pages run out, the shortest completion goes back to
    wait. It keeps its tokens, which are read again with its prompt.
    """

    def __init__(
        self,
        completions: Sequence[PartialCompletion],
        batch_size: int,
        page_size: int,
        max_pages: float,
        rope: AdaptiveRope | None = None,
    ) -> None:
        # Prompts of similar length make even steps, and among those, neighbours share the longest prefixes.
        ordered = sorted(completions, key=lambda waiting: (-len(waiting.prompt).bit_length(), waiting.prompt))
        groups = itertools.groupby(ordered, lambda waiting: waiting.prompt)
        self.waiting, self.entries = deque(list(group) for _, group in groups), list[CacheEntry]()
        self.batch_size, self.page_size = min(batch_size, len(completions)), page_size
        self.capacity = min(capacity_for(batch_size, max(map(len, self.waiting))), len(completions))
        needs = heapq.nlargest(self.capacity, (self._pages(waiting, share=1) for waiting in completions))
        self.most_pages = needs[0]  # of one completion
        count, self._rope = max(int(min(sum(needs), max_pages)), self.most_pages), rope
        self.pool = PagePool(count, page_size, rope.span if rope else one_span)

    def admit(self) -> list[list[int]]:
        """Gives pages to waiting completions. Returns their indices, in groups that have the same tokens."""
        entries, groups = self.entries, list[list[int]]()
        if len(entries) >= self.batch_size or not self.waiting:
            return groups
        promised = sum(map(self._headroom, entries))
        while self.waiting:
            group, first = self.waiting[0], len(entries)
            tokens = group[0].prompt + group[0].ids
            full_pages = len(tokens) // self.page_size
            room = len(self.pool.free) - promised - (full_pages - len(self.pool.find(tokens)))
            needs = (self._pages(waiting, _HEADROOM) - full_pages for waiting in group)
            count = min(sum(need <= room for need in itertools.accumulate(needs)), self.capacity - first)
            # A prompt is read once for all its samples, unless those that fit now would double the batch.
            if count < min(len(group), first):
                break
            entries += [CacheEntry(waiting, *self.pool.allocate(tokens)) for waiting in group[:count]]
            promised += sum(map(self._headroom, entries[first:]))
            groups.append(list(range(first, len(entries))))
            del group[:count]
            if not group:
                self.waiting.popleft()
        return groups

    def next_step(self, move: Move) -> list[CacheEntry]:
        """Returns the completions that go on, each with a page for its latest token."""
        while True:
            running = self.entries[: self.batch_size]
            full = [entry for entry in running if entry.completion.length > len(entry.pages) * self.page_size]
            if len(full) <= len(self.pool.free):
                break
            lengths = [len(entry.completion.ids) for entry in self.entries]
            self.waiting.appendleft([self._remove(lengths.index(min(lengths)), move)])
        for entry in full:
            entry.pages.append(self.pool.take())
        return running

    def release_finished(self, move: Move) -> None:
        """Also sends back to wait those whose keys must be computed again."""
        for index in reversed(range(len(self.entries))):
            if not (completion := self.entries[index].completion).is_open:
                self._remove(index, move)
            elif self._rope and self._rope.outdates_keys(completion.length):
                self.waiting.appendleft([self._remove(index, move)])

    def _remove(self, index: int, move: Move) -> PartialCompletion:
        """Gives the index to the last entry, so that a step never passes over gaps."""
        entry, last = self.entries[index], self.entries.pop()
        self.pool.release(entry.pages)
        if entry is not last:
            self.entries[index] = last
            move(len(self.entries), index)
        return entry.completion

    def _headroom(self, entry: CacheEntry) -> int:
        return self._pages(entry.completion, _HEADROOM) - len(entry.pages)

    def _pages(self, completion: PartialCompletion, share: float) -> int:
        """Counts its pages once it has grown by a share of its limit. Its last token is never stored."""
        new_tokens = min(len(completion.ids) + share * completion.limit, completion.limit - 1)
        return math.ceil((len(completion.prompt) + new_tokens) / self.page_size)
