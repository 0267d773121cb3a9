"""The first ChatGLM-6B, and P-tuning checkpoints of all three, against the arithmetic written out."""

import json

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

import legacy
import llmtune
from llmtune import UsageError
from reference import curve
from sweeps import sweep
from tiny import CHATS, PAIRS, chat

TEXTS = ("Is it  salty?\n\tSay so.", "Yes, 是的.", "And the sea?", "No.")
ASKED = [{"messages": record["messages"][:-1]} for record in CHATS[:4]]


@pytest.fixture
def model(tmp_path):
    return tmp_path / "original", legacy.save_first_chatglm(tmp_path / "original")


def mean_loss(lines, logits_of):
    logits = torch.cat([logits_of(line["input_ids"])[:-1] for line in lines])
    return cross_entropy(
        logits, torch.tensor([label for line in lines for label in line["labels"][1:]])
    ).item()


def greedy(ids, logits_of, count=4):
    ids = list(ids)
    for _ in range(count):
        ids.append(logits_of(ids)[-1].argmax().item())
    return ids[-count:]


def generated(folder, **flags):
    """Returns each prompt's ids and its greedy completion's, from one batch with padding."""
    seen = []

    def keep(prompts, completion_ids, **_):
        seen.extend(completion_ids)
        return [0.0] * len(prompts)

    llmtune.predict(model=folder, dataset=ASKED, max_new_tokens=4, reward_function=keep, bf16=False, **flags)
    return seen


def prompts_of(dump, folder):
    lines = dump(CHATS[:4], model_name_or_path=folder, mask_history=True)
    return [line["input_ids"][: line["labels"].count(-100)] for line in lines]


def test_it_gets_the_ids_of_its_own_tokenizer_and_rounds(model, dump):
    pieces = sentencepiece.SentencePieceProcessor(str(model[0] / "ice_text.model"))

    def encode(text):
        return pieces.encode(text.replace("\n", "<n>").replace("\t", "<|tab|>").replace("  ", "<|blank_2|>"))

    rounds = f"[Round 0]\n问：{TEXTS[0]}\n答：{TEXTS[1]}\n[Round 1]\n问：{TEXTS[2]}\n答："
    lines = dump([chat(*TEXTS)], model_name_or_path=model[0])
    for line, prompt, answer in zip(lines, (TEXTS[0], rounds), TEXTS[1::2], strict=True):
        assert line["input_ids"] == [*encode(prompt), 5, legacy.SOP, *encode(answer), 7]
        assert [label for label in line["labels"] if label != -100] == [*encode(answer), 7]


def test_it_trains_generates_and_exports_in_the_published_layout(model, train, dump, export):
    folder, weights = model
    lines, flags = dump(CHATS, model_name_or_path=folder), {"model_name_or_path": folder, "logging_steps": 1}
    result = train(
        **flags, per_device_train_batch_size=len(lines), max_steps=6, activation_checkpointing=True
    )
    losses = curve(result.history)
    assert losses[0] == pytest.approx(
        mean_loss(lines, lambda ids: legacy.first_chatglm_logits(weights, ids)), rel=1e-5
    )
    assert losses[-1] < losses[0]

    exported = export(result)
    merged = load_file(exported / "model.safetensors")
    assert merged.keys() == weights.keys() and not (exported / "tokenizer.json").exists()
    for name in ("config.json", "ice_text.model", "modeling_chatglm.py", "tokenizer_config.json"):
        assert (exported / name).read_bytes() == (folder / name).read_bytes()
    expected = [
        greedy(ids, lambda ids: legacy.first_chatglm_logits(merged, ids)) for ids in prompts_of(dump, folder)
    ]
    assert generated(result.output_dir) == generated(exported) == expected


@pytest.mark.parametrize(
    "flags", [{"finetuning_type": "prefix"}, {"stage": "dpo", "dataset": PAIRS}], ids=str
)
def test_other_methods_and_stages_learn(flags, model, train):
    result = train(
        model_name_or_path=model[0], per_device_train_batch_size=16, max_steps=4, logging_steps=1, **flags
    )
    assert curve(result.history)[-1] < curve(result.history)[0]


@pytest.mark.parametrize("flags", [{"train_on_prompt": True}, {"stage": "pt"}], ids=str)
def test_a_loss_on_tokens_that_it_can_see_is_refused(flags, model, train):
    with pytest.raises(UsageError, match="reads its prompt both ways"):
        train(model_name_or_path=model[0], **flags)


@pytest.mark.parametrize("projection", [False, True])
@pytest.mark.parametrize("version", sweep([1, 2, 3], quick=[1]))
def test_a_ptuning_checkpoint_chats_and_trains_on(version, projection, train, dump, tmp_path):
    folder, checkpoint = tmp_path / "original", tmp_path / "checkpoint"
    weights = legacy.save_chatglm(folder, version) if version > 1 else legacy.save_first_chatglm(folder)
    width = 2 * legacy.LAYERS * legacy.SIZE * (2 if version > 1 else legacy.HEADS)
    encoder = torch.nn.Module()
    encoder.embedding = torch.nn.Embedding(5, 12 if projection else width)
    layers = [torch.nn.Linear(12, 9), torch.nn.Tanh(), torch.nn.Linear(9, width)]
    encoder.trans = torch.nn.Sequential(*layers if projection else [])
    checkpoint.mkdir()
    torch.save(encoder.state_dict(prefix="transformer.prefix_encoder."), checkpoint / "pytorch_model.bin")
    (checkpoint / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "ChatGLMTokenizer"}))

    def logits_of(ids):
        original = legacy.chatglm_logits if version > 1 else legacy.first_chatglm_logits
        return original(weights, ids, prefix=encoder.trans(encoder.embedding.weight).detach())

    expected = [greedy(ids, logits_of) for ids in prompts_of(dump, folder)]
    assert generated(folder, ptuning_checkpoint=checkpoint) == expected
    flags = {"per_device_train_batch_size": 16, "max_steps": 1, "logging_steps": 1, "learning_rate": 0}
    result = train(model_name_or_path=folder, ptuning_checkpoint=checkpoint, **flags)
    assert curve(result.history)[0] == pytest.approx(
        mean_loss(dump(CHATS, model_name_or_path=folder), logits_of), rel=1e-5
    )
    assert generated(result.output_dir) == expected


def test_a_checkpoint_with_code_in_it_or_of_another_size_is_refused(model, train, tmp_path):
    class Harmful:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for content, message in [
        (Harmful(), "holds more than weights"),
        (torch.zeros(4, 10), "has 10 numbers a token"),
    ]:
        torch.save({"transformer.prefix_encoder.embedding.weight": content}, tmp_path / "pytorch_model.bin")
        with pytest.raises(UsageError, match=message):
            train(model_name_or_path=model[0], ptuning_checkpoint=tmp_path)
    assert not (tmp_path / "ran").exists()
