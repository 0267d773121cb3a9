"""From the flat settings of `chat`, `predict` or `eval` to a checked `Request`."""

from collections.abc import Mapping
from typing import Any

from llmtune.config.data_options import ChatOptions, PairOptions
from llmtune.config.inference_options import CommandOptions, DecodingOptions, Request, SharedConfig
from llmtune.config.model_options import ModelOptions
from llmtune.config.parse import build, known_settings
from llmtune.config.rules import check_labels
from llmtune.config.values import convert
from llmtune.errors import UsageError

CHOICE_TASKS = ("mmlu", "ceval", "cmmlu")
OWN_TASKS = ("loss", "generation", "preference", *CHOICE_TASKS)

DECODING = set(DecodingOptions.model_fields)
TEMPLATE = {"template", "chat_template_kwargs", "template_date"}
SHAPING = {"system_prompt", "source_prefix", "max_source_length", "split_special_tokens"}
_PAIR_FLAGS = set(PairOptions.model_fields)
COLUMN_FLAGS = {name for name in ChatOptions.model_fields if name.endswith("_column")}
REWARD = {"reward_model", "reward_model_quantization_bit", "reward_model_device"}

_SWITCHES = {"bf16", "fp16", "use_cpu"}  # which training leaves to the Trainer
_LOADING = {*ModelOptions.model_fields, *_SWITCHES, "micro_batch_tokens", "packing", "device_map"}
_READING = {"dataset", "dataset_dir", "max_samples", "encoding", "skip_bad_rows", "preprocessing_num_workers"}
_ROWS = {*_READING, *COLUMN_FLAGS, *TEMPLATE, *SHAPING}
_ANSWERS = {*_ROWS, *DECODING, *REWARD, "reward_label"}
_EVAL = {"task", "compare", "output_file"}
_BENCHMARK = {*_EVAL, *TEMPLATE, "max_samples", "n_shot", "apply_chat_template"}

# What each takes besides the flags of loading.
_TAKES = {
    "chat": {*TEMPLATE, *SHAPING, *DECODING, "prompt"} - {"generation_batch_size"},
    "predict": {*_ANSWERS, *_PAIR_FLAGS, "output_file"},
    "loss": {*_EVAL, *_ROWS, "text_column", "train_on_prompt", "mask_history", "max_target_length"},
    "generation": {*_EVAL, *_ANSWERS, "answer_pattern"},
    "preference": {*_EVAL, *_ANSWERS, *_PAIR_FLAGS},
    **{task: {*_BENCHMARK, "dataset", "encoding", "subjects", "split"} for task in CHOICE_TASKS},
    "harness": {*_BENCHMARK, "include_path", "generation_batch_size"},
}
_NEEDS = {"rope_factor": "rope_scaling", **dict.fromkeys(REWARD - {"reward_model"}, "reward_model")}
SPELLINGS = {
    "batch_size": "generation_batch_size",
    "eval_dataset": "dataset",
    "limit": "max_samples",
    "max_eval_samples": "max_samples",
    "num_fewshot": "n_shot",
    "per_device_eval_batch_size": "generation_batch_size",
    "task_dir": "dataset",
    "tasks": "task",
}


def parse_request(command: str, settings: Mapping[str, Any]) -> Request:
    names = _LOADING.union(*_TAKES.values())
    given = known_settings(settings, {*names, *SPELLINGS})
    for other in sorted(given.keys() & SPELLINGS.keys()):
        if SPELLINGS[other] in given:
            raise UsageError(f"--{other} and --{SPELLINGS[other]} are one setting. Give only one.")
        given[SPELLINGS[other]] = given.pop(other)

    own = {name: given[name] for name in given.keys() & {*DECODING, *CommandOptions.model_fields}}
    shared = {name: value for name, value in given.items() if name not in own and name not in _SWITCHES}
    shared["trainer"] = {name: convert(name, given[name], bool) for name in given.keys() & _SWITCHES}
    shared["max_eval_samples"] = given.get("max_samples")  # the data is read as evaluation data
    request = build(Request, own | {"shared": build(SharedConfig, shared, _NEEDS), "given": set(given)}, {})

    use = _kind_of_task(request.task) if command == "eval" else command
    where = f"with --task {','.join(request.task)}" if command == "eval" else f"in `llmtune {command}`"
    request.takes = _LOADING | _TAKES[use]
    request.refuse(names - request.takes, where)
    if "apply_chat_template" in request.takes and not request.apply_chat_template:
        request.refuse(TEMPLATE, "without --apply_chat_template")
    if request.takes >= _READING and not request.shared.dataset:
        raise UsageError("--dataset is required.")
    if command == "predict" and not request.output_file:
        raise UsageError("--output_file is required.")
    check_labels(request.shared)
    return request


def _kind_of_task(tasks: list[str]) -> str:
    if not tasks:
        raise UsageError(f"--task is required: {', '.join(OWN_TASKS)}, or tasks of lm-evaluation-harness.")
    if (own := [task for task in tasks if task in OWN_TASKS]) and tasks[1:]:
        raise UsageError(f"--task {own[0]} cannot go with another. Run it by itself.")
    return own[0] if own else "harness"
