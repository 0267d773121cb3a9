"""Chooses the chat template and puts it on the tokenizer, which is saved with the run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from llmtune.config.data_options import ChatOptions
from llmtune.config.yaml_files import TEMPLATES
from llmtune.data.chat.rendering import is_option, prints_date
from llmtune.data.chat.tokenizing import opening_ids
from llmtune.data.formats.layouts import CHAT_COLUMNS, PROMPT_COLUMNS, RARE_PROMPT_COLUMNS
from llmtune.data.formats.messages import read_transcript
from llmtune.errors import UsageError, did_you_mean


def built_in_names() -> list[str]:
    return sorted(path.stem for path in TEMPLATES.glob("*.jinja"))


def built_in(name: str) -> str:
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def apply_template_options(
    tokenizer: PreTrainedTokenizerBase, options: ChatOptions, first_record: Mapping[str, Any] | None
) -> str:
    """Installs the template with its options, and returns a description of it."""
    template = install_template(tokenizer, options.template, first_record)
    set_template_defaults(tokenizer, options.chat_template_kwargs)
    if options.template_date and not prints_date(tokenizer):
        raise UsageError("--template_date has no effect: the template prints no date.")
    return template


def install_template(
    tokenizer: PreTrainedTokenizerBase, choice: str | None, first_record: Mapping[str, Any] | None = None
) -> str:
    """Installs a template and describes it. If `first_record` is not a chat, the default has no markup."""
    name, reason = (choice, "") if choice else _default(bool(tokenizer.chat_template), first_record or {})
    if name is None:
        return "the model's own"
    names = built_in_names()
    if name in names:
        # Servers add no special tokens to a rendered chat, so the template must write the model's BOS.
        opening = "".join(tokenizer.decode([token]) for token in opening_ids(tokenizer))
        tokenizer.chat_template = opening + built_in(name)
        return name + reason
    try:
        tokenizer.chat_template = Path(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        raise UsageError(
            f"--template {name} is neither a readable Jinja file nor one of: {', '.join(names)}."
            f"{did_you_mean(name, names)} Without the flag, the model's own template is used."
        ) from None
    return name


def set_template_defaults(tokenizer: PreTrainedTokenizerBase, values: Mapping[str, Any]) -> None:
    """Writes the values into the template, so that a server builds the trained prompts without options."""
    templates, opening = tokenizer.chat_template, ""
    for name, value in values.items():
        if not is_option(str(templates), name):
            raise UsageError(
                f"{name} in --chat_template_kwargs has no effect: it is no option of this template."
            )
        opening += (
            f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}{{{{- '' }}}}"
        )
    if isinstance(templates, dict):
        tokenizer.chat_template = {name: opening + text for name, text in templates.items()}
    else:
        tokenizer.chat_template = opening + templates


def _default(has_own: bool, record: Mapping[str, Any]) -> tuple[str | None, str]:
    has_prompt = any(name in record for name in (*CHAT_COLUMNS, *PROMPT_COLUMNS, *RARE_PROMPT_COLUMNS))
    texts = [value for name in ("prompt", "chosen") if isinstance(value := record.get(name), str)]
    if any(read_transcript(text, "chosen") for text in texts):
        record = {"messages": []}
    elif not has_prompt and isinstance(record.get("chosen"), str):
        return "plain", ", because the pairs are bare texts"
    if has_own:
        return None, ""
    lists = (
        value for name in ("prompt", "chosen", "input") if isinstance(value := record.get(name), list | dict)
    )
    is_chat = any(lists) or record.keys() & {
        *CHAT_COLUMNS,
        "instruction",
        "question",
        "system",
        "chosen_messages",
    }
    return "plain" if record and not is_chat else "default", ", because the model has none of its own"
