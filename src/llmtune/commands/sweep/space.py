"""Reads `--vary`, and chooses the values of each trial: from a grid in turn, or else with Optuna."""

import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from llmtune.commands.runs import best_first
from llmtune.core import console
from llmtune.core.config.aliases import current_name
from llmtune.core.config.types import parse_json
from llmtune.core.redaction import redact
from llmtune.errors import UsageError
from llmtune.result import Trial

Values = dict[str, Any]  # of the varied settings, in one trial

_NUMBER = r"[-+]?\d*\.?\d+(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\s*\.\.\s*({_NUMBER})")
_EXAMPLE = "as in --vary lora_rank=8,32 or --vary learning_rate=1e-5..1e-3"
_RANDOM_TRIALS = 5  # before Optuna models the results
_DRAWS = 200  # after so many that were all tried, nothing is left


@dataclass(frozen=True)
class Choices:
    """Optuna sees a choice as its index, because a value may be a list."""

    values: list[Any]

    @property
    def distribution(self) -> BaseDistribution:
        return CategoricalDistribution(range(len(self.values)))

    def decode(self, param: Any) -> Any:
        return self.values[param]

    def encode(self, value: Any) -> int | None:
        keys = list(map(_key, self.values))
        return keys.index(_key(value)) if _key(value) in keys else None


@dataclass(frozen=True)
class Range:
    """A range is logarithmic if its ends are positive, and a factor of 8 or more apart."""

    low: float
    high: float
    is_integer: bool

    @property
    def distribution(self) -> BaseDistribution:
        is_log = self.low > 0 and self.high >= 8 * self.low
        if self.is_integer:
            return IntDistribution(int(self.low), int(self.high), log=is_log)
        return FloatDistribution(self.low, self.high, log=is_log)

    @property
    def values(self) -> list[Any]:
        """Returns the values that stand for the range when the settings are checked."""
        if self.is_integer:
            return [int(self.low), int(self.high)]
        return [self.low, self.high, self.decode(self.low + (self.high - self.low) / math.pi)]

    def decode(self, param: Any) -> Any:
        """Rounds to a number that a person can copy from the table."""
        return param if self.is_integer else min(max(float(f"{param:.4g}"), self.low), self.high)

    def encode(self, value: Any) -> float | None:
        number = _key(value)
        if not isinstance(number, float) or (self.is_integer and not number.is_integer()):
            return None
        return number if self.low <= number <= self.high else None


@dataclass(frozen=True)
class Space:
    axes: dict[str, Choices | Range]

    @classmethod
    def parse(cls, vary: Any) -> "Space":
        """Takes a mapping from names to values, or texts of the form NAME=VALUES."""
        if not vary or not isinstance(vary, str | Mapping | list | tuple):
            raise UsageError(f"A sweep needs settings to vary, {_EXAMPLE}.")
        texts = [vary] if isinstance(vary, str) else vary
        axes: dict[str, Choices | Range] = {}
        for flag, values in vary.items() if isinstance(vary, Mapping) else map(_split, texts):
            name = str(flag).strip().removeprefix("--").replace("-", "_")
            if current_name(name) in map(current_name, axes):
                raise UsageError(f"--vary has {name} twice. Give its values together.")
            axes[name] = _axis(name, values)
        return cls(axes)

    @property
    def size(self) -> int | None:
        """Counts the combinations, unless there is a range."""
        if any(isinstance(axis, Range) for axis in self.axes.values()):
            return None
        return math.prod(len(axis.values) for axis in self.axes.values())

    def grid(self) -> Iterator[Values]:
        for values in itertools.product(*(axis.values for axis in self.axes.values())):
            yield dict(zip(self.axes, values, strict=True))

    def changes_from(self, baseline: Values) -> Iterator[tuple[str, Any]]:
        """Yields each setting with each of its other values."""
        for name, axis in self.axes.items():
            for value in axis.values:
                if _key(value) != _key(baseline[name]):
                    yield name, value

    def __contains__(self, values: Values) -> bool:
        return None not in self._encode(values).values()

    def suggest(self, trials: Sequence[Trial], count: int, greater_is_better: bool) -> Values | None:
        """Returns values that none of the `trials` has, for a sweep of `count`, or None if there are none."""
        tried = [self._encode(trial.values) for trial in trials]
        is_exhaustive = self.size is not None and self.size <= count
        candidates = self.grid() if is_exhaustive else self._draws(trials, greater_is_better)
        return next((values for values in candidates if self._encode(values) not in tried), None)

    def _encode(self, values: Values) -> dict[str, Any]:
        return {name: axis.encode(values[name]) for name, axis in self.axes.items()}

    def _draws(self, trials: Sequence[Trial], greater_is_better: bool) -> Iterator[Values]:
        """The study is built anew from the trials' runs, so that there is no database to keep in step."""
        distributions = {name: axis.distribution for name, axis in self.axes.items()}
        seed = len(trials)
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        study = study_of([self._outcome(trial, greater_is_better) for trial in trials], sampler=sampler)
        for _ in range(_DRAWS):
            params = study.ask(distributions).params
            yield {name: axis.decode(params[name]) for name, axis in self.axes.items()}
            study.sampler = optuna.samplers.RandomSampler(seed := seed + 1)  # TPE might repeat itself

    def _outcome(self, trial: Trial, greater_is_better: bool) -> FrozenTrial:
        """A trial that has failed or was pruned counts as the worst, so that its neighbours are avoided."""
        distributions = {name: axis.distribution for name, axis in self.axes.items()}
        params = self._encode(trial.values)
        if trial.status not in ("finished", "pruned", "failed"):
            return create_trial(state=TrialState.RUNNING, params=params, distributions=distributions)
        value = best_first(trial.score if trial.status == "finished" else None, greater_is_better)
        return create_trial(value=value, params=params, distributions=distributions)


