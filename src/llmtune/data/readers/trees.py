"""Joins OpenAssistant's messages, each of which is a record, into one chat for each tree."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llmtune.data.readers.records import Record

_OF_A_NODE = {"message_tree_id", "message_id", "role", "text"}


def join_trees(records: Iterator[Record]) -> Iterator[Record]:
    for tree, nodes in itertools.groupby(records, key=_tree_of):
        if tree is None:
            yield from nodes
        else:
            yield _best_chat(list(nodes))


def _tree_of(record: Record) -> str | None:
    return str(record.fields["message_tree_id"]) if record.fields.keys() >= _OF_A_NODE else None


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
