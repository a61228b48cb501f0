"""Lets a worker ask its caller, through two named pipes of its own in the job's folder. No port is opened."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

Answer = Callable[[bytes], bytes]


@contextlib.contextmanager
def answering(folder: str, rank: int, answer: Answer) -> Iterator[None]:
    def serve(questions: Connection, answers: Connection) -> None:
        with questions, answers, contextlib.suppress(EOFError, OSError):
            while True:
                answers.send_bytes(answer(questions.recv_bytes()))

    pipes = _pipes(folder, rank)
    for path in pipes:
        os.mkfifo(path)
    # These hold the pipes open until the worker comes. Closing them lets the thread see that it has left.
    stand_ins = [os.open(path, os.O_RDWR) for path in pipes]
    ends = _open(pipes[0], os.O_RDONLY), _open(pipes[1], os.O_WRONLY)
    thread = threading.Thread(target=serve, args=ends, name="tfpar-answers", daemon=True)
    thread.start()
    try:
        yield
    finally:
        for descriptor in stand_ins:
            os.close(descriptor)
        thread.join(10)


def asking(folder: str, rank: int) -> Answer:
    """The worker's end. Any thread may call the result."""
    first, second = _pipes(folder, rank)
    questions, answers, lock = _open(first, os.O_WRONLY), _open(second, os.O_RDONLY), threading.Lock()

    def ask(question: bytes) -> bytes:
        with lock:
            questions.send_bytes(question)
            return answers.recv_bytes()

    return ask


def _pipes(folder: str, rank: int) -> tuple[str, str]:
    return os.path.join(folder, f"questions-{rank}"), os.path.join(folder, f"answers-{rank}")


def _open(path: str, mode: int) -> Connection:
    return Connection(os.open(path, mode), readable=mode == os.O_RDONLY, writable=mode == os.O_WRONLY)
