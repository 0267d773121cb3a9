"""Opens the user's tools and environment, which follow trl's conventions, and runs the model's calls."""

import asyncio
import inspect
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from llmtune.config.stage_options import ToolOptions
from llmtune.errors import RewardError, Stopped, UsageError, first_line
from llmtune.result import ToolCall
from llmtune.rl import user_code
from llmtune.rl.rewards.function import RewardFunction
from llmtune.training import signals

_NO_TOOLS = ("reset", "get_reward")


class Result(NamedTuple):
    text: str  # what the model reads
    failed: bool = False

    @classmethod
    def of(cls, value: object) -> "Result":
        return cls(str(value).encode(errors="replace").decode())

    @classmethod
    def of_error(cls, message: str) -> "Result":
        return cls(str({"error": message}), failed=True)


class Toolbox:
    """An environment's public methods are tools too. Its instances are kept, and reset for each episode."""

    def __init__(self, options: ToolOptions, modules: user_code.Modules) -> None:
        self._given, self._timeout = (
            [*options.tools, *filter(None, [options.environment])],
            options.tool_timeout,
        )
        functions = [user_code.load(each, modules, "--tools") for each in options.tools]
        self._factory = options.environment and user_code.load(options.environment, modules, "--environment")
        self._pool: list[Any] = []
        self._late = Result.of_error(f"The call took longer than {self._timeout:g} seconds.")
        methods: dict[str, Callable[..., Any]] = {}
        if self._factory:
            self._pool.append(sample := self._guarded(self._factory))
            if not callable(getattr(sample, "reset", None)):
                raise UsageError(f"--environment {type(sample).__name__} needs a method reset.")
            # On the class, so that no property is evaluated before the first reset.
            found = (name for name, _ in inspect.getmembers(type(sample), inspect.isfunction))
            methods = {
                name: getattr(sample, name) for name in found if name[0] != "_" and name not in _NO_TOOLS
            }
        self.schemas = list(map(_schema, [*functions, *methods.values()]))
        self.names = names = [each["function"]["name"] for each in self.schemas]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UsageError(f"Two tools are called {twice}. Rename one.")
        self._functions = dict(zip(names, functions, strict=False))

    def reward(self, timeout: float | None) -> RewardFunction | None:
        """Returns the environment's `get_reward` as a reward function, if it has that method."""
        if not (self._pool and hasattr(self._pool[0], "get_reward")):
            return None

        def of_environments(environments: Sequence[Any]) -> list[Any]:
            with user_code.importing_beside(self._given):
                rewards = (each.get_reward() for each in environments)
                return [user_code.wait_for(each) if inspect.isawaitable(each) else each for each in rewards]

        of_environments.__name__ = type(self._pool[0]).__name__
        return RewardFunction(of_environments, {}, timeout)

    def reset(self, records: Sequence[Mapping[str, Any]]) -> list[tuple[Any, str]]:
        """Returns an environment for each episode, with the text that its `reset` adds to the question."""
        if not (factory := self._factory):
            return [(None, "")] * len(records)
        self._pool += [self._guarded(factory) for _ in range(len(records) - len(self._pool))]
        started = []
        for environment, record in zip(self._pool, records, strict=False):
            parameters = inspect.signature(environment.reset).parameters
            takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
            columns = {name: value for name, value in record.items() if takes_all or name in parameters}
            if not isinstance(text := self._guarded(environment.reset, **columns), str | None):
                raise RewardError(
                    f"The environment's reset must return text or None, not {type(text).__name__}."
                )
            started.append((environment, text or ""))
        return started

    def run(self, turns: Sequence[tuple[Any, Sequence[ToolCall]]]) -> list[list[Result]]:
        """Returns the results of each episode's calls. Those on one environment keep their order."""
        results: list[list[Result]] = [[] for _ in turns]
        rounds: dict[int, list[tuple[int, Any, ToolCall]]] = defaultdict(list)
        for number, (environment, calls) in enumerate(turns):
            for place, call in enumerate(calls):
                rounds[0 if environment is None else place].append((number, environment, call))
        with user_code.importing_beside(self._given):
            for own in rounds.values():
                for (number, *_), result in zip(
                    own, self._run_round([each[1:] for each in own]), strict=True
                ):
                    results[number].append(result)
        return results

    def _run_round(self, calls: Sequence[tuple[Any, ToolCall]]) -> list[Result]:
        """An environment's plain methods stay on this thread, because their state may be bound to it."""
        results, concurrent = {}, {}
        for place, (environment, call) in enumerate(calls):
            if call.name not in self.names:
                results[place] = Result.of_error(f"Tool {call.name} not found.")
            elif call.name in self._functions:
                concurrent[place] = self._functions[call.name], call.arguments
            elif inspect.iscoroutinefunction(method := getattr(environment, call.name)):
                concurrent[place] = method, call.arguments
            else:
                results[place] = self._call_here(method, call.arguments)

        async def call_all() -> list[Result]:
            return await asyncio.gather(*itertools.starmap(self._call, concurrent.values()))

        with signals.interruptible(None):
            results.update(zip(concurrent, user_code.wait_for(call_all()), strict=True))
        return [results[place] for place in range(len(calls))]

    def _call_here(self, tool: Callable[..., Any], arguments: Mapping[str, Any]) -> Result:
        try:
            with signals.interruptible(self._timeout):
                return Result.of(tool(**arguments))
        except Stopped:
            raise
        except signals.TimedOut:
            return self._late
        except (Exception, SystemExit) as error:  # the user's code can fail in any way
            return Result.of_error(str(error) or type(error).__name__)

    async def _call(self, tool: Callable[..., Any], arguments: Mapping[str, Any]) -> Result:
        try:
            async with asyncio.timeout(self._timeout) as limit:
                is_async = inspect.iscoroutinefunction(tool)
                return Result.of(await (tool(**arguments) if is_async else _in_thread(tool, arguments)))
        except (Exception, SystemExit) as error:
            return self._late if limit.expired() else Result.of_error(str(error) or type(error).__name__)

    def _guarded(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        try:
            with user_code.importing_beside(self._given), signals.interruptible(None):
                result = function(**arguments)
                return user_code.wait_for(result) if inspect.isawaitable(result) else result
        except Stopped:
            raise
        except (Exception, SystemExit) as error:
            raise RewardError(f"The environment failed: {user_code.describe(error)}") from error


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers has its own kinds for a function that it cannot describe
        raise UsageError(
            f"The tool {user_code.label_of(tool)} needs type hints, and a docstring that describes each "
            "argument: "
            f"{first_line(error)}"
        ) from None


def _in_thread(tool: Callable[..., Any], arguments: Mapping[str, Any]) -> asyncio.Future[Any]:
    """Uses a daemon, because a pool's thread that hangs would keep the program from ending."""
    future: Future[Any] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(tool(**arguments))
            except (Exception, SystemExit) as error:
                future.set_exception(RuntimeError(str(error) or type(error).__name__))

    threading.Thread(target=work, daemon=True).start()
    return asyncio.wrap_future(future)
