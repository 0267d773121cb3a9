"""Joins the neighbouring rows over which a published data set spreads one record."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from llmtune.data.readers.records import Record

_OF_A_NODE = {"message_tree_id", "message_id", "role", "text"}  # in OpenAssistant
_OF_A_RATING = {"prompt", "response", "helpfulness", "correctness", "verbosity"}  # in HelpSteer


def join_groups(records: Iterator[Record]) -> Iterator[Record]:
    for key, group in itertools.groupby(records, key=_group_of):
        yield from _joined(key, group)


def _joined(key: tuple[str, Any] | None, group: Iterator[Record]) -> Iterable[Record]:
    if key is None:
        return group
    return [_best_chat(list(group)) if key[0] == "tree" else _ranking(list(group))]


def _group_of(record: Record) -> tuple[str, Any] | None:
    if record.fields.keys() & {"messages", "chosen"}:  # a line of `predict` still has its row's columns
        return None
    if record.fields.keys() >= _OF_A_NODE:
        return "tree", record.fields["message_tree_id"]
    is_rated = record.fields.keys() >= _OF_A_RATING and str(record.fields["helpfulness"]).isdecimal()
    return ("prompt", record.fields["prompt"]) if is_rated else None


def _ranking(ratings: list[Record]) -> Record:
    """Ranks a prompt's completions, and makes the best one the record's own."""
    scores = [int(rating.fields["helpfulness"]) for rating in ratings]
    best = ratings[scores.index(max(scores))]
    ranking = {"responses": [rating.fields["response"] for rating in ratings], "scores": scores}
    joined = replace(
        best, fields=best.fields | ranking, built_from={"responses": ["response"], "scores": ["helpfulness"]}
    )
    return joined.remarking("join a prompt's rows, which are ranked by helpfulness; sft takes the best")


def _rank(node: dict[str, Any]) -> float:
    rank = str(node.get("rank")).removesuffix(".0")  # a table holds it as text
    return int(rank) if rank.isdecimal() else math.inf


def _best_chat(nodes: list[Record]) -> Record:
    """Follows the best-ranked reply to each message, as Guanaco does."""
    remaining = [node.fields for node in nodes if str(node.fields.get("deleted")).lower() != "true"]
    best_reply = {str(node.get("parent_id", "")): node for node in sorted(remaining, key=_rank)[::-1]}
    messages, parent = [], ""
    while node := best_reply.pop(parent, None):
        messages.append({"role": node["role"], "content": node["text"]})
        parent = str(node["message_id"])
    if not messages:
        return replace(nodes[0], problem="the message's tree has no first message in the records next to it.")
    if len(messages) > 2 and messages[-1]["role"] != "assistant":
        messages.pop()
    return replace(
        nodes[0],
        fields={"messages": messages},
        built_from={"messages": [*_OF_A_NODE, "parent_id", "rank", "deleted"]},
        remark="are trees of messages, of which only the best-ranked replies are read",
    )
