"""ChatGLM2, ChatGLM3 and the first Qwen, against their own arithmetic and tokenizers."""

import os

import pytest
import sentencepiece
import tiktoken
import torch
from peft import LoraConfig
from transformers import AutoTokenizer, GenerationConfig

import legacy
from llmtune import UsageError
from reference import PROMPT, adapted, assert_same, load_plain, logits
from sweeps import sweep
from tiny import chat, save_model

SAVE = {
    "chatglm2": lambda folder, **changes: legacy.save_chatglm(folder, 2, **changes),
    "chatglm3": lambda folder, **changes: legacy.save_chatglm(folder, 3, **changes),
    "qwen": legacy.save_qwen,
    "baichuan2": legacy.save_baichuan,
}
LOGITS = dict.fromkeys(SAVE, legacy.chatglm_logits) | {
    "qwen": legacy.qwen_logits,
    "baichuan2": legacy.baichuan_logits,
}
TEXTS = ("Is philosophy  for people?", "Yes, 是的.", " And the sea?", "No.")
QWEN_PIECES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "original"


def trained(line):
    return [label for label in line["labels"] if label != -100]


@pytest.mark.parametrize(
    ("family", "changes", "rope"),
    [
        ("chatglm2", {}, {}),
        ("chatglm2", {"rope_ratio": 4}, {"stretch": 4}),
        ("chatglm3", {}, {}),
        ("chatglm3", {"rope_ratio": 50}, {"theta": 500_000}),
        ("qwen", {}, {}),
        ("baichuan2", {}, {}),
    ],
    ids=str,
)
def test_the_native_model_computes_the_original(family, changes, rope, folder, export):
    weights = SAVE[family](folder, **changes)
    expected = LOGITS[family](weights, PROMPT[0], **rope)
    torch.testing.assert_close(logits(load_plain(export(folder)))[0], expected, atol=1e-4, rtol=0)


def test_chatglm3_gets_the_ids_of_its_own_tokenizer(folder, dump, tmp_path):
    SAVE["chatglm3"](folder)
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    _, gmask, _, sop, _, system, user, assistant, _ = range(len(pieces), len(pieces) + 9)
    turns = zip((system, user, assistant, user, assistant), ("Be brief.", *TEXTS), strict=True)
    expected = [token for role, text in turns for token in (role, *pieces.encode("\n"), *pieces.encode(text))]
    (line,) = dump([chat(*TEXTS, system="Be brief.")], model_name_or_path=folder)
    assert line["input_ids"] == [gmask, sop, *expected, user]
    assert trained(line) == [
        token for text in TEXTS[1::2] for token in (*pieces.encode("\n"), *pieces.encode(text), user)
    ]
    assert not list(tmp_path.glob("model-cache/**/*.safetensors"))  # a check converts no weights


def test_chatglm2_gets_the_ids_of_its_own_tokenizer(folder, dump):
    SAVE["chatglm2"](folder)
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    first = f"[Round 1]\n\n问：{TEXTS[0]}\n\n答："
    second = f"{first}{TEXTS[1]}\n\n[Round 2]\n\n问：{TEXTS[2]}\n\n答："
    lines = dump([chat(*TEXTS)], model_name_or_path=folder)
    for line, prompt, answer in zip(lines, (first, second), TEXTS[1::2], strict=True):
        assert trained(line) == [*pieces.encode(answer), 2]
        assert line["input_ids"] == [len(pieces) + 1, len(pieces) + 3, *pieces.encode(prompt), *trained(line)]


def test_qwen_gets_the_ids_of_its_own_tokenizer(folder, dump, export):
    SAVE["qwen"](folder)
    special = dict(zip(("<|endoftext|>", "<|im_start|>", "<|im_end|>"), range(260, 263), strict=True))
    encoding = tiktoken.Encoding(
        "tiny", pat_str=QWEN_PIECES, mergeable_ranks=legacy.RANKS, special_tokens=special
    )
    turns = {"system": "You are a helpful assistant.", "user": "the other café", "assistant": "there 12"}
    text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns.items())
    (line,) = dump([chat("the other cafe\u0301", "there 12")], model_name_or_path=folder)
    assert line["input_ids"] == encoding.encode(text, allowed_special="all")
    assert GenerationConfig.from_pretrained(export(folder)).eos_token_id == [262, 261, 260]


