"""Decides whether a run continues from a checkpoint, and refuses a change that would corrupt that."""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from llmtune.core.config.declaration import Resume
from llmtune.core.config.options import Config
from llmtune.core.config.trainer_flags import RESUME_CRITICAL
from llmtune.core.config.yaml_files import is_run, read_mapping
from llmtune.core.file_names import KEPT_BASE
from llmtune.core.upgrade.checkpoints import describe_changed_data
from llmtune.data.chat.instructions import bare_template
from llmtune.distributed.mesh import mesh
from llmtune.errors import UsageError
from llmtune.models.loading.expert_bits import quantizes_experts, uses_4_bits
from llmtune.models.loading.provenance import changed_base_file, tokenizer_digests
from llmtune.models.loading.quantization import Quantization
from llmtune.runs.store import parents
from llmtune.runs.store.checkpoints import Checkpoint, Incomplete, complete_checkpoints, read_checkpoint
from llmtune.runs.store.directory import RunDirectory
from llmtune.runs.store.manifest import one_or_all
from llmtune.training.plan import Plan

logger = logging.getLogger(__name__)


def _marked(config: Config, marker: Resume) -> set[str]:
    return {name for name, found in (config.marked(Resume) | RESUME_CRITICAL).items() if found is marker}


def identify(plan: Plan) -> dict[str, Any]:
    """Returns all that a checkpoint must have in common with the run that resumes it.

    Models and data are known by their content, so that they may move but not change.
    """
    config, args, sharding, free = (
        plan.config,
        plan.args,
        plan.launch.sharding,
        _marked(plan.config, Resume.FREE),
    )
    identity = {name: value for name, value in plan.settings.items() if name not in free}
    identity |= {name: getattr(args, name) for name in RESUME_CRITICAL}
    for flag in ("model_name_or_path", "ref_model", "reward_model", "teacher_model"):
        identity[flag] = one_or_all([source.fingerprint() for name, source in plan.sources if name == flag])
    options, quantization = plan.source.options, plan.source.quantization  # which may come from its run
    identity |= dict.fromkeys(Quantization.FLAGS) | (quantization.settings() if quantization else {})
    identity |= plan.source.images.bounds if plan.source.images else {}
    # By name alone, since mending one is a common reason to resume.
    code = {flag: getattr(config, flag) for flag in ("reward_function", "metric", "tools")}
    code |= {flag: [identity[flag]] for flag in ("environment", "pref_loss") if identity.get(flag)}
    for flag, specs in code.items():
        identity[flag] = one_or_all(
            [Path(spec).name if isinstance(spec, str) else "in memory" for spec in specs]
        )
    identity["stage"] = config.stage.rpartition(":")[2]
    identity |= {
        "reward_tokenizer": [
            tokenizer_digests(source.location) for name, source in plan.sources if name == "reward_model"
        ],
        "quantize_experts": uses_4_bits(options, quantization) and quantizes_experts(options),
        "lora_alpha": config.alpha,
        "template": hashlib.sha256(str(bare_template(plan.source.tokenizer)).encode()).hexdigest(),
        "dataset": plan.data.digests,
        "eval_dataset": args.metric_for_best_model and [report.digest for report in plan.data.eval_reports],
        "step_size": plan.steps.size,
        "sharding": re.sub("-[123]$", "", sharding or "whole"),  # ZeRO's stages read each other's state
        "deepspeed": [config.trainer.get("deepspeed", {}).get(key) for key in ("optimizer", "scheduler")],
    }
    if args.train_sampling_strategy == "group_by_length":  # whose groups are of this size
        identity["per_device_train_batch_size"] = args.per_device_train_batch_size
    return json.loads(json.dumps(identity, default=str))


def choose_checkpoint(plan: Plan, directory: RunDirectory, identity: dict[str, Any]) -> Checkpoint | None:
    """Returns the checkpoint to continue from, if there is one."""
    config = plan.config
    requested, overwrite = config.trainer.get("resume_from_checkpoint"), config.overwrite_output_dir
    _require_same_inputs(plan, identity)
    checkpoint, intact = _find(requested, directory, plan.args)
    if (
        checkpoint
        and overwrite
        and not requested
        and (not checkpoint.overwrote or _changes(checkpoint, identity, config))
    ):
        checkpoint = None  # this is not the command that made it, run again
    if not (checkpoint and checkpoint.is_in(directory.path)):
        for _, source in plan.sources:
            directory.refuse_as_input(source)
        directory.refuse_to_start_over(has_checkpoint=intact)
    parents.refuse_to_orphan(directory.path)
    if checkpoint:
        _compare(checkpoint, identity, config, is_requested=bool(requested))
        mesh.gather_without_limit(
            lambda: _require_same_base(checkpoint, plan) if plan.args.should_save else None
        )
        logger.info("Resuming from %s, at step %d.", checkpoint.path, checkpoint.step)
    return checkpoint


def _require_same_inputs(plan: Plan, identity: dict[str, Any]) -> None:
    """Each rank takes its shard of batches that it builds itself, and nodes may read copies that differ."""
    flags = ["dataset", *(flag for flag, source in plan.sources if source.in_memory is None)]
    first, *others = mesh.gather(lambda: {flag: identity[flag] for flag in flags})
    for rank, inputs in enumerate(others, 1):
        if flag := next((flag for flag in flags if inputs[flag] != first[flag]), None):
            raise UsageError(f"--{flag} differs between rank 0 and rank {rank}. Give every node the same.")


