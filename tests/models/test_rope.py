import pytest
import torch
from transformers import AutoConfig

from llmtune import UsageError
from reference import assert_same, load_plain
from sweeps import sweep
from tiny import save_model, save_multimodal

THETA = {"rope_type": "default", "rope_theta": 321.0}
LONG = torch.arange(5, 65)[None]
FURTHER = {
    "linear": {},
    "dynamic": {},
    "yarn": {"original_max_position_embeddings": 32},
    "llama3": {"original_max_position_embeddings": 32, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
}


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return save_model(
        tmp_path_factory.mktemp("short"), max_position_embeddings=32, rope_parameters=dict(THETA)
    )


@torch.no_grad()
def far(model):
    model(input_ids=LONG[:, :4])  # dynamic scaling remembers the longest sequence, until a short one comes
    return model.eval()(input_ids=LONG).logits[0, 40:]


@pytest.mark.parametrize("method", sweep(["lora", "full"], quick=["lora"]))
@pytest.mark.parametrize("kind", FURTHER)
def test_scaling_keeps_theta_and_travels(kind, method, short, train, export):
    flags = {"model_name_or_path": short, "rope_scaling": kind, "cutoff_len": 64, "finetuning_type": method}
    stock = load_plain(short, rope_parameters=THETA | {"rope_type": kind, "factor": 2.0} | FURTHER[kind])
    torch.testing.assert_close(far(train(**flags, learning_rate=0).model), far(stock))
    assert not torch.allclose(far(stock), far(load_plain(short)), atol=1e-2)
    result = train(**flags)
    child = train(model_name_or_path=result.output_dir / "checkpoint-2", learning_rate=0)
    for model in (load_plain(result.output_dir), load_plain(export(result)), child.model):
        torch.testing.assert_close(far(model), far(result.model), atol=1e-4, rtol=0)
    assert AutoConfig.from_pretrained(short).rope_parameters == THETA


def test_every_stage_keeps_the_scaling(short, chain):
    for result in chain({"model_name_or_path": short, "rope_scaling": "linear", "cutoff_len": 96}):
        assert load_plain(result.output_dir).config.rope_parameters == THETA | {
            "rope_type": "linear",
            "factor": 3,
        }


def test_a_reward_model_keeps_its_own_positions(ppo):
    card = (ppo(rope_scaling="linear", rope_factor=2, max_steps=1).output_dir / "README.md").read_text()
    assert "a separate model" in card


def test_it_can_be_set_for_inference_alone(short, export):
    stock = load_plain(short, rope_parameters=THETA | {"rope_type": "dynamic", "factor": 4.0})
    torch.testing.assert_close(
        far(load_plain(export(short, rope_scaling="dynamic", rope_factor=4))), far(stock)
    )


def test_scaling_that_the_model_has_is_replaced_only_on_request(short, export, train, caplog):
    scaled = export(short, rope_scaling="yarn", cutoff_len=64)
    same = train(model_name_or_path=scaled, rope_scaling="yarn", cutoff_len=64, learning_rate=0)
    assert_same(same.model, load_plain(scaled))
    with pytest.raises(UsageError, match="has yarn scaling by 2, for 64 positions already"):
        train(model_name_or_path=scaled, rope_scaling="linear", cutoff_len=128)
    config = train(model_name_or_path=scaled, rope_scaling="linear", rope_factor=4).model.config
    assert config.rope_parameters == THETA | {"rope_type": "linear", "factor": 4}
    assert config.max_position_embeddings == 128 and "now replaces" in caplog.text


def test_sliding_layers_keep_their_positions(export, tmp_path):
    exported = export(save_multimodal(tmp_path / "model", "gemma3"), rope_scaling="linear", rope_factor=2)
    rope = AutoConfig.from_pretrained(exported).text_config.rope_parameters
    assert (rope["full_attention"]["rope_type"], rope["sliding_attention"]["rope_type"]) == (
        "linear",
        "default",
    )


def test_scaling_without_effect_is_refused(train, tmp_path):
    with pytest.raises(UsageError, match="a gpt2 model has no RoPE"):
        train(model_name_or_path=save_model(tmp_path / "gpt2", "gpt2"), rope_scaling="linear", rope_factor=2)
    with pytest.raises(UsageError, match="no effect within the model's 2,048 positions"):
        train(rope_scaling="linear", cutoff_len=100)
    with pytest.raises(UsageError, match="no effect without --rope_scaling"):
        train(rope_factor=2)
