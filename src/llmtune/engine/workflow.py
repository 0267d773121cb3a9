"""A run from start to end, the same for every stage."""

import json
import logging
import shlex
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from peft import PeftModel
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, set_seed

from llmtune.callbacks import Callback, Cancel, ParameterCounts
from llmtune.config.options import Config
from llmtune.engine import terminal
from llmtune.engine.arguments import find_checkpoint
from llmtune.engine.budget import plan_memory
from llmtune.engine.events import Events
from llmtune.engine.plan import Plan, make_plan
from llmtune.engine.runtime import Runtime
from llmtune.engine.stage import Stage
from llmtune.engine.trackers import tracking
from llmtune.engine.trainer import StageTrainer
from llmtune.errors import UsageError
from llmtune.models.loader import load_model
from llmtune.models.placement import Placement
from llmtune.models.probe import choose_paths
from llmtune.models.scorer import Scorer, router_weight
from llmtune.result import TrainResult
from llmtune.runs.card import write_card
from llmtune.runs.directory import RunDirectory
from llmtune.runs.manifest import resolved_settings

logger = logging.getLogger(__name__)

_LOGS_WANTED, _MOST_STEPS_BETWEEN_LOGS = 50, 10


def run(
    stage_type: type[Stage], config: Config, callbacks: Sequence[Callback | TrainerCallback]
) -> TrainResult:
    if config.output_dir is None:
        raise UsageError("--output_dir is required.")
    checkpoint = find_checkpoint(config)
    directory = RunDirectory(config.output_dir, config.overwrite_output_dir, checkpoint)
    events = Events(callbacks)
    try:
        plan = make_plan(stage_type, config, events)
        for source in plan.stage.sources:
            directory.refuse_as_input(source)
        events.status("loading weights")
        trainer, facts, chosen = _build_trainer(plan, directory, events)
        terminal.show_facts(facts)
        metrics = _train(trainer, plan, resolved_settings(config, plan.source, chosen), checkpoint)
    except Cancel:
        terminal.say("Cancelled before the first step.")
        return TrainResult(directory.path, cancelled=True)

    _save(trainer, plan, facts, metrics)
    if plan.stage.stop_reason:
        logger.warning("The run ended at step %d: %s.", trainer.state.global_step, plan.stage.stop_reason)
    terminal.say(f"{'Cancelled' if events.cancelled else 'Done'}: {terminal.figures(metrics)}")
    terminal.say(f"Saved in {shlex.quote(config.output_dir)}. To train on:")
    following = ["llmtune", *plan.stage.next_command(config.output_dir), "--output_dir", "DIR"]
    terminal.say(f"  {shlex.join(following)}", "bold")
    state, model = trainer.state, trainer.scorer.lm.eval()
    return TrainResult(
        directory.path,
        events.cancelled,
        state.global_step,
        metrics,
        state.log_history,
        model,
        plan.source.tokenizer,
    )


