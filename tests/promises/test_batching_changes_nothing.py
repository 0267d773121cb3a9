"""Promise 2: one global batch gives one gradient, however it is divided."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from reference import curve, mean_loss, saved_weights
from tiny import CHATS, chat, save_model

# A step of plain SGD shows the gradient itself, where Adam would hide its scale.
SGD = {"finetuning_type": "full", "optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.1}
ONE_AND_FIFTY = [chat("Say nothing.", ""), chat("Say a lot.", "~" * 49)]


@pytest.mark.parametrize(("size", "accumulation", "ranks"), [(2, 1, 1), (1, 2, 1), (1, 1, 2)])
def test_every_label_weighs_the_same(size, accumulation, ranks, train, launch, dump, chat_model, tmp_path):
    sequences = [(line["input_ids"], line["labels"]) for line in dump(ONE_AND_FIFTY)]
    assert [sum(label != -100 for label in labels) for _, labels in sequences] == [1, 50]
    model = AutoModelForCausalLM.from_pretrained(chat_model)
    mean_loss(model, sequences).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()

    flags = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation, **SGD}
    flags["dataset"] = tmp_path / "rows.jsonl"
    run = launch(**flags) if ranks == 2 else train(**flags).output_dir
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(run).state_dict(), model.state_dict())


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2"])
@pytest.mark.parametrize(
    "division",
    [
        {"max_tokens_per_row": 1},
        {"max_tokens_per_row": 100},
        {"packing": False},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
        {"activation_checkpointing": True, "max_tokens_per_row": 100},
    ],
    ids=str,
)
def test_a_division_keeps_the_trajectory(family, division, train, tmp_path):
    flags = {"model_name_or_path": save_model(tmp_path / "model", family), "dataset": CHATS[:7], **SGD}
    whole, divided = train(**flags), train(**flags | division)
    assert divided.model.is_activation_checkpointing == ("activation_checkpointing" in division)
    for name in ("loss", "grad_norm", "token_accuracy"):
        assert curve(divided.history, name) == pytest.approx(curve(whole.history, name), abs=1e-4)
    torch.testing.assert_close(saved_weights(divided.output_dir), saved_weights(whole.output_dir))


def test_two_ranks_equal_one_when_nothing_divides_evenly(train, launch):
    """The last step has one example, so one rank is idle; three are held out."""
    flags = {"val_size": 3, "num_train_epochs": 2, "max_tokens_per_row": 60, "optim": "sgd"}
    alone, together = train(**flags), launch(**flags, per_device_train_batch_size=2)
    history = json.loads((together / "trainer_state.json").read_text())["log_history"]
    for name in ("loss", "grad_norm", "eval_loss", "eval_token_accuracy"):
        assert curve(history, name) == pytest.approx(curve(alone.history, name), abs=1e-4)
    torch.testing.assert_close(saved_weights(together), saved_weights(alone.output_dir))
