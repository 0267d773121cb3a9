"""Runs `llmtune predict`, which writes a JSON line for each record, in order, as it goes."""

import itertools
import logging
import shlex
from collections.abc import Iterator
from typing import Any

from llmtune.config.command_options import Request
from llmtune.data.encoders.candidates import RankedCandidates
from llmtune.plurals import counted
from llmtune.runs.output import Output, as_line
from llmtune.serving.completions import Completing
from llmtune.serving.model import Model
from llmtune.serving.scoring import Scoring
from llmtune.training import terminal

logger = logging.getLogger(__name__)


def run(request: Request) -> None:
    assert request.output_file is not None
    model = Model.open(request)
    work = Scoring(request, model) if model.source.gives_scores else Completing(request, model)
    output = Output(request.output_file, work.inputs.files)
    terminal.show_facts(model.facts)

    lines, blank = (
        (_scores(work), "score") if isinstance(work, Scoring) else (_completions(work), "prediction")
    )
    written = unfinished = 0
    with model.running():
        first = next(lines)  # so that a model that fails to load costs no earlier results
        with output.writing() as file:
            for line in itertools.chain([first], lines, [None]):
                # A skipped record keeps its line, so that line numbers match record numbers.
                for index in range(written, line["row"] if line else work.inputs.count):
                    print(as_line({"row": index, blank: None}), file=file)
                if line:
                    print(as_line(line), file=file)
                    written, unfinished = line["row"] + 1, unfinished + (line.get("stopped") is False)
    if unfinished:
        logger.warning(
            "%d completions were cut off by --max_new_tokens, --cutoff_len or the model's limit.", unfinished
        )
    terminal.say(f"Wrote {counted(work.inputs.count, 'line')} to {shlex.quote(request.output_file)}.")


def _completions(work: Completing) -> Iterator[dict[str, Any]]:
    for completion, score in itertools.chain.from_iterable(work.batches()):
        line = {"row": completion.prompt.index, "prediction": completion.text, "stopped": completion.stopped}
        yield line if score is None else line | {"score": score}


def _scores(work: Scoring) -> Iterator[dict[str, Any]]:
    for example, scores in itertools.chain.from_iterable(work.batches()):
        if not isinstance(example, RankedCandidates):
            yield {"row": example.index, "score": scores[0]}
        elif example.is_list:
            yield {"row": example.index, "scores": scores}
        else:
            yield {"row": example.index, "chosen_score": scores[0], "rejected_score": scores[1]}
