import pytest

from mishaps import Crash
from reference import adapted, assert_same, load_plain
from sweeps import sweep
from tiny import WITH_SHARED_EXPERTS, save_model


@pytest.mark.parametrize("family", sweep([*WITH_SHARED_EXPERTS, "qwen3_next"], quick=["glm4_moe"]))
def test_a_stage_with_or_without_experts_stacks_on_either_kind(family, train, tmp_path):
    deep = {} if family == "qwen3_next" else {"num_hidden_layers": 3}  # so that peft shortens the targets
    base = save_model(tmp_path / family, family, **deep)
    without = train(model_name_or_path=base, lora_expert_rank=0)
    added = train(model_name_or_path=without.output_dir)
    again = train(model_name_or_path=added.output_dir, lora_expert_rank=0)
    continued = train(model_name_or_path=base, adapter_name_or_path=again.output_dir)
    for result in (without, added, again, continued):
        reloaded = load_plain(result.output_dir)
        assert {"gate_proj", "up_proj", "down_proj"} <= adapted(result.model) == adapted(reloaded)
        assert ("experts" in adapted(reloaded)) == (result is not without)
        assert not (result.output_dir / "base").exists()
        assert_same(reloaded, result.model)


def test_a_released_run_that_adapted_the_experts_resumes_and_exports(train, export, tmp_path, monkeypatch):
    command = {"model_name_or_path": save_model(tmp_path / "model", "deepseek_v3"), "save_steps": 1}
    command["lora_expert_rank"] = 0
    with monkeypatch.context() as released:
        for module in ("lora", "targets"):
            released.setattr(f"llmtune.models.methods.{module}.EXPERT_LAYERS", set())
        unbroken = train(**command)
        with pytest.raises(ConnectionAbortedError):
            train([Crash(2)], output_dir=tmp_path / "stopped", **command)
    resumed = train(output_dir=tmp_path / "stopped", **command)
    assert "experts" in adapted(resumed.model)
    assert_same(resumed.model, unbroken.model)
    assert_same(load_plain(export(resumed)), unbroken.model)
