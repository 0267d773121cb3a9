"""Tries the fast paths on the loaded model and device, and falls back aloud where they would be wrong."""

import itertools
import logging
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from llmtune.data.rows import MIN_SHARED, padded_row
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
_NO_LOGITS = "This model's logits are not finite, or do not come from its output embeddings."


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
            probe.check_padding()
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
        self.row = padded_row([example.sequences[0] for example in self.examples]).to(self.device)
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
        if _has_window(config) and not any("window" in used for used in self.scorer.kernels_used.values()):
            raise CannotPack("its sliding window is only in its mask")
        if not self._agrees(logprobs):
            raise CannotPack("packed and separate sequences gave different results")
        self._check_isolation(logprobs, embedded[0])

    def _check_isolation(self, logprobs: Tensor, embedded: Tensor) -> None:
        """A leak too small to tell from rounding still has a gradient, which is otherwise exactly zero."""
        row = self.scorer.lay_out(self.examples)
        # A causal layer leaks into later tokens, so the sequence at the row's end has all others to fear.
        last, targets = int(row.ends.argmax()), [example.targets for example in self.examples]
        with self.scorer.passing_rows():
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
        with self.scorer.passing_rows():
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
