"""`--split_special_tokens`: those in the data are ordinary text, while the template's own stay special.

Each one in the data is broken by a character that the tokenizer drops, but only after it has looked for them.
transformers' `sanitize_control_tokens` would also spell out the `<think>` of an answer.
"""

import copy
from typing import Any

from tokenizers import normalizers
from transformers import PreTrainedTokenizerBase

from llmtune.data.tokens import any_of
from llmtune.errors import UsageError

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
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
        self._special = any_of(token.content for token in special)

    def defuse(self, data: Any) -> Any:
        """Text, or lists and mappings of it."""
        if isinstance(data, str):
            return self._special.sub(lambda match: match[0][0] + _BREAK + match[0][1:], data)
        if isinstance(data, dict):
            return {self.defuse(key): self.defuse(value) for key, value in data.items()}
        return [self.defuse(each) for each in data] if isinstance(data, list) else data
