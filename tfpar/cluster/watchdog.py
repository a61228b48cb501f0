"""Ends a process that is blocked, beyond the reach of exceptions, on a worker that will never answer.

`watching_start` runs this file by its path, so it imports only the standard library.
"""

import concurrent.futures
import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

_HINT = "TFPAR_TIMEOUT sets how long to wait."


def abort(message: str) -> NoReturn:
    with contextlib.suppress(OSError, ValueError):
        print(f"tfpar: {message}", file=sys.stderr, flush=True)
    os._exit(128 + signal.SIGALRM)  # as when `watching_start` ends a worker


@contextlib.contextmanager
def deadline(seconds: float, explain: Callable[[], str]) -> Iterator[None]:
    timer = threading.Timer(seconds, lambda: abort(f"{explain()} {_HINT}"))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def naming(hosts: Mapping[int, str | None]) -> str:
    """The subject of a sentence about some workers, by rank."""
    named = [f"rank {rank}" + f" (on {host})" * bool(host) for rank, host in hosts.items()]
    return f"The worker with {' and '.join(named)}" if named else "Another worker"


def absence(hosts: Mapping[int, str | None], seconds: float) -> str:
    return f"{naming(hosts)} has not started, or cannot be reached, after {seconds:.0f} s."


@contextlib.contextmanager
def watching_start(seconds: float, addresses: Sequence[str]) -> Iterator[None]:
    """A `deadline` in a process of its own, because TensorFlow holds the GIL while it waits for its peers."""
    with subprocess.Popen([sys.executable, "-I", __file__, str(seconds), *addresses], stdin=subprocess.PIPE) as watch:
        try:
            yield
        finally:
            watch.kill()


def _listens(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except OSError:
        return False
    return True


def _watch(seconds: float, addresses: list[str]) -> None:
    worker = os.getppid()
    if select.select([sys.stdin], [], [], seconds)[0]:  # the worker has ended
        return
    with concurrent.futures.ThreadPoolExecutor(64) as pool:
        absent = {rank: addresses[rank] for rank, is_up in enumerate(pool.map(_listens, addresses)) if not is_up}
    print(f"tfpar: {absence(absent, seconds)} {_HINT}", file=sys.stderr, flush=True)
    time.sleep(2)  # other waiting workers are looking too, and should still find this one
    for number in signal.SIGALRM, signal.SIGKILL:
        os.kill(worker, number)
        if select.select([sys.stdin], [], [], 2)[0]:
            return


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _watch(float(sys.argv[1]), sys.argv[2:])
