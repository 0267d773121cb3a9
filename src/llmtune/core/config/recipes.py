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

_OF_OTHER_MEDIA = "(video|audio)_.*"
# These say only how the other tool goes about its work. A notice says what llmtune does instead.
_HARMLESS = {
    "neat_packing|packing_strategy|padding_free|pad_to_multiple_of|eval_packing": (
        "packed examples never see each other, and the batch size counts examples"
    ),
    "use_(reentrant|unsloth)_gc|use_v1_kernels|low_cpu_mem_usage|activation_offloading|ignore_bias_buffers": (
        "llmtune chooses its own kernels and use of memory"
    ),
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
    "ray_.*|resources_per_worker": "it needs Ray. Launch with torchrun instead",
    ".*_parallel(_size)?|overlap_(grad_reduce|param_gather)|use_distributed_optimizer|.*_fusion|recompute_.*"
    "|moe_(grouped_gemm|token_dispatcher_type)": "it needs Megatron. Use --deepspeed zero3 instead",
    "fp8(_.*)?": "llmtune does not train in FP8. Use --bf16",
    "use_unsloth": "llmtune has its own fused layers. Remove it",
    "use_(badam|adam_mini|muon)|badam_.*": "transformers lacks that optimizer. Choose one with --optim",
    "use_(asft|eaft)_loss|(asft|eaft)_alpha": "llmtune lacks that loss. Remove it for the usual one",
    "mixture_of_depths": "llmtune does not rebuild a model's layers. Remove it",
    "image_do_pan_and_scan|crop_to_patches": "give the processor's own setting in --processor_kwargs",
    "export_quantization_.*": "only --gguf_type quantizes an export. Apply GPTQ to the export afterwards",
    "use_vllm|vllm_mode": "start `vllm serve`, and give --rollout_engine vllm with --vllm_server_url",
    "accelerate_config|num_processes": "give it to `accelerate launch -m llmtune`",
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
    given = _with_underscores(settings)
    for step in (
        _read_prediction,
        _read_pissa,
        _read_low_rank,
        _read_trl_data,
        _read_trl_switches,
    ):
        with refusals.collecting():
            step(given)
    return _without(given, _HARMLESS)


def for_inference(settings: Mapping[str, Any], writes_predictions: bool = False) -> Settings:
    """Takes a recipe for chat, predictions or an export, which repeats some settings of training."""
    given = _with_underscores(settings)
    if writes_predictions and (folder := given.pop("output_dir", None)):
        set_flag(given, "output_dir", "output_file", str(Path(folder, "generated_predictions.jsonl")))
    if (backend := given.pop("infer_backend", None)) not in (None, "huggingface"):
        raise UsageError(
            f"--infer_backend {backend} is not supported here. Use `llmtune serve --engine vllm`."
        )
    return _without(
        given, {_OF_TRAINING: "this command trains nothing", _OF_OTHER_MEDIA: _HARMLESS[_OF_OTHER_MEDIA]}
    )


def refuse_lacking(name: str, value: Any, refusals: Refusals) -> bool:
    """Tells whether the key is one of those that llmtune lacks, and refuses it unless it is off."""
    reason = _reason(name, _LACKING)
    if reason and str(value).lower() not in ("none", "false"):
        refusals.add(f"--{name} is not supported: {reason}.")
    return bool(reason)


def _with_underscores(settings: Mapping[str, Any]) -> Settings:
    given = {str(name).replace("-", "_"): value for name, value in settings.items()}
    return given if len(given) == len(settings) else dict(settings)  # `translate` names the repeated key


def _reason(name: str, reasons: Mapping[str, str]) -> str | None:
    return next((reason for pattern, reason in reasons.items() if re.fullmatch(pattern, name)), None)


def _without(given: Settings, reasons: Mapping[str, str]) -> Settings:
    for name in list(given):
        if (reason := _reason(name, reasons)) and given.pop(name) is not None:
            logger.info("--%s is not needed: %s.", name, reason)
    return given


def _take(given: Settings, name: str, annotation: Any, default: Any = None) -> Any:
    value = given.pop(name, None)
    return default if value is None else convert(name, value, annotation)


def set_flag(given: Settings, origin: str, name: str, value: Any) -> None:
    if given.get(name) is not None and str(given[name]).lower() != str(value).lower():
        raise UsageError(f"--{origin} and --{name} are one setting. Give only one.")
    logger.info("Reading --%s as --%s %s.", origin, name, value)
    given[name] = value


def _read_prediction(given: Settings) -> None:
    if given.get("do_predict") is True and not given.get("do_train"):
        del given["do_predict"]
        raise UsageError("This recipe only predicts. Give it to `llmtune predict`.")


def _read_pissa(given: Settings) -> None:
    steps = _take(given, "pissa_iter", int, _PISSA_STEPS)
    if _take(given, "pissa_init", bool):
        further = _take(given, "lora_config", JsonObject, {})
        set_flag(further, "pissa_init", "init_lora_weights", "pissa" if steps < 0 else f"pissa_niter_{steps}")
        given["lora_config"] = further
    elif steps != _PISSA_STEPS:
        raise UsageError("--pissa_iter has no effect without --pissa_init.")


def _read_low_rank(given: Settings) -> None:
    for kind, defaults in _LOW_RANK.items():
        own = {name: _take(given, f"{kind}_{name}", type(value), value) for name, value in defaults.items()}
        targets = _take(given, f"{kind}_target", Names, ["all"])
        if _take(given, switch := f"use_{kind}", bool):
            own["update_proj_gap"] = own.pop("update_interval")
            base = str(given.pop("optim", None) or "adamw_torch")
            variants = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "adamw_bnb_8bit": "adamw_8bit"}
            set_flag(given, switch, "optim", f"{kind}_{variants.get(base, base)}")
            set_flag(given, switch, "optim_args", ",".join(f"{name}={value}" for name, value in own.items()))
            # `all` is every linear layer but lm_head, and only the decoder's layers have a number.
            set_flag(
                given, switch, "optim_target_modules", [r".*\.\d+\..*"] if targets == ["all"] else targets
            )
        elif idle := [name for name in own if own[name] != defaults[name]] + ["target"] * (
            targets != ["all"]
        ):
            raise UsageError(f"--{kind}_{idle[0]} has no effect without --{switch}.")


