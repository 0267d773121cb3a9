"""Builds the `TrainingArguments`, with llmtune's defaults under the user's flags."""

import copy
import functools
import importlib.util
from typing import Any

import torch
from transformers import TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from llmtune.core import compat
from llmtune.core.config.options import Config
from llmtune.core.config.trainer_flags import CHECKPOINTING, examples_per_process
from llmtune.data.splits import eval_set_names
from llmtune.distributed.precision import Precision, runs_on_cpu
from llmtune.errors import UsageError, did_you_mean, first_line
from llmtune.models.kernels.fusing import Compiler
from llmtune.runs.store.outcome import is_greater_better
from llmtune.training.stage import Stage

_EVALUATIONS = 20  # under early stopping, for which one in each of a few epochs would be too few
# llmtune acts on these itself.
_COMPILING = ("torch_compile", "torch_compile_backend", "torch_compile_mode")
_HANDLED = {"auto_find_batch_size", "enable_jit_checkpoint", "use_liger_kernel", *_COMPILING, *CHECKPOINTING}
_NEED_EVAL_DATA = (
    "do_eval",
    "eval_on_start",
    "eval_steps",
    "load_best_model_at_end",
    "metric_for_best_model",
)
# Where a tracker is not named after its module. Any one of them will do.
_TRACKER_MODULES = {
    "azure_ml": ["azureml"],
    "flyte": ["flytekit"],
    "kubeflow": [],
    "tensorboard": ["tensorboard", "tensorboardX"],
}


def resolve_flags(config: Config, stage: type[Stage], precision: Precision) -> dict[str, Any]:
    """Returns the flags of `TrainingArguments` for this run, as they are saved with it."""
    flags = stage.defaults(config) | config.trainer
    flags |= {"bf16": precision.compute == torch.bfloat16, "fp16": precision.compute == torch.float16}
    if config.early_stopping_steps:
        flags.setdefault("metric_for_best_model", stage.evaluated(config)[0])
        has_many_epochs = flags.get("num_train_epochs", 0) >= _EVALUATIONS and flags.get("max_steps", 0) < 1
        if not (has_many_epochs or flags.keys() & {"eval_strategy", "eval_steps", "save_steps"}):
            flags["eval_steps"] = 1 / _EVALUATIONS
    _resolve_evaluation(flags, eval_set_names(config.for_data()), stage.evaluated(config))
    _check_trackers(flags.get("report_to", []))
    if flags.get("activation_checkpointing_kwargs"):
        flags.setdefault("activation_checkpointing", True)
    return flags


def build_arguments(config: Config, flags: dict[str, Any], dry: bool) -> TrainingArguments:
    """Builds the arguments. Under a launcher, this also joins the process group, unless it is `dry`."""
    left_out = _HANDLED | {"deepspeed", "fsdp", "fsdp_config"} if dry else _HANDLED
    passed = copy.deepcopy({name: value for name, value in flags.items() if name not in left_out})
    # The loop takes a whole step at once, so that packing and sharing reach across all of it.
    passed |= {"per_device_train_batch_size": examples_per_process(flags), "gradient_accumulation_steps": 1}
    passed |= {"output_dir": config.output_dir, "use_cpu": runs_on_cpu(config.for_hardware())}
    try:
        # Each new best model is saved, so transformers' rule that saves must match evaluations is not needed.
        args = TrainingArguments(**passed | {"load_best_model_at_end": False})
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from None
    args.load_best_model_at_end = flags.get("load_best_model_at_end", False)
    unset_hf_deepspeed_config()  # the loader says which models are sharded
    compat.use_one_gpu(args)
    return args


def choose_compiler(flags: dict[str, Any]) -> Compiler | None:
    """Returns what compiles a layer. Compiling the whole model would be repeated for each length."""
    is_on, backend, mode = map(flags.get, _COMPILING)
    if not (is_on or backend or mode):
        return None
    compiler = functools.cache(
        functools.partial(torch.compile, backend=backend or "inductor", mode=mode, dynamic=True)
    )
    try:
        compiler(torch.nn.Identity.forward)
    except RuntimeError as error:
        raise UsageError(
            f"--torch_compile_backend or --torch_compile_mode is wrong: {first_line(error)}"
        ) from None
    return compiler


def metric_prefix(set_name: str) -> str:
    return f"eval_{set_name}" if set_name else "eval"


def _resolve_evaluation(flags: dict[str, Any], set_names: list[str], metric_names: tuple[str, ...]) -> None:
    if flags.get("save_strategy") == "best":
        flags.setdefault("metric_for_best_model", metric_names[0])
    if not set_names:
        requests = {
            "save_strategy best": flags.get("save_strategy") == "best",
            **{name: flags.get(name) for name in _NEED_EVAL_DATA},
            "eval_strategy": flags.get("eval_strategy", "no") != "no",
        }
        if flag := next(filter(requests.get, requests), None):
            raise UsageError(f"--{flag} needs data to evaluate on. Add --val_size or --eval_dataset.")
        return
    if flags.get("do_eval") is False:
        raise UsageError("--do_eval false would leave the evaluation data unused. Remove one of them.")

    picks_best = flags.get("load_best_model_at_end")
    by_steps = "eval_steps" in flags or (picks_best and "save_steps" in flags)
    flags.setdefault("eval_strategy", "steps" if by_steps else "epoch")
    if "eval_steps" in flags and flags["eval_strategy"] != "steps":
        raise UsageError(f"--eval_steps has no effect with --eval_strategy {flags['eval_strategy']}.")
    if picks_best:  # only a model that was saved when it was evaluated can be the best
        flags.setdefault("save_strategy", flags["eval_strategy"])
        if "no" in (flags["save_strategy"], flags["eval_strategy"]):
            raise UsageError("--load_best_model_at_end needs a --save_strategy and an --eval_strategy.")
        if by_steps and flags["eval_strategy"] == "steps":
            flags.setdefault("save_steps", flags.setdefault("eval_steps", flags.get("save_steps")))

    follows_metric = flags.get("lr_scheduler_type") in ("reduce_lr_on_plateau", "greedy")
    if picks_best or follows_metric or "metric_for_best_model" in flags:
        metric = flags.get("metric_for_best_model", metric_names[0]).removeprefix("eval_")
        metric = f"{metric_prefix(set_names[0])}_{metric}" if metric in metric_names else f"eval_{metric}"
        choices = [f"{metric_prefix(name)}_{known}" for name in set_names for known in metric_names]
        if metric not in choices:
            raise UsageError(f"--metric_for_best_model must be one of: {', '.join(choices)}.")
        flags["metric_for_best_model"] = metric
        flags.setdefault("greater_is_better", is_greater_better(metric))


def _check_trackers(names: list[str]) -> None:
    if names in (["none"], ["all"]):
        return
    for name in names:
        if name not in INTEGRATION_TO_CALLBACK:
            hint = did_you_mean(name, INTEGRATION_TO_CALLBACK)
            raise UsageError(f"--report_to {name} is not one of: {', '.join(INTEGRATION_TO_CALLBACK)}.{hint}")
        modules = _TRACKER_MODULES.get(name, [name])
        if modules and not any(map(importlib.util.find_spec, modules)):
            raise UsageError(f"--report_to {name} needs its package: pip install {modules[0]}")
