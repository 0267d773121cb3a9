"""Runs a check from start to end."""

import functools
import json
import logging
import os
from pathlib import Path
from typing import Any

import datasets
from transformers import PreTrainedTokenizerBase

from llmtune.commands.check.costs import cost_findings, costs_in_words
from llmtune.commands.check.dataset_stats import examples_of
from llmtune.commands.check.estimate import Estimate
from llmtune.commands.check.findings import findings, in_words
from llmtune.commands.check.other_gpus import as_run_here, deployment_on, for_training
from llmtune.commands.check.trial import trial
from llmtune.commands.output_file import OutputFile
from llmtune.core import console
from llmtune.core.config.options import Config
from llmtune.core.gpus import Gpus
from llmtune.data.examples import from_row
from llmtune.data.images.ids import keys_in, with_placeholder
from llmtune.data.images.reader import ImageReader
from llmtune.data.readers.sources import open_source
from llmtune.distributed.mesh import check_sequence_size, mesh
from llmtune.errors import UsageError
from llmtune.models.loading.locations import weight_files
from llmtune.result import CheckResult, Match, Sample
from llmtune.runs.report import samples
from llmtune.runs.store.directory import RunDirectory
from llmtune.training.checkpoint.resume import choose_checkpoint, identify
from llmtune.training.launch import launching
from llmtune.training.memory.deployment import Deployment
from llmtune.training.memory.state import state_of
from llmtune.training.memory.trace import Tracer
from llmtune.training.monitor.events import Events
from llmtune.training.plan import Plan, make_plan
from llmtune.training.stage import Stage

logger = logging.getLogger(__name__)


def run(
    stage: type[Stage], config: Config, dump: str | None, with_trial: bool, gpus: str | None
) -> CheckResult:
    """Prints the findings, and returns them."""
    rented = None if gpus is None else for_training(Gpus.parse(str(gpus)), config)
    if rented and with_trial:
        raise UsageError("--trial measures this machine, so it cannot go with --gpus.")
    with launching(stage, as_run_here(config, rented) if rented else config, dry=True) as launch:
        if launch.config.num_processes:  # or the job may yet be started by a launcher
            check_sequence_size(config.sequence_parallel_size, launch.processes)
        plan = make_plan(stage, launch, Events([]))
        deployment = deployment_on(rented, plan, config) if rented else Deployment.of(plan)
        tracer = Tracer(plan)
        estimate = Estimate.of(tracer, plan, deployment, state_of(plan, tracer.lm, deployment))
        found = findings(plan) | cost_findings(tracer, estimate, rented)
        found["summary"] |= plan.stage.dry_run(plan.first_examples()[0])
        if dump:
            _dump(plan, dump if mesh.rank == 0 else os.devnull)  # all ranks read a stream together
        if not rented:  # or the weights and the run's directory are on that other machine
            _refuse_what_training_would(plan)
        if with_trial:
            found["trial"] = trial(plan, estimate.micro_batches.largest)
    samples.show(plan.first_examples(), plan.source.tokenizer)
    console.show_summary(in_words(found) | costs_in_words(found))
    if plan.data.stream:
        logger.info("The counts are of the first %d examples of the stream.", found["examples"])
    reports = plan.data.train_reports
    return CheckResult(
        **{name: found[name] for name in ("examples", "tokens", "trained_tokens", "steps")},
        dropped=sum(report.records - report.kept for report in reports),
        cut=sum(report.cut for report in reports),
        warnings=[warning for report in reports + plan.data.eval_reports for warning in report.warnings()],
        memory_bytes=found["memory"]["estimate_bytes"],
        available_bytes=deployment.capacity,
        findings=found,
        example=functools.partial(_example, plan.data.train, plan.source.tokenizer, plan.images),
        duplicates=[Match(**duplicate) for duplicate in found["duplicate_records"]],
        leaks=[Match(**leak) for leak in found["leaks"]],
    )


def _example(
    data: datasets.Dataset, tokenizer: PreTrainedTokenizerBase, images: ImageReader | None, index: int
) -> list[Sample]:
    example = from_row(data[index])
    return [
        sample._replace(images=list(map(images.open, keys_in(sequence.ids)))) if images else sample
        for sample, sequence in zip(samples.decode(example, tokenizer), example.sequences, strict=True)
    ]


def _refuse_what_training_would(plan: Plan) -> None:
    config = plan.config
    for _, source in plan.sources:
        is_trained_anew = config.train_from_scratch and source is plan.source
        if source.origin and not source.origin.revision and not is_trained_anew:
            weight_files(source.origin, source.options)
    if config.output_dir:
        directory = RunDirectory(config.output_dir, config.overwrite_output_dir, writes=False)
        choose_checkpoint(plan, directory, identify(plan))


def _dump(plan: Plan, name: str) -> None:
    config, data, read = plan.config.for_data(), plan.data, list[Path]()
    if Path(name).exists():
        sources = [open_source(spec, config) for spec in config.dataset]
        sources += [open_source(spec, config, for_training=False) for spec in config.eval_dataset.values()]
        read = [file for source in sources for file in source.paths]
    with OutputFile(name, read, "--dump").writing() as file:
        for example in data.stream.first_pass() if data.stream else examples_of(data.train):
            for sequence in example.sequences:
                line: dict[str, Any] = {
                    "row": example.index,
                    "input_ids": sequence.ids,
                    "labels": sequence.labels,
                }
                if plan.images:
                    line["input_ids"] = with_placeholder(sequence.ids, plan.images.placeholder)
                    line["images"] = [f"{key:015x}" for key in keys_in(sequence.ids)]
                print(
                    json.dumps(line | {"context": sequence.context} if sequence.context else line), file=file
                )