def _read_trl_data(given: Settings) -> None:
    def spec(path: Any, subset: Any, split: Any) -> str:
        return f"{path}{f':{subset}' if subset else ''}{f'@{split}' if split else ''}"

    subset, train, test = (
        _take(given, f"dataset_{each}", str) for each in ("config", "train_split", "test_split")
    )
    if mixture := _take(given, "datasets", list[dict[str, Any]]):
        if others := {key for each in mixture for key in each} - {"path", "name", "split"}:
            raise UsageError(
                f"{min(others)} in --datasets is not supported. Each takes path, name and split."
            )
        set_flag(
            given,
            "datasets",
            "dataset",
            [spec(*map(each.get, ("path", "name", "split"))) for each in mixture],
        )
    if name := given.get("dataset_name"):
        given["dataset_name"] = spec(name, subset, train)
        evaluates = str(given.get("eval_strategy")).lower() in ("steps", "epoch")
        if evaluates and not (given.get("eval_dataset") or given.get("val_size")):
            set_flag(given, "dataset_test_split", "eval_dataset", spec(name, subset, test or "test"))
    elif subset or train or test:
        raise UsageError("--dataset_config and the splits need --dataset_name. Or write NAME:SUBSET@SPLIT.")


def _read_trl_switches(given: Settings) -> None:
    if (uses_peft := _take(given, "use_peft", bool)) is not None:
        set_flag(given, "use_peft", "finetuning_type", "lora" if uses_peft else "full")
    for name in ("assistant_only_loss", "completion_only_loss"):
        if _take(given, name, bool) is False:
            set_flag(given, name, "train_on_prompt", True)
    if kernel := _take(given, "attn_implementation", str):
        if kernel not in _ATTENTION and not _OTHER_ATTENTION.fullmatch(kernel):
            hint = did_you_mean(kernel, _ATTENTION) or f" Choose from: {', '.join(_ATTENTION)}."
            raise UsageError(f"--attn_implementation cannot be {kernel!r}.{hint}")
        set_flag(given, "attn_implementation", "flash_attn", _ATTENTION.get(kernel, "auto"))
