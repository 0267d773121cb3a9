"""Refuses training settings that have no effect, or contradict each other."""

import logging
import os
import re

from llmtune.core.config.declaration import Methods
from llmtune.core.config.options import Config
from llmtune.core.config.stage_options import DistillOptions, GenerationOptions, RolloutOptions, VllmOptions
from llmtune.core.config.values import refuse_idle
from llmtune.errors import Refusals, UsageError

logger = logging.getLogger(__name__)

_OF_LOADING = (
    "model_revision",
    "adapter_name_or_path",
    "ptuning_checkpoint",
    "rope_scaling",
    "quantization_bit",
)


def check_rules(config: Config) -> None:
    _refuse_contradictions(config)
    check_metrics(config, has_default=config.predict_with_generate)
    if config.streaming:
        _refuse_for_streaming(config)
    if config.sequence_parallel_size > 1:
        _refuse_for_split_sequences(config)
    if config.samples and config.per_device_train_batch_tokens:
        raise UsageError(
            "--per_device_train_batch_tokens cannot count completions that are yet to be sampled."
        )
    if config.samples and config.max_target_length:
        raise UsageError(
            f"--max_target_length has no effect with --stage {config.stage}. Use --max_new_tokens."
        )
    if config.stage_has(RolloutOptions):
        _refuse_for_rollouts(config)


def check_records(config: Config) -> None:
    if config.train_on_prompt and config.mask_history:
        raise UsageError("--train_on_prompt and --mask_history exclude each other. Give one.")
    for role in ("prompt", "response"):
        if getattr(config, f"{role}_column") and getattr(config, f"{role}_jinja"):
            raise UsageError(f"--{role}_column and --{role}_jinja exclude each other. Give one.")


def check_metrics(config: Config, has_default: bool) -> None:
    """With `has_default`, the references choose a metric unless `--metric` does."""
    named = {function for function in (*config.metric, *config.reward_function) if isinstance(function, str)}
    if "judge" in named and not (config.judge_url and config.judge_model):
        raise UsageError("The metric judge needs --judge_url and --judge_model.")
    for name in ("judge_url", "judge_model", "judge_criteria"):
        if getattr(config, name) and "judge" not in named:
            raise UsageError(f"--{name} has no effect without judge in --metric or --reward_function.")
    if config.answer_pattern and not (
        named & {"label", "math", "text"} or (has_default and not config.metric)
    ):
        raise UsageError(
            "--answer_pattern has no effect without --predict_with_generate, or label, math or text in "
            "--metric or --reward_function."
        )


def check_options(config: Config, refusals: Refusals) -> None:
    """Finds the options that have no effect."""
    methods = config.marked(Methods)
    for name in sorted(config.model_fields_set & config.stage_option_names()):
        if name in GenerationOptions.model_fields and not config.generates:
            switch = "--distill_on samples" if config.stage_has(DistillOptions) else "--predict_with_generate"
            refusals.add(f"--{name} has no effect with --stage {config.stage}. Remove it, or add {switch}.")
        elif name in methods and getattr(config, name) and config.finetuning_type not in methods[name].names:
            refusals.add(
                f"--{name} has no effect with --finetuning_type {config.finetuning_type}. "
                f"Remove it, or use --finetuning_type {' or '.join(methods[name].names)}."
            )
    for name in (*_OF_LOADING, "train_from_scratch", "device_map", "create_new_adapter"):
        if getattr(config, name) and not isinstance(config.model_name_or_path, str):
            refusals.add(f"--{name} has no effect on a model in memory.")
    trackers = set(config.trainer.get("report_to", []))
    if config.wandb_tags and not {"wandb", "all"} & trackers:
        refusals.add("--wandb_tags has no effect without --report_to wandb.")
    if config.logging_dir and not {"tensorboard", "all"} & trackers:
        logger.info("Nothing is written to --logging_dir without --report_to tensorboard.")


