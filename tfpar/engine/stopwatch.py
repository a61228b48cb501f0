"""Accounts for a worker's time, in Python and inside the graph."""

import collections
import contextlib
import math
import time
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends import devices

# Sections that are not steady training. Whatever happens within one belongs to it.
ASIDE = ("start-up", "validation")
_LOG_LENGTH = 4096


class Stopwatch:
    """Each moment counts for the innermost open section alone."""

    def __init__(self) -> None:
        self._open: list[str] = []
        self._since = 0.0
        self.reset()

    def reset(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        # The time in each collective, in an order that all workers share. NaN stands for one that does not count.
        self.meetings: list[float] = []
        self.steps = self.rows = self.retraces = 0
        self._is_late = False

    @property
    def is_aside(self) -> bool:
        return not self._open or self._open[-1] in ASIDE

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        self._book()
        self._open.append(self._open[-1] if self._open and self.is_aside else name)
        try:
            yield
        finally:
            self._book()
            self._open.pop()

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.add_meetings([time.perf_counter() - started])

    def add_meetings(self, durations: Sequence[float]) -> None:
        """Takes collectives out of the open section."""
        first = len(self.meetings)
        self.meetings += [math.nan] * len(durations) if self.is_aside else durations
        if self._is_late and durations:
            self.meetings[first], self._is_late = math.nan, False
        self.move(sum(durations), "meetings")

    def excuse(self, seconds: float = 0.0) -> None:
        """Makes a pause count as start-up, and also the others' wait for it in the next collective."""
        self.move(seconds, "start-up")
        self._is_late = True

    def move(self, seconds: float, name: str) -> None:
        if not self.is_aside:
            self.seconds[self._open[-1]] -= seconds
            self.seconds[name] += seconds

    def _book(self) -> None:
        now = time.perf_counter()
        if self._open:
            self.seconds[self._open[-1]] += now - self._since
        self._since = now


def graph_time() -> tf.Tensor:
    """The time at which the open control dependencies are met."""
    with tf.device(devices.CPU):
        if _private.op_determinism_enabled():  # which refuses TensorFlow's own clock
            return tf.ensure_shape(tf.numpy_function(time.time, [], tf.float64), [])
        return tf.timestamp()


class CollectiveLog:
    """How long one replica has spent in each collective of its steps."""

    def __init__(self) -> None:
        with tf.device(devices.CPU):
            self._seconds = tf.Variable(tf.zeros(_LOG_LENGTH, tf.float64), trainable=False)
            self._count = tf.Variable(0, dtype=tf.int64, trainable=False)

    def time_of(self, vectors: Sequence[tf.Tensor]) -> tf.Tensor:
        """When all of them are computed. A GPU runs behind its host, so a value of each is fetched."""
        heads = [vector[:1] for vector in vectors]
        with tf.device(devices.CPU):
            arrived = tf.raw_ops.Assert(condition=True, data=heads, name="tfpar_arrived")
        with tf.control_dependencies([arrived]):
            return graph_time()

    def add(self, seconds: tf.Tensor) -> None:
        with tf.device(devices.CPU):
            self._seconds.scatter_nd_update([[(self._count.assign_add(1) - 1) % _LOG_LENGTH]], [seconds])

    def take(self) -> np.ndarray:
        """Those since the last call. If the log has run over, the newest stand in for the others."""
        count = int(self._count.numpy())
        self._count.assign(0)
        return np.resize(self._seconds.numpy(), count)
