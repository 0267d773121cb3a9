"""Tries the fast paths on the loaded model and device, and falls back aloud where they would be wrong."""

import itertools
import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from llmtune.data.batches import MIN_SHARED, pad
from llmtune.data.examples import Example, TokenSequence
from llmtune.distributed.sharding import gathering_in_backward, runnable
from llmtune.errors import UsageError
from llmtune.kernels import liger
from llmtune.kernels.attention import FLASH_ATTN, Kernel, kernel_choices
from llmtune.kernels.comparison import TOLERANCE, check_liger, problem_of, proven_kernels
from llmtune.kernels.fusing import liger_operators
from llmtune.kernels.logprobs import ChunkedHead, from_logits
from llmtune.kernels.packed_attention import CannotPack
from llmtune.models.methods.prefix import has_prefix
from llmtune.models.modules import other_layer_types
from llmtune.models.scorer import Scorer

logger = logging.getLogger(__name__)

PROBE_TEXT = "The tide comes in twice a day, and the boats go out with it."  # where there is no data
_NO_LOGITS = "This model's logits are not finite, or do not come from its output embeddings."


def choose_paths(scorer: Scorer, ids: Sequence[int], pack: bool) -> str:
    """Sets the scorer's head and kernels, and returns the choice in words. `ids` are any real tokens."""
    device, precision, was_training = scorer.placement.device, scorer.placement.precision, scorer.training
    scorer.eval()
    try:
        with runnable(scorer), gathering_in_backward(), scorer.autocast():
            probe = _Probe(scorer, ids, TOLERANCE[precision.compute])
            probe.choose_head()
            *faster, portable = kernel_choices(scorer.placement.attention, device, precision.compute)
            scorer.kernels, scorer.liger = (), ()
            if (
                pack
                and not has_prefix(scorer.lm)
                and probe.try_kernels(portable, "Padding instead of packing")
            ):
                for kernels in faster:
                    probe.choose_kernels(kernels)
                path = f"packed, with {' and '.join(scorer.kernels_used)}"
            else:
                probe.check_padding()
                path = f"padded, with the model's {scorer.config._attn_implementation} attention"
            if scorer.placement.liger and liger.runs_on(device):
                probe.choose_operators()
            return f"{path}; Liger's {', '.join(scorer.liger)}" if scorer.liger else path
    finally:
        scorer.train(was_training)


