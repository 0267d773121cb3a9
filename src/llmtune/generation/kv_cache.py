"""Decodes in continuous batches: it reads new prompts whenever rows of the cache are free."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llmtune.data.batches import group_for_packing, pack, to_device
from llmtune.data.examples import Example, TokenSequence
from llmtune.generation.layout import Row, sequences_per_row
from llmtune.generation.sampling import PartialCompletion
from llmtune.models.kernels.attention import SDPA
from llmtune.models.kernels.cached_attention import HIDDEN, Prefill, Step, Store
from llmtune.models.kernels.cached_states import StatePrefill, States, StateStep
from llmtune.models.wrapper import ModelWrapper

_ALIGNMENT = 32  # attention kernels want aligned rows, and some plan anew for each shape
_FREE_TO_ADMIT = 0.25  # of the rows, because reading prompts is a pass of its own


class StepOutput(NamedTuple):
    hidden: Tensor  # [completions, size], lm_head's input
    logits: Tensor


class Input(NamedTuple):
    """Describes a completion's latest token, which the next step reads."""

    token: int
    position: int
    row: int
    sequence: int  # its index in the row
    slot: int
    shift: int = 0  # of the position that the model is told


class KVCache:
    """Completes `rows`, of which it holds `height` at a time. Use it inside the model's `fast_paths`."""

    def __init__(
        self, model: ModelWrapper, rows: Sequence[Row], height: int, micro_batch_tokens: int
    ) -> None:
        self._model, self._micro_batch_tokens, self._device = (
            model,
            micro_batch_tokens,
            model.placement.device,
        )
        self._waiting, self._rows = deque(rows), list[Row]()
        self._height, self._per_row = min(height, len(rows)), sequences_per_row(rows)
        self._width = _aligned(max(row.width for row in rows) + 1)
        self.store, self.states = Store(self._height, self._width), States(self._height, self._per_row)
        # For each sequence of each row, this has the position of every key that it may see.
        self._positions = torch.full(
            (self._height, self._per_row, self._width), HIDDEN, dtype=torch.int32, device=self._device
        )
        self._ends: Tensor | None = None
        self._hidden = torch.zeros(0)

    def run(self, extend: Callable[[list[PartialCompletion], StepOutput], object]) -> None:
        """`extend` must add a token to each completion that it is given."""
        with self._model.lm.get_output_embeddings().register_forward_pre_hook(self._catch_hidden):
            while self._waiting or self._rows:
                count = min(self._height - len(self._rows), len(self._waiting))
                if count and count >= min(_FREE_TO_ADMIT * self._height, len(self._waiting)):
                    extend(*self._admit([self._waiting.popleft() for _ in range(count)]))
                else:
                    extend(*self._advance())
                self._release()

    def _admit(self, rows: list[Row]) -> tuple[list[PartialCompletion], StepOutput]:
        """Reads each distinct prompt once, in packed micro-batches."""
        first, width = len(self._rows), _aligned(max(row.prompt_tokens for row in rows))
        positions = torch.full((len(rows), self._per_row, width), HIDDEN, dtype=torch.int32)
        copies = defaultdict[tuple[int, ...], list[tuple[int, int, int]]](list)  # position, row and slot
        readers = defaultdict[tuple[int, ...], list[tuple[int, int]]](list)  # row and sequence
        for index, row in enumerate(rows):
            for sequence, slots in enumerate(row.prompt_slots()):
                positions[index, sequence, slots] = torch.arange(len(slots), dtype=torch.int32)
                prompt, new = tuple(row.completions[sequence].prompt), range(row.shared[sequence], len(slots))
                copies[prompt] += [(position, first + index, slots[position]) for position in new]
                readers[prompt].append((first + index, sequence))
        self._rows += rows
        self._positions[first : len(self._rows)] = HIDDEN
        self._positions[first : len(self._rows), :, :width] = to_device(positions, self._device)
        self.store.clear_up_to(width)

        # With every token a target, a micro-batch's positions say where each one went.
        examples = [Example(0, [TokenSequence.labelled(list(prompt))]) for prompt in copies]
        by_prompt: dict[tuple[int, ...], tuple[Tensor, ...]] = {}
        for group in group_for_packing(examples, self._micro_batch_tokens):
            prompts = [tuple(example.sequences[0].ids) for example in group]
            output = self._prefill(
                group, [copies[prompt] for prompt in prompts], [readers[prompt] for prompt in prompts]
            )
            by_prompt.update(zip(prompts, zip(*output, strict=True), strict=True))
        completions = [completion for row in rows for completion in row.completions]
        columns = zip(*(by_prompt[tuple(completion.prompt)] for completion in completions), strict=True)
        return completions, StepOutput(*map(torch.stack, columns))

    def _prefill(
        self,
        prompts: list[Example],
        copies: list[list[tuple[int, int, int]]],
        readers: list[list[tuple[int, int]]],
    ) -> StepOutput:
        batch, destinations = pack([prompt.sequences[0] for prompt in prompts]), []
        starts = batch.positions.split([prompt.targets for prompt in prompts])
        for start, end, prompt_copies in zip(starts, batch.ends, copies, strict=True):
            positions, rows, slots = torch.tensor(prompt_copies).T
            destinations.append(torch.stack([torch.cat([start, end[None]])[positions], rows, slots]))
        inputs = self._model.inputs(moved := batch.to(self._device))
        if batch.plan and "recurrence" in inputs:
            segments = torch.bucketize(batch.ends, batch.plan.query_bounds[1:], right=True).tolist()
            by_reader = [segment for segment, found in zip(segments, readers, strict=True) for _ in found]
            indices = to_device(torch.tensor(list(itertools.chain(*readers))), self._device).T
            inputs["recurrence"] = StatePrefill(batch.plan, self.states, by_reader, indices)
        prefill = Prefill(
            inputs["packing"], self.store, to_device(torch.cat(destinations, dim=1), self._device)
        )
        return self._predict(inputs | {"packing": prefill}, moved.ends)

    def _advance(self) -> tuple[list[PartialCompletion], StepOutput]:
        completions, inputs = [], []
        for index, row in enumerate(self._rows):
            for sequence, completion in enumerate(row.completions):
                if completion.is_open:
                    position = len(completion.prompt) + len(completion.ids) - 1
                    completions.append(completion)
                    inputs.append(
                        Input(
                            completion.ids[-1],
                            position,
                            index,
                            sequence,
                            row.latest_slot(sequence),
                            completion.shift,
                        )
                    )
        width = _aligned(max(token.slot for token in inputs) + 2)  # the last slot is a spare
        return completions, self._step(inputs, len(self._rows), width)

    def _step(self, inputs: list[Input], height: int, width: int) -> StepOutput:
        self.store.clear_up_to(width)
        return self.decode(to_device(torch.tensor(inputs), self._device), height, width)

    def decode(self, inputs: Tensor, height: int, width: int) -> StepOutput:
        """Reads `inputs` [completions, 6] against that corner of the cache. It never waits for the device."""
        tokens, positions, rows, sequences, slots, shifts = inputs.T.contiguous()
        self._positions[rows, sequences, slots] = positions.int()
        order = inputs.new_zeros(height, self._per_row)
        order[rows, sequences] = torch.arange(len(inputs), device=inputs.device)
        distances = positions.int()[order][..., None] - self._positions[:height, :, :width]
        step = Step(
            self.store,
            (rows, sequences, slots),
            order.flatten(),
            distances,
            SDPA in self._model.paths.kernels,
        )
        keywords = {"input_ids": tokens[None], "position_ids": (positions + shifts)[None], "packing": step}
        if self.states.buffers:
            keywords["recurrence"] = StateStep(self.states, order.flatten(), rows * self._per_row + sequences)
        return self._predict(keywords, None)

    def _predict(self, inputs: dict[str, object], ends: Tensor | None) -> StepOutput:
        self._ends = ends
        logits = self._model.lm(**inputs, use_cache=False).logits
        return StepOutput(self._hidden[0].to(self._device), logits[0].to(self._device))

    def _catch_hidden(self, _: object, args: tuple[Tensor, ...]) -> Tensor:
        self._hidden = args[0] if self._ends is None else args[0][:, self._ends.to(args[0].device)]
        return self._hidden

    def _release(self) -> None:
        """Gives a finished row's index to the last row, so that attention never passes over gaps."""
        for index in reversed(range(len(self._rows))):
            if not any(completion.is_open for completion in self._rows[index].completions):
                last = self._rows.pop()
                if index < len(self._rows):
                    self._rows[index] = last
                    self._positions[index] = self._positions[len(self._rows)]
                    self.store.move(len(self._rows), index)
                    self.states.move(len(self._rows), index)


def _aligned(slots: int) -> int:
    return math.ceil(slots / _ALIGNMENT) * _ALIGNMENT
