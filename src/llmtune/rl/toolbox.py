"""Opens the user's tools and environment, which follow trl's conventions, and runs the model's calls."""

import asyncio
import inspect
import threading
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
        methods: dict[str, Callable[..., Any]] = {}
        if self._factory:
            self._pool.append(sample := self._guarded(self._factory))
            if not callable(getattr(sample, "reset", None)):
                raise UsageError(f"--environment {type(sample).__name__} needs a method reset.")
            found = inspect.getmembers(sample, inspect.ismethod)
            methods = {
                name: each for name, each in found if not name.startswith("_") and name not in _NO_TOOLS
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

        async def of_environments(environments: Sequence[Any]) -> list[Any]:
            with user_code.importing_beside(self._given):
                rewards = (each.get_reward() for each in environments)
                return [await each if inspect.isawaitable(each) else each for each in rewards]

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
        """Runs the calls of several episodes at once. Those on one environment keep their order."""

        async def of_turn(environment: Any, calls: Sequence[ToolCall]) -> list[Result]:
            if environment is None:
                return await asyncio.gather(*(self._call(None, each) for each in calls))
            return [await self._call(environment, each) for each in calls]

        async def of_all() -> list[list[Result]]:
            return await asyncio.gather(*(of_turn(*each) for each in turns))

        with user_code.importing_beside(self._given), signals.interruptible(None):
            return user_code.wait_for(of_all())

    async def _call(self, environment: Any, call: ToolCall) -> Result:
        if call.name not in self.names:
            return Result.of_error(f"Tool {call.name} not found.")
        tool = self._functions.get(call.name) or getattr(environment, call.name)
        try:
            async with asyncio.timeout(self._timeout) as limit:
                result = await (
                    tool(**call.arguments)
                    if inspect.iscoroutinefunction(tool)
                    else _in_thread(tool, call.arguments)
                )
            return Result(str(result).encode(errors="replace").decode())
        except Stopped:
            raise
        except (Exception, SystemExit) as error:  # the user's code can fail in any way
            if not limit.expired():
                return Result.of_error(str(error) or type(error).__name__)
        # Its thread may go on changing this environment, so no later episode gets it.
        self._pool = [each for each in self._pool if each is not environment]
        return Result.of_error(f"The call took longer than {self._timeout:g} seconds.")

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
