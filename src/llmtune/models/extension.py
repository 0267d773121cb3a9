"""Defines the interface of a model's optional parts, which give it more to read than token ids."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from llmtune.data.batches import TokenBatch
from llmtune.data.examples import Context, Example, TokenSequence

if TYPE_CHECKING:
    from llmtune.models.wrapper import ModelWrapper


class Extension:
    """The model wrapper knows an optional part only by these methods."""

    def inputs(self, model: "ModelWrapper", batch: TokenBatch) -> dict[str, Any]:
        """Returns keywords for the model's forward pass. They replace the wrapper's of the same name."""
        raise NotImplementedError

    def filler(self, examples: Sequence[Example]) -> list[TokenSequence]:
        """Returns sequences without targets, which the micro-batch of these examples must also have."""
        return []

    def conditioned_on(self, model: "ModelWrapper", context: Context) -> AbstractContextManager[None]:
        """Applies one context to every pass in the block, such as the steps of generation."""
        return nullcontext()


class TrainedExtension(Extension, nn.Module):
    """It is a child of the PEFT model, and its weights are trained and saved instead of the adapter's."""

    def save(self, folder: Path) -> None:
        raise NotImplementedError

    def load(self, folder: Path) -> None:
        raise NotImplementedError


def trained_extension(lm: nn.Module) -> TrainedExtension | None:
    return next((child for child in lm.children() if isinstance(child, TrainedExtension)), None)
