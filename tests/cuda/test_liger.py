"""Liger's real kernels in llmtune's layers, against stock transformers and peft."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.llama import modeling_llama

from forest import assert_like_stock
from llmtune.models.kernels import liger
from reference import curve
from tiny import CHATS, make_model

ALL = ("RMSNorm", "RoPE", "SwiGLU")
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}  # to interpret


@pytest.fixture
def device(device, request):
    if device.type == "cpu":
        request.getfixturevalue("liger_on_cpu")
    return device


@pytest.mark.parametrize(
    ("family", "has_lora", "operators"),
    [
        ("llama", True, ALL),
        ("qwen3", False, ALL),
        ("gemma", True, ("RMSNorm", "RoPE")),
        ("glm", False, ("RMSNorm",)),  # its RoPE pairs neighbours, and its gate is not a layer of its own
    ],
)
@pytest.mark.slow
def test_gradients_are_those_of_the_stock_model(family, has_lora, operators, device, caplog):
    model, rope = make_model(family, **SMALL), modeling_llama.apply_rotary_pos_emb
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    if has_lora:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    assert assert_like_stock(model, device).paths.liger == operators and not caplog.text
    assert modeling_llama.apply_rotary_pos_emb is rope


def test_a_wrong_operator_falls_back_alone(liger_on_cpu, monkeypatch, caplog):
    right = liger.rope
    monkeypatch.setattr(liger, "rope", lambda stock, q, k, cos, sin: right(stock, q, k, cos, -sin))
    assert assert_like_stock(make_model(**SMALL), torch.device("cpu")).paths.liger == ("RMSNorm", "SwiGLU")
    assert "Not using Liger's RoPE: its results differ" in caplog.text


@pytest.mark.slow
def test_it_is_on_by_default_and_both_flags_switch_it(device, train, capsys):
    flags = {"dataset": CHATS[:1], "num_train_epochs": 2, "logging_steps": 1, "use_cpu": device.type == "cpu"}
    curves = []
    for switch in ({}, {"use_liger_kernel": False}, {"enable_liger_kernel": False}):
        curves.append(curve(train(**flags, **switch).history))
        assert ("Liger's" in capsys.readouterr().out) == (not switch)
    assert curves[0] == pytest.approx(curves[1], abs=1e-4)


@pytest.mark.parametrize("flag", ["use_liger_kernel", "enable_liger_kernel"])
def test_asking_for_it_on_a_cpu_is_answered(flag, train, caplog):
    train(**{flag: True})
    assert "Liger's kernels need a CUDA GPU" in caplog.text
