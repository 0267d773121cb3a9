"""Maps a hidden state to one number: a reward at a sequence's end, or a critic's value anywhere."""

import logging
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from llmtune.core.file_names import VALUE_HEAD
from llmtune.errors import UsageError, first_line
from llmtune.models.loading.heads import Head
from llmtune.models.loading.locations import find_file
from llmtune.models.loading.source import ModelSource

logger = logging.getLogger(__name__)


class MeanStd(NamedTuple):
    mean: float
    std: float


class ValueHead(nn.Module):
    """A head starts at zero, or as `saved`. Only another tool's has a bias, which no ranking could train."""

    def __init__(self, lm: PreTrainedModel, saved: Head | None = None) -> None:
        super().__init__()
        size = lm.get_output_embeddings().weight.shape[1]
        self.weight, self.bias = nn.Parameter(torch.zeros(1, size, device=lm.device)), 0.0
        self.score_stats: MeanStd | None = None  # of a finished reward model's scores
        if saved:
            self._take(saved, "The reward model's head")

    def forward(self, hidden: Tensor) -> Tensor:
        values = (hidden.float() * self.weight).sum(-1)  # autocast would round a matrix product
        return values + self.bias if self.bias else values

    def save(self, folder: Path) -> None:
        stats = self.score_stats
        metadata = {"mean": repr(stats.mean), "std": repr(stats.std)} if stats else {}
        bias = {"bias": torch.tensor([self.bias])} if self.bias else {}
        save_file({"weight": self.weight.detach().float(), **bias}, folder / VALUE_HEAD, metadata)

    def load(self, path: Path) -> None:
        self._take(_read(path), f"The value head {path}")

    @torch.no_grad()
    def _take(self, head: Head, name: str) -> None:
        if head.weight.shape != self.weight.shape:
            shapes = f"its shape is {list(head.weight.shape)}, not {list(self.weight.shape)}"
            raise UsageError(f"{name} is for a model of another width, or has several outputs: {shapes}.")
        self.weight.copy_(head.weight)
        self.bias = head.bias
        self.score_stats = MeanStd(*head.score_stats) if head.score_stats else self.score_stats


def _read(path: Path) -> Head:
    try:
        with safe_open(path, "pt") as file:
            weight, metadata = file.get_tensor("weight"), file.metadata() or {}
            bias = file.get_tensor("bias").item() if "bias" in list(file.keys()) else 0.0
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Cannot read the value head {path}: {first_line(error)}") from None
    return Head(
        weight, bias, (float(metadata["mean"]), float(metadata["std"])) if "std" in metadata else None
    )


def find_value_head(reward_model: ModelSource) -> Head:
    if reward_model.foreign_head:
        return reward_model.foreign_head
    assert reward_model.location is not None
    if path := find_file(reward_model.location, VALUE_HEAD, reward_model.options):
        return _read(path)
    raise UsageError(
        f"The reward model {reward_model.location.name} has lost its head, {VALUE_HEAD}, without which its "
        "scores mean nothing. Restore the file, or train it again."
    )


def starting_value_head(lm: PreTrainedModel, source: ModelSource, stage: str) -> ValueHead:
    """Returns a head to train. It continues that of a run of the same stage, or of any reward model."""
    path = find_file(source.location, VALUE_HEAD, source.options) if source.location else None
    saved = _read(path) if path and source.stage == stage else None
    if source.options.has_value_head and (foreign := source.foreign_head):
        if len(foreign.weight) == 1:
            logger.info("The run trains the model's own reward head further.")
            saved = foreign
        else:
            logger.warning("The model's head has %d classes, so a new one is trained.", len(foreign.weight))
    head = ValueHead(lm, saved)
    head.score_stats = None  # training will change them
    return head
