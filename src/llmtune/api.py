"""Defines the Python entry points."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmtune import collector
from llmtune.callbacks import Callback
from llmtune.result import TrainResult

if TYPE_CHECKING:
    from transformers import TrainerCallback


def train(*, callbacks: Sequence[Callback | TrainerCallback] = (), **settings: Any) -> TrainResult:
    """Runs one stage and saves it in `output_dir`.

    `settings` are the command line's flags. `model_name_or_path` (or `model`), `tokenizer`, `dataset` and
    `eval_dataset` also take objects in memory. A mistake in any of them raises `UsageError`.
    """
    # Imported late, so that `import llmtune` and `llmtune --help` do not wait for torch.
    with collector.paused():
        from llmtune.config.parse import parse_settings
        from llmtune.stages import dispatch
        from llmtune.training import terminal

    with terminal.showing_notices():
        return dispatch(parse_settings(settings), callbacks)


def export(**settings: Any) -> Path:
    """Merges a run into a standalone model in `export_dir`, checks that, and returns its path.

    `settings` are the flags of `llmtune export`. A mistake or a failed check raises `UsageError`.
    """
    from llmtune.config.parse import parse_export_settings
    from llmtune.exporting.export import run
    from llmtune.training import terminal

    with terminal.showing_notices():
        return run(parse_export_settings(settings))
