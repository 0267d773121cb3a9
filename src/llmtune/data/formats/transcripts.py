"""Reads a chat that a data set has written as one text, with a heading before each turn."""

import re

from llmtune.data.formats.messages import Message, read_messages

_GLAIVE = re.compile(r"(?:\A\s*|\n|<\|endoftext\|>\s*)(USER|ASSISTANT|FUNCTION RESPONSE):")
_GUANACO = re.compile(r"### (Human|Assistant):")
_NEMO = re.compile(r"<extra_id_1>(User|Assistant)\n")


def read_text_chat(text: str, field: str) -> list[Message] | None:
    """Reads Glaive's or Guanaco's format. Returns None for any other text."""
    for heading in (_GLAIVE, _GUANACO):
        if heading.match(text) and len(messages := _split(heading, text, field)) > 1:
            return messages
    return None


def read_text_prompt(text: str, field: str) -> list[Message] | None:
    """Reads a prompt of several turns from HelpSteer 2, in which the first has no heading."""
    return _split(_NEMO, f"<extra_id_1>User\n{text}", field) if "\n<extra_id_1>User\n" in text else None


def _split(heading: re.Pattern[str], text: str, field: str) -> list[Message]:
    _, *parts = heading.split(text)
    turns = [
        {"role": speaker, "content": content.strip().removesuffix("<|endoftext|>").rstrip()}
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    ]
    return read_messages(turns if turns[-1]["content"] or len(turns) == 1 else turns[:-1], field)
