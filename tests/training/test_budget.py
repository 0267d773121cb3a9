import json

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from forest import example, probed, score, tokens
from llmtune.core.config.model_options import LoaderConfig
from llmtune.core.config.tuning_options import TuningConfig
from llmtune.distributed.precision import Precision
from llmtune.models.kernels.attention import FLEX, PORTABLE, TORCH_FLASH
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.lora import Lora
from llmtune.models.placement import Placement
from llmtune.models.wrapper import FastPaths, ModelWrapper
from llmtune.training.memory import budget
from llmtune.training.memory.activations import Footprint, footprint_of
from reference import curve
from tiny import chat, make_model, save_model


@pytest.fixture
def plan(monkeypatch):
    """For a frozen 7B model in bf16, on a GPU with this many GiB."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(), dtype=torch.bfloat16).requires_grad_(False)

    def run(gibibytes, longest, requested=None):
        monkeypatch.setattr(budget, "device_memory", lambda device: gibibytes * 2**30)
        precision = Precision(torch.bfloat16, torch.float32)
        wrapper = ModelWrapper(model, Placement(torch.device("cuda"), precision), FastPaths())
        return budget.Memory.of(wrapper, [], longest, budget.Shares(), Footprint()).choose(requested, 0, 0)

    return run


def test_more_memory_gives_longer_rows(plan):
    assert 256 < plan(24, 256)[0] < plan(80, 256)[0]


def test_checkpointing_starts_when_one_sequence_would_not_fit(plan):
    assert [plan(24, longest)[1] for longest in (256, 4096)] == [False, True]
    assert plan(24, 4096, requested=False) == (4096, False)


def test_a_long_shared_prefix_is_computed_once_a_step(train):
    rows, sizes = [chat(f"Row {n}?", "Yes.", system="Mind the tide. " * 60) for n in range(8)], []
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: sizes.append(args[0].numel()) if isinstance(module, torch.nn.Embedding) else None
    ):
        train(dataset=rows, per_device_train_batch_size=8)
    assert sum(size > 500 for size in sizes) == 1


def test_checkpointing_starts_when_a_pair_would_not_fit(train, monkeypatch):
    monkeypatch.setattr(
        budget, "bytes_per_token", lambda config, precision, recomputes: 1 if recomputes else 10**9
    )
    monkeypatch.setattr(budget, "device_memory", lambda device: 10**12)  # room for 600 tokens
    long, found = "~" * 400, []
    for prompt, chosen, rejected in ((long, "Yes.", "No."), ("Well?", "a" + long, "b" + long)):
        run = train(
            stage="rm", dataset=[{"prompt": prompt, "chosen": chosen, "rejected": rejected}]
        ).output_dir
        found.append(yaml.safe_load((run / "llmtune.yaml").read_text())["activation_checkpointing"])
    assert found == [False, True]


def test_only_the_layers_that_memory_demands_are_checkpointed(train, command, monkeypatch, chats, tmp_path):
    flags = {"model_name_or_path": save_model(tmp_path / "deep", num_hidden_layers=8), "dataset": chats}
    roomy, counts = train(**flags), []
    for room in (3e6, 2.4e6):
        monkeypatch.setattr(budget, "device_memory", lambda device, room=room: int(room))
        tight = train(**flags)
        layers = [layer.gradient_checkpointing for layer in tight.model.get_decoder().layers]
        assert layers == sorted(layers, reverse=True)
        assert curve(tight.history, "grad_norm") == pytest.approx(curve(roomy.history, "grad_norm"), rel=1e-4)
        assert json.loads(command("check", json=True, **flags).out)["checkpointed_layers"] == sum(layers)
        counts.append(sum(layers))
    assert 0 < counts[0] < counts[1] < 8


def memory_of(model, kernels, longest, device="cuda", dtype=torch.bfloat16):
    options = LoaderConfig(model_name_or_path="tiny")
    method = Lora(TuningConfig(), ModelSource(options, None, model.config, None, None))
    footprint = footprint_of(
        model, method, kernels, has_liger=False, is_whole=True, device=torch.device(device)
    )
    return budget.Memory(
        model, Placement(torch.device(device), Precision(dtype, dtype)), 0, 1, longest, footprint
    )


def test_plain_attention_is_counted_for_gpt_oss_unless_a_kernel_takes_its_sinks():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt_oss", num_hidden_layers=24))
    plain, flexible = (memory_of(model, (*fast, *PORTABLE), 2048) for fast in ([TORCH_FLASH], [FLEX]))
    assert 2048 * (plain.per_token(0) - flexible.per_token(0)) == pytest.approx(51.5e9, rel=0.01)


def test_mps_has_only_its_share_of_the_memory_and_keeps_attentions_weights(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 12345)
    assert budget.device_memory(torch.device("mps")) == 12345
    short, long = (memory_of(make_model(), PORTABLE, longest, "mps").per_token(0) for longest in (100, 10000))
    assert long > 10 * short


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_the_estimate_covers_what_plain_attention_really_keeps(family):
    model, saved = make_model(family), {}
    wrapper, _ = probed(model)

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        score(wrapper, [example(tokens(600, 0), 599)])
    estimate = 600 * memory_of(model, wrapper.paths.kernels, 600, "cpu", torch.float32).per_token(0)
    assert sum(saved.values()) < estimate < 3 * sum(saved.values())
