"""Refuses training settings that have no effect, or contradict each other."""

from llmtune.config.options import GROUPS, Config
from llmtune.errors import UsageError

_METHODS = {
    "create_new_adapter": ("lora",),
    "device_map": ("lora",),
    "new_special_tokens": ("lora", "full", "freeze"),
    "shift_attn": ("lora", "full", "freeze"),
}


def check_rules(config: Config) -> None:
    _refuse_options_without_effect(config)
    _refuse_contradictions(config)


def check_labels(config: Config) -> None:
    if config.train_on_prompt and config.mask_history:
        raise UsageError("--train_on_prompt and --mask_history exclude each other. Give one.")


def _refuse_options_without_effect(config: Config) -> None:
    for group in GROUPS:
        given = sorted(config.model_fields_set & group.model_fields.keys())
        if given and group.only_with and not config.uses(group):
            setting, values = group.only_with
            switch = f", or --{group.also_with}" if group.also_with else ""
            raise UsageError(
                f"--{given[0]} has no effect with --{setting} {getattr(config, setting)}. "
                f"Remove it, or use --{setting} {' or '.join(values)}{switch}."
            )
    for name, methods in _METHODS.items():
        if getattr(config, name) and config.finetuning_type not in methods:
            raise UsageError(
                f"--{name} has no effect with --finetuning_type {config.finetuning_type}. "
                f"Remove it, or use --finetuning_type {' or '.join(methods)}."
            )
    trackers = config.trainer.get("report_to", [])
    for name, tracker in (("wandb_tags", "wandb"), ("logging_dir", "tensorboard")):
        if getattr(config, name) and not {tracker, "all"} & set(trackers):
            raise UsageError(f"--{name} has no effect without --report_to {tracker}.")


def _refuse_contradictions(config: Config) -> None:
    if config.train_from_scratch and config.finetuning_type != "full":
        raise UsageError(
            "--train_from_scratch needs --finetuning_type full: LoRA would freeze random weights."
        )
    if config.val_size > 1 and not float(config.val_size).is_integer():
        raise UsageError(f"--val_size must be a share below 1 or a whole number, not {config.val_size}.")
    if config.pure_bf16 and (config.trainer.get("fp16") or config.trainer.get("bf16") is False):
        raise UsageError("--pure_bf16 cannot go with --fp16 or --bf16 false.")
    check_labels(config)
    if config.is_online and config.max_target_length:
        raise UsageError(
            f"--max_target_length has no effect with --stage {config.stage}. Use --max_new_tokens."
        )
    if (weights := config.interleave_probs) and (
        len(weights) != len(config.dataset) or config.mix_strategy == "concat"
    ):
        raise UsageError(
            "--interleave_probs needs a weight for each --dataset, and no --mix_strategy concat."
        )
    if config.predict_with_generate and not (config.val_size or config.eval_dataset):
        raise UsageError(
            "--predict_with_generate needs data to evaluate on. Add --val_size or --eval_dataset."
        )
    if config.streaming:
        _refuse_for_streaming(config)
    if config.shift_attn and not config.packing:
        raise UsageError("--shift_attn needs packed rows. Remove --packing false.")
    if config.finetuning_type == "prefix" and config.trainer.get("activation_checkpointing"):
        raise UsageError(
            "--activation_checkpointing cannot go with --finetuning_type prefix: it would drop the prefix."
        )


def _refuse_for_streaming(config: Config) -> None:
    flags = config.trainer
    if flags.get("max_steps", -1) < 0 or "num_train_epochs" in flags:
        raise UsageError("--streaming cannot count epochs. Give --max_steps, and no --num_train_epochs.")
    if 0 < config.val_size < 1:
        raise UsageError("--streaming cannot take a share of the data. Give --val_size a number of rows.")
    if flags.get("train_sampling_strategy") == "group_by_length":
        raise UsageError("--train_sampling_strategy group_by_length has no effect with --streaming.")
    for name in (
        "dataloader_num_workers",
        "ignore_data_skip",
        "preprocessing_num_workers",
        "mix_strategy",
        "interleave_probs",
    ):
        if flags.get(name) or getattr(config, name, None):
            raise UsageError(f"--{name} has no effect with --streaming.")