class _Probe:
    def __init__(self, scorer: Scorer, ids: Sequence[int], tolerance: float) -> None:
        self.scorer, self.tolerance, self.device = scorer, tolerance, scorer.lm.device
        text = list(itertools.islice(itertools.cycle(ids), 3 * MIN_SHARED))
        # Two sequences that share a prefix, and one that shares nothing.
        prefix, other = text[: MIN_SHARED + 2], [1 - min(text[0], 1), *text[:MIN_SHARED:-1]]
        sequences = [text[: 2 * MIN_SHARED], prefix + text[-4:], other]
        self.examples = [Example(0, [TokenSequence.labelled(ids)]) for ids in sequences]
        self.row = pad([example.sequences[0] for example in self.examples]).to(self.device)
        self.hidden, self.expected = self._stock()

    @torch.no_grad()
    def choose_head(self) -> None:
        layer = self.scorer.lm.get_output_embeddings()
        head = ChunkedHead.of(layer, self.scorer.config)
        if not (head and self._agrees(head(layer, self.hidden, self.row.targets, 1.0, False)[0])):
            logger.warning("This model's output head cannot run in chunks, so it needs more memory.")
            head = None
        self.scorer.chunked_head = head

    @torch.no_grad()
    def check_padding(self) -> None:
        if not self._agrees(self._score()):
            raise UsageError(_NO_LOGITS)

    def try_kernels(self, kernels: Sequence[Kernel], instead: str) -> bool:
        """Gives the scorer these attention kernels, unless the whole model goes wrong with them."""
        scorer = self.scorer
        earlier = scorer.kernels, scorer.kernels_used
        scorer.kernels, scorer.kernels_used = kernels, {}
        if problem := problem_of(self.check_packing):
            logger.warning("%s for this model: %s.", instead, problem)
            scorer.kernels, scorer.kernels_used = earlier
        return not problem

    def choose_kernels(self, kernels: Sequence[Kernel]) -> None:
        """Each kind of layer that the last pass saw gets the first of these that is right for it."""
        scorer, placement = self.scorer, self.scorer.placement
        kinds = {kind for kinds in scorer.kernels_used.values() for kind in kinds}
        proven = proven_kernels(kernels, kinds, placement.device, placement.precision.compute)
        self.try_kernels(proven, "Not using flash kernels")
        if placement.attention == "fa2" and FLASH_ATTN.name not in scorer.kernels_used:
            logger.warning("--flash_attn fa2 has no effect: flash-attn takes no layer of this model.")

    def choose_operators(self) -> None:
        """Turns on Liger's operators one at a time, so that a faulty one costs only itself."""
        scorer = self.scorer
        for name in liger_operators(scorer.lm):
            earlier, scorer.liger = scorer.liger, (*scorer.liger, name)
            if problem := problem_of(partial(self._check_operator, name)):
                logger.warning("Not using Liger's %s: %s.", name, problem)
                scorer.liger = earlier

    @torch.no_grad()
    def _check_operator(self, name: str) -> None:
        check_liger(name, self.hidden.shape[-1], self.device, self.scorer.placement.precision.compute)
        if not self._agrees(self._score()):
            raise ArithmeticError("the model gave other results with it")

    def check_packing(self) -> None:
        config = self.scorer.config.get_text_config()
        if odd := other_layer_types(config):
            raise CannotPack(f"it has {' and '.join(sorted(odd))} layers")
        if not self.scorer.lm._can_set_attn_implementation() or getattr(config, "alibi", False):
            raise CannotPack("its attention cannot be replaced")

        embedded: list[Tensor] = []

        def watch(_: nn.Module, __: object, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()  # some models scale their embeddings in place

        with self.scorer.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
            logprobs = self._score()
        if not self.scorer.kernels_used:
            raise CannotPack("it has no attention that takes a row's plan")
        kinds = itertools.chain(*self.scorer.kernels_used.values())
        if _has_window(config) and not any("window" in kind.features for kind in kinds):
            raise CannotPack("its sliding window is only in its mask")
        if not self._agrees(logprobs):
            raise CannotPack("packed and separate sequences gave different results")
        self._check_isolation(logprobs, embedded[0])

    def _check_isolation(self, logprobs: Tensor, embedded: Tensor) -> None:
        """A leak too small to tell from rounding still has a gradient, which is otherwise exactly zero."""
        row = self.scorer.lay_out(self.examples)
        # A causal layer leaks into later tokens, so the sequence at the row's end has all others to fear.
        last, targets = int(row.ends.argmax()), [example.targets for example in self.examples]
        with self.scorer.fast_paths():
            (gradient,) = torch.autograd.grad(logprobs.split(targets)[last].sum(), embedded)
        gradient[0, row.positions.split(targets)[last]] = 0
        if gradient.nan_to_num(0, 0, 0).any():
            raise CannotPack("packed sequences influence each other")

    @torch.no_grad()
    def _stock(self) -> tuple[Tensor, Tensor]:
        """The head's input and the log-probabilities at the targets, as the model gives them by itself."""
        lm, row, caught = self.scorer.lm, self.row, list[Tensor]()
        with lm.get_output_embeddings().register_forward_pre_hook(lambda _, args: caught.append(args[0])):
            logits = lm(**self.scorer.inputs(row), use_cache=False).logits
        if len(caught) != 1 or caught[0].shape[:-1] != row.input_ids.shape:
            raise UsageError(_NO_LOGITS)
        hidden, logits = (each.flatten(0, 1).to(self.device)[row.positions] for each in (caught[0], logits))
        if not (expected := from_logits(logits, row.targets)[0]).isfinite().all():
            raise UsageError(_NO_LOGITS)
        return hidden, expected

    def _score(self) -> Tensor:
        with self.scorer.fast_paths():
            return self.scorer(self.scorer.lay_out(self.examples)).logprobs

    def _agrees(self, logprobs: Tensor) -> bool:
        if logprobs.shape != self.expected.shape:
            return False
        difference = (logprobs - self.expected).abs().mean()
        return bool(difference <= self.tolerance * self.expected.abs().mean().clamp(min=1))


def _has_window(config: PreTrainedConfig) -> bool:
    if layer_types := getattr(config, "layer_types", None):
        return "sliding_attention" in layer_types
    return bool(getattr(config, "sliding_window", None))
