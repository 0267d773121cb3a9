import pytest
import torch

from llmtune import UsageError
from llmtune.models.kernels.cached_attention import Step
from mishaps import Crash
from reference import curve, saved_weights

FLAGS = {"per_device_train_batch_size": 8, "num_train_epochs": 3, "optim": "sgd"}


@pytest.fixture
def fits():
    """Has the real allocator refuse a layer's backward pass on more tokens, or a batch of more answers."""
    most = {}

    def allocate_too_much(*_):
        torch.empty(2**60, dtype=torch.uint8)

    def hook(module, inputs, keywords, output):
        name = type(module).__name__
        if name == "LlamaMLP" and module.training and output.shape[1] > most.get("tokens", 1e9):
            output.register_hook(allocate_too_much)
        is_step = isinstance(keywords.get("packing"), Step)
        if name == "LlamaAttention" and (is_step or keywords.get("use_cache")):
            answers = output[0].shape[1 if is_step else 0]
            if answers > most.get("answers", 1e9):
                allocate_too_much()

    with torch.nn.modules.module.register_module_forward_hook(hook, with_kwargs=True):
        yield most.update


def test_the_error_names_the_setting_to_lower(fits, train, ppo):
    fits(tokens=100, answers=2)
    with pytest.raises(UsageError, match=r"Out of memory\. Lower --micro_batch_tokens from 512"):
        train(**FLAGS)
    with pytest.raises(UsageError, match=r"Out of memory\. Lower --generation_batch_size from 64"):
        ppo()
    fits(tokens=10)
    with pytest.raises(UsageError, match="The longest example does not fit in memory"):
        train(auto_find_batch_size=True, **FLAGS)


def test_a_lowered_budget_leaves_the_gradient_and_is_resumed(fits, train, tmp_path, caplog):
    roomy, flags = train(**FLAGS), FLAGS | {"auto_find_batch_size": True, "save_steps": 1}
    fits(tokens=100)
    tight = train(**flags)
    assert caplog.text.count("--micro_batch_tokens goes from 512 to") == 1
    for name in ("loss", "grad_norm"):
        assert curve(tight.history, name) == pytest.approx(curve(roomy.history, name), abs=1e-5)
    torch.testing.assert_close(saved_weights(tight.output_dir), saved_weights(roomy.output_dir))

    with pytest.raises(ConnectionAbortedError):
        train([Crash(2)], output_dir=tmp_path / "run", **flags)
    caplog.clear()
    assert curve(train(output_dir=tmp_path / "run", **flags).history) == curve(tight.history)
    assert "goes from" not in caplog.text


def test_one_example_that_is_too_much_gets_every_layer_checkpointed(train, caplog):
    def refuse_to_keep(module, inputs):
        if (
            type(module).__name__ == "LlamaDecoderLayer"
            and module.training
            and not module.gradient_checkpointing
        ):
            torch.empty(2**60, dtype=torch.uint8)

    roomy = train(**FLAGS)
    with torch.nn.modules.module.register_module_forward_pre_hook(refuse_to_keep):
        tight = train(auto_find_batch_size=True, **FLAGS)
        with pytest.raises(UsageError, match="The longest example does not fit"):
            train(auto_find_batch_size=True, activation_checkpointing=False, **FLAGS)
    assert caplog.text.count("It now has activation checkpointing in 2 of 2 layers.") == 1
    torch.testing.assert_close(saved_weights(tight.output_dir), saved_weights(roomy.output_dir))
