"""Says what a run achieved: its own results, and those that `llmtune eval` has recorded in it since."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from llmtune.core.config.yaml_files import read_mapping
from llmtune.core.file_names import EVALUATIONS
from llmtune.core.upgrade.metrics import metrics_upgrade
from llmtune.errors import UsageError

logger = logging.getLogger(__name__)

_COST = re.compile(r"(runtime|_per_second|flos|epoch|tokens_seen|_(mem|cpu|gpu)_\w+|before_init_mem_\w+)$")
_LOWER_IS_BETTER = ("loss", "perplexity", "kl", "judge_no_verdict", "bits_per_byte")


def is_greater_better(metric: str) -> bool:
    """Returns the default of `--greater_is_better`, which goes by the metric's name."""
    return not metric.endswith(_LOWER_IS_BETTER)


def results_in(metrics: Mapping[str, float]) -> dict[str, float]:
    """Returns the metrics that say how good the model is, with those on held-out data first."""
    results = [name for name in metrics if not _COST.search(name)]
    rank = {name: 0 if name.startswith("eval_") else 2 if name == "train_loss" else 1 for name in results}
    return {name: metrics[name] for name in sorted(results, key=rank.__getitem__)}


def costs_in(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if _COST.search(name)}


@dataclass(frozen=True)
class EvalRecord:
    """An evaluation is recorded without its items, so it can go into a model card."""

    task: str
    data: str  # the files' names
    count: int
    metrics: dict[str, float]  # the first is the headline
    intervals: dict[str, list[float]]
    flags: dict[str, str]  # those that were given, and that may change the result
    base: dict[str, float]  # the metrics of the base model, if it was compared
    trained_on: str | None = None  # how many of the records, if any

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=2, ensure_ascii=False) + "\n"

    def lines(self) -> dict[str, str]:
        lines = {"data": f"{self.data}, {self.count:,} items, --task {self.task}", **self.flags}
        lines |= {"trained on": self.trained_on} if self.trained_on else {}
        for name, value in self.metrics.items():
            interval = (
                " (95% interval {:.4g} to {:.4g})".format(*self.intervals[name])
                if name in self.intervals
                else ""
            )
            lines[name] = f"{value:.4g}{interval}" + (
                f"; base {self.base[name]:.4g}" if name in self.base else ""
            )
        return lines


def evaluations_of(run: Path) -> dict[str, EvalRecord]:
    found, upgrade = {}, metrics_upgrade(run)
    for path in sorted((run / EVALUATIONS).glob("*.json")):
        try:
            record = read_mapping(path)
            record |= {name: upgrade(record[name]) for name in ("metrics", "intervals", "base")}
            found[path.stem] = EvalRecord(**record)
        except (TypeError, KeyError, AttributeError, UsageError):
            logger.warning("%s is no record of an evaluation, and is left out.", path)
    return found
