"""Recognises a model that also reads images, and finds its processor."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from llmtune.core.config.model_options import ImageOptions, LoaderConfig
from llmtune.core.file_names import EXPORT_RECORD, PROCESSOR_FILES
from llmtune.data.chat.samples import QUESTION
from llmtune.data.chat.tokenizing import opening_ids
from llmtune.data.formats.media import as_parts
from llmtune.data.images.reader import ImageReader
from llmtune.data.images.store import ImageStore
from llmtune.errors import UsageError
from llmtune.models.loading.locations import Location, find_file, from_pretrained, read_json


def is_multimodal(config: PreTrainedConfig) -> bool:
    # The first test spares a text model the mapping, which imports a model's code.
    return config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def use_processors_template(tokenizer: PreTrainedTokenizerBase, at: Location, options: LoaderConfig) -> None:
    """Makes the tokenizer's `apply_chat_template` give the ids that the processor's does."""
    if not find_file(at, "chat_template.jinja", options):  # which both read
        template = read_json(at, "chat_template.json", options).get("chat_template")
        tokenizer.chat_template = template or tokenizer.chat_template
    # Unlike a tokenizer, a processor adds a BOS token to a chat that lacks one.
    if isinstance(tokenizer.chat_template, str) and opening_ids(tokenizer) == [tokenizer.bos_token_id]:
        with suppress(Exception):  # a template that fails is reported when a chat is rendered
            text = tokenizer.apply_chat_template([as_parts(QUESTION, always=True)], tokenize=False)
            if not text.startswith(tokenizer.bos_token):
                tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template


def open_images(
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    locations: list[Location],
    run: Mapping[str, Any],
    options: LoaderConfig,
) -> ImageReader:
    """The processor is that of the first of `locations` that has one. The bounds default to the run's."""
    at, files = None, list[Path]()
    for location in locations:
        if files := list(filter(None, (find_file(location, name, options) for name in PROCESSOR_FILES))):
            at = location
            break
    earlier = run or (read_json(locations[0], EXPORT_RECORD, options).get("images", {}) if locations else {})
    least, most = (getattr(options, name) or earlier.get(name) for name in ImageReader.BOUNDS)
    if least and most and least > most:
        raise UsageError(f"--image_min_pixels {least} is more than --image_max_pixels {most}.")
    placeholder = getattr(config, "image_token_id", None)

    def open_processor() -> ProcessorMixin:
        if not at:
            raise UsageError(
                f"The model has no {PROCESSOR_FILES[1]}, and so no processor to read images with."
            )
        # It gets a copy of the tokenizer, because some processors add tokens to theirs.
        keywords = {"tokenizer": copy.deepcopy(tokenizer), **options.processor_kwargs}
        processor = from_pretrained(AutoProcessor.from_pretrained, "processor", at, options, **keywords)
        parts = (processor, getattr(processor, "image_processor", None))
        if placeholder is None or not (parts[1] and getattr(processor, "image_token", None)):
            raise UsageError(
                f"A {config.model_type} model has no image token, so it can be tuned only on text."
            )
        for name in options.processor_kwargs:
            if not any(hasattr(part, name) or name in _keywords_of(part) for part in parts):
                raise UsageError(f"{name} in --processor_kwargs is no setting of {type(processor).__name__}.")
        return processor

    folder = Path(options.cache_dir or datasets.config.HF_DATASETS_CACHE, "llmtune", "images")
    image_options = options.part(ImageOptions, image_min_pixels=least, image_max_pixels=most)
    return ImageReader(
        open_processor, files, placeholder or 0, image_options, ImageStore(folder, options.fetch_image_urls)
    )


def _keywords_of(part: Any) -> Mapping[str, Any]:
    return getattr(getattr(part, "valid_kwargs", None), "__annotations__", {})
