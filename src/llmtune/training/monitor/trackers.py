"""Starts the trackers of `--report_to`, with settings that transformers reads from the environment."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainingArguments
from transformers.integrations import TensorBoardCallback, WandbCallback, get_reporting_integration_callbacks
from transformers.integrations.integration_utils import WandbLogModel

from llmtune.core.config.options import RunOptions
from llmtune.core.redaction import redact
from llmtune.errors import UsageError, first_line
from llmtune.runs.store import files
from llmtune.runs.store.directory import RunDirectory
from llmtune.runs.store.upload import without_local_paths


@contextmanager
def tracking(
    args: TrainingArguments, options: RunOptions, settings: Mapping[str, Any]
) -> Iterator[list[TrainerCallback]]:
    with ExitStack() as stack:
        if args.report_to and (redacted := list(map(redact, sys.argv))) != sys.argv:
            # Trackers upload the command line, so a token is hidden from it while they run.
            stack.callback(setattr, sys, "argv", sys.argv)
            sys.argv = redacted
        kinds = get_reporting_integration_callbacks(args.report_to)
        trackers = [_Wandb() if kind is WandbCallback else kind() for kind in kinds]
        for tracker in trackers:
            if isinstance(tracker, TensorBoardCallback) and options.logging_dir:
                tracker.logging_dir = options.logging_dir
        if "wandb" in args.report_to and args.process_index == 0:
            stack.enter_context(_wandb_run(args, options.wandb_tags, settings))
        yield trackers


def log_model(args: TrainingArguments, directory: RunDirectory, metrics: Mapping[str, float]) -> None:
    """If WANDB_LOG_MODEL asks for it, uploads the files that `--push_to_hub` would."""
    is_enabled = WandbLogModel(os.environ.get("WANDB_LOG_MODEL", "false")).is_enabled
    if not (is_enabled and "wandb" in args.report_to and args.process_index == 0):
        return
    import wandb

    assert wandb.run is not None
    artifact = wandb.Artifact(f"model-{wandb.run.id}", "model", metadata={**metrics, "final_model": True})
    with without_local_paths(files.shareable(directory.path)) as folder:
        artifact.add_dir(str(folder))
    wandb.run.log_artifact(artifact, aliases=["final_model"])


class _Wandb(WandbCallback):
    def on_train_end(self, *_: object, **__: object) -> None:
        """Leaves the model to `log_model`. transformers would upload every weight of the live one."""


@contextmanager
def _wandb_run(args: TrainingArguments, tags: list[str], settings: Mapping[str, Any]) -> Iterator[None]:
    import wandb

    if wandb.run is not None:  # the caller's own, which the caller finishes
        wandb.run.tags = (*wandb.run.tags, *tags)
        yield
        return
    try:
        run = wandb.init(
            project=settings.get("project") or os.environ.get("WANDB_PROJECT") or "llmtune",
            name=args.run_name or os.environ.get("WANDB_NAME") or Path(args.output_dir).resolve().name,
            tags=tags or None,
            dir=os.environ.get("WANDB_DIR") or args.output_dir,
            config={"llmtune": dict(settings)},
        )
    except wandb.Error as error:
        raise UsageError(
            f"Weights & Biases did not start (try WANDB_MODE=offline): {first_line(error)}"
        ) from None
    with run:
        yield
