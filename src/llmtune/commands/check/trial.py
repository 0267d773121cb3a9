"""Loads the models and trains on one micro-batch, to measure the memory that is otherwise estimated."""

import sys
import time
from collections.abc import Sequence

import psutil
import torch

from llmtune.core import out_of_memory
from llmtune.data.examples import Example
from llmtune.errors import UsageError
from llmtune.training.loading import load_model
from llmtune.training.memory.packer import Packer
from llmtune.training.plan import Plan

_PASSES = 2  # the second has the optimizer's state beside it, and no warming up


def trial(plan: Plan, examples: Sequence[Example]) -> dict[str, float]:
    if divided := plan.launch.sharding or (
        plan.config.sequence_parallel_size > 1 and "--sequence_parallel_size"
    ):
        raise UsageError(f"--trial runs one whole model, so it would not show what {divided} needs.")
    with out_of_memory.advising(out_of_memory.FOR_WEIGHTS):
        packer = Packer(plan, model := load_model(plan))
    model, device = model.train(), plan.args.device
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=0)
    for _ in range(_PASSES):
        began = time.perf_counter()
        with out_of_memory.advising(out_of_memory.for_micro_batches(packer.tokens)), model.fast_paths():
            output = model(model.collate(examples), with_logprobs=True)
            # Any loss of these takes the same time and memory.
            total = output.logprobs.sum() + output.values.sum() + output.end_values.sum()
            total.backward()
            optimizer.step()
            optimizer.zero_grad()
        if device.type != "cpu":
            torch.accelerator.synchronize()
    return {"peak_bytes": _peak(device), "seconds": time.perf_counter() - began}


def _peak(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_reserved()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
