"""A quantity that grows with the batch, known at a few sizes."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Samples:
    """Straight between the sizes, and beyond the largest."""

    rows: list[int]
    values: list[float]

    def at(self, rows: float) -> float:
        within = float(np.interp(rows, self.rows, np.maximum.accumulate(self.values)))
        return within + self._slope * max(0, rows - self.rows[-1])

    def most_rows_within(self, limit: float) -> int:
        low, high = 0, 2**31
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.at(middle) <= limit else (low, middle)
        return low

    @property
    def _slope(self) -> float:
        (before, last), (less, more) = [0, *self.rows][-2:], [0, *self.values][-2:]
        return (more - less) / (last - before) if more > less else more / last
