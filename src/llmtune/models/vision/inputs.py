"""Gives a multimodal model the images of a micro-batch, and the positions that go with them."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from llmtune.core import compat
from llmtune.data.batches import TokenBatch, to_device
from llmtune.data.examples import Example, TokenSequence
from llmtune.data.images.ids import has_images, keys_in
from llmtune.data.images.reader import ImageReader
from llmtune.models.extension import Extension
from llmtune.models.modules import without_peft
from llmtune.models.vision.parts import image_parameters
from llmtune.models.wrapper import FastPaths, ModelWrapper

_CACHE_BYTES = 2**29  # of a frozen tower's outputs, on the host


@dataclass(frozen=True)
class Features:
    """Holds the tower's output for one image, as [tokens, size]: the last, and any for deeper layers."""

    kind: type[ModelOutput]
    is_list: bool  # the model wants a tensor for each image, rather than one for all
    tensors: list[Tensor]

    @classmethod
    def split(cls, output: Any, tokens: list[int]) -> list["Features"]:
        outputs = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        rows = (
            torch.cat([part.flatten(0, -2) for part in _as_list(layer_output)]).split(tokens)
            for layer_output in outputs
        )
        is_list = not isinstance(output.pooler_output, Tensor)
        return [cls(type(output), is_list, list(tensors)) for tensors in zip(*rows, strict=True)]

    @staticmethod
    def join(images: Sequence["Features"]) -> ModelOutput:
        last, *deeper = map(list, zip(*(image.tensors for image in images), strict=True))
        further = {"deepstack_features": deeper} if deeper else {}
        return images[0].kind(pooler_output=last if images[0].is_list else torch.cat(last)[None], **further)

    def to(self, device: torch.device) -> "Features":
        return Features(self.kind, self.is_list, [tensor.to(device, copy=True) for tensor in self.tensors])

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


