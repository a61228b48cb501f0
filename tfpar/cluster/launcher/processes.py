"""A job's process as its supervisor sees it, however it was started."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from typing import IO, Protocol

import psutil

from tfpar.cluster.launcher.commands import Command


class Process(Protocol):
    """It leads a session of its own."""

    stdin: IO[bytes] | None
    stdout: IO[bytes] | None
    stderr: IO[bytes] | None

    def poll(self) -> int | None: ...

    def send_signal(self, number: int, /) -> None: ...

    def end(self) -> None:
        """Kills it, and all that it has started."""


Start = Callable[[Command], Process]


class Child(subprocess.Popen[bytes]):
    def __init__(self, command: Command) -> None:
        super().__init__(
            command.arguments,
            env=command.environment,
            stdin=subprocess.PIPE if command.orders else None if command.is_alone else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        if self.stdin:
            with contextlib.suppress(BrokenPipeError):  # its exit code will tell
                self.stdin.write(f"{command.orders}\n".encode())

    def end(self) -> None:
        kill_tree(self, self.pid, self.wait)
        if self.stdin:
            self.stdin.close()


def kill_tree(process: Process, pid: int, wait: Callable[[], int]) -> None:
    """Kills the descendants first, while the process still adopts orphans. One that has exited has killed its own."""
    deadline = time.monotonic() + 5  # one that is stuck in the kernel ends when it returns
    while process.poll() is None and time.monotonic() < deadline and _kill_descendants(pid):
        time.sleep(0.01)
    process.send_signal(signal.SIGKILL)
    if wait() < 0:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)


def _kill_descendants(pid: int) -> bool:
    """Whether any was alive."""
    found = False
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                found |= each.status() != psutil.STATUS_ZOMBIE
                each.kill()
    return found
