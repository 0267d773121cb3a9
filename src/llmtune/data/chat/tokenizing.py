"""Turns rendered chats into token ids, and parts of sequences back into text."""

import copy
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

from tokenizers import Tokenizer, normalizers
from transformers import PreTrainedTokenizerBase

from llmtune.core import compat
from llmtune.data.examples import shared_length
from llmtune.data.images.ids import without_images
from llmtune.errors import UsageError

_TOKENS_OF_CONTEXT = 8
_CHARACTERS_PER_TOKEN = 6  # more than most text has, so that a text that fits is tokenized only once
_TOKENS_NEAR_CUT = 256  # far more than a cut in the text can change


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Compiles a pattern for any of the texts. Where several start at one place, it matches the longest."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def clip(text: str, limit: int | None, tokenize: Callable[[str], list[int]]) -> str:
    """Returns the text, or a start of it that has the same first `limit` tokens and some more.

    A tokenizer needs hundreds of bytes for each character, so it must not read what is cut off anyway.
    Wherever this package tokenizes with a `limit`, the ids after that many say only that the text goes on.
    """
    if limit is None:
        return text
    enough = limit + _TOKENS_NEAR_CUT
    size = enough * _CHARACTERS_PER_TOKEN
    while size < len(text) and len(tokenize(text[:size])) < enough:
        size *= 2
    return text[:size]


def encode(tokenizer: PreTrainedTokenizerBase, text: str, limit: int | None = None) -> list[int]:
    tokenize = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    return tokenize(clip(text, limit, tokenize))


def encode_continuation(tokenizer: PreTrainedTokenizerBase, text: str, limit: int | None = None) -> list[int]:
    """Tokenizes text that follows other text, without the space that SentencePiece puts at a start."""
    text = clip(text, limit, functools.partial(encode, tokenizer))
    for anchor in ("\n", "0"):
        anchor_ids, ids = encode(tokenizer, anchor), encode(tokenizer, anchor + text)
        if ids[: len(anchor_ids)] == anchor_ids:
            return ids[len(anchor_ids) :]
    return encode(tokenizer, text)


def opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the ids that the tokenizer puts before any text, such as a BOS token."""
    with_specials = tokenizer.encode("a")
    return with_specials[: with_specials.index(encode(tokenizer, "a")[0])]


def decode_continuation(
    tokenizer: PreTrainedTokenizerBase, before: list[int], ids: list[int], keeps_special: bool = False
) -> str:
    """Decodes ids that follow others. It needs the context, because SentencePiece drops a leading space."""
    options = {"skip_special_tokens": not keeps_special, "clean_up_tokenization_spaces": False}
    context = without_images(before[-_TOKENS_OF_CONTEXT:])
    start, text = (tokenizer.decode(tokens, **options) for tokens in (context, context + without_images(ids)))
    return text[shared_length(start, text) :]


_MOST_CHARACTERS = 2**20  # in the cache of pieces


class PieceTokenizer:
    """Tokenizes text in cached pieces. A tokenizer splits at added tokens first, so the ids just join up."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        added = [token for token in self._backend.get_added_tokens_decoder().values() if not token.normalized]
        # At other added tokens, the ids could depend on the text on the far side of the cut.
        self._cuts = {
            token.content
            for token in added
            if token.content[0] in "<[" and not (token.lstrip or token.single_word)
        }
        self._added = any_of(token.content for token in added)
        self._known: dict[str, list[int]] = {}
        self._characters = 0

    @staticmethod
    def suits(tokenizer: PreTrainedTokenizerBase) -> bool:
        """Tells whether the tokenizer is a fast one with no custom handling of special tokens or text."""
        is_own = not type(tokenizer).__module__.startswith("transformers.")
        return tokenizer.is_fast and not (
            is_own or tokenizer.split_special_tokens or compat.sanitizes_control_tokens(tokenizer)
        )

    def encode(self, text: str) -> list[int]:
        """Tokenizes text. Each piece opens with its added token, so only the first counts as a start."""
        if self._characters > _MOST_CHARACTERS:
            self._known, self._characters = {}, 0
        ids: list[int] = []
        start = 0
        cuts = [match.start() for match in self._added.finditer(text) if match[0] in self._cuts]
        for end in [*cuts, len(text)]:
            piece, start = text[start:end], end
            if piece not in self._known:
                # Unlike `encode`, this does not work out each token's place in the text.
                self._known[piece] = self._backend.encode_batch_fast([piece], add_special_tokens=False)[0].ids
                self._characters += len(piece)
            ids += self._known[piece]
        return ids


_BREAK = "\ufdd0"  # Unicode sets it aside for such use, and no text has it


class Splitter:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.is_fast:
            raise UsageError("--split_special_tokens needs a fast tokenizer.")
        self.tokenizer = copy.deepcopy(tokenizer)
        backend = self.tokenizer.backend_tokenizer
        special = [token for token in backend.get_added_tokens_decoder().values() if token.special]
        if found := next((token for token in special if token.normalized or len(token.content) < 2), None):
            raise UsageError(f"--split_special_tokens cannot split this tokenizer's {found.content}.")
        existing = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *existing])
        self._special = any_of(token.content for token in special)

    def defuse(self, data: Any) -> Any:
        """Breaks up the special tokens in a text, or in lists and mappings of texts."""
        if isinstance(data, str):
            return self._special.sub(lambda match: match[0][0] + _BREAK + match[0][1:], data)
        if isinstance(data, dict):
            return {self.defuse(key): self.defuse(value) for key, value in data.items()}
        return [self.defuse(item) for item in data] if isinstance(data, list) else data
