"""`llmtune predict`: a JSON line for each row, in order, written as it goes."""

import itertools
import logging
import shlex
from collections.abc import Iterator
from typing import Any

from llmtune.config.command_options import Request
from llmtune.data.encoders.candidates import RankedCandidates
from llmtune.plurals import counted
from llmtune.runs.output import Output, as_line
from llmtune.serving.completions import Answering
from llmtune.serving.model import Model
from llmtune.serving.scoring import Scoring
from llmtune.training import terminal

logger = logging.getLogger(__name__)


def run(request: Request) -> None:
    assert request.output_file is not None
    model = Model.open(request)
    work = Scoring(request, model) if model.source.gives_scores else Answering(request, model)
    output = Output(request.output_file, work.rows.files)
    terminal.show_facts(model.facts)

    lines, blank = (_scores(work), "score") if isinstance(work, Scoring) else (_answers(work), "prediction")
    written = unfinished = 0
    with model.running():
        first = next(lines)  # so that a model that fails to load costs no earlier results
        with output.writing() as file:
            for line in itertools.chain([first], lines, [None]):
                # A row that was skipped keeps its line, so that lines and rows stay side by side.
                for row in range(written, line["row"] if line else work.rows.count):
                    print(as_line({"row": row, blank: None}), file=file)
                if line:
                    print(as_line(line), file=file)
                    written, unfinished = line["row"] + 1, unfinished + (line.get("stopped") is False)
    if unfinished:
        logger.warning(
            "%d answers were cut off by --max_new_tokens, --cutoff_len or the model's length.", unfinished
        )
    terminal.say(f"Wrote {counted(work.rows.count, 'line')} to {shlex.quote(request.output_file)}.")


def _answers(work: Answering) -> Iterator[dict[str, Any]]:
    for answer, score in itertools.chain.from_iterable(work.batches()):
        line = {"row": answer.prompt.index, "prediction": answer.text, "stopped": answer.stopped}
        yield line if score is None else line | {"score": score}


def _scores(work: Scoring) -> Iterator[dict[str, Any]]:
    for example, scores in itertools.chain.from_iterable(work.batches()):
        if not isinstance(example, RankedCandidates):
            yield {"row": example.index, "score": scores[0]}
        elif example.is_list:
            yield {"row": example.index, "scores": scores}
        else:
            yield {"row": example.index, "chosen_score": scores[0], "rejected_score": scores[1]}
