"""Writes an evaluation's HTML page, and records its results in the run that was evaluated."""

import itertools
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from llmtune.commands.evaluation.tables import classes_of, commonest_confusions
from llmtune.commands.inference.inputs import dataset_names
from llmtune.commands.inference.model import BASE, Model
from llmtune.commands.output_file import OutputFile
from llmtune.core.config.command_options import Request
from llmtune.core.file_names import EVALUATIONS, RESULTS
from llmtune.core.redaction import redact
from llmtune.errors import UsageError
from llmtune.result import CONFIDENCE, EvalResult
from llmtune.rewards.items import Item
from llmtune.runs.report import pages
from llmtune.runs.store.outcome import EvalRecord, evaluations_of

logger = logging.getLogger(__name__)

_FAILURES_SHOWN, _LONGEST_NAME = 200, 80
_SUFFIXES = re.compile(r"\.\w+(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)
# These do not change the result, or are recorded in another form.
_NOT_RECORDED = {
    *("model_name_or_path", "dataset", "dataset_dir", "task", "compare", "metric"),
    *("output_file", "report_file"),
    *("hub_token", "cache_dir", "judge_url", "generation_batch_size", "micro_batch_tokens", "use_cpu"),
}


class EvalReport:
    """It is made before the work starts, so that a wrong `--report_file` shows at once."""

    def __init__(self, request: Request, model: Model, files: Sequence[Path]) -> None:
        self._request, self._files, location = request, files, model.source.location
        is_finished = location and model.source.run and Path(location.name, RESULTS).is_file()
        run = Path(location.name) if location and is_finished else None
        sets = dataset_names(request.shared.dataset)
        self._data = ", ".join(sets or request.task)
        tasks = [] if request.task == ["generation"] else request.task
        name = _as_file_name([*tasks, *(_SUFFIXES.sub("", dataset) for dataset in sets)])
        self._record = run and run / EVALUATIONS / f"{name}.json"
        self._is_in_run = False

        if request.report_file:
            self._page = Path(request.report_file)
            if request.output_file and self._page.resolve() == Path(request.output_file).resolve():
                raise UsageError("--report_file and --output_file name the same file.")
            OutputFile(request.report_file, files, "--report_file")
        elif (beside := Path(request.output_file or "")).suffix.lower() == ".json":
            self._page = beside.with_suffix(".eval.html")
        elif run:
            self._is_in_run = True
            as_typed = Path(model.name) if Path(model.name).resolve() == run else run
            self._page = as_typed / EVALUATIONS / f"{name}.html"
        else:
            self._page = Path(EVALUATIONS, f"{_as_file_name([Path(model.name).name, name])}.html")

    def write(
        self,
        result: EvalResult,
        names: Sequence[str],
        done: Sequence[list[Item]],
        summaries: Sequence[Mapping[str, str]],
    ) -> Path | None:
        """Returns the page's path. A folder that cannot be written does not cost the results."""
        by_key = [{item.key: item.case for item in items} for items in done]
        cases = {key: case for key, case in by_key[0].items() if case}
        failed = sorted((key for key in cases if cases[key].failure), key=lambda key: cases[key].score)
        has_spread = len({case.score for case in cases.values()}) > 1  # as rewards have, which never fail
        listed = failed or (sorted(cases, key=lambda key: cases[key].score) if has_spread else [])
        page = pages.render(
            "eval.html",
            result=result,
            models=[result, *result.compared],
            data=self._data,
            scales={name: _scale(name, result) for name in names},
            confidence=f"{CONFIDENCE:.0%}",
            confusion={
                name: (table, classes_of(table), commonest_confusions(table))
                for name, table in result.confusion.items()
            },
            graded=len(cases),
            failed=len(failed),
            failures={key: [model_cases[key] for model_cases in by_key] for key in listed[:_FAILURES_SHOWN]},
            summaries=summaries,
        )
        if self._record:
            record = self._as_record(result, names)
            path = _path_for(record, self._record)
            self._save(path, redact(record.as_json()))
            self._page = self._page.with_stem(path.stem) if self._is_in_run else self._page
        return self._page if self._save(self._page, page) else None

    def _save(self, path: Path, text: str) -> bool:
        try:
            with OutputFile(str(path), self._files, "The file").writing() as file:
                file.write(text)
        except UsageError as error:
            logger.warning("%s", error)
            return False
        return True

    def _as_record(self, result: EvalResult, names: Sequence[str]) -> EvalRecord:
        request = self._request
        values = dict(request.shared) | request.shared.trainer | dict(request)
        compared = dict(zip(request.compare, result.compared, strict=True))
        return EvalRecord(
            task=result.task,
            data=self._data,
            count=result.count,
            metrics={name: result.metrics[name] for name in names},
            intervals={name: list(result.intervals[name]) for name in names if name in result.intervals},
            flags={name: _as_flag(values[name]) for name in sorted(request.flags_set - _NOT_RECORDED)},
            base=compared[BASE].metrics if BASE in compared else {},
            trained_on=str(result.overlap) if result.overlap and result.overlap.prompt_in_training else None,
        )


def _path_for(record: EvalRecord, path: Path) -> Path:
    """An evaluation replaces only one of the same kind. Any other gets a number."""

    def kind(evaluation: EvalRecord) -> tuple[object, ...]:
        return evaluation.task, evaluation.data, evaluation.count, evaluation.flags, list(evaluation.metrics)

    earlier = evaluations_of(path.parent.parent)
    new = kind(EvalRecord(**json.loads(redact(record.as_json()))))
    names = itertools.chain([path.stem], (f"{path.stem}-{number}" for number in itertools.count(2)))
    return path.with_stem(next(name for name in names if name not in earlier or kind(earlier[name]) == new))


def _as_flag(value: object) -> str:
    """Leaves out folders, because the record may go into a model card."""
    if isinstance(value, list):
        return ",".join(map(_as_flag, value))
    if isinstance(value, str) and os.path.exists(re.sub(r"(?<=\.py):\w+$", "", value)):  # noqa: PTH110
        return Path(value).name
    return getattr(value, "__name__", str(value))


def _as_file_name(parts: Sequence[str]) -> str:
    return re.sub(r"[^\w.]+", "-", "-".join(parts)).strip("-.")[:_LONGEST_NAME] or "eval"


def _scale(name: str, result: EvalResult) -> tuple[float, float]:
    """Returns the values at the two ends of a metric's axis. A rate's are 0 and 1."""
    models = [model for model in (result, *result.compared) if name in model.metrics]
    values = [value for model in models for value in (model.metrics[name], *model.intervals.get(name, ()))]
    return min(0, *values), max(1, *values)
