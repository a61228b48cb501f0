"""A step's compiled function, and the loop that runs many steps in one graph call."""

import collections
import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends import devices
from tfpar.compiler.analysis import costs
from tfpar.compiler.ir.graph import Graph
from tfpar.compiler.lowering import device_placement
from tfpar.compiler.native import tables
from tfpar.data.adapters.datasets import DatasetReader
from tfpar.data.batch_shards import BatchShards, row_leaves
from tfpar.data.source import Cursor, Reader
from tfpar.options import Xla
from tfpar.runtime import memory
from tfpar.runtime.results import Kept, Outputs, Scalars, Totals
from tfpar.runtime.step import DistributedStep
from tfpar.runtime.stopwatch import graph_time

Function: TypeAlias = tf.types.experimental.ConcreteFunction
Rows: TypeAlias = tuple[tuple[int, ...], ...]  # a batch's `leaf_rows`
_MOST_SIZES = 16
_logger = logging.getLogger(__name__)


class CompileConfig(NamedTuple):
    """One way to compile a step. All give the same result, to rounding."""

    xla: Xla = "off"
    is_native: bool = False  # whether it has kernels of tfpar's own


class Program:
    """The step for one type of batch shards, compiled with one config."""

    def __init__(self, step: DistributedStep, spec: BatchShards, config: CompileConfig, is_profiled: bool) -> None:
        self.step, self.spec, self.config, self._is_profiled = step, spec, config, is_profiled
        self._has_run_once = False
        self._loops: dict[Hashable, Function] = {}
        self.admitted: list[list[int]] | None = None  # the `lengths` of the batches that it runs, if not all
        self.build_seconds = 0.0

    @staticmethod
    def of(step: DistributedStep, spec: BatchShards, config: CompileConfig, is_profiled: bool) -> "Program":
        if config.is_native:
            return NativeProgram(Program(step, spec, CompileConfig(), is_profiled))
        started, program = time.perf_counter(), Program(step, spec, config, is_profiled)
        assert program._usual
        program.build_seconds = time.perf_counter() - started
        return program

    def with_config(self, config: CompileConfig) -> "Program":
        if config.is_native and self.config == CompileConfig():
            return NativeProgram(self)
        return Program.of(self.step, self.spec, config, self._is_profiled)

    def lengths(self, shards: BatchShards) -> tf.Tensor:
        """Those of a global batch that the type of its shards leaves open."""
        leaves = zip(row_leaves(shards.batches[0]), row_leaves(self.spec.batches[0]), strict=True)
        inner = [tf.shape(leaf)[1:] for leaf, spec in leaves if not spec.shape[1:].is_fully_defined()]
        return tf.concat([tf.reduce_sum(shards.leaf_rows, 1), *inner], 0)

    def has_run(self, cursor: Cursor | None) -> bool:
        """In a loop over such a cursor; or without one, on a single batch."""
        return self._key(cursor) in self._loops if cursor else self._has_run_once

    def once(self, shards: BatchShards) -> tf.Tensor:
        is_usual = not self.step.graphs.pads_empty_shards or np.min(shards.leaf_rows) > 0
        with self._calling(defers=False):
            return (self._usual if is_usual else self._padded)(shards)

    def wait_for(self, shards: BatchShards) -> object:
        """Runs one step to its end, and returns its scalars or its outputs."""
        result = self.once(shards)
        if self.step.upkeep:  # a trial's step is undone
            self.step.upkeep.release()
        return result if self.step.keeps_outputs else result.numpy()

    def run_once(self, shards: BatchShards) -> tf.Tensor:
        self._has_run_once = True
        return self.once(shards)

    def advance(self, cursor: Cursor, limit: int, totals: Totals) -> float:
        """Runs up to `limit` of the batches that `cursor` has ready. Returns the seconds spent waiting for them.

        It stops before a batch that is not admitted, and may stop before one that needs another graph than the
        usual one, which `once` takes.
        """
        key = self._key(cursor)
        if is_new := key not in self._loops:
            self._loops[key] = self._trace_loop(cursor)
        limit = min(limit, tables.MOST_STEPS) if self._usual_defers else limit
        with self._calling(self._usual_defers), tf.device(devices.CPU):  # or its batches would go to the first GPU
            table = [] if self.admitted is None else [tf.constant(self.admitted, tf.int32)]
            loop, given = functools.partial(self._loops[key], cursor.fixed, cursor.carry), self._collector.given(totals)
            if is_new and self.step.graphs.axes and self.step.graphs.target.is_on_cpu:
                loop(tf.constant(0), given, *table)  # so that Grappler's garbage can go before a step
                memory.return_unused()
            steps, cursor.carry, results, rows, waited = loop(tf.constant(limit), given, *table)
        if int(steps) == limit and _may_block(cursor.reader):
            cursor.drop()
        if int(steps):
            totals.steps, totals.rows = totals.steps + int(steps), totals.rows + int(rows)
            self._collector.book(totals, results)
        return float(waited)

    @property
    def has_loop(self) -> bool:
        """Whether `advance` can run it."""
        graphs = self.step.graphs
        is_worth_it = graphs.target.is_on_cpu and graphs.options.steps_per_call != 1
        return not self.step.keeps_outputs or (is_worth_it and Outputs.suits(self._usual))

    @property
    def upkeep_seconds(self) -> float:
        """Of the latest call. Unlike the rest of its time, they do not grow with its steps."""
        return self.step.upkeep.seconds if self.step.upkeep and self._usual_defers else 0.0

    @property
    def _usual_defers(self) -> bool:
        return False

    def _calling(self, defers: bool) -> contextlib.AbstractContextManager[None]:
        if (upkeep := self.step.upkeep) and not defers:
            upkeep.release()
        return upkeep.around_call() if upkeep and defers else contextlib.nullcontext()

    @functools.cached_property
    def _collector(self) -> Scalars | Outputs:
        return Outputs(self._usual) if self.step.keeps_outputs else Scalars(self._usual, self.step.first_device)

    def _key(self, cursor: Cursor) -> Hashable:
        return signature(cursor), self.admitted is None

    @functools.cached_property
    def _usual(self) -> Function:
        return self._trace([self.step.graphs.lowered(self.config.xla, allows_empty_shards=False)])

    @functools.cached_property
    def _padded(self) -> Function:
        return self._trace([self.step.graphs.lowered(self.config.xla, allows_empty_shards=True)])

    def _usual_conditions(self) -> list[Callable[[BatchShards], tf.Tensor]]:
        """Which a batch must meet to run the usual graph."""
        return [lambda shards: tf.reduce_min(shards.leaf_rows) > 0] * self.step.graphs.pads_empty_shards

    def _trace(self, graphs: Sequence[Graph]) -> Function:
        return device_placement.concrete_function(lambda shards: self.step(shards, graphs), self.spec)

    def _trace_loop(self, cursor: Cursor) -> Function:
        reader, homes = cursor.reader, [each.device for each in tf.nest.flatten(cursor.carry, expand_composites=True)]
        conditions, collector = self._usual_conditions(), self._collector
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

        def loop(fixed: object, first: object, limit: tf.Tensor, given: tf.Tensor, *admitted: tf.Tensor) -> object:
            def suits(shards: BatchShards) -> tf.Tensor:
                found = [tf.reduce_any(tf.reduce_all(each == self.lengths(shards), 1)) for each in admitted]
                return functools.reduce(tf.logical_and, found + [holds(shards) for holds in conditions])

            def more(steps: tf.Tensor, carry: object, *_: object) -> tf.Tensor:
                with tf.device(devices.CPU):
                    is_ready = tf.logical_and(steps < limit, reader.ready(fixed, carry))
                    if not conditions and not admitted:
                        return is_ready
                    return tf.cond(is_ready, lambda: suits(reader.read(fixed, carry)), lambda: False)

            def body(steps: tf.Tensor, carry: object, kept: Kept, rows: tf.Tensor, waited: tf.Tensor) -> object:
                with tf.device(devices.CPU):
                    shards = reader.read(fixed, carry)
                last = self._usual(shards)
                # An error in the input must not interrupt an update half-way.
                with tf.device(devices.CPU), tf.control_dependencies(tf.nest.flatten(last)):
                    count = tf.cast(tf.reduce_sum(shards.rows), tf.float64)
                    step_on = functools.partial(advance, fixed, carry, waited)
                    if _may_block(reader):  # the cursor fetches the batch after the last, if that is needed
                        stay = functools.partial(tuple, (carry, waited))
                        step_on = functools.partial(tf.cond, steps + 1 < limit, step_on, stay)
                    carry, waited = step_on()
                    later, rows = steps + 1, rows + count
                return later, carry, collector.added(kept, steps, last, count), rows, waited

            with tf.device(devices.CPU):
                start = tf.constant(0), _copied(first, homes), collector.started(given), *[tf.zeros([], tf.float64)] * 2
            # Collectives are told apart by their place in the step, so two steps must never run at once.
            steps, carry, kept, rows, waited = tf.while_loop(more, body, start, parallel_iterations=1)
            return steps, _copied(carry, homes), collector.finished(kept), rows, waited

        counters = tf.TensorSpec([], tf.int32), tf.TensorSpec(collector.given(Totals()).shape, tf.float64)
        table = [] if self.admitted is None else [tf.TensorSpec([None, None], tf.int32)]
        return device_placement.concrete_function(loop, *cursor.specs, *counters, *table)


