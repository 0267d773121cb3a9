"""Runs an export from start to end. Each step reads the model layer by layer, and none holds all of it."""

import functools
import logging
import shlex
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from llmtune.commands.export import folder
from llmtune.commands.export.context import save_adapter, with_context
from llmtune.commands.export.gguf import modelfile, writer
from llmtune.commands.export.merge import save_merged
from llmtune.commands.export.outputs import OutputGap
from llmtune.commands.export.trained import Trained
from llmtune.commands.export.verification import loses_tuning, reloaded_outputs, require_close, require_tuning
from llmtune.core import console
from llmtune.core.config.command_options import ExportConfig
from llmtune.core.config.data_options import ChatConfig
from llmtune.core.config.model_options import LoaderConfig
from llmtune.core.file_names import RESULTS
from llmtune.data.chat.instructions import instructions_of
from llmtune.data.chat.preprocessing import open_preprocessor
from llmtune.data.chat.templates import install_template
from llmtune.errors import UsageError
from llmtune.models.families import quirks_of
from llmtune.models.loading.inheritance import columns_of
from llmtune.models.loading.lineage import Start
from llmtune.models.loading.locations import find_file
from llmtune.models.loading.opening import open_model
from llmtune.models.loading.source import ModelSource
from llmtune.models.loading.vocabulary import saved_stops
from llmtune.models.placement import check_device
from llmtune.models.value_head import find_value_head
from llmtune.runs.report.card import Card, as_text, published_base
from llmtune.runs.store import logs
from llmtune.runs.store.outcome import evaluations_of
from llmtune.runs.store.upload import Upload

logger = logging.getLogger(__name__)

_OF_ONE_MACHINE = {"output_dir", "cache_dir", "logging_dir"}


def run(config: ExportConfig) -> Path:
    target = Path(config.export_dir).resolve()
    folder.refuse_to_replace(target, config.overwrite_export_dir)
    source, save = prepare(config)
    if source.origin and Path(source.origin.name).is_relative_to(target):
        raise UsageError("--export_dir would replace the model that is exported. Choose another.")
    upload = Upload(target, config, config.hub_token) if config.push_to_hub else None
    with folder.staged(target) as staged:
        summary = save(staged)
        quirks_of(source.config).finish_export(staged, source.tokenizer, config)
        _write_card(source, config, summary, staged)
        revision = (source.origin and source.origin.revision) or source.run.get("model_revision")
        files = folder.write_record(
            staged,
            summary.get("difference") or summary["agreement"],
            revision,
            columns_of(source),
            source.images.bounds if source.images else {},
        )
    console.show_summary(summary)
    console.say(f"Saved in {shlex.quote(config.export_dir)}.")
    if upload:
        console.say(f"Uploaded to {upload.send([target / name for name in files])}")
    elif not source.gives_scores:
        serve = ["llmtune", "serve", "--model_name_or_path", config.export_dir]
        console.say(f"To serve it:\n  {shlex.join(serve)}", "bold")
        if config.is_gguf:
            name, file = _name(config), str(Path(config.export_dir, modelfile.FILE))
            console.say(
                f"To run it in Ollama:\n  {shlex.join(['ollama', 'create', name, '-f', file])}\n  ollama run "
                f"{name}",
                "bold",
            )
    return target


def prepare(config: ExportConfig) -> tuple[ModelSource, Callable[[Path], dict[str, str]]]:
    """Refuses what it can without weights. The function saves the export in a folder, and describes it."""
    if not isinstance(config.model_name_or_path, str):
        raise UsageError("An export takes the name of a run or a model, not a model in memory.")
    llama_cpp = writer.find_llama_cpp(config) if config.is_gguf else None
    check_device("export_device", config.export_device)
    source = open_model(config.part(LoaderConfig), causal=False)
    if config.context:
        source = with_context(Trained(source, config), config.context)
    require_exportable(source, config)
    if config.template:
        _use_template(source, config.template)
    elif source.is_reward_model and not source.tokenizer.chat_template:
        install_template(source.tokenizer, "plain")  # as it is read when it gives scores
    if config.export_format == "peft":
        return source, functools.partial(save_adapter, Trained(source, config))
    merge = functools.partial(save_model, source, config)
    if not llama_cpp:
        return source, merge
    return source, lambda staged: writer.save_gguf(
        Trained(source, config), llama_cpp, staged, _name(config), merge
    )


def _use_template(source: ModelSource, template: str) -> None:
    chat = ChatConfig.model_validate({"template": template, **instructions_of(source.tokenizer)})
    end = open_preprocessor(source.tokenizer, source.stops, chat).renderer.end_id
    source.generation.eos_token_id = saved_stops(source, [end])


