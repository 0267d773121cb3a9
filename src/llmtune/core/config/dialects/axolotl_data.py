"""Reads axolotl's lists of data sets, and the keys that say how their records become tokens."""

from collections import ChainMap
from pathlib import Path
from typing import Any

from llmtune.core.config.dialects.recipe import Choices, Recipe
from llmtune.core.config.recipes import Settings, data_spec
from llmtune.core.config.types import JsonObject, Names
from llmtune.core.config.values import convert

_ALPACA = "{{ instruction }}{% if input | default('') %}{{ '\\n\\n### Input:\\n' + input }}{% endif %}"
# The other types are Python functions with prompts of their own.
_TYPES: dict[str, Settings] = {
    "alpaca": {"template": "stanford_alpaca", "prompt_jinja": _ALPACA},
    "completion": {"stage": "pt"},
    "pretrain": {"stage": "pt"},
    "chat_template": {},
    "chat_template.default": {},
    "chat_template.argilla": {},
    "chat_template.argilla_chat": {},
    "bradley_terry.chat_template": {},
    "input_output": {},
}
# For each key of an entry, the values that llmtune reads without being told.
_RECOGNISED: dict[str, tuple[Any, ...]] = {
    "field": ("text",),
    "text_column": ("text",),
    "field_messages": ("messages",),
    "field_chosen": ("chosen",),
    "field_rejected": ("rejected",),
    "field_tools": ("tools",),
    "field_thinking": ("reasoning_content", "reasoning", "thinking"),
    "message_field_role": ("role", "from"),
    "message_field_content": ("content", "value", "text", "message"),
    "message_field_training": ("train", "training", "weight"),
    "message_field_training_detail": ("train_detail",),
    "role_of_system": (["system"],),
    "role_of_user": (["user"], ["human"], ["human", "user"]),
    "role_of_assistant": (["assistant"], ["gpt"], ["assistant", "gpt"], ["assistant", "gpt", "model"]),
    "role_of_tool": (["tool"],),
    "roles_to_train": (["assistant"], ["assistant", "gpt"]),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
    "chat_template": ("tokenizer_default",),
}
_COLUMNS = {
    "field": "text_column",
    "text_column": "text_column",
    "field_messages": "messages_column",
    "field_chosen": "chosen_column",
    "field_rejected": "rejected_column",
}
_LOADERS = ("json", "csv", "parquet", "arrow", "text")  # as a path, these read `data_files`
_NOT_NEEDED = ("ds_type", "template_thinking_key")  # the file's name and the template show these
_TOO_LONG: Choices = {
    "excess_length_strategy": {"drop": {"drop_long_records": True}, "truncate": {"drop_long_records": False}}
}


def read_data(recipe: Recipe) -> None:
    _read_template(recipe)
    formats = []
    for key, flag, split in (
        ("datasets", "dataset", None),
        ("pretraining_dataset", "dataset", None),
        ("test_datasets", "eval_dataset", "test"),
    ):
        if isinstance(recipe.keys.get(key), str):
            recipe.keys[key] = [{"path": recipe.keys[key]}]
        specs = []
        for entry in recipe.take(key, list[dict[str, Any]], []):
            entry = {name: value for name, value in entry.items() if value not in (None, False)}
            if key == "pretraining_dataset":
                entry.setdefault("type", "pretrain")
                recipe.imply(streaming=True)
            specs += _take_sources(recipe, key, entry, split)
            formats.append(_format_of(recipe, key, entry))
        recipe.imply(**{flag: specs or None})
    for flag in sorted(set[str]().union(*formats)):
        # A set that lacks a named column is read by its usual one.
        values = {str(flags.get(flag)) for flags in formats if flag in flags or flag not in _COLUMNS.values()}
        if len(values) > 1:
            recipe.refuse(
                "A mix of formats in --datasets", "a run has one prompt format and one set of columns"
            )
            break
    recipe.imply(**ChainMap(*formats))
    if recipe.stage == "pt":
        recipe.remove("train_on_prompt", "template", "pretrain_multipack_attn")
        if "stage" not in recipe.keys:
            recipe.refuse(
                "Keeping documents apart in --datasets",
                "llmtune joins them into rows, which its batch size counts. Add --stage pt to accept that",
            )
    else:
        recipe.imply(drop_long_records=recipe.stage != "rm")
        recipe.choose(_TOO_LONG)
    template = str(recipe.get("template"))
    _read_tokens(recipe, recipe.stage == "pt" or template == "stanford_alpaca" or "eos_token" in template)


