"""Holds a checkpoint folder for as long as a `fit` or a `Loop` may go on in it."""

import concurrent.futures.thread  # noqa: F401 - its hook for the exit must run after the one below
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from tfpar.checkpoints.files import Folder

# The holds that outlast a call, as a Loop's does between its runs. A lock belongs to the process, so this does too.
_resting: weakref.WeakValueDictionary[Path, "Hold"] = weakref.WeakValueDictionary()


class Hold:
    """Other processes are kept out until `end`. A later call in this process takes the folder over."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._lock: contextlib.ExitStack | None = None
        self._at_end: Callable[[], None] | None = None

    @contextlib.contextmanager
    def using(self, at_end: Callable[[], None] | None, when_taken: Callable[[], None]) -> Iterator[None]:
        """With `at_end`, the folder stays held after a block that succeeds, and `end` calls `at_end` first."""
        path, is_new = self._folder.path.resolve(), self._lock is None
        resting = _resting.pop(path, None)
        if is_new:
            if resting:
                resting.end()
            lock = contextlib.ExitStack()
            lock.enter_context(self._folder.held())
            self._lock, self._pid = lock, os.getpid()
        self._at_end = None
        try:
            if is_new:
                when_taken()
            yield
            self._at_end = at_end
        finally:
            if self._at_end:
                _resting[path] = self
            else:
                self.end()

    def end(self) -> None:
        if self._lock is None or self._pid != os.getpid():  # a forked child holds nothing
            return
        lock, at_end, self._lock, self._at_end = self._lock, self._at_end, None, None
        with lock:
            if at_end:
                at_end()


def _end_all() -> None:
    for hold in list(_resting.values()):
        hold.end()


# `atexit` would be too late for a store: its client looks hosts up in a pool of threads, which has closed by then.
threading._register_atexit(_end_all)  # type: ignore[attr-defined]
