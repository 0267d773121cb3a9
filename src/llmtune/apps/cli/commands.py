"""Starts the commands. Their work is imported late, so `--help` needs no torch."""

import importlib.util
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from llmtune import api
from llmtune.apps.cli.argv import Parser
from llmtune.core.config.parse import parse_serve_settings
from llmtune.core.config.requests import parse_request
from llmtune.core.config.values import convert
from llmtune.core.processes import handling_signals
from llmtune.core.text import printable
from llmtune.errors import Stopped, UsageError


def train(settings: dict[str, Any]) -> None:
    if "callbacks" in settings:
        raise UsageError("There is no option --callbacks. They are given to llmtune.train in Python.")
    api.train(**settings)


def check(settings: dict[str, Any]) -> None:
    dump, gpus = settings.pop("dump", None), settings.pop("gpus", None)
    if not isinstance(dump, str | None):
        raise UsageError("--dump takes one file name.")
    as_json, trial = (convert(name, settings.pop(name, False), bool) for name in ("json", "trial"))
    findings = _run_and_print(
        lambda: api.check(dump=dump, trial=trial, gpus=gpus, **settings).findings, as_json
    )
    if not findings["memory"]["fits"]:
        raise UsageError(f"The run does not fit in memory. {findings['advice']['text']}")


def chat(settings: dict[str, Any]) -> None:
    from llmtune.commands import chat
    from llmtune.core import console

    replies = sys.stdout
    with redirect_stdout(sys.stderr), console.showing_notices():
        chat.run(parse_request("chat", settings), replies)


def predict(settings: dict[str, Any]) -> None:
    from llmtune.commands import predict
    from llmtune.core import console

    request = parse_request("predict", settings)
    if not request.output_file:
        raise UsageError("--output_file is required.")
    with console.showing_notices():
        for _ in predict.run(request):  # none is kept, so the data may be of any size
            pass


def evaluate(settings: dict[str, Any]) -> None:
    as_json = convert("json", settings.pop("json", False), bool)
    _run_and_print(lambda: api.evaluate(**settings).as_json(), as_json)


def export(settings: dict[str, Any]) -> None:
    def unwind(number: int, _: object) -> None:
        """Lets the export remove its unfinished files. A repeated signal does not break that off."""
        if not isinstance(sys.exception(), KeyboardInterrupt | SystemExit):
            raise Stopped(number).as_exit()

    with handling_signals(unwind):
        api.export(**settings)


def serve(settings: dict[str, Any]) -> None:
    config = parse_serve_settings(settings)
    from llmtune.commands.serve import serve

    serve.run(config)


WITH_SETTINGS: dict[str, Callable[[dict[str, Any]], object]] = {
    "train": train,
    "check": check,
    "sweep": lambda settings: api.sweep(**settings),
    "chat": chat,
    "predict": predict,
    "eval": evaluate,
    "export": export,
    "serve": serve,
}


def runs(words: Sequence[str]) -> None:
    from llmtune.commands.runs import tables

    parser = Parser("`llmtune runs` takes folders, --sort and --json.")
    parser.add_argument("folders", nargs="*", default=[os.curdir])
    parser.add_argument("--sort")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args(words)
    summaries = api.list_runs(*args.folders, sort=args.sort)
    if args.json:
        print(json.dumps(list(map(asdict, summaries)), indent=2, default=str))
    else:
        print(printable(tables(summaries, args.sort) or f"There is no run in {', '.join(args.folders)}."))


def ui(words: Sequence[str]) -> None:
    parser = Parser("`llmtune ui` takes one folder, and --port.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path())
    parser.add_argument("--port")
    args = parser.parse_args(words)
    port = convert("port", args.port, Annotated[int, Field(ge=0, le=65535)] | None)
    if not importlib.util.find_spec("nicegui"):
        raise UsageError("`llmtune ui` needs NiceGUI. In llmtune's folder, run: pip install '.[ui]'")
    from llmtune.apps.ui import app

    app.run(args.folder.expanduser(), port)


def _run_and_print(work: Callable[[], Any], as_json: bool) -> Any:
    """Runs the work. With `as_json`, its result is all that goes to the standard output."""
    from llmtune.distributed.mesh import mesh

    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        result = work()
    if as_json and mesh.rank == 0:
        print(json.dumps(result, indent=2))
    return result
