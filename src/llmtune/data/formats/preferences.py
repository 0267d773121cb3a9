"""Reads a preference record as whole chats, with the pairs that rank them."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llmtune.data.formats.layouts import (
    Chat,
    UnknownLayout,
    complete_chat,
    read_chat,
    read_context,
    read_turns,
)
from llmtune.data.formats.messages import Message
from llmtune.data.formats.values import as_list
from llmtune.errors import UsageError

_ALWAYS_RANKED = ("responses", "answers", "completions", "ranked")
_RANKED_IF_LIST = ("output", "response")
RANKED_COLUMNS = (*_ALWAYS_RANKED, *_RANKED_IF_LIST)
PAIR_COLUMNS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("messages", "rejected_messages"),
)


@dataclass(frozen=True)
class Ranking:
    chats: list[Chat]
    pairs: list[tuple[int, int]]  # indices of a better and a worse chat
    margin: float
    columns: list[str]
    is_bare: bool  # texts without a prompt, which stand as replies to an empty message


def has_pair(fields: Mapping[str, Any]) -> bool:
    return any(name in fields and name != "messages" for pair in PAIR_COLUMNS for name in pair)


def has_ranking(fields: Mapping[str, Any]) -> bool:
    lists = (value for name in _RANKED_IF_LIST if isinstance(value := fields.get(name), list))
    # A list of objects is one completion's messages.
    has_list = any(value and not isinstance(value[0], dict) for value in lists)
    return has_pair(fields) or has_list or any(name in fields for name in _ALWAYS_RANKED)


def read_ranking(fields: Mapping[str, Any]) -> Ranking:
    if "rejected_response" in fields and not fields.keys() & {"chosen", "chosen_response"}:
        return _read_beside_chat(fields)
    completions, columns = _read_completions(fields)
    if all(turns[0]["role"] != "assistant" for turns in completions):  # whole conversations
        completed = [complete_chat(turns, fields) for turns in completions]
        chats, is_bare = [chat for chat, _ in completed], False
        columns += completed[0][1]
    else:
        found = read_context(fields)
        context, used = found or complete_chat([{"role": "user", "content": ""}], fields)
        if context.messages[-1]["role"] == "assistant":
            raise UsageError(f"{used[0]!r} ends with a completion, so it cannot be the prompt of others.")
        if any(turns[0]["role"] != "assistant" for turns in completions):
            raise UsageError("one side is a whole conversation, and another only a completion.")
        chats, is_bare = [context.of(context.messages + turns) for turns in completions], not found
        columns = used + columns
    return _ranked(chats, columns, is_bare, fields)


def _read_beside_chat(fields: Mapping[str, Any]) -> Ranking:
    """In ms-swift's layout, the rejected completion replaces all that follows the chat's last question."""
    chat, columns = read_chat(fields)
    prompt_end = (
        max((index for index, message in enumerate(chat.messages) if message["role"] == "user"), default=0)
        + 1
    )
    rejected = read_turns(fields["rejected_response"], "rejected_response", "assistant")
    chats = [chat, chat.of(chat.messages[:prompt_end] + rejected)]
    return _ranked(chats, [*columns, "rejected_response"], False, fields)


def _ranked(chats: list[Chat], columns: list[str], is_bare: bool, fields: Mapping[str, Any]) -> Ranking:
    if any(chat.messages[-1]["role"] != "assistant" for chat in chats):
        raise UsageError("each side of a pair must end with an assistant's message.")
    merits = [-float(rank) for rank in range(len(chats))]
    if "scores" in fields and not any(worse in columns for _, worse in PAIR_COLUMNS):
        merits = [_number(score, "scores") for score in as_list(fields["scores"], "scores")]
        columns.append("scores")
        if len(merits) != len(chats):
            raise UsageError(f"there are {len(chats)} completions but {len(merits)} scores.")
    pairs = [(a, b) for a, b in itertools.permutations(range(len(chats)), 2) if merits[a] > merits[b]]
    margin = _number(fields.get("margin") or 0, "margin")
    return Ranking(chats, pairs, margin, [*columns, "margin"] if "margin" in fields else columns, is_bare)


def _read_completions(fields: Mapping[str, Any]) -> tuple[list[list[Message]], list[str]]:
    for better, worse in PAIR_COLUMNS:
        if better in fields and worse in fields:
            return [read_turns(fields[name], name, "assistant") for name in (better, worse)], [better, worse]
    if "completions" in fields and "labels" in fields:
        raise UsageError("'completions' with 'labels' are the steps of one solution, not a ranking.")
    for name in RANKED_COLUMNS:
        value = fields.get(name)
        is_list = isinstance(value, list) or str(value).lstrip().startswith("[")  # a table holds it as JSON
        if is_list or (value is not None and name in _ALWAYS_RANKED):
            if len(ranked := as_list(value, name)) < 2:
                raise UsageError(f"the field {name!r} must rank at least two completions.")
            return [read_turns(completion, name, "assistant") for completion in ranked], [name]
    raise UnknownLayout(
        "a preference record needs a better and a worse completion, or a list with the best first.",
        "Name the columns with --prompt_column, --chosen_column and --rejected_column.",
    )


def _number(value: Any, field: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError):
        pass
    raise UsageError(f"the field {field!r} must hold finite numbers, not {value!r}.")
