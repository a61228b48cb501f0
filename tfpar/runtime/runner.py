"""Traces one step and runs it on batches. `driver.py` has the loop around it, and everything that watches it."""

import contextlib
import copy
import dataclasses
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TypedDict

import numpy as np
import tensorflow as tf

from tfpar import _garbage
from tfpar.backends.communicator import Communicator
from tfpar.compiler.lowering import emit
from tfpar.data.source import NO_BATCHES, Cursor, Source
from tfpar.data.stream import Stream
from tfpar.runtime import eager, memory
from tfpar.runtime.compile_cache import CompileCache, ConfigPolicy, global_shapes
from tfpar.runtime.program import Program
from tfpar.runtime.results import Totals
from tfpar.runtime.sessions import JobState
from tfpar.runtime.stopwatch import Stopwatch
from tfpar.runtime.tracing.batch_types import Shapes, Spec
from tfpar.runtime.tracing.trace import StepSpec, Trace
from tfpar.runtime.variables import sharding
from tfpar.runtime.variables.inventory import Inventory, is_finite
from tfpar.runtime.variables.state import State


class SeenShapes(TypedDict):
    """The batch shapes that decide how the step is traced. A restart needs them to get the same trace."""

    first: Shapes | None
    traced: dict[str, list[Shapes]]


@dataclasses.dataclass
class Epoch:
    """An epoch under way, as monitors see it."""

    runner: "Runner"
    stream: Stream
    cursor: Cursor
    totals: Totals
    planned: int | None  # how many more epochs may follow
    fills_cache: bool
    has_batch_hooks: bool = False
    stopped: bool = False  # by an observer
    # The latest `advance`: its steps, its time here and on the slowest worker (which the tuner exchanges; 0 if it
    # compiled), and for each timed graph call its steps, rows, seconds, and each local replica's wait in collectives.
    steps: int = 0
    seconds: float = 0.0
    slowest_seconds: float = 0.0
    calls: list[tuple[int, int, float, list[float]]] = dataclasses.field(default_factory=list)

    @property
    def trains(self) -> bool:
        return self.runner.program is not None and self.runner.program.step.graphs.trains


class Monitor:
    """One of the runtime's own watchers. All workers call it at the same points, so it may exchange values."""

    def after_steps(self, epoch: Epoch) -> None:
        pass

    def after_epoch(self, epoch: Epoch) -> None:
        pass


