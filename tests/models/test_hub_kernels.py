import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from llmtune import UsageError
from llmtune.core.config.model_options import LoaderConfig
from llmtune.models.loading import hub_kernels
from llmtune.models.loading.locations import Location, from_pretrained
from mishaps import Crash
from reference import assert_same, curve, load_plain
from tiny import CHATS, PAIRS, make_model, save_classifier


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch, tmp_path):
    """There is no network and no cached kernel, and transformers chooses kernels as it does on an H100."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path / "kernels"))
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_device_type", lambda *_: "cuda")
    if request.param == "cpu":
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda device=None: (9, 0))
    return request.param


def test_every_command_loads_without_a_network(device, train, ppo, export, predict, chat_model, tmp_path):
    with pytest.raises((OSError, ValueError), match="kernels-community"):
        AutoModelForCausalLM.from_pretrained(chat_model, device_map=device)
    hardware = {"use_cpu": device == "cpu"}
    result = train(**hardware)
    assert_same(load_plain(export(result, export_device=device), use_kernels=False), result.model, atol=1e-3)
    assert predict(result.output_dir, CHATS[:1], max_new_tokens=2, **hardware)
    assert curve(train(stage="dpo", dataset=PAIRS, ref_model=chat_model, **hardware).history)
    judge = {"reward_model": save_classifier(tmp_path / "judge"), "reward_label": "1"}
    assert curve(ppo(max_steps=1, **judge, **hardware).history, "reward")
    in_memory = train(model_name_or_path=load_plain(chat_model, use_kernels=False), **hardware)
    assert in_memory.model.active_peft_config.base_model_name_or_path == str(chat_model)


def test_a_full_run_resumes_without_a_network(device, train, tmp_path):
    flags = {"finetuning_type": "full", "save_steps": 1, "use_cpu": device == "cpu"}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(2)], output_dir=tmp_path / "stopped", **flags)
    assert_same(train(output_dir=tmp_path / "stopped", **flags).model, train(**flags).model, atol=1e-2)


def test_the_flag_without_a_network_names_the_cause(device, train, export, command, sft_run):
    cause, flags = "--use_kernels cannot get its kernels from the Hub", {"use_cpu": device == "cpu"}
    for start in ({}, {"stage": "pt", "dataset": [{"text": "Fog."}], "train_from_scratch": True}):
        with pytest.raises(UsageError, match=cause):
            train(use_kernels=True, **flags, **start)
    with pytest.raises(UsageError, match=cause):
        export(sft_run, use_kernels=True, export_device=device)
    assert (
        "trust_remote"
        not in command("chat", cause, model=sft_run, prompt="Hi", use_kernels=True, **flags).err
    )


def test_a_kernel_that_fails_is_not_taken_for_the_models_own_code(device, chat_model):
    at, options = Location(str(chat_model)), LoaderConfig(model_name_or_path=str(chat_model))
    with pytest.raises(UsageError, match=r"Cannot load the weights.*kernels-community"):
        from_pretrained(AutoModelForCausalLM.from_pretrained, "weights", at, options, device_map=device)


def test_the_flag_may_change_on_resuming(train, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **_: calls.append(model))
    flags = {"output_dir": tmp_path / "stopped", "save_steps": 1}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(2)], **flags)
    assert not calls
    resumed = train(use_kernels=True, **flags)
    assert calls == [resumed.model.get_base_model()]
    assert_same(resumed.model, train().model)


def test_a_config_cannot_ask_for_a_kernel(train, chat_model, tmp_path):
    config = shutil.copytree(chat_model, tmp_path / "model") / "config.json"
    hub_kernel = {"attn_implementation": "kernels-community/flash-attn2"}
    config.write_text(json.dumps(json.loads(config.read_text()) | hub_kernel))
    with pytest.raises(UsageError, match="Add --use_kernels to allow that, or use --flash_attn disabled"):
        train(model_name_or_path=config.parent)
    assert_same(
        train(model_name_or_path=config.parent, flash_attn="disabled").model, train().model, atol=1e-3
    )


def test_flash_attention_and_fp8_do_not_fall_back_on_the_hub(monkeypatch):
    llama, gpt_oss = make_model().config, make_model("gpt_oss").config
    monkeypatch.setattr(hub_kernels, "is_flash_attn_2_available", lambda: True)
    hub_kernels.refuse_hub_kernels(llama, "flash_attention_2", "llama")
    with pytest.raises(UsageError, match="or use --flash_attn auto"):
        hub_kernels.refuse_hub_kernels(gpt_oss, "flash_attention_2", "gpt-oss")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    llama.quantization_config = {"quant_method": "fp8"}
    with pytest.raises(UsageError, match="For the fp8 weights of llama"):
        hub_kernels.refuse_hub_kernels(llama, None, "llama")
