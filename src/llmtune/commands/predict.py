"""Runs `llmtune predict`, which completes or scores each record, in order, as it goes."""

import itertools
import json
import logging
import shlex
from collections.abc import Generator, Iterator
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import Any

from llmtune.commands.inference.completions import Completing
from llmtune.commands.inference.inputs import Inputs
from llmtune.commands.inference.lines import LineMaker
from llmtune.commands.inference.model import Model
from llmtune.commands.inference.progress import Identity, LineWriter, Progress
from llmtune.commands.inference.scoring import Scoring
from llmtune.commands.output_file import Line, OutputFile
from llmtune.core import console, digests
from llmtune.core.config.command_options import Request
from llmtune.core.config.declaration import Resume
from llmtune.core.config.options import Config
from llmtune.core.text import counted
from llmtune.data.encoders.candidates import RankedCandidates
from llmtune.data.examples import Example
from llmtune.result import Prediction
from llmtune.rewards.user_code.calling import label_of

logger = logging.getLogger(__name__)

Batch = dict[int, list[Line]]  # by the index of their record


def run(request: Request) -> Iterator[Prediction]:
    """Yields each prediction once it is in `--output_file`, if there is one."""
    model, day = Model.open(request), Progress.of(request.output_file).day
    work = _Scores(request, model) if model.source.gives_scores else _Completions(request, model, day)
    output = OutputFile(request.output_file, work.inputs.files) if request.output_file else None
    writer = LineWriter(output, Progress(day=day, identity=_identify(request, model, work)))
    console.show_summary(model.summary)

    def add(batch: Batch, records: int) -> Iterator[Prediction]:
        """Gives a skipped record a line too, so that the places match, unless the lines are for training."""
        lines = [
            line
            for row in range(writer.progress.records, records)
            for line in batch.get(row, [] if request.keep else [{"row": row, work.blank: None}])
        ]
        writer.add(lines, records)
        return map(Prediction.of, lines)

    with writer.claiming(), model.running(), closing(work.batches(writer.progress)) as batches:
        yield from map(Prediction.of, writer.earlier_lines())
        for batch in batches:
            yield from add(batch, max(batch) + 1)
        yield from add({}, work.inputs.count)
    _report(request, writer.progress)


class _Completions:
    blank = "prediction"

    def __init__(self, request: Request, model: Model, day: date) -> None:
        preprocessor = Completing.open_template(model, day)
        self._work = Completing(request, model, preprocessor)
        self._maker = LineMaker(request, preprocessor, model.longest)
        self.inputs: Inputs = self._work.inputs
        self.reward_models = [reward.source for reward in self._work.rewards.models]

    def batches(self, progress: Progress) -> Generator[Batch, None, None]:
        for completions in self._work.batches(progress.records):
            groups = itertools.groupby(completions, key=lambda completion: completion.prompt.index)
            yield {row: self._maker.lines(list(group), progress.counts) for row, group in groups}


class _Scores:
    blank = "score"
    reward_models = ()

    def __init__(self, request: Request, model: Model) -> None:
        self._scoring = Scoring(request, model)
        self.inputs = self._scoring.read_inputs()

    def batches(self, progress: Progress) -> Generator[Batch, None, None]:
        for batch in self._scoring.batches(self.inputs, progress.records):
            yield {
                example.index: [{"row": example.index, **_scores(example, scores)}]
                for example, scores in batch
            }


def _scores(example: Example, scores: list[float]) -> Line:
    if not isinstance(example, RankedCandidates):
        return {"score": scores[0]}
    return {"scores": scores} if example.is_list else {"chosen_score": scores[0], "rejected_score": scores[1]}


def _identify(request: Request, model: Model, work: _Completions | _Scores) -> Identity:
    """Models and data are known by their content, so that they may move but not change."""
    values: dict[str, Any] = dict(request.shared) | dict(request)
    marked = Config.marked(Resume) | request.marked(Resume)
    settings = {name: values[name] for name in sorted(request.takes & values.keys() - marked.keys())}
    functions = request.shared.reward_function
    settings["reward_function"] = list(map(label_of, functions))
    settings |= {name: name == str(model.placement.precision) for name in ("bf16", "fp16")}
    files = [Path(spec.rpartition(":")[0]) for spec in functions if isinstance(spec, str) and ":" in spec]
    files = list(filter(Path.is_file, files))
    return Identity(
        settings=json.loads(json.dumps(settings, default=str)),
        inputs={
            "model_name_or_path": model.source.fingerprint(),
            "reward_model": [source.fingerprint() for source in work.reward_models],
            "dataset or the chat template": [work.inputs.count, work.inputs.digest],
        },
        code={file.name: digest for file, digest in zip(files, digests.of_files(files), strict=True)},
    )


def _report(request: Request, progress: Progress) -> None:
    for fate, count in sorted(progress.counts.items()):
        if count and " " in fate:
            logger.warning("%s of %s %s.", f"{count:,}", f"{progress.counts[fate.split()[0]]:,}", fate)
    if request.output_file:
        noun = {None: "line", "pairs": "pair"}.get(request.keep, "chat")
        console.say(f"Wrote {counted(progress.lines, noun)} to {shlex.quote(request.output_file)}.")
