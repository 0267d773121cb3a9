"""Takes generated text apart into reasoning and answer, by the tags that the model's template writes."""

import re
from collections.abc import Collection
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from llmtune.data.chat.reasoning import TAG, ReasoningFormat
from llmtune.data.chat.samples import MARK
from llmtune.data.chat.tokenizing import any_of, decode_continuation

_PROMPT_END = 64  # tokens, which is enough for an opening tag in single bytes


class Answer(NamedTuple):
    text: str  # without special tokens and channel names
    reasoning: str | None
    unreasoned: str  # all that was generated, with its special tokens, but with any block left empty


class AnswerReader:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stops: Collection[int], style: ReasoningFormat, sample: str
    ) -> None:
        """`sample` is what a model generates before its end token, to give `MARK` as its answer."""
        self._tokenizer, self._stops, self._style = tokenizer, stops, style
        header, _, footer = re.sub(rf"\A{style.empty_block}", "", sample).partition(MARK)
        self._header, self._footer = header.lstrip(), footer.strip()
        added = self._tokenizer.added_tokens_decoder.values()
        self._special = any_of(token.content for token in added if token.special)

    def read(self, prompt: list[int], ids: list[int]) -> Answer:
        """Reads a completion, or the start of one. If it breaks off in its reasoning, it has no answer."""
        stopped = bool(ids) and ids[-1] in self._stops
        written = ids[: len(ids) - stopped]
        text = self._decoded(prompt, written)
        start, end, rest = self._find_reasoning(self._decoded([], prompt[-_PROMPT_END:]), text, stopped)
        reasoning, answer = self._special.sub("", text[start:end]).strip(), self._unwrapped(rest)
        unreasoned = text[:start] + text[end:] + self._decoded([], ids[-1:] if stopped else [])
        if answer == text:
            return Answer(decode_continuation(self._tokenizer, prompt, written), None, unreasoned)
        return Answer(self._special.sub("", answer).strip(), reasoning or None, unreasoned)

    def is_undecided(self, prompt: list[int], ids: list[int]) -> bool:
        """Tells whether the start of a completion may yet become a tag, and so is not sure to be text."""
        text = self._decoded(prompt, ids).lstrip()
        tags = (self._style.opening, self._style.closing, self._header)
        return any(tag.strip().startswith(text) for tag in tags)

    def _find_reasoning(self, prompt: str, text: str, stopped: bool) -> tuple[int, int, str]:
        """Returns the start and the end of the reasoning, and the text after its block."""
        style = self._style
        opening, closing = style.opening.strip(), style.closing.strip()
        opened = re.match(rf"\s*{re.escape(opening)}", text)
        start = opened.end() if opened else 0
        # A prefill may have opened the block, further back.
        may_be_open = style.is_native and not (style.is_channel or style.closes(prompt))
        if (end := text.find(closing, start)) >= 0 and (opened or style.opens(prompt) or may_be_open):
            return start, end, text[end + len(closing) :]
        # A model that stops in a block which the prompt opened has answered without reasoning.
        if opened or (style.opens(prompt) and not stopped):
            return start, len(text), ""
        return 0, 0, text

    def _unwrapped(self, text: str) -> str:
        """Takes off the tags around an answer. Text in another channel, such as a call, is no answer."""
        if self._footer:
            text = text.rstrip().removesuffix(self._footer)
        if not (tags := re.findall(TAG, self._header)):
            return text.removeprefix(self._header)
        name, last_tag, _ = self._header.rpartition(tags[-1])
        # A header may also name a format, as in gpt-oss's "final <|constrain|>json".
        pattern = rf"{re.escape(name)}(?:\s*{TAG}\w+)?{re.escape(last_tag)}"
        if len(pieces := re.split(pattern, text)) > 1:
            return pieces[-1]
        in_header = self._style.is_channel and re.match(rf"\s*{TAG}", text)
        return "" if in_header or any(tag in text for tag in tags) else text

    def _decoded(self, before: list[int], ids: list[int]) -> str:
        return decode_continuation(self._tokenizer, before, ids, keeps_special=True)
