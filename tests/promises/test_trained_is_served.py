"""Promise 1: training ids are the ids that a server builds, and the labels are the answers."""

from importlib.resources import files

import pytest
from transformers import AutoTokenizer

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
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
TOOL_ROW = {
    "messages": [
        {"role": "user", "content": "Tide in Brest?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "name": "tide", "content": "Ebbing"},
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


def served_prompts(tokenizer, row):
    messages = row["messages"]
    for index, message in enumerate(messages):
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


def assert_served_as_trained(tokenizer, rows, lines):
    served = [pair for row in rows for pair in served_prompts(tokenizer, row)]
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
