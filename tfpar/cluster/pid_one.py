"""The first process of a container ignores every signal for which it has no handler, even its own SIGKILL."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Iterator

_ENDING = (signal.SIGTERM, signal.SIGHUP)


def heed_signals() -> None:
    """Gives the signals that end any other process a handler that does so."""
    if _is_first():
        for number in _ENDING:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _end)
        if signal.getsignal(signal.SIGALRM) == signal.SIG_DFL:  # sent when Python is blocked, or has shut down
            _end_without_python(signal.SIGALRM)


@contextlib.contextmanager
def heeding_signals_while_blocked() -> Iterator[None]:
    """For a wait in which Python runs no handler."""
    numbers = [number for number in _ENDING if _is_first() and signal.getsignal(number) is _end]
    for number in numbers:
        _end_without_python(number)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, _end)


def _is_first() -> bool:
    return os.getpid() == 1 and threading.current_thread() is threading.main_thread()


def _end(number: int, _: object) -> None:
    os._exit(128 + number)


def _end_without_python(number: int) -> None:
    """C's `_exit` fits as a handler. The exit code is then the signal's number."""
    library = ctypes.CDLL(None)
    library.signal(number, library._exit)