class NativeProgram(Program):
    """Kernels are for one size of batch. The first size gets them at once, and any other after `patience` steps."""

    def __init__(self, plain: Program) -> None:
        super().__init__(plain.step, plain.spec, CompileConfig(is_native=True), plain._is_profiled)
        self.patience, self.build_seconds, self._plain = 0.0, plain.build_seconds, plain
        self._functions: dict[Rows, Callable[[BatchShards], tf.Tensor]] = {}
        self._deferring: set[Rows] = set()
        self._steps: collections.Counter[Rows] = collections.Counter()
        self.has_few_other_ops = False
        self._latest: Rows = ()
        self._looped: Rows = ()  # the size that the loop takes: the latest that came twice in a row

    def once(self, shards: BatchShards) -> tf.Tensor:
        self._follow_determinism()
        rows = tuple(map(tuple, np.asarray(shards.leaf_rows).tolist()))
        self._steps[rows] += 1
        is_due = not self._functions or (self._steps[rows] > self.patience and len(self._functions) < _MOST_SIZES)
        if rows not in self._functions and is_due and np.min(rows) > 0:
            self._functions[rows] = self._trace(self._graphs(rows))
        if rows in self._functions and (rows == self._latest or not self._looped):
            self._looped = rows
        self._latest = rows
        with self._calling(rows in self._deferring):
            return self._functions.get(rows, self._plain.once)(shards)

    @property
    def has_loop(self) -> bool:
        self._follow_determinism()
        return bool(self._looped) and super().has_loop

    def _follow_determinism(self) -> None:
        """It may have been turned on since the kernels were compiled."""
        if self._deferring and not self.step.can_defer:
            self._functions, self._loops, self._deferring, self._looped = {}, {}, set(), ()

    @property
    def _usual(self) -> Function:
        return self._functions[self._looped]

    @property
    def _usual_defers(self) -> bool:
        return self._looped in self._deferring

    def _calling(self, defers: bool) -> contextlib.AbstractContextManager[None]:
        self.step.begin_native_call()
        return super()._calling(defers)

    def _usual_conditions(self) -> list[Callable[[BatchShards], tf.Tensor]]:
        return [lambda shards: tf.reduce_all(shards.leaf_rows == self._looped)]

    def _key(self, cursor: Cursor) -> Hashable:
        return super()._key(cursor), self._looped

    def _graphs(self, rows: Rows, may_defer: bool = True) -> Sequence[Graph]:
        """A worker that cannot compile kernels still makes the same collectives as the others."""
        try:
            graphs = self.step.native_graphs(np.array(rows, np.int32), defers := may_defer and self.step.can_defer)
        except tables.NotDeferred:
            return self._graphs(rows, may_defer=False)
        except Exception as error:
            if os.environ.get("TFPAR_VERIFY_PASSES"):
                raise
            _logger.warning("The step runs without native kernels, which could not be compiled: %r", error)
            return [self.step.graphs.lowered("off", allows_empty_shards=False)]
        self._deferring |= {rows} if defers else set()
        self.has_few_other_ops = costs.computing_ops(graphs[0]) * 50 <= costs.computing_ops(self.step.graphs.step)
        return graphs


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
