"""What a chat template writes for a tool call is read back as that call."""

from pathlib import Path

import pytest
import trl

from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.responses import ResponseReader
from llmtune.data.chat.templates import built_in
from llmtune.data.formats.layouts import Chat
from llmtune.errors import UsageError
from llmtune.result import ToolCall
from tiny import EOS, make_tokenizer

TYPES = {"zip": {"type": "string", "description": "A."}, "n": {"type": "integer", "description": "B."}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "post",
            "description": "Posts.",
            "parameters": {"type": "object", "properties": TYPES},
        },
    }
]
CALLS = [ToolCall("post", {"zip": "75001", "n": 2}), ToolCall("post", {"zip": "é {", "n": 0})]
ENDS = {
    "glm4moe": "<|observation|>",
    "gptoss": "<|call|>",
    "llama3_1": "<|eot_id|>",
    "gemma4": "<|tool_response>",
}


def reader_for(name):
    published = Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja"
    tokenizer = make_tokenizer(
        published.read_text() if published.exists() else built_in(name), ENDS.get(name, EOS)
    )
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|return|>"]})
    renderer = ChatRenderer(tokenizer, tokenizer.convert_tokens_to_ids([tokenizer.eos_token, "<|return|>"]))
    return renderer, ResponseReader(renderer)


def generated(renderer, calls, content=""):
    listed = [
        {"id": f"call0000{number}", "type": "function", "function": vars(call)}
        for number, call in enumerate(calls)
    ]
    reply = {"role": "assistant", "content": content} | ({"tool_calls": listed} if calls else {})
    turn = renderer.turn(Chat([{"role": "user", "content": "Go"}, reply], TOOLS), 1)
    return turn.prompt, turn.completion


@pytest.mark.parametrize(
    "name",
    [
        "chatml",
        "default",
        "qwen2_5",
        "qwen3",
        "qwen3_6",
        "glm4moe",
        "gemma4",
        "mistral_medium_3_5",
        "llama3_1",
        "gptoss",
    ],
)
def test_calls_and_text_are_read_back(name):
    renderer, reader = reader_for(name)
    calls = CALLS[:1] if name in ("llama3_1", "gptoss") else CALLS  # these write one call at a time
    reply = reader.read(*generated(renderer, calls), TOOLS)
    assert (reply, reply.tool_calls, reply.stopped) == ("", calls, True)
    reply = reader.read(*generated(renderer, [], "Nothing to do."), TOOLS)
    assert (reply, reply.tool_calls) == ("Nothing to do.", [])

    (prompt, called), answer = generated(renderer, calls), generated(renderer, [], "Done.")[1]
    results = reader.ids_of_results(calls, ["Posted"] * len(calls), TOOLS)
    assert renderer.tokenizer.decode(results).count("Posted") == len(calls)
    reply = reader.read(prompt + called + results, answer, TOOLS)
    assert (reply, reply.tool_calls) == ("Done.", [])


def test_text_streams_without_the_call_that_follows_it():
    renderer, reader = reader_for("chatml")
    prompt, ids = generated(renderer, CALLS, "One moment.")
    texts = [reader.text_so_far(prompt, ids[:end], TOOLS) for end in range(len(ids) + 1)]
    assert all("One moment.".startswith(text) for text in texts) and len(set(texts)) > 4
    assert texts[-1] == reader.read(prompt, ids, TOOLS) == "One moment."


@pytest.mark.parametrize(
    "broken",
    ['{"name": "post", "arguments": {', '{"arguments": {}}', '{"name": 3}', '{"name": "\\ud83d"}', "[]"],
)
def test_a_malformed_call_stays_text(broken):
    renderer, reader = reader_for("chatml")
    reply = reader.read(*generated(renderer, [], text := f"<tool_call>{broken}</tool_call>"), TOOLS)
    assert (reply, reply.tool_calls) == (text, [])


@pytest.mark.parametrize(
    ("name", "message"), [("zephyr", "needs a chat template that writes"), ("olmo3_instruct", "cannot read")]
)
def test_a_template_whose_calls_cannot_be_read_is_refused(name, message):
    with pytest.raises(UsageError, match=message):
        reader_for(name)[1].require("This")
