"""Decides whether a run continues from a checkpoint, and refuses a change that would corrupt that."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from llmtune.core.config.declaration import Resume
from llmtune.core.config.options import Config
from llmtune.core.config.trainer_flags import DECISIVE
from llmtune.core.config.yaml_files import read_mapping
from llmtune.core.file_names import KEPT_BASE
from llmtune.data.chat.instructions import bare_template
from llmtune.distributed import mesh
from llmtune.errors import UsageError
from llmtune.models.loading.earlier import quantizes_experts, uses_4_bits
from llmtune.models.loading.provenance import changed_base_file, tokenizer_digests
from llmtune.models.loading.quantization import Quantization
from llmtune.runs.store import parents
from llmtune.runs.store.checkpoints import Checkpoint, Incomplete, read_checkpoint, whole_checkpoints
from llmtune.runs.store.directory import RunDirectory
from llmtune.runs.store.manifest import one_or_all
from llmtune.runs.store.upgrade import read_identity, read_progress
from llmtune.training.plan import Plan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resumption:
    identity: dict[str, Any]  # all that a checkpoint must have in common with the run that resumes it
    checkpoint: Checkpoint | None = None
    progress: dict[str, Any] = field(default_factory=dict)  # llmtune's own state in that checkpoint


def plan_resumption(plan: Plan, directory: RunDirectory, identity: dict[str, Any]) -> Resumption:
    checkpoint = _choose_checkpoint(plan, directory, identity)
    return Resumption(identity, checkpoint, read_progress(checkpoint) if checkpoint else {})


def _marked(marker: Resume) -> set[str]:
    return {name for name, each in (Config.marked(Resume) | DECISIVE).items() if each is marker}


def identify(plan: Plan) -> dict[str, Any]:
    """Models and data are known by their content, so that they may move but not change."""
    config, args, sharding, free = plan.config, plan.args, plan.launch.sharding, _marked(Resume.FREE)
    identity = {name: value for name, value in config.in_effect().items() if name not in free}
    identity |= {name: getattr(args, name) for name in DECISIVE}
    for flag in ("model_name_or_path", "ref_model", "reward_model", "teacher_model"):
        identity[flag] = one_or_all([source.fingerprint() for name, source in plan.sources if name == flag])
    options, quantization = plan.source.options, plan.source.quantization  # which may come from its run
    identity |= dict.fromkeys(Quantization.FLAGS) | (quantization.settings() if quantization else {})
    identity |= plan.source.images.bounds if plan.source.images else {}
    # By name alone, since mending one is a common reason to resume.
    code = {flag: getattr(config, flag) for flag in ("reward_function", "metric", "tools")}
    for flag, given in (code | {"environment": filter(None, [config.environment])}).items():
        identity[flag] = one_or_all(
            [Path(each).name if isinstance(each, str) else "in memory" for each in given]
        )
    identity |= {
        "reward_tokenizer": [
            tokenizer_digests(each.location) for name, each in plan.sources if name == "reward_model"
        ],
        "quantize_experts": uses_4_bits(options, quantization) and quantizes_experts(options),
        "lora_alpha": config.alpha,
        "cutoff_len": plan.stage.context.cutoff_len,
        "template": hashlib.sha256(str(bare_template(plan.source.tokenizer)).encode()).hexdigest(),
        "dataset": plan.data.digests,
        "eval_dataset": args.metric_for_best_model and [each.digest for each in plan.data.eval_reports],
        "step_size": plan.steps.size,
        "sharding": f"{sharding} on {args.world_size} processes" if sharding else "whole",
        "deepspeed": [config.trainer.get("deepspeed", {}).get(key) for key in ("optimizer", "scheduler")],
    }
    return json.loads(json.dumps(identity, default=str))


def _choose_checkpoint(plan: Plan, directory: RunDirectory, identity: dict[str, Any]) -> Checkpoint | None:
    asked, overwrite = plan.config.trainer.get("resume_from_checkpoint"), plan.config.overwrite_output_dir
    checkpoint, intact = _find(asked, directory, plan.args)
    if (
        checkpoint
        and overwrite
        and not asked
        and (not checkpoint.overwrote or _changes(checkpoint, identity))
    ):
        checkpoint = None  # this is not the command that made it, run again
    if len(set(mesh.gather(lambda: checkpoint and checkpoint.step))) > 1:
        raise UsageError(
            f"The processes see different checkpoints in {directory.path}. It must be on a file system that "
            "they share, unless the run had --save_on_each_node."
        )
    if not (checkpoint and checkpoint.is_in(directory.path)):
        for _, source in plan.sources:
            directory.refuse_as_input(source)
        directory.refuse_to_start_over(has_checkpoint=intact)
    parents.refuse_to_orphan(directory.path)
    if checkpoint:
        _compare(checkpoint, identity, is_asked=bool(asked))
        mesh.gather_without_limit(
            lambda: _require_same_base(checkpoint, plan) if plan.args.should_save else None
        )
        logger.info("Resuming from %s, at step %d.", checkpoint.path, checkpoint.step)
    return checkpoint


def _find(
    asked: str | bool | None, directory: RunDirectory, args: TrainingArguments
) -> tuple[Checkpoint | None, bool]:
    """Returns the checkpoint to resume from, and whether the directory holds any that is not damaged."""
    own = (
        []
        if directory.is_finished and not asked
        else whole_checkpoints(directory.path, aloud=asked in (None, True))
    )
    if isinstance(asked, str):
        try:
            checkpoint = read_checkpoint(Path(asked))
            if not checkpoint.has_optimizer:
                raise Incomplete("it was saved with --save_only_model")
            if problems := _damage([checkpoint], args):
                raise Incomplete(*problems.values())
        except Incomplete as problem:
            raise UsageError(f"--resume_from_checkpoint cannot use {asked}: {problem}.") from None
        return checkpoint, bool(own)
    usable = [each for each in own if each.has_optimizer and asked is not False]
    problems = _damage(usable, args)
    for name, damage in problems.items():
        logger.warning("Skipping %s: %s.", directory.path / name, damage)
    usable = [each for each in usable if each.path.name not in problems]
    if asked and not usable:
        raise UsageError(f"--resume_from_checkpoint found no whole checkpoint in {directory.path}.")
    return usable[-1] if usable else None, len(own) > len(problems)


def damage_of(checkpoint: Checkpoint, args: TrainingArguments) -> str | None:
    """Every rank must call this. Those that see one copy of the checkpoint divide its files among them."""
    share = mesh.index(), mesh.count()
    if args.save_on_each_node:
        share = args.local_process_index, mesh.local_count()
    return next(filter(None, mesh.gather_without_limit(lambda: checkpoint.damage(*share))), None)


def _damage(checkpoints: Sequence[Checkpoint], args: TrainingArguments) -> dict[str, str]:
    """Verifies from the newest back, until one is intact. One that some rank cannot see is left out."""
    seen_by_all = set.intersection(*mesh.gather(lambda: {saved.path.name for saved in checkpoints}))
    problems = {}
    for checkpoint in reversed([saved for saved in checkpoints if saved.path.name in seen_by_all]):
        if not (problem := damage_of(checkpoint, args)):
            break
        problems[checkpoint.path.name] = problem
    return problems


def _require_same_base(checkpoint: Checkpoint, plan: Plan) -> None:
    """Compares every byte of an adapter's base, where the identity has only samples."""
    config = checkpoint.path / "adapter_config.json"
    named = Path(read_mapping(config)["base_model_name_or_path"]) if config.is_file() else None
    if named and named.name == KEPT_BASE and (checkpoint.path.parent / KEPT_BASE).is_dir():
        base = checkpoint.path.parent / KEPT_BASE
    elif named and plan.source.base and named == Path(plan.source.base.name):
        base = named
    else:  # there is no adapter, or its base has moved
        return
    if changed := changed_base_file(checkpoint.path, base, plan.source.options):
        raise UsageError(f"Cannot resume from {checkpoint.path}: {changed} has changed since. Restore it.")


