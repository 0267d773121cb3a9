"""A tiny model of each family learns a call and its reasoning, and gives them in llama-server and Ollama."""

import json
import shutil
import subprocess

import pytest
from transformers import AutoTokenizer

from llmtune.core import servers
from tiny_published import MODELS, save_published
from trained_by_heart import TOOLS

pytestmark = pytest.mark.servers("llama-quantize", "llama-server", "ollama")

THINKING = ("qwen3", "qwen3.5", "nemotron-h", "nemotron-h dense", "gpt-oss", "gemma4", "glm-4.7", "ministral")
CALL = {"name": "rain", "arguments": {"city": "Lima"}}
QUESTION = {"role": "user", "content": "Rain in Lima?"}
RESULT = {"role": "tool", "name": "rain", "tool_call_id": "call00001", "content": "3 mm"}


def conversation(field):
    """The reasoning is in this field of a message, if there is one."""
    calls = [{"id": "call00001", "type": "function", "function": CALL}]
    reply = {"role": "assistant"} | ({field: "Ask."} if field else {})
    return [QUESTION, reply | {"content": "", "tool_calls": calls}, RESULT, reply | {"content": "Wet."}]


@pytest.mark.parametrize("family", MODELS)
def test_it_reasons_and_calls_a_tool(family, train, export, ollama, any_tokenizer, tmp_path):
    thinks = family in THINKING
    messages = conversation(thinks and "reasoning_content")
    run = train(
        model_name_or_path=save_published(tmp_path / "base", family),
        dataset=[{"messages": messages, "tools": TOOLS}],
        finetuning_type="full",
        learning_rate=6e-3,
        lr_scheduler_type="constant",
        max_steps=40,
    ).output_dir
    folder = export(run, gguf_type="f32", dataset=[{"messages": [QUESTION, messages[-1]], "tools": TOOLS}])
    prompt = AutoTokenizer.from_pretrained(run).apply_chat_template(
        [QUESTION], TOOLS, add_generation_prompt=True
    )

    address = servers.free_address()
    command = [
        shutil.which("llama-server"),
        "--model",
        next(folder.glob("*.gguf")),
        "--port",
        str(address.port),
    ]
    with servers.running([*command, "--ctx-size", "1024"], address, stderr=subprocess.DEVNULL):
        request = {"messages": [QUESTION], "tools": TOOLS, "temperature": 0, "max_tokens": 90}
        reply = address.request("/v1/chat/completions", request).json()
    [call] = (message := reply["choices"][0]["message"])["tool_calls"]
    assert call["function"] | {"arguments": json.loads(call["function"]["arguments"])} == CALL
    assert message.get("reasoning_content", "").strip() == "Ask." * thinks
    assert reply["usage"]["prompt_tokens"] == len(prompt["input_ids"])

    ask, options = ollama(folder), {"tools": TOOLS, "options": {"num_predict": 90, "num_thread": 1}}
    reply = ask([QUESTION], **options)
    [call] = reply["message"]["tool_calls"]
    assert (call["function"]["name"], call["function"]["arguments"]) == (CALL["name"], CALL["arguments"])
    assert (reply["message"].get("thinking", "").strip(), reply["done_reason"]) == ("Ask." * thinks, "stop")
    # Ollama's own renderer for Nemotron writes more line breaks than the publisher's template.
    assert reply["prompt_eval_count"] == len(prompt["input_ids"]) or "nemotron" in family
    answer = ask(
        [QUESTION, reply["message"], {"role": "tool", "content": "3 mm", "tool_name": "rain"}], **options
    )
    assert answer["message"]["content"] == "Wet."
