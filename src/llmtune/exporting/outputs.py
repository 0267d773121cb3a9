"""Compares two models' outputs, in fp32, so that only their weights can set them apart."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from llmtune.data.formats.layouts import Chat
from llmtune.distributed.precision import cast
from llmtune.distributed.sharding import layers_of
from llmtune.models.value_head import ValueHead

CHATS = [
    Chat([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])
    for question, answer in (
        ("What is the capital of Peru?", "Lima, which lies on the Pacific coast."),
        ("Add 17 and 25.", "I cannot say."),
        ("Why is the sea salty?", "Rivers carry minerals into it, and only the water evaporates. " * 6),
    )
]
_NEWEST_TOKENS = 32


class Difference(NamedTuple):
    mean: float
    worst: float  # the mean for the token of the vocabulary that differs most
    size: float  # of the outputs themselves

    @classmethod
    def between(cls, expected: Tensor, found: Tensor) -> "Difference":
        """Compares outputs of shape [positions, vocabulary], or [chats, 1]."""
        size = min(expected.shape[1], found.shape[1])  # an adapter may have resized the vocabulary
        by_token = (expected[:, :size] - found[:, :size]).abs().mean(0).nan_to_num(torch.inf)
        return cls(by_token.mean().item(), by_token.max().item(), max(expected.abs().mean().item(), 1))

    def __str__(self) -> str:
        worst = f", and {self.worst:.2g} for the worst token" if self.worst > self.mean else ""
        return f"{self.mean:.2g} on average{worst}"


def sample_ids(tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    """Returns ids to compare on: some text, and the tokens that a run may have added or trained."""
    texts = [tokenizer.encode(" ".join(message["content"] for message in chat.messages)) for chat in CHATS]
    added = sorted(tokenizer.added_tokens_decoder)
    return [*texts, texts[0] + added[:_NEWEST_TOKENS] + added[-_NEWEST_TOKENS:]]


@torch.no_grad()
def outputs(
    model: nn.Module, sequences: Sequence[list[int]], head: ValueHead | None = None, scores: bool = False
) -> Tensor:
    """Returns log-probabilities, or else a classifier's `scores` or those of a value `head`."""
    found = []
    with ExitStack() as stack:
        _widen(model, stack)
        for ids in sequences:
            inputs = torch.tensor([ids], device=next(model.parameters()).device)
            result = model.eval()(
                input_ids=inputs, use_cache=False, **({"output_hidden_states": True} if head else {})
            )
            if head:
                found.append(head(result.hidden_states[-1][0, -1:])[None])
            else:
                found.append(result.logits if scores else result.logits[0].log_softmax(-1))
    return torch.cat(found).float().cpu()


@torch.no_grad()
def likeliest(model: nn.Module, sequences: Sequence[list[int]]) -> list[list[int]]:
    with ExitStack() as stack:
        _widen(model, stack)
        inputs = (torch.tensor([ids], device=next(model.parameters()).device) for ids in sequences)
        return [model.eval()(input_ids=ids, use_cache=False).logits[0].argmax(-1).tolist() for ids in inputs]


def _widen(model: nn.Module, stack: ExitStack) -> None:
    """Casts to fp32 one layer at a time, since the whole model may not fit. Do not reuse the model."""
    layers = layers_of(model)
    inside = {weight for layer in layers for weight in layer.parameters()}
    cast((weight for weight in model.parameters() if weight not in inside), torch.float32)
    stored: dict[nn.Parameter, Tensor] = {}

    def before(layer: nn.Module, _: object) -> None:
        stored.update((weight, weight.data) for weight in layer.parameters() if weight.is_floating_point())
        cast(stored, torch.float32)

    def after(*_: object) -> None:
        for weight, data in stored.items():
            weight.data = data
        stored.clear()

    for layer in layers:
        stack.enter_context(layer.register_forward_pre_hook(before))
        stack.enter_context(layer.register_forward_hook(after))
