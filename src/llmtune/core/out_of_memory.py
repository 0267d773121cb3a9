"""Turns running out of memory into an error that says which setting to lower."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate.utils.memory import should_reduce_batch_size

from llmtune.errors import UsageError, first_line

FOR_WEIGHTS = (
    "The weights and the optimizer's state do not fit. Use --finetuning_type lora, --device_map auto, "
    "or --deepspeed zero3 or zero3-offload."
)
FOR_ONE_EXAMPLE = (
    "The longest example does not fit in memory. Lower --cutoff_len, or add --sequence_parallel_size. "
    "`llmtune check --gpus` finds a set-up that fits."
)


class OutOfMemory(UsageError):
    pass


def for_micro_batches(budget: int) -> str:
    return (
        f"Lower --micro_batch_tokens from {budget}, add --activation_checkpointing, or lower --cutoff_len. "
        "The batch size does not decide the memory."
    )


def for_generation(batch_size: int) -> str:
    return f"Lower --generation_batch_size from {batch_size}, or --max_new_tokens."


@contextmanager
def advising(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error):
            raise OutOfMemory(f"Out of memory. {remedy}\n{first_line(error)}") from None
        raise
