"""Defines what the Python functions return."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

CONFIDENCE = 0.95  # of every interval


@dataclass(frozen=True)
class TrainResult:
    """A run that was cancelled before training has no steps, metrics, model or tokenizer.

    Under ZeRO-3 and FSDP there is no model either, because no process holds all of it. Nor is there one
    if the command only completed a final save that had been killed. A run that started its
    own processes has neither a model nor a tokenizer.
    """

    output_dir: Path
    cancelled: bool = False
    steps: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list, repr=False)
    model: PreTrainedModel | PeftModel | None = field(default=None, repr=False)
    tokenizer: PreTrainedTokenizerBase | None = field(default=None, repr=False)

    def __fspath__(self) -> str:
        """Lets the result stand for its run, wherever a model is named."""
        return str(self.output_dir)


class Sample(NamedTuple):
    """A sample is one sequence of an example, as the model sees it."""

    record: int  # its index, from 0
    tokens: int
    trained_tokens: int
    spans: list[tuple[str, bool]]  # pieces of its text, and whether loss falls on each
    images: Sequence[Any] = ()  # as PIL images, before the model's processor


class Match(NamedTuple):
    """A match names a record, and a training record that is like it."""

    record: str  # such as "chats.jsonl, line 7"
    other: str
    kind: str  # "same" apart from letter case, spacing and punctuation; "near"; or only the "prompt"
    text: str  # the start of the record


@dataclass(frozen=True)
class CheckResult:
    examples: int
    tokens: int
    trained_tokens: int
    steps: int
    dropped: int  # records of the training data
    cut: int
    warnings: list[str]  # about the data
    memory_bytes: int  # the estimated peak of one device
    available_bytes: int
    findings: dict[str, Any] = field(repr=False)  # all that `llmtune check --json` prints
    # It decodes the training example with this index. A pair has two samples.
    example: Callable[[int], list[Sample]] | None = field(default=None, repr=False, compare=False)
    duplicates: list[Match] = field(default_factory=list, repr=False)  # training records
    leaks: list[Match] = field(default_factory=list, repr=False)  # evaluation records

    @property
    def fits(self) -> bool:
        return self.memory_bytes <= self.available_bytes


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class Reply(str):
    """A reply is its answer. The reasoning is kept apart from that, as are the calls if there are tools."""

    tool_calls: list[ToolCall]
    reasoning: str | None
    stopped: bool  # by itself, and not at a limit

    def __new__(
        cls,
        text: str,
        tool_calls: Sequence[ToolCall] = (),
        reasoning: str | None = None,
        stopped: bool = True,
    ) -> Reply:
        reply = super().__new__(cls, text)
        reply.tool_calls, reply.reasoning, reply.stopped = list(tool_calls), reasoning, stopped
        return reply

    @property
    def message(self) -> dict[str, Any]:
        """Returns the reply as a message, to add to the chat."""
        calls = [
            {"id": f"call{number:05}", "type": "function", "function": asdict(call)}
            for number, call in enumerate(self.tool_calls, 1)
        ]
        further = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": str(self)} | {
            key: value for key, value in further.items() if value
        }

    def __repr__(self) -> str:
        return (
            f"Reply({str(self)!r}, tool_calls={self.tool_calls})" if self.tool_calls else super().__repr__()
        )


@dataclass(frozen=True)
class Prediction:
    """The fields that do not apply are None, as are all for a record that was skipped."""

    row: int  # the record's index, from 0
    prediction: str | None = None
    stopped: bool | None = None
    tool_calls: list[ToolCall] | None = None  # if the record has tools
    score: float | None = None
    scores: list[float] | None = None  # of a ranked list
    chosen_score: float | None = None
    rejected_score: float | None = None
    reasoning: str | None = None  # which came before the prediction
    # Its line of the output file. With `keep`, that is a record to train on, which alone has the completions.
    record: dict[str, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, record: dict[str, Any]) -> Prediction:
        values = {name: record[name] for name in PREDICTION_KEYS if name in record}
        if calls := values.get("tool_calls"):
            values["tool_calls"] = [ToolCall(**call) for call in calls]
        return cls(**values, record=record)

    def as_json(self) -> dict[str, Any]:
        """Returns the fields that apply, apart from `row` and `record`."""
        values = asdict(replace(self, record={}))
        return {name: values[name] for name in PREDICTION_KEYS[1:] if values[name] is not None}

    def __repr__(self) -> str:
        parts = (
            f"{name}={value!r}" for name in PREDICTION_KEYS if (value := getattr(self, name)) is not None
        )
        return f"Prediction({', '.join(parts)})"


PREDICTION_KEYS = tuple(key.name for key in fields(Prediction) if key.compare)


class Difference(NamedTuple):
    value: float  # the evaluated model's metric minus the compared one's
    interval: tuple[float, float] | None


class Overlap(NamedTuple):
    """An overlap counts the evaluation records that a run, or a run before it, was trained on."""

    records: int
    in_training: int
    prompt_in_training: int  # these include the others

    def __str__(self) -> str:
        counts = f"{self.in_training:,} of these {self.records:,} records"
        more = self.prompt_in_training - self.in_training
        return f"{counts}, and the prompts of {more:,} more" if more else counts


@dataclass(frozen=True)
class EvalResult:
    """Each model of `compare` has a result of its own in `compared`, and only those have `differences`."""

    task: str
    model: str
    count: int
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]] = field(repr=False)
    confusion: dict[str, dict[str, dict[str, int]]] = field(repr=False)  # by table, reference and output
    items: list[dict[str, Any]] = field(repr=False)
    differences: dict[str, Difference] = field(default_factory=dict, repr=False)
    compared: list[EvalResult] = field(default_factory=list)
    report: Path | None = None  # the HTML page
    overlap: Overlap | None = None  # if it is known what the model was trained on

    @property
    def failures(self) -> list[dict[str, Any]]:
        return [item for item in self.items if "failure" in item]

    def as_json(self, with_items: bool = False) -> dict[str, Any]:
        """Returns what `llmtune eval --json` prints, or with the items what `--output_file` holds."""
        summary = {
            "model": self.model,
            "count": self.count,
            "metrics": self.metrics,
            "intervals": self.intervals,
        }
        found: dict[str, Any] = {
            "task": self.task,
            **summary,
            "confidence": CONFIDENCE,
            "confusion": self.confusion,
        }
        if self.overlap:
            found["overlap"] = self.overlap._asdict()
        if self.differences:
            found["differences"] = {
                name: {"difference": difference.value, "interval": difference.interval}
                for name, difference in self.differences.items()
            }
        if self.compared:
            found["comparisons"] = [other.as_json(with_items) for other in self.compared]
            first = found["comparisons"][0]
            found["compared"] = {name: first[name] for name in ("model", "count", "metrics")}
            found["differences"] = first.get("differences", {})
            if with_items:
                found["compared_items"] = first["items"]
        return found | {"items": self.items} if with_items else found


@dataclass(frozen=True)
class Server:
    url: str  # for an OpenAI client's `base_url`
    model: str  # the name that requests give


@dataclass(frozen=True)
class RunSummary:
    path: Path
    stage: str
    status: str  # finished, training, cancelled, stopped, failed or killed
    step: int
    max_steps: int
    settings: dict[str, Any] = field(repr=False)
    metrics: dict[str, float]  # the results, or the latest logs if it is not finished
    evaluations: dict[str, dict[str, float]]  # the metrics of each `llmtune eval`, by its data
    costs: dict[str, float] = field(default_factory=dict, repr=False)  # such as train_runtime

    @property
    def all_metrics(self) -> dict[str, float]:
        """Returns every metric by the name that `llmtune runs` shows. Those of `eval` are DATA:METRIC."""
        evaluated = {
            f"{data}:{name}": value
            for data, metrics in self.evaluations.items()
            for name, value in metrics.items()
        }
        return self.metrics | evaluated | self.costs


@dataclass(frozen=True)
class Trial:
    """A trial is one run of a sweep."""

    path: Path
    values: dict[str, Any]  # of the varied settings
    status: str  # as a run's, or pruned, or waiting if it has not begun to train
    step: int = 0
    max_steps: int = 0
    score: float | None = None  # the sweep's metric: the result, or the latest if it is not finished
    error: str | None = None
    # How far it is behind the winner. If the interval holds 0, that is within the noise.
    behind: Difference | None = None

    @property
    def is_within_noise(self) -> bool:
        """Tells whether the held-out set fails to show that this finished trial is worse than the winner."""
        return self.behind is not None and (self.behind.interval is None or self.behind.interval[0] <= 0)

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class SweepResult:
    output_dir: Path
    metric: str
    greater_is_better: bool
    trials: list[Trial]  # the finished ones first, and the best of those first

    @property
    def winner(self) -> Trial | None:
        finished = (trial for trial in self.trials if trial.status == "finished" and trial.score is not None)
        return next(finished, None)
