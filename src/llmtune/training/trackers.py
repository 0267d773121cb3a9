"""Gives TensorBoard and Weights & Biases the settings that the Trainer only takes from the environment."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.integrations import TensorBoardCallback

from llmtune.config.options import Config
from llmtune.errors import UsageError, first_line
from llmtune.secrecy import redact


@contextmanager
def tracking(trainer: Trainer, config: Config, settings: Mapping[str, Any]) -> Iterator[None]:
    args = trainer.args
    sys.argv[:] = map(redact, sys.argv)  # trackers record the command line
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, TensorBoardCallback) and config.logging_dir:
            callback.logging_dir = config.logging_dir
    if "wandb" not in args.report_to or args.process_index > 0:
        yield
        return

    import wandb

    if wandb.run is not None:  # the caller's own, which the caller finishes
        wandb.run.tags = (*wandb.run.tags, *config.wandb_tags)
        yield
        return
    try:
        run = wandb.init(
            project=config.trainer.get("project") or os.environ.get("WANDB_PROJECT") or "llmtune",
            name=args.run_name or os.environ.get("WANDB_NAME") or Path(args.output_dir).resolve().name,
            tags=config.wandb_tags or None,
            dir=os.environ.get("WANDB_DIR") or args.output_dir,
            config={"llmtune": dict(settings)},
        )
    except wandb.Error as error:
        raise UsageError(
            f"Weights & Biases did not start (try WANDB_MODE=offline): {first_line(error)}"
        ) from None
    with run:
        yield
