"""`llmtune chat`, `predict` and `eval`. Their work is imported late, so that `--help` needs no torch."""

import io
import sys
from contextlib import redirect_stdout
from typing import Any

from llmtune.cli.printing import run_and_print
from llmtune.config.requests import parse_request
from llmtune.config.values import convert


def chat(settings: dict[str, Any]) -> None:
    from llmtune.serving import chat
    from llmtune.training import terminal

    if isinstance(answers := sys.stdout, io.TextIOWrapper):
        answers.reconfigure(errors="backslashreplace")  # a model may write what the terminal's encoding lacks
    with redirect_stdout(sys.stderr), terminal.showing_notices():
        chat.run(parse_request("chat", settings), answers)


def predict(settings: dict[str, Any]) -> None:
    from llmtune.serving import predict
    from llmtune.training import terminal

    with terminal.showing_notices():
        predict.run(parse_request("predict", settings))


def evaluate(settings: dict[str, Any]) -> None:
    from llmtune.evaluation import evaluate as evaluation

    as_json = convert("json", settings.pop("json", False), bool)
    run_and_print(lambda: evaluation.run(parse_request("eval", settings)), as_json)
