"""Chooses steps per call, the compile config and the micro-batch size by measuring them, alike on all workers.

A config that the user has not asked for runs a step only after it has given that very step's results.
"""

import contextlib
import dataclasses
import json
import os
import platform
import time
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar._digests import hashed
from tfpar._version import __version__
from tfpar.backends.communicator import Communicator
from tfpar.cluster import cache, cores
from tfpar.compiler.analysis import costs, digests
from tfpar.compiler.lowering import xla_selection
from tfpar.compiler.passes import reconcile
from tfpar.data.batch_shards import BatchShards
from tfpar.data.source import Repeated
from tfpar.errors import SetupError, WorkerError
from tfpar.runtime import memory
from tfpar.runtime.program import CompileConfig, NativeProgram, Program
from tfpar.runtime.results import Totals
from tfpar.runtime.runner import Epoch, Monitor
from tfpar.runtime.step import DistributedStep, MicroBatchSize
from tfpar.runtime.tracing.trace import StepSpec
from tfpar.runtime.tuning import agreement
from tfpar.runtime.variables.state import State

# Long enough to hide Python, short enough for progress bars, signals and checkpoints.
_CALL_SECONDS = 0.3
_CALL_OVER_UPKEEP = 4  # a call that ends by bringing large tables up to date takes longer
_UNTIMED_STEPS_PER_CALL = 32
# A Loop cannot know how often it will run. One that runs a second time is taken for a training loop.
_ASSUMED_EPOCHS = (10, 100)
_COMPILE_SECONDS = 0.6
_TRIAL_SECONDS = 0.04
_MANY_STEPS = 100  # which tell a step's time, however short it is
_FEWEST_LOOPED = 16  # steps in a trial
_MARGIN = 0.97  # a candidate must beat noise
_HOPELESS = 1.5  # for the slower of two
_NATIVE_SAVING = 0.3  # the least fraction of a step that is expected of native kernels
_MOST_SHARDED_BYTES = 64 << 20  # on one replica
_MOST_DIGESTS = 256  # in a record
_NATIVE = CompileConfig(is_native=True)


@dataclasses.dataclass(frozen=True)
class Winner:
    config: CompileConfig
    saving: float  # seconds in each step, against the plain config
    start_up: float  # seconds that it takes to compile
    tried: list[CompileConfig]
    compared: list[str] = dataclasses.field(default_factory=list)  # the digests of the steps whose results it kept


class Record:
    """The file that keeps the winner for steps with the same ops and shapes. Losing it costs only time."""

    def __init__(self, step: object, devices: list[str]) -> None:
        names = [tf.config.experimental.get_device_details(each) for each in tf.config.get_visible_devices("GPU")]
        settings = [os.environ.get(name) for name in cores.settings(os.cpu_count() or 1)]
        machine = (_processor(), cores.available(), devices, names, settings, tf.__version__, __version__)
        self._path = cache.folder("tuning") / f"{hashed((step, machine, CompileConfig._fields))}.json"

    def read(self) -> Winner | None:
        try:
            found = json.loads(self._path.read_text())
            tried = [CompileConfig(*each) for each in found["tried"]]
            seconds = float(found["saving"]), float(found["start_up"])
            return Winner(CompileConfig(*found["config"]), *seconds, tried, list(found["compared"]))
        except (OSError, ValueError, TypeError, KeyError):
            return None

    def write(self, winner: Winner) -> None:
        with contextlib.suppress(OSError):  # a torn file reads as none
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(dataclasses.asdict(winner)))


