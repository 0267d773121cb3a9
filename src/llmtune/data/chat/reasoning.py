"""Reads a message's reasoning in any form, and moves it into the form that a template reads.

Inside llmtune, reasoning is a message's `reasoning_content`. It takes a template's form as it is rendered.
"""

import functools
import re
from dataclasses import dataclass

from llmtune.data.chat.switches import ThinkingSwitch
from llmtune.data.formats.messages import REASONING_FIELDS, Message

REASONING = "reasoning_content"
TAG = r"(?:<[^<>\s]+>|\[[A-Z_/ ]+\])"
PART, INLINE, NOWHERE = "a typed part", "inline tags", "nowhere"  # the forms that are not a field's name

# For a template that takes reasoning in no field, and so cannot show its tags.
KNOWN_TAGS = [
    ("<think>\n", "\n</think>\n\n"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "\n<channel|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
]
# Data sets keep the tags of the model that wrote them: before the reasoning, after it, and after the answer.
_TAGS_IN_DATA = [
    *((opening.strip(), closing.strip(), "") for opening, closing in KNOWN_TAGS),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", ""),
    ("<|begin_of_thought|>", "<|end_of_thought|> <|begin_of_solution|>", "<|end_of_solution|>"),
]


@dataclass(frozen=True)
class ReasoningFormat:
    """A model writes `opening`, its reasoning, and `closing`. A server's prompt may hold the opening."""

    form: str  # in which the template reads reasoning: a field's name, or one of the above
    opening: str
    closing: str
    is_native: bool  # otherwise the template knows nothing of reasoning, and the tags are mere text
    is_channel: bool = False  # reasoning is a message of its own, and ends with the same tag as any other
    reads_block: bool = False  # the template finds a block in the content by itself
    switch: ThinkingSwitch | None = None

    def opens(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.strip())

    def closes(self, prompt: str) -> bool:
        """Tells whether a prompt ends in an empty block, and so leaves no room for reasoning."""
        return not self.is_channel and prompt.rstrip().endswith(self.closing.strip())

    @functools.cached_property
    def empty_block(self) -> str:
        """Returns a pattern for a block without reasoning, either of whose tags may be missing."""
        opening, closing = (re.escape(tag.strip()) for tag in (self.opening, self.closing))
        return rf"(?:\s*{opening})?(?:\s*{closing})?"

    def read(self, message: Message) -> Message:
        """Gathers a message's reasoning in `reasoning_content`. Tags stay where the template wants them."""
        message = _with_one_field(message)
        is_verbatim = self.form in (INLINE, NOWHERE) or (self.reads_block and "untrained" in message)
        has_block = message["content"].lstrip().startswith(self.opening.strip())
        if not self.is_native or (is_verbatim and has_block and REASONING not in message):
            return message
        return self.extracted(message)

    def extracted(self, message: Message) -> Message:
        """Moves reasoning that is between tags in the content to `reasoning_content`."""
        if message["role"] != "assistant" or not (block := self._find_block(message["content"])):
            return message
        thought, earlier = block[1].strip(), message.get(REASONING, "")
        reasoning = earlier if thought in earlier else f"{earlier}\n\n{thought}".lstrip()
        moved = message | {"content": block[2]} | ({REASONING: reasoning} if reasoning else {})
        if "untrained" not in message:
            return moved
        # Each piece of the content, as its new field, its old start, its new start and its length.
        pieces = [
            (REASONING, block.string.find(thought, block.start(1)), reasoning.rfind(thought), len(thought)),
            ("content", block.start(2), 0, len(block[2])),
        ]
        spans = [span for span in message["untrained"] if span[0] != "content"] + [
            [field, new + max(start - old, 0), new + min(end - old, length)]
            for name, start, end in message["untrained"]
            for field, old, new, length in pieces
            if name == "content" and max(start - old, 0) < min(end - old, length)
        ]
        return moved | {"untrained": spans}

    def has_reasoning(self, message: Message) -> bool:
        return REASONING in self.extracted(_with_one_field(message))

    def removed(self, message: Message) -> Message:
        """Returns the message without its reasoning, in whatever form that is."""
        message = self.extracted(_with_one_field(message))
        answer = {name: value for name, value in message.items() if name != REASONING}
        if "untrained" in answer:
            answer["untrained"] = [span for span in answer["untrained"] if span[0] == "content"]
        return answer

    def handed(self, message: Message) -> Message:
        """Puts `reasoning_content` in the form that the template reads. The content may be typed parts."""
        if REASONING not in message:
            return message
        message = dict(message)
        reasoning, content = message.pop(REASONING), message["content"]
        if self.form not in (PART, INLINE):
            return message if self.form == NOWHERE else message | {self.form: reasoning}
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if self.form == PART:
            return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}
        text = self.opening + reasoning.strip() + self.closing + parts[0]["text"]
        return message | {"content": text if isinstance(content, str) else [parts[0] | {"text": text}]}

    def _find_block(self, content: str) -> re.Match[str] | None:
        template_tags = [] if self.is_channel else [(self.opening.strip(), self.closing.strip(), "")]
        for tags in (*_TAGS_IN_DATA, *template_tags):
            if content.lstrip().startswith(tags[0]):
                opening, closing, end = (r"\s*".join(map(re.escape, tag.split())) for tag in tags)
                answer = rf"(.*?)\s*{end}\s*" if end else "(.*)"
                return re.fullmatch(rf"\s*{opening}(.*?){closing}\s*{answer}", content, re.DOTALL)
        # The opening is missing if it was in the prompt. An answer may also just mention the tag.
        before, tag, after = content.partition("</think>")
        is_mention = "<think>" in before or (
            before.endswith((" ", "`", '"', "'")) and not after.startswith("\n")
        )
        return re.fullmatch(r"(?s)(.*?)</think>\s*(.*)", content) if tag and not is_mention else None


def _with_one_field(message: Message) -> Message:
    """Some servers repeat the reasoning under two names. A blank field would be written as reasoning."""
    if message["role"] != "assistant" or message.keys().isdisjoint(REASONING_FIELDS):
        return message
    texts = dict.fromkeys(message[name] for name in REASONING_FIELDS if (message.get(name) or "").strip())
    reasoning = "\n\n".join(texts)
    merged = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
    if "untrained" in message:
        merged["untrained"] = [
            [name, start, end] if name == "content" else [REASONING, offset + start, offset + end]
            for name, start, end in message["untrained"]
            if name == "content" or (reasoning and (offset := reasoning.find(message[name])) >= 0)
        ]
    return merged | ({REASONING: reasoning} if reasoning else {})
