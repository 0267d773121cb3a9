"""Reads records that bring their own loss mask, and masks the marked parts of a completion."""

import bisect
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from llmtune.data.chat.tokenizing import encode, encode_continuation
from llmtune.data.examples import TokenSequence
from llmtune.data.formats.marks import take_mark
from llmtune.data.formats.messages import Message
from llmtune.data.formats.values import as_list, as_text
from llmtune.errors import UsageError

_MASKS = ("labels", "completion_mask", "assistant_masks", "attention_mask")


def completion_mask(
    tokenizer: PreTrainedTokenizerBase, ids: list[int], message: Message
) -> list[bool] | None:
    """Returns the loss mask of a completion that has marks. A token that is partly untrained has no loss."""
    if message.get("weight") == 0:
        return [False] * len(ids)
    if "untrained" not in message:
        return None

    def decoded(count: int) -> str:
        return tokenizer.decode(ids[:count], clean_up_tokenization_spaces=False).rstrip("\ufffd")

    completion, mask, counts = decoded(len(ids)), [True] * len(ids), range(len(ids) + 1)
    for name, start, end in message["untrained"]:
        text = message[name].strip()  # as templates do
        if (found_at := completion.rfind(text) if name == "content" else completion.find(text)) < 0:
            raise UsageError("the chat template rewrites a completion, so its marked parts cannot be found.")
        offset = found_at - message[name].index(text)
        start, end = max(offset + start, found_at), min(offset + end, found_at + len(text))
        if start < end:
            before = bisect.bisect_right(counts, start, key=lambda count: len(decoded(count))) - 1
            # A character of several tokens adds no text until its last one.
            first = bisect.bisect_left(counts, len(decoded(before)), key=lambda count: len(decoded(count)))
            last = bisect.bisect_left(counts, end, key=lambda count: len(decoded(count)))
            mask[first:last] = [False] * (last - first)
    return mask


def read_masked(
    fields: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase, limit: int
) -> tuple[TokenSequence, list[str]] | None:
    """Reads axolotl's segments, or trl's tokenized records. No template and no end token is added."""
    ids: list[int] = []
    mask: list[bool] = []
    if "segments" in fields:
        columns = ["segments"]
        for segment in as_list(fields["segments"], "segments"):
            if not isinstance(segment, dict) or not segment.keys() >= {"text", "label"}:
                raise UsageError("each item of 'segments' needs a text and a label.")
            text = as_text(segment["text"], "segments")
            added = (encode_continuation if ids else encode)(tokenizer, text, limit)
            ids += added
            mask += [bool(take_mark({"train": segment["label"]}, "a segment"))] * len(added)
    elif "input_ids" in fields:
        columns = ["input_ids", *filter(fields.__contains__, _MASKS)]
        ids = as_list(fields["input_ids"], "input_ids")
        size = len(tokenizer)
        if not all(type(token) is int and 0 <= token < size for token in ids):
            raise UsageError(f"the field 'input_ids' must hold ids of this tokenizer, below {size:,}.")
        ids, mask = _apply_masks(ids, {name: as_list(fields[name], name) for name in columns[1:]})
    else:
        return None
    if not any(mask[1:]):
        raise UsageError(f"no token of {columns[0]!r} is marked to be trained.")
    return TokenSequence(ids, [False, *mask[1:]]), columns


def _apply_masks(ids: list[int], masks: dict[str, list[Any]]) -> tuple[list[int], list[bool]]:
    mask = [True] * len(ids)
    for name, values in masks.items():
        allowed = [(token, -100) if name == "labels" else (1, 0) for token in ids]
        if len(values) != len(ids) or any(
            value not in choices for value, choices in zip(values, allowed, strict=True)
        ):
            what = "its id or -100" if name == "labels" else "1 or 0"
            raise UsageError(f"the field {name!r} must hold, for each of 'input_ids', {what}.")
        mask = [
            has_loss and value == choices[0]
            for has_loss, value, choices in zip(mask, values, allowed, strict=True)
        ]
    real = [index for index, is_real in enumerate(masks.get("attention_mask", [1] * len(ids))) if is_real]
    return [ids[index] for index in real], [mask[index] for index in real]
