"""The outer loop behind `fit`, `evaluate`, `predict` and `Loop`: a runner steps, and monitors and observers watch."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator

from tfpar.backends.communicator import Communicator
from tfpar.data.source import Source
from tfpar.data.stream import Stream
from tfpar.runtime.program import CompileConfig
from tfpar.runtime.results import Totals
from tfpar.runtime.runner import Epoch, Monitor, Runner, SeenShapes
from tfpar.runtime.stopwatch import Stopwatch
from tfpar.runtime.tracing.trace import StepSpec
from tfpar.runtime.tuning.autotuner import Autotuner
from tfpar.runtime.tuning.balancing import Balancer

INPUT_ADVICE = (
    "Cache what is decoded, and prepare it in parallel: tfpar.data.pipeline and image_folder do both, and a "
    "tf.data.Dataset takes .cache() and num_parallel_calls=tf.data.AUTOTUNE."
)
_LEAST_SECONDS, _LEAST_STEPS, _LEAST_FRACTION = 1.0, 5, 0.5
_CALLS_BETWEEN_LOOKS = 32
_EXPECTED_CALLS = (0, 20, 1000)


class Observer:
    """A caller's code, such as callbacks or checkpoints. It runs between graph calls, alike on every worker."""

    stride: int | None = None  # the most steps that may pass between calls; None leaves it to the tuner

    def before(self, totals: Totals) -> None:
        pass

    def after(self, totals: Totals) -> bool:
        """Returns True, on every worker alike, to end the epoch."""
        return False

    def steps_until_due(self) -> int | None:
        """How soon `after` must be called, for an observer that acts at certain steps."""
        return None


class Observers(Observer):
    """Several, in order. Once one ends the epoch, the later ones are not called."""

    def __init__(self, *members: Observer | None) -> None:
        self._members = [member for member in members if member]
        self.stride = min(filter(None, (member.stride for member in self._members)), default=None)

    def before(self, totals: Totals) -> None:
        for member in self._members:
            member.before(totals)

    def after(self, totals: Totals) -> bool:
        return any(member.after(totals) for member in self._members)

    def steps_until_due(self) -> int | None:
        return min(filter(None, (member.steps_until_due() for member in self._members)), default=None)


@dataclasses.dataclass(frozen=True)
class RunState:
    """What a checkpoint keeps of a run besides its variables and totals. None means not known, or not yet chosen."""

    shapes: SeenShapes | None
    config: CompileConfig | None
    micro_batch_rows: int | None


class Driver:
    def __init__(self, job: Communicator, current_step: Callable[[], StepSpec]) -> None:
        self.runner = runner = Runner(job, current_step)
        self._tuner = Autotuner(job, runner.step_spec)
        self._balancer = Balancer(job, runner.step_spec.options.shares)
        self._calls = 0
        self._monitors = self._balancer, _DriftCheck(), StarvationWatch(job, runner.stopwatch)

    @property
    def tuner(self) -> Autotuner:
        """A step that was traced again is tuned afresh."""
        if self._tuner.step_spec is not self.runner.step_spec:
            self._tuner = Autotuner(self.runner.job, self.runner.step_spec)
        return self._tuner

    def prepare(self, source: Source, needs_variables: bool = False) -> None:
        if self._balancer.ratios:
            source.set_ratios(self._balancer.ratios)
        self.runner.prepare(source, needs_variables)

    def expected_calls(self) -> int:
        """Counts a call of `evaluate` or `predict`, and guesses how many more follow. Repeated ones are a service's."""
        self._calls += 1
        return _EXPECTED_CALLS[min(self._calls, len(_EXPECTED_CALLS)) - 1]

    def run(self, stream: Stream, observer: Observer, planned: int | None, resumed: Totals | None = None) -> Totals:
        """One epoch, which `planned` more may follow. `resumed` continues one that a checkpoint has restored."""
        runner, section = self.runner, self.runner.stopwatch.section
        with runner.in_epoch(stream, planned, resumed) as epoch:
            cursor, totals, epoch.has_batch_hooks = epoch.cursor, epoch.totals, observer.stride is not None
            while not epoch.stopped and (left := stream.steps_left(totals.steps)) != 0 and runner.has_batch(cursor):
                due = observer.steps_until_due()
                with section("callbacks"):
                    observer.before(totals)
                    runner.build_if_requested(epoch)
                tuner = self.tuner
                with section("start-up"):
                    tuner.before_steps(epoch, left)
                runner.advance(epoch, min(filter(None, (left, observer.stride or tuner.steps_per_call, due))), tuner)
                for monitor in tuner, *self._monitors:
                    monitor.after_steps(epoch)
                with section("callbacks"):
                    epoch.stopped = observer.after(totals)
            runner.end_epoch(epoch)
            for monitor in self._monitors:
                monitor.after_epoch(epoch)
        return totals

    def snapshot(self) -> RunState:
        tuner = self.tuner
        return RunState(self.runner.seen_shapes(), tuner.choice, tuner.micro_batch_rows)

    @contextlib.contextmanager
    def restoring(self, saved: RunState) -> Iterator[None]:
        """The block builds the step and sets its variables. Tracing needs the shapes, and would reset the tuner."""
        if saved.shapes:
            self.runner.restore_shapes(saved.shapes)
        yield
        self.tuner.adopt(saved.config, saved.micro_batch_rows)


class _DriftCheck(Monitor):
    """Only the user's Python can make replicas differ by more than rounding, which the next epoch's sync evens out.

    Reading all variables is slow for large tables, so without such code it checks epochs 1, 2, 4, ... and the last.
    """

    def after_epoch(self, epoch: Epoch) -> None:
        runner = epoch.runner
        is_due = not epoch.planned or (runner.epochs + 1).bit_count() == 1 or epoch.has_batch_hooks
        if runner.program and runner.step_spec.returns != "outputs" and (is_due or runner.has_lasting_effects):
            runner.state.refuse_drift(epoch.totals.steps)
        if epoch.planned and not epoch.stopped and epoch.trains:
            runner.state.watch()


class StarvationWatch(Monitor):
    def __init__(self, job: Communicator, stopwatch: Stopwatch) -> None:
        self._job, self._stopwatch = job, stopwatch
        self._calls, self._warned, self._before = 0, False, self._reading()

    def after_epoch(self, epoch: Epoch) -> None:
        self.after_steps(epoch, is_last=True)

    def after_steps(self, epoch: Epoch, is_last: bool = False) -> None:
        if epoch.fills_cache or epoch.runner.step_spec.options.profile or not epoch.trains:
            self._before = self._reading()
            return
        self._calls += 1
        if self._warned or not (is_last or self._calls % _CALLS_BETWEEN_LOOKS == 0):
            return
        waited, total, steps = (now - before for now, before in zip(self._reading(), self._before, strict=True))
        fraction = waited / total if waited >= _LEAST_SECONDS and steps >= _LEAST_STEPS else 0
        fraction = max(self._job.exchange("the wait for input", fraction))
        self._warned = fraction >= _LEAST_FRACTION
        if self._warned and self._job.is_chief:
            warnings.warn(
                f"Training is input-bound: it waits for data {fraction:.0%} of the time, so more devices will not "
                f"help. {INPUT_ADVICE} profile=True tells more.",
                stacklevel=2,
            )

    def _reading(self) -> tuple[float, float, int]:
        seconds = self._stopwatch.seconds
        return seconds["input"], seconds["input"] + seconds["compute"] + seconds["callbacks"], self._stopwatch.steps
