import datasets
import pytest
import torch
import transformers
import trl
from peft import LoraConfig

from reference import curve, load_plain
from tiny import CHATS, chat, make_tokenizer


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_loss_curve_equals_trls(method, train, dump, chat_model, tmp_path):
    schedule = {
        "num_train_epochs": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 5e-3,
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": True,
    }
    ours = train(finetuning_type=method, **schedule)

    model = load_plain(chat_model)
    transformers.set_seed(42)
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    peer = trl.SFTTrainer(
        model,
        trl.SFTConfig(tmp_path / "trl", **schedule),
        train_dataset=datasets.Dataset.from_list(dump(CHATS)).remove_columns("row"),
        peft_config=lora if method == "lora" else None,
    )
    peer.train()
    assert len(curve(ours.history)) == 8
    assert curve(ours.history) == pytest.approx(curve(peer.state.log_history), abs=1e-4)
    assert curve(ours.history, "grad_norm") == pytest.approx(
        curve(peer.state.log_history, "grad_norm"), abs=1e-3
    )


def test_a_one_token_answer_gives_the_loss_worked_out_from_logits(train, chat_model):
    tokenizer = make_tokenizer()
    prompt = tokenizer.encode("<s><|im_start|>user\nSum?<|im_end|>\n<|im_start|>assistant\n")[1:]
    four, end = tokenizer.convert_tokens_to_ids("4"), tokenizer.eos_token_id
    logprobs = load_plain(chat_model)(torch.tensor([[*prompt, four]])).logits[0].log_softmax(-1)
    expected = -(logprobs[-2, four] + logprobs[-1, end]).item() / 2
    assert curve(train(dataset=[chat("Sum?", "4")]).history) == pytest.approx([expected], abs=1e-5)
