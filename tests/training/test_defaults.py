"""The defaults that follow the model and the run's length, and that a resumed run keeps."""

import json

import pytest
import torch
import yaml
from transformers import LlamaConfig

from llmtune import UsageError
from llmtune.stages.registry import load_stage
from llmtune.training import rates
from llmtune.training.rates import Rate, layer_weights
from mishaps import Crash
from reference import curve, saved_weights
from tiny import CHATS, PAIRS, TEMPLATE, save_model


def size(layers, width):
    return layer_weights(LlamaConfig(num_hidden_layers=layers, hidden_size=width))


def saved(result):
    return yaml.safe_load((result.output_dir / "llmtune.yaml").read_text())


@pytest.mark.parametrize(
    ("stage", "method", "lowest", "highest"),
    [
        ("sft", "lora", 1e-4, 5e-4),
        ("sft", "full", 5e-6, 5e-6),
        ("dpo", "lora", 5e-6, 1e-5),
        ("dpo", "full", 5e-7, 5e-7),
        ("kto", "lora", 5e-6, 1e-5),
        ("ppo", "lora", 1e-5, 1e-5),
        ("grpo", "lora", 5e-6, 4e-5),
    ],
)
def test_8b_gets_a_published_rate_and_larger_models_lower_ones(stage, method, lowest, highest):
    small, medium, large, huge = (
        load_stage(stage).rates[method].at(size(*shape))
        for shape in ((30, 576), (24, 2048), (32, 4096), (80, 8192))
    )
    assert lowest <= large <= highest and small > medium > large > huge


def test_a_run_takes_its_models_rate_after_a_warm_up_and_records_both(train, monkeypatch):
    monkeypatch.setattr("llmtune.training.stage.layer_weights", lambda config: size(32, 4096))
    result = train(stage="dpo", dataset=PAIRS, learning_rate=None, max_steps=20, logging_steps=1)
    assert curve(result.history, "learning_rate")[:3] == pytest.approx([0, 5e-6, 1e-5])
    assert (saved(result)["learning_rate"], saved(result)["warmup_steps"]) == (1e-5, 2)


@pytest.mark.parametrize(
    "flags", [{"max_steps": 1}, {"max_steps": 20, "lr_scheduler_type": "constant"}], ids=str
)
def test_a_short_or_constant_run_has_no_warm_up(flags, train):
    result = train(**flags)
    assert curve(result.history, "learning_rate")[0] == 1e-2 and saved(result)["warmup_steps"] == 0


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_resumed_run_keeps_its_defaults_when_llmtunes_change(overwrite, train, tmp_path, monkeypatch):
    flags = {"learning_rate": None, "max_steps": 10, "save_steps": 4, "overwrite_output_dir": overwrite}
    unbroken = train(**flags)
    with pytest.raises(ConnectionAbortedError):
        train([Crash()], output_dir=tmp_path / "run", **flags)
    monkeypatch.setitem(rates.SUPERVISED, "lora", Rate(0.1, 0.1))
    monkeypatch.setattr("llmtune.training.defaults._WARMUP_PARTS", 2)
    resumed = train([Crash(1)], output_dir=tmp_path / "run", **flags)
    torch.testing.assert_close(
        saved_weights(resumed.output_dir), saved_weights(unbroken.output_dir), atol=0, rtol=0
    )


def test_a_run_that_starts_over_takes_todays_defaults(train, tmp_path, monkeypatch):
    flags = {"learning_rate": None, "max_steps": 6, "save_steps": 4, "output_dir": tmp_path / "run"}
    with pytest.raises(ConnectionAbortedError):
        train([Crash()], **flags)
    monkeypatch.setitem(rates.SUPERVISED, "lora", Rate(0.1, 0.1))
    assert saved(train(**flags, overwrite_output_dir=True))["learning_rate"] == 0.1


REASONING = TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}"


@pytest.mark.parametrize(
    ("positions", "template", "expected"),
    [(600, TEMPLATE, 300), (8192, TEMPLATE, 1024), (32768, REASONING, 4096)],
    ids=["short", "chat", "reasoning"],
)
@pytest.mark.parametrize("stage", ["grpo", "distill"])
def test_completions_get_room_that_suits_the_model(stage, positions, template, expected, command, tmp_path):
    model = save_model(tmp_path / "model", template=template, max_position_embeddings=positions)
    by_hand = (
        {"reward_function": "text"} if stage == "grpo" else {"teacher_model": model, "distill_on": "samples"}
    )
    (data := tmp_path / "chats.json").write_text(json.dumps(CHATS))
    printed = command("check", stage=stage, model_name_or_path=model, dataset=data, **by_hand)
    assert f"up to {expected:,} new tokens" in printed.out


@pytest.fixture
def experts(tmp_path):
    return save_model(tmp_path / "experts", "qwen3_moe", router_aux_loss_coef=0.5)


@pytest.mark.parametrize(
    ("flags", "is_added"),
    [
        ({}, False),
        ({"moe_aux_loss_coef": "config"}, True),
        ({"finetuning_type": "full"}, True),
        ({"finetuning_type": "full", "stage": "dpo", "dataset": PAIRS}, False),
    ],
    ids=["lora", "asked", "full", "dpo"],
)
def test_the_router_loss_is_added_only_where_sft_trains_the_router(flags, is_added, train, experts):
    flags = {"model_name_or_path": experts, "max_steps": 1, **flags}
    found, without = (curve(train(**case).history)[0] for case in (flags, flags | {"moe_aux_loss_coef": 0}))
    # Balanced routing to two experts gives 2, times the coefficient.
    assert found - without > 0.5 if is_added else found == without


def test_a_constant_reward_leaves_a_mixtures_adapter_alone(train, experts):
    flags = {
        "max_new_tokens": 4,
        "max_steps": 2,
        "reward_function": lambda completions: [1] * len(completions),
    }
    weights = saved_weights(train(stage="grpo", model_name_or_path=experts, **flags).output_dir)
    assert not any(weight.any() for name, weight in weights.items() if "lora_B" in name)


def test_a_router_loss_is_refused_for_a_model_without_one(train):
    with pytest.raises(UsageError, match="this model has no router loss"):
        train(moe_aux_loss_coef=0.1)
