"""The trace against real passes, and the budget that is chosen from it."""

import pytest
import torch
import yaml
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import llmtune
from forest import example, tokens
from llmtune.stages.settings import parse_settings
from llmtune.training.launch import launching
from llmtune.training.loading import load_model
from llmtune.training.memory import budget, deployment
from llmtune.training.memory.deployment import Deployment
from llmtune.training.memory.savings import Savings
from llmtune.training.memory.trace import Tracer
from llmtune.training.monitor.events import Events
from llmtune.training.plan import make_plan
from reference import curve, saved_weights
from tiny import PAIRS, chat, save_model

DEEP = {"num_hidden_layers": 8, "intermediate_size": 256}


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("deep"), **DEEP)


@pytest.fixture
def room(monkeypatch):
    """Gives the device that many bytes for its tensors."""
    monkeypatch.setattr(budget, "_PYTHON_BYTES", 0)
    return lambda size: monkeypatch.setattr(deployment, "device_memory", lambda device: int(size))


def allocated_peak(work):
    """Reads the peak from the events of torch's own allocator."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(sizes).cumsum(0).max())


@pytest.mark.parametrize(
    ("family", "flags", "savings"),
    [
        ("llama", {}, Savings()),
        ("llama", {"finetuning_type": "full"}, Savings(5)),
        ("llama", {"finetuning_type": "freeze", "freeze_trainable_layers": 3}, Savings()),
        ("llama", {"stage": "rm", "dataset": PAIRS}, Savings(8, tile_tokens=100)),
        ("gemma2", {}, Savings()),  # whose soft-cap makes attention keep its weights
        ("qwen3_moe", {}, Savings()),
    ],
    ids=str,
)
def test_a_trace_of_a_few_layers_has_the_peak_of_a_real_pass(family, flags, savings, settings, tmp_path):
    stage, config = parse_settings(
        settings(model_name_or_path=save_model(tmp_path / "m", family, **DEEP), **flags)
    )
    examples = [example(tokens(300, seed), 299) for seed in (0, 1)]
    with launching(stage, config, dry=True) as launch:
        model = load_model(plan := make_plan(stage, launch, Events([]))).train()
        traced = Tracer(plan, model.paths).trace(examples, Deployment.of(plan), savings).total
    savings.apply(model, (), torch.device("cpu"), {})

    def real_pass():
        with model.fast_paths():
            output = model(model.collate(examples))
            (output.logprobs.sum() + output.end_values.sum()).backward()

    real_pass()  # it leaves the gradients behind
    assert traced.peak == pytest.approx(allocated_peak(real_pass), rel=0.1)
    if flags.get("finetuning_type") == "full":  # torch's counter misses the products that are in place
        with FlopCounterMode(display=False) as counter:
            real_pass()
        assert traced.flops == pytest.approx(counter.get_total_flops(), rel=0.05)


def test_a_long_shared_prefix_is_computed_once_a_step(train):
    rows, sizes = [chat(f"Row {n}?", "Yes.", system="Mind the tide. " * 60) for n in range(8)], []
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: sizes.append(args[0].numel()) if isinstance(module, torch.nn.Embedding) else None
    ):
        train(dataset=rows, per_device_train_batch_size=8)
    assert sum(size > 500 for size in sizes) == 1


@pytest.mark.slow
def test_less_memory_brings_each_saving_in_turn_and_the_same_weights(
    deep_model, train, settings, room, monkeypatch, capsys
):
    rows = [chat(f"{number}?", "~" * 500) for number in range(2)]
    monkeypatch.setattr(budget, "_FEWEST_TILE_TOKENS", 128)
    flags = {"model_name_or_path": deep_model, "dataset": rows, "optim": "sgd"}
    roomy, memory = train(**flags), llmtune.check(**settings(**flags)).findings["memory"]
    activations, choices = memory["parts"]["activations"], []
    for share in (0.5, 0.1):
        room(memory["estimate_bytes"] - (1 - share) * activations)
        tight = train(**flags)
        layers = [layer.gradient_checkpointing for layer in tight.model.get_decoder().layers]
        assert layers == sorted(layers, reverse=True)
        assert curve(tight.history, "grad_norm") == pytest.approx(curve(roomy.history, "grad_norm"), rel=1e-4)
        torch.testing.assert_close(saved_weights(tight.output_dir), saved_weights(roomy.output_dir))
        choices.append((sum(layers), "MLPs in tiles" in capsys.readouterr().out))
    assert (0, False) < choices[0] < (8, False) and choices[1] == (8, True)


def test_less_memory_first_gives_smaller_micro_batches(deep_model, settings, room):
    flags = settings(model_name_or_path=deep_model, per_device_train_batch_size=16)
    flags["dataset"] = [chat(f"{number}?", "~" * 60) for number in range(16)]
    memory = llmtune.check(**flags).findings["memory"]
    room(memory["estimate_bytes"] - memory["parts"]["activations"] / 2)
    found = llmtune.check(**flags).findings
    assert 100 < found["tokens_per_row"] < 256 and not found["savings"] and found["memory"]["fits"]


def test_checkpointing_starts_when_a_pair_would_not_fit(deep_model, train, settings, room):
    long, found = "~" * 400, []
    pairs = [(long, "Yes.", "No."), ("Well?", "a" + long, "b" + long)]
    records = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs]
    flags = {"stage": "rm", "model_name_or_path": deep_model}
    room(1.4 * llmtune.check(**settings(dataset=records[:1], **flags)).memory_bytes)
    for record, packing in ((records[0], True), (records[1], True), (records[0], False)):
        run = train(dataset=[record], packing=packing, **flags).output_dir
        found.append(yaml.safe_load((run / "llmtune.yaml").read_text())["activation_checkpointing"])
    assert found == [False, True, True]


def test_a_model_that_cannot_be_traced_still_trains(train, room, caplog):
    def read_values(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            inputs[0].unique()

    room(1e6)
    with torch.nn.modules.module.register_module_forward_pre_hook(read_values):
        assert train().model.get_decoder().layers[-1].gradient_checkpointing
    assert caplog.text.count("cannot be traced") == 1


def test_mps_has_only_its_share_of_the_memory(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 12345)
    assert deployment.device_memory(torch.device("mps")) == 12345
