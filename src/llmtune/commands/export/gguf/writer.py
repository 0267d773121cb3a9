"""Writes a GGUF export: it merges the run, converts and quantizes that, and checks the result."""

import copy
import logging
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from llmtune.commands.export import tokenizer_files
from llmtune.commands.export.gguf import agreement, modelfile
from llmtune.commands.export.gguf.adapting import adapt
from llmtune.commands.export.gguf.llama_cpp import LlamaCpp
from llmtune.commands.export.trained import Trained
from llmtune.core.config.command_options import ExportConfig
from llmtune.data.chat.templates import install_template
from llmtune.data.chat.tokenizing import encode
from llmtune.errors import UsageError
from llmtune.models.loading.spare import spare_weights
from llmtune.models.loading.vocabulary import generation_config

logger = logging.getLogger(__name__)

DEFAULT_TYPE = "q8_0"
_UNQUANTIZED = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def find_llama_cpp(config: ExportConfig) -> LlamaCpp:
    """Says what to install, if a program that the export needs is missing."""
    llama_cpp = LlamaCpp(config.llama_cpp_dir, config.cache_dir)
    llama_cpp.programs("llama-quantize", *(["llama-server"] if config.verify_gguf else []))
    return llama_cpp


def as_name(text: str) -> str:
    """Makes a name that suits a file, a Modelfile and Ollama."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60] or "model"


def save_gguf(
    trained: Trained,
    llama_cpp: LlamaCpp,
    folder: Path,
    name: str,
    merge: Callable[[Path, torch.dtype | None], dict[str, str]],
) -> dict[str, str]:
    """Returns a description. `merge` saves a transformers model in a folder, in a type or else as asked."""
    source, config = trained.source, trained.config
    if source.gives_scores:
        raise UsageError("A reward model cannot be exported as GGUF: llama.cpp would not give its scores.")
    if source.images:
        logger.warning(
            "The GGUF file has only the language model, and reads no images. A merged export does."
        )
    if not source.tokenizer.chat_template:
        install_template(source.tokenizer, "plain")
        logger.info("The model has no chat template, so the export simply continues the prompt's text.")
    chats, origin = agreement.sample_prompts(source, config) if config.verify_gguf else ([], "")
    for_ollama = modelfile.Modelfile(trained.renderer, source.config.get_text_config().model_type)
    kind = config.gguf_type or DEFAULT_TYPE
    file = folder / f"{name}-{kind}.gguf"

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        merged, unquantized = Path(scratch, name), Path(scratch, "whole.gguf")
        llama_cpp.choose_converter(_without_weights(trained, Path(scratch, "trial.d")))
        logger.info("Merging the model, and converting it to %s.", kind)
        merged.mkdir()
        summary = merge(merged, _UNQUANTIZED.get(kind))
        adapt(merged, trained.renderer, source.config, bool(spare_weights(source)))
        stored = next(key for key, dtype in _UNQUANTIZED.items() if str(dtype) == f"torch.{summary['type']}")
        llama_cpp.convert(merged, unquantized, "--outtype", stored)
        shutil.rmtree(merged)
        switches = _tokenizer_switches(source.tokenizer, for_ollama.adds_bos)
        llama_cpp.quantize(unquantized, file, kind, switches)

    summary["type"] = f"GGUF {kind}, {file.stat().st_size / 1e6:,.0f} MB, merged in {summary['type']}"
    summary["merging"] = summary.pop("difference")
    if config.verify_gguf:
        logger.info("Checking %s in llama-server.", file.name)
        summary |= agreement.verify(llama_cpp, file, trained, chats, origin)
    else:
        summary["agreement"] = "not checked, because of --verify_gguf false"
    text = for_ollama.text(file.name, generation_config(source, []), source.run.get("cutoff_len", 0))
    (folder / modelfile.FILE).write_text(text, encoding="utf-8")
    return summary | ({"Modelfile": " ".join(for_ollama.limits)} if for_ollama.limits else {})


def _without_weights(trained: Trained, folder: Path) -> Path:
    """Saves the rest of the model, to try the converter on."""
    source, config = trained.source, copy.deepcopy(trained.source.config)
    text = config.get_text_config()
    text.vocab_size = max(text.vocab_size, len(source.tokenizer))
    config.save_pretrained(folder)
    tokenizer_files.save_tokenizer(source, folder)
    adapt(folder, trained.renderer, config, has_draft_weights=False)
    return folder


def _tokenizer_switches(tokenizer: PreTrainedTokenizerBase, adds_bos: bool) -> dict[str, bool]:
    """By itself, llama.cpp may add a BOS that the template lacks, or a space after special tokens."""
    after_special = tokenizer.convert_ids_to_tokens(encode(tokenizer, f"{tokenizer.eos_token}a"))[1:]
    adds_space = "".join(after_special).startswith("\u2581")
    return {"add_bos_token": adds_bos, "add_eos_token": False, "add_space_prefix": adds_space}
