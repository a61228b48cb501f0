"""`Loop`: a custom training or evaluation step on the runtime behind `fit`."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfpar import _private
from tfpar.backends.job import communicator
from tfpar.checkpoints.saving import require_folder
from tfpar.data.adapters.inputs import as_source
from tfpar.data.source import NO_BATCHES
from tfpar.data.stream import Position, Stream
from tfpar.options import Auto, BatchNorm, Compression, Options, ShardMode, Xla
from tfpar.runtime.driver import Driver, Observer, Observers
from tfpar.runtime.results import Totals
from tfpar.runtime.sessions import session
from tfpar.runtime.tracing.trace import StepSpec
from tfpar.runtime.variables.inventory import require_state
from tfpar.training import models, porting, saving
from tfpar.training.profiling import Profiler
from tfpar.training.replaying import CheckpointedRuns
from tfpar.training.report import Report


class Loop:
    """Runs `step(batch)`, written for one device, compiled and on all replicas. The options are `fit`'s.

    Args:
        step: Takes one batch. It may use its own GradientTape and Keras optimizers, update metrics, and
            return a dict of scalars.
        state: The models, layers, optimizers, metrics and variables that the step uses.
        checkpoint_dir: Saves there, and resumes from there. After a restart, the runs that were finished
            return their results at once, so the program needs no change to go on. The Loop holds the folder from its
            first run until it is deleted.
        checkpoint_every: Steps between checkpoints. By default, about a minute's.
        profile: Measures where the time goes, and puts the result in `report`.
        recompute: Computes activations again in the backward pass: True, or the layers that are the blocks.
        micro_batch_size: Runs each batch shard in micro-batches of at most this many rows.
        batch_norm: Whether BatchNorm uses the "global" batch's statistics, or each replica's "local" ones.
        shares: The proportions in which the replicas get the rows of each batch, or "auto".
        shard: Shards the "optimizer" (ZeRO), "all" weights (FSDP), or the listed layers (tensor parallel).
        run_eagerly: Runs the step without tracing it, for debugging.
        xla: What XLA compiles: "model", "elementwise", "optimizer" or "off". "auto" measures.
        steps_per_call: Steps in one graph call. By default, as many as take about a third of a second.
        compression: "float16" or "bfloat16" halves what gradients take on the network, and rounds them.

    Attributes:
        report: With `profile`, where the time of all runs so far went. Otherwise None.
    """

    def __init__(
        self,
        step: Callable[[Any], object],
        state: Iterable[object] = (),
        *,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        profile: bool = False,
        recompute: bool | Sequence[str | keras.Layer] = False,
        micro_batch_size: int | Auto | None = None,
        batch_norm: BatchNorm = "global",
        shares: Sequence[float] | Auto | None = None,
        shard: ShardMode | Sequence[str | keras.Layer] | None = None,
        run_eagerly: bool = False,
        xla: Xla = "auto",
        steps_per_call: int | None = None,
        compression: Compression | None = None,
    ) -> None:
        if not callable(step):
            raise TypeError(f"step is a {type(step).__name__}. Pass a function that takes one batch.")
        roots = tuple(state) if isinstance(state, list | tuple) else (state,)
        require_state(roots)
        require_folder(checkpoint_dir, checkpoint_every)
        if isinstance(step, tf.types.experimental.PolymorphicFunction):
            xla = "model" if xla == "auto" and _private.asks_for_xla(step) else xla
            step = step.python_function
        eager = run_eagerly or tf.config.functions_run_eagerly()
        options = Options(
            profile=profile,
            recompute=recompute,
            micro_batch_size=micro_batch_size,
            batch_norm=batch_norm,
            shares=shares,
            shard=shard,
            run_eagerly=eager,
            xla=xla,
            steps_per_call=steps_per_call,
            compression=compression,
        )
        self._job = communicator()
        porting.require_plain(roots)
        porting.warn_of_another_horovod_job(self._job)
        step_spec = StepSpec(step if eager else _private.with_autograph(step), roots, options, "means")
        self._driver = Driver(self._job, lambda: step_spec)
        self._seed: int | None = None
        self._runs = 0
        self._profiler = Profiler(self._driver.runner) if profile else None
        self.report: Report | None = None
        self._resuming: CheckpointedRuns | None = None
        if checkpoint_dir:
            self._resuming = CheckpointedRuns(self._driver, step, checkpoint_dir, checkpoint_every)
            weakref.finalize(self, self._resuming.end)

    def run(
        self,
        data: object,
        batch_size: int | None = None,
        steps: int | None = None,
        shuffle: bool = False,
        *,
        verbose: int = 0,
    ) -> Any:
        """Makes one pass, and returns the row-weighted mean of each scalar that the step returned.

        Args:
            data: Arrays (several as a tuple or dict), or global batches from a dataset, pipeline, PyDataset
                or iterator. An iterator goes on where the last run stopped; the others start again.
            batch_size: The global batch, for arrays.
            steps: Ends the pass after this many batches.
            shuffle: Gives arrays and PyDatasets a new order in each run.
            verbose: 1 shows a progress bar on the chief, 2 one line at the end.
        """
        job, driver = self._job, self._driver
        with session(job, "Loop.run"):
            source = as_source(job, data, batch_size, steps, shuffle)
            job.require_same("the arguments", {"steps": steps, "checkpointing": bool(self._resuming)})
            if not self._runs:
                saving.make_saves_atomic(job, driver.runner.step_spec.roots)
            stream = Stream(source, steps, Position(passes=self._runs))
            driver.prepare(source, needs_variables=bool(self._resuming))
            stream.position.seed = models.agreed_seed(job, self, "Loop") if self._seed is None else self._seed
            progress = _Progress(driver, stream.epoch_length, job.broadcast(verbose), self._profiler)
            with contextlib.closing(stream), self._profiler.active() if self._profiler else contextlib.nullcontext():
                if self._resuming:
                    arguments = {"batch_size": source.batch_size, "steps": steps, "shuffle": bool(shuffle)}
                    result = self._resuming.run(data, arguments, stream, progress.make_pass)
                else:
                    result = progress.make_pass(stream, None, None)[1]
            self._seed, self._runs = stream.position.seed, self._runs + 1
            self.report = self._profiler.report() if self._profiler else None
        return result


def step_spec_of(loop: Loop) -> StepSpec:
    return loop._driver.runner.step_spec


class _Progress(Observer):
    def __init__(self, driver: Driver, length: int | None, verbose: int, profiler: Profiler | None) -> None:
        self._driver, self._verbose, self._profiler = driver, verbose, profiler
        self._bar = keras.utils.Progbar(length, verbose=verbose) if verbose and driver.runner.job.is_chief else None

    def after(self, totals: Totals) -> bool:
        if self._verbose == 1:
            self._show(totals, final=False)
        return False

    def make_pass(self, stream: Stream, also: Observer | None, totals: Totals | None) -> tuple[int, object]:
        """The number of steps, and the means."""
        totals = self._driver.run(stream, Observers(self._profiler, self, also), None, totals)
        if not totals.steps:
            raise ValueError(NO_BATCHES)
        return totals.steps, self._show(totals, final=True)

    def _show(self, totals: Totals, final: bool) -> object:
        means = self._driver.runner.means(totals)
        if self._bar:
            named = means if isinstance(means, dict) else {"value": means}
            shown = [(name, value) for name, value in named.items() if isinstance(value, float)]
            self._bar.stateful_metrics.update(named)  # they are means already
            self._bar.target = totals.steps if final else self._bar.target
            self._bar.update(totals.steps, shown, finalize=final)
        return means
