"""Ends a job of several nodes soon after it has lost a process, and says which one.

A node that loses power closes no connection, so a collective would wait for `--ddp_timeout`, and a save for
ever. Each rank therefore keeps a connection to rank 0, which the kernel probes. The kernel also answers
while a rank is busy, so a slow rank is never taken for a lost one.
"""

import logging
import os
import selectors
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from llmtune.core.redaction import redact
from llmtune.distributed.mesh import mesh
from llmtune.errors import ProcessLost, first_line

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_PROBES, _PROBES = 10, 5  # so a node is lost after a minute of silence
_SECONDS_TO_END = 30  # as a rank will by itself, unless it waits for the lost one
_SECONDS_FOR_TORCHRUN = 45  # more than it may spend on ending the other ranks
_SECONDS_TO_CONNECT, _SECONDS_FOR_CAUSE = 20, 2
_REMEDY = "The same command resumes the run from its last checkpoint."


@contextmanager
def watching() -> Iterator[None]:
    """Every rank must enter this. On one node, the launcher does the same."""
    if mesh.size <= mesh.local_size:
        yield
        return
    name = f"Rank {mesh.rank} on {socket.gethostname()}"
    with ExitStack() as sockets:
        watch = _Watch(_connect(name, sockets))
        try:
            yield
        except BaseException as error:
            # A collective's own error only says that some connection has closed.
            if isinstance(error, RuntimeError) and watch.has_cause.wait(_SECONDS_FOR_CAUSE):
                raise ProcessLost(f"{watch.cause}\n{_REMEDY}") from None
            watch.tell(redact(f"{name} has failed: {first_line(error)}"))
            raise
        else:
            watch.tell("")
        finally:
            watch.end()


class _Watch:
    """A rank that leaves sends one line: why it has failed, or nothing. Rank 0 passes a failure on."""

    def __init__(self, peers: dict[socket.socket, str]) -> None:
        self._peers, self.cause = peers, ""
        self.has_cause, self._has_ended = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def tell(self, line: str) -> None:
        for peer in self._peers:
            with suppress(OSError):
                peer.sendall(f"{line}\n".encode(errors="replace"))

    def end(self) -> None:
        self._has_ended.set()
        self._thread.join()

    def _run(self) -> None:
        with selectors.DefaultSelector() as selector:
            for peer in self._peers:
                selector.register(peer, selectors.EVENT_READ)
            while not (self.cause or self._has_ended.is_set()):
                for key, _ in selector.select(0.2):
                    self.cause = self.cause or self._read(selector.unregister(key.fileobj).fileobj)  # type: ignore[arg-type]
        if not self.cause:
            return
        if mesh.rank == 0:
            self.tell(self.cause)
        if "TORCHELASTIC_RUN_ID" in os.environ:
            _kill_torchrun_if_stuck()
        self.has_cause.set()
        if not self._has_ended.wait(_SECONDS_TO_END):  # no exception can interrupt a collective
            os.write(2, f"llmtune (rank {mesh.rank}): error: {self.cause}\n{_REMEDY}\n".encode())
            os._exit(1)

    def _read(self, peer: socket.socket) -> str:
        try:
            line = _read_line(peer)
        except ConnectionResetError:
            line = ""
        except OSError:
            return f"{self._peers[peer]} no longer answers: its machine or its network is down."
        return line.strip() if line else f"{self._peers[peer]} was killed."


def _kill_torchrun_if_stuck() -> None:
    """torchrun hangs if the lost node had its rendezvous store. It then leaves this process a zombie."""
    script = f"""
        read line
        for second in $(seq {_SECONDS_FOR_TORCHRUN}); do kill -0 {os.getpid()} || exit; sleep 1; done
        kill -KILL {os.getppid()}
    """
    until_exit, _ = os.pipe()  # the kernel closes the other end with this process
    subprocess.Popen(
        ["/bin/sh", "-c", script],
        stdin=until_exit,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _connect(name: str, sockets: ExitStack) -> dict[socket.socket, str]:
    """Returns this rank's connections, each with the name of the rank at its other end."""
    peers, server = {}, None
    if mesh.rank == 0:
        is_dual = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual else socket.AF_INET
        server = socket.create_server(("", 0), family=family, backlog=mesh.size, dualstack_ipv6=is_dual)
    with server or ExitStack():
        names = mesh.gather(lambda: name)
        port = mesh.gather(lambda: server.getsockname()[1] if server else 0)[0]
        if not server:
            with suppress(OSError):
                hub = socket.create_connection((os.environ["MASTER_ADDR"], port), _SECONDS_TO_CONNECT)
                sockets.enter_context(hub).sendall(f"{name}\n".encode())
                peers[hub] = names[0]
        connected = sum(mesh.gather(lambda: len(peers)))
        if connected < mesh.size - 1:
            logger.warning("Not every rank reaches rank 0's port %d, so a lost node may go unnoticed.", port)
        while server and len(peers) < connected:
            (peer := sockets.enter_context(server.accept()[0])).settimeout(_SECONDS_TO_CONNECT)
            with suppress(OSError):
                if (greeting := _read_line(peer).strip()) in names:  # or it is no rank of this job
                    peers[peer] = greeting
    for peer in peers:
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        idle = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE  # type: ignore[attr-defined]  # macOS
        for option in (idle, socket.TCP_KEEPINTVL):
            peer.setsockopt(socket.IPPROTO_TCP, option, _SECONDS_BETWEEN_PROBES)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)
    return peers


def _read_line(peer: socket.socket) -> str:
    with peer.makefile("rb", buffering=0) as stream:
        return stream.readline(4096).decode(errors="replace")
