"""Ends a worker whose peers never start, and names them.

It is a process of its own, started by its path, because TensorFlow holds Python's lock while it waits.
"""

import concurrent.futures
import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence


@contextlib.contextmanager
def watching(seconds: float, addresses: Sequence[str]) -> Iterator[None]:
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
        absent = [
            f"rank {rank} (on {addresses[rank]})" for rank, up in enumerate(pool.map(_listens, addresses)) if not up
        ]
    who = f"The worker with {' and '.join(absent)}" if absent else "Another worker"
    message = f"{who} has not started, or cannot be reached, after {seconds:.0f} s."
    print(f"tfpar: {message} TFPAR_TIMEOUT sets how long to wait.", file=sys.stderr, flush=True)
    time.sleep(2)  # other waiting workers are looking too, and should still find this one
    for number in signal.SIGALRM, signal.SIGKILL:
        os.kill(worker, number)
        if select.select([sys.stdin], [], [], 2)[0]:
            return


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _watch(float(sys.argv[1]), sys.argv[2:])
