"""Makes passes over data with one step: the driver behind `fit`, `evaluate`, `predict` and `Loop`."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar.backends.communicator import Communicator
from tfpar.compiler.lowering import emit
from tfpar.data.source import NO_BATCHES, Cursor, Source
from tfpar.data.stream import Stream
from tfpar.runtime import eager, memory
from tfpar.runtime.compile_cache import CompileCache
from tfpar.runtime.observers import Observer
from tfpar.runtime.program import Program
from tfpar.runtime.results import Totals
from tfpar.runtime.sessions import open_passes
from tfpar.runtime.starvation import StarvationWatch
from tfpar.runtime.stopwatch import Stopwatch
from tfpar.runtime.tracing.batch_types import Shapes
from tfpar.runtime.tracing.trace import StepSpec, Trace
from tfpar.runtime.tuning.autotuner import Autotuner
from tfpar.runtime.tuning.balancing import Balancer
from tfpar.runtime.variables import derived, sharding
from tfpar.runtime.variables.inventory import Inventory, is_finite
from tfpar.runtime.variables.state import State


class Runner:
    """`current_step` gives the same object for as long as its trace holds."""

    def __init__(self, job: Communicator, current_step: Callable[[], StepSpec]) -> None:
        self.job, self._current_step = job, current_step
        self.stopwatch = Stopwatch()
        self._starvation = StarvationWatch(job, self.stopwatch)
        self.state: State
        self.began_finite: list[bool] = []  # for each variable of the inventory, where variables are needed
        self.must_build = True  # before the next step; whoever sets it does so on all workers
        self._programs: CompileCache
        self._eager: eager.EagerStep | None = None
        self._program: Program | None = None  # the one that ran last
        self._generation: int | None = None  # of derived values at the last trace; None before the first
        self._spec: Any = None
        self.trace: Trace | None = None  # of the first batch; None for a step that runs eagerly
        self.first_shapes: Shapes | None = None  # of that batch
        self._needs_variables = self._has_stepped = False
        self._take_on(current_step())
        self.balancer = Balancer(job, self.step_spec.options.shares)

    def prepare(self, source: Source, needs_variables: bool = False) -> None:
        """Checks the workers' data. With `needs_variables`, `build` also makes those of an eager step."""
        job = self.job
        if self.balancer.weights:
            source.weigh(self.balancer.weights)
        job.require_same("the data", source.facts() | {"tfpar options": self.step_spec.options})
        is_built = all(job.exchange("the step", self._generation is not None))
        self._spec = source.spec() if source.length != 0 else None
        if source.length == 0 or (self._spec is None and not is_built):
            raise ValueError(NO_BATCHES)
        source.sync()
        self._needs_variables = needs_variables
        if is_built:
            self._programs.expect(source, self._spec)
        else:
            self.state, self._generation = State.before_tracing(job, Inventory(self.step_spec.roots)), None

    def show(self, first: Shapes | None, traced: dict[str, list[Shapes]]) -> None:
        """Takes over the shapes that the step was shown before a restart."""
        self.first_shapes, self._current_step().batch_types.traced = first, traced

    def is_stale(self) -> bool:
        return self._generation != derived.generation or self._current_step() is not self._given

    def build(self, source: Source, cursor: Cursor | None = None) -> None:
        """Traces the step and creates its variables, unless its last trace still holds on all workers.

        As in Keras this waits for the first step, so the trace sees what callbacks have changed until then.
        """
        while any(self.job.exchange("the trace", self.is_stale())):
            with self.stopwatch.section("start-up"), memory.without_collections():
                self.state.keep_partial([])
                if self._generation is not None or self._current_step() is not self._given:
                    self.stopwatch.retraces += self._generation is not None
                    self._take_on(self._current_step())
                self._trace(source, cursor)
        if self._needs_variables and not self.began_finite:
            self.began_finite = [
                self.state.is_sharded(index) or is_finite(entry.variable.value())
                for index, entry in enumerate(self.state.inventory.entries)
            ]

    def run(self, stream: Stream, observer: Observer, planned: int | None, totals: Totals | None = None) -> Totals:
        """One epoch. `planned` is how many more epochs may follow, which decides whether tuning repays.

        `totals` continue an epoch that a checkpoint has restored.
        """
        if totals is None:
            self.state.sync()
            totals = Totals()
        open_passes.append(self.state)
        self._program = None  # until a step has run, the variables are not as a program expects them
        self.must_build = True
        stopwatch, source = self.stopwatch, stream.source
        fills_cache = source.caches and not (self._has_stepped and (stream.position.passes or stream.has_yielded))
        watched = not (self.step_spec.options.profile or fills_cache)
        with stopwatch.section("compute"), memory.naming_remedies():
            with self._reading():
                cursor = stream.begin_epoch(totals.steps)
            stopped = False
            while not stopped and (left := stream.steps_left(totals.steps)) != 0 and self._fill(cursor):
                due = observer.steps_until_due()
                with stopwatch.section("callbacks"):
                    observer.before(totals)
                    if self.must_build:
                        self._build_in_pass(source, cursor)
                with stopwatch.section("start-up"):
                    self.tuner.expect(left, stream.epoch_length, planned)
                    self._tune(cursor)
                limits = (left, observer.stride or self.tuner.steps_per_call, due)
                before, started = totals.steps, time.perf_counter()
                until = totals.steps + min(filter(None, limits))
                while totals.steps < until and self._fill(cursor):
                    self._call(cursor, 1 if cursor.one_at_a_time else until - totals.steps, totals)
                stream.position.offset += totals.steps - before
                seconds = self.tuner.record(totals.steps - before, time.perf_counter() - started)
                if self.balancer.look(seconds):
                    cursor.reweigh()
                with stopwatch.section("callbacks"):
                    stopped = observer.after(totals)
                self._watch_input(watched, end_of_pass=False)
            with stopwatch.section("start-up"):  # tf.data can be slow to end its threads, however fast the input
                stream.end_epoch(totals.steps, stopped)
            stopwatch.count_as_start_up()
            totals.logs = self.latest(totals) if totals.steps else {}
            self.state.keep_partial([])
            if self._may_have_drifted(observer, planned):
                self.state.refuse_drift(totals.steps)
            if planned and not stopped and self._program and self._program.step.graphs.trains:
                self.state.watch()
        self._watch_input(watched, end_of_pass=True)
        open_passes.pop()
        self.tuner.passes += 1
        return totals

    def means(self, totals: Totals) -> Any:
        """The row-weighted mean of each scalar that the step has returned."""
        return self._logs(totals.sums / max(1, totals.rows))

    def latest(self, totals: Totals) -> Any:
        """What the last step returned. All workers call it together."""
        return {"outputs": totals.outputs[-1]} if totals.outputs else self._logs(totals.last)

    @property
    def has_lasting_effects(self) -> bool:
        """Whether the step may change something besides variables, such as a metric's state in Python."""
        return bool(self._eager) or self._programs.has_lasting_effects

    @property
    def returned_names(self) -> set[str]:
        if self._eager:
            return self._eager.names
        return self._program.step.compilation.trace.logs.names if self._program else set()

    def _take_on(self, step_spec: StepSpec) -> None:
        job, options, self._given = self.job, step_spec.options, step_spec
        if options.compression and options.compression not in job.backend.compressed_types:
            choices = " or ".join(map(repr, job.backend.compressed_types))
            raise ValueError(f"The {job.name!r} backend cannot sum {options.compression}. Pass compression={choices}.")
        if options.run_eagerly and (options.recompute or options.micro_batch_size or options.shard):
            warnings.warn(
                "shard, recompute and micro_batch_size have no effect on a step that runs eagerly.", stacklevel=2
            )
            options = dataclasses.replace(options, recompute=False, micro_batch_size=None, shard=None)
        self.step_spec = dataclasses.replace(step_spec, options=options)
        self.tuner = Autotuner(job, self.step_spec)

    def _trace(self, source: Source, cursor: Cursor | None) -> None:
        job, step_spec, generation = self.job, self.step_spec, derived.generation
        self._generation, self._program, self.began_finite = None, None, []
        first_rows = tf.Variable(0.0, trainable=False, name="first_batch_rows")  # unused; checkpoints have its place
        step_spec.batch_types.traced = job.broadcast(step_spec.batch_types.traced)  # only some may have compiled again
        self._programs, self.trace = CompileCache(job, step_spec), None
        self._programs.expect(source, self._spec)
        if step_spec.options.run_eagerly and self._needs_variables:
            eager.build(job, step_spec, source.sample())
        if not step_spec.options.run_eagerly:
            self.first_shapes = self._programs.next_shapes(cursor) if cursor else self.first_shapes
            self.trace = self._programs.first_trace(source, self._spec, cursor, self.first_shapes)
        state = State(job, Inventory((*step_spec.roots, first_rows), self.trace.variables if self.trace else ()))
        self._eager = eager.EagerStep(job, step_spec, state) if step_spec.options.run_eagerly else None
        state.require_alike()
        state.sync()
        self.state, self._generation = state, generation

    def _build_in_pass(self, source: Source, cursor: Cursor) -> None:
        self.build(source, cursor)
        open_passes[-1], self.must_build = self.state, False

    def _logs(self, scalars: np.ndarray) -> Any:
        if self._eager:
            return self._eager.logs(scalars.tolist())
        if self._program is None:
            return {}
        step = self._program.step
        with contextlib.nullcontext() if step.has_logged else self.stopwatch.section("start-up"):
            logs = step.logs(scalars.tolist())
            self._book_collectives()
        return logs

    def _may_have_drifted(self, observer: Observer, planned: int | None) -> bool:
        """Only the user's Python can make replicas differ by more than rounding, which the next pass evens out.

        Reading all variables is slow for large tables, so without such code just the last pass is checked, and ever
        fewer of those before.
        """
        if self._program is None or self.step_spec.returns == "outputs":
            return False
        is_due = not planned or (self.tuner.passes + 1).bit_count() == 1
        return is_due or observer.stride is not None or self._programs.has_lasting_effects

    def _watch_input(self, watched: bool, end_of_pass: bool) -> None:
        if watched and self._program and self._program.step.graphs.trains:
            self._starvation.look(end_of_pass)
        else:
            self._starvation.start_again()

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return self.stopwatch.section("input" if self._has_stepped else "start-up")

    def _fill(self, cursor: Cursor) -> bool:
        with self._reading():
            return cursor.fill()

    def _call(self, cursor: Cursor, limit: int, totals: Totals, may_guess: bool = True) -> None:
        """One graph call, of up to `limit` steps."""
        stopwatch, steps, rows = self.stopwatch, totals.steps, totals.rows
        if self.step_spec.returns == "logs":
            totals.sums = np.zeros(1)  # nothing reads them, and another trace may return other scalars
        with stopwatch.section("start-up"):
            keeps_outputs = self.step_spec.returns == "outputs"
            program = None if self._eager else self._ready_program(cursor, may_guess and not keeps_outputs)
        is_looped = program and not keeps_outputs and not self._programs.looks_at_each_batch(cursor)
        # A graph's first call also optimises it, so it makes one step, which does not count as training time.
        is_cold = not (program.has_run(cursor if is_looped else None) if program else self._has_stepped)
        with stopwatch.section("start-up" if is_cold else "compute"), self._with_users_lines():
            started = time.perf_counter()
            if program and is_looped:
                stopwatch.move(program.advance(cursor, 1 if is_cold else limit, totals), "input")
            was_guess = bool(program and may_guess and is_looped and program.admitted)
            if totals.steps == steps and not was_guess:
                self._step_once(cursor, program.run_once if program else self._eager, totals)
            seconds = time.perf_counter() - started
            if (waits := self._book_collectives()) and not is_cold:
                self.balancer.add(totals.steps - steps, totals.rows - rows, seconds, waits)
            if stopwatch.is_training:
                stopwatch.steps += totals.steps - steps
                stopwatch.rows += totals.rows - rows
        if totals.steps == steps:
            self._call(cursor, limit, totals, may_guess=False)
        self._has_stepped = True

    def _step_once(self, cursor: Cursor, step: Any, totals: Totals) -> None:
        shares = cursor.peek()
        value, keeps_outputs = step(shares), self.step_spec.returns == "outputs"
        totals.add(int(np.sum(shares.rows)), np.zeros(1) if keeps_outputs else np.asarray(value))
        totals.outputs += [value] * keeps_outputs
        with self._reading():
            cursor.drop()

    def _ready_program(self, cursor: Cursor, may_guess: bool = False) -> Program:
        """The program for the next batch, with the variables in the state that it expects."""
        types, count = len(self._programs), self._programs.count
        with memory.without_collections():
            program = self._programs.for_next_batch(cursor, self.tuner.config_for, may_guess)
        if self._programs.count > count:
            self.stopwatch.retraces += 0 < types < len(self._programs)
            self.tuner.note_new(program)
            self.state.sync(indices=self.state.track(program.step.compilation.variables))
        compilation = program.step.compilation
        if any(axis is not None and not sharding.is_sharded(each) for each, axis in compilation.axes):
            # What is about to be divided must not hold a term. The others keep theirs, since a sum would round them.
            self.state.keep_partial(each for each in compilation.partial if not sharding.is_sharded(each))
            if self._program:  # a callback has had it whole, and each replica will keep a part of its own copy
                self.state.refuse_drift(steps=1)
        sharding.arrange(self.job, compilation.axes)
        self.state.keep_partial(compilation.partial)
        self._program = program
        return program

    @contextlib.contextmanager
    def _with_users_lines(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            if self._program is None:
                raise
            raise emit.with_users_lines(error, self._program.step.graphs.step) from None

    def _book_collectives(self) -> list[float]:
        """Returns each local replica's time in them, if they are timed."""
        durations = [log.take() for log in self._program.step.timings] if self._program else []
        if durations:  # a process is idle only while all its replicas are
            self.stopwatch.add_collectives(np.min(durations, axis=0).tolist())
        return [float(np.sum(each)) for each in durations]

    def _tune(self, cursor: Cursor) -> None:
        micro_batch_size = self._programs.micro_batch_size
        if micro_batch_size and self.tuner.wants_micro_batch_size:
            self.tuner.size_micro_batches(self._ready_program(cursor), micro_batch_size, self.state, cursor.peek())
            self._book_collectives()
        while self.tuner.wants_trial():
            self._programs.adopt(self.tuner.try_next(self._ready_program(cursor), self.state, cursor.peek()))
            self._book_collectives()
