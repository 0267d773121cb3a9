"""Encoding and decoding text that is only a part of a sequence."""

import re
from collections.abc import Iterable

from transformers import PreTrainedTokenizerBase

from llmtune.data.sequences import shared_length

_TOKENS_OF_CONTEXT = 8


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Where several start at one place, it matches the longest."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def encode_continuation(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Ids of text that follows other text, without the space that SentencePiece puts before a start."""
    for anchor in ("\n", "0"):
        anchor_ids, ids = encode(tokenizer, anchor), encode(tokenizer, anchor + text)
        if ids[: len(anchor_ids)] == anchor_ids:
            return ids[len(anchor_ids) :]
    return encode(tokenizer, text)


def opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before any text: a BOS token, say, or nothing."""
    with_specials = tokenizer.encode("a")
    return with_specials[: with_specials.index(encode(tokenizer, "a")[0])]


def decode_continuation(tokenizer: PreTrainedTokenizerBase, before: list[int], ids: list[int]) -> str:
    """Without special tokens. It is decoded after its context, as SentencePiece drops a space at a start."""
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    context = before[-_TOKENS_OF_CONTEXT:]
    start, whole = (tokenizer.decode(each, **options) for each in (context, context + ids))
    return whole[shared_length(start, whole) :]
