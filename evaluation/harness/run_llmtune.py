"""Times llmtune on one workload."""

import torch

import llmtune
from harness.clock import Clock
from harness.device import HAS_GPU
from harness.job import new_output_dir, receive_job, write_result
from harness.watch import Watch

job = receive_job()
if HAS_GPU and (memory_cap := job.options.get("memory_cap")):
    torch.cuda.set_per_process_memory_fraction(memory_cap / torch.cuda.mem_get_info()[1])
flags = {"output_dir": new_output_dir(), "logging_steps": 1} | job.flags
clock = Clock(job, job.options.get("profiled_round"))
if watched_step := job.options.get("watched_step"):
    watch = Watch(watched_step)
    watch.train(callbacks=[clock], **flags)
    result = clock.result() | {"paths": watch.paths, "faults": watch.faults}
    write_result(result)
    found = llmtune.check(
        **job.flags, **{} if HAS_GPU else {"gpus": "H100"}
    ).findings  # a rehearsal has no GPU
    memory, seconds = found["memory"], found["calculated_seconds"]
    write_result(
        result
        | {
            # torch's count leaves out the CUDA context.
            "estimated_bytes": memory["estimate_bytes"] - memory["parts"]["program"],
            "calculated_round_seconds": [bound * job.steps_per_round / found["steps"] for bound in seconds],
        }
    )
else:
    llmtune.train(callbacks=[clock], **flags)
    write_result(clock.result())
