"""Ends a process that is blocked, beyond the reach of exceptions, on a worker that will never answer."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn

_EXIT_CODE = 128 + signal.SIGALRM  # as when start_watch ends a worker


def abort(message: str) -> NoReturn:
    with contextlib.suppress(OSError, ValueError):
        print(f"tfpar: {message}", file=sys.stderr, flush=True)
    os._exit(_EXIT_CODE)


@contextlib.contextmanager
def deadline(seconds: float, explain: Callable[[], str]) -> Iterator[None]:
    timer = threading.Timer(seconds, lambda: abort(f"{explain()} TFPAR_TIMEOUT sets how long to wait."))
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
