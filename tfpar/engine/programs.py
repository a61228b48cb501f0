"""Traces, divides and compiles a step once for each type of batch that it meets."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar.backends.communicator import Communicator
from tfpar.data.shares import Shares, has_rows, row_leaves, spec_of, with_rows
from tfpar.data.source import Cursor, Source
from tfpar.engine.components import Components
from tfpar.engine.forms import Form
from tfpar.engine.program import Program, signature
from tfpar.engine.step import DistributedStep, PieceSize
from tfpar.engine.tracing import Trace, Work
from tfpar.graph import costs


class Programs:
    def __init__(self, job: Communicator, work: Work, first_rows: tf.Variable) -> None:
        self._job, self._work, self._first_rows = job, work, first_rows
        rows = work.options.micro_batch_size
        self.piece_size = PieceSize(1 if isinstance(rows, str) else rows) if rows else None
        self._is_divided = job.num_replicas > 1 or bool(rows)
        self._needs_lengths = False  # whether the step uses each batch's length as a Python number
        self._known_rows: list[int | None] = []  # of each leaf, as far as the source's type tells
        self._shares_specs: dict[Any, Shares] = {}
        self._traces: dict[str, Trace] = {}
        self._steps: dict[str, DistributedStep] = {}
        self._programs: dict[Any, Program] = {}
        self.count = 0  # of the times that a type of batch has got a program

    def __len__(self) -> int:
        return len(self._programs)

    @property
    def has_lasting_effects(self) -> bool:
        return any(costs.has_lasting_effects(step.graphs.step) for step in self._steps.values())

    def expect(self, spec: Any) -> None:
        """Batches of this type will follow."""
        self._known_rows = [each.shape[0] if each.shape.rank else None for each in row_leaves(spec)]

    def first_trace(self, source: Source, spec: Any) -> Trace:
        try:
            return self._trace(Components(spec, (0,) * len(row_leaves(spec))))
        except (TypeError, ValueError):
            # A step that uses `len(x)` or `x.shape[0]` traces only for batches of a known length.
            sample = source.sample()
            if sample is None or spec_of(sample) == spec:
                raise
        self._needs_lengths = True
        return self._trace(Components(spec_of(sample), (0,) * len(row_leaves(spec))))

    def looks_at_each_batch(self, cursor: Cursor) -> bool:
        """Whether the cursor's type leaves open which program a batch needs."""
        spec = self._shares_spec(cursor)
        is_vague = spec.leaf_rows.shape[0] > 1 or any(each.shape.rank is None for each in row_leaves(spec.batches[0]))
        return self._needs_lengths or (self._is_divided and is_vague)

    def for_next_batch(self, cursor: Cursor, form_for: Callable[[DistributedStep], Form]) -> Program:
        key: Any = signature(cursor), tuple(self._known_rows)
        if self.looks_at_each_batch(cursor):
            spec, components = self._look_at(cursor.peek())
            key = repr(spec), repr(components)
        elif key not in self._programs:
            spec = self._shares_spec(cursor)
            count = len(row_leaves(spec.batches[0]))
            groups = tuple(range(count)) if spec.leaf_rows.shape[0] > 1 else (0,) * count
            components = Components(self._global(spec.batches[0], self._known_rows), groups)
        if known := self._programs.get(key):
            step, spec = known.step, known.spec
        else:
            step = self._step(components, int(np.sum(cursor.peek().rows)))
        form = form_for(step)
        if known is None or known.form != form:
            same = (each for each in self._programs.values() if (each.step, each.form, each.spec) == (step, form, spec))
            self._programs[key] = next(same, None) or Program(step, spec, form, self._work.options.profile)
            self.count += 1
        return self._programs[key]

    def adopt(self, program: Program) -> None:
        """Keeps a program that was compiled for a trial."""
        for key, each in self._programs.items():
            if each.step is program.step and each.spec == program.spec:
                self._programs[key] = program

    def _step(self, components: Components, example_rows: int) -> DistributedStep:
        if repr(components) not in self._steps:
            arguments = self._job, self._work, self._trace(components), components, example_rows, self.piece_size
            self._steps[repr(components)] = DistributedStep(*arguments)
        return self._steps[repr(components)]

    def _trace(self, components: Components) -> Trace:
        """Groups only matter once the trace is divided."""
        if repr(components.spec) not in self._traces:
            self._traces[repr(components.spec)] = Trace(
                self._work, components, self._job.num_replicas, self._first_rows, self._job.backend.is_on_cpu
            )
        return self._traces[repr(components.spec)]

    def _look_at(self, shares: Shares) -> tuple[Shares, Components]:
        spec = spec_of(shares)
        lengths = np.broadcast_to(np.sum(shares.leaf_rows, axis=1), len(row_leaves(spec.batches[0]))).tolist()
        groups = tuple(map(lengths.index, lengths))
        if self._needs_lengths:
            return spec, Components(self._global(spec.batches[0], lengths), groups)
        vague = Shares(tuple(spec_of(each, any_rows=True) for each in shares.batches), spec.rows, spec.leaf_rows)
        return vague, Components(self._global(vague.batches[0], self._known_rows), groups)

    def _global(self, share: Any, rows: Any) -> Any:
        lengths = iter(rows if len(rows) == len(row_leaves(share)) else ())
        return tf.nest.map_structure(
            lambda each: with_rows(each, next(lengths, None)) if has_rows(each) else each, share
        )

    def _shares_spec(self, cursor: Cursor) -> Shares:
        """The type of what the cursor's reader yields."""

        def read(fixed: Any, carry: Any) -> None:
            self._shares_specs[signature(cursor)] = spec_of(cursor.reader.read(fixed, carry))

        if signature(cursor) not in self._shares_specs:
            tf.function(read, autograph=False).get_concrete_function(*cursor.specs)
        return self._shares_specs[signature(cursor)]
