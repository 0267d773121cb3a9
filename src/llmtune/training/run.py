"""Takes a run from its settings to its saved weights. It is the same for every stage."""

import json
import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from peft import PeftModel
from transformers import TrainerCallback, TrainerState, enable_full_determinism, set_seed
from transformers.debug_utils import DebugOption, DebugUnderflowOverflow
from transformers.integrations.neftune import activate_neftune, deactivate_neftune

from llmtune.callbacks import Callback, Cancel, ParameterCounts
from llmtune.core import atomic, console, out_of_memory
from llmtune.core.config.options import Config
from llmtune.core.config.yaml_files import read_settings
from llmtune.core.file_names import MANIFEST, RESULTS, TRAINER_STATE
from llmtune.core.redaction import redact
from llmtune.distributed import peers, signals
from llmtune.distributed.mesh import mesh
from llmtune.errors import Stopped, UsageError, first_line
from llmtune.models.modules import count_parameters
from llmtune.models.wrapper import ModelWrapper
from llmtune.result import TrainResult
from llmtune.runs.report import card, charts, samples
from llmtune.runs.store import files
from llmtune.runs.store.directory import RunDirectory, restore_replaced
from llmtune.runs.store.logs import MetricsLog
from llmtune.runs.store.manifest import resolved_settings
from llmtune.runs.store.upload import Upload
from llmtune.runs.store.writers import lock_copies
from llmtune.training.checkpoint import disk
from llmtune.training.checkpoint.checkpointer import Checkpointer, assert_finite
from llmtune.training.checkpoint.resume import choose_checkpoint, identify
from llmtune.training.launch import launching
from llmtune.training.loading import load_model
from llmtune.training.loss import Metrics
from llmtune.training.memory.packer import Packer
from llmtune.training.monitor import display
from llmtune.training.monitor.events import Events
from llmtune.training.monitor.monitor import Monitor
from llmtune.training.monitor.trackers import log_model, tracking
from llmtune.training.plan import Plan, make_plan
from llmtune.training.splitting import split_noise, split_sequences
from llmtune.training.stage import Stage
from llmtune.training.trainer import Trainer

logger = logging.getLogger(__name__)


def run(stage: type[Stage], config: Config, callbacks: Sequence[Callback | TrainerCallback]) -> TrainResult:
    if config.output_dir is None:
        raise UsageError("--output_dir is required.")
    events, path = Events(callbacks), Path(config.output_dir).resolve()
    with launching(stage, config) as launch, ExitStack() as stack:
        stack.enter_context(peers.watching())
        timeout = timedelta(seconds=launch.args.ddp_timeout)
        stack.enter_context(mesh.with_sequence_axis(config.sequence_parallel_size, timeout))
        launch = launch.saving_on_each_node(lock_copies(path, launch.args.local_process_index == 0, stack))
        writes = launch.args.should_save
        mesh.gather(lambda: restore_replaced(path) if writes else None)  # after a kill
        directory = RunDirectory(config.output_dir, config.overwrite_output_dir, writes)
        try:
            plan, start = stack.enter_context(closing(make_plan(stage, launch, events))), None
            was_saving = directory.complete_publishing() == (identity := identify(plan))
            if not was_saving:
                directory.refuse_if_finished()
                start = choose_checkpoint(plan, directory, identity)
                # The choices of a run that is not continued do not hold.
                if not start and mesh.all_reduce_max(bool(plan.source.options.resumed_run)):
                    plan = stack.enter_context(closing(make_plan(stage, launch.starting_over(), events)))
                    identity = identify(plan)
            upload = Upload(path, config, config.hub_token) if config.push_to_hub and mesh.rank == 0 else None
            if was_saving:
                result = _as_saved(plan, directory)
            else:
                with out_of_memory.advising(out_of_memory.FOR_WEIGHTS):
                    result = _train(plan, Checkpointer(plan, directory, identity, start), events)
        except Cancel:
            console.say("Cancelled before the first step.")
            return TrainResult(path, cancelled=True)
    if upload and not result.cancelled:
        console.say(f"Uploaded to {upload.send(files.shareable(path))}")
    return result


