"""Imports and calls the user's Python: reward functions, metrics, tools and environments."""

import asyncio
import importlib.util
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from llmtune.core.config.types import is_import_path
from llmtune.distributed import signals
from llmtune.errors import RewardError, Stopped, UsageError, did_you_mean
from llmtune.rewards.user_code.time_limit import TimedOut, TimeLimit, on_side_thread

CodeSpec = str | Callable[..., Any]  # FILE.py:NAME, MODULE.NAME, or the thing itself
Modules = dict[Path, ModuleType]  # the files that have been imported, so that none runs twice

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process


def label_of(spec: CodeSpec) -> str:
    """Names a function or a class in logs and results."""
    if isinstance(spec, str):
        return spec.rpartition("." if is_import_path(spec) else ":")[2]
    return getattr(spec, "__name__", type(spec).__name__)


def load(spec: CodeSpec, modules: Modules, flag: str) -> Callable[..., Any]:
    if not isinstance(spec, str):
        return spec
    if is_import_path(spec):
        return _import(spec, flag)
    file, _, name = spec.rpartition(":")
    if (path := Path(file).resolve()) not in modules:
        with importing_beside([spec]):
            modules[path] = _run_file(file, spec, flag)
    return _member(modules[path], name, f"{flag}: {file}")


def keywords_of(function: Callable[..., Any]) -> tuple[str, ...] | None:
    """Returns None if the function takes any keyword."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return None if takes_all else tuple(parameters)


@contextmanager
def importing_beside(code: Iterable[CodeSpec | None]) -> Iterator[None]:
    """Lets the user's files import those beside them, but only while their code runs."""
    files = [spec.rpartition(":")[0] for spec in code if isinstance(spec, str)]
    added = [str(Path(file).resolve().parent if file else Path.cwd()) for file in files]
    sys.path.extend(added)
    try:
        yield
    finally:
        for entry in added:
            del sys.path[-1 - sys.path[::-1].index(entry)]


def run(function: Callable[[], Any], seconds: float | None, title: str) -> Any:
    """Returns the function's result, and raises a `RewardError` for any way in which it can fail."""

    def finish() -> Any:
        result = wait_for(function())
        return list(result) if isinstance(result, Iterator) else result  # a generator runs only now

    try:
        return TimeLimit(seconds).run(finish)
    except TimedOut as error:
        raise RewardError(f"{title} took longer than --reward_timeout {seconds:g}{line_of(error)}.") from None
    except BaseException as error:
        if isinstance(error, Stopped) or is_ctrl_c(error):
            raise
        raise RewardError(f"{title} failed: {describe(error)}") from error


def is_ctrl_c(error: BaseException) -> bool:
    """Tells a real Ctrl-C from a `KeyboardInterrupt` that the user's code has raised."""
    if not (isinstance(error, KeyboardInterrupt) and signals.can_interrupt()):
        return False
    return bool(signals.received()) or signal.getsignal(signal.SIGINT) is signal.default_int_handler


def wait_for(result: Any) -> Any:
    """Awaits the result if it is awaitable."""
    if not inspect.isawaitable(result):
        return result
    loop = _event_loop()
    task = asyncio.ensure_future(result, loop=loop)
    task.add_done_callback(lambda _: loop.stop())

    def finish() -> Any:
        while not task.done():  # a task that was interrupted earlier may stop the loop too
            loop.run_forever()
        return task.result()

    try:
        return on_side_thread(finish) if _runs_a_loop() else finish()  # a notebook's thread has its own loop
    finally:
        loop.call_soon_threadsafe(task.cancel)


def describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"it called sys.exit({error}){line_of(error)}"
    return f"{type(error).__name__}: {error}{line_of(error)}"


def line_of(error: BaseException) -> str:
    """Names the last line of the user's code that the error passed through."""
    ours = str(Path(__file__).parent)
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)
    ]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""


def _member(module: ModuleType, name: str, origin: str) -> Callable[..., Any]:
    if not callable(found := getattr(module, name, None)):
        raise UsageError(f"{origin} has no class or function {name}.{did_you_mean(name, dir(module))}")
    return found


def _import(spec: str, flag: str) -> Callable[..., Any]:
    """As in trl, the module may also be in the working directory."""
    path, _, name = spec.rpartition(".")
    with importing_beside([spec]), _importing(path, flag):
        module = importlib.import_module(path)
    found = _member(module, name, f"{flag}: {path}")
    if spec == "trl.rewards.get_soft_overlong_punishment":  # which makes the reward, here as `trl grpo` does
        return found(max_completion_len=1280, soft_punish_cache=256)
    return found


@contextmanager
def _importing(name: str, flag: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if is_ctrl_c(error):
            raise
        raise UsageError(f"{flag} cannot import {name}: {describe(error)}") from error


def _run_file(file: str, spec: str, flag: str) -> ModuleType:
    found = importlib.util.spec_from_file_location(f"llmtune_reward_{Path(file).stem}", file)
    if not (found and found.loader and Path(file).is_file()):
        raise UsageError(f"{flag} {spec} must be FILE.py:NAME, with a file that exists.")
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    with _importing(file, flag):
        found.loader.exec_module(module)
    return module


def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop serves all calls, because semaphores and clients stay bound to their first."""
    loop = _loops.get(os.getpid())
    if not loop or loop.is_running():  # on a thread that was left behind
        loop = _loops[os.getpid()] = asyncio.new_event_loop()
    return loop


def _runs_a_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
