"""Rewrites the records of published data sets into the standard columns, by which layouts are recognised.

Each rule returns the fields that it makes, and nothing for a record of another kind.
"""

import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from llmtune.data.formats.layouts import (
    CHAT_COLUMNS,
    COMPLETION_COLUMNS,
    PROMPT_COLUMNS,
    RARE_COMPLETION_COLUMNS,
    RARE_PROMPT_COLUMNS,
    SYSTEM_COLUMNS,
    TOOL_COLUMNS,
)
from llmtune.data.formats.messages import is_message
from llmtune.data.formats.transcripts import read_text_chat
from llmtune.data.formats.values import as_list, as_text, as_text_or_json
from llmtune.data.formats.verdicts import read_verdict
from llmtune.data.readers.records import Record, parse_field
from llmtune.errors import UsageError

_PROMPTS = frozenset((*CHAT_COLUMNS, *PROMPT_COLUMNS, *RARE_PROMPT_COLUMNS))
_OTHER_CHAT_COLUMNS = ("texts", "chat", "dialog", "dialogue", "turns", "trajectory", "data", "context")
_LIST_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["']""")
_CALLS_AS_TEXT = re.compile(r"""\s*\[\s*(\]|\{\s*["'](name|arguments)["'])""")


class Field(NamedTuple):
    value: Any
    columns: list[str]  # that it was made of, and replaces
    remark: str | None = None  # for the report


Fields = dict[str, Field]


def standardise(record: Record) -> Record:
    try:
        for rule in _RULES:
            if new_fields := rule(record.fields):
                record = _with_fields(record, new_fields)
    except UsageError as error:
        return replace(record, problem=record.problem or str(error))
    return record


def _with_fields(record: Record, new_fields: Fields) -> Record:
    replaced = {column for field in new_fields.values() for column in field.columns}
    fields = {name: value for name, value in record.fields.items() if name not in replaced}
    names, built_from = dict(record.names), dict(record.built_from)
    for name, field in new_fields.items():
        fields[name] = field.value
        if field.remark:
            record = record.remarking(field.remark)
        built_from[name] = [
            source
            for column in field.columns
            for source in record.built_from.get(column, [record.names.get(column, column)])
        ]
        if len(field.columns) == 1 and field.columns != [name]:  # so that errors name it
            names[name] = built_from[name][0]
    return replace(record, fields=fields, names=names, built_from=built_from)


def _chat_under_another_name(fields: Mapping[str, Any]) -> Fields:
    """Finds The Cauldron's `texts`, Glaive's `chat`, UltraChat's `data` and HelpSteer 3's `context`."""
    if "text" in fields or not _PROMPTS.isdisjoint(fields):
        return {}
    for column in filter(fields.__contains__, _OTHER_CHAT_COLUMNS):
        value = fields[column]
        if isinstance(value, str) and column == "chat" and (messages := read_text_chat(value, column)):
            system = as_text(fields.get("system", ""), "system").removeprefix("SYSTEM:").strip()
            return {"messages": Field(messages, [column]), "system": Field(system, ["system"])}
        items = as_list(value, column) if isinstance(value, str) and _LIST_AS_TEXT.match(value) else value
        if isinstance(items, list) and items and _is_turn(items[0], column):
            return {"messages": Field(list(map(_without_source, items)), [column])}
    return {}


def _is_turn(item: Any, column: str) -> bool:
    if isinstance(item, str):
        return column in ("data", "dialog")
    return is_message(item) or (isinstance(item, dict) and "assistant" in item)


def _without_source(turn: Any) -> Any:
    return {key: turn[key] for key in turn if key != "source"} if isinstance(turn, dict) else turn


def _alternating_texts(fields: Mapping[str, Any]) -> Fields:
    """LIMA and UltraChat list the turns without their roles. Beside a completion, they are a text's lines."""
    if not fields.keys().isdisjoint((*COMPLETION_COLUMNS, *RARE_COMPLETION_COLUMNS, "summary")):
        return {}
    for column in CHAT_COLUMNS:
        texts = fields.get(column)
        if isinstance(texts, list) and len(texts) > 1 and all(isinstance(text, str) for text in texts):
            return {column: Field(_alternate(texts), [column])}
    return {}


def _alternate(texts: list[Any]) -> list[dict[str, Any]]:
    roles = itertools.cycle(("user", "assistant"))
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def _calls_as_answers(fields: Mapping[str, Any]) -> Fields:
    """In xLAM, `answers` are the calls of one completion, and not a ranking."""
    if "answers" not in fields or "tools" not in fields or not fields.keys().isdisjoint(COMPLETION_COLUMNS):
        return {}
    if not (opening := _CALLS_AS_TEXT.match(calls := as_text_or_json(fields["answers"], "answers"))):
        return {}
    if opening[1] == "]":
        raise UsageError("'answers' lists no call, and the record has no reply to train in its place.")
    return {"response": Field({"role": "assistant", "tool_calls": as_list(calls, "answers")}, ["answers"])}


