"""Times llmtune and its peer with one callback, over the same rounds of the same records."""

import statistics
import time
from collections import Counter
from operator import truediv

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import TrainerCallback

from gpu import inputs
from gpu.job import HAS_GPU, Job

_OPERATORS_SHOWN = 25


class Clock(TrainerCallback):
    """With `profiles`, one more round follows the timed ones, under torch's profiler."""

    def __init__(self, job: Job, steps_per_round: int = 1, profiles: bool = False) -> None:
        self.job, self.steps_per_round, work = job, steps_per_round, job.work
        self.first, self.last = work.warm_rounds, work.warm_rounds + work.timed_rounds
        self.rounds = inputs.records(work, job.size, self.last + profiles)
        self.records = [record for each in self.rounds for record in each]
        self.profiler = profile(activities=[ProfilerActivity.CUDA if HAS_GPU else ProfilerActivity.CPU])
        self.ends, self.losses = {}, []

    def on_log(self, *_: object, logs: dict, **__: object) -> None:
        if "loss" in logs:
            self.losses.append(logs["loss"])

    def on_step_end(self, _: object, state, *__: object, **___: object) -> None:
        done, steps_more = divmod(state.global_step, self.steps_per_round)
        if steps_more or done < self.first:
            return
        if HAS_GPU:
            torch.cuda.synchronize()
        self.ends[done] = time.perf_counter()
        if done == self.last and len(self.rounds) > self.last:
            self.profiler.start()
            self.ends["profiling"] = time.perf_counter()
        elif done > self.last:
            self.profiler.stop()

    def result(self) -> dict:
        """Gives the medians over the rounds, since Triton may compile a kernel for a new length in any."""
        timed = range(self.first, self.last)
        seconds = [self.ends[number + 1] - self.ends[number] for number in timed]
        tokens, operations = zip(*(self._work(self.rounds[number]) for number in timed), strict=True)
        found = {
            "tokens_per_second": statistics.median(map(truediv, tokens, seconds)),
            "operations_per_second": statistics.median(map(truediv, operations, seconds)),
            "first_loss": next(iter(self.losses), None),
            "rounds": {"tokens": tokens, "seconds": seconds},
        }
        if HAS_GPU:
            found["peak_bytes"] = torch.cuda.max_memory_allocated()
            found["peak_reserved_bytes"] = torch.cuda.max_memory_reserved()
        return found | ({"profile": self._profile()} if "profiling" in self.ends else {})

    def _work(self, timed: list[dict]) -> tuple[int, int]:
        """Counts the tokens, and the operations that the linear layers need with each prompt read once."""
        work, size = self.job.work, self.job.size
        prompts = sum(len(inputs.prompt_ids(record)) for record in timed)
        if work.new_tokens:  # only the generated ones are counted as tokens
            tokens = targets = len(timed) * work.completions * size.scaled(work.new_tokens)
        else:
            targets = sum(len(ids) for record in timed for ids in inputs.completion_ids(record))
            tokens = targets + prompts * len(inputs.completion_ids(timed[0]))
        shape = size.models[work.model]
        hidden, heads = shape["hidden_size"], shape["num_attention_heads"]
        attention = 2 * shape.get("head_dim", hidden // heads) * (heads + shape["num_key_value_heads"])
        layers = shape["num_hidden_layers"] * hidden * (attention + 3 * shape["intermediate_size"])
        # Training a frozen layer takes two products. Sampling, a reference, a reward or a critic take one.
        products = {
            "sft": (2, 2),
            "dpo": (3, 3),
            "grpo": (3, 3),
            "ppo": (4 + 4 * work.steps, 2 + 2 * work.steps),
        }
        in_layers, in_head = products[work.stage]
        head = hidden * shape["vocab_size"]
        return tokens, 2 * (in_layers * layers * (prompts + targets) + in_head * head * targets)

    def _profile(self) -> dict[str, float]:
        """Gives each of the top operators' share of the round."""
        whole, seconds = self.ends[self.last + 1] - self.ends["profiling"], Counter()
        for event in self.profiler.key_averages():
            own = event.self_device_time_total if HAS_GPU else event.self_cpu_time_total
            seconds[event.key[:160]] += own / 1e6
        top = dict(seconds.most_common(_OPERATORS_SHOWN))
        top |= {"other operators": seconds.total() - sum(top.values()), "idle": whole - seconds.total()}
        return {name: round(each / whole, 4) for name, each in top.items()}
