"""Turns a runner's stopwatch into a report, and records a few steps for TensorBoard."""

import contextlib
import gc
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfpar.runtime import memory
from tfpar.runtime.driver import Observer
from tfpar.runtime.results import Totals
from tfpar.runtime.runner import Runner
from tfpar.training.report import Report, WorkerTimes

_TRACED_STEPS = 3
_MOST_COLLECTIVES = 4096


class Profiler(Observer):
    """In a collective, the worker that comes last only communicates. What the others spend beyond that is waiting."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._stopwatch = runner, runner.stopwatch
        self._stopwatch.reset()
        self._calls, self._collecting_since = 0, 0.0
        self._tracing: tempfile.TemporaryDirectory[str] | None = None
        self._trace: dict[str, bytes] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        job = self._runner.job
        outer, job.timing = job.timing, self._stopwatch.collective
        self._stopwatch.collectives.clear()  # after an exception, the workers' lists may be out of step
        gc.callbacks.append(self._note_collection)
        try:
            with self._stopwatch.section("compute"):
                yield
                self._settle()
        finally:
            job.timing = outer
            gc.callbacks.remove(self._note_collection)
            self._end_trace()

    def steps_until_due(self) -> int | None:
        return _TRACED_STEPS if self._calls == 1 else None  # the first call is start-up

    def before(self, totals: Totals) -> None:
        if self._calls == 1:
            folder = tempfile.TemporaryDirectory()
            # TensorFlow allows one trace at a time, and the user's own comes first.
            with self._stopwatch.section("start-up"), contextlib.suppress(tf.errors.AlreadyExistsError):
                tf.profiler.experimental.start(folder.name)
                self._tracing = folder
            self._stopwatch.count_as_start_up()
        self._calls += 1

    def after(self, totals: Totals) -> bool:
        if self._calls == 2:
            with self._stopwatch.section("start-up"):
                self._end_trace()
            self._stopwatch.count_as_start_up()
        if len(self._stopwatch.collectives) > _MOST_COLLECTIVES:
            self._settle()
        return False

    def report(self) -> Report:
        job, stopwatch = self._runner.job, self._stopwatch
        names = "input", "compute", "communication", "callbacks", "waiting", "start-up", "validation"
        own = WorkerTimes(
            job.rank,
            socket.gethostname(),
            **{name.replace("-", "_"): max(0.0, float(stopwatch.seconds[name])) for name in names},
            retraces=stopwatch.retraces,
            peak_memory=memory.peak_of_process(job.backend.devices),
        )
        workers, counts = zip(*job.exchange("the report", (own, (stopwatch.steps, stopwatch.rows))), strict=True)
        steps, examples = min(counts)
        return Report(job.name, job.num_replicas, steps, examples, workers, self._trace, job.rank)

    def _note_collection(self, phase: str, info: dict[str, int]) -> None:
        """Tracing leads to a full garbage collection soon after, long enough to decide a short profile."""
        if info["generation"] == 2 and threading.current_thread() is threading.main_thread():
            if phase == "stop":
                self._stopwatch.count_as_start_up(time.perf_counter() - self._collecting_since)
            self._collecting_since = time.perf_counter()

    def _settle(self) -> None:
        stopwatch = self._stopwatch
        own, stopwatch.collectives = np.array(stopwatch.collectives, np.float32), []
        with stopwatch.section("start-up"):
            least = np.min(self._runner.job.exchange("the times", own), axis=0)
        counted = ~np.isnan(least)
        stopwatch.seconds["communication"] += float(least[counted].sum())
        stopwatch.seconds["waiting"] += float((own - least)[counted].sum())
        stopwatch.seconds["start-up"] += float(np.nansum(own[~counted]))  # another worker was tracing

    def _end_trace(self) -> None:
        tracing, self._tracing = self._tracing, None
        if tracing:
            with tracing as folder, contextlib.suppress(tf.errors.UnavailableError):  # a callback has stopped it
                tf.profiler.experimental.stop()
                self._trace = {path.name: path.read_bytes() for path in Path(folder).rglob("*.xplane.pb")}
