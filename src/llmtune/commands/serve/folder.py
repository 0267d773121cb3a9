"""Turns a run into what a server can load. Weights are copied only if they must be merged or converted."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from llmtune.commands.export import export
from llmtune.commands.export.merge import save_processor
from llmtune.commands.export.tokenizer_files import save_tokenizer
from llmtune.core import console, processes, scratch
from llmtune.core.config.command_options import ExportConfig, ServeConfig
from llmtune.core.config.model_options import HardwareConfig, LoaderConfig
from llmtune.core.file_names import EXPORT_RECORD
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.responses import ResponseReader
from llmtune.distributed.precision import choose_precision
from llmtune.errors import UsageError
from llmtune.models.loading.locations import weight_files
from llmtune.models.loading.opening import open_model
from llmtune.models.loading.source import ModelSource
from llmtune.models.loading.vocabulary import generation_config

logger = logging.getLogger(__name__)

_GGUF_TYPE = "f16"


@dataclass(frozen=True)
class Prepared:
    path: Path
    dtype: str = ""  # to compute in
    written_call: str = ""  # a sample tool call, as the model writes it


@contextmanager
def scratch_folder(cache_dir: str | None) -> Iterator[Path]:
    """Yields a folder in the cache, because the system's temporary one may be too small for a model."""
    folder = Path(cache_dir or HF_HOME).resolve() / "llmtune" / f"serve-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        try:
            stack.callback(scratch.remove, lock := scratch.claim(folder))
            stack.enter_context(processes.finally_running("/bin/rm", "-rf", str(folder), lock.lock_file))
            folder.mkdir()
        except OSError as error:
            raise UsageError(f"Cannot write in {folder.parent}: {error.strerror}. Set --cache_dir.") from None
        yield folder


def find_gguf(model: str) -> Path | None:
    """Returns the file, if the model is a GGUF file or a GGUF export."""
    path = Path(model)
    files = path.glob("*.gguf") if (path / EXPORT_RECORD).is_file() else [path]
    return next((file.resolve() for file in files if file.suffix.lower() == ".gguf" and file.is_file()), None)


def as_gguf(config: ServeConfig, folder: Path) -> Prepared:
    if not (file := find_gguf(config.model_name_or_path)):
        settings = config.part(ExportConfig, export_dir=str(folder), gguf_type=config.gguf_type or _GGUF_TYPE)
        _, save = export.prepare(settings)
        folder.mkdir()
        console.show_summary(save(folder))
        file = next(folder.glob("*.gguf"))
    return Prepared(file)


def as_transformers(config: ServeConfig, folder: Path) -> Prepared:
    dtype = str(choose_precision(config.part(HardwareConfig)).compute).removeprefix("torch.")
    source = open_model(config.part(LoaderConfig), causal=False)
    if source.gives_scores:
        raise UsageError(
            f"{config.model_name_or_path} is a reward model, which gives no text. Use llmtune.load or "
            f"`llmtune predict`.{source.if_a_policy}"
        )
    save_for_server(source, config.part(ExportConfig, export_dir=str(folder), export_dtype=dtype))

    generation = generation_config(source, [])
    if generation.repetition_penalty not in (None, 1):  # servers apply it even to greedy decoding
        logger.info("The model's repetition penalty is left out, as it is in predict and eval.")
        generation.repetition_penalty = None
    generation.save_pretrained(folder)
    if not source.tokenizer.chat_template:
        logger.warning("The model has no chat template, so only /v1/completions will work.")
    with suppress(UsageError, ValueError):
        return Prepared(
            folder, dtype, ResponseReader(ChatRenderer(source.tokenizer, source.stops)).written_call or ""
        )
    return Prepared(folder, dtype)


def save_for_server(source: ModelSource, config: ExportConfig) -> None:
    (folder := Path(config.export_dir)).mkdir()
    if source.adapters or source.conversion or source.quantization:
        export.require_exportable(source, config)
        export.save_model(source, config, folder)
    else:
        _link(source, folder)


def _link(source: ModelSource, folder: Path) -> None:
    """Links to the weights, and writes the small files anew, because an older run's lack some settings."""
    assert source.base is not None
    weights = weight_files(source.base, source.options)
    source.config.save_pretrained(folder)
    save_tokenizer(source, folder)
    save_processor(source, folder)
    for file in (*weights, *weights[0].parent.glob("*.py")):
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file.absolute())
