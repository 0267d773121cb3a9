"""Resolves the settings that a run saves, so that they run again from any directory."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llmtune.core.config.data_options import DataConfig
from llmtune.core.config.declaration import Saved
from llmtune.core.config.options import Config
from llmtune.core.config.trainer_flags import NEVER_SAVED
from llmtune.core.config.tuning_options import LoraOptions, VisionOptions
from llmtune.data import modelscope
from llmtune.data.chat.templates import built_in_names
from llmtune.data.readers.sources import SAMPLED, data_folder, is_in_data_folder
from llmtune.models.loading.expert_bits import quantizes_experts, uses_4_bits
from llmtune.models.loading.source import ModelSource
from llmtune.runs.store import parents


def resolved_settings(
    config: Config, source: ModelSource, chosen: Mapping[str, Any], is_new_adapter: bool
) -> dict[str, Any]:
    """Returns the settings to save, with those that the run has `chosen`, and without objects in memory."""
    settings, data = config.in_effect() | dict(chosen), config.for_data()
    # A user's options may be of any type, and None need not be their default.
    added = config.model_dump(mode="json", include=config.added_names())

    if not is_new_adapter:
        settings = {name: value for name, value in settings.items() if name not in LoraOptions.model_fields}
    elif "lora_alpha" in settings:
        settings["lora_alpha"] = config.alpha
    if source.images:
        settings |= source.images.bounds | {"freeze_vision_tower": config.freeze_vision_tower}
    else:
        settings = {name: value for name, value in settings.items() if name not in VisionOptions.model_fields}
    if source.quantization:
        settings |= source.quantization.settings()
    if uses_4_bits(source.options, source.quantization):
        settings["quantize_experts"] = quantizes_experts(source.options)
    parts = [*(adapter.at for adapter in source.adapters), source.origin]
    named = (at for at in parts if at and source.in_memory is None and at.name == config.model_name_or_path)
    settings["model_revision"] = next((at.revision for at in named), config.model_revision)
    if modelscope.is_chosen(config.hub):
        is_named = source.in_memory is None and not Path(config.model_name_or_path).exists()
        settings |= {
            "hub": "modelscope",
            "model_revision": (config.model_revision or modelscope.BRANCH) if is_named else None,
        }
    settings["ptuning_checkpoint"] = _lasting(config.ptuning_checkpoint)
    settings["adapter_name_or_path"] = [_lasting(name) for name in config.adapter_name_or_path]

    for name in ("model_name_or_path", "tokenizer_name_or_path", "template", "ref_model", "teacher_model"):
        if name != "template" or config.template not in built_in_names():
            settings[name] = _lasting(settings.get(name))
    if isinstance(deepspeed := settings.get("deepspeed"), str):
        settings["deepspeed"] = _lasting(deepspeed) if Path(deepspeed).is_file() else deepspeed
    settings["reward_model"] = one_or_all([_lasting(name) for name in config.reward_model])
    for name in ("stage", "environment", "pref_loss"):
        settings[name] = _lasting_function(settings.get(name))
    for name in ("reward_function", "metric", "tools"):
        functions = [_lasting_function(spec) for spec in getattr(config, name)]
        settings[name] = one_or_all(functions) if all(functions) else None
    settings["dataset_dir"] = data_folder(data)
    for name in ("output_dir", "cache_dir", "logging_dir", "dataset_dir"):
        settings[name] = settings[name] and str(Path(settings[name]).resolve())
    training = [_lasting_data(spec, data) for spec in config.dataset]
    evaluation = {name: _lasting_data(spec, data) for name, spec in config.eval_dataset.items()}
    settings["dataset"] = training if all(training) else None
    settings["eval_dataset"] = evaluation if all(evaluation.values()) else None
    settings |= parents.originals(settings)
    left_out = {*NEVER_SAVED, "num_train_epochs"} if config.streaming else set(NEVER_SAVED)
    for name, marker in config.marked(Saved).items():
        if marker is Saved.NEVER or name not in config.model_fields_set:
            left_out.add(name)
    saved = {name: value for name, value in settings.items() if value not in (None, [], {})} | added
    return {name: value for name, value in saved.items() if name not in left_out}


def has_objects(config: Config) -> bool:
    """Tells whether a setting is an object in memory, which the saved settings cannot name."""
    sources = [
        config.model_name_or_path,
        config.tokenizer_name_or_path or "",
        *config.dataset,
        *config.eval_dataset.values(),
    ]
    values = [*config.reward_function, *config.metric, *config.tools, *config.in_effect().values()]
    is_class = ":" in config.stage and not config.stage.rpartition(":")[0].endswith(".py")
    return is_class or any(map(callable, values)) or not all(isinstance(source, str) for source in sources)


def one_or_all(values: list[Any]) -> Any:
    return values if len(values) > 1 else next(iter(values), None)


def _lasting_function(spec: Any) -> str | None:
    if not isinstance(spec, str):
        return None
    file, _, name = spec.rpartition(":")
    return f"{_lasting(file)}:{name}" if file else name


def _lasting_data(spec: Any, config: DataConfig) -> str | None:
    if isinstance(spec, str) and is_in_data_folder(spec, config):
        return spec
    if isinstance(spec, str) and (sampled := SAMPLED.fullmatch(spec)):
        return f"{_lasting_data(sampled['source'], config)}#{sampled['count']}"
    return str(Path(spec).absolute()) if isinstance(spec, str) and glob.has_magic(spec) else _lasting(spec)


def _lasting(spec: Any) -> str | None:
    if not isinstance(spec, str):
        return None
    return str(Path(spec).resolve()) if os.path.exists(spec) else spec  # noqa: PTH110 (it may be long text)
