"""Saves the tokenizer with all that other tools look for, some of which transformers no longer writes."""

import copy
import json
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from llmtune.commands.export.outputs import sample_ids
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.responses import ResponseReader
from llmtune.errors import UsageError
from llmtune.models.loading.locations import (
    Location,
    find_file,
    from_pretrained,
    locate,
    read_json,
    run_settings,
)
from llmtune.models.loading.source import ModelSource

CONFIG, SENTENCEPIECE = "tokenizer_config.json", "tokenizer.model"
_ADDED_TOKEN = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


def save_tokenizer(source: ModelSource, folder: Path) -> None:
    """The folder must have the model's config.json, by which transformers chooses the tokenizer's class."""
    tokenizer, locations = source.tokenizer, list(ancestors(source))
    tokenizer.save_pretrained(folder)
    # Converters read the added tokens here, and `transformers serve` reads how to parse tool calls.
    added = tokenizer.added_tokens_decoder.items()
    further = {
        "added_tokens_decoder": {
            key: {name: getattr(token, name) for name in _ADDED_TOKEN} for key, token in added
        }
    }
    if template := not source.gives_scores and _response_template(source):
        further["response_template"] = template
    saved = update_config(folder, further)

    files = (find_file(at, SENTENCEPIECE, source.options) for at in locations)
    if not (folder / SENTENCEPIECE).exists() and (
        file := next((path for path in files if path and _has_same_pieces(path, tokenizer)), None)
    ):
        shutil.copyfile(file, folder / SENTENCEPIECE)
    names = (read_json(at, CONFIG, source.options).get("tokenizer_class") for at in reversed(locations))
    if tokenizer.is_fast and (published := next(filter(None, names), None)) not in (
        None,
        saved["tokenizer_class"],
    ):
        update_config(folder, {"tokenizer_class": published})
        if not _reloads_alike(source, folder):
            update_config(folder, saved)


def update_config(folder: Path, changes: dict[str, Any]) -> dict[str, Any]:
    config = json.loads((folder / CONFIG).read_bytes()) | changes
    (folder / CONFIG).write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    return config


def _response_template(source: ModelSource) -> Any:
    with suppress(UsageError):  # from a template that cannot be rendered
        if source.tokenizer.chat_template:
            # The renderer gets a copy, because it may add an end token.
            return ResponseReader(ChatRenderer(copy.deepcopy(source.tokenizer), source.stops)).template
    return None


def ancestors(source: ModelSource) -> Iterator[Location]:
    """Yields the places that the tokenizer may have come from, newest first, as far as they still exist."""
    options, at, seen = source.options, source.base, set()
    yield from (adapter.at for adapter in reversed(source.adapters))
    named = options.tokenizer_name_or_path or source.run.get("tokenizer_name_or_path")
    with suppress(UsageError):
        at = locate(named, None, options) if isinstance(named, str) else at
        while at and at not in seen:
            seen.add(at)
            yield at
            run = run_settings(at, options)
            earlier = run.get("tokenizer_name_or_path") or run.get("model_name_or_path")
            revision = None if "tokenizer_name_or_path" in run else run.get("model_revision")
            at = locate(earlier, revision, options) if earlier else None


def _has_same_pieces(file: Path, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Some models keep another kind of file under this name, and a run may have had another tokenizer."""
    try:
        model = SentencePieceProcessor(model_file=str(file))
    except (RuntimeError, OSError):
        return False
    ids = [token for token in range(model.vocab_size()) if token not in tokenizer.added_tokens_decoder]
    return bool(model.id_to_piece(ids) == tokenizer.convert_ids_to_tokens(ids))


def _reloads_alike(source: ModelSource, folder: Path) -> bool:
    try:
        found = from_pretrained(
            AutoTokenizer.from_pretrained, "tokenizer", Location(str(folder)), source.options
        )
    except UsageError:
        return False
    return found.is_fast and _behaviour(found) == _behaviour(source.tokenizer)


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    parts = json.loads(tokenizer.backend_tokenizer.to_str())
    steps = [parts[name] for name in ("normalizer", "pre_tokenizer", "decoder")]
    return [steps, tokenizer.get_vocab(), tokenizer.special_tokens_map, sample_ids(tokenizer)]
