"""Warns, once, of a job that plainly waits for its input."""

import warnings

from tfpar.backends.communicator import Communicator
from tfpar.runtime.stopwatch import Stopwatch

INPUT_ADVICE = (
    "Cache what is decoded, and prepare it in parallel: tfpar.data.pipeline and image_folder do both, and a "
    "tf.data.Dataset takes .cache() and num_parallel_calls=tf.data.AUTOTUNE."
)
_LEAST_SECONDS, _LEAST_STEPS, _LEAST_SHARE = 1.0, 5, 0.5
_CALLS_BETWEEN_LOOKS = 32


class StarvationWatch:
    """All workers call it at the same points."""

    def __init__(self, job: Communicator, stopwatch: Stopwatch) -> None:
        self._job, self._stopwatch = job, stopwatch
        self._calls, self._warned = 0, False
        self.start_again()

    def start_again(self) -> None:
        self._before = self._reading()

    def look(self, end_of_pass: bool) -> None:
        self._calls += 1
        if self._warned or not (end_of_pass or self._calls % _CALLS_BETWEEN_LOOKS == 0):
            return
        waited, total, steps = (now - before for now, before in zip(self._reading(), self._before, strict=True))
        share = waited / total if waited >= _LEAST_SECONDS and steps >= _LEAST_STEPS else 0
        share = max(self._job.exchange("the wait for input", share))
        self._warned = share >= _LEAST_SHARE
        if self._warned and self._job.is_chief:
            warnings.warn(
                f"Training is input-bound: it waits for data {share:.0%} of the time, so more devices will not help. "
                f"{INPUT_ADVICE} profile=True tells more.",
                stacklevel=2,
            )

    def _reading(self) -> tuple[float, float, int]:
        seconds = self._stopwatch.seconds
        return seconds["input"], seconds["input"] + seconds["compute"] + seconds["callbacks"], self._stopwatch.steps
