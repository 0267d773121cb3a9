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
    write_result(clock.result() | {"paths": watch.paths, "faults": watch.faults})
else:
    llmtune.train(callbacks=[clock], **flags)
    write_result(clock.result())
