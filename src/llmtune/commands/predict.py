"""Runs `llmtune predict`, which gives a prediction for each record, in order, as it goes."""

import itertools
import logging
import shlex
from collections.abc import Iterator
from contextlib import nullcontext

from llmtune.commands.inference.completions import Completing
from llmtune.commands.inference.model import Model
from llmtune.commands.inference.scoring import Scored, Scoring
from llmtune.commands.output_file import OutputFile, as_line
from llmtune.core import console
from llmtune.core.config.command_options import Request
from llmtune.core.text import counted
from llmtune.data.encoders.candidates import RankedCandidates
from llmtune.result import Prediction

logger = logging.getLogger(__name__)


def run(request: Request) -> Iterator[Prediction]:
    """Yields each prediction once it is in `--output_file`, if there is one."""
    model = Model.open(request)
    if model.source.gives_scores:
        scoring = Scoring(request, model)
        inputs, blank = scoring.read_inputs(), "score"
        predictions = _scores(scoring.batches(inputs))
    else:
        work = Completing(request, model, Completing.open_template(model))
        inputs = work.inputs
        blank = "prediction"
        predictions = _completions(work)
    output = OutputFile(request.output_file, inputs.files) if request.output_file else None
    console.show_summary(model.summary)

    unfinished = 0
    with model.running():
        first = next(predictions)  # so that a model that fails to load costs no earlier results
        with output.writing() if output else nullcontext() as file:
            for prediction in _without_gaps(itertools.chain([first], predictions), inputs.count):
                if file:
                    print(
                        as_line({"row": prediction.row, **(prediction.as_json() or {blank: None})}), file=file
                    )
                unfinished += prediction.stopped is False
                yield prediction
    if unfinished:
        logger.warning(
            "%d completions were cut off by --max_new_tokens, --cutoff_len or the model's limit.", unfinished
        )
    if request.output_file:
        console.say(f"Wrote {counted(inputs.count, 'line')} to {shlex.quote(request.output_file)}.")


def _without_gaps(predictions: Iterator[Prediction], count: int) -> Iterator[Prediction]:
    """Adds an empty prediction for each skipped record, so that the places match those of the records."""
    row = 0
    for prediction in predictions:
        yield from map(Prediction, range(row, prediction.row))
        yield prediction
        row = prediction.row + 1
    yield from map(Prediction, range(row, count))


def _completions(work: Completing) -> Iterator[Prediction]:
    for completion in itertools.chain.from_iterable(work.batches()):
        yield Prediction(
            completion.prompt.index,
            completion.text,
            completion.stopped,
            completion.tool_calls,
            completion.metrics.get("reward"),
            reasoning=completion.reasoning,
        )


def _scores(batches: Iterator[list[Scored]]) -> Iterator[Prediction]:
    for example, scores in itertools.chain.from_iterable(batches):
        if not isinstance(example, RankedCandidates):
            yield Prediction(example.index, score=scores[0])
        elif example.is_list:
            yield Prediction(example.index, scores=scores)
        else:
            yield Prediction(example.index, chosen_score=scores[0], rejected_score=scores[1])
