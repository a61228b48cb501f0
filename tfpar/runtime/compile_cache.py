"""Partitions and compiles a step once for each of its traces, and finds the program for each batch."""

import collections
from collections.abc import Hashable, Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends import devices
from tfpar.backends.communicator import Communicator
from tfpar.compiler.analysis import costs
from tfpar.data.adapters.arrays import Arrays
from tfpar.data.batch_shards import BatchShards, has_rows, row_leaves, spec_of, with_rows
from tfpar.data.source import Cursor, Source
from tfpar.runtime.program import CompileConfig, Program, signature
from tfpar.runtime.step import DistributedStep, MicroBatchSize
from tfpar.runtime.tracing.batch_types import Shapes, Spec, fits, shapes_of, widest, with_shapes
from tfpar.runtime.tracing.components import Components
from tfpar.runtime.tracing.trace import StepSpec, Trace
from tfpar.runtime.tracing.trace_cache import TraceCache

_SHAPES_AT_ONCE, _MOST_SHAPES = 2, 8  # that XLA compiles a step for
_STEPS_BEFORE_XLA = 50  # of a further shape


class ConfigPolicy(Protocol):
    """Chooses how each step is compiled."""

    def config_for(self, step: DistributedStep) -> CompileConfig: ...

    def note_new(self, program: Program) -> None: ...


