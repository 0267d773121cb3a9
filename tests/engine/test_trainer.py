import pytest
import torch

from llmtune import UsageError
from reference import curve, load_plain, logits


def test_neftune_adds_noise_in_training_only(train):
    plain, noisy = (train(val_size=2, eval_on_start=True, neftune_noise_alpha=alpha) for alpha in (None, 50))
    assert curve(noisy.history)[0] != pytest.approx(curve(plain.history)[0], abs=1e-3)
    assert curve(noisy.history, "eval_loss")[0] == curve(plain.history, "eval_loss")[0]


def test_a_compiled_model_gives_the_same_curve(train):
    compiled = train(torch_compile=True, torch_compile_backend="eager")
    assert curve(compiled.history) == pytest.approx(curve(train().history), abs=1e-5)
    torch.testing.assert_close(logits(load_plain(compiled.output_dir)), logits(compiled.model))


def test_a_loss_that_is_not_finite_ends_the_run_before_it_is_saved(train, tmp_path):
    flags = {"finetuning_type": "full", "learning_rate": 1e30, "num_train_epochs": 3, "logging_steps": 100}
    with pytest.raises(UsageError, match="The loss is nan at step"):
        train(output_dir=tmp_path / "run", **flags)
    assert not list((tmp_path / "run").rglob("*.safetensors"))