@pytest.mark.parametrize("family", sweep([*SAVE, "glm4", "qwen2", "qwen3"], quick=["qwen3", "chatglm2"]))
def test_every_stage_runs_packed_and_exports(family, folder, chain, export):
    SAVE.get(family, lambda folder: save_model(folder, family))(folder)
    _, _, rm, ppo = chain({"model_name_or_path": folder})
    assert "micro-batch: packed" in (ppo.output_dir / "README.md").read_text()
    assert "reward: " in (card := (ppo.output_dir / "README.md").read_text()) and "policy's weights" in card
    assert_same(load_plain(ppo.output_dir), ppo.model)
    assert_same(load_plain(export(ppo)), ppo.model)
    assert (
        AutoTokenizer.from_pretrained(export(rm)).pad_token_id not in ppo.model.generation_config.eos_token_id
    )


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("chatglm3", "query_key_value,dense_h_to_4h", {"q_proj", "k_proj", "v_proj", "gate_up_proj"}),
        ("qwen", "c_attn,w2", {"q_proj", "k_proj", "v_proj", "gate_proj"}),
        ("qwen", "c_proj", {"o_proj", "down_proj"}),
    ],
)
def test_old_target_names_work_in_four_bits(family, old, new, folder, train):
    SAVE[family](folder)
    assert adapted(train(model_name_or_path=folder, lora_target=old, quantization_bit=4).model) == new


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("chatglm2", {"inner_hidden_size": 64}, "an early revision of ChatGLM-6B"),
        ("chatglm2", {"quantization_bit": 4}, "variant with quantization_bit 4"),
        ("chatglm3", {"rmsnorm": False}, "variant with rmsnorm False"),
        ("chatglm3", {"padded_vocab_size": 151552}, "GLM-4 in its original layout"),
        ("chatglm3", {"num_layers": 3}, "lacks 11 of the model's weights"),
        ("qwen", {"visual": {"layers": 1}}, "Qwen-VL"),
        ("qwen", {"rotary_pct": 0.5}, "variant with rotary_pct 0.5"),
    ],
    ids=str,
)
def test_what_the_mapping_cannot_express_is_refused(family, changes, message, folder, train):
    SAVE[family](folder, **changes)
    with pytest.raises(UsageError, match=message):
        train(model_name_or_path=folder)


def test_a_pickle_cannot_run_code(folder, train, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    SAVE["chatglm3"](folder)
    torch.save({"weight": Payload()}, folder / "pytorch_model-00001-of-00002.bin")
    with pytest.raises(UsageError, match="holds more than weights"):
        train(model_name_or_path=folder)
    assert not (tmp_path / "ran").exists()


def test_baichuan2_gets_the_ids_of_its_own_chat_code(folder, dump):
    SAVE["baichuan2"](folder)
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    turns = [
        token
        for role, text in zip((3, 4, 3, 4), TEXTS, strict=True)
        for token in (role, *pieces.encode(text))
    ]
    line = dump([chat(*TEXTS, system="Be brief.")], model_name_or_path=folder)[-1]
    assert line["input_ids"] == [*pieces.encode("Be brief."), *turns, 2]
    assert trained(line)[-3:] == [*pieces.encode(TEXTS[3]), 2][-3:]


@pytest.mark.parametrize(
    ("family", "fused"), [("chatglm3", "query_key_value"), ("qwen", "c_attn"), ("baichuan2", "W_pack")]
)
def test_a_lora_from_the_original_code_carries_over(family, fused, folder, export, tmp_path):
    weights, factors = SAVE[family](folder), {}
    for name in [name for name in weights if name.endswith(f"{fused}.weight")]:
        up, down = torch.randn(len(weights[name]), 2), torch.randn(2, weights[name].shape[1]) / 20
        weights[name] = weights[name] + 3 * up @ down
        module = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    LoraConfig(r=2, lora_alpha=6, target_modules=[fused]).save_pretrained(tmp_path / "lora")
    torch.save(factors, tmp_path / "lora" / "adapter_model.bin")
    found = logits(load_plain(export(folder, adapter_name_or_path=tmp_path / "lora")))[0]
    torch.testing.assert_close(found, LOGITS[family](weights, PROMPT[0]), atol=2e-4, rtol=0)
