"""A run from start to end, the same for every stage."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from llmtune.callbacks import Callback, Cancel
from llmtune.config.options import Config
from llmtune.distributed import ranks
from llmtune.errors import UsageError
from llmtune.result import TrainResult
from llmtune.runs import atomic, lock
from llmtune.runs.card import Card, figures, published_base
from llmtune.runs.checkpoints import Checkpoint
from llmtune.runs.directory import RunDirectory
from llmtune.runs.html_report import Report
from llmtune.runs.manifest import resolved_settings
from llmtune.runs.plot import plot_loss
from llmtune.runs.samples import describe
from llmtune.runs.upload import Upload
from llmtune.training import memory, terminal
from llmtune.training.arguments import metric_prefix
from llmtune.training.assembly import Assembly, assemble
from llmtune.training.events import Events
from llmtune.training.launch import engine_switches_restored, launch
from llmtune.training.plan import Plan, make_plan
from llmtune.training.resume import choose_checkpoint, identify
from llmtune.training.signals import Stopped
from llmtune.training.stage import Stage
from llmtune.training.trackers import tracking
from llmtune.training.trainer import StageTrainer

logger = logging.getLogger(__name__)


def run(
    stage_type: type[Stage], config: Config, callbacks: Sequence[Callback | TrainerCallback]
) -> TrainResult:
    if (output_dir := config.output_dir) is None:
        raise UsageError("--output_dir is required.")
    events, path = Events(callbacks), Path(output_dir).resolve()
    with engine_switches_restored(), ExitStack() as stack:
        job = launch(stage_type, config)
        ranks.gather(lambda: stack.enter_context(lock.holding(path)) if job.args.should_save else None)
        directory = RunDirectory(output_dir, config.overwrite_output_dir, job.args.should_save)
        try:
            plan = make_plan(stage_type, job, events)
            identity = identify(plan)
            checkpoint = choose_checkpoint(plan, directory, identity)
            uploads = config.push_to_hub and ranks.index() == 0
            upload = Upload(path, config, config.hub_token) if uploads else None
            events.status("loading weights")
            stack.enter_context(memory.advising(memory.FOR_WEIGHTS))
            assembly = assemble(plan, checkpoint, events)
            terminal.show_facts(assembly.facts)
            stack.enter_context(assembly.trainer.signals.held_back())
            metrics = _train(assembly, plan, directory, identity, checkpoint)
        except Cancel:
            terminal.say("Cancelled before the first step.")
            return TrainResult(path, cancelled=True)
        except Stopped as stop:
            step = assembly.trainer.state.global_step
            terminal.say(f"{stop.signal.name} stopped the run after step {step}, and no step is lost.")
            terminal.say("Run the same command again to continue.", "bold")
            ranks.wait()  # a launcher kills the others as soon as one exits
            raise stop.as_exit() from None
        _save(assembly, plan, directory, metrics, is_finished=not events.cancelled)

    _conclude(plan, assembly.trainer, metrics, events.cancelled)
    if upload and not events.cancelled:
        terminal.say(f"Uploaded to {upload.send(directory.shareable())}")
    state, is_whole = assembly.trainer.state, not (job.placement.zero3 or job.args.fsdp)
    model = plan.stage.runtime.scorer.for_inference() if is_whole else None
    return TrainResult(
        path, events.cancelled, state.global_step, metrics, state.log_history, model, plan.source.tokenizer
    )


def _train(
    assembly: Assembly,
    plan: Plan,
    directory: RunDirectory,
    identity: dict[str, Any],
    start: Checkpoint | None,
) -> dict[str, float]:
    trainer, tuning = assembly.trainer, plan.stage.tuning
    settings = resolved_settings(plan.config, plan.source, assembly.chosen, tuning.is_new_adapter)
    with atomic.saving(directory.path):
        samples = describe(plan.first_examples(), plan.source.tokenizer)
        directory.begin(settings, samples, continues=bool(start and start.is_in(directory.path)))
        directory.settle_base(plan.stage.runtime.scorer.lm, plan.source, plan.config, tuning.changes_base)
    ranks.wait()

    display = terminal.ProgressDisplay(
        plan.stage.headline, plain=plan.launch.flags.get("disable_tqdm", False)
    )
    for printer in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(printer)
    trainer.add_callback(display)
    with tracking(trainer, plan.config, settings), closing(display):
        metrics = trainer.run(directory, _report(assembly, plan, directory), identity, start)
        metrics |= _final_evaluation(trainer)
    return metrics | plan.stage.finish(plan.data.train, trainer.state, metrics)


def _report(assembly: Assembly, plan: Plan, directory: RunDirectory) -> Report:
    accounts = plan.data.train_reports + plan.data.eval_reports
    warnings = [warning for account in accounts for warning in account.warnings()]
    prefixes = {name: metric_prefix(name) for name in plan.data.evaluation}
    return Report(directory.path, assembly.facts, warnings, plan.stage.headline, prefixes)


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


def _save(
    assembly: Assembly, plan: Plan, directory: RunDirectory, metrics: dict[str, float], is_finished: bool
) -> None:
    ranks.wait()
    with atomic.saving(directory.path):
        staged = directory.path / atomic.SCRATCH / "final"
        assembly.trainer.save_model(str(staged))
        if directory.writes:
            assembly.trainer.state.save_to_json(staged / "trainer_state.json")
            if plan.config.plot_loss:
                plot_loss(assembly.trainer.state.log_history, staged)
            base = None if plan.config.train_from_scratch else published_base(plan.source, plan.config)
            is_adapter = isinstance(plan.stage.runtime.scorer.lm, PeftModel)
            card = Card(
                plan.config.stage, base, is_adapter, plan.source.quantization, closing=plan.stage.closing
            )
            card.write(staged, {"Training": assembly.facts, "Results": figures(metrics)})
            assembly.trainer.write_report(figures(metrics) if is_finished else None)
            directory.publish(staged, metrics if is_finished else None)
    ranks.wait()


def _conclude(plan: Plan, trainer: StageTrainer, metrics: dict[str, float], cancelled: bool) -> None:
    for report in plan.data.train_reports if plan.data.stream else []:
        for warning in report.warnings():
            logger.warning("In all, %s", warning)
    if plan.stage.stop_reason:
        logger.warning("The run ended at step %d: %s.", trainer.state.global_step, plan.stage.stop_reason)
    terminal.say(f"{'Cancelled' if cancelled else 'Done'}: {terminal.figures(metrics)}")
    terminal.say(f"Saved in {shlex.quote(plan.args.output_dir)}. To train on:")
    following = ["llmtune", *plan.stage.next_command(plan.args.output_dir), "--output_dir", "DIR"]
    terminal.say(f"  {shlex.join(following)}", "bold")
