"""Reads a preference record as whole chats, with the pairs that rank them."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llmtune.data.formats.layouts import (
    Chat,
    UnknownLayout,
    complete_chat,
    finish_chat,
    read_tagged_chat,
    read_tagged_context,
    read_turns,
)
from llmtune.data.formats.messages import Message, is_message
from llmtune.data.formats.parts import are_parts
from llmtune.data.formats.values import as_list, as_number
from llmtune.data.formats.verdicts import read_winner, winner_column
from llmtune.errors import UsageError

_ALWAYS_RANKED = ("responses", "answers", "completions", "ranked")
_RANKED_IF_LIST = ("output", "response")
RANKED_COLUMNS = (*_ALWAYS_RANKED, *_RANKED_IF_LIST)
PAIR_COLUMNS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("response_j", "response_k"),
    ("messages", "rejected_messages"),
)
_TEXT_KEYS = ("response", "answer", "text", "completion")
# Each name of a completion's merit, as a key of its object or in the plural as a column, and its sign.
_MERITS = {"score": 1, "overall_score": 1, "pm_score": 1, "rating": 1, "reward": 1, "rank": -1}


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
    completions, merits, columns = _read_completions(fields)
    if all(turns[0]["role"] != "assistant" for turns in completions):  # whole conversations
        completed = [complete_chat(turns, fields) for turns in completions]
        chats, is_bare = [chat for chat, _ in completed], False
        columns += completed[0][1]
    else:
        found = read_tagged_context(fields)
        context, used = found or complete_chat([{"role": "user", "content": ""}], fields)
        if context.messages[-1]["role"] == "assistant":
            raise UsageError(f"{used[0]!r} ends with a completion, so it cannot be the prompt of others.")
        if any(turns[0]["role"] != "assistant" for turns in completions):
            raise UsageError("one side is a whole conversation, and another only a completion.")
        chats, is_bare = [context.of(context.messages + turns) for turns in completions], not found
        columns = used + columns
    return _ranked(chats, merits, columns, is_bare, fields)


def _read_beside_chat(fields: Mapping[str, Any]) -> Ranking:
    """In ms-swift's layout, the rejected completion replaces all that follows the chat's last question."""
    chat, columns = read_tagged_chat(fields)
    prompt_end = (
        max((index for index, message in enumerate(chat.messages) if message["role"] == "user"), default=0)
        + 1
    )
    rejected = read_turns(fields["rejected_response"], "rejected_response", "assistant")
    chats = [chat, chat.of(chat.messages[:prompt_end] + rejected)]
    return _ranked(chats, [1, 0], [*columns, "rejected_response"], False, fields)


def _ranked(
    chats: list[Chat], merits: list[float], columns: list[str], is_bare: bool, fields: Mapping[str, Any]
) -> Ranking:
    if any(chat.messages[-1]["role"] != "assistant" for chat in chats):
        raise UsageError("each side of a pair must end with an assistant's message.")
    chats = [finish_chat(chat, fields) for chat in chats]
    pairs = [(a, b) for a, b in itertools.permutations(range(len(chats)), 2) if merits[a] > merits[b]]
    margin = as_number(fields.get("margin") or 0, "margin")
    return Ranking(chats, pairs, margin, [*columns, "margin"] if "margin" in fields else columns, is_bare)


def _read_completions(fields: Mapping[str, Any]) -> tuple[list[list[Message]], list[float], list[str]]:
    """Returns the completions, their merits, and the columns that hold both."""
    for better, worse in PAIR_COLUMNS:
        if better in fields and worse in fields:
            sides = [read_turns(fields[name], name, "assistant") for name in (better, worse)]
            return sides, [1, 0], [better, worse]
    if "completions" in fields and "labels" in fields:
        raise UsageError("'completions' with 'labels' are the steps of one solution, not a ranking.")
    for name in RANKED_COLUMNS:
        value = fields.get(name)
        is_list = isinstance(value, list) or str(value).lstrip().startswith("[")  # a table holds it as JSON
        if is_list or (value is not None and name in _ALWAYS_RANKED):
            if len(ranked := as_list(value, name)) < 2:
                raise UsageError(f"the field {name!r} must rank at least two completions.")
            ranked, merits, columns = _read_merits(ranked, name, fields)
            return [read_turns(completion, name, "assistant") for completion in ranked], merits, columns
    raise UnknownLayout(
        "a preference record needs a better and a worse completion, or a list with the best first.",
        "Name the columns with --prompt_column, --chosen_column and --rejected_column.",
    )


def _read_merits(
    ranked: list[Any], column: str, fields: Mapping[str, Any]
) -> tuple[list[Any], list[float], list[str]]:
    """Takes a column of merits, a merit beside each text or the best one's index, or else the order."""
    for name, sign in _MERITS.items():
        if (plural := f"{name}s") in fields:
            merits = [sign * as_number(merit, plural) for merit in as_list(fields[plural], plural)]
            if len(merits) != len(ranked):
                raise UsageError(f"there are {len(ranked)} completions but {len(merits)} {plural}.")
            return ranked, merits, [column, plural]
    are_objects = all(isinstance(item, dict) and not is_message(item) for item in ranked)
    keys = set.intersection(*map(set, ranked)) if are_objects and not are_parts(ranked) else set()
    text_key, merit_key = (next(filter(keys.__contains__, names), None) for names in (_TEXT_KEYS, _MERITS))
    texts = [item[text_key] for item in ranked] if text_key else ranked
    if text_key and merit_key:
        return (
            texts,
            [_MERITS[merit_key] * as_number(item[merit_key], merit_key) for item in ranked],
            [column],
        )
    if (winner := winner_column(fields)) and (winner != "label" or str(fields[winner]).isdecimal()):
        indices: list[tuple[str, ...]] = [(str(index),) for index in range(len(ranked))]
        return texts, read_winner(fields, winner, indices), [column, winner]
    if text_key:
        raise UsageError(
            f"each object in {column!r} needs one of {', '.join(_MERITS)} beside its {text_key}."
        )
    return ranked, [-rank for rank in range(len(ranked))], [column]
