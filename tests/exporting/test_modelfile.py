"""Real Ollama renders chats from a Modelfile as transformers does from the publisher's template."""

from contextlib import suppress

import pytest
from jinja2 import TemplateError
from transformers import GenerationConfig

from llmtune.commands.export.gguf.modelfile import Modelfile
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.templates import built_in, set_template_defaults
from tiny import make_tokenizer
from tiny_published import save_published, template_of

PUBLISHERS = ("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_coder", "lfm2_v2", "lfm2_2_5_v2")
PUBLISHERS += ("gptoss", "glm4_7", "mistral_medium_3_5", "llama3_1")
# Ollama sorts the keys of properties and of arguments, so these are in order.
PROPERTIES = {
    "city": {"type": "string", "description": 'A "town", <b> & é \\ {so}: on'},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "Which."},
    "unit": {"type": "string", "description": "Of rain.", "enum": ["mm", "in"]},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Tells.", "parameters": {"type": "object", **schema}},
    }
    for name, schema in (
        ("rain", {"properties": PROPERTIES, "required": ["city"]}),
        ("now", {"properties": {}}),
    )
]


def says(role, content, thinking=None, *calls):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    message = {"role": role, "content": content, "thinking": thinking, "reasoning_content": thinking}
    message["tool_calls"] = [
        {"id": "call00001", "type": "function", "function": function} for function in functions
    ]
    return {name: value for name, value in message.items() if value or name == "content"}


ASK, RAIN = says("user", "Rain?"), ("rain", {"city": "Li<m>a é", "days": [1, 2]})
RESULT = says("tool", '{"mm": 3}') | {"tool_call_id": "call00001"}
CHATS = [
    ([says("system", "Be brief."), ASK, says("assistant", "No.", "Hm."), ASK], None),
    ([says("system", "Be brief."), ASK], TOOLS),
    (
        [ASK, says("assistant", "", "Look.", RAIN), RESULT, says("assistant", "", None, ("now", {})), RESULT],
        TOOLS,
    ),
    ([ASK, says("assistant", "", "Look.", RAIN), RESULT, says("assistant", "Wet.", "So."), ASK], TOOLS),
    ([ASK, says("assistant", "I look.", None, RAIN, RAIN), RESULT, RESULT], TOOLS),
]


def differences(name, ask, folder, gguf):
    tokenizer = make_tokenizer(template_of(name))
    modelfile = Modelfile(ChatRenderer(tokenizer, [3]), "llama")
    (folder / "Modelfile").write_text(modelfile.text(gguf, GenerationConfig(), 0))
    ask = ask(folder)
    for index, (messages, tools) in enumerate(CHATS):
        if "mistral" in name:  # whose reasoning is a part of the content
            messages = [says(turn["role"], turn["content"]) | {"thinking": ""} | turn for turn in messages]
            messages = [
                {key: turn[key] for key in turn if key not in ("thinking", "reasoning_content")}
                for turn in messages
            ]
        for think, options in ((None, {}), (False, {"enable_thinking": False})):
            with suppress(TemplateError):  # some take only one call at a time
                wanted = tokenizer.apply_chat_template(
                    messages, tools, add_generation_prompt=True, tokenize=False, **options
                )
                found = ask(messages, tools=tools, think=think, _debug_render_only=True)["_debug_info"][
                    "rendered_template"
                ]
                if found != wanted.removeprefix("<s>") and not (name == "gptoss" and index == len(CHATS) - 1):
                    yield name, index, think, found, wanted


@pytest.mark.servers("llama-quantize", "ollama")
def test_tools_calls_results_and_reasoning_are_laid_out_as_in_training(
    export, ollama, any_tokenizer, tmp_path
):
    folder = export(save_published(tmp_path / "base", "llama3.1"), gguf_type="f32", verify_gguf=False)
    assert [
        found for name in PUBLISHERS for found in differences(name, ollama, folder, "base-f32.gguf")
    ] == []


@pytest.mark.parametrize(("template", "differs"), [("chatml", False), ("llama2", False), ("chatglm2", True)])
def test_a_template_that_a_modelfile_cannot_follow_is_pointed_out(template, differs):
    """ChatGLM2 numbers its rounds."""
    assert bool(Modelfile(ChatRenderer(make_tokenizer(built_in(template)), [3]), "llama").limits) == differs


@pytest.mark.parametrize(("thinks", "parser"), [(True, "qwen3.5"), (False, "qwen3-coder")])
def test_a_run_without_thinking_gets_a_parser_that_expects_none(thinks, parser):
    set_template_defaults(
        tokenizer := make_tokenizer(template_of("qwen3_5_think")), {"enable_thinking": thinks}
    )
    text = Modelfile(ChatRenderer(tokenizer, [3]), "qwen3_5_text").text("a.gguf", GenerationConfig(), 0)
    assert f"\nPARSER {parser}\n" in text and ("{{ .Thinking }}" in text) == thinks
