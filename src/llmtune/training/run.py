"""Takes a run from its settings to its saved weights. It is the same for every stage."""

import json
import logging
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from peft import PeftModel
from transformers import TrainerCallback, TrainerState, enable_full_determinism, set_seed
from transformers.debug_utils import DebugOption, DebugUnderflowOverflow
from transformers.integrations.neftune import activate_neftune, deactivate_neftune

from llmtune.callbacks import Callback, Cancel
from llmtune.core import atomic, console, out_of_memory
from llmtune.core.config.options import Config
from llmtune.core.config.yaml_files import read_settings
from llmtune.core.file_names import MANIFEST, REPORT, RESULTS, TRAINER_STATE
from llmtune.core.redaction import redact
from llmtune.distributed import mesh, signals
from llmtune.errors import Stopped, UsageError, first_line
from llmtune.result import TrainResult
from llmtune.runs.report import card, charts, samples
from llmtune.runs.report.html_report import Report
from llmtune.runs.store import files, lock
from llmtune.runs.store.directory import RunDirectory, restore_replaced
from llmtune.runs.store.logs import MetricsLog
from llmtune.runs.store.manifest import resolved_settings
from llmtune.runs.store.upload import Upload
from llmtune.training import trainer
from llmtune.training.checkpoint import disk
from llmtune.training.checkpoint.checkpointer import Checkpointer
from llmtune.training.checkpoint.resume import Resumption, identify, plan_resumption
from llmtune.training.launch import launching
from llmtune.training.loading import Assembly, assemble
from llmtune.training.loss import Metrics
from llmtune.training.monitor import display
from llmtune.training.monitor.events import Events
from llmtune.training.monitor.monitor import Progress, evaluation_at
from llmtune.training.monitor.trackers import log_model, tracking
from llmtune.training.optimizer import start_engine
from llmtune.training.plan import Plan, make_plan
from llmtune.training.soundness import require_sound
from llmtune.training.stage import Stage

logger = logging.getLogger(__name__)


def run(
    stage: type[Stage],
    config: Config,
    callbacks: Sequence[Callback | TrainerCallback],
    next_commands: Callable[[Plan], list[list[str]]],
) -> TrainResult:
    if (output_dir := config.output_dir) is None:
        raise UsageError("--output_dir is required.")
    events, path = Events(callbacks), Path(output_dir).resolve()
    with launching(stage, config) as launch, ExitStack() as stack:
        mesh.gather(lambda: stack.enter_context(lock.holding(path)) if launch.args.should_save else None)
        mesh.gather(lambda: restore_replaced(path) if launch.args.should_save else None)  # after a kill
        directory = RunDirectory(output_dir, config.overwrite_output_dir, launch.args.should_save)
        try:
            plan = make_plan(stage, launch, events)
            was_saving = directory.complete_publishing() == (identity := identify(plan))
            if not was_saving:
                directory.refuse_if_finished()
                resumption = plan_resumption(plan, directory, identity)
                if plan.source.options.resumed_run and not resumption.checkpoint:
                    plan = make_plan(stage, launch.starting_over(), events)  # without that run's choices
                    resumption = Resumption(identify(plan))
            if plan.data.stream:
                stack.callback(plan.data.stream.close)
            upload = (
                Upload(path, config, config.hub_token) if config.push_to_hub and mesh.index() == 0 else None
            )
            if was_saving:
                return _as_saved(plan, directory, upload)
            events.status("loading weights")
            stack.enter_context(out_of_memory.advising(out_of_memory.FOR_WEIGHTS))
            assembly = assemble(plan, resumption.checkpoint, events)
            directory.on_every_rank(lambda: disk.require_room(path, assembly.runtime.scorer, plan.launch))
            events.status("training")
            console.show_summary(assembly.facts)
            metrics, grave_warning = _train_and_save(plan, assembly, directory, resumption, events)
        except Cancel:
            console.say("Cancelled before the first step.")
            return TrainResult(path, cancelled=True)
        except Stopped as stop:
            step = assembly.runtime.state.global_step
            console.say(f"{stop.signal.name} stopped the run after step {step}, and no step is lost.")
            _say_how_to_resume(plan)
            mesh.wait()  # a launcher kills the others as soon as one exits
            raise stop.as_exit() from None

    state = assembly.runtime.state
    for report in plan.data.train_reports if plan.data.stream else []:
        for warning in report.warnings():
            logger.warning("In all, %s", warning)
    if reason := assembly.setup.objective.stop_reason:
        logger.warning("The run ended at step %d: %s.", state.global_step, reason)
    if grave_warning:
        logger.warning("%s", grave_warning)
    outcome = (
        "Cancelled" if events.cancelled else "Ended, but learned next to nothing" if grave_warning else "Done"
    )
    console.say(f"{outcome}: {display.in_one_line(metrics)}")
    if events.cancelled:
        _say_how_to_resume(plan)
    else:
        console.say(f"Saved in {shlex.quote(output_dir)}. {_pointer_to_report(plan)}")
        console.say("What may come next:")
        for words in next_commands(plan):
            console.say(f"  {shlex.join(['llmtune', *words])}", "bold")
    if upload and not events.cancelled:
        console.say(f"Uploaded to {upload.send(files.shareable(directory.path))}")
    is_whole = not (launch.placement.zero3 or launch.args.fsdp)
    model = assembly.runtime.scorer.for_inference() if is_whole else None
    return TrainResult(
        path, events.cancelled, state.global_step, metrics, state.log_history, model, plan.source.tokenizer
    )