class Runner:
    """Other code reads its attributes and never sets them. `current_step` gives a new object after a `compile`."""

    state: State
    programs: CompileCache

    def __init__(self, job: Communicator, current_step: Callable[[], StepSpec]) -> None:
        self.job, self._job_state, self._current_step = job, JobState.of(job), current_step
        self.stopwatch = Stopwatch()
        self.trace: Trace | None = None  # of the first batch; None for a step that runs eagerly
        self.program: Program | None = None  # the one that ran last in this epoch
        self.began_finite: list[bool] = []  # for each variable of the inventory, with `needs_variables`
        self._eager: eager.EagerStep | None = None
        self._traced_at: int | None = None  # the job's `derived_changes` at the last trace; None before the first
        self._spec: Spec = None
        self._first_shapes: Shapes | None = None
        self._needs_variables = self._has_stepped = self._must_build = False
        self._take_on(current_step())

    def prepare(self, source: Source, needs_variables: bool) -> None:
        """Checks the workers' data. With `needs_variables`, `build` also makes those of an eager step."""
        job, self._needs_variables = self.job, needs_variables
        job.require_same("the data", source.facts() | {"tfpar options": self.step_spec.options})
        is_built = all(job.exchange("the step", self._traced_at is not None))
        self._spec = source.spec() if source.length != 0 else None
        if source.length == 0 or (self._spec is None and not is_built):
            raise ValueError(NO_BATCHES)
        source.sync()
        if is_built:
            self.programs.expect(source, self._spec)
        else:
            self.state, self._traced_at = State.before_tracing(job, Inventory(self.step_spec.roots)), None

    def seen_shapes(self) -> SeenShapes:
        return {"first": self._first_shapes, "traced": copy.deepcopy(self.step_spec.batch_types.traced)}

    def restore_shapes(self, shapes: SeenShapes) -> None:
        self._first_shapes, self._current_step().batch_types.traced = shapes["first"], shapes["traced"]

    def is_stale(self) -> bool:
        return self._traced_at != self._job_state.derived_changes or self._current_step() is not self._given

    def request_build(self) -> None:
        """Makes the epoch `build` before its next step. Call it on all workers or on none."""
        self._must_build = True

    def build(self, source: Source, cursor: Cursor | None = None) -> None:
        """Traces the step and creates its variables, unless its last trace still holds on all workers."""
        while any(self.job.exchange("the trace", self.is_stale())):
            with self.stopwatch.section("start-up"), _garbage.without_collections():
                self.state.keep_partial([])
                if self._traced_at is not None or self._current_step() is not self._given:
                    self.stopwatch.retraces += self._traced_at is not None
                    self._take_on(self._current_step())
                self._trace(source, cursor)
        if self._needs_variables and not self.began_finite:
            variables = (entry.variable for entry in self.state.inventory.entries)
            self.began_finite = [sharding.is_sharded(each) or is_finite(each.value()) for each in variables]

    @contextlib.contextmanager
    def in_epoch(self, stream: Stream, planned: int | None, resumed: Totals | None) -> Iterator[Epoch]:
        """Opens an epoch. After an exception it stays open, and the session repairs its variables."""
        if resumed is None:
            self.state.sync()
        self._job_state.open_epochs.append(self.state.repair)
        self.program, self._must_build = None, True  # until a step has run, the variables suit no program
        totals, is_repeat = resumed or Totals(), self._has_stepped and (stream.position.passes or stream.has_yielded)
        with self.stopwatch.section("compute"), memory.naming_remedies():
            with self._reading():
                cursor = stream.begin_epoch(totals.steps)
            yield Epoch(self, stream, cursor, totals, planned, fills_cache=stream.source.caches and not is_repeat)
        self._job_state.open_epochs.pop()
        self.epochs += 1

    def build_if_requested(self, epoch: Epoch) -> None:
        """As in Keras, tracing waits for the first step, so that it sees what callbacks have changed until then."""
        if self._must_build:
            self.build(epoch.stream.source, epoch.cursor)
            self._job_state.open_epochs[-1], self._must_build = self.state.repair, False

    def has_batch(self, cursor: Cursor) -> bool:
        with self._reading():
            return cursor.fill()

    def advance(self, epoch: Epoch, limit: int, policy: ConfigPolicy) -> None:
        """Makes `limit` steps, or as many as there are batches, and notes their times in `epoch`."""
        cursor, totals = epoch.cursor, epoch.totals
        first, started, epoch.calls = totals.steps, time.perf_counter(), []
        while (left := first + limit - totals.steps) > 0 and self.has_batch(cursor):
            self._call(epoch, 1 if cursor.one_at_a_time else left, policy)
        epoch.steps, epoch.seconds = totals.steps - first, time.perf_counter() - started
        epoch.stream.position.offset += epoch.steps

    def end_epoch(self, epoch: Epoch) -> None:
        with self.stopwatch.section("start-up"):  # tf.data can be slow to end its threads, however fast the input
            epoch.stream.end_epoch(epoch.totals.steps, epoch.stopped)
        self.stopwatch.count_as_start_up()
        epoch.totals.logs = self.latest(epoch.totals) if epoch.totals.steps else {}
        self.state.keep_partial([])

    def program_for(self, cursor: Cursor, policy: ConfigPolicy, may_guess: bool = False) -> Program:
        """The program for the next batch, with the variables placed as it expects them."""
        types, count = len(self.programs), self.programs.count
        with _garbage.without_collections():
            program = self.programs.for_next_batch(cursor, policy, may_guess)
        compilation = program.step.compilation
        if self.programs.count > count:
            self.stopwatch.retraces += 0 < types < len(self.programs)
            policy.note_new(program)
            self.state.sync(indices=self.state.track(compilation.variables))
        if any(axis is not None and not sharding.is_sharded(each) for each, axis in compilation.axes):
            # What is about to be sharded must not be a partial sum. The others stay so: an all-reduce would round them.
            self.state.keep_partial(each for each in compilation.partial if not sharding.is_sharded(each))
            if self.program:  # it was gathered for a callback, and each replica will keep a shard of its own copy
                self.state.refuse_drift(steps=1)
        sharding.arrange(self.job, compilation.axes)
        self.state.keep_partial(compilation.partial)
        self.program = program
        return program

    def book_collectives(self) -> list[float]:
        """Moves their time to the stopwatch, if they are timed. Returns each local replica's."""
        durations = [log.take() for log in self.program.step.timings] if self.program else []
        if durations:  # a process is idle only while all its replicas are
            self.stopwatch.add_collectives(np.min(durations, axis=0).tolist())
        return [float(np.sum(each)) for each in durations]

    def means(self, totals: Totals) -> object:
        """The row-weighted mean of each scalar that the step has returned."""
        return self._logs(totals.sums / max(1, totals.rows))

    def latest(self, totals: Totals) -> object:
        """What the last step returned. All workers call it together."""
        return {"outputs": totals.outputs[-1]} if totals.outputs else self._logs(totals.last)

    @property
    def has_lasting_effects(self) -> bool:
        """Whether the step may change something besides variables, such as a metric's state in Python."""
        return bool(self._eager) or self.programs.has_lasting_effects

    @property
    def returned_names(self) -> set[str]:
        if self._eager:
            return self._eager.logs.names
        return self.program.step.compilation.trace.logs.names if self.program else set()

    def _take_on(self, step_spec: StepSpec) -> None:
        job, options, self._given = self.job, step_spec.options, step_spec
        if options.compression and options.compression not in job.backend.compressed_types:
            choices = " or ".join(map(repr, job.backend.compressed_types))
            raise ValueError(f"The {job.name!r} backend cannot sum {options.compression}. Pass compression={choices}.")
        if options.run_eagerly and (options.recompute or options.micro_batch_size or options.shard):
            text = "shard, recompute and micro_batch_size have no effect on a step that runs eagerly."
            warnings.warn(text, stacklevel=2)
            options = dataclasses.replace(options, recompute=False, micro_batch_size=None, shard=None)
        self.step_spec = dataclasses.replace(step_spec, options=options)
        self.epochs = 0  # that this `step_spec` has finished

    def _trace(self, source: Source, cursor: Cursor | None) -> None:
        job, step_spec, changes = self.job, self.step_spec, self._job_state.derived_changes
        self._traced_at, self.trace, self.program, self.began_finite = None, None, None, []
        first_rows = tf.Variable(0.0, trainable=False, name="first_batch_rows")  # unused; checkpoints have its place
        step_spec.batch_types.traced = job.broadcast(step_spec.batch_types.traced)  # only some may have compiled again
        self.programs = CompileCache(job, step_spec)
        self.programs.expect(source, self._spec)
        if not step_spec.options.run_eagerly:
            self._first_shapes = global_shapes(cursor.peek()) if cursor else self._first_shapes
            self.trace = self.programs.first_trace(source, self._spec, cursor, self._first_shapes)
        elif self._needs_variables:
            eager.build(job, step_spec, source.sample())
        state = State(job, Inventory((*step_spec.roots, first_rows), self.trace.variables if self.trace else ()))
        self._eager = eager.EagerStep(job, step_spec, state) if step_spec.options.run_eagerly else None
        state.require_alike()
        state.sync()
        self.state, self._traced_at = state, changes

    def _logs(self, scalars: np.ndarray) -> object:
        if self._eager:
            return self._eager.pack(scalars.tolist())
        if self.program is None:
            return {}
        with contextlib.nullcontext() if self.program.step.has_logged else self.stopwatch.section("start-up"):
            logs = self.program.step.logs(scalars.tolist())
            self.book_collectives()
        return logs

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return self.stopwatch.section("input" if self._has_stepped else "start-up")

    def _call(self, epoch: Epoch, limit: int, policy: ConfigPolicy, may_guess: bool = True) -> None:
        """One graph call, of up to `limit` steps."""
        stopwatch, cursor, totals = self.stopwatch, epoch.cursor, epoch.totals
        steps, rows = totals.steps, totals.rows
        if self.step_spec.returns == "logs":
            totals.sums = np.zeros(1)  # nothing reads them, and another trace may return other scalars
        with stopwatch.section("start-up"):
            program = None if self._eager else self.program_for(cursor, policy, may_guess)
            if program and may_guess and not program.has_loop:  # only a loop tells if the guess was wrong
                program = self.program_for(cursor, policy, may_guess := False)
        is_looped = program and program.has_loop and not self.programs.looks_at_each_batch(cursor)
        # A graph's first call also optimises it, so it makes one step, which does not count as training time.
        is_cold = not (program.has_run(cursor if is_looped else None) if program else self._has_stepped)
        with stopwatch.section("start-up" if is_cold else "compute"):
            started = time.perf_counter()
            try:
                if program and is_looped:
                    stopwatch.move(program.advance(cursor, 1 if is_cold else limit, totals), "input")
                if totals.steps == steps and not (program and may_guess and is_looped and program.admitted):
                    self._step_once(cursor, program or self._eager, totals)
                seconds, waits = time.perf_counter() - started, self.book_collectives()
            except tf.errors.OpError as error:
                if program is None:
                    raise
                raise emit.with_users_lines(error, program.step.graphs.step) from None
            if waits and not is_cold:
                epoch.calls.append((totals.steps - steps, totals.rows - rows, seconds, waits))
            if stopwatch.is_training:
                stopwatch.steps += totals.steps - steps
                stopwatch.rows += totals.rows - rows
        if totals.steps == steps:  # the last batch's program was a wrong guess
            self._call(epoch, limit, policy, may_guess=False)
        self._has_stepped = True

    def _step_once(self, cursor: Cursor, step: Program | eager.EagerStep | None, totals: Totals) -> None:
        assert step
        shards, keeps_outputs = cursor.peek(), self.step_spec.returns == "outputs"
        value = step.run_once(shards)
        totals.add(int(np.sum(shards.rows)), np.zeros(1) if keeps_outputs else np.asarray(value))
        totals.outputs += [value] * keeps_outputs
        with self._reading():
            cursor.drop()