def _train(plan: Plan, checkpointer: Checkpointer, events: Events) -> TrainResult:
    directory = checkpointer.directory
    events.status("loading weights")
    model = load_model(plan)
    split_sequences(model, plan.stage.auxiliary_models, plan.data.first_text)
    events.parameters(counts := ParameterCounts(*count_parameters(model)))
    packer = Packer(plan, model, checkpointer.start)
    directory.on_every_rank(lambda: disk.require_room(directory.path, model, plan.launch))
    events.status("training")
    console.show_summary(summary := _summary(plan, model, counts, packer))
    monitor = Monitor(plan, directory, summary, checkpointer.start)

    try:
        with _started(plan, model, packer, monitor, checkpointer, events) as trainer:
            metrics = _train_and_report(trainer)
            metrics |= plan.stage.finish(metrics, trainer)
            _save(trainer, metrics, is_finished=not events.cancelled)
    except Stopped as stop:
        display.say_stopped(plan, stop, monitor.state.global_step)
        mesh.barrier()  # a launcher kills the others as soon as one exits
        raise stop.as_exit() from None

    state = monitor.state
    display.say_outcome(plan, metrics, monitor, events.cancelled)
    lm = None if plan.launch.placement.is_sharded else model.for_inference()
    tokenizer = plan.source.tokenizer
    return TrainResult(
        directory.path, events.cancelled, state.global_step, metrics, state.log_history, lm, tokenizer
    )


def _summary(plan: Plan, model: ModelWrapper, counts: ParameterCounts, packer: Packer) -> dict[str, str]:
    layout = model.paths.describe(model.lm) + (", shifted in training" if model.shifts_attention else "")
    method = plan.tuning.method.describe(model.lm)
    return {
        **plan.summary(),
        "tuning": f"{method}; {counts.trainable:,} of {counts.total:,} parameters",
        **({"router loss": f"weighted by {model.router_weight:g}"} if model.router_weight else {}),
        "hardware": str(plan.launch),
        "micro-batch": f"{layout}; {packer}",
    }


@contextmanager
def _started(
    plan: Plan,
    model: ModelWrapper,
    packer: Packer,
    monitor: Monitor,
    checkpointer: Checkpointer,
    events: Events,
) -> Iterator[Trainer]:
    """Takes over the run's directory, and starts the engine and the trackers."""
    args, directory = plan.args, checkpointer.directory
    args.activation_checkpointing = packer.savings.checkpointed_layers > 0  # for callbacks and trackers
    fitted = {"micro_batch_tokens": packer.tokens, "activation_checkpointing": args.activation_checkpointing}
    chosen = plan.launch.flags | plan.chosen | fitted | {"gives_scores": plan.stage.gives_scores or None}
    settings = resolved_settings(plan.config, plan.source, chosen, plan.tuning.is_new_adapter)
    first_examples = samples.describe(plan.first_examples(), plan.source.tokenizer)
    is_evaluated = bool(monitor.evaluation_at(monitor.state.global_step))
    with ExitStack() as stack:
        stack.enter_context(signals.held_back())
        if directory.writes:
            stack.callback(restore_replaced, directory.path)
        directory.on_every_rank(
            lambda: directory.begin(settings, first_examples, checkpointer.start, is_evaluated)
        )
        directory.on_every_rank(
            lambda: directory.settle_base(model.lm, plan.source, plan.tuning.changes_base)
        )
        monitor.log_file.begin()
        stack.enter_context(_logging_early_end(monitor.log_file))
        mesh.barrier()

        (enable_full_determinism if args.full_determinism else set_seed)(args.seed)
        split_noise(plan.config, args.seed, args.device)
        trainer = Trainer(plan, model, packer, monitor, checkpointer)
        lm = trainer.engine.model.lm
        if args.neftune_noise_alpha is not None:
            # NEFTune divides by the root of the number of tokens that this rank has.
            alpha = args.neftune_noise_alpha / mesh.sequence.size**0.5
            stack.callback(deactivate_neftune, lm, activate_neftune(lm, alpha))
        if DebugOption.UNDERFLOW_OVERFLOW in args.debug:
            DebugUnderflowOverflow(lm)
        bar = display.ProgressDisplay(
            plan.stage.progress_metrics, plan.launch.flags.get("disable_tqdm", False)
        )
        monitor.callbacks += stack.enter_context(tracking(args, plan.config, settings))
        monitor.callbacks += [*events.trainer_callbacks, stack.enter_context(closing(bar))]
        yield trainer


