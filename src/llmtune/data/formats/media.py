"""Puts a record's images into its messages, and refuses other media.

A message that has images lists them under `images`, and has a mark in its text for each of them.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llmtune.data.formats.values import as_list
from llmtune.errors import UsageError

IMAGE = "<image>"
IMAGE_COLUMNS = ("images", "image", "image_path", "image_url")
OTHER_MEDIA = ("audio", "audios", "video", "videos")
IMAGE_PARTS = ("image", "image_url", "input_image")
ONLY_TEXT_AND_IMAGES = "llmtune reads only text and images"
_MEDIA = frozenset((*IMAGE_COLUMNS, *OTHER_MEDIA))
_Message = dict[str, Any]


def image_in(part: Mapping[str, Any]) -> Any:
    """Returns the image of a typed part, or None if the record's column has it."""
    if isinstance(source := part.get("source"), dict):  # in Anthropic's API
        return source.get("url") or f"data:;base64,{source.get('data', '')}"
    if "base64" in part:
        return f"data:;base64,{str(part['base64']).rpartition(',')[2]}"
    return next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key)), None)


def images_of(fields: Mapping[str, Any], where: str = "the field") -> tuple[list[Any], str | None]:
    """Returns the images in a field of a record or a message, and that field's name."""
    if _MEDIA.isdisjoint(fields):
        return [], None
    if other := next((name for name in OTHER_MEDIA if _is_filled(fields.get(name))), None):
        raise UsageError(f"{where} {other!r} holds media, and {ONLY_TEXT_AND_IMAGES}.")
    present = [name for name in IMAGE_COLUMNS if name in fields]
    if not (name := next((column for column in present if _is_filled(fields[column])), None)):
        return [], next(iter(present), None)
    value = fields[name]
    if isinstance(value, str) and value.lstrip().startswith(('["', "['", "[{")):  # in a table's cell
        value = as_list(value, name)
    return list(value) if isinstance(value, list | tuple) else [value], name


def refuse_media(fields: Mapping[str, Any]) -> None:
    images, name = images_of(fields)
    if images:
        raise UsageError(
            f"the field {name!r} holds media, which plain text has no place for. Make it a chat."
        )


def place_images(messages: list[_Message], fields: Mapping[str, Any]) -> list[str]:
    """Gives the record's images to the messages that have places for them. Returns the column, if any.

    A place is a typed part without an image, or else a mark. With neither, the first question gets them.
    """
    images, column = images_of(fields)
    if not column and not any("images" in message for message in messages):
        return []
    for message in messages:
        if (
            "images" not in message
            and column
            and message["role"] != "assistant"
            and IMAGE in message["content"]
        ):
            message["images"] = [None] * message["content"].count(IMAGE)
    vacancies = sum(image is None for image in images_in(messages))
    question = next((message for message in messages if message["role"] == "user"), None)
    if images and question and not images_in(messages):
        question |= {"content": IMAGE * len(images) + question["content"], "images": images}
    elif vacancies != len(images):
        raise UsageError(
            f"the chat has {vacancies} {IMAGE} marks or empty image parts, and {column or 'images'!r} has "
            f"{len(images)} images."
        )
    else:
        waiting = iter(images)
        messages[:] = with_images(messages, lambda image: next(waiting) if image is None else image)
    return [column] if column else []


def images_in(messages: Sequence[_Message]) -> list[Any]:
    return [image for message in messages for image in message.get("images", ())]


def with_images(messages: Sequence[_Message], change: Callable[[Any], Any]) -> list[_Message]:
    return [
        message | {"images": list(map(change, message["images"]))} if "images" in message else message
        for message in messages
    ]


def without_marks(message: _Message) -> _Message:
    if "images" not in message:
        return message
    rest = {key: value for key, value in message.items() if key != "images"}
    return rest | {"content": message["content"].replace(IMAGE, " ")}


def as_parts(message: _Message, always: bool = False) -> _Message:
    """Writes a message's content as the typed parts that processors take, if it has images or `always`."""
    if not (always or "images" in message):
        return message
    images = message.get("images", ())
    texts = ({"type": "text", "text": text} for text in message["content"].split(IMAGE, len(images)))
    pairs = itertools.zip_longest(texts, ({"type": "image", "image": image} for image in images))
    parts = [part for pair in pairs for part in pair if part and part.get("text") != ""]
    rest = {key: value for key, value in message.items() if key != "images"}
    return rest | {"content": parts or [{"type": "text", "text": ""}]}


def _is_filled(value: Any) -> bool:
    return value is not None and not (isinstance(value, str | list | tuple) and value in ("", [], (), "[]"))
