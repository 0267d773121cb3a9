"""Compares two models' outputs, in fp32, so that only their weights can set them apart."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedTokenizerBase

from llmtune.core import console
from llmtune.data.formats.layouts import Chat
from llmtune.distributed.precision import cast
from llmtune.models.loading.layered import LayeredModel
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
_NUMBERS_AT_ONCE = 2**22


class OutputGap(NamedTuple):
    mean: float
    worst: float  # the mean for the token of the vocabulary that differs most
    size: float  # of the outputs themselves

    @classmethod
    def between(cls, expected: Tensor, found: Tensor) -> "OutputGap":
        """Compares outputs of shape [positions, vocabulary], or [chats, 1]."""
        size = min(expected.shape[1], found.shape[1])  # an adapter may have resized the vocabulary
        by_token = (expected[:, :size] - found[:, :size]).abs().mean(0).nan_to_num(torch.inf)
        return cls(by_token.mean().item(), by_token.max().item(), max(expected.abs().mean().item(), 1))

    def __str__(self) -> str:
        worst = f", and {self.worst:.2g} for the worst token" if self.worst > self.mean else ""
        return f"{self.mean:.2g} on average{worst}"


def sample_ids(tokenizer: PreTrainedTokenizerBase, positions: int | None = None) -> list[int]:
    """Returns ids to compare on: some text, and then the tokens that a run may have added or trained."""
    text = tokenizer.encode(" ".join(message["content"] for chat in CHATS for message in chat.messages))
    added = sorted(tokenizer.added_tokens_decoder)
    newest = list(dict.fromkeys(added[::-1][:_NEWEST_TOKENS] + added[:_NEWEST_TOKENS]))
    half = positions and positions // 2
    return text[:half] + newest[:half]


def logprobs(model: nn.Module, ids: Sequence[int]) -> Tensor:
    """Returns the log-probabilities [tokens, vocabulary]."""
    return _run(model, [ids]).logits[0].log_softmax(-1).cpu()


def scores(model: nn.Module, sequences: Sequence[list[int]], head: ValueHead | None = None) -> Tensor:
    """Returns the scores [sequences, 1] of a value `head`, or else of a classifier."""
    ends = [(row, len(ids) - 1) for row, ids in enumerate(sequences)]
    if not head:
        logits = _run(model, sequences).logits.cpu()
        # A token classifier has a score for each token.
        return logits if logits.ndim == 2 else logits[tuple(zip(*ends, strict=True))]
    with _only_at(model, ends) as states:
        _run(model, sequences)
    return head(states[0][0])[:, None].detach().cpu()


def likeliest(model: nn.Module, sequences: Sequence[list[int]], starts: Sequence[int]) -> list[list[int]]:
    """Returns the token that the model would choose at each place of a sequence, from its start on."""
    spans = [range(start - 1, len(ids) - 1) for ids, start in zip(sequences, starts, strict=True)]
    with _only_at(model, [(row, index) for row, span in enumerate(spans) for index in span]):
        tokens = _run(model, sequences).logits[0].argmax(-1)
    return [part.tolist() for part in tokens.split(list(map(len, spans)))]


@contextmanager
def runnable(layered: LayeredModel, name: str) -> Iterator[None]:
    """Reads each layer as a pass comes to it, and shows how far the pass is."""
    with ExitStack() as stack:
        advance = stack.enter_context(console.task(f"Computing the outputs of {name}"))
        resident = stack.enter_context(ExitStack())

        def before(path: str, *_: object) -> None:
            _widen(resident.enter_context(layered.holding(path)))

        def after(*_: object) -> None:
            resident.close()
            advance(1 / len(layered.layers))

        for path, layer in layered.layers.items():
            stack.enter_context(layer.register_forward_pre_hook(functools.partial(before, path)))
            stack.enter_context(layer.register_forward_hook(after))
        yield


@torch.no_grad()
def _run(model: Any, sequences: Sequence[Sequence[int]]) -> Any:
    """Runs one batch, so that each layer is read once. No real token sees the padding on the right."""
    pad = model.config.get_text_config().pad_token_id if len(sequences) > 1 else None
    ids = pad_sequence([torch.tensor(row) for row in sequences], True, max(pad or 0, 0))
    _widen(model)
    with _InFp32():
        return model.eval()(input_ids=ids.to(model.device), use_cache=False)


@contextmanager
def _only_at(model: Any, positions: Sequence[tuple[int, int]]) -> Iterator[list[Tensor]]:
    """Gives lm_head only these places of the batch, and keeps its input."""
    states: list[Tensor] = []

    def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        states.append(args[0][tuple(zip(*positions, strict=True))][None])
        return states[-1]

    with model.get_output_embeddings().register_forward_pre_hook(narrow):
        yield states


def _widen(model: nn.Module) -> None:
    """Casts to fp32 all but empty weights and the large matrices, which `_InFp32` widens as they run."""
    for module in model.modules():
        if not isinstance(module, nn.Linear | nn.Embedding):
            weights = module.parameters(recurse=False)
            cast((weight for weight in weights if any(weight.stride())), torch.float32)


class _InFp32(TorchFunctionMode):
    """Widens a few rows of a matrix at a time, since an fp32 copy of even lm_head would take gigabytes."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = (_linear if function is linear else function)(*args, **kwargs or {})
        return result.float() if function is embedding else result


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    parts = weight.split(max(_NUMBERS_AT_ONCE // weight.shape[1], 1))
    wide = torch.empty_like(parts[0], dtype=torch.float32)  # one for all, or the heap grows with every part
    output = torch.cat([linear(input.float(), wide[: len(part)].copy_(part)) for part in parts], -1)
    return output if bias is None else output + bias