def require_exportable(source: ModelSource, config: ExportConfig) -> None:
    Start(merged=source.adapters).refuse_to_merge(into_quantized=False)
    if config.merge_into and not source.quantization:
        raise UsageError("--merge_into has no effect: the run did not quantize its base.")
    if config.quantization_bit and not source.adapters:
        raise UsageError(
            "--quantization_bit says what an adapter was trained on. Only --gguf_type quantizes an export."
        )
    if source.is_reward_model:
        find_value_head(source)


def save_model(
    source: ModelSource, config: ExportConfig, staged: Path, dtype: torch.dtype | None = None
) -> dict[str, str]:
    """Saves and verifies a transformers model, and returns a description of it."""
    may_widen = not dtype and config.export_dtype == "auto" and not config.is_gguf
    into_original = config.merge_into == "original"
    trained = Trained(replace(source, quantization=None) if into_original else source, config)
    dtype = dtype or (
        trained.stored_dtype if config.export_dtype == "auto" else getattr(torch, config.export_dtype)
    )
    with tempfile.TemporaryDirectory(dir=staged) as scratch:
        is_slow = trained.source.quantization and trained.placement.device.type == "cpu"
        trained = replace(trained, export_dtype=dtype, spool=Path(scratch) if is_slow else None)
        if not (expected := trained.outputs("the run")).isfinite().all():
            raise UsageError(
                f"{config.model_name_or_path} is ruined, and is not exported: its outputs are not finite."
            )
        as_quantized = Trained(source, config).outputs("the quantized run") if into_original else None
        has_base = source.adapters and not source.is_classifier  # whose head may be in the adapter
        untuned = trained.outputs("its base", tuned=False) if has_base else None
        save_merged(trained, dtype, staged)
    reloaded = reloaded_outputs(staged, trained)
    allowed = require_close(difference := OutputGap.between(expected, reloaded), dtype)
    if (
        may_widen
        and dtype != torch.float32
        and untuned is not None
        and loses_tuning(expected, reloaded, untuned)
    ):
        logger.info("Rounding to 16 bits would lose much of so small a tuning, so the export is in float32.")
        for path in staged.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        return save_model(source, config, staged, torch.float32)
    keeps_tuning = untuned is None or require_tuning(expected, reloaded, untuned)

    summary = {
        "model": config.model_name_or_path,
        **source.summary(),
        "type": str(dtype).removeprefix("torch."),
    }
    if source.is_quantized:
        summary["weights"] = (
            f"trained {summary['weights']}; merged into the {config.merge_into or 'dequantized'} ones"
        )
    what = "scores" if source.gives_scores else "log-probabilities"
    summary["difference"] = f"{difference}, between the reloaded export's {what} and the run's"
    if as_quantized is not None:
        summary["difference"] += " on the original weights"
    verdict = "That is fine:" if keeps_tuning else "That is too much beside so small a tuning, although"
    summary["difference"] += f"\n{verdict} rounding explains up to {allowed:.2g}."
    if as_quantized is not None:
        summary["difference"] += (
            f"\n{OutputGap.between(as_quantized, reloaded)}, on the quantized ones. "
            "That is expected: it is what quantizing changed."
        )
    return summary


def _write_card(source: ModelSource, config: ExportConfig, summary: dict[str, str], staged: Path) -> None:
    assert source.origin is not None and source.location is not None
    base = " at ".join(filter(None, (source.origin.name, source.origin.revision)))
    evaluations = evaluations_of(Path(source.location.name)) if source.run else {}
    results = find_file(source.location, RESULTS, config)
    sections = {
        **{f"Evaluation of the run: {name}": evaluation.lines() for name, evaluation in evaluations.items()},
        "Results of training": as_text(logs.read_results(results) if results else {}),
        "Export": {"base": base, **summary},
        "Data and settings": {
            name: str(value) for name, value in source.run.items() if name not in _OF_ONE_MACHINE
        },
    }
    card = Card(
        name=Path(config.export_dir).resolve().name,
        source=source,
        run=source.run,
        base=published_base(source),
        is_export=True,
        is_adapter=config.export_format == "peft",
        is_nested=bool(source.images),
        quantization=source.quantization if config.export_format == "peft" else None,
        gguf=next((file.name for file in staged.glob("*.gguf")), None),
        gives_scores=source.gives_scores,
        has_bias=Trained(source, config).has_bias,
        settings=[source.run, dict(config), {"base": source.origin.name}],
    )
    card.write(staged, sections)


def _name(config: ExportConfig) -> str:
    """Names a GGUF model after its run."""
    return writer.as_name(Path(config.model_name_or_path).resolve().name)
