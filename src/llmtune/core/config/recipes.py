"""Reads the keys of LLaMA-Factory's and trl's recipes that are more than another name for a flag."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llmtune.core.config.types import JsonObject, Names
from llmtune.core.config.values import convert
from llmtune.errors import Refusals, UsageError, did_you_mean

logger = logging.getLogger(__name__)

Settings = dict[str, Any]

OWN_KERNELS = "llmtune chooses its own kernels and use of memory"
_OF_OTHER_MEDIA = "(video|audio)_.*"
# These say only how the other tool goes about its work. A notice says what llmtune does instead.
_HARMLESS = {
    "neat_packing|packing_strategy|padding_free|pad_to_multiple_of|eval_packing": (
        "packed examples never see each other, and the batch size counts examples"
    ),
    "use_(reentrant|unsloth)_gc|use_v1_kernels|low_cpu_mem_usage|ignore_bias_buffers": OWN_KERNELS,
    "fsdp_transformer_layer_cls_to_wrap": "FSDP wraps each decoder layer",
    "(galore|apollo)_layerwise": "the update waits for the whole gradient, which takes more memory",
    "pissa_convert": "the run keeps the base that PiSSA has rewritten, and loads with it",
    "tokenized_path": "--dataset is tokenized into --cache_dir",
    "(torch_)?dtype": "the weights' type follows --bf16 and --fp16",
    "eos_token|pad_token": "completions end as the chat template ends them",
    _OF_OTHER_MEDIA: "a record with video or audio is refused",
    "lora_task_type": "it follows --stage",
    "precompute_ref_log_probs|precompute_ref_batch_size": "the reference model scores each step as it comes",
    "log_completions|num_completions_to_print": "samples are always in rollouts.jsonl and the report",
}
_OF_TRAINING = (
    "stage|finetuning_type|do_predict|predict_with_generate|overwrite_(cache|output_dir)|report_to"
    "|ddp_timeout|dataloader_num_workers"
)
# These ask for something that llmtune lacks, unless they are off.
_LACKING = {
    "use_kt|kt_.*": "it needs KTransformers. For a model that does not fit, use --deepspeed zero3-offload",
    "use_ray|ray_.*|resources_per_worker": "it needs Ray. Use --num_processes instead",
    "(context|(ulysses_)?sequence)_parallel(_size)?": "split contexts with --sequence_parallel_size",
    ".*_parallel(_size)?|overlap_(grad_reduce|param_gather)|use_distributed_optimizer|.*_fusion|recompute_.*"
    "|moe_(grouped_gemm|token_dispatcher_type)": "it needs Megatron. Use --deepspeed zero3 instead",
    "fp8(_.*)?": "llmtune does not train in FP8. Use --bf16",
    "use_unsloth": "llmtune has its own fused layers. Remove it",
    "use_(badam|adam_mini|muon)|badam_.*": "transformers lacks that optimizer. Choose one with --optim",
    "use_(asft|eaft)_loss|(asft|eaft)_alpha": "llmtune lacks that loss. Remove it for the usual one",
    "mixture_of_depths": "llmtune does not rebuild a model's layers. Remove it",
    "image_do_pan_and_scan|crop_to_patches": "give the processor's own setting in --processor_kwargs",
    "export_quantization_.*": "only --gguf_type quantizes an export. Apply GPTQ to the export afterwards",
    "accelerate_config": "give it to `accelerate launch -m llmtune`",
    "ms_hub_token": "set MODELSCOPE_API_TOKEN instead",
    "env": "set those variables in the shell",
}
# LLaMA-Factory's keys of each optimizer, with their defaults, under their names in --optim_args.
_LOW_RANK = {
    "galore": {"rank": 16, "update_interval": 200, "scale": 2.0, "proj_type": "std"},
    "apollo": {
        **{"rank": 16, "update_interval": 200, "scale": 32.0, "proj_type": "std"},
        **{"proj": "random", "scale_type": "channel"},
    },
}
_ATTENTION = {"flash_attention_2": "fa2", "sdpa": "sdpa", "eager": "disabled"}
# For these, llmtune takes the best kernel that is installed.
_OTHER_ATTENTION = re.compile(r"auto|flash_attention_\d|flex_attention|[\w.-]+/\S+")
_PISSA_STEPS = 16


def for_training(settings: Mapping[str, Any], refusals: Refusals) -> Settings:
    flags = _with_underscores(settings)
    for step in (
        _read_prediction,
        _read_pissa,
        _read_low_rank,
        _read_trl_data,
        _read_trl_switches,
        _read_trl_vllm,
    ):
        with refusals.collecting():
            step(flags)
    return without(flags, _HARMLESS)


def for_inference(settings: Mapping[str, Any], writes_predictions: bool = False) -> Settings:
    """Takes a recipe for chat, predictions or an export, which repeats some settings of training."""
    flags = _with_underscores(settings)
    if tool := flags.get("recipe_format"):
        raise UsageError(
            f"This is a training recipe of {tool}. Give its run as --model_name_or_path instead."
        )
    if writes_predictions and (folder := flags.pop("output_dir", None)):
        set_flag(flags, "output_dir", "output_file", str(Path(folder, "generated_predictions.jsonl")))
    if (backend := flags.pop("infer_backend", None)) not in (None, "huggingface"):
        raise UsageError(
            f"--infer_backend {backend} is not supported here. Use `llmtune serve --engine vllm`."
        )
    return without(
        flags, {_OF_TRAINING: "this command trains nothing", _OF_OTHER_MEDIA: _HARMLESS[_OF_OTHER_MEDIA]}
    )


def refuse_lacking(name: str, value: Any, refusals: Refusals) -> bool:
    """Tells whether the key is one of those that llmtune lacks, and refuses it unless it is off."""
    reason = reason_for(name, _LACKING)
    if reason and str(value).lower() not in ("none", "false"):
        refusals.add(f"--{name} is not supported: {reason}.")
    return bool(reason)


def _with_underscores(settings: Mapping[str, Any]) -> Settings:
    flags = {str(name).replace("-", "_"): value for name, value in settings.items()}
    return flags if len(flags) == len(settings) else dict(settings)  # `translate` names the repeated key


def reason_for(name: str, reasons: Mapping[str, str]) -> str | None:
    return next((reason for pattern, reason in reasons.items() if re.fullmatch(pattern, name)), None)


def without(flags: Settings, reasons: Mapping[str, str]) -> Settings:
    for name in list(flags):
        if (reason := reason_for(name, reasons)) and flags.pop(name) is not None:
            logger.info("--%s is not needed: %s.", name, reason)
    return flags


def _take(flags: Settings, name: str, annotation: Any, default: Any = None) -> Any:
    value = flags.pop(name, None)
    return default if value is None else convert(name, value, annotation)


def set_flag(flags: Settings, origin: str, name: str, value: Any) -> None:
    if flags.get(name) is not None and str(flags[name]).lower() != str(value).lower():
        raise UsageError(f"--{origin} and --{name} are one setting. Give only one.")
    logger.info("Reading --%s as --%s %s.", origin, name, value)
    flags[name] = value


def _read_prediction(flags: Settings) -> None:
    if flags.get("do_predict") is True and not flags.get("do_train"):
        del flags["do_predict"]
        raise UsageError("This recipe only predicts. Give it to `llmtune predict`.")


def _read_pissa(flags: Settings) -> None:
    steps = _take(flags, "pissa_iter", int, _PISSA_STEPS)
    if _take(flags, "pissa_init", bool):
        further = _take(flags, "lora_config", JsonObject, {})
        set_flag(further, "pissa_init", "init_lora_weights", "pissa" if steps < 0 else f"pissa_niter_{steps}")
        flags["lora_config"] = further
    elif steps != _PISSA_STEPS:
        raise UsageError("--pissa_iter has no effect without --pissa_init.")


def _read_low_rank(flags: Settings) -> None:
    for kind, defaults in _LOW_RANK.items():
        optim_args = {
            name: _take(flags, f"{kind}_{name}", type(value), value) for name, value in defaults.items()
        }
        targets = _take(flags, f"{kind}_target", Names, ["all"])
        if _take(flags, switch := f"use_{kind}", bool):
            optim_args["update_proj_gap"] = optim_args.pop("update_interval")
            base = str(flags.pop("optim", None) or "adamw_torch")
            variants = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "adamw_bnb_8bit": "adamw_8bit"}
            set_flag(flags, switch, "optim", f"{kind}_{variants.get(base, base)}")
            pairs = (f"{name}={value}" for name, value in optim_args.items())
            set_flag(flags, switch, "optim_args", ",".join(pairs))
            # `all` is every linear layer but lm_head, and only the decoder's layers have a number.
            set_flag(
                flags, switch, "optim_target_modules", [r".*\.\d+\..*"] if targets == ["all"] else targets
            )
        elif idle := [name for name in defaults if optim_args[name] != defaults[name]]:
            raise UsageError(f"--{kind}_{idle[0]} has no effect without --{switch}.")
        elif targets != ["all"]:
            raise UsageError(f"--{kind}_target has no effect without --{switch}.")


def data_spec(path: Any, subset: Any, split: Any) -> str:
    return f"{path}{f':{subset}' if subset else ''}{f'@{split}' if split else ''}"


def _read_trl_data(flags: Settings) -> None:
    subset, train, test = (
        _take(flags, f"dataset_{suffix}", str) for suffix in ("config", "train_split", "test_split")
    )
    if mixture := _take(flags, "datasets", list[dict[str, Any]]):
        if others := {key for entry in mixture for key in entry} - {"path", "name", "split"}:
            raise UsageError(
                f"{min(others)} in --datasets is not supported. Each takes path, name and split."
            )
        specs = [data_spec(*map(entry.get, ("path", "name", "split"))) for entry in mixture]
        set_flag(flags, "datasets", "dataset", specs)
    if name := flags.get("dataset_name"):
        flags["dataset_name"] = data_spec(name, subset, train)
        evaluates = str(flags.get("eval_strategy")).lower() in ("steps", "epoch")
        if evaluates and not (flags.get("eval_dataset") or flags.get("val_size")):
            set_flag(flags, "dataset_test_split", "eval_dataset", data_spec(name, subset, test or "test"))
    elif subset or train or test:
        raise UsageError("--dataset_config and the splits need --dataset_name. Or write NAME:SUBSET@SPLIT.")


def _read_trl_vllm(flags: Settings) -> None:
    mode, share = _take(flags, "vllm_mode", str), _take(flags, "vllm_gpu_memory_utilization", float)
    if _take(flags, "use_vllm", bool):
        set_flag(flags, "use_vllm", "rollout_engine", "vllm")
        if mode == "server" and not (flags.get("vllm_server_url") or flags.get("vllm_gpus")):
            raise UsageError("--vllm_mode server needs --vllm_gpus, or your own server's --vllm_server_url.")
    if share:
        further = _take(flags, "vllm_config", JsonObject, {})
        set_flag(further, "vllm_gpu_memory_utilization", "gpu_memory_utilization", share)
        flags["vllm_config"] = further


def _read_trl_switches(flags: Settings) -> None:
    if (uses_peft := _take(flags, "use_peft", bool)) is not None:
        set_flag(flags, "use_peft", "finetuning_type", "lora" if uses_peft else "full")
    for name in ("assistant_only_loss", "completion_only_loss"):
        if _take(flags, name, bool) is False:
            set_flag(flags, name, "train_on_prompt", True)
    if kernel := _take(flags, "attn_implementation", str):
        if kernel not in _ATTENTION and not _OTHER_ATTENTION.fullmatch(kernel):
            hint = did_you_mean(kernel, _ATTENTION) or f" Choose from: {', '.join(_ATTENTION)}."
            raise UsageError(f"--attn_implementation cannot be {kernel!r}.{hint}")
        set_flag(flags, "attn_implementation", "flash_attn", _ATTENTION.get(kernel, "auto"))
