"""Starts workers as forks of a server that has imported TensorFlow, which takes seconds, and has done nothing else.

Every call gets new forks, so no state passes from one to the next. `fork_server.py` is the server's program.
"""

import atexit
import contextlib
import dataclasses
import json
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO

from tfpar.cluster.launcher import processes
from tfpar.cluster.launcher.commands import Command
from tfpar.errors import Interrupted

_MOST_SERVERS = 2
_READ_AFTER_IMPORTS = ("TFPAR_", "TF_CONFIG", "TF_NUM_", "CUDA_VISIBLE_DEVICES")  # starts of variables' names
_lock = threading.Lock()
_servers: list["_Server"] = []  # the latest to be used comes last


@dataclasses.dataclass(frozen=True)
class Request:
    program: list[str]
    environment: dict[str, str]
    folder: str
    cores: set[int]


def start(command: Command, signals: list[int]) -> processes.Process:
    """A fork where one can serve, and else a new process."""
    is_wanted = command.rank is not None and command.environment.get("TFPAR_WARM_WORKERS") != "0"
    if is_wanted and sys.platform == "linux":
        with contextlib.suppress(OSError, EOFError):  # the server has ended; a new process will show any cause
            return _Fork(command, signals)
    return processes.Child(command)


class _Server:
    def __init__(self, environment: dict[str, str]) -> None:
        self._settings, self._given, self._imported = _inherited_settings(), environment, environment
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tfpar.launching.fork_server", str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def suits(self, environment: dict[str, str]) -> bool:
        """Imports read variables. They also set some, which the caller has too once it has imported TensorFlow."""
        with contextlib.suppress(OSError, ValueError):
            self._imported = self._given | json.loads(self.requests.recv(2**20, socket.MSG_DONTWAIT))
        names = (name for name in {*environment, *self._given} if not name.startswith(_READ_AFTER_IMPORTS))
        is_alike = all(environment.get(name) in (self._given.get(name), self._imported.get(name)) for name in names)
        was_killed = (self.process.poll() or 0) < 0  # one that gave up by itself would do so again
        return is_alike and not was_killed and self._settings == _inherited_settings()


def _inherited_settings() -> object:
    """What a new process would get from this thread, and a fork is not told."""
    status = Path("/proc/thread-self/status").read_text().splitlines()
    identity = [line for line in status if line.startswith(("Umask", "Uid", "Gid", "Groups"))]
    priority = os.getpriority(os.PRIO_PROCESS, 0)
    return identity, priority, Path("/proc/self/limits").read_text(), len(os.sched_getaffinity(0))


def _send(environment: dict[str, str], descriptors: list[int]) -> None:
    with _lock:
        server = next((each for each in _servers if each.suits(environment)), None) or _Server(environment)
        _servers[:] = [*(each for each in _servers if each is not server), server]
        if len(_servers) > _MOST_SERVERS:
            oldest = _servers.pop(0)
            oldest.requests.close()  # it serves what it has been sent, and ends
            threading.Thread(target=oldest.process.wait, daemon=True).start()
        socket.send_fds(server.requests, [b"fork"], descriptors)


class _Fork:
    """It is the server's child, so it tells its own id and exit code, as lines in a pipe."""

    def __init__(self, command: Command, signals: list[int]) -> None:
        self.stdin: IO[bytes] | None = None
        self._code: int | None = None
        self._lock = threading.Lock()
        with contextlib.ExitStack() as ours:
            with contextlib.ExitStack() as theirs:
                request = theirs.enter_context(open(os.memfd_create("tfpar-request"), "wb", buffering=0))
                pickle.dump(
                    Request(command.program, command.environment, os.getcwd(), os.sched_getaffinity(0)), request
                )
                stdin = 0 if command.is_alone else theirs.enter_context(open(os.devnull, "rb")).fileno()
                sent, kept = [stdin], []
                for reading, writing in (os.pipe() for _ in range(3)):
                    kept.append(ours.enter_context(open(reading, "rb", buffering=0)))
                    sent.append(theirs.enter_context(open(writing, "wb")).fileno())
                _send(command.environment, [*sent, request.fileno()])
            self.stdout: IO[bytes] | None = kept[0]
            self.stderr: IO[bytes] | None = kept[1]
            self._status = kept[2]
            while not select.select([self._status], [], [], 0.05)[0]:
                if signals:
                    raise Interrupted(128 + signals[0])
            if not (line := self._status.readline()):
                raise EOFError
            self._pid = int(line)
            ours.pop_all()

    def poll(self, seconds: float = 0) -> int | None:
        with self._lock:
            if self._code is None and select.select([self._status], [], [], seconds)[0]:
                with self._status:
                    self._code = int(self._status.read() or -signal.SIGKILL)
        return self._code

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def end(self) -> None:
        processes.kill_tree(self, self._pid, lambda: self.poll(5) or 0)


@atexit.register
def _stop_servers() -> None:
    for server in _servers:
        server.process.kill()
        server.process.wait()


def _forget_servers() -> None:
    """A server ends when its socket closes, so a fork of the caller must not hold that."""
    global _lock
    _lock = threading.Lock()
    while _servers:
        _servers.pop().requests.close()


os.register_at_fork(after_in_child=_forget_servers)
