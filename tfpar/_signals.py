"""Signal handlers that stay in this process. A forked child gets those that they replaced."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

Handler = Callable[[int, FrameType | None], object]
_installed: list[tuple[int, Handler, Handler | int]] = []  # a signal, tfpar's handler, and the one before it
_masks: dict[int, Iterable[int]] = {}  # of the threads that are forking


def install(number: int, handler: Handler) -> None:
    """Only the main thread may call it."""
    before = signal.getsignal(number)
    _installed.append((number, handler, signal.SIG_DFL if before is None else before))
    signal.signal(number, handler)


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Handler) -> Iterator[None]:
    """Does nothing outside the main thread, which alone gets signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    outer = len(_installed)
    try:
        for number in numbers:
            install(number, handler)
        yield
    finally:
        _uninstall(outer)


def _uninstall(kept: int) -> None:
    while len(_installed) > kept:
        number, handler, before = _installed[-1]
        if signal.getsignal(number) is handler:  # else the program has set one of its own since
            signal.signal(number, before)
        _installed.pop()


def _block() -> None:
    """Python drops a signal that reaches a child before it has left the handlers, so the signal has to wait."""
    if _installed:
        _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, [each[0] for each in _installed])


def _unblock() -> None:
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _leave_handlers() -> None:
    _uninstall(0)
    _unblock()


os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_leave_handlers)
