"""Compares llmtune's ways of giving a model an image with the processor's inputs in the model's own pass."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel

from llmtune.core import compat
from llmtune.data.chat.tokenizing import encode
from llmtune.data.examples import Example, TokenSequence
from llmtune.data.images.reader import ImageReader
from llmtune.errors import UsageError
from llmtune.models.kernels.comparison import logprobs_agree, problem_of
from llmtune.models.kernels.logprobs import from_logits
from llmtune.models.kernels.packed_attention import CannotPack
from llmtune.models.modules import has_prefix, without_peft
from llmtune.models.placement import Placement
from llmtune.models.vision.inputs import Vision, moved_to
from llmtune.models.vision.parts import image_parameters
from llmtune.models.wrapper import FastPaths, ModelWrapper

logger = logging.getLogger(__name__)

_BEFORE, _AFTER = "Here is a picture.", " It shows the harbour at noon, with all of its boats."


@torch.no_grad()
def with_images(
    lm: PreTrainedModel | PeftModel, placement: Placement, paths: FastPaths, reader: ImageReader
) -> FastPaths:
    """Returns the paths that take images. Of those that passed on text, packing may not be among them."""
    if has_prefix(lm):
        raise UsageError("A trained prefix cannot go with images. Use --finetuning_type lora.")
    probe, vision = _ImageProbe(lm, placement, reader), Vision(reader, encodes_apart=True)
    # ZeRO-3 needs every rank to call the tower equally often.
    if placement.zero3 or not compat.takes(without_peft(lm).forward, "mm_encoder_outputs"):
        vision.encodes_apart = False
    elif problem := problem_of(partial(probe.check, replace(paths.padded(), extensions=[vision]))):
        logger.warning("This model encodes an image anew in each pass: %s.", problem)
        vision.encodes_apart = False
    paths = replace(paths, extensions=[vision])
    if not vision.encodes_apart and (problem := problem_of(partial(probe.check, paths.padded()))):
        raise UsageError(f"This model can be tuned only on text. With an image, {problem}.")
    if paths.kernels and (problem := problem_of(partial(probe.check_packing, paths))):
        logger.warning("Padding instead of packing for this model: %s.", problem)
        paths = paths.padded()
    if placement.zero3 or any(weight.requires_grad for weight in image_parameters(without_peft(lm))):
        vision.filler_image = TokenSequence.unlabelled(probe.sequence.ids)
    return paths


class _ImageProbe:
    def __init__(self, lm: PreTrainedModel | PeftModel, placement: Placement, reader: ImageReader) -> None:
        self._lm, self._placement = lm, placement
        file, text = reader.sample(), _BEFORE + reader.token + _AFTER
        tokenize = partial(encode, reader.processor.tokenizer)
        ids = reader.encode(text, [file], tokenize)
        start = max(index for index, token in enumerate(ids) if token < 0) + 1
        self.sequence, self._other = (
            TokenSequence.labelled(ids, start),
            TokenSequence.unlabelled([0, *ids[start:]]),
        )
        inputs = moved_to(lm, reader.process([reader.open(reader.key_of(file))], text))
        self._expected = self._stock(inputs, start)

    def check(self, paths: FastPaths) -> None:
        if not logprobs_agree(self._logprobs(paths), self._expected, self._placement.precision.compute):
            raise ArithmeticError("it gave other results than with its processor's inputs")

    def check_packing(self, paths: FastPaths) -> None:
        """In 16 bits, attention both ways could pass for rounding, so the masks may have no effect at all."""

        def unmask(_: object, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            masks = (name for name in keywords if name.endswith("token_type_ids"))
            return args, keywords | {name: keywords[name] * 0 for name in masks}

        masked = self._logprobs(paths.padded())
        with without_peft(self._lm).base_model.register_forward_pre_hook(unmask, with_kwargs=True):
            if not self._logprobs(paths.padded()).equal(masked):
                raise CannotPack("the tokens of an image attend to each other both ways")
        self.check(paths)

    def _logprobs(self, paths: FastPaths) -> Tensor:
        model = ModelWrapper(self._lm, self._placement, paths)
        with model.fast_paths():
            return model(model.collate([Example(0, [self._other, self.sequence])])).logprobs

    def _stock(self, inputs: dict[str, Tensor], start: int) -> Tensor:
        head = self._lm.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, args: args[0][:, start - 1 : -1]):
            logits = self._lm(**inputs, use_cache=False).logits[0]
        return from_logits(logits, inputs["input_ids"][0, start:].to(logits.device))[0]
