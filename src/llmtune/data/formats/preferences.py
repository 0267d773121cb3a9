"""Reads a preference record as whole chats, with the pairs that rank them."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from llmtune.data.formats.layouts import (
    Chat,
    UnknownLayout,
    complete_chat,
    finish_chat,
    read_tagged_chat,
    read_tagged_context,
    read_turns,
)
from llmtune.data.formats.messages import is_message
from llmtune.data.formats.parts import are_parts
from llmtune.data.formats.values import as_list, as_number
from llmtune.data.formats.verdicts import names_a_winner, read_winner, winner_columns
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
_MAY_BE_NO_INDEX = re.compile(r"label|[a-z]+_id")  # but a verdict on the record, or a key in a database
_NUMBER = re.compile(r"-?[\d.]+(e[-+]?\d+)?")
_INDEX = re.compile(r"winner|.*_(idx|index|response_id)")


@dataclass(frozen=True)
class Ranking:
    chats: list[Chat]
    pairs: list[tuple[int, int]]  # indices of a better and a worse chat
    margin: float
    columns: list[str]
    is_bare: bool  # texts without a prompt, which stand as replies to an empty message
    remarks: list[str] = field(default_factory=list)  # for the report, on what could be meant otherwise


class _Completions(NamedTuple):
    values: list[Any]
    merits: list[float]
    columns: list[str]  # that hold both
    remarks: list[str]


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
    completions, merits, columns, remarks = _read_completions(fields)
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
    return replace(_ranked(chats, merits, columns, is_bare, fields), remarks=remarks)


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


def _read_completions(fields: Mapping[str, Any]) -> _Completions:
    """Returns each completion as its messages."""
    for better, worse in PAIR_COLUMNS:
        if better in fields and worse in fields:
            sides = [read_turns(fields[name], name, "assistant") for name in (better, worse)]
            return _Completions(sides, [1, 0], [better, worse], [])
    if "completions" in fields and "labels" in fields:
        raise UsageError("'completions' with 'labels' are the steps of one solution, not a ranking.")
    for name in RANKED_COLUMNS:
        value = fields.get(name)
        is_list = isinstance(value, list) or str(value).lstrip().startswith("[")  # a table holds it as JSON
        if is_list or (value is not None and name in _ALWAYS_RANKED):
            if len(ranked := as_list(value, name)) < 2:
                raise UsageError(f"the field {name!r} must rank at least two completions.")
            found = _read_merits(ranked, name, fields)
            return found._replace(values=[read_turns(value, name, "assistant") for value in found.values])
    raise UnknownLayout(
        "a preference record needs a better and a worse completion, or a list with the best first.",
        "Name the columns with --prompt_column, --chosen_column and --rejected_column.",
    )


def _read_merits(ranked: list[Any], column: str, fields: Mapping[str, Any]) -> _Completions:
    """Takes a column of merits, a merit beside each text or the best one's index, or else the order."""
    for name, sign in _MERITS.items():
        plural = f"{name}s"
        if plural in fields and (plural == "scores" or str(fields[plural]).lstrip().startswith("[")):
            merits = [sign * as_number(merit, plural) for merit in as_list(fields[plural], plural)]
            if len(merits) != len(ranked):
                raise UsageError(f"there are {len(ranked)} completions but {len(merits)} {plural}.")
            remarks = [] if plural == "scores" else [f"are ranked by {plural!r}, and not by their order"]
            return _Completions(ranked, merits, [column, plural], remarks)
    are_objects = all(isinstance(item, dict) and not is_message(item) for item in ranked)
    keys = set.intersection(*map(set, ranked)) if are_objects and not are_parts(ranked) else set()
    text_key, merit_key = (next(filter(keys.__contains__, names), None) for names in (_TEXT_KEYS, _MERITS))
    if text_key and merit_key and all(_NUMBER.fullmatch(str(item[merit_key])) for item in ranked):
        merits = [_MERITS[merit_key] * as_number(item[merit_key], merit_key) for item in ranked]
        remark = f"train only the {text_key!r} of each object in {column!r}, ranked by its {merit_key!r}"
        return _Completions([item[text_key] for item in ranked], merits, [column], [remark])
    found = _read_order(ranked, column, fields)
    if text_key:
        found.remarks.append(f"train each object in {column!r} as JSON, for lack of a numeric 'score'")
    return found


def _read_order(ranked: list[Any], column: str, fields: Mapping[str, Any]) -> _Completions:
    """The best completion is the first, unless a column has its index."""
    indices: list[tuple[str, ...]] = [(str(index),) for index in range(len(ranked))]
    winners = winner_columns(fields)
    for winner in winners:
        is_index = _INDEX.fullmatch(winner) and str(fields[winner]).isdecimal()  # even if out of range
        if is_index or (names_a_winner(fields[winner], indices) and not _MAY_BE_NO_INDEX.fullmatch(winner)):
            remark = f"are ranked by {winner!r}, as the best completion's index from 0"
            return _Completions(ranked, read_winner(fields, winner, indices), [column, winner], [remark])
    remarks = [
        f"are ranked with the best first, and not by {winner!r}; an index from 0 belongs in 'best_index'"
        for winner in winners
    ]
    return _Completions(ranked, [-rank for rank in range(len(ranked))], [column], remarks)
