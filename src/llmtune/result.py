"""Defines what `train` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


@dataclass(frozen=True)
class TrainResult:
    """A run that was cancelled before training has no steps, metrics, model or tokenizer.

    Under ZeRO-3 and FSDP there is no model either, because no process holds all of it. Nor is there one
    if the command only completed a final save that had been killed.
    """

    output_dir: Path
    cancelled: bool = False
    steps: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list, repr=False)
    model: PreTrainedModel | PeftModel | None = field(default=None, repr=False)
    tokenizer: PreTrainedTokenizerBase | None = field(default=None, repr=False)