def _refuse_contradictions(config: Config) -> None:
    if config.train_from_scratch and config.finetuning_type != "full":
        raise UsageError(
            "--train_from_scratch needs --finetuning_type full: LoRA would freeze random weights."
        )
    if config.val_size > 1 and not float(config.val_size).is_integer():
        raise UsageError(f"--val_size must be a fraction below 1 or a whole number, not {config.val_size}.")
    if config.pure_bf16 and (config.trainer.get("fp16") or config.trainer.get("bf16") is False):
        raise UsageError("--pure_bf16 cannot go with --fp16 or --bf16 false.")
    check_records(config)
    if (weights := config.interleave_probs) and (
        len(weights) != len(config.dataset) or config.mix_strategy == "concat"
    ):
        raise UsageError(
            "--interleave_probs needs a weight for each --dataset, and no --mix_strategy concat."
        )
    if config.interleave_by == "tokens" and config.mix_strategy == "concat":
        raise UsageError("--interleave_by tokens has no effect with --mix_strategy concat.")
    if config.interleave_by == "tokens" and config.samples:
        raise UsageError("--interleave_by tokens cannot count completions that the run has yet to sample.")
    if config.metric and not config.predict_with_generate:
        raise UsageError("--metric has no effect with --predict_with_generate false.")
    for name in ("metric", "predict_with_generate", "early_stopping_steps", "eval_jackknife"):
        if getattr(config, name) and not (config.val_size or config.eval_dataset):
            raise UsageError(f"--{name} needs data to evaluate on. Add --val_size or --eval_dataset.")
    for name in ("eval_strategy", "save_strategy"):
        if config.early_stopping_steps and config.trainer.get(name) == "no":
            raise UsageError(f"--early_stopping_steps cannot go with --{name} no. Remove one of them.")
    if config.shift_attn and not config.packing:
        raise UsageError("--shift_attn needs packing. Remove --packing false.")
    if config.activation_offloading and (
        config.finetuning_type == "prefix" or config.trainer.get("activation_checkpointing") is False
    ):
        raise UsageError("--activation_offloading needs activation checkpointing, which this run rules out.")
    if config.tiled_mlp and config.finetuning_type == "hypernet":
        raise UsageError("--tiled_mlp cannot go with a hypernetwork, which gives each token its own weights.")
    if config.finetuning_type == "prefix" and config.trainer.get("activation_checkpointing"):
        raise UsageError(
            "--activation_checkpointing cannot go with --finetuning_type prefix: it would drop the prefix."
        )


def _refuse_for_streaming(config: Config) -> None:
    flags = config.trainer
    if flags.get("max_steps", -1) < 0 or "num_train_epochs" in flags:
        raise UsageError("--streaming cannot count epochs. Give --max_steps, and no --num_train_epochs.")
    if 0 < config.val_size < 1:
        raise UsageError("--streaming cannot take a fraction of the data. Give --val_size a number.")
    if flags.get("train_sampling_strategy") == "group_by_length":
        raise UsageError("--train_sampling_strategy group_by_length has no effect with --streaming.")
    if config.deduplicate:
        raise UsageError(
            "--deduplicate must read all the data before training, so it cannot go with --streaming."
        )
    if config.mix_strategy == "interleave_under":
        raise UsageError("--streaming repeats a set that ends. Use --mix_strategy interleave_over.")
    if config.mix_strategy == "concat":
        raise UsageError("--mix_strategy concat has no effect with --streaming.")
    for name in ("dataloader_num_workers", "ignore_data_skip", "preprocessing_num_workers"):
        if flags.get(name) or getattr(config, name, None):
            raise UsageError(f"--{name} has no effect with --streaming.")


def _refuse_for_split_sequences(config: Config) -> None:
    unfit = {
        "--packing false": not config.packing,
        "--shift_attn": config.shift_attn,
        f"--finetuning_type {config.finetuning_type}": config.finetuning_type in ("prefix", "hypernet"),
        "--device_map": config.device_map,
        "--auto_find_batch_size": config.trainer.get("auto_find_batch_size"),
    }
    if flag := next(filter(unfit.get, unfit), None):
        raise UsageError(f"{flag} cannot go with --sequence_parallel_size.")


def _refuse_for_vllm(config: Config) -> None:
    flags = {name for name in config.model_fields_set if getattr(config, name, None)} - {"rollout_engine"}
    if config.rollout_engine != "vllm":
        refuse_idle(flags & VllmOptions.model_fields.keys(), "without --rollout_engine vllm")
        return
    if config.vllm_server_url:
        refuse_idle(
            flags & {"vllm_gpus", "vllm_tensor_parallel_size", "vllm_config"}, "with --vllm_server_url"
        )
    elif config.device_map:
        raise UsageError("--device_map takes all the GPUs, so it needs a --vllm_server_url on others.")
    if config.overlap_rollouts and config.vllm_shares_gpus:
        raise UsageError("--overlap_rollouts needs --vllm_gpus: on shared GPUs, vLLM sleeps during a step.")
    for url in config.vllm_server_url:
        if not re.match(r"https?://[^/]", url):
            raise UsageError(f"--vllm_server_url must start with http:// or https://, unlike {url}.")
    if config.finetuning_type in ("prefix", "hypernet"):
        raise UsageError(
            f"--rollout_engine vllm cannot go with --finetuning_type {config.finetuning_type}, which does "
            "not merge into the weights."
        )
    idle = config.model_fields_set & {"generation_batch_size", "ds3_gather_for_generation"}
    refuse_idle(idle, "with --rollout_engine vllm")
    if config.overlap_rollouts and (config.tools or config.environment):
        raise UsageError("--overlap_rollouts cannot go with --tools or --environment.")


