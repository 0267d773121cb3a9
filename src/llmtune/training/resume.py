"""Decides whether a run continues from a checkpoint, and refuses a change that would corrupt that."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from llmtune.config.model_options import HubOptions
from llmtune.config.options import GROUPS
from llmtune.distributed import ranks
from llmtune.errors import UsageError
from llmtune.models.loading.earlier import quantizes_experts, uses_4_bits
from llmtune.models.loading.quantization import Quantization
from llmtune.runs.checkpoints import Checkpoint, Incomplete, read_checkpoint, whole_checkpoints
from llmtune.runs.directory import RunDirectory
from llmtune.runs.manifest import one_or_all
from llmtune.training.plan import Plan

logger = logging.getLogger(__name__)

# Of llmtune's own options all count but these, which decide speed, memory, or where something is found.
_HARMLESS = {
    *("output_dir", "overwrite_output_dir", "logging_dir", "wandb_tags", "cache_dir", "overwrite_cache"),
    *("micro_batch_tokens", "packing", "device_map", "generation_batch_size", "ds3_gather_for_generation"),
    *("model_revision", "tokenizer_name_or_path", "adapter_name_or_path", "trust_remote_code"),
    *("eval_dataset", "reward_model_device", "ref_model_device", "flash_attn", "use_fast_tokenizer"),
    *("dataset_dir", "preprocessing_num_workers", "skip_bad_rows", "max_eval_samples", "plot_loss"),
    *("use_kernels", "hub_token", *HubOptions.model_fields),
}
_TRAINER_FLAGS = (
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm"),
    *("optim", "optim_args", "optim_target_modules", "weight_decay"),
    *("adam_beta1", "adam_beta2", "adam_epsilon"),
    *("seed", "data_seed", "train_sampling_strategy", "dataloader_drop_last", "neftune_noise_alpha"),
    *("bf16", "fp16", "max_steps", "num_train_epochs", "metric_for_best_model", "greater_is_better"),
)
# These can take effect from the checkpoint on, if the user asks to resume.
_ADJUSTABLE = {"max_steps", "num_train_epochs", "ppo_kl_coef", "ppo_target", "ppo_max_kl", "ppo_max_drift"}
_BEFORE_THE_FLAG = {"quantize_experts": False}  # what a checkpoint did that does not record it
_BY_CONTENT = {"model_name_or_path", "ref_model", "reward_model", "dataset", "eval_dataset", "template"}


def identify(plan: Plan) -> dict[str, Any]:
    """Models and data are known by their content, so that they may move but not change."""
    config, args, sharding = plan.config, plan.args, plan.launch.sharding
    names = [name for group in GROUPS if config.uses(group) for name in group.model_fields]
    identity = {name: getattr(config, name) for name in names if name not in _HARMLESS}
    identity |= {name: getattr(args, name) for name in _TRAINER_FLAGS}
    for flag in ("model_name_or_path", "ref_model", "reward_model"):
        own = [source for name, source in plan.stage.sources.items() if name.split()[0] == flag]
        identity[flag] = one_or_all([source.fingerprint() for source in own])
    quantization = plan.source.quantization  # which may come from the model's run
    identity |= dict.fromkeys(Quantization.FLAGS) | (quantization.settings() if quantization else {})
    # By name alone, since mending one is a common reason to resume.
    functions = [Path(each).name if isinstance(each, str) else "in memory" for each in config.reward_function]
    identity |= {
        "reward_function": one_or_all(functions),
        "quantize_experts": uses_4_bits(config, quantization) and quantizes_experts(config),
        "lora_alpha": config.alpha,
        "cutoff_len": plan.stage.cutoff_len,
        "template": hashlib.sha256(str(plan.source.tokenizer.chat_template).encode()).hexdigest(),
        "dataset": plan.data.digests,
        "eval_dataset": args.metric_for_best_model and [each.digest for each in plan.data.eval_reports],
        "step_size": plan.step_size,
        "sharding": f"{sharding} on {args.world_size} processes" if sharding else "whole",
        "deepspeed": [config.trainer.get("deepspeed", {}).get(key) for key in ("optimizer", "scheduler")],
    }
    return json.loads(json.dumps(identity, default=str))


def choose_checkpoint(plan: Plan, directory: RunDirectory, identity: dict[str, Any]) -> Checkpoint | None:
    asked, overwrite = plan.config.trainer.get("resume_from_checkpoint"), plan.config.overwrite_output_dir
    for source in plan.stage.sources.values():
        directory.refuse_as_input(source)
    checkpoint = _find(asked, directory)
    if (
        checkpoint
        and overwrite
        and not asked
        and not (checkpoint.overwrote and not _changes(checkpoint, identity))
    ):
        checkpoint = None  # this is not the command that made it, run again
    if len(set(ranks.gather(lambda: checkpoint and checkpoint.step))) > 1:
        raise UsageError(
            f"The processes see different checkpoints in {directory.path}. It must be on a file system that "
            "they share, unless the run had --save_on_each_node."
        )
    if not (checkpoint and checkpoint.is_in(directory.path)):
        directory.refuse_to_start_over()
    if checkpoint:
        _compare(checkpoint, identity, is_asked=bool(asked))
        logger.info("Resuming from %s, at step %d.", checkpoint.path, checkpoint.step)
    return checkpoint


def _find(asked: str | bool | None, directory: RunDirectory) -> Checkpoint | None:
    if isinstance(asked, str):
        try:
            checkpoint = read_checkpoint(Path(asked))
            if not checkpoint.has_optimizer:
                raise Incomplete("it was saved with --save_only_model")
        except Incomplete as problem:
            raise UsageError(f"--resume_from_checkpoint cannot use {asked}: {problem}.") from None
        return checkpoint
    if asked is False or (directory.is_finished and not asked):
        return None
    usable = [each for each in whole_checkpoints(directory.path, aloud=True) if each.has_optimizer]
    if asked and not usable:
        raise UsageError(f"--resume_from_checkpoint found no whole checkpoint in {directory.path}.")
    return usable[-1] if usable else None


def _changes(checkpoint: Checkpoint, identity: dict[str, Any]) -> dict[str, str]:
    """A setting that only one side has is newer than the checkpoint, or belongs to another stage."""
    return {
        name: _describe(name, was, identity[name])
        for name, was in (_BEFORE_THE_FLAG | checkpoint.identity).items()
        if name in identity and identity[name] != was
    }


def _compare(checkpoint: Checkpoint, identity: dict[str, Any], is_asked: bool) -> None:
    changes = _changes(checkpoint, identity)
    if refused := [text for name, text in changes.items() if not (is_asked and name in _ADJUSTABLE)]:
        remedy = "add --resume_from_checkpoint" if changes.keys() <= _ADJUSTABLE else "put that back"
        raise UsageError(
            "\n  ".join([f"Cannot resume from {checkpoint.path}:", *refused])
            + f"\nTo continue, {remedy}. To start again, choose another --output_dir or add "
            "--overwrite_output_dir."
        )
    for text in changes.values():
        logger.warning("From step %d on: %s", checkpoint.step, text)


def _describe(name: str, was: Any, now: Any) -> str:
    if name in _BY_CONTENT or name == "deepspeed":
        return f"--{name} does not give what it gave then."
    if name == "step_size":
        return (
            f"A step had {was} examples, and now has {now}: that is --per_device_train_batch_size x "
            "--gradient_accumulation_steps x the number of processes."
        )
    if name == "sharding":
        return f"The optimizer's state is saved as {was}, and --deepspeed or --fsdp now needs it as {now}."
    return f"--{name} was {json.dumps(was)}, and is now {json.dumps(now)}."
