"""Turns the flat settings of `chat`, `predict` or `eval` into a checked `Request`."""

from collections.abc import Mapping
from typing import Any

from llmtune.core.config import recipes
from llmtune.core.config.command_options import Request, SharedConfig
from llmtune.core.config.data_options import COLUMN_SUFFIXES, ChatOptions
from llmtune.core.config.declaration import Use
from llmtune.core.config.options import Config
from llmtune.core.config.parse import build, known_settings
from llmtune.core.config.rules import check_metrics, check_records
from llmtune.core.config.types import Names
from llmtune.core.config.values import convert
from llmtune.errors import UsageError

CHOICE_TASKS = ("mmlu", "ceval", "cmmlu")
_TASKS = {"loss": Use.LOSS, "generation": Use.GENERATION, "preference": Use.PREFERENCE}
_TASKS |= dict.fromkeys(CHOICE_TASKS, Use.CHOICE)
BUILT_IN_TASKS = tuple(_TASKS)
_COMMANDS = {"chat": Use.CHAT, "load": Use.CHAT, "predict": Use.PREDICT}
_GENERATIONS_TO_COMPARE = 8

TEMPLATE = {"template", "chat_template_kwargs", "template_date"}
COLUMN_FLAGS = {name for name in ChatOptions.model_fields if name.endswith(COLUMN_SUFFIXES)}
SWITCHES = ("bf16", "fp16", "use_cpu")  # in training, these are flags of `TrainingArguments`
INFERENCE_ALIASES = {
    "batch_size": "generation_batch_size",
    "eval_dataset": "dataset",
    "limit": "max_samples",
    "max_eval_samples": "max_samples",
    "metrics": "metric",
    "num_fewshot": "n_shot",
    "per_device_eval_batch_size": "generation_batch_size",
    "task_dir": "dataset",
    "tasks": "task",
}


def parse_request(command: str, settings: Mapping[str, Any]) -> Request:
    names = options_for(Use.INFERENCE)
    settings = recipes.for_inference(settings, command == "predict")
    flags = known_settings(settings, {*names, *INFERENCE_ALIASES})
    for other in sorted(flags.keys() & INFERENCE_ALIASES.keys()):
        if INFERENCE_ALIASES[other] in flags:
            raise UsageError(f"--{other} and --{INFERENCE_ALIASES[other]} are one setting. Give only one.")
        flags[INFERENCE_ALIASES[other]] = flags.pop(other)

    tasks = convert("task", flags.get("task", []), Names)
    use = _use_of_tasks(tasks) if command == "eval" else _COMMANDS[command]
    fields = {name: value for name, value in flags.items() if name in Request.model_fields}
    shared = {name: value for name, value in flags.items() if name not in (*fields, *SWITCHES)}
    shared["trainer"] = {name: convert(name, flags[name], bool) for name in SWITCHES if name in flags}
    fields |= {"shared": build(SharedConfig, shared), "flags_set": set(flags), "takes": options_for(use)}
    request = build(Request, fields)

    where = f"with --task {','.join(tasks)}" if tasks and command == "eval" else f"in `llmtune {command}`"
    request.refuse(names - request.takes | ({"prompt", "image"} if command == "load" else set()), where)
    if use in Use.BENCHMARK and not request.apply_chat_template:
        request.refuse(TEMPLATE, "without --apply_chat_template")
    if use in Use.RECORDS and not request.shared.dataset:
        others = "" if tasks or command != "eval" else " A benchmark, such as --task mmlu, needs none."
        raise UsageError(f"--dataset is required.{others}")
    check_metrics(request.shared, has_default=Use.GENERATION in use)
    check_records(request.shared)
    if request.shared.rollout_engine == "vllm":
        request.refuse(["generation_batch_size", "device_map"], "with --rollout_engine vllm")
    else:
        request.refuse(["vllm_tensor_parallel_size", "vllm_config"], "without --rollout_engine vllm")
    return _with_selection(request)


def _with_selection(request: Request) -> Request:
    has_minimum, compares = request.min_reward is not None, request.keep in ("best", "pairs")
    if (compares or has_minimum) and not (request.shared.reward_model or request.shared.reward_function):
        flag = f"--keep {request.keep}" if compares else "--min_reward"
        raise UsageError(f"{flag} needs --reward_model or --reward_function.")
    if compares and "num_generations" not in request.flags_set:
        request = request.replace(num_generations=_GENERATIONS_TO_COMPARE)
    if request.keep == "pairs" and request.num_generations < 2:
        raise UsageError("--keep pairs needs --num_generations 2 or more.")
    return request.replace(keep="all") if has_minimum and not request.keep else request


def options_for(use: Use) -> set[str]:
    marked = Config.marked(Use) | Request.marked(Use)
    return {*SWITCHES, *(name for name, uses in marked.items() if uses & use)}


def _use_of_tasks(tasks: list[str]) -> Use:
    if not tasks:
        return Use.GENERATION | Use.PREFERENCE  # the model decides
    if (built_in := [task for task in tasks if task in _TASKS]) and len(tasks) > 1:
        raise UsageError(f"--task {built_in[0]} cannot go with another. Run it by itself.")
    return _TASKS[built_in[0]] if built_in else Use.HARNESS
