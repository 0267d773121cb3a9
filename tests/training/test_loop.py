import pytest
import torch

from llmtune import UsageError
from reference import curve, saved_weights
from tiny import CHATS, chat, make_model, make_tokenizer


def test_neftune_adds_noise_in_training_only(train):
    plain, noisy = (train(val_size=2, eval_on_start=True, neftune_noise_alpha=alpha) for alpha in (None, 50))
    assert curve(noisy.history)[0] != pytest.approx(curve(plain.history)[0], abs=1e-3)
    assert curve(noisy.history, "eval_loss")[0] == curve(plain.history, "eval_loss")[0]


@pytest.fixture
def poisoned():
    """A model in which the hidden states of the token for "~" go through this function."""

    def make(poison):
        model, tokenizer = make_model(), make_tokenizer()

        def hook(_, inputs, output):
            is_poisoned = (inputs[0] == tokenizer.convert_tokens_to_ids("~"))[..., None]
            return poison(output, is_poisoned) if is_poisoned.any() else output

        model.get_input_embeddings().register_forward_hook(hook)
        rows = [*CHATS[:5], chat("Sign here.", "~"), *CHATS[5:7]]
        flags = {"train_sampling_strategy": "sequential", "finetuning_type": "full", "save_steps": 1}
        return {"model_name_or_path": model, "tokenizer": tokenizer, "dataset": rows, **flags}

    return make


@pytest.mark.parametrize(
    ("poison", "message"),
    [
        (
            lambda states, at: states.masked_fill(at, torch.nan),
            "loss is not finite at step 2, on records 6 ",
        ),
        (lambda states, at: states + (states * 0).sqrt(), "gradient is not finite at step 2, .* 5, 6, 7, 8 "),
    ],
    ids=["loss", "gradient"],
)
def test_what_is_not_finite_names_its_rows_and_keeps_the_checkpoint(
    poison, message, train, poisoned, tmp_path
):
    with pytest.raises(UsageError, match=message):
        train(output_dir=tmp_path / "run", save_total_limit=1, **(flags := poisoned(poison)))
    assert all(each.isfinite().all() for each in flags["model_name_or_path"].parameters())
    assert [path.parent.name for path in (tmp_path / "run").rglob("*.safetensors")] == ["checkpoint-1"]
    assert all(each.isfinite().all() for each in saved_weights(tmp_path / "run" / "checkpoint-1").values())


def test_a_run_that_diverges_reports_the_steps_before(train, poisoned, tmp_path):
    flags = poisoned(lambda states, at: states.masked_fill(at, torch.nan)) | {"save_steps": None}
    with pytest.raises(UsageError, match="not finite at step 2"):
        train(output_dir=tmp_path / "run", save_strategy="no", **flags)
    assert "not finished at step 1" in (tmp_path / "run" / "report.html").read_text()
