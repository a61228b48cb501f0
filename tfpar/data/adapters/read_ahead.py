"""Reads the user's iterator on a thread that nobody has to wait for, since it may block for good."""

import collections
import concurrent.futures
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

_DEPTH = 4
_GRACE_SECONDS = 0.2  # so that an ordinary generator is free again when `fit` returns
_still_reading: dict[int, threading.Thread] = {}  # by the id of the user's object


def await_free(owner: Any) -> None:
    """A generator cannot be read while an earlier call's thread is still inside it."""
    if thread := _still_reading.pop(id(owner), None):
        thread.join()


def without_waiting(action: Callable[[], None]) -> None:
    thread = threading.Thread(target=action, name="tfpar-input", daemon=True)
    thread.start()
    thread.join(_GRACE_SECONDS)


class ReadAhead:
    """Gives `convert(item)` for each item, and `convert(None)` at the end."""

    def __init__(self, items: Iterator[Any], convert: Callable[[Any], Any], owner: Any = None) -> None:
        self._owner = owner
        self._requests: queue.SimpleQueue[concurrent.futures.Future[Any] | None] = queue.SimpleQueue()
        self._coming: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
        self._allowed: float = float("inf")
        arguments = self._requests, items, convert
        self._thread = threading.Thread(target=_serve, args=arguments, name="tfpar-input", daemon=True)
        self._thread.start()

    def allow(self, count: int | None) -> None:
        """No more than these will be asked for, so no more may be read."""
        self._allowed = float("inf") if count is None else count - len(self._coming)

    def next(self) -> Any:
        while not self._coming or (self._allowed > 0 and len(self._coming) <= _DEPTH):
            self._coming.append(concurrent.futures.Future())
            self._requests.put(self._coming[-1])
            self._allowed -= 1
        return self._coming.popleft().result()

    def close(self) -> None:
        for future in self._coming:
            future.cancel()
        self._requests.put(None)
        self._thread.join(_GRACE_SECONDS)
        if self._thread.is_alive() and self._owner is not None:
            _still_reading[id(self._owner)] = self._thread


def _serve(requests: Any, items: Iterator[Any], convert: Callable[[Any], Any]) -> None:
    while future := requests.get():
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(convert(next(items, None)))
            except BaseException as error:
                future.set_exception(error)
    if hasattr(items, "close"):
        items.close()
