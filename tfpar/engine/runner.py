"""Makes passes over data with one step: the engine behind `fit`, `evaluate`, `predict` and `Loop`."""

import contextlib
import dataclasses
import time
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar.backends.job import Job
from tfpar.data.shares import Shares, spec_of
from tfpar.data.source import NO_BATCHES, Cursor, Source
from tfpar.data.stream import Stream
from tfpar.engine import building, memory
from tfpar.engine.inventory import Inventory, Kind, refuse_stateful_layers
from tfpar.engine.logs import Tally
from tfpar.engine.observers import Observer
from tfpar.engine.program import Program, shares_spec, signature
from tfpar.engine.replica import NotCompilable
from tfpar.engine.sessions import open_passes
from tfpar.engine.starvation import StarvationWatch
from tfpar.engine.state import State
from tfpar.engine.step import DistributedStep, Work
from tfpar.engine.stopwatch import Stopwatch
from tfpar.engine.tuning import Tuner


class Runner:
    def __init__(self, job: Job, work: Work) -> None:
        compression = work.options.compression
        if compression and compression not in job._backend.compressed_types:
            choices = " or ".join(map(repr, job._backend.compressed_types))
            raise ValueError(f"The {job.name!r} backend cannot sum {compression}. Pass compression={choices}.")
        if work.options.run_eagerly and (work.options.recompute or work.options.micro_batch_size):
            warnings.warn("recompute and micro_batch_size have no effect on a step that runs eagerly.", stacklevel=2)
            options = dataclasses.replace(work.options, recompute=False, micro_batch_size=None)
            work = dataclasses.replace(work, options=options)
        self.job, self.work = job, work
        self.stopwatch = Stopwatch()
        self._starvation = StarvationWatch(job, self.stopwatch)
        self.tuner = Tuner(job, work.options)
        self.state: State
        self._step: DistributedStep | None = None
        self._programs: dict[str, Program] = {}
        self._specs: dict[Any, Shares] = {}
        self._exact_shapes = False  # whether the step needs to know each batch's length as a Python number
        self._checked = job.num_replicas == 1
        self._has_stepped = False

    def prepare(self, source: Source, needs_variables: bool = False) -> None:
        """Checks that the workers belong together, and creates the step's variables."""
        self.job._require_same("the data", source.facts() | {"tfpar options": self.work.options})
        spec = source.spec() if self._step is None else None
        if source.length == 0 or (spec is None and self._step is None):
            raise ValueError(NO_BATCHES)
        source.agree()
        if self._step is None:
            if self.job.num_replicas > 1:
                refuse_stateful_layers(self.work.roots)
            first_rows = tf.Variable(0.0, trainable=False, name="first_batch_rows")
            inventory = Inventory((*self.work.roots, first_rows), self._build(source, spec, needs_variables))
            state = State(self.job, inventory)
            state.require_alike()
            self.state, self._step = state, DistributedStep(self.job, self.work, inventory, first_rows)

    def run(self, stream: Stream, observer: Observer, planned: int | None, tally: Tally | None = None) -> Tally:
        """One epoch. `planned` is how many more epochs may follow, which decides whether tuning repays.

        A `tally` continues an epoch whose split state has been restored.
        """
        if tally is None:
            self.state.agree()
            self.state.split()
            tally = Tally(np.zeros(self.job.num_replicas, np.int64))
        open_passes.append((self.state, tally))
        stopwatch, source = self.stopwatch, stream.source
        fills_cache = source.caches and not (self._has_stepped and (stream.position.passes or stream.has_yielded))
        watched = not (self.work.options.profile or fills_cache)
        with stopwatch.section("compute"), memory.naming_remedies():
            with self._reading():
                cursor = stream.begin_epoch(tally.steps)
            stopped = False
            while not stopped and (left := stream.steps_left(tally.steps)) != 0 and self._fill(cursor):
                with stopwatch.section("start-up"):
                    self._tune(cursor, self.tuner.wants_trial(left, stream.epoch_length, planned))
                limits = (left, observer.stride or self.tuner.steps_per_call, observer.steps_until_due())
                with stopwatch.section("callbacks"):
                    observer.before(tally)
                before, started = tally.steps, time.perf_counter()
                self._advance(cursor, tally.steps + min(filter(None, limits)), tally)
                stream.position.offset += tally.steps - before
                self.tuner.record(tally.steps - before, time.perf_counter() - started)
                with stopwatch.section("callbacks"):
                    stopped = observer.after(tally)
                self._watch_input(watched, end_of_pass=False)
            with stopwatch.section("start-up"):  # tf.data can be slow to end its threads, however fast the input
                stream.end_epoch(tally.steps, stopped)
            stopwatch.excuse()
            self.state.merge(tally.rows)
            self.state.refuse_drift(tally.steps)
        self._watch_input(watched, end_of_pass=True)
        open_passes.pop()
        return tally

    def outputs(self, cursor: Cursor) -> tuple[list[Any], np.ndarray]:
        """For work that returns rows: uses up one batch, and gives each local replica's value and all counts."""
        shares = cursor.peek()
        assert self._step is not None
        values = self._step(shares) if self.work.options.run_eagerly else self._program(cursor).once(shares)
        with self._reading():
            cursor.drop()
        return values, shares.rows.numpy()

    def means(self, tally: Tally) -> Any:
        """The row-weighted mean of each scalar that the step has returned."""
        return self._unpack(tally.sums / max(1, tally.rows.sum()))

    def latest(self, tally: Tally) -> Any:
        """What the last step returned. Metrics must be whole, as after `run` or within `showing_metrics`."""
        return self._unpack(tally.last)

    def showing_metrics(self, tally: Tally) -> contextlib.AbstractContextManager[None]:
        return self.state.merged({Kind.METRIC}, tally.rows)

    @property
    def returned_names(self) -> set[str]:
        return self._step.returned.names if self._step and self._step.returned else set()

    def _unpack(self, vector: np.ndarray) -> Any:
        total = np.sum(self.job._exchange("logs", vector), axis=0)
        return self._step.returned.unpack(total) if self._step and self._step.returned else {}

    def _build(self, source: Source, spec: Any, needs_variables: bool) -> list[tf.Variable]:
        step, roots = self.work.step, self.work.roots
        if self.work.options.run_eagerly:
            wanted = needs_variables or self.job.num_replicas > 1
            return building.by_running(step, roots, source.sample()) if wanted else []
        try:
            return building.by_tracing(step, roots, spec)
        except (TypeError, ValueError):
            # A step that uses `len(x)` or `x.shape[0]` traces only for batches of a known length.
            sample = source.sample()
            if sample is None or spec_of(sample) == spec:
                raise
        self._exact_shapes = True
        return building.by_tracing(step, roots, spec_of(sample))

    def _watch_input(self, watched: bool, end_of_pass: bool) -> None:
        if watched and self._step and self._step.trains:
            self._starvation.look(end_of_pass)
        else:
            self._starvation.start_again()

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return self.stopwatch.section("input" if self._has_stepped else "start-up")

    def _fill(self, cursor: Cursor) -> bool:
        with self._reading():
            return cursor.fill()

    def _advance(self, cursor: Cursor, until: int, tally: Tally) -> None:
        if not self._checked:
            with self.stopwatch.section("start-up"), self.state.undoing(always=False):
                self._call(cursor, 1, tally)
                self.state.refuse_drift(1)
            self._checked = True
        while tally.steps < until and self._fill(cursor):
            self._call(cursor, 1 if cursor.one_at_a_time else until - tally.steps, tally)

    def _call(self, cursor: Cursor, limit: int, tally: Tally) -> None:
        stopwatch, steps, rows = self.stopwatch, tally.steps, tally.rows.sum()
        program, known = None, len(self._programs)
        if not self.work.options.run_eagerly:
            with stopwatch.section("start-up"):
                program = self._program(cursor)
        looped = None if self._exact_shapes else program
        # A graph's first call also optimises it, so it makes one step, which does not count as training time.
        cold = not looped.has_run(cursor) if looped else len(self._programs) > known or not self._has_stepped
        with stopwatch.section("start-up" if cold else "compute"):
            if looped:
                stopwatch.move(looped.advance(cursor, 1 if cold else limit, tally), "input")
            else:
                last, counts = self.outputs(cursor)
                tally.steps, tally.rows, tally.last = tally.steps + 1, tally.rows + counts, np.asarray(last)
                tally.sums = tally.sums + tally.last * counts.sum()
            self._collect_meetings()
            if not stopwatch.is_aside:
                stopwatch.steps += tally.steps - steps
                stopwatch.rows += int(tally.rows.sum() - rows)
        self._has_stepped = True

    def _collect_meetings(self) -> None:
        if self._step and self._step.logs:  # the process is idle only while all of its replicas are
            self.stopwatch.add_meetings(np.min([log.take() for log in self._step.logs], axis=0).tolist())

    def _program(self, cursor: Cursor) -> Program:
        if self._exact_shapes:
            spec = spec_of(cursor.peek())
        else:
            spec = self._specs.get(signature(cursor)) or self._specs.setdefault(signature(cursor), shares_spec(cursor))
        key = repr(spec)
        if key not in self._programs:
            assert self._step is not None
            self.stopwatch.retraces += bool(self._programs)
            try:
                self._programs[key] = Program(self._step, spec, self.tuner.xla)
            except NotCompilable as reason:
                warnings.warn(f"XLA compiles only the optimizer of this step, because {reason}.", stacklevel=2)
                self.tuner.xla = "optimizer"
                self._programs[key] = Program(self._step, spec, self.tuner.xla)
            self.tuner.note_trace(self._programs[key])
        return self._programs[key]

    def _tune(self, cursor: Cursor, try_xla: bool) -> None:
        step = self._step
        assert step is not None
        if step.piece_size and self.tuner.wants_piece_size:
            self.tuner.size_pieces(self._program(cursor), step.piece_size, self.state, cursor.peek())
        elif try_xla:
            best = self.tuner.choose(self._program(cursor), step, self.state, cursor.peek())
            if best is not self._program(cursor):
                self._programs = {repr(best.spec): best}
        else:
            return
        self._collect_meetings()
