"""Brings tables up to date after a graph call whose kernels have deferred their updates (`native/tables.py`)."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfpar import _private


class Upkeep:
    """`wake` finds the rows that `flush` may skip. What it has found holds until others write to `deciding`."""

    def __init__(
        self, wake: Callable[[], object], flush: Callable[[], object], deciding: Sequence[tf.Variable]
    ) -> None:
        self._wake, self._flush, self._deciding = wake, flush, deciding
        self._held: list[np.ndarray] | None = None  # a variable's memory moves if it is written to while this holds it
        self.seconds = 0.0  # in the latest call

    def release(self) -> None:
        """Before others write to the variables, which would else be copied."""
        self._held = None

    @contextlib.contextmanager
    def around_call(self) -> Iterator[None]:
        started = time.perf_counter()
        is_known = self._held is not None and all(map(np.may_share_memory, self._held, self._values()))
        self.release()
        if not is_known:
            self._wake()
        try:
            self.seconds = time.perf_counter() - started
            yield
            started = time.perf_counter()
            self._flush()
        except BaseException:  # a second flush changes nothing
            with _private.cancellation_scope()[0]:  # the job's own scope may have been cancelled
                self._flush()
            raise
        self._held = self._values()
        self.seconds += time.perf_counter() - started

    def _values(self) -> list[np.ndarray]:
        return [np.asarray(each.value()) for each in self._deciding]