def _build_trainer(
    plan: Plan, directory: RunDirectory, events: Events
) -> tuple[StageTrainer, dict[str, str], dict[str, Any]]:
    """The trainer, the summary to show, and the settings that were chosen on the way."""
    config, args, stage = plan.config, plan.args, plan.stage
    set_seed(args.seed)  # new weights are random
    placement = Placement(args.device, plan.precision)
    model = load_model(plan.source, config, placement, stage.template_tokens)
    scorer = Scorer(model, placement, router_weight(model, config.moe_aux_loss_coef))
    path = choose_paths(scorer, plan.data.train[0]["ids"][0], config.packing)
    frozen = stage.equip(scorer)
    sizes = [(weight.numel(), weight.requires_grad) for weight in scorer.parameters()]
    counts = ParameterCounts(sum(size for size, trained in sizes if trained), sum(size for size, _ in sizes))
    events.parameters(counts)

    longest, asked = plan.data.longest + stage.generated_tokens, plan.flags.get("activation_checkpointing")
    budget, checkpointing = plan_memory(scorer, frozen, longest, asked)
    budget = config.max_tokens_per_row or budget
    chosen = {"logging_steps": _logging_steps(plan), **plan.flags, "activation_checkpointing": checkpointing}
    args.activation_checkpointing = checkpointing
    args.logging_steps = args.logging_steps if "logging_steps" in plan.flags else chosen["logging_steps"]
    stage.runtime = Runtime(scorer, budget, args)

    events.status("training")
    data = {"train_dataset": plan.data.train, "eval_dataset": plan.data.evaluation or None}
    trainer = StageTrainer(stage, directory, callbacks=events.trainer_callbacks, **data)
    method = f"LoRA rank {model.active_peft_config.r}" if isinstance(model, PeftModel) else "full"
    facts = plan.facts()
    facts["tuning"] = f"{method}; {counts.trainable:,} of {counts.total:,} parameters"
    facts["hardware"] = f"{args.world_size} x {args.device.type}, {plan.precision}"
    path = path if scorer.kernels else "padded"  # a critic that cannot pack pads both
    facts["rows"] = f"{path}; up to {budget:,} tokens" + "; activation checkpointing" * checkpointing
    return trainer, facts, chosen | {"max_tokens_per_row": budget, "cutoff_len": stage.cutoff_len}


def _logging_steps(plan: Plan) -> int:
    """Whole draws, where the run has any, so that each log of an online stage has a new rollout."""
    steps = min(plan.steps // _LOGS_WANTED, _MOST_STEPS_BETWEEN_LOGS)
    draw = min(plan.stage.pace.steps_per_draw, plan.steps)
    return max(steps // draw, 1) * draw


def _train(
    trainer: StageTrainer, plan: Plan, settings: dict[str, Any], checkpoint: str | None
) -> dict[str, float]:
    directory, writes = trainer.directory, plan.args.should_save
    trainer.accelerator.wait_for_everyone()  # every rank has checked the directory before one changes it
    if writes:
        directory.begin(settings)
        (directory.path / "samples.txt").write_text(plan.samples(), encoding="utf-8")
    directory.settle_base(trainer.scorer.lm, plan.source, writes)

    display = terminal.ProgressDisplay(plan.stage.headline, plain=plan.flags.get("disable_tqdm", False))
    for printer in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(printer)
    trainer.add_callback(display)
    with tracking(trainer, plan.config, settings), closing(display):
        metrics = trainer.train(checkpoint).metrics
        metrics |= _final_evaluation(trainer)
    return metrics | plan.stage.finish(plan.data.train, trainer.state, metrics)


def _final_evaluation(trainer: StageTrainer) -> dict[str, float]:
    """The figures of the weights that are saved: those logged for their step, or else new ones."""
    if trainer.eval_dataset is None:
        return {}
    state = trainer.state
    is_best = trainer.args.load_best_model_at_end and state.best_model_checkpoint
    step = int(state.best_model_checkpoint.rpartition("-")[2]) if is_best else state.global_step
    logs = [entry for entry in state.log_history if entry["step"] == step]
    logged = {name: value for entry in logs for name, value in entry.items() if name.startswith("eval_")}
    return logged or {name: value for name, value in trainer.evaluate().items() if name != "epoch"}


def _save(trainer: StageTrainer, plan: Plan, facts: dict[str, str], metrics: dict[str, float]) -> None:
    trainer.save_model()
    if plan.args.should_save:
        folder, is_adapter = trainer.directory.path, isinstance(trainer.scorer.lm, PeftModel)
        trainer.state.save_to_json(folder / "trainer_state.json")
        (folder / "train_results.json").write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")
        base = None if plan.config.train_from_scratch else plan.source.base
        write_card(folder, plan.config.stage, base, is_adapter, facts, metrics)
    trainer.accelerator.wait_for_everyone()
