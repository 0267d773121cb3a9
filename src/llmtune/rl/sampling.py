"""Samples answers from the policy."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from peft import PeftModel
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from llmtune.models.prefix import has_prefix
from llmtune.models.scorer import Scorer


class Sampler(Protocol):
    def sample(self, prompts: Sequence[list[int]], seeds: Sequence[int]) -> list[list[int]]:
        """An answer's ids for each prompt, up to and with its stop token if it reached one.

        They must come from the policy's present weights, at its temperature, with nothing else done to the
        distribution: the loss takes the scorer's probabilities for those that the answer was drawn with.
        """


@dataclass(frozen=True)
class TransformersSampler:
    """`generate` with a key-value cache, on batches of prompts of like length."""

    policy: Scorer
    stops: Collection[int]
    max_new_tokens: int
    batch_size: int

    def sample(self, prompts: Sequence[list[int]], seeds: Sequence[int]) -> list[list[int]]:
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        answers: dict[int, list[int]] = {}
        for start in range(0, len(order), self.batch_size):
            batch = order[start : start + self.batch_size]
            rows = self._generate([prompts[index] for index in batch], [seeds[index] for index in batch])
            answers.update(zip(batch, map(self._until_stop, rows), strict=True))
        return [answers[index] for index in range(len(prompts))]

    def _generate(self, prompts: list[list[int]], seeds: list[int]) -> list[list[int]]:
        lm = self.policy.lm.eval()
        model = lm.get_base_model() if isinstance(lm, PeftModel) else lm
        width, pad = max(map(len, prompts)), min(self.stops)
        ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=lm.device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        noise = _GumbelNoise(seeds, self.policy.temperature, lm.device)
        # A config given to `generate` would still be filled up with the model's top-k, penalties and so on.
        own = model.generation_config
        model.generation_config = GenerationConfig(
            max_new_tokens=self.max_new_tokens,
            eos_token_id=sorted(self.stops),
            pad_token_id=pad,
            use_cache=True,
        )
        # Given a slice of the prompts' states, torch may copy a frozen head's weight once for each prompt.
        dense = model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0].contiguous())
        generate = lm.generate if has_prefix(lm) else model.generate  # peft's may bring another config
        try:
            with dense, self.policy.autocast():
                output = generate(
                    input_ids=ids, attention_mask=mask.to(ids), logits_processor=LogitsProcessorList([noise])
                )
        finally:
            model.generation_config = own
        return output[:, width:].tolist()

    def _until_stop(self, ids: list[int]) -> list[int]:
        return ids[: next((index + 1 for index, token in enumerate(ids) if token in self.stops), None)]


class _GumbelNoise(LogitsProcessor):
    """Turns greedy search into exact sampling. With a generator each, no answer depends on its batch."""

    def __init__(self, seeds: Sequence[int], temperature: float, device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self._temperature = temperature

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        uniform = torch.empty_like(scores)
        for row, generator in zip(uniform, self._generators, strict=True):
            row.uniform_(generator=generator)
        return scores / self._temperature - uniform.log_().neg_().log_()
