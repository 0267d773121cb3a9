"""Learns how a template takes and writes reasoning, by rendering samples."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llmtune.data.chat.reasoning import INLINE, KNOWN_TAGS, NOWHERE, PART, REASONING, TAG, ReasoningFormat
from llmtune.data.chat.samples import CALL, COMPLETION, QUESTION, THOUGHT, TOOL
from llmtune.data.chat.switches import find_switch
from llmtune.data.examples import shared_length
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.messages import REASONING_FIELDS, Message

_ABOUT_THINKING = re.compile("think|thought|reason", re.IGNORECASE)

Render = Callable[[Chat, bool, ReasoningFormat], str]  # its text is empty if the template refuses the chat


def find_format(template: str, render: Render) -> ReasoningFormat:
    """Gives the template reasoning in each form, and takes the tags from the first that it writes."""
    known = [tags for tags in KNOWN_TAGS if any(tag.strip() in template for tag in tags)]
    opening, closing = (known or KNOWN_TAGS)[0]
    style = ReasoningFormat(INLINE, opening, closing, bool(known), reads_block=closing.strip() in template)
    switch = find_switch(template, lambda options: render(Chat([QUESTION], None, options), True, style))
    style, options = replace(style, switch=switch), switch.options(True) if switch else {}

    def after_question(messages: list[Message], tools: Any, form: str = INLINE) -> str:
        text = render(Chat([QUESTION, *messages], tools, options), not messages, replace(style, form=form))
        return text.rpartition(QUESTION["content"])[2]

    # Some templates write reasoning only before a call, although the model also reasons before an answer.
    for message, tools in ((COMPLETION, None), (CALL, [TOOL])):
        for form in (*REASONING_FIELDS, "tool_plan", PART):
            before, _, after = after_question([message | {REASONING: THOUGHT}], tools, form).partition(
                THOUGHT
            )
            if found := re.match(rf"(\s*({TAG})\s*)({TAG})?", after):
                prompt = after_question([], tools)
                # A channel ends as the question does, or the answer after it opens a message of its own.
                is_channel = prompt.lstrip().startswith(found[2]) or bool(found[3] and found[3] in prompt)
                tags = _opening(prompt, before) or opening, found[1]
                return ReasoningFormat(form, *tags, True, is_channel, style.reads_block, switch)
    before, is_written, _ = after_question([COMPLETION | {REASONING: THOUGHT}], None).partition(THOUGHT)
    if not known or (is_written and before.count(opening.strip()) == 1):
        return style
    if after_question([], None).endswith(opening.strip()):  # this model puts no lines around its tags
        style = replace(style, opening=opening.strip(), closing=closing.strip())
    return replace(style, form=NOWHERE)  # the template strips a block, or would put it behind its own


def _opening(prompt: str, before_reasoning: str) -> str:
    """Returns what opens the reasoning: the model's first tags, or else the prompt's last ones."""
    if before_reasoning.startswith(prompt) and (written := before_reasoning[len(prompt) :]).strip():
        return written
    starts = [tag.start() for tag in re.finditer(TAG, before_reasoning)]
    openings = [
        before_reasoning[start:] for start in starts if _ABOUT_THINKING.search(before_reasoning, start)
    ]
    return openings[-1] if openings else prompt[shared_length(prompt, before_reasoning) :]
