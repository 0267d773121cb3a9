"""Promise 1: training ids are the ids that a server builds, and the labels are the answers."""

import random
import re
from collections import Counter
from importlib.resources import files

import pytest
from tokenizers import pre_tokenizers
from transformers import AddedToken, AutoTokenizer

from llmtune import UsageError
from llmtune.data.chat.preprocessing import ChatPreprocessor
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.templates import built_in_names, install_template
from llmtune.data.chat.tokenizing import PieceTokenizer
from llmtune.data.encoders.chats import ChatEncoder
from llmtune.data.encoders.encoder import encode_all
from llmtune.data.readers.records import make_record
from llmtune.data.report import Report
from llmtune.stages.settings import parse_settings
from tiny import CHATS, END, EOS, chat, make_tokenizer

PUBLISHED = files("trl") / "chat_templates"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "Gives the tide.",
            "parameters": {
                "type": "object",
                "properties": {"port": {"type": "string", "description": "Where."}},
            },
        },
    }
]
CALL = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
TOOL_ROW = {
    "messages": [
        {"role": "user", "content": "Tide in Brest?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "name": "tide", "tool_call_id": "call00001", "content": "Ebbing"},
        {"role": "assistant", "content": "It is going out."},
    ],
    "tools": TOOLS,
}
REASONING_ROW = chat("Bees make?", "Honey.", "And cows?", "Milk.")
REASONING_ROW["messages"][1]["reasoning_content"] = "Think of hives."
REASONING_ROW["messages"][3]["reasoning_content"] = "Think of farms."

EXTRA_ROWS = {
    "gemma3": [],
    "llama3": [],
    "phi3": [],
    "llama3_1": [TOOL_ROW],
    "qwen2_5": [TOOL_ROW],
    "qwen3": [TOOL_ROW, REASONING_ROW],
    "glm4moe": [TOOL_ROW, REASONING_ROW],
}


def served_prompts(tokenizer, row, in_parts=False):
    messages = [
        message | {"content": [{"type": "text", "text": message["content"]}]} if in_parts else message
        for message in row["messages"]
    ]
    for index, message in enumerate(row["messages"]):
        if message["role"] == "assistant":
            options = {"tools": row.get("tools"), "add_generation_prompt": True, "return_dict": False}
            yield tokenizer.apply_chat_template(messages[:index], **options), message


def trained_answers(lines):
    """Each run of labels, with the ids before it."""
    for line in lines:
        ids, labels = line["input_ids"], [*line["labels"], -100]
        for start in range(1, len(ids)):
            if labels[start] != -100 and labels[start - 1] == -100:
                end = labels.index(-100, start)
                assert labels[start:end] == ids[start:end]
                yield ids[:start], ids[start:end]


def assert_served_as_trained(tokenizer, rows, lines, in_parts=False):
    served = [pair for row in rows for pair in served_prompts(tokenizer, row, in_parts)]
    for (prompt, message), (context, answer) in zip(served, trained_answers(lines), strict=True):
        assert context == prompt
        text = tokenizer.decode(answer)
        assert message["content"] in text and message.get("reasoning_content", "") in text
        assert ("Brest" in text) == ("tool_calls" in message)
        assert "?" not in text  # only the user asks
        assert answer[-1] in tokenizer.added_tokens_decoder


@pytest.mark.parametrize("name", EXTRA_ROWS)
def test_under_publishers_templates(name, dump, train):
    rows, template = CHATS + EXTRA_ROWS[name], PUBLISHED / f"{name}.jinja"
    tokenizer = AutoTokenizer.from_pretrained(train(dataset=rows, template=template).output_dir)
    assert tokenizer.chat_template == template.read_text(encoding="utf-8")
    assert_served_as_trained(tokenizer, rows, dump(rows, template=template))


@pytest.mark.parametrize("template", [None, "chatml", "default"])
def test_the_saved_tokenizer_builds_the_training_prompts(template, dump, train, base_model):
    rows = CHATS + [TOOL_ROW, REASONING_ROW] * (template == "chatml")
    flags = {"model_name_or_path": base_model, "template": template}
    tokenizer = AutoTokenizer.from_pretrained(train(dataset=rows, **flags).output_dir)
    lines = dump(rows, **flags)
    assert_served_as_trained(tokenizer, rows, lines)
    ends = {tokenizer.decode(answer[-1]) for _, answer in trained_answers(lines)}
    assert ends == {END if template == "chatml" else EOS}


def test_whole_chats_equal_apply_chat_template(dump):
    expected = make_tokenizer().apply_chat_template([row["messages"] for row in CHATS], return_dict=False)
    assert [line["input_ids"] for line in dump(CHATS)] == expected


@pytest.mark.hub(SMOL)
def test_with_a_real_tokenizer(dump):
    assert_served_as_trained(AutoTokenizer.from_pretrained(SMOL), CHATS, dump(CHATS, model_name_or_path=SMOL))


def test_every_stored_template_keeps_the_promise_or_refuses_the_row():
    """Tools and reasoning have a sweep of their own, in test_reasoning_is_served.py."""
    kinds = {
        "single turn": CHATS[0],
        "several turns": CHATS[7],
        "system": CHATS[2],
    }
    published = [
        str(path) for path in PUBLISHED.iterdir() if path.suffix == ".jinja" and "_training" not in path.name
    ]
    names, saved, config = (
        published + built_in_names(),
        Counter(),
        parse_settings({"model": "m", "dataset": "d"})[1],
    )
    for name in names:
        install_template(tokenizer := make_tokenizer(), name)
        encoder = ChatEncoder(
            ChatPreprocessor(ChatRenderer(tokenizer, [tokenizer.eos_token_id]), config), 10**5
        )
        in_parts = bool(re.search("llava|smolvlm|idefics", name))  # these take only lists of parts
        for kind, row in kinds.items():
            try:
                (example,) = encode_all(encoder, [make_record(name, row)], Report(name=name))
            except UsageError as error:
                assert "the chat template" in str(error)
                continue
            lines = [{"input_ids": sequence.ids, "labels": sequence.labels} for sequence in example.sequences]
            assert_served_as_trained(tokenizer, [row], lines, in_parts)
            saved[kind] += 1
    assert saved["single turn"] == saved["several turns"] >= saved["system"] >= len(names) - 5


@pytest.mark.parametrize("seed", range(10))
def test_tokenizing_by_pieces_changes_no_id(seed):
    generator, tokenizer = random.Random(seed), make_tokenizer()
    if seed % 2:  # as SentencePiece does, only the start of a text gets a space
        steps = [pre_tokenizers.Metaspace("x", "first"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    names = ["<a>", "<a><b>", "b>", "a", "  ", "<c>"]
    switches = ("lstrip", "rstrip", "single_word", "normalized")
    tokenizer.add_tokens(
        [AddedToken(name, **{switch: generator.random() < 0.3 for switch in switches}) for name in names]
    )
    pieces = PieceTokenizer(tokenizer)
    for _ in range(200):
        text = "".join(generator.choices([*names, END, " ", "\n", "sea", "é"], k=12))
        assert pieces.encode(text) == tokenizer.encode(text, add_special_tokens=False)


def test_kto_and_distillation_train_the_tokens_that_sft_does(dump, chat_model):
    rows = [row | {"label": True} for row in CHATS]
    assert dump(rows, stage="kto") == dump(rows, mask_history=True)
    assert dump(CHATS, stage="distill", teacher_model=chat_model) == dump(CHATS)