class CompileCache:
    def __init__(self, job: Communicator, step_spec: StepSpec) -> None:
        self._job, self._step_spec = job, step_spec
        rows = step_spec.options.micro_batch_size
        self.micro_batch_size = MicroBatchSize(1 if isinstance(rows, str) else rows) if rows else None
        self._is_partitioned = job.num_replicas > 1 or bool(rows)
        self._traces = TraceCache(
            step_spec, job.num_replicas, job.backend.is_on_cpu, lambda holds: all(job.exchange("the traces", holds))
        )
        self._known_rows: list[int | None] = []  # of each leaf, as far as the source's type tells
        self._declared: Shapes | None = None
        self._shards_specs: dict[Hashable, BatchShards] = {}
        self._widest: dict[str, Shapes] = {}  # by the ranks of the batches, for data whose type does not tell those
        self._steps: dict[str, DistributedStep] = {}
        self._programs: dict[Hashable, Program] = {}
        self._admitted: dict[Hashable, list[list[int]]] = {}
        self._latest: dict[Hashable, Hashable] = {}  # for each kind of cursor, the key of the program that it ran
        self._for_all: set[Hashable] = set()  # the kinds of cursor whose batches all run that one
        self._shape_steps: collections.Counter[Hashable] = collections.Counter()
        self._xla_shapes: dict[DistributedStep, set[Shapes]] = collections.defaultdict(set)
        self.count = 0  # of the times that a type of batch has got a program

    def __len__(self) -> int:
        return len(self._programs)

    @property
    def has_lasting_effects(self) -> bool:
        return any(costs.has_lasting_effects(step.graphs.step) for step in self._steps.values())

    def expect(self, source: Source, spec: Spec) -> None:
        """Batches of this type will follow."""
        self._known_rows = [each.shape[0] if each.shape.rank else None for each in row_leaves(spec)]
        is_even = isinstance(source, Arrays) and not source.size % source.batch_size
        rows = [source.batch_size] * len(self._known_rows)
        self._declared = shapes_of(_with_lengths(spec, rows)) if is_even else None

    def first_trace(self, source: Source, spec: Spec, cursor: Cursor | None, first: Shapes | None) -> Trace:
        """For the cursor's next batch; without one, for the shapes of the run's `first` batch, if they are known."""
        if cursor:
            return self._look_at(cursor, is_run=False)[0]
        batch = first if first and fits(first, shapes_of(spec)) else shapes_of(spec_of(source.sample()))
        return self._traces.choose(self._general(spec, batch), batch, self._declared)

    def looks_at_each_batch(self, cursor: Cursor) -> bool:
        """Whether only Python can tell which program a batch needs."""
        spec = self._shards_spec(cursor)
        leaves = row_leaves(spec.batches[0])
        if self._rations_xla(spec):
            return True
        if any(each.shape.rank is None for each in leaves) or (self._is_partitioned and spec.leaf_rows.shape[0] > 1):
            return True
        return self._kind(cursor) not in self._for_all and not all(isinstance(each, tf.TensorSpec) for each in leaves)

    def for_next_batch(self, cursor: Cursor, policy: ConfigPolicy, may_guess: bool) -> Program:
        """With `may_guess`, it may be the last batch's, whose loop then stops before any that it does not admit."""
        kind = self._kind(cursor)
        key = self._latest.get(kind)
        if self.looks_at_each_batch(cursor) or not (kind in self._for_all or (key and may_guess)):
            trace, spec, groups, shards = self._look_at(cursor, is_run=True)
            step = self._step(trace, groups, int(np.sum(shards.rows)))
            is_rare = self._rations_xla(self._shards_spec(cursor)) and self._is_rare(step, global_shapes(shards))
            key = self._latest[kind] = kind, step, repr(spec), is_rare
        else:
            step, spec, shards, is_rare = self._programs[key].step, self._programs[key].spec, None, False
        known, config = self._programs.get(key), CompileConfig("optimizer") if is_rare else policy.config_for(step)
        if known is None or known.config != config:
            programs = self._programs.values()
            same = (each for each in programs if (each.step, each.config, each.spec) == (step, config, spec))
            self._programs[key] = next(same, None) or Program.of(step, spec, config, self._step_spec.options.profile)
            self.count += 1
        program, program.admitted = self._programs[key], None
        if kind not in self._for_all and not self.looks_at_each_batch(cursor):
            program.admitted = self._admitted.setdefault(key, [])
            with tf.device(devices.CPU):
                if shards and (lengths := program.lengths(shards).numpy().tolist()) not in program.admitted:
                    program.admitted.append(lengths)
        return program

    def adopt(self, program: Program) -> None:
        """Keeps a program that was compiled for a trial."""
        for key, each in self._programs.items():
            if each.step is program.step and each.spec == program.spec:
                self._programs[key] = program

    def _rations_xla(self, spec: BatchShards) -> bool:
        """XLA compiles for each shape. With op determinism, a batch's bits must not depend on those before it."""
        lengths_vary = any(each is None or None in each[1:] for each in shapes_of(spec.batches[0]))
        is_compiled = self._step_spec.options.xla in ("model", "elementwise") and not self._step_spec.options.recompute
        return lengths_vary and is_compiled and not _private.op_determinism_enabled()

    def _is_rare(self, step: DistributedStep, shapes: Shapes) -> bool:
        """Counts a batch, and tells whether it had better run without XLA."""
        compiled = self._xla_shapes[step]
        self._shape_steps[step, shapes] += 1
        if len(compiled) < (_MOST_SHAPES if self._shape_steps[step, shapes] > _STEPS_BEFORE_XLA else _SHAPES_AT_ONCE):
            compiled.add(shapes)
        return shapes not in compiled

    def _kind(self, cursor: Cursor) -> Hashable:
        return signature(cursor), tuple(self._known_rows), self._step_spec.batch_types.is_declared and self._declared

    def _step(self, trace: Trace, groups: tuple[int, ...], example_rows: int) -> DistributedStep:
        components = Components(trace.spec, groups)
        if repr(components) not in self._steps:
            earlier = (each.compilation.trace for each in self._steps.values())
            if self._step_spec.returns == "means" and not all(map(trace.returns_alike, earlier)):
                raise ValueError(
                    "The step returns other names for batches of another shape, so they cannot be averaged. Return the "
                    "same ones for every batch."
                )
            arguments = self._job, self._step_spec, trace, components, example_rows, self.micro_batch_size
            self._steps[repr(components)] = DistributedStep(*arguments)
        return self._steps[repr(components)]

    def _look_at(self, cursor: Cursor, is_run: bool) -> tuple[Trace, BatchShards, tuple[int, ...], BatchShards]:
        """The next batch's trace, the type of its shards, which of its leaves are equally long, and the shards."""
        shards, spec = cursor.peek(), self._shards_spec(cursor)
        batch, lengths = global_shapes(shards), _lengths(shards)
        general = self._general(_with_lengths(spec.batches[0], self._known_rows), batch)
        trace = self._traces.choose(general, batch, self._declared, is_run)
        if is_run and self._traces.serves_all(general):
            self._for_all.add(self._kind(cursor))
        if None in shapes_of(spec.batches[0]):
            own = _with_lengths(general, [])
            spec = BatchShards((own,) * len(shards.batches), *spec_of((shards.rows, shards.leaf_rows)))
        is_grouped = self._is_partitioned or spec.leaf_rows.shape[0] == 1
        return trace, spec, tuple(map(lengths.index, lengths) if is_grouped else range(len(lengths))), shards

    def _general(self, spec: Spec, batch: Shapes) -> Spec:
        """Where `spec` has no ranks: the type of the batches so far that had those of `batch`, with any rows."""
        if None not in shapes_of(spec):
            return spec
        ranks = repr([each and len(each) for each in batch])
        own = shapes_of(_with_lengths(with_shapes(spec, batch), []))
        self._widest[ranks] = widest(own, self._widest.get(ranks, own))
        return with_shapes(spec, self._widest[ranks])

    def _shards_spec(self, cursor: Cursor) -> BatchShards:
        """The type of what the cursor's reader yields."""

        def read(fixed: object, carry: object) -> None:
            self._shards_specs[signature(cursor)] = spec_of(cursor.reader.read(fixed, carry))

        if signature(cursor) not in self._shards_specs:
            tf.function(read, autograph=False).get_concrete_function(*cursor.specs)
        return self._shards_specs[signature(cursor)]


def _lengths(shards: BatchShards) -> list[int]:
    """The rows of each leaf of the global batch."""
    return np.broadcast_to(np.sum(shards.leaf_rows, axis=1), len(row_leaves(shards.batches[0]))).tolist()


def global_shapes(shards: BatchShards) -> Shapes:
    return shapes_of(_with_lengths(spec_of(shards.batches[0]), _lengths(shards)))


def _with_lengths(spec: Spec, rows: Sequence[int | None]) -> Spec:
    """The type with these rows, or with any if there is not one for each leaf."""
    lengths = iter(rows if len(rows) == len(row_leaves(spec)) else ())
    return tf.nest.map_structure(lambda each: with_rows(each, next(lengths, None)) if has_rows(each) else each, spec)
