"""Has a model's own processor turn images into tokens and pixels. Nothing here knows a family of models."""

import functools
import itertools
import json
import random
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from transformers import BatchFeature, ProcessorMixin

from llmtune.core.config.model_options import ImageOptions
from llmtune.core.file_names import PROCESSOR_FILES
from llmtune.data.images import decoding
from llmtune.data.images.ids import ids_for
from llmtune.data.images.store import ImageStore
from llmtune.errors import UsageError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

_REMEMBERED, _SAMPLE_SIZE = 4096, (96, 64)


class Shape(NamedTuple):
    """Says what the processor makes of any image of one size."""

    text: str  # which takes the place of the template's image token
    tokens: int  # the placeholders in that text
    masks: list[str]  # the names of the inputs that mark those placeholders
    grids: dict[str, Tensor]  # the small inputs beside the pixels, such as image_grid_thw


class ImageReader:
    """It opens the processor only for the first image, so that a run on text needs no image library."""

    BOUNDS = ("image_min_pixels", "image_max_pixels")

    def __init__(
        self,
        open_processor: Callable[[], ProcessorMixin],
        files: Sequence[Path],
        placeholder: int,
        options: ImageOptions,
        store: ImageStore,
    ) -> None:
        """`files` are the processor's, and `placeholder` is the id that the model replaces with an image."""
        self._open_processor, self._files, self._options = open_processor, files, options
        self.placeholder, self.store = placeholder, store
        self.bounds = {name: value for name in self.BOUNDS if (value := getattr(options, name))}
        self.refusal: str | None = None  # why this run can take no image
        self._shapes: dict[tuple[int, int], Shape] = {}
        self._add = functools.lru_cache(_REMEMBERED)(self._add_file)
        self.shape = functools.lru_cache(_REMEMBERED)(self._shape_by_key)

    @property
    def settings(self) -> list[Any]:
        """Returns what goes into the key of the data cache."""
        texts = [file.read_text(encoding="utf-8") for file in self._files]
        return [texts, self.bounds, self._options.processor_kwargs, self.store.fetches_urls]

    @functools.cached_property
    def processor(self) -> ProcessorMixin:
        processor = self._open_processor()
        if self.bounds and _takes_bounds(original := processor.image_processor):
            bounds = {name.removeprefix("image_"): value for name, value in self.bounds.items()}
            processor.image_processor = type(original).from_dict(original.to_dict() | bounds)
        return processor

    @property
    def scales_first(self) -> bool:
        """Tells whether llmtune applies the bounds, because the processor has no such setting."""
        return bool(self.bounds) and not _takes_bounds(self.processor.image_processor)

    @property
    def token(self) -> str:
        """Returns what a chat template writes for an image."""
        return str(self.processor.image_token)

    def key_of(self, file: str) -> int:
        return self._added(file)[0]

    def encode(self, text: str, files: Sequence[str], tokenize: Callable[[str], list[int]]) -> list[int]:
        """Tokenizes a rendered chat, which has the image token for each of the files."""
        first, *pieces = text.split(self.token)
        if len(pieces) < len(files):
            raise UsageError("the chat template leaves out images, which this record has.")
        images = list(map(self._added, files))
        ids = tokenize(
            first + "".join(shape.text + piece for (_, shape), piece in zip(images, pieces, strict=False))
        )
        if len(pieces) > len(files) or ids.count(self.placeholder) != sum(
            shape.tokens for _, shape in images
        ):
            raise UsageError(f"the text has the model's image token {self.token} where there is no image.")
        image_ids = itertools.chain.from_iterable(ids_for(key, shape.tokens) for key, shape in images)
        return [next(image_ids) if token == self.placeholder else token for token in ids]

    def open(self, key: int) -> "Image":
        return self._fitted(self.store.open(key))

    def process(self, images: Sequence["Image"], text: str | None = None) -> BatchFeature:
        """Runs the processor on one sample. By default its text is just the image tokens."""
        text, processor = text or self.token * len(images), self.processor
        try:
            return processor(
                text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt"
            )
        except Exception as error:  # each processor has its own limits, such as on an image's proportions
            raise UsageError(f"the model's processor cannot take the image: {first_line(error)}") from None

    def pixels(self, keys: Sequence[int]) -> dict[str, Tensor]:
        """Returns the model's inputs for these images, batched as its own processor batches them."""
        return _of_images(self.process(list(map(self.open, keys))))

    def sample(self) -> str:
        """Returns the file of a small image of noise, for the start-up comparison."""
        from PIL import Image

        noise = random.Random(0).randbytes(3 * _SAMPLE_SIZE[0] * _SAMPLE_SIZE[1])
        return str(self.store.file_for(Image.frombytes("RGB", _SAMPLE_SIZE, noise), Path()))

    def save(self, folder: Path) -> None:
        """Saves the processor, with this run's settings. Its tokenizer and template are saved apart."""
        for file in self._files:
            shutil.copyfile(file, folder / file.name)
        if self._options.processor_kwargs or (self.bounds and not self.scales_first):
            self.processor.to_json_file(folder / PROCESSOR_FILES[0])
            self.processor.image_processor.to_json_file(folder / PROCESSOR_FILES[1])

    def __str__(self) -> str:
        values = self.bounds | self._options.processor_kwargs
        settings = (f"{name} {json.dumps(value)}" for name, value in values.items())
        return ", ".join([f"read by {type(self.processor).__name__}", *settings])

    def _added(self, file: str) -> tuple[int, Shape]:
        if self.refusal:
            raise UsageError(self.refusal)
        path = Path(file)
        return self._add(path, path.is_file() and path.stat().st_mtime_ns, self.store.folders[-1])

    def _add_file(self, file: Path, _modified: int, _folder: Path) -> tuple[int, Shape]:
        key, image = self.store.add(file)
        return key, self._shape_of(self._fitted(image))

    def _shape_by_key(self, key: int) -> Shape:
        return self._shape_of(self.open(key))

    def _fitted(self, image: "Image") -> "Image":
        return decoding.within(image, *map(self.bounds.get, self.BOUNDS)) if self.scales_first else image

    def _shape_of(self, image: "Image") -> Shape:
        if image.size not in self._shapes:
            if len(self._shapes) >= _REMEMBERED:
                self._shapes.clear()
            inputs = self.process([image])
            ids = inputs["input_ids"][0].tolist()
            self._shapes[image.size] = Shape(
                self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False),
                ids.count(self.placeholder),
                [name for name in inputs if name.endswith("token_type_ids")],
                {name: tensor for name, tensor in _of_images(inputs).items() if "grid" in name},
            )
        return self._shapes[image.size]


def _of_images(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    of_text = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
    return {
        name: value for name, value in inputs.items() if name not in of_text and isinstance(value, Tensor)
    }


def _takes_bounds(image_processor: Any) -> bool:
    return {"min_pixels", "max_pixels"} <= image_processor.valid_kwargs.__annotations__.keys()
