"""Reads the tools, calls and results that a data set has written as text, in some model's format.

They become `tools`, `tool_calls` and tools' messages, which each template then writes once, in its own way.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from llmtune.data.formats.messages import Message, read_messages
from llmtune.data.formats.schemas import Tool, read_tools
from llmtune.data.readers.records import DECODER, parse_field, texts_in
from llmtune.errors import UsageError

AS_TEXT = object()  # as a record's `tools`, it leaves the record's text as it is

_GAP = r"(?:\s|\\n)*"  # some of Hermes' line breaks are a backslash and an n
_DECLARATION = re.compile(
    rf"<(?P<tag>tools|functions|AVAILABLE_TOOLS)>{_GAP}(?=[\[{{])"
    rf"|<\|im_system\|>tool_declare<\|im_middle\|>{_GAP}"  # Toucan
    rf"|(?:Use them if required -|that you can invoke:){_GAP}(?=[\[{{])"  # Glaive and ToolACE
)
_CALL_TAGS = "tool_call|TOOLCALL|function_calls|functioncall"
_KNOWN_FORMAT = re.compile(rf"<({_CALL_TAGS})>|\[func\w*1\(|Use them if required -")
_CALL = re.compile(rf"<({_CALL_TAGS})>{_GAP}(.*?)(?:</\1>|(?=<\1>)|\Z)", re.DOTALL)
_RESULT = re.compile(r"<tool_response>(.*?)(?:</tool_response>|(?=<tool_response>)|\Z)", re.DOTALL)
_EXAMPLE = re.compile(rf"<({_CALL_TAGS})>{_GAP}[\[{{](?:(?!<\1>).)*?</\1>", re.DOTALL)
_SENTENCE = re.compile(r".+?(?:\.(?=\s|[A-Z])|$)\s*|\s+", re.MULTILINE)
# The published prompts' words on the format, which would contradict the template's.
_ABOUT_THE_FORMAT = re.compile(
    r"provided with function (signatures|results) within <|\A# Tools\s*\Z"
    r"|\AFor each function call,? return a|\AEach function call should be enclosed within <"
    r"|\AOutput any function calls within <|\AYou may call one or more functions to assist"
    r"|\AHere is a list of functions in JSON format|json schema for each tool call"
    r"|\AThe example format is as follows|make the tool calls an empty list|format of \[func\w*1\("
    r"|NO other text MUST be included|SHOULD NOT include any other text in the response"
    r"|\AShould you decide to return the function call|return the function calls? in tools call sections"
)
_LEAD_IN = re.compile(r"(Here are the available|You have (access to )?the following) tools:\s*\Z")
_QUOTED_ARGUMENTS = re.compile(r"""\A(\{[^{]*"arguments": )'(\{.*\})'""", re.DOTALL)  # Glaive's
_STRING = r""""(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?"""


class _Declaration(NamedTuple):
    before: str
    tools: list[Tool]
    after: str


def declares_tools(fields: Mapping[str, Any]) -> bool:
    return any(map(_DECLARATION.search, texts_in(fields)))


def untag(messages: list[Message], tools: list[Tool] | None) -> tuple[list[Message], list[Tool] | None]:
    """Returns the messages without their tags, and the tools that the record or its system message lists."""
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""
    if not (declaration := _find_declaration(system, tools)):
        return _with_results(_with_calls(messages, tools, is_strict=False) if tools else messages), tools
    turns = _with_calls(messages[1:], declaration.tools, is_strict=True)
    if not (tools or _KNOWN_FORMAT.search(system) or any("tool_calls" in turn for turn in turns)):
        return _with_results(messages), None  # the prompt teaches a format of its own
    around = (_LEAD_IN.sub("", declaration.before), declaration.after)
    instructions = "\n".join(filter(None, map(_without_format, around)))
    opening = [messages[0] | {"content": instructions}] if instructions or not turns else []
    return opening + _with_results(turns), declaration.tools or None


def keep_tags(messages: list[Message]) -> list[Message]:
    """Makes each tagged result a user's message, which no template tags again."""
    return [
        message | {"role": "user"} if message["role"] == "tool" and _is_tagged(message) else message
        for message in messages
    ]


def _find_declaration(system: str, tools: list[Tool] | None) -> _Declaration | None:
    """Finds the schemas in a system message. A record's own `tools` take their place."""
    if not (opening := _DECLARATION.search(system)):
        return None
    text, closer = system[opening.end() :], f"</{opening['tag']}>"
    if opening["tag"] and closer in text:
        body, _, rest = text.partition(closer)
    else:
        rest = _take_json(text)[1]
        body = text.removesuffix(rest)
    after = rest.removeprefix("<|im_end|>").removeprefix(".")
    if body and not rest.startswith("{"):  # which would be a schema that is not JSON
        with suppress(UsageError):
            tools = tools or read_tools(_parse_values(body, "system"))
            return _Declaration(system[: opening.start()], tools, after)
    return None


def _take_json(text: str) -> tuple[list[Any], str]:
    """Returns the JSON objects that open the text, singly or in lists, and the rest of it."""
    values: list[Any] = []
    index = 0
    with suppress(ValueError, RecursionError):
        while text.startswith(("[", "{"), index):
            value, index = DECODER.raw_decode(text, index)
            values += value if isinstance(value, list) else [value]
            while text.startswith((",", " ", "\r", "\n"), index):
                index += 1
    return values, text[index:]


def _parse_values(text: str, field: str) -> list[Any]:
    """Parses objects in JSON or in Python's notation, which come in a list or one after another."""
    text = text.strip().removesuffix("\\n")
    values, rest = _take_json(text)
    if not rest:
        return values
    parsed = parse_field(text if text.startswith("[") else "[" + text.replace("}\n{", "},{") + "]", field)
    return parsed if isinstance(parsed, list) else [parsed]


def _without_format(text: str) -> str:
    if not any(map(_ABOUT_THE_FORMAT.search, _SENTENCE.findall(text))):
        return text.strip()  # any example in it is the user's
    sentences = _SENTENCE.findall(_EXAMPLE.sub("", text))
    return "".join(sentence for sentence in sentences if not _ABOUT_THE_FORMAT.search(sentence)).strip()


def _with_calls(messages: list[Message], tools: list[Tool], is_strict: bool) -> list[Message]:
    """Reads each completion's calls. One that is malformed stays text, or raises if `is_strict`."""
    functions = (tool.get("function") for tool in tools)
    names = [str(function.get("name")) for function in functions if isinstance(function, dict)]
    turns: list[Message] = []
    for message in messages:
        if message["role"] == "assistant" and not message.keys() & {"tool_calls", "untrained"}:
            try:
                message = _read_calls(message, names)
            except UsageError:
                if is_strict:
                    raise
        if turns and _continues(turns[-1], message):
            calls = [*turns[-1].get("tool_calls", ()), *message["tool_calls"]]
            turns[-1] = turns[-1] | {"tool_calls": calls}
        else:
            turns.append(message)
    return turns


def _continues(earlier: Message, later: Message) -> bool:
    """Tells whether a message has only the calls of the completion before it, as in Toucan and Glaive."""
    has_only_calls = {key for key, value in later.items() if value != ""} == {"role", "tool_calls"}
    return has_only_calls and earlier["role"] == "assistant" and "weight" not in earlier


def _read_calls(message: Message, names: list[str]) -> Message:
    thought, closer, answer = message["content"].rpartition("</think>")
    if first := _CALL.search(answer):
        text = answer[: first.start()].rstrip()
        if _CALL.sub("", answer[first.start() :]).replace("\\n", "").strip():
            raise UsageError("a completion has text after its tool calls.")
        calls = [call for _, body in _CALL.findall(answer) for call in _parse_calls(body, names)]
        if not calls:
            raise UsageError("a completion has an empty list of tool calls.")
    elif _is_bare_call(answer.strip(), names):
        text, calls = "", _parse_calls(answer, names)
    else:
        return message
    (called,) = read_messages([{"role": "assistant", "tool_calls": calls}], "tool_call")
    return message | {"content": thought + closer + text, "tool_calls": called["tool_calls"]}


def _is_bare_call(text: str, names: list[str]) -> bool:
    """Finds ToolACE's `[tide(port="Ayr")]`, and xLAM's JSON list."""
    if text.startswith(tuple(f"[{name}(" for name in names)):
        return True
    calls, rest = _take_json(text)
    are_calls = (isinstance(call, dict) and call.keys() - {"id"} == {"name", "arguments"} for call in calls)
    return bool(calls) and not rest and all(are_calls)


def _parse_calls(text: str, names: list[str]) -> list[Any]:
    text = text.strip()
    if text.lstrip("[ \n").startswith(("{", "]")):
        return _parse_values(_QUOTED_ARGUMENTS.sub(r"\1\2", text), "tool_call")
    return _parse_values(_python_calls_as_data(text, names), "tool_call")


def _python_calls_as_data(text: str, names: list[str]) -> str:
    """Rewrites `f(a=1)` as an object. Python's parser would refuse ToolACE's names, which have spaces."""
    function = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    tokens = rf"""(?P<name>{function})\(|(?<=[(,])\s*(?P<key>[^\s"'(),=][^"'(),=]*)=|{_STRING}|(?P<end>\))"""

    def rewrite(token: re.Match[str]) -> str:
        if token["name"]:
            return f'{{"name": {json.dumps(token["name"])}, "arguments": {{'
        if token["key"]:
            return f"{json.dumps(token['key'].strip())}: "
        return "}}" if token["end"] else token[0]

    return re.sub(tokens, rewrite, text)


def _with_results(messages: list[Message]) -> list[Message]:
    """Gives each result of a call a message of its own, without tags."""
    turns: list[Message] = []
    calls: list[Any] = []
    for message in messages:
        if message["role"] == "assistant":
            calls = message.get("tool_calls", [])
        elif calls and (results := _results_in(message, calls)):
            turns += [message | {"role": "tool", "content": result} for result in results]
            continue
        turns.append(message)
    return keep_tags(turns)


def _results_in(message: Message, calls: list[Any]) -> list[str]:
    content = message["content"]
    if _is_tagged(message) and not _RESULT.sub("", content).strip():
        results = [result.strip() for result in _RESULT.findall(content)]
    elif message["role"] == "tool" and len(calls) > 1 and content.startswith('[{"name"'):  # ToolACE's
        values, rest = _take_json(content)
        are_results = all(isinstance(value, dict) and "results" in value for value in values)
        is_one_each = are_results and not rest and len(values) == len(calls)
        results = [json.dumps(value, ensure_ascii=False) for value in values] if is_one_each else []
    else:
        return []
    return [] if "images" in message and len(results) > 1 else results


def _is_tagged(message: Message) -> bool:
    return bool(message["content"].lstrip().startswith("<tool_response>"))
