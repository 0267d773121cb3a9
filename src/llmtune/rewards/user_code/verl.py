"""Calls a `compute_score` that was written for verl, on the columns of verl's data files."""

import asyncio
import inspect
import numbers
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from llmtune.rewards.user_code import calling

# verl's batch manager passes a list of each, under the plural.
_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


def is_for_verl(function: Callable[..., Any]) -> bool:
    return not {"solution_str", "solution_strs"}.isdisjoint(inspect.signature(function).parameters)


def as_trl_reward(compute_score: Callable[..., Any]) -> Callable[..., Any]:
    parameters, keywords = inspect.signature(compute_score).parameters, calling.keywords_of(compute_score)

    def call(names: list[str], values: Any) -> Any:
        arguments = zip(names, values, strict=True)
        return compute_score(**{name: value for name, value in arguments if not keywords or name in keywords})

    def reward(
        completions: list[Any],
        log_extra: Callable[[str, list[Any]], None],
        log_metric: Callable[[str, float], None],
        data_source: list[Any] | None = None,
        reward_model: list[Any] | None = None,
        extra_info: list[Any] | None = None,
    ) -> list[Any]:
        absent = [None] * len(completions)
        if not all(
            isinstance(entry, Mapping) and "ground_truth" in entry for entry in reward_model or absent
        ):
            raise ValueError("as in verl, each record needs a column reward_model with a ground_truth in it.")
        columns = [
            data_source or absent,
            list(map(_text_of, completions)),
            [entry["ground_truth"] for entry in reward_model or ()],
            [info or {} for info in extra_info or absent],
        ]
        if "solution_strs" in parameters:
            results = list(calling.wait_for(call([f"{name}s" for name in _ARGUMENTS], columns)))
        else:
            results = [call(list(_ARGUMENTS), row) for row in zip(*columns, strict=True)]
            results = calling.wait_for(_gather(results)) if inspect.isawaitable(results[0]) else results

        details = [result if isinstance(result, Mapping) else {"score": result} for result in results]
        for name in sorted(set().union(*details) - {"score"}):
            log_extra(name, values := [entry.get(name) for entry in details])
            if figures := [float(value) for value in values if isinstance(value, numbers.Real)]:
                log_metric(name, statistics.fmean(figures))
        return [entry["score"] for entry in details]

    return reward


def _text_of(completion: Any) -> str:
    """An episode's text has all its turns, with the tools' results."""
    return completion if isinstance(completion, str) else "\n".join(turn["content"] for turn in completion)


async def _gather(results: list[Any]) -> list[Any]:
    return await asyncio.gather(*results)
