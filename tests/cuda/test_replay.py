"""Decoding with fixed shapes, which a GPU replays as a graph, against the model on whole sequences."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from forest import notices, probed
from llmtune.distributed.precision import Precision, cast
from llmtune.generation.cuda_graph import ReplayedCache
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from tiny import make_model

SHARED = [0, *range(20, 32)]
PROMPTS = [[*SHARED, 5, 6], [0], [0, 40, 41], [*SHARED, 7], [*SHARED, 5, 6]]


@pytest.fixture
def generator(device, monkeypatch):
    monkeypatch.setattr("llmtune.generation.generator._GRAPH_DEVICES", [device.type])
    dtype = torch.float32 if device.type == "cpu" else torch.float16

    def make(model, batch_size=8):
        cast(model.to(device).parameters(), dtype)
        return Generator(probed(model, Precision(dtype, dtype))[0], range(200, 215), Decoding(30), batch_size)

    return make


@pytest.mark.parametrize("batch_size", [8, 2])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {}),
        ("gemma2", {"max_position_embeddings": 32}),
        ("gpt2", {"n_positions": 32}),
        ("qwen3_5_text", {}),
        ("nemotron_h", {}),
    ],
)
def test_each_token_is_the_likeliest_while_others_finish(
    family, changes, batch_size, generator, monkeypatch, caplog
):
    made, batches = generator(model := make_model(family, **changes), batch_size), []
    if batch_size == 2:  # the step then has several shapes
        monkeypatch.setattr("llmtune.generation.cuda_graph._FEWEST_SLOTS_IN_ALL", 1)
        monkeypatch.setattr("llmtune.generation.cuda_graph._FEWEST_SLOTS", 1)

    class Counted(ReplayedCache):
        def _step(self, running):
            prediction = super()._step(running)
            batches.append((len(running), any(capture.graph for capture in self.captures.values())))
            return prediction

    monkeypatch.setattr("llmtune.generation.generator.ReplayedCache", Counted)
    answers = made.generate(PROMPTS, [0] * 5, micro_batch_tokens=16)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        logits = model(torch.tensor([prompt + answer], device=model.device)).logits[0, len(prompt) - 1 : -1]
        assert (logits.amax(1) - logits[range(len(answer)), answer]).max() < 0.02
    assert not notices(caplog) and len(batches) > 16
    assert batches[-1][0] < 5 and batches[-1][1] == (model.device.type == "cuda")


@pytest.mark.parametrize("room", [1e9, 0], ids=["merged", "unmerged"])
def test_a_step_compiles_once_and_whole_while_prompts_come_and_go(room, monkeypatch):
    monkeypatch.setattr("llmtune.generation.generator.free_memory", lambda device: room)
    model = get_peft_model(make_model(), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    made = Generator(probed(model)[0], range(200, 240), Decoding(30, 1.0), 4)
    expected, graphs, steps = made.generate(PROMPTS * 2, range(10), 16), [], []

    def keep_graph(graph, inputs):
        graphs.append(graph)
        return lambda *inputs: steps.append(1) or graph(*inputs)

    class Compiled(ReplayedCache):
        decode = torch.compile(ReplayedCache.decode, backend=keep_graph, fullgraph=True, dynamic=False)

    torch.compiler.reset()
    monkeypatch.setattr("llmtune.generation.generator.KVCache", Compiled)
    assert made.generate(PROMPTS * 2, range(10), 16) == expected and len(set(map(len, expected))) > 2
    assert len(graphs) == 1 and len(steps) >= max(map(len, expected)) - 1  # the first needs no step


def test_gathered_weights_are_merged_and_replayed_under_zero3(generator, monkeypatch):
    model = get_peft_model(make_model(), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    made, steps, adapter_calls = generator(model), [], []
    expected = made.generate(PROMPTS, [0] * 5, 16)
    made.model = made.model.variant(placement=replace(made.model.placement, zero3={"stage": 3}))
    replay = ReplayedCache._replay
    monkeypatch.setattr(ReplayedCache, "_replay", lambda *arguments: steps.append(1) or replay(*arguments))
    adapter = model.base_model.model.model.layers[0].mlp.up_proj.lora_A.default
    adapter.register_forward_hook(lambda *_: adapter_calls.append(1))
    assert made.generate(PROMPTS, [0] * 5, 16) == expected and steps and not adapter_calls

    steps.clear()  # and a later call, in which they are not gathered, must do neither
    monkeypatch.setattr("llmtune.generation.generator.is_whole", lambda model: False)
    assert all(made.generate(PROMPTS, [0] * 5, 16)) and adapter_calls and not steps


@pytest.mark.cuda
def test_a_model_that_waits_for_the_gpu_generates_without_a_graph(caplog):
    model = make_model().to("cuda", torch.float16)
    model.model.norm.register_forward_hook(lambda module, args, output: output * output.any().item())
    made = Generator(probed(model, Precision(torch.float16, torch.float16))[0], (), Decoding(20), 8)
    assert [len(answer) for answer in made.generate(PROMPTS, [0] * 5, 64)] == [20] * 5
    assert "generates without a CUDA graph" in caplog.text
