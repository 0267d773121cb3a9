"""Tries the fast paths on the loaded model and device, and falls back with a warning where one is wrong."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from llmtune.core import compat
from llmtune.data.batches import MIN_SHARED, pad
from llmtune.data.examples import Example, TokenSequence
from llmtune.data.images.reader import ImageReader
from llmtune.distributed.sharding import gathering_in_backward, runnable
from llmtune.errors import UsageError
from llmtune.models.families import quirks_of
from llmtune.models.families.quirks import RECURRENT_LAYER_TYPES
from llmtune.models.kernels import liger
from llmtune.models.kernels.attention import FLASH_ATTN, Kernel, kernel_choices
from llmtune.models.kernels.comparison import check_liger, logprobs_agree, problem_of, proven_kernels
from llmtune.models.kernels.fusing import liger_operators
from llmtune.models.kernels.logprobs import ChunkedHead, HeadWeights, from_logits
from llmtune.models.kernels.packed_attention import CannotPack
from llmtune.models.kernels.recurrent import RecurrentLayers
from llmtune.models.modules import has_prefix
from llmtune.models.placement import Placement
from llmtune.models.vision.probe import with_images
from llmtune.models.wrapper import FastPaths, ModelWrapper

logger = logging.getLogger(__name__)

PROBE_TEXT = "The tide comes in twice a day, and the boats go out with it."  # where there is no data
_TOKENWISE_LAYER_TYPES = {"mlp", "moe"}  # Nemotron-H counts these as layers
_NO_LOGITS = "This model's logits are not finite, or do not come from its output embeddings."


def choose_paths(
    lm: PreTrainedModel | PeftModel,
    placement: Placement,
    ids: Sequence[int],
    images: ImageReader | None = None,
) -> FastPaths:
    """Returns the fast paths on which this model gives its own results. `ids` are any real tokens."""
    device, precision, was_training = placement.device, placement.precision, lm.training
    lm.eval()
    try:
        with runnable(lm), gathering_in_backward(), precision.autocast(device):
            probe = _Probe(lm, placement, ids)
            paths = FastPaths(chunked_head=probe.chunked_head())
            *faster, portable = kernel_choices(placement.attention, device, precision.compute)
            if placement.packing and not has_prefix(lm):
                paths = probe.with_kernels(paths, portable, "Padding instead of packing")
            if paths.kernels:
                for kernels in faster:
                    paths = probe.with_flash_kernels(paths, kernels)
            else:
                probe.check_padding(paths)
            if placement.liger and liger.runs_on(device):
                paths = probe.with_liger(paths)
            return with_images(lm, placement, paths, images) if images else paths
    finally:
        lm.train(was_training)


def packing_obstacle(lm: PreTrainedModel | PeftModel) -> str | None:
    """Says why the model cannot be packed, as far as that shows without its weights."""
    quirks = quirks_of(lm.config)
    odd = quirks.other_layer_types - _TOKENWISE_LAYER_TYPES
    if RecurrentLayers(lm).can_pack:
        odd -= RECURRENT_LAYER_TYPES
    if odd:
        return f"it has {' and '.join(sorted(odd))} layers"
    if not compat.can_replace_attention(lm) or quirks.has_alibi:
        return "its attention cannot be replaced"
    return None


@torch.no_grad()
def refuse_custom_loss(lm: PreTrainedModel | PeftModel, ids: Sequence[int]) -> None:
    """Refuses a model whose `forward` makes another loss of its labels than the next-token one."""
    input_ids, was_training = torch.tensor([ids[: 3 * MIN_SHARED]], device=lm.device), lm.training
    # The router's loss is llmtune's to add.
    routing = {"output_router_logits": False} if getattr(lm.config, "output_router_logits", False) else {}

    def forward(**labels: Tensor) -> Any:
        with torch.random.fork_rng([lm.device] if lm.device.type == "cuda" else []):  # for the same dropout
            return lm(input_ids=input_ids, use_cache=False, **routing, **labels)

    lm.train()
    try:
        logits, loss = forward().logits, getattr(forward(labels=input_ids), "loss", None)
    finally:
        lm.train(was_training)
    expected = nn.functional.cross_entropy(logits[0, :-1].float(), input_ids[0, 1:])
    if loss is not None and not torch.allclose(loss.float(), expected, 1e-4 + torch.finfo(loss.dtype).eps):
        raise UsageError(
            f"The model's forward computes a loss of its own, {loss.mean():.4g} where the next-token loss is "
            f"{expected:.4g}, and llmtune would not train with it. Write that loss as a stage: see "
            "docs/adding-a-stage.md."
        )


class _Probe:
    """Each `with_` method returns the paths with one more, or as they were if that one fails."""

    def __init__(self, lm: PreTrainedModel | PeftModel, placement: Placement, ids: Sequence[int]) -> None:
        self.lm, self.placement = lm, placement
        text = list(itertools.islice(itertools.cycle(ids), 3 * MIN_SHARED))
        # Two sequences share a prefix, and one shares nothing.
        prefix, other = text[: MIN_SHARED + 2], [1 - min(text[0], 1), *text[:MIN_SHARED:-1]]
        sequences = [text[: 2 * MIN_SHARED], prefix + text[-4:], other]
        self.examples = [Example(0, [TokenSequence.labelled(ids)]) for ids in sequences]
        self.batch = pad([example.sequences[0] for example in self.examples]).to(lm.device)
        self.hidden, self.expected = self._stock()

    @torch.no_grad()
    def chunked_head(self) -> ChunkedHead | None:
        layer = self.lm.get_output_embeddings()
        head = ChunkedHead.of(layer, self.lm.config)
        if head and self._agrees(head(HeadWeights.of(layer), self.hidden, self.batch.targets, 1.0, False)[0]):
            return head
        logger.warning("This model's output head cannot run in chunks, so it needs more memory.")
        return None

    @torch.no_grad()
    def check_padding(self, paths: FastPaths) -> None:
        if not self._agrees(self._logprobs(paths)):
            raise UsageError(_NO_LOGITS)

    def with_kernels(self, paths: FastPaths, kernels: Sequence[Kernel], instead: str) -> FastPaths:
        tried = replace(paths, kernels=kernels, kernels_used={})
        if problem := problem_of(partial(self.check_packing, tried)):
            logger.warning("%s for this model: %s.", instead, problem)
        return paths if problem else tried

    def with_flash_kernels(self, paths: FastPaths, kernels: Sequence[Kernel]) -> FastPaths:
        """Gives each kind of layer the first of these kernels that is right for it."""
        kinds = {kind for kinds in paths.kernels_used.values() for kind in kinds}
        proven = proven_kernels(kernels, kinds, self.placement.device, self.placement.precision.compute)
        paths = self.with_kernels(paths, proven, "Not using flash kernels")
        if self.placement.attention == "fa2" and FLASH_ATTN.name not in paths.kernels_used:
            logger.warning("--flash_attn fa2 has no effect: flash-attn takes no layer of this model.")
        return paths

    def with_liger(self, paths: FastPaths) -> FastPaths:
        """Adds Liger's operators one at a time, so that a faulty one costs only itself."""
        for name in liger_operators(self.lm):
            tried = replace(paths, liger=(*paths.liger, name))
            if problem := problem_of(partial(self._check_operator, name, tried)):
                logger.warning("Not using Liger's %s: %s.", name, problem)
            else:
                paths = tried
        return paths

    @torch.no_grad()
    def _check_operator(self, name: str, paths: FastPaths) -> None:
        check_liger(name, self.hidden.shape[-1], self.lm.device, self.placement.precision.compute)
        if not self._agrees(self._logprobs(paths)):
            raise ArithmeticError("the model gave other results with it")

    def check_packing(self, paths: FastPaths) -> None:
        if obstacle := packing_obstacle(self.lm):
            raise CannotPack(obstacle)
        quirks, embedded = quirks_of(self.lm.config), list[Tensor]()

        def watch(_: nn.Module, __: object, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()  # some models scale their embeddings in place

        with self.lm.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
            logprobs = self._logprobs(paths)
        if not (paths.kernels_used or quirks.has_recurrent_layers):
            raise CannotPack("it has no attention that takes a packed micro-batch")
        kinds = itertools.chain(*paths.kernels_used.values())
        if quirks.has_sliding_window and not any("window" in kind.features for kind in kinds):
            raise CannotPack("its sliding window is only in its mask")
        if not self._agrees(logprobs):
            raise CannotPack("packed and separate sequences gave different results")
        self._check_isolation(ModelWrapper(self.lm, self.placement, paths), logprobs, embedded[0])

    def _check_isolation(self, model: ModelWrapper, logprobs: Tensor, embedded: Tensor) -> None:
        """A leak too small to tell from rounding still has a gradient, which is otherwise exactly zero."""
        batch = model.collate(self.examples)
        # A causal layer leaks into later tokens, so the last sequence is exposed to all the others.
        last, targets = int(batch.ends.argmax()), [example.targets for example in self.examples]
        with model.fast_paths():
            (gradient,) = torch.autograd.grad(logprobs.split(targets)[last].sum(), embedded)
        gradient[0, batch.positions.split(targets)[last]] = 0
        if gradient.nan_to_num(0, 0, 0).any():
            raise CannotPack("packed sequences influence each other")

    @torch.no_grad()
    def _stock(self) -> tuple[Tensor, Tensor]:
        """Returns the head's input and the targets' log-probabilities, as the model gives them by itself."""
        lm, batch, caught = self.lm, self.batch, list[Tensor]()
        with lm.get_output_embeddings().register_forward_pre_hook(lambda _, args: caught.append(args[0])):
            logits = lm(
                input_ids=batch.input_ids, attention_mask=batch.attention_mask, use_cache=False
            ).logits
        if len(caught) != 1 or caught[0].shape[:-1] != batch.input_ids.shape:
            raise UsageError(_NO_LOGITS)
        hidden, logits = (
            tensor.flatten(0, 1).to(lm.device)[batch.positions] for tensor in (caught[0], logits)
        )
        if not (expected := from_logits(logits, batch.targets)[0]).isfinite().all():
            raise UsageError(_NO_LOGITS)
        return hidden, expected

    def _logprobs(self, paths: FastPaths) -> Tensor:
        model = ModelWrapper(self.lm, self.placement, paths)
        with model.fast_paths():
            return model(model.collate(self.examples)).logprobs

    def _agrees(self, logprobs: Tensor) -> bool:
        return logprobs_agree(logprobs, self.expected, self.placement.precision.compute)
