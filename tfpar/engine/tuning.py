"""Chooses steps per call, XLA and the micro-batch by measuring them. All workers reach the same choice."""

import time
import warnings

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends.communicator import Communicator
from tfpar.data.shares import Shares, row_leaves
from tfpar.engine import memory
from tfpar.engine.program import Program
from tfpar.engine.state import State
from tfpar.engine.step import PieceSize
from tfpar.engine.tracing import Work
from tfpar.errors import WorkerError
from tfpar.graph import costs

# Long enough to hide Python, short enough for progress bars, signals and checkpoints.
_CALL_SECONDS = 0.3
_UNTIMED_STEPS_PER_CALL = 32
# A Loop cannot know how often it will run.
_ASSUMED_EPOCHS = 10
_SECONDS_PER_OP = 1.5e-6  # the executor's overhead, which is what XLA most surely saves
_COMPILE_SECONDS = 0.6
_TRIAL_SECONDS = 0.04
_MARGIN = 0.97  # a candidate must beat noise


class Tuner:
    def __init__(self, job: Communicator, work: Work) -> None:
        self._job, self._options = job, (options := work.options)
        self._timed = not _private.op_determinism_enabled()
        self.xla = "off" if options.xla == "auto" or options.run_eagerly else options.xla
        self.settled = options.xla != "auto" or options.run_eagerly or not self._timed or work.returns == "outputs"
        if self.xla == "model" and options.recompute:
            warnings.warn(
                "XLA compiles only the optimizer of this step, because it would merge what `recompute` repeats with "
                "the forward pass again.",
                stacklevel=2,
            )
            self.xla = "optimizer"
        self.steps_per_call = options.steps_per_call or (2 if self._timed else _UNTIMED_STEPS_PER_CALL)
        self._step_seconds: float | None = None
        self._trial_cost = self._overhead = self._spent = 0.0
        self._cold = True  # the next call includes tracing or compiling
        self.wants_piece_size = options.sizes_pieces
        self.piece_rows: int | None = None

    def adopt(self, xla: str | None, piece_rows: int | None) -> None:
        """Takes over the choices that the job had made before a restart."""
        if xla is not None and not self.settled and not (xla == "model" and self._options.recompute):
            self.xla, self.settled = xla, True
        self.piece_rows = piece_rows

    def size_pieces(self, program: Program, size: PieceSize, state: State, shares: Shares) -> None:
        """Finds the largest micro-batch. After a restart it is no larger than before, and may have to be smaller."""

        def trial(rows: int) -> None:
            size.set(rows, pieces=1)
            program.once(shares).numpy()

        share = int(np.max(shares.rows))
        with state.undoing():
            self.piece_rows = memory.largest_piece(self._job, share, self.piece_rows or share, trial)
        size.set(self.piece_rows)
        self.wants_piece_size = False

    def note_new(self, program: Program) -> None:
        self._cold = True
        self._trial_cost = _COMPILE_SECONDS + 4 * program.build_seconds
        self._overhead = costs.count_ops(program.step.graphs.step) * _SECONDS_PER_OP

    def record(self, steps: int, seconds: float) -> None:
        """Takes the time of one call. It is also where workers meet between calls."""
        reports = self._job.exchange("the next steps", (seconds, self._trial_cost, self._overhead, self._cold))
        seconds, self._trial_cost, self._overhead, cold = np.max(reports, axis=0).tolist()
        self._cold = False
        if cold or not self._timed:
            return
        self._spent += seconds
        self._step_seconds = seconds / steps
        if self._options.steps_per_call is None:
            wanted = _CALL_SECONDS / self._step_seconds
            self.steps_per_call = int(np.clip(wanted, 1, 8 * self.steps_per_call))

    def wants_trial(self, left: int | None, epoch_length: int | None, planned: int | None) -> bool:
        """Whether what XLA can be expected to save on the rest of the job exceeds the cost of trying it."""
        if self.settled or self._step_seconds is None or self._spent < _TRIAL_SECONDS:
            return False
        epochs = _ASSUMED_EPOCHS if planned is None else planned
        remaining = ((left or 0) + epochs * (epoch_length or 0)) * self._step_seconds
        if planned is None or epoch_length is None:
            remaining = max(remaining, self._spent)  # what has run this long may run as long again
        least = 0.2 if "GPU" in self._job.backend.devices[0] else 0.04
        saving = remaining * float(np.clip(self._overhead / self._step_seconds, least, 0.5))
        return saving > self._trial_cost + 8 * self._step_seconds

    def choose(self, current: Program, state: State, shares: Shares) -> Program:
        """Times each candidate on one batch. The variables are put back, and the batch is not used up."""
        self.settled, best = True, current
        with state.undoing():
            for xla in self._job.broadcast(self._candidates(current)):
                try:
                    with self._job.together("a trial of XLA"):
                        candidate = current.with_xla(xla)
                        candidate.once(shares).numpy()
                        ratio = self._compare(candidate, best, shares)
                except (tf.errors.OpError, WorkerError, TypeError, ValueError) as error:
                    if self._job.broken or self._job.has_ended(error):
                        raise
                    continue  # XLA cannot compile this step
                best = candidate if ratio < _MARGIN else best
                if ratio < 0.8:
                    break
        self.xla, self._cold = best.xla, best is not current
        return best

    def _compare(self, candidate: Program, best: Program, shares: Shares) -> float:
        """The candidate's time over the best one's, interleaved, on the slowest worker."""
        assert self._step_seconds is not None
        repeats = int(np.clip(_TRIAL_SECONDS / self._step_seconds, 1, 50))
        best.once(shares).numpy()
        seconds = np.zeros((4, 2))
        for turn in seconds:
            for index, program in enumerate((candidate, best)):
                started = time.perf_counter()
                for _ in range(repeats):
                    program.once(shares).numpy()
                turn[index] = time.perf_counter() - started
        slowest = self._job.all_reduce(seconds, "max")
        return float(np.median(slowest[:, 0] / slowest[:, 1]))

    def _candidates(self, program: Program) -> list[str]:
        graphs = program.step.graphs
        if costs.has_lasting_effects(graphs.step):  # a trial's steps are undone, but these would stay
            return []
        # XLA compiles again for each new shape.
        specs = row_leaves(program.spec.batches)
        is_fixed = all(isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined() for spec in specs)
        return ["model"] * (is_fixed and not self._options.recompute) + ["optimizer"] * graphs.trains
