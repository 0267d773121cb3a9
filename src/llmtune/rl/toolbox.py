"""Opens the user's tools and environment, which follow trl's conventions, and runs the model's calls."""

import asyncio
import functools
import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from llmtune.core.config.stage_options import ToolOptions
from llmtune.errors import RewardError, UsageError, first_line
from llmtune.result import ToolCall
from llmtune.rewards.function import EnvironmentReward
from llmtune.rewards.user_code import calling
from llmtune.rewards.user_code.host import Host, Namespace, WorkerDied
from llmtune.rewards.user_code.time_limit import TimedOut, TimeLimit

_NO_TOOLS = ("reset", "get_reward")


class Result(NamedTuple):
    text: str  # what the model reads
    failed: bool = False

    @classmethod
    def of(cls, value: object) -> "Result":
        return cls(str(value).encode(errors="replace").decode())

    @classmethod
    def of_error(cls, error: str | BaseException) -> "Result":
        return cls(str({"error": str(error) or type(error).__name__}), failed=True)


class _Call(NamedTuple):
    episode: int
    position: int  # among the calls of its turn
    environment: int | None
    name: str
    arguments: Mapping[str, Any]


class Toolbox:
    """An environment's public methods are tools too. Its instances stay with the host, and are numbered."""

    def __init__(self, options: ToolOptions, host: Host, reward_timeout: float | None = None) -> None:
        self._host, self._reward_timeout = host, reward_timeout
        self._tools = _Tools(options.tools, options.environment, options.tool_timeout, reward_timeout)
        self.schemas, self._reward_name = self._ask(self._tools.describe)
        self.names = names = [schema["function"]["name"] for schema in self.schemas]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UsageError(f"Two tools are called {twice}. Rename one.")

    def reward(self) -> EnvironmentReward | None:
        """Returns the environment's `get_reward` as a reward function, if it has that method."""
        if not (self._tools.factory and self._reward_name):
            return None
        return EnvironmentReward(self._tools.factory, self._host, self._reward_timeout, self._reward_name)

    def reset(self, records: Sequence[Mapping[str, Any]]) -> list[tuple[int | None, str]]:
        """Returns an environment for each episode, with the text that its `reset` adds to the question."""
        if not self._tools.factory:
            return [(None, "")] * len(records)
        return list(enumerate(self._ask(self._tools.reset, records)))

    def run(self, turns: Sequence[tuple[int | None, Sequence[ToolCall]]]) -> list[list[Result]]:
        """Returns the results of each episode's calls. Those on one environment keep their order."""
        results: list[list[Any]] = [[None] * len(calls) for _, calls in turns]
        rounds: dict[int, list[_Call]] = defaultdict(list)
        for episode, (environment, calls) in enumerate(turns):
            for position, call in enumerate(calls):
                if call.name in self.names:
                    batch = rounds[0 if environment is None else position]
                    batch.append(_Call(episode, position, environment, call.name, call.arguments))
                else:
                    results[episode][position] = Result.of_error(f"Tool {call.name} not found.")

        def note(report: tuple[int, int, Result]) -> None:
            episode, position, result = report
            results[episode][position] = result

        for _, batch in sorted(rounds.items()):
            # One call's timeout can keep others from starting. No call is started twice.
            while waiting := [call for call in batch if results[call.episode][call.position] is None]:
                try:
                    self._host.call(self._tools.run, waiting, on_report=note)
                except WorkerDied as error:
                    has_started = any(results[call.episode][call.position] for call in waiting)
                    if self._tools.factory or not has_started:  # the episodes' state is lost
                        raise RewardError(f"A tool failed: {error}") from None
        return results

    def _ask(self, job: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._host.call(job, *arguments)
        except WorkerDied as error:
            raise RewardError(f"The code of the tools or the environment failed: {error}") from None


class _Tools(NamedTuple):
    """Its public methods are the jobs that the host runs."""

    functions: Sequence[calling.CodeSpec]
    factory: calling.CodeSpec | None
    tool_timeout: float
    reward_timeout: float | None

    def describe(self, namespace: Namespace) -> tuple[list[dict[str, Any]], str | None]:
        """Returns the schemas, and the name of the environment's class if that gives a reward."""
        tools, reward_name = self._load(namespace), None
        if self.factory:
            [sample] = self._environments(namespace, 1)
            if not callable(getattr(sample, "reset", None)):
                raise UsageError(f"--environment {type(sample).__name__} needs a method reset.")
            # On the class, so that no property is evaluated before the first reset.
            names = (name for name, _ in inspect.getmembers(type(sample), inspect.isfunction))
            tools += [getattr(sample, name) for name in names if name[0] != "_" and name not in _NO_TOOLS]
            reward_name = type(sample).__name__ if hasattr(sample, "get_reward") else None
        return list(map(_schema, tools)), reward_name

    def reset(self, namespace: Namespace, records: Sequence[Mapping[str, Any]]) -> list[str]:
        observations = []
        for environment, record in zip(self._environments(namespace, len(records)), records, strict=True):
            keywords = calling.keywords_of(environment.reset)
            columns = {name: value for name, value in record.items() if keywords is None or name in keywords}
            if not isinstance(text := self._guarded(environment.reset, **columns), str | None):
                raise RewardError(
                    f"The environment's reset must return text or None, not {type(text).__name__}."
                )
            observations.append(text or "")
        return observations

    def run(self, namespace: Namespace, calls: Sequence[_Call]) -> None:
        """An environment's plain methods run in turn on one thread, as their state may be bound to it."""
        functions = {tool.__name__: tool for tool in self._load(namespace)}
        concurrent = []
        with calling.importing_beside([*self.functions, self.factory]):
            for call in calls:
                tool = functions.get(call.name)
                tool = tool or getattr(namespace.environments[call.environment or 0], call.name)
                if call.name in functions or inspect.iscoroutinefunction(tool):
                    concurrent.append((call, tool))
                else:
                    _Round(namespace.report, self.tool_timeout).run_alone(call, tool)
            _Round(namespace.report, self.tool_timeout).run_together(concurrent)

    def _load(self, namespace: Namespace) -> list[Callable[..., Any]]:
        return [calling.load(function, namespace.modules, "--tools") for function in self.functions]

    def _environments(self, namespace: Namespace, count: int) -> list[Any]:
        assert self.factory is not None
        factory = calling.load(self.factory, namespace.modules, "--environment")
        namespace.environments += [self._guarded(factory) for _ in range(count - len(namespace.environments))]
        return namespace.environments[:count]

    def _guarded(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        with calling.importing_beside([*self.functions, self.factory]):
            job = functools.partial(function, **arguments)
            return calling.run(job, self.reward_timeout, "The environment")


class _Round:
    """A call is reported as late when it starts, and that stands unless it reports a result in time."""

    def __init__(self, report: Callable[[Any], None], seconds: float) -> None:
        self._send, self._seconds, self._limit = report, seconds, TimeLimit(seconds)
        self._late = Result.of_error(f"The call took longer than {seconds:g} seconds.")
        self._lock, self._is_open = threading.RLock(), True

    def run_alone(self, call: _Call, tool: Callable[..., Any]) -> None:
        self._run(lambda: self._call(call, tool))

    def run_together(self, calls: Sequence[tuple[_Call, Callable[..., Any]]]) -> None:
        awaited = [pair for pair in calls if inspect.iscoroutinefunction(pair[1])]
        plain = [pair for pair in calls if not inspect.iscoroutinefunction(pair[1])]
        threads = [threading.Thread(target=self._call, args=pair, daemon=True) for pair in plain]

        async def await_all() -> None:
            await asyncio.gather(*(self._await(*pair) for pair in awaited))

        def run_all() -> None:
            for thread in threads:
                thread.start()
            calling.wait_for(await_all())
            for thread in threads:
                thread.join()

        self._run(run_all)

    def _run(self, function: Callable[[], None]) -> None:
        try:
            with suppress(TimedOut, SystemExit):  # asyncio lets the second through from any task
                self._limit.run(function)
        finally:
            with self._lock:
                self._is_open = False

    def _call(self, call: _Call, tool: Callable[..., Any]) -> None:
        if self._report(call, self._late):
            try:
                self._report(call, Result.of(tool(**call.arguments)))
            except BaseException as error:
                self._fail(call, error)

    async def _await(self, call: _Call, tool: Callable[..., Any]) -> None:
        if self._report(call, self._late):
            try:
                async with asyncio.timeout(self._seconds) as timeout:
                    self._report(call, Result.of(await tool(**call.arguments)))
            except BaseException as error:
                if not timeout.expired():
                    self._fail(call, error)

    def _fail(self, call: _Call, error: BaseException) -> None:
        if calling.is_ctrl_c(error):
            raise error
        if not isinstance(error, TimedOut):
            self._report(call, Result.of_error(error))

    def _report(self, call: _Call, result: Result) -> bool:
        """Returns False if the round is over, and nobody listens."""
        with self._lock:
            if self._is_open:
                if result is self._late:
                    self._limit.restart()  # an async tool that blocks delays the start of the next
                self._send((call.episode, call.position, result))
            return self._is_open


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers has its own kinds for a function that it cannot describe
        raise UsageError(
            f"The tool {calling.label_of(tool)} needs type hints, and a docstring that describes each "
            f"argument: {first_line(error)}"
        ) from None
