import pytest

from mishaps import Crash
from reference import adapted, assert_same, load_plain
from tiny import WITH_SHARED_EXPERTS, save_model


@pytest.mark.parametrize("family", [*WITH_SHARED_EXPERTS, "qwen3_next"])
def test_dense_layers_and_shared_experts_are_adapted_without_the_fused_ones(family, train, tmp_path):
    deep = {} if family == "qwen3_next" else {"num_hidden_layers": 3}  # so that peft shortens the targets
    first = train(model_name_or_path=save_model(tmp_path / family, family, **deep))
    stacked = train(model_name_or_path=first.output_dir)
    continued = train(model_name_or_path=tmp_path / family, adapter_name_or_path=stacked.output_dir)
    for result in (first, stacked, continued):
        reloaded = load_plain(result.output_dir)
        assert {"gate_proj", "up_proj", "down_proj"} <= adapted(result.model) == adapted(reloaded)
        assert "experts" not in adapted(reloaded)
        assert_same(reloaded, result.model)


def test_a_released_run_that_adapted_the_experts_resumes_and_exports(train, export, tmp_path, monkeypatch):
    command = {"model_name_or_path": save_model(tmp_path / "model", "deepseek_v3"), "save_steps": 1}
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
