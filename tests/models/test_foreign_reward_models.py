"""Reward models in other tools' layouts, against a plain head on stock hidden states."""

import json

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

import llmtune
from llmtune.apps.ui.workspace import Workspace
from llmtune.models.loading import heads
from tiny import CHATS, PAIRS, make_tokenizer, save_model

MESSAGES = [record["messages"] for record in CHATS[:3]]
CPU = {"use_cpu": True, "bf16": False}
LORA = {"target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}


def write(weights, file):
    weights = {name: weight.detach().clone() for name, weight in weights.items()}
    torch.save(weights, file) if file.suffix == ".bin" else save_file(weights, file, {"format": "pt"})


def saved_as(layout, folder, base):
    """Returns the decoder, and a function from its last hidden state to the score."""
    model, head = AutoModelForCausalLM.from_pretrained(base), torch.nn.Linear(32, 1, bias="bias" in layout)
    summary = {f"v_head.summary.{name}": weight for name, weight in head.state_dict().items()}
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
    prompts = [{"messages": messages[:1]} for messages in MESSAGES[:2]]
    for record, line in zip(
        prompts, predict(chat_model, prompts, reward_model=folder, max_new_tokens=2), strict=True
    ):
        reply = {"role": "assistant", "content": line["prediction"]}
        assert line["score"] == pytest.approx(score([*record["messages"], reply]), abs=1e-4)


def test_the_web_app_lists_it_among_the_reward_models(foreign, tmp_path):
    contents = Workspace(tmp_path).contents()
    assert (contents.reward_models, contents.models) == (["foreign"], [])


def stock_scores(folder):
    """Runs the code in the export's card, which needs only transformers, and then scores with its model."""
    found, code = {}, (folder / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(code.replace("path/to/this/folder", str(folder)), found)
    inputs = (found["tokenizer"].apply_chat_template(chat, return_tensors="pt") for chat in MESSAGES)
    return [found["model"](**ids).logits.flatten()[-1].item() for ids in inputs]


@pytest.mark.slow
def test_every_command_takes_it_for_a_reward_model(foreign, predict, export, command, train):
    folder, score = foreign
    expected = pytest.approx(list(map(score, MESSAGES)), abs=1e-4)
    records, exported = [{"messages": chat} for chat in MESSAGES], export(folder)
    assert [line["score"] for line in predict(folder, records)] == expected
    assert list(map(llmtune.load(folder, **CPU).score, MESSAGES)) == expected
    assert stock_scores(exported) == expected
    assert [line["score"] for line in predict(exported, records)] == expected
    pair = {"chosen": MESSAGES[0], "rejected": [MESSAGES[0][0], {"role": "assistant", "content": "No."}]}
    margin = llmtune.evaluate(folder, dataset=[pair], **CPU).metrics["margin"]
    assert margin == pytest.approx(score(pair["chosen"]) - score(pair["rejected"]), abs=1e-4)
    command("chat", error="is a reward model", model=folder, prompt="Hi")
    command("serve", error="is a reward model", model=folder)
    for flag in ("model_name_or_path", "ref_model"):
        with pytest.raises(llmtune.UsageError, match="is a reward model"):
            train(stage="dpo", dataset=PAIRS, **{flag: folder})


def test_training_goes_on_from_its_scores(foreign, train, predict, export, caplog):
    folder, score = foreign
    run = train(stage="rm", model_name_or_path=folder, dataset=PAIRS, learning_rate=0, max_steps=1).output_dir
    expected = pytest.approx(list(map(score, MESSAGES)), abs=1e-4)
    assert [line["score"] for line in predict(run, [{"messages": chat} for chat in MESSAGES])] == expected
    assert stock_scores(export(run)) == expected
    assert "not used" not in caplog.text


@pytest.mark.parametrize(("family", "method"), [("llama", "full"), ("gpt2", "lora")])
def test_an_export_has_the_trained_scores_with_their_bias(family, method, train, export, tmp_path):
    folder = save_model(tmp_path / family, family)
    write(
        {"v_head.summary.weight": torch.randn(1, 32), "v_head.summary.bias": torch.tensor([2.5])},
        folder / "value_head.bin",
    )
    run = train(stage="rm", model_name_or_path=folder, dataset=PAIRS, finetuning_type=method).output_dir
    expected, exported = list(map(llmtune.load(run, **CPU).score, MESSAGES)), export(run)
    model = AutoModelForTokenClassification.from_pretrained(exported)
    ids = AutoTokenizer.from_pretrained(exported).apply_chat_template(MESSAGES[0], return_tensors="pt")
    assert model(**ids).logits[0, -1, 0].item() == pytest.approx(expected[0], abs=1e-4)
    assert list(map(llmtune.load(exported, **CPU).score, MESSAGES)) == pytest.approx(expected, abs=1e-4)


def test_without_a_template_every_command_reads_plain_text(chat_model, train, export, tmp_path):
    decoder, head = saved_as("value_head.bin with a bias", folder := tmp_path / "foreign", chat_model)
    (folder / "chat_template.jinja").unlink()
    tokenizer = make_tokenizer()
    ids = torch.tensor([[*tokenizer.encode("Late? Yes."), tokenizer.eos_token_id]])
    expected = head(decoder(ids).last_hidden_state[0, -1]).item()
    run = train(stage="rm", model_name_or_path=folder, dataset=PAIRS, learning_rate=0, max_steps=1).output_dir
    for model in (folder, run, export(folder)):
        assert llmtune.load(model, **CPU).score("Late?", " Yes.") == pytest.approx(expected, abs=1e-4)


def test_a_ppo_policy_is_known_by_its_log_or_by_a_flag(chat_model, tmp_path):
    saved_as("value_head.bin with a bias", folder := tmp_path / "policy", chat_model)
    reply = llmtune.load(chat_model, **CPU).chat("Hi", max_new_tokens=3)
    with pytest.raises(llmtune.UsageError, match="add --ignore_value_head"):
        llmtune.load(folder, **CPU).chat("Hi")
    assert llmtune.load(folder, ignore_value_head=True, **CPU).chat("Hi", max_new_tokens=3) == reply
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": [{"loss": 0.1, "reward": 1.2}]}))
    assert Workspace(tmp_path).contents().models == ["policy"]
    assert llmtune.load(folder, **CPU).chat("Hi", max_new_tokens=3) == reply


@pytest.mark.parametrize("has_head", [False, True])
def test_only_the_shard_with_the_head_is_opened(has_head, chat_model, tmp_path, monkeypatch):
    model, opened, read_weights = AutoModelForCausalLM.from_pretrained(chat_model), set(), heads.read_weights
    model.v_head = torch.nn.Linear(32, 1, bias=False) if has_head else None
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    make_tokenizer().save_pretrained(tmp_path)
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    monkeypatch.setattr(heads, "read_weights", lambda file: opened.add(file.name) or read_weights(file))
    llmtune.load(tmp_path, **CPU)
    assert len(set(shards.values())) > 2 and opened == ({shards["v_head.weight"]} if has_head else set())
