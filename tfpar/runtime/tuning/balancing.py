"""`shares="auto"`: moves rows to the faster replicas, until all are busy for equally long."""

from collections.abc import Sequence

import numpy as np

from tfpar.backends.communicator import Communicator
from tfpar.data.batch_shards import ShardRatios
from tfpar.runtime.runner import Epoch, Monitor

# The seconds of training between two looks. New ratios make XLA compile again, so looks get rarer.
_FIRST_WINDOW, _LONGEST_WINDOW = 0.5, 30.0
_LEAST_GAIN = 0.04
_LEAST_WEIGHT = 0.05  # of an even batch shard, so that a replica's speed can still be measured


class Balancer(Monitor):
    """Holds the weights of `shares=`. With "auto", all workers call `add` and `look` together."""

    def __init__(self, job: Communicator, shares: Sequence[float] | str | None) -> None:
        self._job = job
        self.ratios: ShardRatios | None = None
        if shares is not None and not isinstance(shares, str) and len(shares) != job.num_replicas:
            raise ValueError(
                f"shares has {len(shares)} weights, but the job has {job.num_replicas} replica(s). Pass one weight for "
                'each replica, in rank order, or "auto".'
            )
        if shares is not None and job.num_replicas > 1:
            is_auto = isinstance(shares, str)
            self.ratios = ShardRatios([1.0] * job.num_replicas if isinstance(shares, str) else shares, is_auto)
        self._window = _FIRST_WINDOW
        self._start_again()

    def _start_again(self) -> None:
        self._steps, self._rows, self._seconds, self._busy = 0, 0, 0.0, np.zeros(len(self._job.backend.devices))
        self._has_warmed_up = False  # the first call with new ratios also compiles

    def after_steps(self, epoch: Epoch) -> None:
        for call in epoch.calls:
            self.add(*call)
        if self.look(epoch.slowest_seconds):
            epoch.cursor.ratios_changed()

    def add(self, steps: int, rows: int, seconds: float, waits: Sequence[float]) -> None:
        """Takes one graph call, and how long each of this process's replicas was in collectives."""
        if self._has_warmed_up:
            self._steps, self._rows = self._steps + steps, self._rows + rows
            self._busy = self._busy + np.maximum(seconds - np.asarray(waits), 1e-3 * seconds)
        self._has_warmed_up = True

    def look(self, seconds: float) -> bool:
        """Whether the weights have changed. `seconds` have passed since the last look, the same on every worker."""
        self._seconds += seconds
        if self.ratios is None or not self.ratios.may_change or self._seconds < self._window:
            return False
        steps, busy = zip(*self._job.exchange("the replicas' speeds", (self._steps, self._busy)), strict=True)
        if min(steps) < 3:
            return False
        total = round(self._rows / self._steps)
        weights = balanced(self.ratios.rows(total), np.concatenate(busy))
        self._window = min(1.5 * self._window, _LONGEST_WINDOW)
        self._start_again()
        if weights is not None:
            self.ratios.change(weights)
        return weights is not None


def balanced(rows: np.ndarray, busy: np.ndarray) -> list[float] | None:
    """Weights in proportion to the replicas' speeds; None unless the slowest would then finish clearly sooner."""
    speeds = np.maximum(rows, 1) / busy
    weights = np.maximum(speeds / speeds.mean(), _LEAST_WEIGHT).tolist()
    longest = np.max(ShardRatios(weights).rows(int(rows.sum())) / speeds)
    return weights if longest < (1 - _LEAST_GAIN) * np.max(rows / speeds) else None