def _pointer_to_report(plan: Plan) -> str:
    return f"The report is {shlex.quote(str(Path(plan.args.output_dir, REPORT)))}"


def _say_how_to_resume(plan: Plan) -> None:
    """The saved settings can repeat the command, unless it had a secret or an object in memory."""
    config = plan.config
    given = [
        config.model_name_or_path,
        config.tokenizer_name_or_path or "",
        *config.dataset,
        *config.eval_dataset.values(),
        *config.reward_function,
        *config.metric,
        *config.tools,
        config.environment or "",
    ]
    console.say(f"Saved in {shlex.quote(str(config.output_dir))}. {_pointer_to_report(plan)}")
    if (
        all(isinstance(each, str) for each in given)
        and plan.args.world_size == 1
        and not (config.hub_token or config.push_to_hub)
    ):
        command = shlex.join(["llmtune", str(Path(plan.args.output_dir, MANIFEST))])
        console.say(f"Run the same command again to continue, or:\n  {command}", "bold")
    else:
        console.say("Run the same command again to continue.", "bold")


def _as_saved(plan: Plan, directory: RunDirectory, upload: Upload | None) -> TrainResult:
    """Ends a run that was killed while its final files moved in. No weights are loaded."""
    state = TrainerState.load_from_json(directory.path / TRAINER_STATE)
    metrics = json.loads((directory.path / RESULTS).read_bytes())
    metrics_log = MetricsLog(directory.path, state, directory.writes)
    metrics_log.begin()
    metrics_log.add("finished", metrics)
    directory.end_publishing()
    console.say(f"Done: {display.in_one_line(metrics)}")
    console.say(f"Saved in {shlex.quote(str(directory.path))}. Only the final save was left to complete.")
    if upload:
        console.say(f"Uploaded to {upload.send(files.shareable(directory.path))}")
    return TrainResult(
        directory.path, False, state.global_step, metrics, state.log_history, None, plan.source.tokenizer
    )


