"""Starts the ranks of a job as forks of one process, which imports the libraries only once.

A fork plays the part of a process of torchrun's. It has no agent that would end it if another rank failed.
"""

import ctypes
import gc
import importlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from processes import start


class Forks:
    def __init__(self, server):
        self._server = server

    def start(self, function, argument, logs, ranks, nodes=({},)):
        """Calls MODULE:FUNCTION on `ranks` processes of each node, and returns their ids in rank order.

        A node may have a network `namespace`, with its `address` and `link`, and a working `folder`.
        """
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        logs.mkdir(parents=True)
        size, pids = ranks * len(nodes), []
        for rank in range(size):
            node = nodes[rank // ranks]
            variables = {
                **{"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % ranks, "LOCAL_WORLD_SIZE": ranks},
                **{"MASTER_ADDR": nodes[0].get("address", "127.0.0.1"), "MASTER_PORT": port},
                **({"GLOO_SOCKET_IFNAME": node["link"]} if "link" in node else {}),
            }
            pids.append(self._ask([function, argument, variables, node, logs / f"{rank}.log"]))
        return pids

    def statuses(self, pids):
        """Returns each exit status, or None for a process that is running."""
        return [self._ask(pid) for pid in pids]

    def wait(self, pids, seconds=300):
        deadline = time.monotonic() + seconds
        while None in (statuses := self.statuses(pids)) and time.monotonic() < deadline:
            time.sleep(0.05)
        for pid, status in zip(pids, statuses, strict=True):
            if status is None:
                os.kill(pid, signal.SIGKILL)
        return statuses

    def _ask(self, request):
        print(json.dumps(request, default=str), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())


@contextmanager
def forks():
    with start("-m", "forking", stdin=subprocess.PIPE, stderr=None) as server:
        yield Forks(server)


def printed(logs):
    return [path.read_text() for path in sorted(logs.glob("*.log"))]


def _run_rank(function, argument, variables, node, log):
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    if "namespace" in node:
        with Path("/run/netns", node["namespace"]).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.chdir(node.get("folder", os.curdir))
    os.environ.update({name: str(value) for name, value in variables.items()})
    module, name = function.split(":")
    getattr(importlib.import_module(module), name)(argument)


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ["DS_ACCELERATOR"] = "cpu"
    for module in ("llmtune.training.run", "llmtune.stages.online", "deepspeed", "matplotlib.figure"):
        importlib.import_module(module)
    gc.freeze()
    children = {}
    for request in map(json.loads, sys.stdin):
        if isinstance(request, int):
            answer = children[request].exitcode
        else:
            (child := multiprocessing.get_context("fork").Process(target=_run_rank, args=request)).start()
            children[answer := child.pid] = child
        print(json.dumps(answer), file=answers, flush=True)
    for child in children.values():
        child.kill()


if __name__ == "__main__":
    _serve()
