"""Chooses the chat template and puts it on the tokenizer, which is saved with the run."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from llmtune.core.config.data_options import ChatOptions
from llmtune.core.config.yaml_files import TEMPLATES
from llmtune.data.chat.applying import is_option, prints_date
from llmtune.data.chat.switches import ENABLE_THINKING, as_default, find_switch
from llmtune.data.chat.tokenizing import opening_ids
from llmtune.data.formats.layouts import CHAT_COLUMNS, PROMPT_COLUMNS, RARE_PROMPT_COLUMNS
from llmtune.data.formats.messages import read_transcript
from llmtune.errors import UsageError, did_you_mean

logger = logging.getLogger(__name__)

# LLaMA-Factory names a template after one of these makers or families, with a version or a variant behind it.
_FAMILY = re.compile(
    "(aeva|baichuan|bailing|breeze|chatglm|chatml|codegeex|cohere|cpm|dbrx|deepseek(r|coder)?|dots|ernie"
    "|exaone|falcon|gemma|glmz?|gpt|granite|hunyuan|hy|index|intern|keye|kimi|lfm|llama|llava|mimo|minicpm"
    "|minimax|ministral|mistral|mllama|moonlight|moss|olmo|openchat|opencoder|paligemma|phi|pixtral|qwen"
    r"|sailor|seed|smollm|solar|starchat|telechat|video|xuanyuan|yi|youtu|yuan)([\d_-][\w.]*)?"
)
_SAMPLE = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Bye"},
]


def built_in_names() -> list[str]:
    return sorted(path.stem for path in TEMPLATES.glob("*.jinja"))


def built_in(name: str) -> str:
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def apply_template_options(
    tokenizer: PreTrainedTokenizerBase, options: ChatOptions, first_record: Mapping[str, Any] | None
) -> str:
    """Installs the template with its options, and returns a description of it."""
    template = install_template(tokenizer, options.template, first_record)
    implied = {ENABLE_THINKING: False} if (options.template or "").endswith("_nothink") else {}
    values, source = implied | options.chat_template_kwargs, str(tokenizer.chat_template)
    if ENABLE_THINKING in values and not is_option(source, ENABLE_THINKING):
        if switch := find_switch(source, lambda options: _sample(tokenizer, **options)):
            values = switch.translated(values)
        elif not values.pop(ENABLE_THINKING) and _always_thinks(tokenizer):
            raise UsageError(
                "This model's template always opens its reasoning, and cannot be told not to think."
            )
        else:
            logger.info("The template has no switch for thinking, and needs none.")
    set_template_defaults(tokenizer, values)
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
    if "{{" in name:
        tokenizer.chat_template = name
        return "the Jinja text of --template"
    names = built_in_names()
    if name in names:
        # Servers add no special tokens to a rendered chat, so the template must write the model's BOS.
        opening = "".join(tokenizer.decode([token]) for token in opening_ids(tokenizer))
        original, tokenizer.chat_template = _sample(tokenizer), opening + built_in(name)
        if choice not in (None, "plain") and original and original != (new := _sample(tokenizer)):
            logger.warning(
                "--template %s differs from the model's own template. Leave it out to keep that one."
                "\n  its own: %r\n  %7s: %r",
                name,
                original,
                name,
                new,
            )
        return name + reason
    if _FAMILY.fullmatch(name) and not name.endswith(".jinja") and not Path(name).is_file():
        if not tokenizer.chat_template:
            raise UsageError(
                f"--template {name} stands for a model's own template, and this model has none. Give its "
                "chat "
                f"model as --tokenizer_name_or_path, a Jinja file, or one of: {', '.join(names)}."
            )
        return f"the model's own, for {name}"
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
        opening += as_default(name, value)
    if isinstance(templates, dict):
        tokenizer.chat_template = {name: opening + text for name, text in templates.items()}
    else:
        tokenizer.chat_template = opening + templates


def _sample(tokenizer: PreTrainedTokenizerBase, **options: Any) -> str:
    """Renders a short chat. The text is empty if there is no template, or if that refuses the chat."""
    try:
        return str(
            tokenizer.apply_chat_template(_SAMPLE, add_generation_prompt=True, tokenize=False, **options)
        )
    except Exception:  # a template is a program, and can fail in any way
        return ""


def _always_thinks(tokenizer: PreTrainedTokenizerBase) -> bool:
    opening = _sample(tokenizer).rpartition(_SAMPLE[-1]["content"])[2]
    is_open = "<think>" in opening and "</think>" not in opening
    return is_open or is_option(str(tokenizer.chat_template), "reasoning_effort")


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