def _train_and_save(
    plan: Plan, assembly: Assembly, directory: RunDirectory, resumption: Resumption, events: Events
) -> tuple[Metrics, str | None]:
    """Returns the results, and the warning that the run has learned nothing, if there is one."""
    args, runtime, start = plan.args, assembly.runtime, resumption.checkpoint
    settings = resolved_settings(plan.config, plan.source, assembly.chosen, plan.tuning.is_new_adapter)
    metrics_log = MetricsLog(directory.path, runtime.state, directory.writes)
    with ExitStack() as stack:
        stack.enter_context(signals.held_back())
        if directory.writes:
            stack.callback(restore_replaced, directory.path)
        shown = samples.describe(plan.first_examples(), plan.source.tokenizer)
        is_evaluated = bool(evaluation_at(runtime.state, runtime.state.global_step))
        directory.on_every_rank(lambda: directory.begin(settings, shown, start, is_evaluated))
        directory.on_every_rank(
            lambda: directory.settle_base(runtime.scorer.lm, plan.source, plan.tuning.changes_base)
        )
        metrics_log.begin()
        stack.enter_context(_logging_early_end(metrics_log))
        stack.enter_context(closing(assembly.setup.objective))
        mesh.wait()

        (enable_full_determinism if args.full_determinism else set_seed)(args.seed)
        engine = start_engine(assembly.setup, args, plan.max_steps)
        if args.neftune_noise_alpha is not None:
            stack.callback(
                deactivate_neftune, engine.model, activate_neftune(engine.model, args.neftune_noise_alpha)
            )
        if DebugOption.UNDERFLOW_OVERFLOW in args.debug:
            DebugUnderflowOverflow(engine.model)
        trackers = stack.enter_context(tracking(args, plan.config, settings))
        bar = display.ProgressDisplay(plan.stage.headline, plan.launch.flags.get("disable_tqdm", False))
        callbacks = [*trackers, *events.trainer_callbacks, stack.enter_context(closing(bar))]
        progress = Progress(plan, runtime.state, engine, callbacks, metrics_log, resumption.progress)
        report = _report(plan, assembly, directory, progress)
        checkpointer = Checkpointer(plan, assembly, engine, progress, report, resumption)
        checkpointer.restore()
        if not (start and start.is_in(directory.path)):
            report.write()

        try:
            metrics = trainer.train(plan, assembly, engine, progress, checkpointer)
            require_sound(plan, runtime)
        except UsageError:
            with suppress(UsageError):
                report.write()  # its curves show what led here
            raise
        metrics |= assembly.setup.objective.finish(metrics, plan.data.train, runtime)
        _save(plan, assembly, checkpointer, report, metrics, resumption, is_finished=not events.cancelled)
        metrics_log.add("cancelled" if events.cancelled else "finished", metrics)
        directory.end_publishing()
        if directory.writes and not events.cancelled:
            checkpointer.keep_only_best()
            log_model(args, directory, metrics)
    return metrics, progress.lookout.grave_warning


@contextmanager
def _logging_early_end(metrics_log: MetricsLog) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with suppress(UsageError):  # the disk may be what failed
            if isinstance(error, Cancel | Stopped | KeyboardInterrupt):
                metrics_log.add("cancelled" if isinstance(error, Cancel) else "stopped", {})
            else:
                cause = str(error) if isinstance(error, UsageError) else first_line(error)
                metrics_log.add("failed", {"error": redact(cause)})
        raise


def _report(plan: Plan, assembly: Assembly, directory: RunDirectory, progress: Progress) -> Report:
    reports = plan.data.train_reports + plan.data.eval_reports
    return Report(
        directory=directory,
        state=assembly.runtime.state,
        facts=assembly.facts,
        warnings=[warning for report in reports for warning in report.warnings()],
        signs=progress.lookout.warnings.values(),
        headline=plan.stage.headline,
        pair_scores=progress.pair_scores,
    )


def _save(
    plan: Plan,
    assembly: Assembly,
    checkpointer: Checkpointer,
    report: Report,
    metrics: Metrics,
    resumption: Resumption,
    is_finished: bool,
) -> None:
    directory, scorer, stage, source = report.directory, assembly.runtime.scorer, plan.stage, plan.source

    def write() -> None:
        staged = directory.path / atomic.SCRATCH / "final"
        directory.save_model(staged, scorer, source.tokenizer)
        if directory.writes:
            checkpointer.save_state(staged)
            if plan.config.plot_loss:
                charts.plot_loss(assembly.runtime.state.log_history, staged)
            saved = read_settings(directory.path / MANIFEST)
            card.Card(
                name=directory.path.name,
                source=source,
                run=saved,
                base=None if source.options.train_from_scratch else card.published_base(source),
                is_adapter=isinstance(scorer.lm, PeftModel),
                is_nested=bool(directory.nesting or source.images),
                has_bias=bool(scorer.value_head and scorer.value_head.bias),
                quantization=source.quantization,
                gives_scores=stage.gives_scores,
                closing=stage.preprocessor.renderer.closing
                if stage.preprocessor and stage.gives_scores
                else (),
                settings=[plan.config.in_effect(), saved],
            ).write(staged, {"Results": card.as_text(metrics), "Training": assembly.facts})
            report.write(metrics if is_finished else None)
            directory.publish(staged, metrics if is_finished else None, resumption.identity)

    directory.on_every_rank(write)
