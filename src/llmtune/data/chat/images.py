"""Proves that a chat with images gets the ids that the model's processor would give it."""

from collections.abc import Callable

from llmtune.data.chat.samples import MARK, QUESTION
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.media import IMAGE, as_parts
from llmtune.data.images.ids import with_placeholder
from llmtune.data.images.reader import ImageReader
from llmtune.errors import UsageError


def compare_with_processor(
    images: ImageReader, files: list[str], template: str, tokenize_prompt: Callable[[Chat], list[int]]
) -> None:
    """The processor is asked only once for each size of image, which must lead to the same ids."""
    question = QUESTION | {"content": f"{IMAGE}{MARK}" * len(files)}
    opened = [images.open(images.key_of(file)) for file in files]
    [wanted] = images.processor.apply_chat_template(
        [as_parts(question | {"images": opened})], template, add_generation_prompt=True, tokenize=True
    )
    found = tokenize_prompt(Chat([question | {"images": files}]))
    if with_placeholder(found, images.placeholder) != list(map(int, wanted)):
        images.refusal = "llmtune cannot tokenize images as this model's processor does. Tune it on text."
        raise UsageError(images.refusal)
