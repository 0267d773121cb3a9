"""Decoding with fixed shapes, which a GPU replays as a graph, against the model on whole sequences."""

import pytest
import torch

from forest import probed
from llmtune.distributed.precision import Precision, cast
from llmtune.generation.cuda_graph import ReplayedCache
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from tiny import make_model

SHARED = [0, *range(20, 32)]
PROMPTS = [[*SHARED, 5, 6], [0], [0, 40, 41], [*SHARED, 7], [*SHARED, 5, 6]]


@pytest.fixture
def generator(device, request):
    if device.type == "cpu":
        request.getfixturevalue("flash_on_cpu")
    dtype = torch.float32 if device.type == "cpu" else torch.float16

    def make(model):
        cast(model.to(device).parameters(), dtype)
        return Generator(probed(model, Precision(dtype, dtype))[0], range(200, 215), Decoding(30), 8)

    return make


@pytest.mark.parametrize(("family", "changes"), [("qwen3", {}), ("gpt2", {"n_positions": 32})])
def test_each_token_is_the_likeliest_while_others_finish(family, changes, generator, monkeypatch, caplog):
    made, batches = generator(model := make_model(family, **changes)), []

    class Counted(ReplayedCache):
        def add(self, tokens):
            super().add(tokens)
            batches.append((len(tokens), self._graph is not None))

    monkeypatch.setattr("llmtune.generation.generator.ReplayedCache", Counted)
    answers = made.generate(PROMPTS, [0] * 5, budget=16)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        logits = model(torch.tensor([prompt + answer], device=model.device)).logits[0, len(prompt) - 1 : -1]
        assert (logits.amax(1) - logits[range(len(answer)), answer]).max() < 0.02
    assert not caplog.text and len(batches) > 16
    assert batches[-1][0] < 5 and batches[-1][1] == (model.device.type == "cuda")


@pytest.mark.cuda
def test_a_model_that_waits_for_the_gpu_generates_without_a_graph(caplog):
    model = make_model().to("cuda", torch.float16)
    model.model.norm.register_forward_hook(lambda module, args, output: output * output.any().item())
    made = Generator(probed(model, Precision(torch.float16, torch.float16))[0], (), Decoding(20), 8)
    assert [len(answer) for answer in made.generate(PROMPTS, [0] * 5, 64)] == [20] * 5
    assert "generates without a CUDA graph" in caplog.text
