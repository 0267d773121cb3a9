"""Maps a hidden state to one number: a reward at a sequence's end, or a critic's value anywhere."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from llmtune.errors import UsageError, first_line
from llmtune.models.loading.locations import find_file
from llmtune.models.loading.source import ModelSource

FILE = "value_head.safetensors"


class MeanStd(NamedTuple):
    mean: float
    std: float


class ValueHead(nn.Module):
    """A head starts at zero, or as `saved`. Like transformers' `score` head, it has no bias."""

    def __init__(self, lm: PreTrainedModel, saved: Path | None = None) -> None:
        super().__init__()
        size = lm.get_output_embeddings().weight.shape[1]
        self.weight = nn.Parameter(torch.zeros(1, size, device=lm.device))
        self.score_stats: MeanStd | None = None  # of a finished reward model's scores
        if saved:
            self.load(saved)

    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden.float() * self.weight).sum(-1)  # autocast would round a matrix product

    def save(self, folder: Path) -> None:
        stats = self.score_stats
        metadata = {"mean": repr(stats.mean), "std": repr(stats.std)} if stats else {}
        save_file({"weight": self.weight.detach().float()}, folder / FILE, metadata)

    @torch.no_grad()
    def load(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                weight, metadata = file.get_tensor("weight"), file.metadata() or {}
        except (OSError, SafetensorError) as error:
            raise UsageError(f"Cannot read the value head {path}: {first_line(error)}") from None
        if weight.shape != self.weight.shape:
            raise UsageError(f"The value head {path} is for a model of another width.")
        self.weight.copy_(weight)
        if "std" in metadata:
            self.score_stats = MeanStd(float(metadata["mean"]), float(metadata["std"]))


def find_value_head(reward_model: ModelSource) -> Path:
    assert reward_model.location is not None
    if path := find_file(reward_model.location, FILE, reward_model.options):
        return path
    raise UsageError(
        f"The reward model {reward_model.location.name} has lost its head, {FILE}, without which its scores "
        "mean nothing. Restore the file, or train it again."
    )


def starting_value_head(lm: PreTrainedModel, source: ModelSource, stage: str) -> ValueHead:
    """Returns a head to train. It continues the source's, if that is a run of the same stage and has one."""
    path = find_file(source.location, FILE, source.options) if source.location else None
    head = ValueHead(lm, path if source.stage == stage else None)
    head.score_stats = None  # training will change them
    return head
