"""Times sampling from a model with LoRA, beside transformers' `generate` and its continuous batching.

The peers get the adapter merged beforehand, and that is not timed. All three sample at temperature 1.
"""

import copy
import itertools
import json
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
    PreTrainedModel,
)

from harness import synthetic
from harness.device import DEVICE
from harness.job import LORA_RANK, receive_job, write_result
from harness.shapes import SIZES
from llmtune.distributed.precision import Precision
from llmtune.generation.generator import SHARE_FOR_CACHE, Generator
from llmtune.generation.sampling import Decoding, PartialCompletion
from llmtune.models.placement import Placement
from llmtune.models.probe import choose_paths
from llmtune.models.wrapper import ModelWrapper

Prompts = list[list[int]]
Engine = Callable[[Prompts], list[list[int]]]
_MICRO_BATCH_TOKENS = {"cpu": 512, "cuda": 16384}
_TIMEOUT = 300  # seconds
_CPU_CACHE_SHARE = 0.15  # the default of continuous batching takes most of the host's memory
_SAMPLES = 8  # of each prompt in a group
_PROMPT_TOKENS, _BYTES_A_LOGIT = 48, 24


@dataclass(frozen=True)
class Workload:
    rounds: dict[str, list[Prompts]]  # for each column of the result
    stops: list[int]
    new_tokens: int
    batch_size: int


def alpaca_workload(model: str, dataset: str) -> Workload:
    tokenizer, records = AutoTokenizer.from_pretrained(model), json.loads(Path(dataset).read_bytes())
    questions = [f"{record['instruction']}\n{record['input']}".strip() for record in records]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    rounds = {
        f"{len(prompts)} prompts": [prompts],
        f"{_SAMPLES} samples a prompt": [prompts[start : start + 2] * _SAMPLES for start in (0, 2)],
        "one prompt": [[prompt] for prompt in prompts[4:7]],
    }
    return Workload(rounds, [tokenizer.eos_token_id], new_tokens=64, batch_size=16)


def synthetic_workload(model: str, size_name: str) -> Workload:
    """One token in 128 stops a completion, so that their lengths differ."""
    size = SIZES[size_name]
    shape, batch_size = size.models["small"], size.scaled(64)
    synthetic.save_model(Path(model), shape)
    pools = [
        [synthetic.prompt_ids(record) for record in records]
        for records in synthetic.make_rounds("grpo", size, "small", 3 * batch_size, rounds=9)
    ]
    rounds = {  # no round repeats a prompt, which a peer could have cached
        "one prompt": [prompts[batch_size : batch_size + 1] for prompts in pools[0::3]],
        "groups": [prompts[:: 3 * _SAMPLES] * _SAMPLES for prompts in pools[1::3]],
        "three batches": pools[2::3],
    }
    stops = list(range(synthetic.END, shape["vocab_size"], size.scaled(128)))
    return Workload(rounds, stops, size.scaled(256), batch_size)


def compare(base: PreTrainedModel, workload: Workload) -> Iterator[tuple[str, dict[str, float]]]:
    """Yields each engine's generated tokens a second, as medians over the rounds."""
    model = _with_lora(base)
    merged = copy.deepcopy(model).merge_and_unload()
    merged.generation_config = GenerationConfig(
        do_sample=True,
        top_k=0,
        max_new_tokens=workload.new_tokens,
        eos_token_id=workload.stops,
        pad_token_id=workload.stops[0],
    )
    first_batch = next(iter(workload.rounds.values()))[0][: workload.batch_size]

    def measure(engine: Engine) -> dict[str, float]:
        engine([prompt[::-1] for prompt in first_batch])  # to warm up
        return {
            column: statistics.median(_tokens_per_second(engine, prompts) for prompts in rounds)
            for column, rounds in workload.rounds.items()
        }

    yield "llmtune", measure(_llmtune(model, workload))
    yield "generate", measure(_padded(merged, workload.batch_size))
    with _continuous(merged, workload.batch_size) as engine:
        yield "continuous batching", measure(engine)
        if base.device.type == "cpu":
            from llmtune.models.kernels.few_tokens import prepacking  # `uneven` also runs on older code

            with prepacking(merged.requires_grad_(False), base.dtype, workload.new_tokens, math.inf):
                yield "continuous batching, on llmtune's prepacked weights", measure(engine)