@contextmanager
def _logging_early_end(log_file: MetricsLog) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with suppress(UsageError):  # the disk may be what failed
            if isinstance(error, Cancel | Stopped | KeyboardInterrupt):
                log_file.add("cancelled" if isinstance(error, Cancel) else "stopped", {})
            else:
                cause = str(error) if isinstance(error, UsageError) else first_line(error)
                log_file.add("failed", {"error": redact(cause)})
        raise


def _train_and_report(trainer: Trainer) -> Metrics:
    start, report = trainer.checkpointer.start, trainer.monitor.report
    if not (start and start.is_in(report.directory.path)):
        report.write()
    try:
        metrics = trainer.train()
        assert_finite(trainer)
    except UsageError:
        with suppress(UsageError):
            report.write()  # its curves show what led here
        raise
    return metrics


def _save(trainer: Trainer, metrics: Metrics, is_finished: bool) -> None:
    plan, monitor, directory = trainer.plan, trainer.monitor, trainer.checkpointer.directory
    staged, results = directory.path / atomic.SCRATCH / "final", metrics if is_finished else None
    if ending := display.describe_ending(monitor):
        monitor.report.summary["ending"] = ending

    def write() -> None:
        directory.save_model(staged, trainer.model, plan.source.tokenizer)
        if directory.writes:
            monitor.save_state(staged)
            monitor.save_jackknife(staged)
            if plan.config.plot_loss:
                charts.plot_loss(monitor.state.log_history, staged)
            sections = {"Results": card.as_text(metrics), "Training": monitor.report.summary}
            _card(plan, trainer.model, directory).write(staged, sections)
            monitor.report.write(results)
            directory.commit(staged, results, trainer.checkpointer.identity)

    directory.on_every_rank(write)
    directory.on_every_rank(directory.move_in)
    reason = {"stop_reason": monitor.stop_reason} if monitor.stop_reason else {}
    monitor.log_file.add("finished" if is_finished else "cancelled", {**metrics, **reason})
    directory.end_publishing()
    if directory.writes and is_finished:
        trainer.checkpointer.keep_only_best()
        log_model(plan.args, directory, metrics)


def _card(plan: Plan, model: ModelWrapper, directory: RunDirectory) -> card.Card:
    source, gives_scores, saved = (
        plan.source,
        plan.stage.gives_scores,
        read_settings(directory.path / MANIFEST),
    )
    return card.Card(
        name=directory.path.name,
        source=source,
        run=saved,
        base=None if source.options.train_from_scratch else card.published_base(source),
        is_adapter=isinstance(model.lm, PeftModel),
        is_nested=bool(directory.nesting or source.images),
        has_bias=bool(model.value_head and model.value_head.bias),
        quantization=source.quantization,
        gives_scores=gives_scores,
        closing=plan.preprocessor.renderer.closing if plan.preprocessor and gives_scores else (),
        settings=[plan.settings, saved],
    )


def _as_saved(plan: Plan, directory: RunDirectory) -> TrainResult:
    """Ends a run that was killed while its final files moved in. No weights are loaded."""
    state = TrainerState.load_from_json(directory.path / TRAINER_STATE)
    metrics = json.loads((directory.path / RESULTS).read_bytes())
    log_file = MetricsLog(directory.path, state, directory.writes)
    log_file.begin()
    log_file.add("finished", metrics)
    directory.end_publishing()
    console.say(f"Done: {display.in_one_line(metrics)}")
    console.say(f"Saved in {shlex.quote(str(directory.path))}. Only the final save was left to complete.")
    tokenizer = plan.source.tokenizer
    return TrainResult(directory.path, False, state.global_step, metrics, state.log_history, None, tokenizer)
