"""Code that misbehaves in every way. Each function serves as a tool and as a reward function."""

import asyncio
import itertools
import os
import random
import re
import sys
import time

_calls = itertools.count(1)


def tool(function):
    function.__doc__ = "Misbehaves."
    return function


@tool
def count():
    return next(_calls)


@tool
async def awaited():
    await asyncio.sleep(0)
    return "fine"


@tool
async def block():
    time.sleep(600)


@tool
async def dawdle():
    time.sleep(0.2)
    return "fine"


@tool
def swallow():
    while True:
        try:  # noqa: SIM105
            time.sleep(600)
        except BaseException:
            pass


@tool
async def swallow_cancellation():
    while True:
        try:  # noqa: SIM105
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            pass


@tool
async def cancel():
    raise asyncio.CancelledError


@tool
async def interrupt():
    raise KeyboardInterrupt


@tool
def leave():
    sys.exit("gone")


@tool
def backtrack():
    return re.match("(a+)+$", "a" * 99 + "b")


@tool
def ignore_signals():
    return sum(range(10**15))


@tool
def crash():
    os._exit(1)


def noise(completions, trainer_state, log_metric):
    if trainer_state.global_step == int(os.environ.get("STUCK_AT", "-1")):
        ignore_signals()
    log_metric("calls", count())
    return [random.random() for _ in completions]
