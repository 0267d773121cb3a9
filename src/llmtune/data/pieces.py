"""Tokenizes rendered chats piece by piece, since each turn's prompt repeats all that came before."""

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from llmtune.data.tokens import any_of

_MOST_CHARACTERS = 2**20  # remembered


class PieceTokenizer:
    """A tokenizer cuts text at its added tokens before all else, so the ids of such pieces simply add up."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        added = [token for token in self._backend.get_added_tokens_decoder().values() if not token.normalized]
        # At any other, the token or its neighbour could depend on what stands across the cut.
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
        """Not one with a way of its own to treat special tokens or text."""
        is_own = not type(tokenizer).__module__.startswith("transformers.")
        return tokenizer.is_fast and not (
            is_own or tokenizer.split_special_tokens or tokenizer.sanitize_control_tokens
        )

    def encode(self, text: str) -> list[int]:
        """Each piece opens with its added token, so that only the first is treated as a start."""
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
