"""Measures a process's share of its device's memory."""

from pathlib import Path

import psutil
import torch

from llmtune.distributed.mesh import mesh


def device_memory(device: torch.device) -> int:
    """Returns all of the memory, not what is free, so that a command always makes the same micro-batches."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return int(total * torch.cuda.get_per_process_memory_fraction(device.index))
    if device.type == "mps":  # it shares the host's memory, of which macOS lends it only a part
        return torch.mps.recommended_max_memory()
    limit = Path("/sys/fs/cgroup/memory.max")  # a container may have less than its host
    allowed = limit.read_text().strip() if limit.exists() else ""
    total = psutil.virtual_memory().total
    total = min(total, int(allowed)) if allowed.isdigit() else total
    return total // mesh.local_size


def free_memory(device: torch.device) -> int:
    """Returns what this process can still allocate, within its share and beside other programs."""
    if device.type == "cuda":
        used = torch.cuda.memory_allocated(device)
        unused = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - used
    elif device.type == "mps":
        used, unused = torch.mps.current_allocated_memory(), psutil.virtual_memory().available
    else:
        used, unused = (
            psutil.Process().memory_info().rss,
            psutil.virtual_memory().available // mesh.local_size,
        )
    return min(device_memory(device) - used, unused)
