"""Runs the `llmtune` command, and turns a user's mistake into a message and exit status 2."""

import io
import os
import re
import sys
import threading
import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from llmtune.apps.cli import commands
from llmtune.apps.cli.argv import COMMANDS, Parser, read_arguments
from llmtune.apps.cli.help import help_text
from llmtune.core.config.requests import INFERENCE_ALIASES
from llmtune.errors import ProcessLost, UsageError, is_lost_peer
from llmtune.stages.registry import STAGE_ALIASES

_SECONDS_FOR_FIRST_PROCESS, _SECONDS_FOR_THREADS = 10, 10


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
    try:
        _dispatch(words)
    except UsageError as error:
        _report(error)
        return 2
    except ProcessLost as error:
        _report(error)
        return 1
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


def _dispatch(words: list[str]) -> None:
    if words and re.match("--local[_-]rank=", words[0]):  # from DeepSpeed's or torch's launcher
        del words[0]
    words = words or ["--help"]
    command = words.pop(0) if words[0] in COMMANDS else "train"
    engine_args = {}
    if command == "serve" and "--" in words:
        words, engine_args = words[: words.index("--")], {"engine_args": words[words.index("--") + 1 :]}
    if {"-h", "--help"} & set(words):
        print(help_text(command, _stage_in(words)))
    elif words == ["--version"]:
        print(version("llmtune"))
    elif command == "runs":
        commands.runs(words)
    elif command == "ui":
        commands.ui(words)
    else:
        aliases = INFERENCE_ALIASES if command in ("chat", "predict", "eval") else None
        commands.WITH_SETTINGS[command](read_arguments(words, aliases) | engine_args)


def _stage_in(words: list[str]) -> str | None:
    (parser := Parser()).add_argument("--stage", nargs="?")
    stage = parser.parse_known_args(words)[0].stage
    return STAGE_ALIASES.get(stage, stage)


def _report(error: Exception) -> None:
    """Prints an error once. Other ranks wait, so that the launcher ends them if rank 0 has it too."""
    source = "llmtune"
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(_SECONDS_FOR_FIRST_PROCESS)
        source += f" (rank {os.environ.get('RANK')})"
    print(f"{source}: error: {error}", file=sys.stderr, flush=True)
