"""Tiled MLPs and offloaded checkpoints, against stock transformers and peft."""

import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model

from forest import FOREST, SEQUENCES, gradients, probed
from llmtune.training.memory.savings import Savings
from reference import curve, mean_loss, saved_weights
from tiny import PAIRS, make_model, save_model


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "qwen3_moe", "gpt_oss", "qwen3_next", "bloom"])
def test_the_gradient_is_that_of_stock_transformers(family):
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0) if family == "gpt2" else {}
    model, sizes = make_model(family, **no_dropout), []
    wrapper = probed(model)[0].train()
    expected = gradients(model, mean_loss(model, SEQUENCES))
    Savings(2, offloads=True, tile_tokens=7).apply(wrapper, (), model.device, {})
    with wrapper.fast_paths():
        found = gradients(model, -wrapper(wrapper.collate(FOREST)).logprobs.mean())
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)

    for name, module in model.named_modules():
        if ".mlp." in name and name.endswith(("act_fn", "act", "gelu_impl")):
            module.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[-2]))
    wrapper.infer(FOREST, 1000)
    assert family == "gpt_oss" or max(sizes) <= 14  # a token has a row for each of two experts


def test_only_the_last_layers_input_waits_on_the_device(device):
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model, inputs = get_peft_model(make_model(num_hidden_layers=5), lora).to(device), []
    wrapper = probed(model)[0].train()
    found = []
    for layer in model.get_decoder().layers:
        layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    for offloads, alive in ((False, [True] * 5), (True, [False] * 4 + [True])):
        Savings(5, offloads).apply(wrapper, (), device, {})
        inputs.clear()
        with wrapper.fast_paths():
            loss = wrapper(wrapper.collate(FOREST)).logprobs.sum()
            assert [storage() is not None for storage in inputs] == alive
            found.append(torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad]))
    torch.testing.assert_close(*found)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"quantization_bit": 4}, {"stage": "dpo", "dataset": PAIRS}], ids=str)
def test_the_flags_leave_a_run_on_experts_as_it_was(flags, train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("llmtune.training.memory.budget._FEWEST_TILE_TOKENS", 8)
    flags = flags | {"model_name_or_path": save_model(tmp_path / "experts", "qwen3_moe")}
    plain, saving = (
        train(optim="sgd", **flags, tiled_mlp=is_on, activation_offloading=is_on) for is_on in (False, True)
    )
    assert capsys.readouterr().out.count("checkpoints offloaded to the host; MLPs in tiles of 8 tokens") == 1
    assert curve(saving.history, "grad_norm") == pytest.approx(curve(plain.history, "grad_norm"), rel=1e-4)
    torch.testing.assert_close(saved_weights(saving.output_dir), saved_weights(plain.output_dir))
