"""Times llmtune and every peer with one callback."""

import gc
import resource
import time
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import TrainerCallback

from harness.device import HAS_GPU
from harness.job import Job

_TOP_OPERATORS = 25


class Clock(TrainerCallback):
    """Times each round. The round at the index `profiled_round` runs under torch's profiler."""

    def __init__(self, job: Job, profiled_round: int | None = None) -> None:
        self._job, self._profiled_round = job, profiled_round
        self._result = {"round_seconds": [], "losses": []}

    def on_train_begin(self, *_: object, **__: object) -> None:
        if self._job.warms_up:
            gc.collect()  # or the first full collection after the imports would pause a timed round
        self._start_round()
        self._result["began"] = time.time()

    def on_log(self, *_: object, logs: dict, **__: object) -> None:
        loss = logs.get("loss", logs.get("loss/policy_avg"))  # the second is that of trl's PPO
        if loss is not None:
            self._result["losses"].append(loss)

    def on_step_end(self, _: object, state, *__: object, **___: object) -> None:
        if state.global_step % self._job.steps_per_round:
            return
        seconds = _now() - self._round_start
        if self._is_profiling():
            self._profiler.stop()
            self._result["profile"] = self._operator_shares(seconds)
        self._result["round_seconds"].append(seconds)
        self._start_round()

    def on_train_end(self, *_: object, **__: object) -> None:
        if HAS_GPU:
            self._result["peak_bytes"] = torch.cuda.max_memory_allocated()
            self._result["peak_reserved_bytes"] = torch.cuda.max_memory_reserved()

    def result(self) -> dict:
        """On a CPU, the peak is the resident memory of the whole process so far."""
        return {"peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024} | self._result

    def _is_profiling(self) -> bool:
        return len(self._result["round_seconds"]) == self._profiled_round

    def _start_round(self) -> None:
        if self._is_profiling():
            self._profiler = profile(activities=[ProfilerActivity.CUDA if HAS_GPU else ProfilerActivity.CPU])
            self._profiler.start()
        self._round_start = _now()

    def _operator_shares(self, round_seconds: float) -> dict[str, float]:
        seconds = Counter()
        for event in self._profiler.key_averages():
            microseconds = event.self_device_time_total if HAS_GPU else event.self_cpu_time_total
            seconds[event.key[:160]] += microseconds / 1e6
        top = dict(seconds.most_common(_TOP_OPERATORS))
        top["other operators"] = seconds.total() - sum(top.values())
        top["idle"] = round_seconds - seconds.total()
        return {name: round(duration / round_seconds, 4) for name, duration in top.items()}


def _now() -> float:
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()
