"""Explains why a sharded checkpoint cannot be divided among these processes."""

from pathlib import Path

from llmtune.errors import UsageError


def lacking_shard(checkpoint: Path) -> UsageError:
    return UsageError(
        f"Cannot resume from {checkpoint}: a process needs a shard that another node saved. Use the same "
        "nodes and processes as before, or copy every node's files of that checkpoint to each node."
    )


def needing_same_count(checkpoint: Path, count: int, cause: str) -> UsageError:
    return UsageError(
        f"Cannot resume from {checkpoint}: with {cause}, ZeRO's state cannot be divided anew. "
        f"Resume it on {count} processes, with the same --deepspeed."
    )
