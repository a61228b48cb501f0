"""Accounts for a worker's time, in Python and inside the graph."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends import devices

# Sections that are not steady training. Whatever happens within one belongs to it.
_NOT_TRAINING = ("start-up", "validation")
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
        self.collectives: list[float] = []
        self.steps = self.rows = self.retraces = 0
        self._is_late = False

    @property
    def is_training(self) -> bool:
        return bool(self._open) and self._open[-1] not in _NOT_TRAINING

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        self._book()
        self._open.append(self._open[-1] if self._open and not self.is_training else name)
        try:
            yield
        finally:
            self._book()
            self._open.pop()

    @contextlib.contextmanager
    def collective(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.add_collectives([time.perf_counter() - started])

    def add_collectives(self, durations: Sequence[float]) -> None:
        """Takes collectives out of the open section."""
        first = len(self.collectives)
        self.collectives += durations if self.is_training else [math.nan] * len(durations)
        if self._is_late and durations:
            self.collectives[first], self._is_late = math.nan, False
        self.move(sum(durations), "collectives")

    def count_as_start_up(self, seconds: float = 0.0) -> None:
        """Makes a pause count as start-up, and also the others' wait for it in the next collective."""
        self.move(seconds, "start-up")
        self._is_late = True

    def move(self, seconds: float, name: str) -> None:
        if self.is_training:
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

    def timed(self, inputs: Sequence[tf.Tensor], collective: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor]:
        started = _time_of(inputs)
        outputs = collective()
        with tf.device(devices.CPU):
            seconds = _time_of(outputs) - started
            self._seconds.scatter_nd_update([[(self._count.assign_add(1) - 1) % _LOG_LENGTH]], [seconds])
        return outputs

    def take(self) -> np.ndarray:
        """Those since the last call. If the log has run over, the newest stand in for the others."""
        count = int(self._count.numpy())
        self._count.assign(0)
        return np.resize(self._seconds.numpy(), count)


def _time_of(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """When all of them are computed. A GPU runs behind its host, so a value of each is fetched."""
    heads = [tf.reshape(tensor, [-1])[:1] for tensor in tensors]
    with tf.device(devices.CPU):
        arrived = tf.raw_ops.Assert(condition=True, data=heads, name="tfpar_arrived")
    with tf.control_dependencies([arrived]):
        return graph_time()
