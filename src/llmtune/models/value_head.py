"""One number from a hidden state: a reward at a sequence's end, or a critic's value anywhere."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from llmtune.config.model_options import ModelOptions
from llmtune.config.options import Config
from llmtune.errors import UsageError, first_line
from llmtune.models.loading.locations import find_file
from llmtune.models.loading.source import ModelSource

FILE = "value_head.safetensors"


class MeanStd(NamedTuple):
    mean: float
    std: float


class ValueHead(nn.Module):
    """It starts at zero, and like transformers' `score` head it has no bias."""

    def __init__(self, lm: PreTrainedModel) -> None:
        super().__init__()
        size = lm.get_output_embeddings().weight.shape[1]
        self.weight = nn.Parameter(torch.zeros(1, size, device=lm.device))
        self.spread: MeanStd | None = None  # of a finished reward model's scores

    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden.float() * self.weight).sum(-1)  # autocast would round a matrix product

    def save(self, folder: Path) -> None:
        spread = self.spread._asdict() if self.spread else {}
        metadata = {name: repr(value) for name, value in spread.items()}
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
        self.spread = MeanStd(float(metadata["mean"]), float(metadata["std"])) if "std" in metadata else None


def find_value_head(reward_model: ModelSource, options: ModelOptions) -> Path:
    assert reward_model.location is not None
    if path := find_file(reward_model.location, FILE, options):
        return path
    raise UsageError(
        f"The reward model {reward_model.location.name} has lost its head, {FILE}, without which its scores "
        "mean nothing. Restore the file, or train it again."
    )


def starting_value_head(lm: PreTrainedModel, source: ModelSource, config: Config) -> ValueHead:
    """The head of the run that this one starts from, if that was of the same stage and has one."""
    head = ValueHead(lm)
    if (
        source.stage == config.stage
        and source.location
        and (path := find_file(source.location, FILE, config))
    ):
        head.load(path)
    return head
