"""Refuses the settings that an engine or a launcher cannot honour."""

import os

from llmtune.config.options import Config
from llmtune.config.stage_options import GenerationOptions
from llmtune.errors import UsageError


def refuse_combinations(config: Config) -> None:
    flags = config.trainer
    engines = [name for name in ("deepspeed", "fsdp") if flags.get(name)]
    zero3 = flags.get("deepspeed", {}).get("zero_optimization", {}).get("stage") == 3
    if len(spreads := engines + ["device_map"] * bool(config.device_map)) > 1:
        raise UsageError(f"--{spreads[0]} and --{spreads[1]} exclude each other. Give one.")
    if config.device_map and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("--device_map spreads one process over the GPUs. Run it without a launcher.")
    if flags.get("fsdp_config") and not flags.get("fsdp"):
        raise UsageError("--fsdp_config has no effect without --fsdp.")
    if flags.get("fsdp") and config.uses(GenerationOptions):
        what = "--predict_with_generate" if config.predict_with_generate else f"--stage {config.stage}"
        raise UsageError(f"--fsdp cannot go with {what}, which generates. Use --deepspeed zero3.")
    if "ds3_gather_for_generation" in config.model_fields_set and not zero3:
        raise UsageError("--ds3_gather_for_generation has no effect without ZeRO-3.")
    for name in ("quantization_bit", "reward_model_quantization_bit", "ref_model_quantization_bit"):
        if zero3 and getattr(config, name):
            raise UsageError(
                f"--{name} cannot go with ZeRO-3, which cannot shard quantized weights. Use zero2."
            )
    for name in ("target_parameters", "init_lora_weights"):
        if zero3 and config.lora_config.get(name, True) not in (True, False, "gaussian"):
            raise UsageError(f"{name} in --lora_config cannot go with ZeRO-3, which shards what it reads.")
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
