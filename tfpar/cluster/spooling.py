"""Writes the launcher's output on a thread, so that a reader that is late or gone never holds up the job."""

import contextlib
import os
import queue
import select
import threading
from collections.abc import Callable
from typing import IO

_MOST_BYTES = 256 * 2**20


class Spool:
    """Keeps what `stream` cannot take yet. What it never can is dropped, and `complain` is told why, once."""

    def __init__(self, stream: IO[str], complain: Callable[[str], None]) -> None:
        self._stream, self._complain = stream, complain
        self._queue: queue.SimpleQueue[bytes | threading.Event] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._waiting, self._has_dropped = 0, False
        threading.Thread(target=self._drain, name="tfpar-output", daemon=True).start()

    def write(self, text: str) -> None:
        data = text.encode(self._stream.encoding, "replace")  # type: ignore[attr-defined]
        with self._lock:
            fits = self._waiting + len(data) <= _MOST_BYTES
            self._waiting += len(data) * fits
        if fits:
            self._queue.put(data)
        else:
            self._drop(f"{_MOST_BYTES >> 20} MB of it are waiting to be read")

    def flush(self, seconds: float | None) -> None:
        self._queue.put(written := threading.Event())
        written.wait(seconds)

    def _drain(self) -> None:
        while True:
            item = self._queue.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            try:
                self._write_all(memoryview(item))
            except BrokenPipeError:
                pass  # as after `| head`, nobody wants the rest
            except OSError as error:
                self._drop(str(error))
            with self._lock:
                self._waiting -= len(item)

    def _write_all(self, data: memoryview) -> None:
        # Not through the stream's buffer, whose lock a blocked thread would hold when Python exits.
        descriptor = self._stream.fileno()
        while data:
            select.select([], [descriptor], [])
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(descriptor, data) :]

    def _drop(self, cause: str) -> None:
        if not self._has_dropped:
            self._has_dropped = True
            self._complain(cause)
