"""Generates with transformers' `generate`, which knows every kind of cache, but forces our tokens on it."""

import itertools
from collections.abc import Sequence

import torch
from peft import PeftModel
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from llmtune.data.batches import Span
from llmtune.generation.sampling import Decoding, PartialCompletion, extend
from llmtune.models.modules import has_prefix, without_peft
from llmtune.models.vision.inputs import Vision


def generate_padded(
    lm: PreTrainedModel | PeftModel,
    completions: Sequence[PartialCompletion],
    decoding: Decoding,
    batch_size: int,
    vision: Vision | None,
    span: Span,
) -> None:
    def kind(completion: PartialCompletion) -> tuple[int, int]:
        """One that may outgrow RoPE's original length goes alone, or it would change the others."""
        may_outgrow = span(len(completion.prompt) + completion.limit) > span(1)
        return completion.limit, id(completion) if may_outgrow else 0

    waiting = sorted(completions, key=lambda completion: (len(completion.prompt), completion.prompt))
    for start in range(0, len(waiting), batch_size):
        # A finished completion stays in its batch, and must not run out of positions.
        batch = waiting[start : start + batch_size]
        for _, group in itertools.groupby(batch, key=kind):
            _generate_batch(lm, list(group), decoding, vision)


def _generate_batch(
    lm: PreTrainedModel | PeftModel,
    completions: list[PartialCompletion],
    decoding: Decoding,
    vision: Vision | None,
) -> None:
    model, prompts = without_peft(lm), [completion.prompt for completion in completions]
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=lm.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])

    def pick(_: Tensor, logits: Tensor) -> Tensor:
        active = [index for index, completion in enumerate(completions) if completion.is_open]
        picked = logits * 0
        picked[active, extend([completions[index] for index in active], logits[active], decoding)] = 1
        return picked.nan_to_num_()

    def are_finished(*_: Tensor) -> Tensor:
        return torch.tensor([not completion.is_open for completion in completions], device=ids.device)

    # A config given to `generate` would still be filled up with the model's top-k, penalties and so on.
    saved_config = model.generation_config
    model.generation_config = GenerationConfig(max_new_tokens=completions[0].limit, use_cache=True)
    generate = lm.generate if has_prefix(lm) else model.generate  # peft's may bring another config
    # Given a slice of the prompts' states, torch may copy a frozen head's weight once for each prompt.
    try:
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0].contiguous()):
            generate(
                **vision.image_inputs(lm, ids) if vision and ids.min() < 0 else {"input_ids": ids},
                attention_mask=mask.to(ids),
                logits_processor=LogitsProcessorList([pick]),
                stopping_criteria=StoppingCriteriaList([are_finished]),
            )
    finally:
        model.generation_config = saved_config