def uneven(
    base: PreTrainedModel, count: int, limit: int, memory: float
) -> Iterator[tuple[str, dict[str, float]]]:
    """Times completions of `limit` / 10 to `limit` tokens, whose cache gets that share of their full size.

    The lengths are spread evenly on a log scale, and the generator learns each only when it is reached.
    """
    rng, config, wrapper = random.Random(0), base.config, _wrapped(_with_lora(base))
    lengths = rng.sample([round(limit * 0.1 ** (index / (count - 1))) for index in range(count)], count)

    class Uneven(Generator):
        def _start(self, prompt: list[int], seed: int, max_new_tokens: int) -> PartialCompletion:
            completion = super()._start(prompt, seed, max_new_tokens)
            completion.stops = _StopAfter(completion.ids, lengths[seed])
            return completion

    token_bytes = (
        2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * base.dtype.itemsize
    )
    room = count * (memory * (_PROMPT_TOKENS + limit) * token_bytes + config.vocab_size * _BYTES_A_LOGIT)
    prompts = [rng.choices(range(100, 10_000), k=_PROMPT_TOKENS) for _ in range(count)]
    generator, budget = Uneven(wrapper, (), Decoding(limit, 1.0)), _MICRO_BATCH_TOKENS[base.device.type]
    generator.sample(prompts[:2], range(2), budget, limits=[min(limit, 16)] * 2)  # to warm up
    for name, batch in (
        (f"{_SAMPLES} samples a prompt", prompts[::_SAMPLES] * _SAMPLES),
        ("distinct prompts", prompts),
    ):
        began, began_on_cpu = time.perf_counter(), time.process_time()
        with patch("llmtune.generation.generator.free_memory", lambda _: room / SHARE_FOR_CACHE):
            completions = generator.generate(batch, range(count), budget)
        seconds = {
            "tokens/s": time.perf_counter() - began,
            "tokens/CPU s": time.process_time() - began_on_cpu,
        }
        assert list(map(len, completions)) == lengths
        yield name, {column: sum(lengths) / value for column, value in seconds.items()}


@dataclass
class _StopAfter:
    ids: list[int]
    length: int

    def __contains__(self, _: object) -> bool:
        return len(self.ids) == self.length


def _with_lora(base: PreTrainedModel) -> PeftModel:
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=LORA_RANK, target_modules="all-linear")).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.005)
    return model


def _tokens_per_second(engine: Engine, prompts: Prompts) -> float:
    began = time.perf_counter()
    completions = engine(prompts)
    assert len(completions) == len(prompts) and all(completions)
    return sum(map(len, completions)) / (time.perf_counter() - began)


def _wrapped(model: PeftModel) -> ModelWrapper:
    """Uses llmtune's internals, because its public interface cannot time a batch apart from loading."""
    placement = Placement(model.device, Precision(model.dtype, torch.float32))
    return ModelWrapper(model, placement, choose_paths(model, placement, range(100, 124)))


def _llmtune(model: PeftModel, workload: Workload) -> Engine:
    generator = Generator(
        _wrapped(model), set(workload.stops), Decoding(workload.new_tokens, 1.0), workload.batch_size
    )
    seeds, budget = itertools.count(), _MICRO_BATCH_TOKENS[model.device.type]
    return lambda prompts: generator.generate(prompts, [next(seeds) for _ in prompts], budget)


def _padded(model: PreTrainedModel, batch_size: int) -> Engine:
    stops = model.generation_config.eos_token_id

    def complete(prompts: Prompts) -> list[list[int]]:
        prompts, completions = sorted(prompts, key=len), []  # for the least padding
        for start in range(0, len(prompts), batch_size):
            rows = prompts[start : start + batch_size]
            width = len(rows[-1])
            ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=model.device)
            mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows]).to(ids)
            # Given a slice of the prompts' states, torch may copy the head's weight once for each prompt.
            with model.lm_head.register_forward_pre_hook(lambda _, args: args[0].contiguous()):
                new = model.generate(input_ids=ids, attention_mask=mask)[:, width:]
            is_stop = torch.isin(new, new.new_tensor(stops))
            lengths = (is_stop.cumsum(1) - is_stop.long() == 0).sum(1).tolist()
            completions += [row[:length] for row, length in zip(new.tolist(), lengths, strict=True)]
        return completions

    return complete


@contextmanager
def _continuous(model: PreTrainedModel, batch_size: int) -> Iterator[Engine]:
    """One manager serves all rounds, because `generate_batch` takes a second to start and stop its own."""
    options = (
        {"use_cuda_graph": True} if model.device.type == "cuda" else {"max_memory_percent": _CPU_CACHE_SHARE}
    )
    config = ContinuousBatchingConfig(max_requests_per_batch=batch_size, **options)

    def complete(prompts: Prompts) -> list[list[int]]:
        manager.add_requests(prompts, max_new_tokens=model.generation_config.max_new_tokens)
        return [manager.get_result(timeout=_TIMEOUT).generated_tokens for _ in prompts]

    with model.continuous_batching_context_manager(
        model.generation_config, continuous_batching_config=config
    ) as manager:
        yield complete


def main() -> None:
    job, rates = receive_job(), {}
    name, dtype = job.flags["model_name_or_path"], torch.bfloat16 if job.flags["bf16"] else torch.float32
    workload = None
    if "dataset" in job.flags:
        workload = alpaca_workload(name, job.flags["dataset"])
    elif "size" in job.options:
        workload = synthetic_workload(name, job.options["size"])
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE)
    for row, columns in compare(model, workload) if workload else uneven(model, **job.options):
        rates[row] = columns
        write_result(rates)


main()
