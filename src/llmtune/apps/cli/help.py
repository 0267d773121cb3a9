"""Writes each command's `--help` from the options' own descriptions."""

import textwrap

from pydantic.fields import FieldInfo

from llmtune.core.config.command_options import (
    AgreementOptions,
    CommandOptions,
    DecodingOptions,
    ExportOptions,
    GgufOptions,
    SelectionOptions,
    ServeOptions,
)
from llmtune.core.config.declaration import Methods, Options, Use
from llmtune.core.config.options import CommonOptions
from llmtune.stages.options import GROUPS
from llmtune.stages.registry import BUILT_IN, load_stage, options_of, stages_with
from llmtune.stages.settings import config_type

USES = {"chat": Use.CHAT, "predict": Use.PREDICT, "eval": Use.EVAL, "export": Use.EXPORT, "serve": Use.SERVE}
_USAGES = {
    "train": """\
usage: llmtune [SETTINGS.yaml] --stage STAGE --model_name_or_path MODEL --dataset DATA --output_dir DIR ...

Trains one stage. `llmtune --stage STAGE --help` shows only that stage's options. The other commands are:
  check     prepares the data and shows what would be trained, without loading weights
  sweep     trains a run for each choice of some settings, and names the best
  chat      talks with a model
  predict   completes or scores each record of a file, or makes training data
  eval      evaluates a model, or several side by side
  export    merges a run into a standalone model, or a GGUF file for llama.cpp and Ollama
  serve     gives a model an OpenAI-compatible URL
  runs      tabulates the runs in a folder
  ui        opens a web app for all of that
`llmtune COMMAND --help` shows the options of one of them.""",
    "check": """\
usage: llmtune check [SETTINGS.yaml] [the options of training] [--gpus GPUS] [--dump FILE] [--json] [--trial]

Prepares the data and shows what would be trained, without loading weights. It takes every option that
`llmtune --help` lists, and these:
  --dump FILE   Write each sequence's ids and labels as JSON Lines.
  --json        Print the findings as JSON.
  --gpus GPUS   Estimate memory and time for other GPUs than this machine's, such as 8xH100 or 2x48GB.
  --trial       Load the model, and measure the memory and time of the largest micro-batch.""",
    "sweep": """\
usage: llmtune sweep [SETTINGS.yaml] [the options of training] --vary NAME=VALUES ... --output_dir DIR

Trains a run for each choice of the varied settings, on the free GPUs, and ranks them by the held-out
--metric_for_best_model. It takes every option that `llmtune --help` lists, and these:
  --vary NAME=VALUES  Values with commas or as a JSON list, or a range such as 1e-5..1e-3. It may be repeated.
  --num_trials N      Number of trials, which Optuna chooses. Default: every combination, or 12 with a range.
  --prune false       Run poor trials to their end too.""",
    "chat": """\
usage: llmtune chat --model_name_or_path MODEL [--prompt TEXT] ...

Talks with a model in the terminal, or replies to one prompt.""",
    "predict": """\
usage: llmtune predict --model_name_or_path MODEL --dataset DATA --output_file FILE ...

Writes a JSON line for each record, with a language model's completion or a reward model's score. With
--keep, it writes data to train on. The same command continues a job that was stopped.""",
    "eval": """\
usage: llmtune eval --model_name_or_path MODEL --dataset DATA [--metric NAME] [--compare MODELS] [--json] ...

Evaluates a model, or several side by side, and writes an HTML page. --json prints the results as JSON.""",
    "export": """\
usage: llmtune export --model_name_or_path RUN --export_dir DIR [--gguf_type q4_k_m] ...

Merges a run into a standalone model or a GGUF file, and checks that against the run.""",
    "serve": """\
usage: llmtune serve --model_name_or_path RUN [--port N] [--engine NAME] ... [-- FLAGS OF THE ENGINE]

Starts transformers' server, vLLM or llama-server on a run or an export, with an OpenAI-compatible URL.""",
    "runs": """\
usage: llmtune runs [FOLDER ...] [--sort METRIC] [--json]

Tabulates the runs in the folders, at any depth, by the settings that differ and by their results. --sort
puts the best first, by a metric such as eval_loss.""",
    "ui": """\
usage: llmtune ui [FOLDER] [--port N]

Opens a web app on a folder of data and runs, by default the working folder. It listens on this machine only,
on port 7860 or else a free one, and prints a link with its token.""",
}
_SYNTAX = """\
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
_HARDWARE = "--bf16, --fp16 and --use_cpu choose the precision and the device, as in training."


def help_text(command: str = "train", stage: str | None = None) -> str:
    sections = [_USAGES[command], _SYNTAX]
    if command in ("runs", "ui"):
        return sections[0]
    if command in ("check", "sweep"):
        return "\n\n".join(sections)
    for heading, options in option_groups(command, stage).items():
        entries = (
            textwrap.fill(text, 110, initial_indent=f"  --{name:25} ", subsequent_indent=" " * 30)
            for name, text in options.items()
        )
        sections.append("\n".join([f"{heading}:", *entries]))
    if command != "export":
        sections.append(_TRAINER if command == "train" else _HARDWARE)
    return "\n\n".join(sections)


def option_groups(command: str, stage: str | None = None) -> dict[str, dict[str, str]]:
    """Returns the descriptions of the options that a command takes, under their headings."""
    if command == "train":
        return _training_groups(stage)
    groups: dict[str, dict[str, str]] = {}
    of_commands: list[type[Options]] = [
        ExportOptions,
        ServeOptions,
        GgufOptions,
        AgreementOptions,
        CommandOptions,
        SelectionOptions,
        DecodingOptions,
    ]
    for group in (*of_commands, *GROUPS):
        if names := [name for name, use in group.marked(Use).items() if use & USES[command]]:
            groups[str(group.__doc__)] = {name: _description(group.model_fields[name]) for name in names}
    return groups


def _training_groups(stage: str | None) -> dict[str, dict[str, str]]:
    groups = GROUPS
    if stage:
        of_stage = (BUILT_IN[stage].options,) if stage in BUILT_IN else options_of(load_stage(stage))
        groups = GROUPS if stage in BUILT_IN else config_type(of_stage).groups()
        taken: list[type[Options]] = [CommonOptions, *of_stage]
        groups = [group for group in groups if any(issubclass(options, group) for options in taken)]
    described: dict[str, dict[str, str]] = {}
    for group in groups:
        is_plug_in = stage and stage not in BUILT_IN
        heading = (group.__doc__ or "Options of the stage") if is_plug_in else _scoped_heading(group)
        described.setdefault(heading, {}).update(
            {name: _description(group.model_fields[name]) for name in group.declared_names()}
        )
    return described


def _scoped_heading(group: type[Options]) -> str:
    first = next(iter(group.model_fields))
    if methods := next((marker for marker in group.markers if isinstance(marker, Methods)), None):
        return f"{group.__doc__} (--finetuning_type {', '.join(methods.names)})"
    if len(stages := stages_with(first)) < len(BUILT_IN):
        return f"{group.__doc__} (--stage {', '.join(stages)})"
    return str(group.__doc__)


def _description(field: FieldInfo) -> str:
    text = field.description or ""
    if field.is_required():
        return f"{text} Required."
    if field.default is False or field.default in (None, [], {}):
        return text
    default = ",".join(map(str, field.default)) if isinstance(field.default, list) else str(field.default)
    default = default.lower() if field.default is True else default
    return f"{text} Default: {default}."
