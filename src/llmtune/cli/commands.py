"""Starts `check`, `chat`, `predict` and `eval`. Their work is imported late, so `--help` needs no torch."""

import io
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from typing import Any

from llmtune.config.parse import parse_settings
from llmtune.config.requests import parse_request
from llmtune.config.values import convert
from llmtune.errors import UsageError


def check(settings: dict[str, Any]) -> None:
    from llmtune.checking import check
    from llmtune.stages import STAGES

    dump = settings.pop("dump", None)
    if not isinstance(dump, str | None):
        raise UsageError("--dump takes one file name.")
    as_json, with_trial = (convert(name, settings.pop(name, False), bool) for name in ("json", "trial"))

    def work() -> dict[str, Any]:
        config = parse_settings(settings)
        return check.run(STAGES[config.stage], config, dump, with_trial)

    _run_and_print(work, as_json)


def chat(settings: dict[str, Any]) -> None:
    from llmtune.serving import chat
    from llmtune.training import terminal

    if isinstance(replies := sys.stdout, io.TextIOWrapper):
        replies.reconfigure(errors="backslashreplace")  # a model may write what the terminal's encoding lacks
    with redirect_stdout(sys.stderr), terminal.showing_notices():
        chat.run(parse_request("chat", settings), replies)


def predict(settings: dict[str, Any]) -> None:
    from llmtune.serving import predict

    _run_and_print(lambda: predict.run(parse_request("predict", settings)), as_json=False)


def evaluate(settings: dict[str, Any]) -> None:
    from llmtune.evaluation import evaluate

    as_json = convert("json", settings.pop("json", False), bool)
    _run_and_print(lambda: evaluate.run(parse_request("eval", settings)), as_json)


def _run_and_print(work: Callable[[], object], as_json: bool) -> None:
    """Runs the work. With `as_json`, its result is all that goes to the standard output."""
    from llmtune.distributed import ranks
    from llmtune.training import terminal

    with redirect_stdout(sys.stderr) if as_json else nullcontext(), terminal.showing_notices():
        result = work()
    if as_json and ranks.index() == 0:
        print(json.dumps(result, indent=2))
