"""Examples that share prefixes in every way, and a model's results on them beside stock transformers'."""

import random

import torch

from llmtune.data.examples import Example, TokenSequence
from llmtune.distributed.precision import Precision, cast
from llmtune.models.placement import Placement
from llmtune.models.probe import choose_paths
from llmtune.models.wrapper import ModelWrapper
from reference import mean_loss
from tiny import VOCABULARY

FP32 = Precision(torch.float32, torch.float32)


def tokens(count, seed):
    return random.Random(seed).choices(range(4, VOCABULARY), k=count)


def example(ids, prompt_length):
    return Example(0, [TokenSequence(ids, [index >= prompt_length for index in range(len(ids))])])


SYSTEM, QUESTION = tokens(12, 0), tokens(9, 1)
# Nested prefixes, a duplicate, a sequence that is another's start, labels in a shared part, and two loners.
FOREST = [
    example(SYSTEM + QUESTION + tokens(7, 2), 21),
    example(tokens(19, 3), 5),
    example(SYSTEM + QUESTION + tokens(11, 4), 15),
    example(SYSTEM + tokens(4, 5), 13),
    example(SYSTEM + QUESTION, 3),
    example(SYSTEM + tokens(4, 5), 14),
    example(tokens(2, 6), 1),
]
SEQUENCES = [(tree.sequences[0].ids, tree.sequences[0].labels) for tree in FOREST]


def probed(model, precision=FP32, pack=True):
    placement = Placement(model.device, precision, packing=pack)
    paths = choose_paths(model, placement, tokens(40, 9))
    return ModelWrapper(model, placement, paths), paths.describe(model)


def score(model, examples):
    with model.fast_paths():
        return model(model.collate(examples))


def notices(caplog):
    """Returns what llmtune has logged. On a GPU, torch's compiler logs too."""
    return [record.message for record in caplog.records if record.name.startswith("llmtune")]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def assert_like_stock(model, device, dtype=None):
    """Compares gradients with those of the model in fp32, and returns the wrapper. A GPU computes in bf16."""
    dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
    expected = gradients(model, mean_loss(model, SEQUENCES))
    cast(model.to(device).parameters(), dtype)
    wrapper, _ = probed(model, Precision(dtype, dtype))
    with wrapper.fast_paths():
        found = gradients(model, -wrapper(wrapper.collate(FOREST)).logprobs.mean())
    ours, stock = (
        torch.cat([gradients[name].flatten().float().cpu() for name in expected])
        for gradients in (found, expected)
    )
    assert (ours - stock).norm() < (1e-4 if dtype == torch.float32 else 0.1) * stock.norm()
    return wrapper