def study_of(trials: Iterable[FrozenTrial], **options: Any) -> optuna.Study:
    with console.quiet():  # or Optuna would announce it
        study = optuna.create_study(**options)
    study.add_trials(trials)
    return study


def with_values(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Overrides some settings, however they are spelt."""
    names = set(map(current_name, values))
    return {name: value for name, value in settings.items() if current_name(name) not in names} | dict(values)


def _split(text: Any) -> tuple[str, str]:
    name, equals, values = str(text).partition("=")
    if not (name and equals):
        raise UsageError(f"--vary takes NAME=VALUES, {_EXAMPLE}, and not {text}.")
    return name, values


def _axis(name: str, values: Any) -> Choices | Range:
    if isinstance(values, str) and (ends := _RANGE.fullmatch(values.strip())):
        low, high = map(float, ends.groups())
        if not -math.inf < low < high < math.inf:
            raise UsageError(f"--vary {name}={values} must go from a lower number to a higher one.")
        is_integer = all(end.lstrip("+-").isdigit() for end in ends.groups())
        return Range(low, high, is_integer and (low, high) != (0, 1))
    try:
        values = _listed(values)
    except (ValueError, TypeError) as error:
        raise UsageError(f"--vary {name} takes a list of plain values, or a range: {error}.") from None
    if not values or "" in values:
        raise UsageError(f"--vary {name} lacks a value. Write them {_EXAMPLE}.")
    keys = list(map(_key, values))
    if repeated := [value for index, value in enumerate(values) if keys[index] in keys[:index]]:
        raise UsageError(f"--vary {name} has the value {repeated[0]} twice.")
    if redact(str(values)) != str(values):
        raise UsageError(f"--vary {name} holds a secret, and the sweep's folder would keep it. Remove it.")
    return Choices(values)


def _listed(values: Any) -> list[Any]:
    if not isinstance(values, str):
        return json.loads(json.dumps(list(values), default=_plain, allow_nan=False))
    if values.lstrip().startswith("["):  # for values that have commas themselves
        return _listed(parse_json(values))
    return [None if text == "null" else text for text in map(str.strip, values.split(","))]


def _plain(value: Any) -> Any:
    """Converts numpy's numbers, and paths."""
    return value.item() if hasattr(value, "item") else os.fspath(value)


def _key(value: Any) -> float | str:
    """Makes 1e-4 on the command line the same value as 0.0001 in Python."""
    text = value if isinstance(value, str) else json.dumps(value)
    return float(text) if re.fullmatch(_NUMBER, text) else text