@dataclass
class Vision(Extension):
    reader: ImageReader
    encodes_apart: bool  # each distinct image goes through the tower once, before the model's own pass
    # Every micro-batch gets this image if it has none, so that all ranks run and update the same modules.
    filler_image: TokenSequence | None = None
    _cache: OrderedDict[int, Features] = field(default_factory=OrderedDict)
    _cached_bytes: int = 0

    def inputs(self, model: ModelWrapper, batch: TokenBatch) -> dict[str, Any]:
        if batch.input_ids.min() >= 0:
            return {}
        inputs = self.image_inputs(model.lm, batch.input_ids)
        if _has_axes(model.lm):
            inputs["position_ids"] = self._position_ids(model.lm, batch)
        return inputs

    def filler(self, examples: Sequence[Example]) -> list[TokenSequence]:
        if not self.filler_image or any(example.has_images for example in examples):
            return []
        return [self.filler_image]

    def image_inputs(self, lm: PreTrainedModel | PeftModel, input_ids: Tensor) -> dict[str, Any]:
        """Returns the keywords for these ids, which must have an image."""
        model, keys, is_image = without_peft(lm), keys_in(input_ids.flatten().tolist()), input_ids < 0
        masks = [name for name in self.reader.shape(keys[0]).masks if compat.takes(model.forward, name)]
        inputs: dict[str, Any] = dict.fromkeys(masks, is_image.long()) | self._grids(keys, input_ids.device)
        inputs["input_ids"] = input_ids.masked_fill(is_image, self.reader.placeholder)
        if self.encodes_apart:
            return inputs | {"mm_encoder_outputs": {"image": self._features(model, keys)}}
        return inputs | moved_to(model, self.reader.pixels(keys))

    def _position_ids(self, lm: PreTrainedModel | PeftModel, batch: TokenBatch) -> Tensor:
        """Returns [axes, *input_ids.shape], for a model whose images have rows and columns (M-RoPE)."""
        ids = batch.input_ids
        if not (plan := batch.plan):
            return to_device(
                torch.stack([self._positions(lm, row) for row in ids.tolist()], dim=1), ids.device
            )
        # A segment's keys are its sequence so far, which decides the segment's positions.
        paths = (ids[0] if plan.key_index is None else ids[0, plan.key_index]).cpu().split(plan.key_lengths)
        segments = [
            self._positions(lm, path.tolist())[:, -length:]
            for path, length in zip(paths, plan.query_lengths, strict=True)
        ]
        return to_device(torch.cat(segments, dim=1)[:, None], ids.device)

    def shift(self, lm: PreTrainedModel | PeftModel, prompt: list[int]) -> int:
        """Returns the position of a token after the prompt, less its index."""
        return int(self._positions(lm, [*prompt, 0])[0, -1]) - len(prompt) if _has_axes(lm) else 0

    def _positions(self, lm: PreTrainedModel | PeftModel, ids: list[int]) -> Tensor:
        if not has_images(ids):
            return torch.arange(len(ids)).expand(3, -1)
        row, find = torch.tensor([ids]), without_peft(lm).base_model.get_rope_index
        keywords = self._grids(keys_in(ids), row.device) | {"mm_token_type_ids": (row < 0).long()}
        keywords = {name: value for name, value in keywords.items() if compat.takes(find, name)}
        return find(row.masked_fill(row < 0, self.reader.placeholder), **keywords)[0][:, 0]

    def _grids(self, keys: Sequence[int], device: torch.device) -> dict[str, Tensor]:
        grids = [self.reader.shape(key).grids for key in keys]
        return {name: to_device(torch.cat([grid[name] for grid in grids]), device) for name in grids[0]}

    def _features(self, model: PreTrainedModel, keys: list[int]) -> ModelOutput:
        is_frozen = not any(weight.requires_grad for weight in image_parameters(model))
        found = {
            key: self._cache[key].to(model.device) for key in set(keys) if is_frozen and key in self._cache
        }
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_frozen):
            new = [key for key in dict.fromkeys(keys) if key not in found]
            # Batches gain nothing on a CPU, where they would only take more memory.
            for part in [new] if model.device.type != "cpu" else [[key] for key in new]:
                found |= self.encode(model, part)
        for key in found if is_frozen else ():
            self._store(key, found[key])
        return Features.join([found[key] for key in keys])

    def encode(self, model: PreTrainedModel, keys: Sequence[int]) -> dict[int, Features]:
        """Runs the tower and the projector, at once on those images whose inputs can be joined."""
        alike = defaultdict[str, dict[int, dict[str, Tensor]]](dict)
        for key in keys:
            pixels = self.reader.pixels([key])
            alike[str([tensor.shape[1:] for tensor in pixels.values()])][key] = pixels
        found: dict[int, Features] = {}
        for group in alike.values():
            names = next(iter(group.values()))
            inputs = {name: torch.cat([image[name] for image in group.values()]) for name in names}
            output = model.base_model.get_image_features(**moved_to(model, inputs), return_dict=True)
            tokens = [self.reader.shape(key).tokens for key in group]
            found.update(zip(group, Features.split(output, tokens), strict=True))
        return found

    def _store(self, key: int, features: Features) -> None:
        if key not in self._cache:
            self._cache[key] = features.to(torch.device("cpu"))
            self._cached_bytes += features.bytes
        self._cache.move_to_end(key)
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].bytes


def vision_of(paths: FastPaths) -> Vision | None:
    """Returns the extension that gives the model its images, if the data has any."""
    return next((extension for extension in paths.extensions if isinstance(extension, Vision)), None)


def reader_of(paths: FastPaths) -> ImageReader | None:
    return vision.reader if (vision := vision_of(paths)) else None


def moved_to(model: PreTrainedModel | PeftModel, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: to_device(tensor, model.device) for name, tensor in inputs.items()}


def _has_axes(lm: PreTrainedModel | PeftModel) -> bool:
    return hasattr(without_peft(lm).base_model, "get_rope_index")


def _as_list(output: Any) -> Sequence[Tensor]:
    return [output] if isinstance(output, Tensor) else output