def _changes(checkpoint: Checkpoint, identity: dict[str, Any]) -> dict[str, str]:
    """Describes each changed setting. One that only one side has is newer, or belongs to another stage."""
    return {
        name: _describe(name, was, identity[name])
        for name, was in read_identity(checkpoint).items()
        if name in identity and identity[name] != was
    }


def _compare(checkpoint: Checkpoint, identity: dict[str, Any], is_asked: bool) -> None:
    changes, adjustable = _changes(checkpoint, identity), _marked(Resume.ADJUSTABLE)
    if checkpoint.format_version == 1:  # it read some records wrongly, so the same file may now differ
        adjustable |= {"dataset"}
    if refused := [text for name, text in changes.items() if not (is_asked and name in adjustable)]:
        remedy = "add --resume_from_checkpoint" if changes.keys() <= adjustable else "put that back"
        raise UsageError(
            "\n  ".join([f"Cannot resume from {checkpoint.path}:", *refused])
            + f"\nTo continue, {remedy}. To start again, choose another --output_dir or add "
            "--overwrite_output_dir."
        )
    for text in changes.values():
        logger.warning("From step %d on: %s", checkpoint.step, text)


def _describe(name: str, was: Any, now: Any) -> str:
    if name in _marked(Resume.BY_CONTENT) or name == "deepspeed":
        return f"--{name} has changed since the checkpoint was saved."
    if name == "reward_tokenizer":
        return "The tokenizer or the chat template of --reward_model has changed."
    if name == "step_size":
        return (
            f"A step had {was} examples, and now has {now}: that is --per_device_train_batch_size x "
            "--gradient_accumulation_steps x the number of processes."
        )
    if name == "sharding":
        return f"The optimizer's state is saved as {was}, and --deepspeed or --fsdp now needs it as {now}."
    return f"--{name} was {json.dumps(was)}, and is now {json.dumps(now)}."