def _refuse_for_rollouts(config: Config) -> None:
    _refuse_for_vllm(config)
    if not (config.tools or config.environment):
        refuse_idle(
            config.model_fields_set & {"max_turns", "tool_timeout"}, "without --tools or --environment"
        )
    noise = {
        "--lora_dropout": config.lora_dropout,
        "--disable_dropout false": not config.disable_dropout,
        "--shift_attn": config.shift_attn,
        "--neftune_noise_alpha": config.trainer.get("neftune_noise_alpha"),
    }
    for flag, is_on in noise.items():
        if is_on:
            raise UsageError(
                f"{flag} cannot go with --stage {config.stage}: completions must be scored as they were "
                "sampled."
            )


def check_engine(config: Config) -> None:
    """Refuses what an engine cannot honour. `--deepspeed` must have been read by now."""
    flags = config.trainer
    engines = [name for name in ("deepspeed", "fsdp") if flags.get(name)]
    zero3 = flags.get("deepspeed", {}).get("zero_optimization", {}).get("stage") == 3
    if len(spreads := engines + (["device_map"] if config.device_map else [])) > 1:
        raise UsageError(f"--{spreads[0]} and --{spreads[1]} exclude each other. Give one.")
    if config.device_map and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("--device_map spreads one process over the GPUs. Run it without a launcher.")
    sizes = flags.keys() & {"per_device_train_batch_size", "gradient_accumulation_steps"}  # or DeepSpeed's
    if config.per_device_train_batch_tokens and sizes:
        raise UsageError(f"--per_device_train_batch_tokens and --{min(sizes)} exclude each other. Give one.")
    if flags.get("fsdp_config") and not flags.get("fsdp"):
        raise UsageError("--fsdp_config has no effect without --fsdp.")
    if "ds3_gather_for_generation" in config.model_fields_set and not (zero3 or flags.get("fsdp")):
        raise UsageError("--ds3_gather_for_generation has no effect without ZeRO-3 or FSDP.")
    for name in (
        "quantization_bit",
        "reward_model_quantization_bit",
        "ref_model_quantization_bit",
        "teacher_model_quantization_bit",
    ):
        if zero3 and getattr(config, name):
            raise UsageError(
                f"--{name} cannot go with ZeRO-3, which cannot shard quantized weights. Use --fsdp."
            )
    for name in ("target_parameters", "init_lora_weights"):
        if zero3 and config.lora_config.get(name, True) not in (True, False, "gaussian"):
            raise UsageError(f"{name} in --lora_config cannot go with ZeRO-3, which shards what it reads.")
    if zero3 and config.tiled_mlp:
        raise UsageError(
            "--tiled_mlp cannot go with ZeRO-3, where all ranks must make the same calls. Use --fsdp."
        )
    if engines and config.pure_bf16:
        raise UsageError(f"--pure_bf16 cannot go with --{engines[0]}, which keeps fp32 weights. Use --bf16.")
    if engines and config.upcast_layernorm:
        raise UsageError(
            f"--upcast_layernorm cannot go with --{engines[0]}, which keeps weights in one type."
        )
    if engines and flags.get("auto_find_batch_size"):
        raise UsageError(
            f"--auto_find_batch_size cannot go with --{engines[0]}, where one process cannot repeat a step. "
            "Set --micro_batch_tokens."
        )
    if engines and flags.get("save_only_model") and flags.get("load_best_model_at_end"):
        raise UsageError(f"Under --{engines[0]}, --load_best_model_at_end cannot go with --save_only_model.")
    for section, flag in (("optimizer", "optim"), ("scheduler", "lr_scheduler_type")):
        if section in flags.get("deepspeed", {}) and config.loraplus_lr_ratio:
            raise UsageError(
                f"The section {section} in --deepspeed would give both of LoRA's factors one learning rate. "
                f"Remove it, and use --{flag}."
            )
