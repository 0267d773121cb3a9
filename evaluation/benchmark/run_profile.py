"""Runs llmtune under torch's profiler, and notes where the second half of its steps spend their time."""

from collections import Counter
from pathlib import Path

import torch
from torch.profiler import profile

import llmtune
from benchmark.measuring import Job, now

_KINDS = {"matrix products": ("::mm", "::addmm", "::bmm"), "attention": ("attention", "flash")}


class Profiled(Job):
    def on_step_begin(self, _: object, state, *__: object, **___: object) -> None:
        if state.global_step == state.max_steps // 2:
            self.profiler = profile()
            self.profiler.start()
            self.began = now()

    def on_train_end(self, *_: object, **__: object) -> None:
        self.profiler.stop()
        seconds, whole = Counter(), self.ended - self.began
        for event in self.profiler.key_averages():
            kinds = (kind for kind, marks in _KINDS.items() if any(mark in event.key for mark in marks))
            if not torch.cuda.is_available():
                seconds[next(kinds, "other operators")] += event.self_cpu_time_total / 1e6
            elif event.device_type == torch.autograd.DeviceType.CPU:  # its kernels are listed again
                seconds[next(kinds, "other operators")] += event.self_device_time_total / 1e6
        seconds["between operators"] = whole - seconds.total()
        Path(self.result).write_text(
            ", ".join(f"{kind} {each / whole:.0%}" for kind, each in seconds.most_common())
        )


job = Profiled()
llmtune.train(callbacks=[job], output_dir=job.output_dir, **job.flags)
