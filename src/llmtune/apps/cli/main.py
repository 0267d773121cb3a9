"""Runs the `llmtune` command, and turns a user's mistake into a message and exit status 2."""

import io
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from llmtune import api
from llmtune.apps.cli import commands
from llmtune.apps.cli.argv import COMMANDS, read_arguments
from llmtune.apps.cli.help import help_text
from llmtune.core.config.requests import INFERENCE_ALIASES
from llmtune.errors import UsageError, is_lost_peer

_SECONDS_FOR_FIRST_PROCESS, _SECONDS_FOR_THREADS = 10, 10
_COMMANDS: dict[str, Callable[[dict[str, Any]], object]] = {
    "check": commands.check,
    "chat": commands.chat,
    "predict": commands.predict,
    "eval": commands.evaluate,
    "export": commands.export,
    "serve": commands.serve,
}


def run() -> NoReturn:
    """Runs the command as a process, which after a failure does not wait for a reward's hung threads."""
    try:
        status = main()
    except SystemExit as stop:  # by a signal
        status = stop.code if isinstance(stop.code, int) else 1
    if status and any(
        not thread.daemon for thread in threading.enumerate() if thread is not threading.main_thread()
    ):
        sys.stdout.flush()
        watchdog = threading.Timer(_SECONDS_FOR_THREADS, os._exit, [status])
        watchdog.daemon = True
        watchdog.start()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # data and replies may hold what its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    if (
        len(words) > 1 and words[0].startswith("--local_rank=") and words[1] in _COMMANDS
    ):  # DeepSpeed's launcher
        del words[0]
    try:
        passed_on = {}
        if words[:1] == ["serve"] and "--" in words:
            words, passed_on = words[: words.index("--")], {"engine_args": words[words.index("--") + 1 :]}
        if not words or {"-h", "--help"} & set(words):
            print(_help(words))
        elif words == ["--version"]:
            print(version("llmtune"))
        elif words[0] == "runs":
            commands.runs(words[1:])
        elif words[0] == "ui":
            commands.ui(words[1:])
        elif words[0] in _COMMANDS:
            aliases = INFERENCE_ALIASES if words[0] in ("chat", "predict", "eval") else None
            _COMMANDS[words[0]](read_arguments(words[1:], aliases) | passed_on)
        else:
            settings = read_arguments(words)
            if "callbacks" in settings:
                raise UsageError("There is no option --callbacks. They are given to llmtune.train in Python.")
            api.train(**settings)
    except UsageError as error:
        _report(error)
        return 2
    except RuntimeError as error:
        if not is_lost_peer(error):
            raise
        print("llmtune: another process of the job has ended; its error has the cause.", file=sys.stderr)
        return 1
    except BrokenPipeError:  # whoever read the output has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return 0


def _help(words: list[str]) -> str:
    if words and words[0] in COMMANDS:
        return help_text(words[0])
    stage = re.search(r"--stage[=\0]([^\0-][^\0]*)", "\0".join(words))
    return help_text(stage={"orpo": "dpo", "simpo": "dpo"}.get(stage[1], stage[1]) if stage else None)


def _report(error: UsageError) -> None:
    """Prints an error once. Other ranks wait, so that the launcher ends them if rank 0 has it too."""
    source = "llmtune"
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(_SECONDS_FOR_FIRST_PROCESS)
        source += f" (rank {os.environ.get('RANK')})"
    print(f"{source}: error: {error}", file=sys.stderr, flush=True)
