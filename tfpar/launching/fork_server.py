"""The program of a server for `warm.py`. Its argument is the descriptor of a socket, with whose other end it ends."""

import contextlib
import gc
import importlib
import json
import os
import pickle
import signal
import socket
import sys
import threading

from tfpar import _garbage, _startup
from tfpar.cluster.launcher import worker
from tfpar.launching.warm import Request


def main() -> None:
    requests, given = socket.socket(fileno=int(sys.argv[1])), dict(os.environ)
    if not _warm_up():
        return
    added = {name: value for name, value in os.environ.items() if given.get(name) != value}
    requests.send(json.dumps(added).encode())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the forks
    with requests:
        while descriptors := socket.recv_fds(requests, 16, 5)[1]:
            if not os.fork():
                break
            for each in descriptors:
                os.close(each)
    if descriptors:
        _become_worker(descriptors, added)


def _warm_up() -> bool:
    """False if an import has started something that a fork would lack, such as CUDA."""
    with _garbage.without_collections():
        for name in (package := sys.modules["tfpar"]).__all__:  # whatever a worker's function may call
            getattr(package, name)
        for name in "calls", "keras_objects":
            importlib.import_module(f"tfpar.launching.{name}")
    gc.freeze()  # or each fork would copy the memory that its collections look at
    from tfpar import _private

    return not _private.has_looked_for_devices() and threading.active_count() == 1


def _become_worker(descriptors: list[int], added: dict[str, str]) -> None:
    *streams, status, message = descriptors
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    with open(message, "rb") as file:
        file.seek(0)
        request: Request = pickle.load(file)
    os.chdir(request.folder)
    os.sched_setaffinity(0, request.cores)
    os.environ.clear()
    os.environ.update(request.environment | added)
    importlib.invalidate_caches()
    os.write(status, f"{os.getpid()}\n".encode())
    if (code := worker.fork_watched()) is not None:
        with contextlib.suppress(BrokenPipeError):
            os.write(status, f"{code}\n".encode())
        os._exit(code)
    os.close(status)
    sys.argv = request.program[1:]
    worker.run(request.program, _startup.prepare_process)


if __name__ == "__main__":
    main()
