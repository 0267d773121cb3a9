"""A job is one process of the report. It reads its settings from the command line, and writes JSON."""

import json
import socket
import sys
from pathlib import Path

import torch

from gpu.works import SIZES, WORKS

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")


def _refuse_network(*arguments: object, **_: object) -> None:
    raise RuntimeError(f"The report must not use the network: {arguments}")


class Job:
    def __init__(self) -> None:
        """Waits for a line of input, so that a job can import its libraries while another one loads."""
        given = json.loads(sys.argv[1])
        self.size, self.folder, self.result = (
            SIZES[given["size"]],
            Path(given["folder"]),
            Path(given["result"]),
        )
        self.work, self.options = WORKS.get(given.get("work")), given.get("options", {})
        socket.socket.connect = socket.getaddrinfo = _refuse_network
        if not sys.stdin.readline():
            sys.exit()

    def write(self, found: dict) -> None:
        self.result.write_text(json.dumps(found))
