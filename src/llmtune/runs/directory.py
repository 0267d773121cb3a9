"""The run directory: what is llmtune's in it, and when that may be replaced."""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from llmtune.config.files import MANIFEST, is_run, write_settings
from llmtune.errors import UsageError
from llmtune.models import value_head
from llmtune.models.adapters import base_weights
from llmtune.models.scorer import Scorer
from llmtune.models.source import KEPT_BASE, Location, ModelSource
from llmtune.models.weights import CRITIC, save_weights

logger = logging.getLogger(__name__)

ROLLOUTS = "rollouts.jsonl"
_STAGE_STATE = "stage_state.json"
_WEIGHTS = ("adapter_model.safetensors", "model.safetensors", "model-*-of-*.safetensors")
_MODEL = (*_WEIGHTS, "model.safetensors.index.json", "config.json", "generation_config.json")
_CHECKPOINTS = "checkpoint-[0-9]*"
_WRITTEN = (
    *_MODEL,
    "adapter_config.json",
    value_head.FILE,
    CRITIC,
    ROLLOUTS,
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates",
    _CHECKPOINTS,
    KEPT_BASE,
    "README.md",
    "samples.txt",
    "trainer_state.json",
    "train_results.json",
    "runs/*/events.out.tfevents.*",
    MANIFEST,  # last, so that a folder that is half cleared is still known as a run
)


class RunDirectory:
    def __init__(self, path: str, overwrite: bool, checkpoint: str | None) -> None:
        self.path = Path(path).resolve()
        self._resume = checkpoint is not None and Path(checkpoint).resolve().parent == self.path
        self._base: Location | None = None

        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UsageError(f"Cannot save to --output_dir {path}: {nearest} is not a writable folder.")
        if not is_run(self.path):
            if foreign := _find(self.path, _WRITTEN):
                raise UsageError(
                    f"{path} is not an llmtune run, and a run would replace its {foreign[0].name}. "
                    "Choose another --output_dir."
                )
        elif _find(self.path, (*_WEIGHTS, _CHECKPOINTS)) and not (overwrite or self._resume):
            raise UsageError(
                f"{path} holds a run already. Choose another --output_dir, continue it with "
                "--resume_from_checkpoint, or replace it with --overwrite_output_dir."
            )

    def refuse_as_input(self, source: ModelSource) -> None:
        for location in (source.base, source.adapter):
            if location and source.in_memory is None and Path(location.name).is_relative_to(self.path):
                top = Path(location.name).relative_to(self.path).parts[:1]
                if not top or self.path / top[0] in _find(self.path, _WRITTEN):
                    raise UsageError(
                        f"--output_dir would replace a model that the run reads, {location.name}. "
                        "Choose another."
                    )

    def begin(self, settings: Mapping[str, Any]) -> None:
        """Call when nothing but training is left to fail, because this removes the run that was here."""
        if not self._resume:
            for path in _find(self.path, _WRITTEN):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        self.path.mkdir(parents=True, exist_ok=True)
        write_settings(self.path / MANIFEST, settings)

    def settle_base(self, model: PreTrainedModel | PeftModel, source: ModelSource, writes: bool) -> None:
        """Decides where an adapter's base is found. One that could change or vanish is kept in the run."""
        self._base = source.base
        if not isinstance(model, PeftModel):
            return
        folder = Path(source.base.name) if source.base else None
        if folder and not (is_run(folder) or (folder.name == KEPT_BASE and is_run(folder.parent))):
            return
        kept = self.path / KEPT_BASE
        self._base = Location(str(kept))
        logger.info("The adapter's base is kept in %s, because it has no lasting place of its own.", kept)
        if not writes or kept.exists():
            return
        kept.mkdir()
        if folder and source.in_memory is None:
            for file in _find(folder, (*_MODEL, "*.py")):
                _link_or_copy(file, kept / file.name)
        else:
            model.get_base_model().save_pretrained(kept, state_dict=base_weights(model))

    def save_model(
        self, folder: Path, scorer: Scorer, tokenizer: PreTrainedTokenizerBase, stage_state: Mapping[str, Any]
    ) -> None:
        """`folder` is the run itself or one of its checkpoints. Either is a model to start another from."""
        folder.mkdir(parents=True, exist_ok=True)
        save_weights(scorer, folder, self._base)
        tokenizer.save_pretrained(folder)
        if folder.resolve() != self.path:
            shutil.copy(self.path / MANIFEST, folder)
            if stage_state:
                (folder / _STAGE_STATE).write_text(json.dumps(stage_state), encoding="utf-8")


def read_stage_state(checkpoint: Path) -> dict[str, Any]:
    try:
        return json.loads((checkpoint / _STAGE_STATE).read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"--resume_from_checkpoint cannot use {checkpoint}: {error}") from None


def _find(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _link_or_copy(source: Path, target: Path) -> None:
    """A hard link costs no space, and outlives the overwriting of a run, which unlinks before it writes."""
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copy(source, target)
