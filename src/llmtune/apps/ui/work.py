"""Does the app's work that needs torch, in a worker's process. All that it sends back is plain data."""

import dataclasses
import functools
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import TrainingArguments

import llmtune
import llmtune.commands.check.check  # these imports are the reason to have a warm process
import llmtune.stages.sft
from llmtune.apps.ui import probes
from llmtune.apps.ui.review import Peek, review
from llmtune.apps.ui.settings import Option, Settings, as_text
from llmtune.commands.inference.loaded import LoadedModel
from llmtune.core.config.requests import parse_request
from llmtune.core.config.trainer_flags import CHECKPOINTING, choices_of, is_fixed
from llmtune.core.redaction import redact
from llmtune.data.formats.recognition import recognise
from llmtune.data.images.decoding import thumbnail
from llmtune.errors import UsageError, first_line
from llmtune.result import CheckResult, Sample
from llmtune.runs import devices
from llmtune.stages.options import BuiltInConfig
from llmtune.stages.registry import STAGE_FOR

_RECORDS_SHOWN, _MATCHES_SHOWN, _LONGEST_CELL = 5, 50, 300


class Work:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._checked: CheckResult | None = None
        self._model: LoadedModel | None = None

    def trainer_options(self) -> list[Option]:
        fields = {field.name: field for field in dataclasses.fields(TrainingArguments) if field.init}
        options = [
            Option(
                name,
                "Training",
                " ".join(field.metadata.get("help", "").replace("%%", "%").split()),
                ""
                if field.default is dataclasses.MISSING
                else as_text(getattr(field.default, "value", field.default)),
                ("true", "false") if field.type in (bool, bool | None) else tuple(choices_of(name)),
            )
            for name, field in fields.items()
            if name not in BuiltInConfig.option_names()
            and not is_fixed(name)
            and not name.startswith("gradient_checkpointing")
        ]
        lacking = (name for name, kind in CHECKPOINTING.items() if name not in fields and kind is bool)
        words = "Recompute activations in the backward pass, to save memory."
        return options + [Option(name, "Training", words, "", ("true", "false")) for name in lacking]

    def peek(self, settings: Settings, are_documents: bool) -> Peek:
        """Reads the first records of the data, and names their format."""
        records = []
        with suppress(UsageError):  # which the check reports, along with the other mistakes
            records = probes.first_records(settings, _RECORDS_SHOWN, are_documents)
        columns = list(dict.fromkeys(name for record in records for name in record.original))
        rows = [[_cell(record.original.get(name)) for name in columns] for record in records]
        recognised = recognise(max((record.fields for record in records), key=len, default={}))
        return Peek(list(map(str, columns)), rows, *recognised or ())

    def review_run(self, settings: Settings, deliberate: set[str]) -> None:
        self._review(settings, self._check, deliberate)

    def review_data(self, settings: Settings, deliberate: set[str]) -> None:
        """A preview of prompts needs no reward."""
        reward = {"reward_function": _no_reward} if settings["stage"] == STAGE_FOR["prompts"] else {}
        self._review(settings, lambda remaining: self._check(remaining | reward), deliberate)

    def review_evaluation(self, settings: Settings, deliberate: set[str]) -> None:
        def check(remaining: Settings) -> Settings:
            parse_request("eval", remaining)
            if problem := next(probes.unreadable(remaining), None):
                raise UsageError(problem[1])
            return remaining

        self._review(settings, check, deliberate)

    def _review(self, settings: Settings, check: Callable[[Settings], Any], deliberate: set[str]) -> None:
        """Sends each stage of the review as a piece."""
        for result in review(settings, check, probes.unreadable, deliberate):
            self._connection.send(("piece", result))

    def _check(self, settings: Settings) -> dict[str, Any]:
        """Of the duplicates and the leaks, which may be millions, it returns the number and the first."""
        self._checked = checked = llmtune.check(**settings)
        matches = {"duplicate_records": checked.duplicates, "leaks": checked.leaks}
        return checked.findings | {
            name: (len(found), found[:_MATCHES_SHOWN]) for name, found in matches.items()
        }

    def example(self, index: int) -> list[Sample]:
        assert self._checked and self._checked.example
        return [
            sample._replace(images=list(map(thumbnail, sample.images)))
            for sample in self._checked.example(index)
        ]

    def load(self, name: str, base: bool, gpu: str | None) -> None:
        os.environ.update(devices.environment([gpu or devices.CPU]))
        torch.set_num_threads(max(torch.get_num_threads() // 2, 1))  # another model replies beside this one
        self._model = llmtune.load(name, base=base)

    def reply(self, messages: list[dict[str, Any]], decoding: Settings) -> dict[str, Any] | None:
        """Streams additions to the fields of an `Answer`. Returns its ending, unless the app interrupts."""

        def send(field: str, addition: str | int) -> None:
            if addition:
                self._connection.send(("piece", (field, addition)))
            if self._connection.poll():
                raise CancelledError

        assert self._model
        callbacks = (functools.partial(send, field) for field in ("text", "reasoning", "dropped"))
        try:
            reply = self._model.prepare(messages, None, decoding)(*callbacks)
        except CancelledError:
            return None
        return {"text": str(reply), "reasoning": reply.reasoning or "", "is_whole": reply.stopped}


def serve(connection: Connection) -> None:
    """Answers calls until the app has gone."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    logging.getLogger("llmtune").addHandler(_Warnings(connection))
    work = Work(connection)
    with suppress(EOFError, BrokenPipeError, ConnectionResetError):
        while True:
            if not (call := connection.recv()):  # an interruption
                continue
            try:
                answer = "result", getattr(work, call[0])(*call[1])
            except UsageError as error:
                answer = "error", str(error)
            except Exception as error:
                traceback.print_exc()
                cause = f"{type(error).__name__}: {redact(first_line(error))}"
                answer = "error", f"{cause}\nThe app's terminal shows where that happened."
            connection.send(answer)


class _Warnings(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__(logging.WARNING)
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self._connection.send(("warning", redact(record.getMessage())))


def _no_reward(completions: list[Any], **_: Any) -> list[float]:
    return [0.0] * len(completions)


def _cell(value: Any) -> str:
    if isinstance(value, list | dict):
        text = json.dumps(value, ensure_ascii=False, default=lambda item: f"<{type(item).__name__}>")
    else:
        text = as_text(value)
    return text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…"
