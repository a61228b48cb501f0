"""A traced step, and the loop that runs many of them in one graph call."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends import devices
from tfpar.data.datasets import DatasetReader
from tfpar.data.inspection import op_types
from tfpar.data.shares import Shares, spec_of
from tfpar.data.source import Cursor, Reader
from tfpar.engine.logs import Tally
from tfpar.engine.step import DistributedStep
from tfpar.engine.stopwatch import graph_time


class Program:
    """The step for one type of batch and one use of XLA."""

    def __init__(self, step: DistributedStep, spec: Shares, xla: str) -> None:
        started = time.perf_counter()
        self.spec, self.xla, self._profiled = spec, xla, step.profiled
        self.once = tf.function(lambda shares: step(shares, xla), autograph=False).get_concrete_function(spec)
        self.step_ops = (step.user_graph or self.once.graph).get_operations()
        self.trace_seconds = time.perf_counter() - started
        self._loops: dict[Any, Callable[..., Any]] = {}

    @functools.cached_property
    def op_types(self) -> set[str]:
        return op_types(self.once)

    def has_run(self, cursor: Cursor) -> bool:
        return signature(cursor) in self._loops

    def advance(self, cursor: Cursor, limit: int, tally: Tally) -> float:
        """Runs up to `limit` of the batches that `cursor` has ready. Returns the seconds spent waiting for them."""
        key = signature(cursor)
        if key not in self._loops:
            self._loops[key] = self._trace_loop(cursor.reader, *cursor.specs)
        sums = np.broadcast_to(tally.sums, self.once.structured_outputs.shape)
        with tf.device(devices.CPU):
            arguments = tf.constant(limit), tf.constant(sums), tf.constant(tally.rows)
        steps, cursor.carry, sums, last, rows, waited = self._loops[key](cursor.fixed, cursor.carry, *arguments)
        tally.steps += int(steps)
        tally.sums, tally.last, tally.rows = sums.numpy(), last.numpy(), rows.numpy()
        return float(waited)

    def _trace_loop(self, reader: Reader, fixed_spec: Any, carry_spec: Any) -> Callable[..., Any]:
        # No other reader can block. With op determinism the clock is a call into Python, too slow to have unasked.
        timed = isinstance(reader, DatasetReader) and (self._profiled or not _private.op_determinism_enabled())

        def advance(fixed: Any, carry: Any, waited: tf.Tensor) -> tuple[Any, tf.Tensor]:
            if not timed:
                return reader.advance(fixed, carry), waited
            started = graph_time()
            with tf.control_dependencies([started]):
                carry = reader.advance(fixed, carry)
            with tf.control_dependencies(tf.nest.flatten(carry, expand_composites=True)):
                return carry, waited + (graph_time() - started)

        def loop(fixed: Any, first: Any, limit: tf.Tensor, sums: tf.Tensor, rows: tf.Tensor) -> Any:
            def more(steps: tf.Tensor, carry: Any, *_: Any) -> tf.Tensor:
                with tf.device(devices.CPU):
                    return tf.logical_and(steps < limit, reader.ready(fixed, carry))

            def body(steps: tf.Tensor, carry: Any, sums: tf.Tensor, _: Any, rows: tf.Tensor, waited: tf.Tensor) -> Any:
                with tf.device(devices.CPU):
                    shares = reader.read(fixed, carry)
                last = self.once(shares)
                # An error in the input must not interrupt an update half-way.
                with tf.device(devices.CPU), tf.control_dependencies([last]):
                    counts = tf.cast(shares.rows, tf.int64)
                    weighted = last * tf.cast(tf.reduce_sum(counts), tf.float64)
                    carry, waited = advance(fixed, carry, waited)
                    return steps + 1, carry, sums + weighted, last, rows + counts, waited

            # Horovod tells its collectives apart by name, so two steps must never run at once.
            start = (0, first, sums, tf.zeros_like(sums), rows, tf.zeros([], tf.float64))
            return tf.while_loop(more, body, start, parallel_iterations=1)

        counters = (
            tf.TensorSpec([], tf.int32),
            tf.TensorSpec(self.once.structured_outputs.shape, tf.float64),
            tf.TensorSpec(self.spec.rows.shape, tf.int64),
        )
        return tf.function(loop, autograph=False).get_concrete_function(fixed_spec, carry_spec, *counters)


def signature(cursor: Cursor) -> tuple[Reader, str, bool]:
    return cursor.reader, repr(cursor.specs), _private.op_determinism_enabled()


def shares_spec(cursor: Cursor) -> Shares:
    """The type of what the cursor's reader yields."""
    found: list[Shares] = []

    def read(fixed: Any, carry: Any) -> None:
        found.append(spec_of(cursor.reader.read(fixed, carry)))

    tf.function(read, autograph=False).get_concrete_function(*cursor.specs)
    return found[0]
