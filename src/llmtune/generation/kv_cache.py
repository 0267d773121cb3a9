"""Decodes in continuous batches: it reads the prompts that the scheduler admits, and steps the others."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmtune.data.batches import group_for_packing, pack, to_device
from llmtune.data.examples import Example, TokenSequence
from llmtune.generation.sampling import PartialCompletion
from llmtune.generation.scheduler import SPARE_PAGE, CacheEntry, Scheduler
from llmtune.models.kernels import adaptive_rope
from llmtune.models.kernels.cached_attention import Prefill, Step, Store
from llmtune.models.kernels.cached_states import StatePrefill, States, StateStep
from llmtune.models.wrapper import ModelWrapper


class StepOutput(NamedTuple):
    hidden: Tensor  # [completions, size], lm_head's input
    logits: Tensor


Extend = Callable[[list[PartialCompletion], StepOutput], object]


class KVCache:
    """Finishes the scheduler's completions. Use it inside the model's `fast_paths`."""

    def __init__(self, model: ModelWrapper, scheduler: Scheduler, micro_batch_tokens: int) -> None:
        self._model, self._device = model, model.placement.device
        self.scheduler, self._micro_batch_tokens = scheduler, micro_batch_tokens
        self.store = Store(scheduler.pool.count + 1, scheduler.page_size, model.paths.kernels)
        self.states = States(scheduler.capacity)
        self._ends: Tensor | None = None
        self._hidden = torch.zeros(0)

    def run(self, extend: Extend) -> None:
        """`extend` must add a token to each completion. The next step may overwrite the output."""
        scheduler = self.scheduler
        with self._model.lm.get_output_embeddings().register_forward_pre_hook(self._catch_hidden):
            while scheduler.waiting or scheduler.entries:
                if groups := scheduler.admit():
                    self._start(groups, extend)
                else:
                    running = scheduler.next_step(self.states.move)
                    self.store.clear_up_to(scheduler.pool.highest)
                    extend([entry.completion for entry in running], self._step(running))
                scheduler.release_finished(self.states.move)

    def _start(self, groups: list[list[int]], extend: Extend) -> None:
        """Reads each group's tokens once, in packed micro-batches."""
        self.store.clear_up_to(self.scheduler.pool.highest)
        entries = self.scheduler.entries
        firsts = [entries[group[0]].completion for group in groups]
        examples = [
            Example(number, [TokenSequence.unlabelled(completion.prompt + completion.ids)])
            for number, completion in enumerate(firsts)
        ]
        for prompts in group_for_packing(examples, self._micro_batch_tokens, span=self._model.span):
            indices = [index for prompt in prompts for index in groups[prompt.index]]
            owners = [number for number, prompt in enumerate(prompts) for _ in groups[prompt.index]]
            extend([entries[index].completion for index in indices], self._prefill(prompts, indices, owners))

    def _prefill(self, prompts: list[Example], indices: list[int], owners: list[int]) -> StepOutput:
        """Fills the entries at `indices`, each from the prompt that `owners` names."""
        batch = pack([prompt.sequences[0] for prompt in prompts], span=self._model.span)
        token_indices = [torch.tensor(places) for places in batch.token_indices]
        page_size, copies = self.scheduler.page_size, []
        for index, owner in zip(indices, owners, strict=True):
            entry, tokens = self.scheduler.entries[index], token_indices[owner]
            new = torch.arange(entry.shared, len(tokens))
            pages = torch.tensor(entry.pages)[new // page_size]
            copies.append(torch.stack([tokens[new], pages, new % page_size]))
        inputs = self._model.inputs(moved := batch.to(self._device))
        entries, rows = to_device(torch.tensor([indices, owners]), self._device)
        if batch.plan and "recurrence" in inputs:
            segments = torch.bucketize(batch.ends[owners], batch.plan.query_bounds[1:], right=True).tolist()
            inputs["recurrence"] = StatePrefill(batch.plan, self.states, segments, entries)
        prefill = Prefill(inputs["packing"], self.store, to_device(torch.cat(copies, dim=1), self._device))
        return StepOutput(*(part[rows] for part in self._predict(inputs | {"packing": prefill}, moved.ends)))

    def _step(self, running: list[CacheEntry]) -> StepOutput:
        return self.decode(self._inputs(running, len(running), max(len(entry.pages) for entry in running)))

    def _inputs(self, running: list[CacheEntry], height: int, width: int) -> Tensor:
        """Returns a row for each completion: its latest token, that token's index and shift, and its pages.

        A row of padding stores its token in the spare page and attends to it there.
        """
        rows = np.full((height, 3 + width), SPARE_PAGE)
        for row, entry in zip(rows, running, strict=False):
            completion = entry.completion
            numbers = [completion.ids[-1], completion.length - 1, completion.shift, *entry.pages]
            row[: len(numbers)] = numbers
        return to_device(torch.from_numpy(rows), self._device)

    def decode(self, inputs: Tensor) -> StepOutput:
        """Reads a token of each of the first completions. It never waits for a GPU."""
        tokens, positions, shifts = inputs[:, :3].T.contiguous()
        step = Step(self.store, inputs[:, 3:], positions)
        keywords = {"input_ids": tokens[None], "position_ids": (positions + shifts)[None], "packing": step}
        if self.states.buffers:
            keywords["recurrence"] = StateStep(self.states)
        if self._model.adaptive_rope:
            keywords[adaptive_rope.KEYWORD] = positions[None] + 1
        return self._predict(keywords, None)

    def _predict(self, inputs: dict[str, object], ends: Tensor | None) -> StepOutput:
        self._ends = ends
        logits = self._model.lm(**inputs, use_cache=False).logits
        return StepOutput(self._hidden[0].to(self._device), logits[0].to(self._device))

    def _catch_hidden(self, _: object, args: tuple[Tensor, ...]) -> Tensor:
        self._hidden = args[0] if self._ends is None else args[0][:, self._ends.to(args[0].device)]
        return self._hidden
