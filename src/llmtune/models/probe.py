"""Tries the fast paths on the loaded model and device, and falls back aloud where they would be wrong."""

import itertools
import logging
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from llmtune.data.rows import MIN_SHARED
from llmtune.data.sequences import Example, TokenSequence
from llmtune.errors import UsageError, first_line
from llmtune.models.attention import CannotPack
from llmtune.models.head import ChunkedHead, from_logits
from llmtune.models.kernels import kernel_choices
from llmtune.models.modules import other_layer_types
from llmtune.models.prefix import has_prefix
from llmtune.models.scorer import Scorer
from llmtune.models.sharding import gathering_in_backward, runnable

logger = logging.getLogger(__name__)

# The mean difference in log-probability that rounding explains, as a share of the mean log-probability.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2}
PROBE_TEXT = "The tide comes in twice a day, and the boats go out with it."  # where there is no data


def choose_paths(scorer: Scorer, ids: Sequence[int], pack: bool) -> str:
    """Sets the scorer's head and kernels, and returns the choice in words. `ids` are any real tokens."""
    device, precision, was_training = scorer.placement.device, scorer.placement.precision, scorer.training
    scorer.eval()
    try:
        with runnable(scorer), gathering_in_backward(), scorer.autocast():
            probe = _Probe(scorer, ids, TOLERANCE[precision.compute])
            probe.choose_head()
            choices = kernel_choices(scorer.placement.attention, device, precision.compute)
            for kernels in choices if pack and not has_prefix(scorer.lm) else ():
                scorer.kernels, scorer.kernels_used = kernels, {}
                try:
                    probe.check_packing()
                    return f"packed, with {' and '.join(scorer.kernels_used)}"
                except Exception as error:  # a kernel or a model's own code can fail in any way
                    is_last = kernels is choices[-1]
                    instead = "Padding instead of packing" if is_last else "Not using flash kernels"
                    logger.warning("%s for this model: %s.", instead, first_line(error).rstrip("."))
            scorer.kernels = ()
            return f"padded, with the model's {scorer.config._attn_implementation} attention"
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
        self.expected = torch.cat([self._stock(sequence) for sequence in sequences])

    @torch.no_grad()
    def choose_head(self) -> None:
        lm = self.scorer.lm
        for head in (ChunkedHead.of(lm.get_output_embeddings(), lm.config), None):
            self.scorer.chunked_head = head
            if self._agrees(torch.cat([self._score([example]) for example in self.examples])):
                if head is None:
                    logger.warning("This model's output head cannot run in chunks, so it needs more memory.")
                return
        raise UsageError("This model's logits are not finite, or do not come from its output embeddings.")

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
            logprobs = self._score(self.examples)
        if not self.scorer.kernels_used:
            raise CannotPack("it has no attention that takes a row's plan")
        if _has_window(config) and not any("window" in used for used in self.scorer.kernels_used.values()):
            raise CannotPack("its sliding window is only in its mask")
        if not self._agrees(logprobs):
            raise CannotPack("packed and separate sequences gave different results")
        self._check_isolation(logprobs, embedded[0])

    def _check_isolation(self, logprobs: Tensor, embedded: Tensor) -> None:
        """A leak too small to tell from rounding still has a gradient, which is otherwise exactly zero."""
        row, start = self.scorer.lay_out(self.examples), 0
        for example in self.examples:
            own = slice(start, start + example.targets)
            with self.scorer.passing_rows():
                (gradient,) = torch.autograd.grad(logprobs[own].sum(), embedded, retain_graph=True)
            gradient[0, row.positions[own]] = 0
            if gradient.nan_to_num(0, 0, 0).any():
                raise CannotPack("packed sequences influence each other")
            start = own.stop

    @torch.no_grad()
    def _stock(self, sequence: list[int]) -> Tensor:
        ids = torch.tensor([sequence], device=self.device)
        return from_logits(self.scorer.lm(input_ids=ids, use_cache=False).logits[0, :-1], ids[0, 1:])[0]

    def _score(self, examples: list[Example]) -> Tensor:
        with self.scorer.passing_rows():
            return self.scorer(self.scorer.lay_out(examples)).logprobs

    def _agrees(self, logprobs: Tensor) -> bool:
        if logprobs.shape != self.expected.shape:
            return False
        difference = (logprobs - self.expected).abs().mean()
        return bool(difference <= self.tolerance * self.expected.abs().mean().clamp(min=1))


def _has_window(config: PreTrainedConfig) -> bool:
    if layer_types := getattr(config, "layer_types", None):
        return "sliding_attention" in layer_types
    return bool(getattr(config, "sliding_window", None))
