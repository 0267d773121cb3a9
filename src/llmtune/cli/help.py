"""The text of `llmtune --help`, made from the options' own descriptions."""

import textwrap

from pydantic.fields import FieldInfo

from llmtune.config.export_options import ExportOptions
from llmtune.config.inference_options import CommandOptions, DecodingOptions
from llmtune.config.options import GROUPS
from llmtune.config.types import Options

_USAGE = """\
usage: llmtune [SETTINGS.yaml] --stage STAGE --model_name_or_path MODEL --dataset DATA --output_dir DIR ...
       llmtune check [the same arguments] [--dump FILE] [--json] [--trial]
       llmtune chat --model_name_or_path RUN [--prompt TEXT]
       llmtune predict --model_name_or_path RUN --dataset DATA --output_file FILE
       llmtune eval --model_name_or_path RUN --task TASK [--dataset DATA] [--compare MODEL] [--json]
       llmtune export --model_name_or_path RUN --export_dir DIR

The first form trains. `check` prepares the data and shows what would be trained, without loading weights:
--dump writes each sequence's ids and labels as JSON Lines, --json prints the findings as JSON, and --trial
measures the largest row on the real model. `chat` talks with a model, `predict` answers or scores each row of
a file, and `eval` measures a model, or two side by side. `export` merges a run into a standalone model.

A settings file has the flags as its keys, and flags override it. Dashes and underscores are alike, a flag
alone means true, and the value null restores a default."""

_TRAINER = """\
Training:
  The flags of transformers.TrainingArguments, such as --learning_rate, --num_train_epochs, --max_steps,
  --per_device_train_batch_size, --gradient_accumulation_steps, --warmup_steps, --bf16, --fp16,
  --activation_checkpointing, --eval_steps, --eval_on_start, --load_best_model_at_end, --save_steps,
  --resume_from_checkpoint, --auto_find_batch_size, --use_liger_kernel, --report_to and --seed. One that would
  have no effect is refused. Under a launcher, --deepspeed takes a JSON file or a preset: zero1, zero2, zero3,
  zero2-offload or zero3-offload."""


def help_text() -> str:
    sections = [_USAGE]
    for heading, options in option_groups().items():
        entries = (
            textwrap.fill(text, 110, initial_indent=f"  --{name:25} ", subsequent_indent=" " * 30)
            for name, text in options.items()
        )
        sections.append("\n".join([f"{heading}:", *entries]))
    return "\n\n".join([*sections, _TRAINER])


def option_groups() -> dict[str, dict[str, str]]:
    """Under each heading, what each option does."""
    groups: list[type[Options]] = [*GROUPS, CommandOptions, DecodingOptions, ExportOptions]
    return {
        _heading(group): {name: _description(field) for name, field in group.model_fields.items()}
        for group in groups
    }


def _heading(group: type[Options]) -> str:
    switch = f", or --{group.also_with}" if group.also_with else ""
    scope = f" (--{group.only_with[0]} {', '.join(group.only_with[1])}{switch})" if group.only_with else ""
    return f"{group.__doc__}{scope}"


def _description(field: FieldInfo) -> str:
    text = field.description or ""
    if field.is_required():
        return f"{text} Required."
    if field.default is False or field.default in (None, [], {}):
        return text
    default = ",".join(field.default) if isinstance(field.default, list) else str(field.default).lower()
    return f"{text} Default: {default}."
