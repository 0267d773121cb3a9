"""Reward models in other tools' layouts, against a plain head on stock hidden states."""

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tiny import CHATS, PAIRS, make_tokenizer

MESSAGES = [each["messages"] for each in CHATS[:3]]
LORA = {"target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}


def write(weights, file):
    weights = {name: each.detach().clone() for name, each in weights.items()}
    torch.save(weights, file) if file.suffix == ".bin" else save_file(weights, file, {"format": "pt"})


def saved_as(layout, folder, base):
    """Returns the decoder, and a function from its last hidden state to the score."""
    model, head = AutoModelForCausalLM.from_pretrained(base), torch.nn.Linear(32, 1, bias="bias" in layout)
    summary = {f"v_head.summary.{name}": each for name, each in head.state_dict().items()}
    make_tokenizer().save_pretrained(folder)
    if "classifier" in layout:
        model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
        decoder, head = model.model, model.score
        if "adapter" in layout:
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", **LORA))
            head = model.score
        model.save_pretrained(folder)
        return decoder, head
    file = folder / layout.split()[0]
    if "adapter" in layout:
        peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **LORA)).save_pretrained(folder)
    elif file.stem == "value_head":
        model.save_pretrained(folder)
    else:
        model.config.update({"normalize_reward": "OpenRLHF" in layout, "mean": 1.0, "std": 2.0})
        model.config.save_pretrained(folder)
        if "OpenRLHF" in layout:
            write(model.model.state_dict(prefix="model.") | {"value_head.weight": head.weight}, file)
            return model.model, lambda hidden: (head(hidden) - 1) / 2
        if "DeepSpeed-Chat" in layout:
            summary = model.model.state_dict(prefix="rwtransformer.") | {"v_head.weight": head.weight}
        else:
            summary |= model.state_dict(prefix="pretrained_model." if "wrapped" in layout else "")
    write(summary, file)
    return model.model, head


@pytest.fixture(
    params=[
        "value_head.safetensors with a bias, on an adapter",
        "value_head.bin with a bias",
        "pytorch_model.bin with a bias, on an adapter",
        "model.safetensors with a bias",
        "pytorch_model.bin with a bias, wrapped",
        "model.safetensors of OpenRLHF",
        "pytorch_model.bin of DeepSpeed-Chat",
        "an untied classifier",
        "a classifier's adapter",
    ]
)
def foreign(request, chat_model, tmp_path):
    decoder, head = saved_as(request.param, tmp_path / "foreign", chat_model)

    @torch.no_grad()
    def score(messages):
        ids = make_tokenizer().apply_chat_template(messages, return_tensors="pt")
        return head(decoder(**ids).last_hidden_state[0, -1]).item()

    return tmp_path / "foreign", score


def test_it_rewards_with_its_own_scores(foreign, chat_model, predict):
    folder, score = foreign
    asked = [{"messages": each[:1]} for each in MESSAGES[:2]]
    for record, line in zip(
        asked, predict(chat_model, asked, reward_model=folder, max_new_tokens=2), strict=True
    ):
        reply = {"role": "assistant", "content": line["prediction"]}
        assert line["score"] == pytest.approx(score([*record["messages"], reply]), abs=1e-4)


def test_training_goes_on_from_its_scores(foreign, train, predict, caplog):
    folder, score = foreign
    run = train(stage="rm", model_name_or_path=folder, dataset=PAIRS, learning_rate=0, max_steps=1).output_dir
    lines = predict(run, [{"messages": each} for each in MESSAGES])
    assert [each["score"] for each in lines] == pytest.approx(list(map(score, MESSAGES)), abs=1e-4)
    assert "not used" not in caplog.text


def test_an_export_says_by_how_much_a_bias_shifts_its_scores(chat_model, train, export, tmp_path, caplog):
    _, head = saved_as("value_head.bin with a bias", tmp_path / "foreign", chat_model)
    export(train(stage="rm", model_name_or_path=tmp_path / "foreign", dataset=PAIRS, max_steps=1))
    assert f"differs by {-head.bias.item():+.4g}" in caplog.text
