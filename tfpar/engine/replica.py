"""One replica's view of a step, and the collectives that make its share count as part of the whole.

Everything rests on one rule: the loss of the global batch is the sum over replicas of `weight` times the
replica's own loss. Gradients and returned scalars are summed with that weight.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar.backends.base import Backend
from tfpar.engine.options import Options
from tfpar.engine.stopwatch import CollectiveLog

_NATIVE_TYPES = (tf.float32, tf.float64, tf.int32, tf.int64)
_thread = threading.local()


class NotCompilable(Exception):
    """The step needs other replicas at a point where XLA would have to hold it all."""


class Replica:
    def __init__(
        self,
        backend: Backend,
        index: int,
        rows: tf.Tensor,
        batch: Any,
        options: Options,
        resume: Callable[[], None],
        log: CollectiveLog | None,
    ) -> None:
        self.index, self.count = index, int(rows.shape[0])
        self.batch, self.options = batch, options
        self.is_whole, self.is_piece = self.count == 1, False
        self.parts: Any = self.count  # of the global batch
        self.total = tf.cast(tf.reduce_sum(rows), tf.float32)
        self._hold(tf.cast(rows[index], tf.float32))
        self.can_overlap = backend.can_overlap
        self.xla = "off"
        self.has_updated = False
        self.postponed: list[Any] | None = None  # updates that wait for the end of an XLA block
        self.scaled_optimizers: set[int] = set()
        self.metric_results: dict[int, tuple[Any, Any, int]] = {}  # by tensor id: tensor, metric, position
        self.layer_spans: list[tuple[tf.Graph, int, int]] = []  # the ops of each layer that is recomputed
        self._backend, self._resume, self._log = backend, resume, log
        self._sites = itertools.count()

    def _hold(self, rows: tf.Tensor) -> None:
        self.rows, self.has_rows = rows, rows > 0
        self.share = tf.math.divide_no_nan(rows, self.total)
        self.weight = self.share if self.options.reduction == "mean" else tf.cast(self.has_rows, tf.float32)

    def sum(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Sums tensors of one type and of known shapes over all replicas, in one message."""
        flat = self.sum_vector(tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0))
        return unflatten(flat, tensors)

    def sum_vector(self, values: tf.Tensor) -> tf.Tensor:
        return self.sum_vectors([values])[0]

    def sum_vectors(self, vectors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Sums each as soon as it is ready. Only what follows the last one's start holds up the step."""
        if self.postponed is not None:
            raise NotCompilable("its loss, metrics or BatchNorm layers exchange values between replicas")
        log = self._log if vectors else None
        started, totals = log and log.time_of(vectors), []
        for vector in vectors:
            totals.append(self._backend.sum(vector, f"step{next(self._sites)}") if self.count > 1 else vector)
            self._resume()
        if log:
            log.add(log.time_of(totals) - started)
        return totals

    def total_of(self, count: tf.Tensor) -> tf.Tensor:
        """The sum, over the global batch, of a number that follows from the rows."""
        return self.sum([count])[0]

    def with_all_rows(self, function: Callable[["Replica", Any], Any], values: Any) -> Any:
        """Calls `function(replica, values)` once the values are there for all of the replica's rows."""
        return function(self, values)

    def combine(self, value: tf.Tensor) -> tf.Tensor:
        """A scalar as one device would have computed it, if it follows the step's `reduction`."""
        (total,) = self.sum([times(tf.cast(value, tf.float32), self.weight)])
        return tf.cast(total if value.dtype.is_floating else tf.round(total), value.dtype)

    def gather(self, tensor: tf.Tensor) -> tf.Tensor:
        """Joins all replicas' tensors along their first axis. Gradients reach each replica's own rows."""
        own = tensor[: tf.where(self.has_rows, tf.shape(tensor)[0], 0)]
        (lengths,) = self.sum([tf.one_hot(self.index, self.count, dtype=tf.int32) * tf.shape(own)[0]])
        before, after = tf.reduce_sum(lengths[: self.index]), tf.reduce_sum(lengths[self.index + 1 :])
        wide = tensor.dtype if tensor.dtype in _NATIVE_TYPES else tf.float32 if tensor.dtype.is_floating else tf.int64
        row_shape = tf.shape(tensor)[1:]
        row_size = tf.reduce_prod(row_shape)
        flat = tf.reshape(tf.cast(tf.stop_gradient(own), wide), [-1])
        flat = self.sum_vector(tf.pad(flat, [[before * row_size, after * row_size]]))
        whole = tf.cast(tf.reshape(flat, tf.concat([[tf.reduce_sum(lengths)], row_shape], 0)), tensor.dtype)
        if tensor.dtype.is_floating:
            others = tf.stop_gradient(whole)
            whole = tf.concat([others[:before], self.counted_in_full(own), others[before + tf.shape(own)[0] :]], 0)
        return tf.ensure_shape(whole, [None, *tensor.shape[1:]])

    def counted_in_full(self, tensor: tf.Tensor) -> tf.Tensor:
        """The same value, with a gradient that undoes `weight`."""

        @tf.custom_gradient
        def identity(value: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return tf.identity(value), lambda upstream: over(upstream, self.weight)

        return identity(tensor)

    def differentiable_sum(self, values: tf.Tensor) -> tf.Tensor:
        """Sums a vector that every replica's loss goes on to depend on."""

        @tf.custom_gradient
        def summed(own: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            def backward(upstream: tf.Tensor) -> tf.Tensor:
                return over(self.differentiable_sum(times(upstream, self.weight)), self.weight)

            return self.sum([own])[0], backward

        return summed(values)


def times(values: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """A product that is zero for a factor of zero, even where a borrowed row gave NaN."""
    return tf.math.multiply_no_nan(values, tf.cast(factor, values.dtype))


def over(values: tf.Tensor, divisor: tf.Tensor) -> tf.Tensor:
    return times(values, tf.math.divide_no_nan(1.0, divisor))


def unflatten(flat: tf.Tensor, like: Sequence[Any]) -> list[tf.Tensor]:
    parts = tf.split(flat, [int(np.prod(each.shape)) for each in like])
    return [tf.reshape(part, each.shape) for part, each in zip(parts, like, strict=True)]


def current() -> Replica | None:
    """The replica whose step this thread is running, if any."""
    return getattr(_thread, "replica", None)


@contextlib.contextmanager
def acting_as(replica: Replica | None) -> Iterator[None]:
    """With None, code in the block runs as on one device: no hook acts."""
    outer, _thread.replica = current(), replica
    try:
        yield
    finally:
        _thread.replica = outer
