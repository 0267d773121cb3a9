"""Works out the text that a model must write after a server's prompt, to give a message.

Mostly that is what the template adds to the prompt. But a template also writes history, so it may rewrite
earlier turns, drop the reasoning, or leave out a tag that its prompt ends in.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from llmtune.data.chat.reasoning import REASONING, ReasoningFormat
from llmtune.data.chat.samples import COMPLETION, THOUGHT
from llmtune.data.examples import shared_length
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.messages import Message

_SEAM = "Zq7seam"


@dataclass(frozen=True)
class Continuer:
    render: Callable[[Chat, bool], str]
    style: ReasoningFormat
    defuse: Callable[[str], str]  # for --split_special_tokens

    def text(self, before: Chat, prompt: str, message: Message, through: str) -> str:
        """`prompt` is the rendered chat `before` the message, and `through` the chat with it."""
        style = self.style
        is_continued = through.startswith(prompt)
        if not style.is_native:
            return through[len(prompt) :] if is_continued else self._after_seam(before, message)
        reasoning, is_open = style.extracted(message).get(REASONING), style.opens(prompt)
        if reasoning and style.closes(prompt):
            return self._after_seam(before, style.removed(message))
        if reasoning and not self._writes_reasoning(before, message):
            return self._with_reasoning(before, prompt, message)
        if is_continued and (not is_open or style.closing.strip() in through[len(prompt) :]):
            return through[len(prompt) :]
        if reasoning:
            seam_prompt, turn = self._from_seam(before, message)
            is_continued = turn.startswith(seam_prompt)
            return turn[len(seam_prompt) :] if is_continued else self._with_reasoning(before, prompt, message)
        return self._after_seam(before, style.removed(message))

    def _writes_reasoning(self, before: Chat, message: Message) -> bool:
        marked = self.style.removed(message) | {REASONING: THOUGHT}
        return THOUGHT in self.render(before.of([*before.messages, marked]), False)

    def _with_reasoning(self, before: Chat, prompt: str, message: Message) -> str:
        """Writes the reasoning where the model generates it, although the template does not."""
        style = self.style
        opening = style.opening[len(style.opening.rstrip()) :] if style.opens(prompt) else style.opening
        opening = "" if style.opens(prompt) and prompt[-1].isspace() else opening
        reasoning = self.defuse(style.extracted(message)[REASONING].strip())
        answer = re.sub(rf"\A{style.empty_block}\s*", "", self._after_seam(before, style.removed(message)))
        return opening + reasoning + style.closing + answer

    def _after_seam(self, before: Chat, message: Message) -> str:
        """Returns the continuation for a message without reasoning. It closes a block that is open."""
        style, (prompt, turn) = self.style, self._from_seam(before, message)
        is_open, closing = style.is_native and style.opens(prompt), style.closing.strip()
        if turn.startswith(prompt) and (not is_open or closing in turn[len(prompt) :]):
            return turn[len(prompt) :]
        header = re.sub(rf"{style.empty_block}\s*\Z", "", prompt, count=1)
        if not (style.is_native and turn.startswith(header)):
            # Of two other completions that start differently, one departs from this one where it begins.
            others = (self._from_seam(before, COMPLETION | {"content": text})[1] for text in "AB")
            answer = turn[min(shared_length(turn, other) for other in others) :]
            return style.closing.lstrip() + answer if is_open else answer
        block, gap, answer = re.split(rf"\A({style.empty_block})(\s*)", turn[len(header) :], maxsplit=1)[1:]
        if is_open:
            return (closing + gap if closing in block else style.closing.lstrip()) + answer
        return answer if prompt[-1].isspace() else gap * (closing in block) + answer

    def _from_seam(self, before: Chat, message: Message) -> tuple[str, str]:
        """Renders the prompt and the chat through the message, both from the end of the message before.

        What the template rewrites further back then makes no difference between the two.
        """
        *earlier, last = before.messages
        marked = [*earlier, last | {"content": last["content"] + _SEAM}]
        prompt, through = (
            self.render(before.of(marked), True),
            self.render(before.of([*marked, message]), False),
        )
        if _SEAM in prompt and _SEAM in through:
            return prompt.rpartition(_SEAM)[2], through.rpartition(_SEAM)[2]
        return prompt.replace(_SEAM, ""), through.replace(_SEAM, "")