def _tools_in_metadata(fields: Mapping[str, Any]) -> Fields:
    """Nemotron keeps a chat's tools there."""
    metadata = fields.get("metadata")
    if not metadata or not fields.keys().isdisjoint(TOOL_COLUMNS):
        return {}
    if isinstance(metadata, str) and metadata.startswith("{") and '"tools":' in metadata:
        with suppress(UsageError):  # other sets keep any text there
            metadata = parse_field(metadata, "metadata")
    tools = metadata.get("tools") if isinstance(metadata, dict) else None
    are_schemas = isinstance(tools, list) and tools and isinstance(tools[0], dict) and "function" in tools[0]
    return {"tools": Field(tools, ["metadata"])} if are_schemas else {}


def _system_in_template_options(fields: Mapping[str, Any]) -> Fields:
    """SmolTalk 2 keeps the system message and the tools in options that only SmolLM3's template has."""
    options = fields.get(column := "chat_template_kwargs")
    if not isinstance(options, dict) or not options.keys() >= {"custom_instructions", "xml_tools"}:
        return {}
    if not fields.keys().isdisjoint(SYSTEM_COLUMNS):
        return {}
    options = {key: value for key, value in options.items() if value not in ("", [])}
    parts = [as_text(options.pop("custom_instructions", ""), column)]
    if "xml_tools" in options and all(isinstance(tool, str) for tool in options["xml_tools"]):
        tools = "\n".join(options.pop("xml_tools"))
        parts.append(tools if "<tools>" in tools else f"<tools>\n{tools}\n</tools>")
    return {column: Field(options, [column]), "system": Field("\n\n".join(filter(None, parts)), [column])}


def _tools_in_messages(fields: Mapping[str, Any]) -> Fields:
    """Dolci has tools and calls as text, in keys that only Olmo's template writes. This writes its tags."""
    messages = fields.get("messages")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return {}
    if not any(isinstance(message.get("functions"), str) for message in messages):
        return {}
    tagged = []
    for message in map(dict, messages):
        for key in ("functions", "function_calls"):
            if text := message.pop(key, None):
                message["content"] = f"{message.get('content') or ''}\n<{key}>{text}</{key}>".lstrip()
        tagged.append(message | {"role": "tool"} if message.get("role") == "environment" else message)
    return {"messages": Field(tagged, ["messages"])}


def _summaries_of_a_post(fields: Mapping[str, Any]) -> Fields:
    """Reads OpenAI's comparisons of summaries."""
    if not fields.keys() >= {"info", "summaries", "choice"} or not isinstance(info := fields["info"], dict):
        return {}
    summaries = as_list(fields["summaries"], "summaries")
    if len(summaries) != 2 or not all(isinstance(summary, dict) for summary in summaries):
        return {}
    lines = [
        f"{key.upper()}: {info[key]}" for key in ("subreddit", "title", "post", "article") if info.get(key)
    ]
    sides = {
        f"summary_{index}": Field(summary.get("text"), ["summaries"])
        for index, summary in enumerate(summaries)
    }
    return sides | {"prompt": Field("\n\n".join([*lines, "TL;DR:"]), ["info"])}


def _sides_with_a_verdict(fields: Mapping[str, Any]) -> Fields:
    if not (verdict := read_verdict(fields)):
        return {}
    sides, prompt = [fields[column] for column in verdict.sides], {}
    if "winner_model_a" in verdict.columns and str(sides[0]).startswith(('["', "['", "[null")):
        questions = as_list(fields.get("prompt"), "prompt")  # Chatbot Arena lists each speaker's turns
        turns = (zip(questions, as_list(fields[column], column), strict=False) for column in verdict.sides)
        sides = [_alternate(list(itertools.chain(*exchanges))) for exchanges in turns]
        prompt = {"prompt": Field(sides[0][:-1], ["prompt"])}
    elif isinstance(question := fields.get("question"), dict) and "full_text" in question:  # WebGPT's
        prompt = {"prompt": Field(question["full_text"], ["question"])}
    elif _PROMPTS.isdisjoint(fields) and isinstance(fields.get("history"), str):  # SHP's post
        prompt = {"prompt": Field(fields["history"], ["history"])}
    elif _PROMPTS.isdisjoint(fields) and isinstance(sides[0], list):
        prompt = {"prompt": Field(sides[0][:-1], [verdict.sides[0]])}
    columns = [*verdict.sides, *verdict.columns]
    if not verdict.lead:
        return prompt | {"responses": Field(sides, columns), "scores": Field([0, 0], columns)}
    chosen, rejected = sides if verdict.lead > 0 else reversed(sides)
    return prompt | {"chosen": Field(chosen, columns, verdict.remark), "rejected": Field(rejected, columns)}


_RULES = (
    _chat_under_another_name,
    _alternating_texts,
    _calls_as_answers,
    _tools_in_metadata,
    _system_in_template_options,
    _tools_in_messages,
    _summaries_of_a_post,
    _sides_with_a_verdict,
)
