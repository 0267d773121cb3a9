"""Refuses the placeholders that another tool would fill before it trains.

Code and markup have such text too, so each kind counts only in the company that its tool gives it.
"""

import re
from collections.abc import Mapping
from typing import Any

from llmtune.data.formats.media import IMAGE_COLUMNS
from llmtune.data.formats.messages import Message
from llmtune.errors import UsageError

_NUMBERED_IMAGE = re.compile(r"<image[ _](\d+)>")
_MEDIA = re.compile(r"\A<(?:image|video|audio)>(?! )|(?<=\n)<(?:image|video|audio)>\Z")
# Only where the model speaks of itself, since a template for a letter has such names too.
_IDENTITY = re.compile(
    r"(?:\bI am|\bI'm|我是|我叫) ?(\{\{name\}\})|(?:(?:developed|trained) by|由) ?(\{\{author\}\})",
    re.IGNORECASE,
)


def refuse_placeholders(messages: list[Message], fields: Mapping[str, Any]) -> None:
    for message in messages:
        text, is_completion = message["content"], message["role"] == "assistant"
        if "<" not in text and "{{" not in text:  # the patterns are slow to find nothing
            continue
        if placeholder := _find_grounding(text, is_completion, fields):
            raise UsageError(
                f"the text has the placeholder {placeholder}, which ms-swift fills from 'objects'. "
                "Each model scales boxes in its own way, so write the names and coordinates out."
            )
        media = _MEDIA.search(text) if message["role"] == "user" and "images" not in message else None
        if media and "</" not in text:
            kind = media[0].strip("<>")
            raise UsageError(f"a question has the {kind} token {media[0]}, and there is no {kind} for it.")
        if (image := _NUMBERED_IMAGE.search(text)) and f"image_{image[1]}" in fields:
            raise UsageError(
                f"the text has the placeholder {image[0]}. Write <image>, and list the images in 'images'."
            )
        name = _IDENTITY.search(text) if is_completion and not any(sign in text for sign in "\n`<") else None
        if name and not any("{{" in other["content"] for other in messages if other["role"] != "assistant"):
            raise UsageError(
                f"a completion has the placeholder {name[1] or name[2]}. Put the real name in its place."
            )


def _find_grounding(text: str, is_completion: bool, fields: Mapping[str, Any]) -> str | None:
    if "<bbox>" in text and "</bbox>" not in text:
        is_about_an_image = text.startswith("<bbox>") or not fields.keys().isdisjoint(
            ("bbox", *IMAGE_COLUMNS)
        )
        if "objects" in fields or (is_completion and is_about_an_image):
            return "<bbox>"
    return "<ref-object>" if "<ref-object>" in text and "</ref-object>" not in text else None
