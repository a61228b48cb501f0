"""A step's compiled function, and the loop that runs many steps in one graph call."""

import functools
import time
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends import devices
from tfpar.compiler.ir.graph import Graph
from tfpar.compiler.lowering import device_placement
from tfpar.data.adapters.datasets import DatasetReader
from tfpar.data.batch_shards import BatchShards, row_leaves
from tfpar.data.source import Cursor, Reader
from tfpar.options import Xla
from tfpar.runtime.results import Totals
from tfpar.runtime.step import DistributedStep
from tfpar.runtime.stopwatch import graph_time


class CompileConfig(NamedTuple):
    """One way to compile a step. All give the same result, to rounding."""

    xla: Xla = "off"
    thread_shards: int = 1


class Program:
    """The step for one type of batch shards, compiled with one config."""

    def __init__(self, step: DistributedStep, spec: BatchShards, config: CompileConfig, is_profiled: bool) -> None:
        started = time.perf_counter()
        self.step, self.spec, self.config, self._is_profiled = step, spec, config, is_profiled
        threaded = step.in_thread_shards(config.thread_shards) if config.thread_shards > 1 else None
        # The usual graph needs so many rows in each batch shard. `_padded` takes the other batches.
        self._fewest_rows = config.thread_shards if threaded else int(step.graphs.pads_empty_shards)
        self._usual = self._trace((threaded or step.graphs).lowered(config.xla, allows_empty_shards=False))
        self.build_seconds = time.perf_counter() - started
        self._has_run_once = False
        self._loops: dict[Hashable, tf.types.experimental.ConcreteFunction] = {}
        self.admitted: list[list[int]] | None = None  # the `lengths` of the batches that it runs, if not all

    def with_config(self, config: CompileConfig) -> "Program":
        return Program(self.step, self.spec, config, self._is_profiled)

    def lengths(self, shards: BatchShards) -> tf.Tensor:
        """Those of a global batch that the type of its shards leaves open."""
        leaves = zip(row_leaves(shards.batches[0]), row_leaves(self.spec.batches[0]), strict=True)
        inner = [tf.shape(leaf)[1:] for leaf, spec in leaves if not spec.shape[1:].is_fully_defined()]
        return tf.concat([tf.reduce_sum(shards.leaf_rows, 1), *inner], 0)

    def has_run(self, cursor: Cursor | None) -> bool:
        """In a loop over such a cursor; or without one, on a single batch."""
        return self._key(cursor) in self._loops if cursor else self._has_run_once

    def once(self, shards: BatchShards) -> tf.Tensor:
        is_usual = not self._fewest_rows or np.min(shards.leaf_rows) >= self._fewest_rows
        return (self._usual if is_usual else self._padded)(shards)

    def run_once(self, shards: BatchShards) -> tf.Tensor:
        self._has_run_once = True
        return self.once(shards)

    def advance(self, cursor: Cursor, limit: int, totals: Totals) -> float:
        """Runs up to `limit` of the batches that `cursor` has ready. Returns the seconds spent waiting for them.

        It stops before a batch that is not admitted, and may stop before one that leaves a replica or a thread
        without rows, which `once` takes.
        """
        key = self._key(cursor)
        if key not in self._loops:
            self._loops[key] = self._trace_loop(cursor)
        with tf.device(devices.CPU):  # or the batches that it returns would be put on the first GPU
            sums = tf.constant(np.broadcast_to(totals.sums, self._usual.structured_outputs.shape))
            table = [] if self.admitted is None else [tf.constant(self.admitted, tf.int32)]
            arguments = tf.constant(limit), sums, *table
            steps, cursor.carry, scalars, rows, waited = self._loops[key](cursor.fixed, cursor.carry, *arguments)
        if int(steps) == limit and _may_block(cursor.reader):
            cursor.drop()
        if int(steps):
            totals.steps, totals.rows = totals.steps + int(steps), totals.rows + int(rows)
            totals.sums, totals.last = scalars.numpy()
        return float(waited)

    def _key(self, cursor: Cursor) -> tuple[object, bool]:
        return signature(cursor), self.admitted is None

    @functools.cached_property
    def _padded(self) -> tf.types.experimental.ConcreteFunction:
        return self._trace(self.step.graphs.lowered(self.config.xla, allows_empty_shards=True))

    def _trace(self, graph: Graph) -> tf.types.experimental.ConcreteFunction:
        return device_placement.concrete_function(lambda shards: self.step(shards, graph), self.spec)

    def _trace_loop(self, cursor: Cursor) -> tf.types.experimental.ConcreteFunction:
        reader, homes = cursor.reader, [each.device for each in tf.nest.flatten(cursor.carry, expand_composites=True)]
        # No other reader can block. With op determinism the clock is a call into Python, too slow to have unasked.
        timed = isinstance(reader, DatasetReader) and (self._is_profiled or not _private.op_determinism_enabled())

        def advance(fixed: object, carry: object, waited: tf.Tensor) -> tuple[object, tf.Tensor]:
            if not timed:
                return reader.advance(fixed, carry), waited
            started = graph_time()
            with tf.control_dependencies([started]):
                carry = reader.advance(fixed, carry)
            with tf.control_dependencies(tf.nest.flatten(carry, expand_composites=True)):
                return carry, waited + (graph_time() - started)

        def loop(fixed: object, first: object, limit: tf.Tensor, sums: tf.Tensor, *admitted: tf.Tensor) -> object:
            def suits(shards: BatchShards) -> tf.Tensor:
                found = [tf.reduce_any(tf.reduce_all(each == self.lengths(shards), 1)) for each in admitted]
                found += [tf.reduce_min(shards.leaf_rows) >= self._fewest_rows] if self._fewest_rows else []
                return functools.reduce(tf.logical_and, found)

            def more(steps: tf.Tensor, carry: object, *_: object) -> tf.Tensor:
                with tf.device(devices.CPU):
                    is_ready = tf.logical_and(steps < limit, reader.ready(fixed, carry))
                    if not self._fewest_rows and not admitted:
                        return is_ready
                    return tf.cond(is_ready, lambda: suits(reader.read(fixed, carry)), lambda: False)

            def body(steps: tf.Tensor, carry: object, *totals: tf.Tensor) -> object:
                sums, _, rows, waited = totals
                with tf.device(devices.CPU):
                    shards = reader.read(fixed, carry)
                last = self._usual(shards)
                # An error in the input must not interrupt an update half-way.
                with tf.device(devices.CPU), tf.control_dependencies([last]):
                    count = tf.cast(tf.reduce_sum(shards.rows), tf.float64)
                    step_on = functools.partial(advance, fixed, carry, waited)
                    if _may_block(reader):  # the cursor fetches the batch after the last, if that is needed
                        stay = functools.partial(tuple, (carry, waited))
                        step_on = functools.partial(tf.cond, steps + 1 < limit, step_on, stay)
                    carry, waited = step_on()
                    steps, rows = steps + 1, rows + count
                with tf.device(self.step.first_device):  # reading `last` on the host would wait for a GPU
                    return steps, carry, sums + last * count, last, rows, waited

            # A variable of the loop stays on the device where it starts.
            with tf.device(self.step.first_device):
                sums, last = tf.identity(sums), tf.zeros_like(sums)
            with tf.device(devices.CPU):
                start = tf.constant(0), _copied(first, homes), sums, last, *[tf.zeros([], tf.float64)] * 2
            # Collectives are told apart by their place in the step, so two steps must never run at once.
            steps, carry, sums, last, rows, waited = tf.while_loop(more, body, start, parallel_iterations=1)
            with tf.device(self.step.first_device):
                scalars = tf.stack([sums, last])
            return steps, _copied(carry, homes), scalars, rows, waited

        counters = tf.TensorSpec([], tf.int32), tf.TensorSpec(self._usual.structured_outputs.shape, tf.float64)
        table = [] if self.admitted is None else [tf.TensorSpec([None, None], tf.int32)]
        return device_placement.concrete_function(loop, *cursor.specs, *counters, *table)


def _copied(value: object, homes: list[str]) -> object:
    """Each of a nest's tensors on its device."""
    tensors = []
    for tensor, home in zip(tf.nest.flatten(value, expand_composites=True), homes, strict=True):
        with tf.device(home):
            tensors.append(tf.identity(tensor))
    return tf.nest.pack_sequence_as(value, tensors, expand_composites=True)


def _may_block(reader: Reader) -> bool:
    return isinstance(reader, DatasetReader) and reader.may_block


def signature(cursor: Cursor) -> tuple[Reader, str, bool]:
    return cursor.reader, repr(cursor.specs), _private.op_determinism_enabled()