class Autotuner(Monitor):
    def __init__(self, job: Communicator, step_spec: StepSpec) -> None:
        self._job, self.step_spec, self._options = job, step_spec, (options := step_spec.options)
        self._timed = not _private.op_determinism_enabled()
        self.config = CompileConfig("off" if options.xla == "auto" or options.run_eagerly else options.xla)
        self.settled = options.xla != "auto" or options.run_eagerly or not self._timed
        self.settled |= step_spec.returns == "outputs" and not job.backend.is_on_cpu  # never measured on a GPU
        self._forces_native = options.xla in ("auto", "off") and _native_setting() == "always"
        self.settled |= self._forces_native
        if self.config.xla in ("model", "elementwise") and options.recompute:
            warnings.warn(
                "XLA compiles only the optimizer of this step, because it would merge what `recompute` repeats with "
                "the forward pass again.",
                stacklevel=2,
            )
            self.config = CompileConfig("optimizer")
        self._given = self.config
        self._compared: set[tuple[DistributedStep, CompileConfig]] = set()
        # Of a `config` that has won for another step or in another run. Before the first step, a record may name one.
        self._wants_comparison = not self.settled
        self.steps_per_call = options.steps_per_call or (2 if self._timed else _UNTIMED_STEPS_PER_CALL)
        self._step_seconds: float | None = None
        self._trial_cost = self._overhead = self._spent = self._spent_on_trials = self._steps_to_come = 0.0
        # This worker's trial cost and overhead. Choices use only what `after_steps` exchanged, or workers would hang.
        self._own_estimates = 0.0, 0.0
        self._steps = 0
        self._cold = True  # the next call includes tracing or compiling
        self._record: Record | None = None
        self._winner = Winner(self.config, 0.0, 0.0, [])
        self._may_try_native = False
        self._wants_micro_batch_size = options.sizes_micro_batches
        self.micro_batch_rows: int | None = None

    @property
    def choice(self) -> CompileConfig | None:
        """For a checkpoint. Whether kernels are best depends on the machine, so that is left to its record."""
        return self.config if (self.settled or self.config != CompileConfig()) and not self.config.is_native else None

    def adopt(self, config: CompileConfig | None, micro_batch_rows: int | None) -> None:
        """Takes over the choices that the job had made before a restart."""
        if config and not self.settled and not (self._options.recompute and config.xla not in ("off", "optimizer")):
            self.config, self.settled, self._wants_comparison = config, True, config != self._given
        self.micro_batch_rows = micro_batch_rows

    def before_steps(self, epoch: Epoch, left: int | None) -> None:
        """Runs the trials that are due, on the next batch. `left` steps remain of this epoch."""
        runner, cursor = epoch.runner, epoch.cursor
        self.expect(left, epoch.stream.epoch_length, epoch.planned, runner.epochs)
        if self._wants_micro_batch_size and (size := runner.programs.micro_batch_size):
            self._size_micro_batches(runner.program_for(cursor, self), size, runner.state, cursor.peek())
            runner.book_collectives()
        # Kernels are compiled for the batch of their trial, and the last of an epoch is often smaller than the others.
        while self._wants_comparison or (self.wants_trial() and (left != 1 or epoch.stream.epoch_length == 1)):
            runner.programs.adopt(self._try_next(runner.program_for(cursor, self), runner.state, cursor.peek()))
            runner.book_collectives()

    def _size_micro_batches(self, program: Program, size: MicroBatchSize, state: State, shards: BatchShards) -> None:
        """Finds the largest micro-batch. After a restart it is no larger than before, and may have to be smaller."""

        def trial(rows: int) -> None:
            size.set(rows, count=1)
            program.wait_for(shards)

        most = int(np.max(shards.rows))
        with state.undoing():
            self.micro_batch_rows = memory.largest_micro_batch(self._job, most, self.micro_batch_rows or most, trial)
        size.set(self.micro_batch_rows)
        self._wants_micro_batch_size = False

    def expect(self, left: int | None, epoch_length: int | None, planned: int | None, epochs_done: int) -> None:
        """Estimates the steps to come, which decide whether tuning repays."""
        epochs = _ASSUMED_EPOCHS[bool(epochs_done)] if planned is None else planned
        self._steps_to_come = (left or 0) + epochs * (epoch_length or 0)
        if planned is None or epoch_length is None:  # what has run this long may run as long again
            self._steps_to_come = max(self._steps_to_come, self._steps)

    def config_for(self, step: DistributedStep) -> CompileConfig:
        """An earlier run's winner is used without a trial, once the steps to come repay its compilation."""
        if self._forces_native and step.may_be_native:
            return _NATIVE
        if not self.settled and self._record is None:
            described = reconcile.structure(step.graphs.step), step.example_rows, self._job.name, self._job.num_replicas
            self._record = Record(described, self._job.backend.devices)
            candidates = self._candidates(step)
            own = (self._record.read(), _NATIVE in candidates) if self._job.is_chief else (None, False)
            winner, has_native = self._job.broadcast(own)
            allowed = {CompileConfig(), *candidates} - {_NATIVE} | ({_NATIVE} if has_native else set())
            if winner and winner.config in allowed:
                self._winner = winner
            self._may_try_native = has_native and _NATIVE not in self._winner.tried
        winner = self._winner
        if not self.settled and self.config != winner.config and self._steps_to_come * winner.saving > winner.start_up:
            self.config = winner.config
            if self._job.broadcast(self._job.is_chief and _digest(step) in winner.compared):
                self._compared.add((step, self.config))
        if self._may_run(step):
            return self.config
        self._wants_comparison = True
        return self._given

    def note_new(self, program: Program) -> None:
        self._cold = True
        self._set_patience(program)
        trial_cost = _COMPILE_SECONDS + 4 * program.build_seconds
        self._own_estimates = trial_cost, costs.avoidable_seconds(program.step.graphs.step)

    def after_steps(self, epoch: Epoch) -> None:
        """Workers meet here, and from now on all go by the slowest one's time."""
        upkeep = epoch.runner.program.upkeep_seconds if epoch.runner.program else 0.0
        reports = self._job.exchange("the next steps", (epoch.seconds, upkeep, *self._own_estimates, self._cold))
        seconds, upkeep, self._trial_cost, self._overhead, cold = np.max(reports, axis=0).tolist()
        self._cold, epoch.slowest_seconds = False, 0.0 if cold else seconds
        if cold or not self._timed:
            return
        self._spent, self._steps = self._spent + seconds, self._steps + epoch.steps
        self._step_seconds = seconds / epoch.steps
        if self._options.steps_per_call is None:
            wanted = _CALL_SECONDS + _CALL_OVER_UPKEEP * upkeep
            self.steps_per_call = int(np.clip(wanted / self._step_seconds, 1, 8 * self.steps_per_call))

    def wants_trial(self) -> bool:
        """Whether what trials can be expected to save on the rest of the job exceeds their cost."""
        seconds, enough = self._step_seconds, _TRIAL_SECONDS / (1 if self._steps < _MANY_STEPS else 8)
        if self.settled or seconds is None or self._spent < enough or self.config != self._winner.config:
            return False
        least = _NATIVE_SAVING if self._may_try_native else 0.04 if self._job.backend.is_on_cpu else 0.2
        saving = self._steps_to_come * float(np.clip(self._overhead, least * seconds, seconds / 2))
        return saving > self._spent_on_trials + self._trial_cost + 8 * seconds

    def _try_next(self, best: Program, state: State, shards: BatchShards) -> Program:
        """Tries one more candidate. The variables are put back, and the batch is not used up."""
        if self._wants_comparison:
            self._wants_comparison = False
            return best if self._may_run(best.step) else self._confirm(best, state, shards)
        winner, started = self._winner, time.perf_counter()
        untried = [config for config in self._candidates(best.step) if config not in winner.tried]
        config = self._job.broadcast(untried[0] if untried else None)
        if config is None:
            self.settled = True
            return best
        winner.tried.append(config)
        self._may_try_native &= not config.is_native
        trial = self._trial(config, best, state, shards, is_timed=True)
        self._spent_on_trials += float(self._job.all_reduce(time.perf_counter() - started, "max"))
        if trial:
            assert self._step_seconds is not None
            best, start_up, ratio = trial
            self._winner = Winner(config, winner.saving + (1 - ratio) * self._step_seconds, start_up, winner.tried)
            self._step_seconds *= ratio
            self._take(best)
            if isinstance(best, NativeProgram) and best.has_few_other_ops and ratio < 1 - _NATIVE_SAVING / 2:
                winner.tried.extend(untried[1:])  # XLA would have nothing left to gain
        self._remember()
        return best

    def _may_run(self, step: DistributedStep) -> bool:
        return self.config == self._given or (step, self.config) in self._compared

    def _confirm(self, plain: Program, state: State, shards: BatchShards) -> Program:
        """The config has won elsewhere, so only its results are in question."""
        can_try = self._allows_trials(plain.step)
        trial = self._trial(self.config, plain, state, shards, is_timed=False) if can_try else None
        if trial is None:
            self.config, self._winner = self._given, Winner(self._given, 0.0, 0.0, [*self._winner.tried, self.config])
            return plain
        self._take(trial[0])
        self._remember()
        return trial[0]

    def _take(self, program: Program) -> None:
        self.config, self._cold = program.config, True
        self._compared.add((program.step, program.config))
        self._set_patience(program)
        if self._record and self._job.is_chief and (digest := _digest(program.step)):
            self._winner = dataclasses.replace(self._winner, compared=[digest, *self._winner.compared][:_MOST_DIGESTS])

    def _set_patience(self, program: Program) -> None:
        """Another size of batch gets kernels once it has lost as much time without them as they take to compile."""
        if isinstance(program, NativeProgram) and self._winner.saving > 0:
            program.patience = self._winner.start_up / self._winner.saving

    def _remember(self) -> None:
        if self._record and self._job.is_chief:
            self._record.write(self._winner)

    def _trial(
        self, config: CompileConfig, best: Program, state: State, shards: BatchShards, is_timed: bool
    ) -> tuple[Program, float, float] | None:
        """The program with that config, the seconds until its first step had run, and its time over the best one's.

        None if it is no faster, gives other results, or cannot be compiled.
        """
        started, start_up, ratio = time.perf_counter(), 0.0, 0.0
        try:
            with self._job.together("a trial of XLA", runs_steps=True):
                candidate = best.with_config(config)
                if is_timed:
                    with state.undoing():
                        candidate.wait_for(shards)
                        start_up = time.perf_counter() - started - best.build_seconds
                        start_up = float(self._job.all_reduce(start_up, "max"))
                        ratio = self._compare(candidate, best, shards)
                is_better = ratio < _MARGIN and agreement.give_same_result(self._job, state, best, candidate, shards)
        except (tf.errors.OpError, WorkerError, TypeError, ValueError) as error:
            if self._job.broken or self._job.has_ended(error):
                raise
            return None
        return (candidate, start_up, ratio) if is_better else None

    def _compare(self, candidate: Program, best: Program, shards: BatchShards) -> float:
        """The candidate's time over the best one's, interleaved, on the slowest worker."""
        assert self._step_seconds is not None
        repeats = int(np.clip(_TRIAL_SECONDS / self._step_seconds, 1, 200))
        # For a short step, calls from Python would hide what differs.
        is_looped = all(
            self._job.exchange("a trial", repeats >= _FEWEST_LOOPED and best.has_loop and candidate.has_loop)
        )
        cursor = Repeated(shards, best.spec)

        def seconds(program: Program, count: int = repeats) -> float:
            started, totals = time.perf_counter(), Totals()
            if is_looped:
                program.advance(cursor, count, totals)
                started += program.upkeep_seconds
            for _ in range(count - totals.steps):
                program.wait_for(shards)
                started += program.upkeep_seconds
            return time.perf_counter() - started

        for program in (best, candidate) if is_looped else (best,):
            seconds(program, 1)
        ratios: list[float] = []
        while len(ratios) < 2 or (len(ratios) < 5 and min(ratios) < _HOPELESS and max(ratios) > 1 / _HOPELESS):
            ratios.append(float(np.divide(*self._job.all_reduce(np.array([seconds(candidate), seconds(best)]), "max"))))
        return float(np.median(ratios))

    def _allows_trials(self, step: DistributedStep) -> bool:
        if costs.has_lasting_effects(step.graphs.step):  # a trial's steps are undone, but these would stay
            return False
        if self._job.backend.uses_nccl:  # a candidate that XLA cannot compile would end the job
            return False
        # Undoing a trial takes a copy of every variable.
        return step.compilation.sharded_bytes <= _MOST_SHARDED_BYTES * self._job.num_replicas

    def _candidates(self, step: DistributedStep) -> list[CompileConfig]:
        """The likeliest first."""
        graph, backend = step.graphs.step, self._job.backend
        if not self._allows_trials(step):
            return []
        optimizer = [CompileConfig("optimizer")] * step.graphs.trains
        if not step.has_fixed_shapes or self._options.recompute:  # XLA compiles again for each new shape
            return optimizer
        native = [_NATIVE] * (step.may_be_native and _native_setting() != "never")
        elementwise = [CompileConfig("elementwise")] * bool(xla_selection.library_kernels(graph))
        if backend.is_on_cpu and xla_selection.has_convolutions(graph):  # of which XLA's are mostly the slower
            return [*native, *elementwise, *optimizer, CompileConfig("model")]
        return [*native, CompileConfig("model"), *elementwise, *optimizer]


def _native_setting() -> str:
    if (setting := os.environ.get("TFPAR_NATIVE") or "auto") not in ("auto", "always", "never"):
        raise SetupError(f"TFPAR_NATIVE is {setting!r}. Set it to auto, always or never, or unset it.")
    return setting


def _digest(step: DistributedStep) -> str | None:
    """Of the step's ops and constants; None if those do not tell all."""
    trace = step.compilation.trace
    digest = digests.of_step(trace.function, {id(each.handle): index for index, each in enumerate(trace.variables)})
    return digest.text if digest.is_complete else None


def _processor() -> list[str] | str:
    """Its model and features, since hosts that share a home folder may differ."""
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return sorted({line for line in lines if line.startswith(("model name", "flags", "Features"))})
    return platform.processor()
