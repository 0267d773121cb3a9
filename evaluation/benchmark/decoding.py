"""Times sampling from a model with LoRA, beside transformers' `generate` and its continuous batching.

The peers get the adapter merged beforehand, and that is not timed. All three sample at temperature 1.
"""

import copy
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from benchmark.measuring import RANK
from llmtune.distributed.precision import Precision
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from llmtune.models.placement import Placement
from llmtune.models.probe import choose_paths
from llmtune.models.scorer import Scorer

Prompts = list[list[int]]
Engine = Callable[[Prompts], list[list[int]]]
_BUDGET = {"cpu": 512, "cuda": 16384}
_PATIENCE = 300  # seconds
_CPU_CACHE_SHARE = 0.15  # its default takes most of the host's memory


def compare(
    base: PreTrainedModel, works: dict[str, list[Prompts]], stops: list[int], new_tokens: int, batch: int
) -> Iterator[tuple[str, dict[str, float]]]:
    """Yields each engine's generated tokens a second in each work, as the median over that work's rounds."""
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=RANK, target_modules="all-linear")).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.005)
    merged = copy.deepcopy(model).merge_and_unload()
    merged.generation_config = GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=new_tokens, eos_token_id=stops, pad_token_id=stops[0]
    )

    def measure(engine: Engine) -> dict[str, float]:
        engine([prompt[::-1] for prompt in next(iter(works.values()))[0][:batch]])  # to warm up
        return {
            work: statistics.median(_rate(engine, each) for each in rounds) for work, rounds in works.items()
        }

    yield "llmtune", measure(_ours(model, stops, new_tokens, batch))
    yield "generate", measure(_padded(merged, batch))
    with _continuous(merged, batch) as engine:
        yield "continuous batching", measure(engine)


def _rate(engine: Engine, prompts: Prompts) -> float:
    began = time.perf_counter()
    completions = engine(prompts)
    assert len(completions) == len(prompts) and all(completions)
    return sum(map(len, completions)) / (time.perf_counter() - began)


def _ours(model: PeftModel, stops: list[int], new_tokens: int, batch: int) -> Engine:
    placement = Placement(model.device, Precision(model.dtype, torch.float32))
    scorer = Scorer(model, placement, choose_paths(model, placement, range(100, 124)))
    generator = Generator(scorer, set(stops), Decoding(new_tokens, 1.0), batch)
    seeds, budget = itertools.count(), _BUDGET[model.device.type]
    return lambda prompts: generator.generate(prompts, [next(seeds) for _ in prompts], budget)


def _padded(model: PreTrainedModel, batch: int) -> Engine:
    stops = model.generation_config.eos_token_id

    def complete(prompts: Prompts) -> list[list[int]]:
        prompts, completions = sorted(prompts, key=len), []  # for the least padding
        for start in range(0, len(prompts), batch):
            rows = prompts[start : start + batch]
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
def _continuous(model: PreTrainedModel, batch: int) -> Iterator[Engine]:
    """One manager serves all rounds, because `generate_batch` takes a second to start and stop its own."""
    own = (
        {"use_cuda_graph": True} if model.device.type == "cuda" else {"max_memory_percent": _CPU_CACHE_SHARE}
    )
    config = ContinuousBatchingConfig(max_requests_per_batch=batch, **own)

    def complete(prompts: Prompts) -> list[list[int]]:
        manager.add_requests(prompts, max_new_tokens=model.generation_config.max_new_tokens)
        return [manager.get_result(timeout=_PATIENCE).generated_tokens for _ in prompts]

    with model.continuous_batching_context_manager(
        model.generation_config, continuous_batching_config=config
    ) as manager:
        yield complete