def _find(
    requested: str | bool | None, directory: RunDirectory, args: TrainingArguments
) -> tuple[Checkpoint | None, bool]:
    """Returns the checkpoint to resume from, and whether the directory holds any that is not damaged."""
    saved_here = (
        []
        if directory.is_finished and not requested
        else complete_checkpoints(directory.path, aloud=requested in (None, True))
    )
    if isinstance(requested, str):
        if problem := problem_of(Path(requested), args, needs_optimizer=True):
            raise UsageError(f"--resume_from_checkpoint cannot use {requested}: {problem}.")
        return read_checkpoint(Path(requested)), bool(saved_here)
    usable = [saved for saved in saved_here if saved.has_optimizer and requested is not False]
    problems = _not_on_every_node(usable, directory.path)
    for saved in reversed([saved for saved in usable if saved.path.name not in problems]):
        if not (problem := _damage(saved, args)):
            break
        problems[saved.path.name] = problem
    for name, problem in problems.items():
        logger.warning("Skipping %s: %s.", directory.path / name, problem)
    usable = [saved for saved in usable if saved.path.name not in problems]
    if requested and not usable:
        raise UsageError(f"--resume_from_checkpoint found no whole checkpoint in {directory.path}.")
    return usable[-1] if usable else None, len(saved_here) > len(problems)


def problem_of(folder: Path, args: TrainingArguments, needs_optimizer: bool = False) -> str | None:
    """Says why the checkpoint in this folder cannot be loaded, if it cannot. Every rank must call this."""

    def look() -> tuple[str, str | None]:
        try:
            checkpoint = read_checkpoint(folder)
        except Incomplete as problem:
            return "", str(problem)
        is_enough = checkpoint.has_optimizer or not needs_optimizer
        return checkpoint.save_id, None if is_enough else "it was saved with --save_only_model"

    save_ids, problems = zip(*mesh.gather(look), strict=True)
    mixed = "the nodes' copies of it are of different saves" if len(set(save_ids)) > 1 else None
    return next(filter(None, problems), mixed) or _damage(read_checkpoint(folder), args)


def _not_on_every_node(checkpoints: Sequence[Checkpoint], run: Path) -> dict[str, str]:
    """Finds what only some nodes have saved. With nothing in common, that must be the first save alone."""
    saves = {(saved.path.name, saved.save_id) for saved in checkpoints}
    by_rank, have_run = zip(*mesh.gather(lambda: (saves, is_run(run))), strict=True)
    common, names = set.intersection(*by_rank), {name for of_rank in by_rank for name, _ in of_rank}
    if names and not common and (len(names) > 1 or not all(have_run)):
        raise UsageError(
            f"The nodes have no checkpoint in common in {run}. Give each node the copy of that folder that "
            "it, or the node that it replaces, has saved. To start again, choose another --output_dir."
        )
    return {name: "not every node has saved it" for name, _ in sorted(saves - common)}


def _damage(checkpoint: Checkpoint, args: TrainingArguments) -> str | None:
    """Every rank must call this. Those that see one copy of the checkpoint divide its files among them."""
    share = mesh.rank, mesh.size
    if args.save_on_each_node:
        share = args.local_process_index, mesh.local_size
    return next(filter(None, mesh.gather_without_limit(lambda: checkpoint.damage(*share))), None)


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


def _changes(checkpoint: Checkpoint, identity: dict[str, Any], config: Config) -> dict[str, str]:
    """Describes each changed setting. One that only one side has is newer, or belongs to another stage."""
    return {
        name: describe_changed_data(name)
        if name in checkpoint.adjustable
        else describe_change(name, was, identity[name], config)
        for name, was in checkpoint.identity.items()
        if name in identity and identity[name] != was
    }


def _compare(checkpoint: Checkpoint, identity: dict[str, Any], config: Config, is_requested: bool) -> None:
    changes = _changes(checkpoint, identity, config)
    adjustable = _marked(config, Resume.ADJUSTABLE).union(checkpoint.adjustable)
    if refused := [text for name, text in changes.items() if not (is_requested and name in adjustable)]:
        remedy = "add --resume_from_checkpoint" if changes.keys() <= adjustable else "put that back"
        raise UsageError(
            "\n  ".join([f"Cannot resume from {checkpoint.path}:", *refused])
            + f"\nTo continue, {remedy}. To start again, choose another --output_dir or add "
            "--overwrite_output_dir."
        )
    for text in changes.values():
        logger.warning("From step %d on: %s", checkpoint.step, text)


def describe_change(
    name: str, was: Any, now: Any, config: Config, since: str = "the checkpoint was saved"
) -> str:
    if name == "eval_dataset" and not (was and now):
        return f"The run {'no longer' if was else 'now'} picks its best model, as early stopping does."
    if name in _marked(config, Resume.BY_CONTENT) or name == "deepspeed":
        return f"--{name} has changed since {since}."
    if name == "reward_tokenizer":
        return "The tokenizer or the chat template of --reward_model has changed."
    if name == "step_size":
        return (
            f"A step had {was} examples, and now has {now}: that is --per_device_train_batch_size x "
            "--gradient_accumulation_steps x the number of processes. With those flags unchanged, any number "
            "of processes keeps the step's size."
        )
    if name == "sharding":
        return f"The optimizer's state is saved as {was}, and --deepspeed or --fsdp now needs it as {now}."
    return f"--{name} was {json.dumps(was)}, and is now {json.dumps(now)}."
