"""Runs recurrent layers over a packed micro-batch, in which a segment starts from its parent's last state.

A root starts from zeros, so nothing passes between examples, and a shared prefix is still computed once.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmtune.data.batches import AttentionPlan, to_device
from llmtune.models.kernels.recurrent import Convolution, Scan

_CHUNK = 64  # scans work on chunks of at least this many tokens, so padding up to it is free
_GPU_PADDING = 0.5  # of a batch's tokens. On a GPU, another call would cost more than that.
_BLANK = -1


class _Layout(NamedTuple):
    """Rearranges a micro-batch's tokens, with blank rows of zeros among them."""

    sources: Tensor  # [rows], the token in each row
    blanks: Tensor
    rows: Tensor  # [tokens], the row with each token's output

    @classmethod
    def of(cls, sources: list[int], rows: list[int], device: torch.device) -> "_Layout":
        tokens = torch.tensor(sources)
        indices = tokens.clamp(min=0), (tokens == _BLANK).nonzero()[:, 0], torch.tensor(rows)
        return cls(*(to_device(index, device) for index in indices))

    def spread(self, states: Tensor) -> Tensor:
        return states.index_select(0, self.sources).index_fill_(0, self.blanks, 0)


class _Call(NamedTuple):
    """Describes one call of a scan, on segments of the same depth."""

    segments: list[int]
    shape: tuple[int, int]  # [segments, longest] if they are padded, and [1, tokens] if they lie end to end
    bounds: dict[str, Tensor]  # of those that lie end to end, as fla's keywords


class Segments:
    """Is the `Recurrence` of a packed micro-batch."""

    def __init__(self, plan: AttentionPlan) -> None:
        self._parents = plan.parents
        bounds = itertools.accumulate(plan.query_lengths, initial=0)
        self._tokens = list(itertools.starmap(range, itertools.pairwise(bounds)))
        self._layouts: dict[tuple[object, ...], Any] = {}  # all layers on a device use the same

    @torch.compiler.disable  # the segments differ in every micro-batch
    def convolve(self, convolution: Convolution, inputs: Tensor, reach: int) -> Tensor:
        """Puts the tokens that precede each segment in front of it, and convolves everything at once."""
        layout = self._once(self._with_history, reach, inputs.device)
        spread = layout.spread(inputs)

        def last_inputs(segment: int) -> Tensor:
            end = self._tokens[segment].stop + (segment + 1) * reach
            return spread[end - reach : end]

        self.keep(last_inputs)
        return convolution(spread[None])[0].index_select(0, layout.rows)

    @torch.compiler.disable
    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        """Scans the roots, then their children, and so on."""
        layout, calls = self._once(self._by_depth, scan.takes_bounds, inputs[0].device)
        sizes = [math.prod(call.shape) for call in calls]
        parts = zip(*(layout.spread(states).split(sizes) for states in inputs), strict=True)
        outputs, last_states = [], dict[int | None, Tensor]()
        for call, part in zip(calls, parts, strict=True):
            parents = [self._parents[segment] for segment in call.segments]
            initial = None if None in parents else torch.stack([last_states[parent] for parent in parents])
            batch = [states.unflatten(0, call.shape) for states in part]
            output, final = scan.run(batch, initial, **call.bounds)
            outputs.append(output.flatten(0, 1))
            last_states.update(zip(call.segments, final, strict=True))
        self.keep(last_states.__getitem__)
        return torch.cat(outputs).index_select(0, layout.rows)

    def keep(self, state_after: Callable[[int], Tensor]) -> None:
        """Receives a layer's state after each segment, for which only generation has a use."""

    def _once(self, make: Callable[..., Any], *arguments: object) -> Any:
        if (key := (make.__name__, *arguments)) not in self._layouts:
            self._layouts[key] = make(*arguments)
        return self._layouts[key]

    def _with_history(self, reach: int, device: torch.device) -> _Layout:
        sources, rows, tails = list[int](), list[int](), list[list[int]]()
        for tokens, parent in zip(self._tokens, self._parents, strict=True):
            sources += [_BLANK] * reach if parent is None else tails[parent]
            rows += range(len(sources) - reach, len(sources) - reach + len(tokens))
            sources += tokens
            tails.append(sources[len(sources) - reach :])
        return _Layout.of(sources, rows, device)

    def _by_depth(self, end_to_end: bool, device: torch.device) -> tuple[_Layout, list[_Call]]:
        depths, levels = list[int](), defaultdict[int, list[int]](list)
        for segment, parent in enumerate(self._parents):
            depths.append(0 if parent is None else depths[parent] + 1)
            levels[depths[-1]].append(segment)
        groups = list(levels.values())
        if not end_to_end:
            padding = 0 if device.type == "cpu" else _GPU_PADDING
            groups = [group for level in groups for group in self._of_similar_length(level, padding)]

        sources, rows, calls = list[int](), [0] * self._tokens[-1].stop, []
        for group in groups:
            lengths = [len(self._tokens[segment]) for segment in group]
            width = 0 if end_to_end else max(lengths)
            for tokens in (self._tokens[segment] for segment in group):
                rows[tokens.start : tokens.stop] = range(len(sources), len(sources) + len(tokens))
                sources += [*tokens, *[_BLANK] * (width - len(tokens))]
            if end_to_end:
                bounds = torch.tensor([0, *itertools.accumulate(lengths)])
                keywords = {"cu_seqlens": to_device(bounds, device), "cu_seqlens_cpu": bounds}
                calls.append(_Call(group, (1, sum(lengths)), keywords))
            else:
                calls.append(_Call(group, (len(group), width), {}))
        return _Layout.of(sources, rows, device), calls

    def _of_similar_length(self, segments: list[int], padding: float) -> list[list[int]]:
        chunks = {segment: math.ceil(len(self._tokens[segment]) / _CHUNK) for segment in segments}
        groups, needed = list[list[int]](), 0
        for segment in sorted(segments, key=chunks.__getitem__, reverse=True):
            needed += chunks[segment]
            if groups and chunks[groups[-1][0]] * (len(groups[-1]) + 1) <= (1 + padding) * needed:
                groups[-1].append(segment)
            else:
                groups.append([segment])
                needed = chunks[segment]
        return groups
