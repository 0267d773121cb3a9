import pytest
import torch

from llmtune import UsageError
from reference import curve, load_plain, mean_loss, saved_weights
from tiny import CHATS, chat, save_model, write_records


def test_named_sets_get_stock_loss_and_accuracy_from_the_start(train, dump, chat_model, tmp_path):
    sets = {"early": CHATS[:3], "late": CHATS[3:]}
    names = ",".join(
        f"{name}={write_records(tmp_path / f'{name}.jsonl', rows)}" for name, rows in sets.items()
    )
    result = train(eval_dataset=names, eval_on_start=True, per_device_eval_batch_size=2, num_train_epochs=8)
    tuned = load_plain(result.output_dir)
    for name, rows in sets.items():
        sequences = [(line["input_ids"], line["labels"]) for line in dump(rows)]
        first, *_, last = curve(result.history, f"eval_{name}_loss")
        assert first == pytest.approx(mean_loss(load_plain(chat_model), sequences).item(), abs=1e-5)
        assert last == pytest.approx(mean_loss(tuned, sequences).item(), abs=1e-5)
        hits = [
            guess == label
            for ids, labels in sequences
            for guess, label in zip(tuned(torch.tensor([ids])).logits[0].argmax(-1), labels[1:], strict=False)
            if label != -100
        ]
        assert (
            0 < result.metrics[f"eval_{name}_token_accuracy"] == pytest.approx(sum(hits).item() / len(hits))
        )


@pytest.mark.parametrize(("size", "steps"), [(0.25, 6), (3, 5)])
def test_val_size_takes_examples_out_of_training(size, steps, train):
    result = train(val_size=size, per_device_train_batch_size=1)
    assert result.steps == steps and "eval_loss" in result.metrics


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_best_model_is_the_one_saved(method, train, tmp_path):
    model = save_model(tmp_path / "model", initializer_range=0.02)
    unlike = [chat("Name a colour.", "QZXJ" * 10)]  # so that learning the other chats makes it less likely
    flags = {"eval_steps": 2, "num_train_epochs": 6, "save_total_limit": 1, "finetuning_type": method}
    flags["warmup_steps"] = 0  # so that it overfits before the end
    result = train(model_name_or_path=model, eval_dataset=unlike, load_best_model_at_end=True, **flags)
    losses = curve(result.history, "eval_loss")
    assert result.metrics["eval_loss"] == min(losses) < losses[-1]
    best = result.output_dir / f"checkpoint-{2 * (losses.index(min(losses)) + 1)}"
    torch.testing.assert_close(saved_weights(result.output_dir), saved_weights(best))


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ({"eval_on_start": True}, "--eval_on_start needs data to evaluate on"),
        ({"save_strategy": "best"}, "--save_strategy best needs data to evaluate on"),
        ({"val_size": 8}, "none of the 8 examples"),
        ({"val_size": 2, "metric_for_best_model": "bleu"}, "must be one of: eval_loss"),
        ({"val_size": 2, "eval_steps": 2, "eval_strategy": "epoch"}, "--eval_steps has no effect"),
    ],
)
def test_evaluation_that_cannot_happen_is_refused(flags, error, train):
    with pytest.raises(UsageError, match=error):
        train(**flags)