def _take_sources(recipe: Recipe, key: str, entry: Settings, usual_split: str | None) -> list[str]:
    path, subset, split = str(entry.pop("path", "")), entry.pop("name", None), entry.pop("split", None)
    if not path:
        recipe.refuse(f"An entry without a path in --{key}", "name a file or a Hub data set")
    if Path(path, "dataset_dict.json").is_file() or not (path in _LOADERS or Path(path).exists()):
        return [data_spec(path, subset, split or usual_split)]
    if subset or split not in (None, "train"):
        recipe.refuse(f"A split or name for {path} in --{key}", "name the files, or use --max_samples")
    files = convert("data_files", entry.pop("data_files", []), Names)
    if Path(path).is_file() or Path(path, "state.json").is_file():
        return [path]
    if not files:  # datasets would tell the splits by the files' names, and llmtune would train on all
        recipe.refuse(f"{path} without data_files in --{key}", "list the files to read")
    return files or [path]


def _format_of(recipe: Recipe, key: str, entry: Settings) -> Settings:
    """Returns the flags that read an entry's records. Without a type, llmtune recognises them."""
    if str(kind := entry.pop("type", "chat_template")) not in _TYPES:
        recipe.refuse(
            f"type {kind} in --{key}",
            "llmtune lacks its prompt. Remove it to use the model's template, with --prompt_jinja if need be",
        )
    flags = dict(_TYPES.get(str(kind), {}))
    for nested, prefix in (("message_property_mappings", "message_field_"), ("roles", "role_of_")):
        if isinstance(entry.get(nested), dict):
            entry |= {f"{prefix}{name}": value for name, value in entry.pop(nested).items()}
    for name, value in entry.items():
        unordered = sorted(map(str, value)) if isinstance(value, list) else value
        if name in _NOT_NEEDED or unordered in _RECOGNISED.get(name, ()):
            continue
        if name in _COLUMNS:
            flags[_COLUMNS[name]] = value
        else:
            accepted = " or ".join(map(str, _RECOGNISED.get(name, ())))
            reason = (
                f"it can be {accepted}"
                if accepted
                else "write the records that it gives to a file, and name that"
            )
            recipe.refuse(f"{name} {value!r} in --{key}", reason)
    return flags


def _read_template(recipe: Recipe) -> None:
    name, text = recipe.take("chat_template", str), recipe.take("chat_template_jinja", str)
    if text and name in (None, "jinja"):
        recipe.imply(template=text)
    elif name not in (None, "tokenizer_default") and "template" not in recipe.keys:
        recipe.read_template("chat_template", name)


def _read_tokens(recipe: Recipe, ends_with_eos: bool) -> None:
    roles = recipe.take("special_tokens", JsonObject, {})
    added = convert("special_tokens", roles.pop("additional_special_tokens", None) or [], Names)
    recipe.imply(new_special_tokens=recipe.take("tokens", Names, []) + added or None)
    unused = {"pad_token", "unk_token"} if ends_with_eos else {"pad_token", "unk_token", "eos_token"}
    for role in sorted({role for role in roles if roles[role]} - unused):
        recipe.refuse(
            f"{role} in --special_tokens",
            "llmtune keeps the tokenizer's. Remove it if it is the same, or give --tokenizer_name_or_path",
        )
