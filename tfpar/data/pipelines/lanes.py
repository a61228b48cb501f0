"""The order of a pipeline: shuffled, the same for any number of workers, and each example on one worker.

Place j of every global batch is a *lane*, and takes the examples whose index is j modulo the batch
size. A worker owns some lanes, so it reads and caches only their examples. Each lane is shuffled on its
own for each pass.
"""

import dataclasses
import functools
import math

import numpy as np

from tfpar.data.batch_shards import Replicas, ShardRatios


@dataclasses.dataclass(frozen=True)
class Lanes:  # its `repr` goes into the key of a cache
    size: int  # examples in all
    batch_size: int
    workers: int
    rank: int
    ratios: tuple[float, ...] = dataclasses.field(default=(), repr=False)  # of the workers' shards, if unequal
    neighbours: int = dataclasses.field(default=1, repr=False, compare=False)  # workers whose caches share this host

    @property
    def steps(self) -> int:
        return math.ceil(self.size / self.batch_size)

    @property
    def span(self) -> slice:
        """This worker's lanes. One that has none reads the first, for the rows that it borrows."""
        return Replicas(self.workers, ()).span(self._widths, self.rank)

    @functools.cached_property
    def _widths(self) -> np.ndarray:
        ratios = ShardRatios(self.ratios) if self.ratios else None
        return Replicas(self.workers, (), ratios).rows(min(self.batch_size, self.size))

    def on_one_worker(self) -> "Lanes":
        return dataclasses.replace(self, workers=1, rank=0, ratios=())

    @property
    def width(self) -> int:
        return self.span.stop - self.span.start

    def rows(self) -> np.ndarray:
        """Each worker's row count in each batch."""
        full = self._widths
        totals = np.minimum(self.batch_size, self.size - self.batch_size * np.arange(self.steps))
        return np.clip(totals[:, None] - (np.cumsum(full) - full), 0, full).astype(np.int32)

    def members(self) -> np.ndarray:
        """The indices of this worker's examples, ascending."""
        indices = self.batch_size * np.arange(self.steps)[:, None] + np.arange(self.span.start, self.span.stop)
        return indices[indices < self.size]

    def order(self, generator: np.random.Generator | None) -> np.ndarray:
        """Indices into `members` for one pass, `width` to a batch. A last batch with no rows borrows one."""
        keys = np.zeros((self.steps, min(self.batch_size, self.size)))
        if generator is not None:
            keys = generator.random(keys.shape)
        keys[-1, self.size - (self.steps - 1) * self.batch_size :] = np.inf  # lanes that end a batch early
        places = np.argsort(keys[:, self.span], axis=0, kind="stable") * self.width + np.arange(self.width)
        order = places[places < len(self.members())]
        return order if len(order) > (self.steps - 1) * self.width else np.append(order, 0)
