"""Warns, once, of a job that plainly waits for its input."""

import warnings

from tfpar.backends.communicator import Communicator
from tfpar.runtime.runner import Epoch, Monitor
from tfpar.runtime.stopwatch import Stopwatch

INPUT_ADVICE = (
    "Cache what is decoded, and prepare it in parallel: tfpar.data.pipeline and image_folder do both, and a "
    "tf.data.Dataset takes .cache() and num_parallel_calls=tf.data.AUTOTUNE."
)
_LEAST_SECONDS, _LEAST_STEPS, _LEAST_FRACTION = 1.0, 5, 0.5
_CALLS_BETWEEN_LOOKS = 32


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
