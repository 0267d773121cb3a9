"""Trains in one of torchrun's processes, and sends the parent each callback's argument and the outcome."""

import os
import pickle
import signal
import sys
import traceback
from collections.abc import Mapping
from dataclasses import replace
from multiprocessing.connection import Client, Connection
from typing import Any

from llmtune.callbacks import Callback, Cancel, ParameterCounts, Status
from llmtune.core.redaction import redact
from llmtune.errors import ProcessLost, Stopped, UsageError


class Relay(Callback):
    """Has the parent call its callbacks, so that the user's own objects see the run."""

    def __init__(self, parent: Connection) -> None:
        self._parent = parent

    def on_status(self, status: Status) -> None:
        self._call("on_status", status)

    def on_parameters(self, counts: ParameterCounts) -> None:
        self._call("on_parameters", counts)

    def on_log(self, logs: Mapping[str, float]) -> None:
        self._call("on_log", logs)

    def _call(self, method: str, argument: object) -> None:
        self._parent.send((method, argument))
        if self._parent.recv():
            raise Cancel


def _train(parent: Connection) -> Any:
    """Returns the result, or the error that the parent is to raise."""
    rank = int(os.environ["RANK"])
    try:
        parent.send((rank, os.getpid()))
        sys.path[:], is_watched, call = parent.recv()
        (train, callbacks), settings = pickle.loads(call)
        if is_watched:  # ranks agree on whether to cancel only if each has a callback
            callbacks.append(Relay(parent) if rank == 0 else Callback())
        return replace(train(callbacks=callbacks, **settings), model=None, tokenizer=None)
    except (UsageError, ProcessLost, KeyboardInterrupt, SystemExit) as error:
        return error
    except Exception:  # it may not pickle, and its traceback never does
        return RuntimeError(redact(f"Rank {rank} failed.\n{traceback.format_exc()}"))


def _stop(number: int, _: object) -> None:
    """Makes a signal outside training an outcome too, so a rank that ends without one was killed."""
    raise Stopped(number).as_exit()


def main(address: str) -> None:
    numbers = (signal.SIGINT, signal.SIGTERM)
    with Client(address) as parent:
        for number in numbers:
            signal.signal(number, _stop)
        outcome = _train(parent)
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        parent.send(("outcome", outcome))


if __name__ == "__main__":
    main(sys.argv[1])
