"""The order in which a table is read: shuffled in bounded memory, and the same for any number of workers.

The table is cut into a few consecutive ranges. Each is a *stream*, and fills the same places (lanes) of every global
batch. So a batch has rows from all over the table, and a worker reads only the streams of its own lanes. A stream reads
its parts in a random order, and shuffles the rows of a *window* of steps. Any step can be reached without those before.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tfpar.data.pipelines.lanes import Lanes
from tfpar.data.tables.table import Table

_WINDOW_BYTES = 32 * 2**20  # of all streams together
_FEWEST_STREAMS, _MOST_STREAMS = 4, 16


class _Stream:
    """Rows `start` to `stop` of the table."""

    def __init__(self, table: Table, columns: Sequence[str], start: int, stop: int, seeds: list[int] | None) -> None:
        self._table, self._columns, self.size = table, columns, stop - start
        ends = np.cumsum(table.parts)
        firsts, lasts = np.maximum(ends - table.parts, start), np.minimum(ends, stop)
        parts = np.flatnonzero(firsts < lasts)
        self._parts = parts if seeds is None else np.random.default_rng(seeds).permutation(parts)
        self._skipped, self._rows = (firsts - ends + table.parts)[self._parts], (lasts - firsts)[self._parts]
        self._position, self._unread = -1, list[pa.Table]()
        self._coming: Iterator[pa.Table] = iter(())

    def take(self, start: int, count: int) -> list[pa.Table]:
        if start != self._position:
            self._coming, self._unread = self._from(start), []
        taken, self._position = [], -1
        missing = count = min(count, self.size - start)
        while missing > 0:
            rows = self._unread.pop() if self._unread else next(self._coming, None)
            if rows is None:
                raise ValueError("The table has fewer rows than it had at first. It must always give the same ones.")
            taken.append(rows[:missing])
            self._unread += [rows[missing:]] if len(rows) > missing else []
            missing -= len(taken[-1])
        self._position = start + count
        return taken

    def _from(self, position: int) -> Iterator[pa.Table]:
        for part, first, count in zip(self._parts.tolist(), self._skipped.tolist(), self._rows.tolist(), strict=True):
            start, stop, position = first + position, first + count, max(0, position - count)
            for rows in self._table.read(part, self._columns) if start < stop else ():
                if start < len(rows):
                    yield rows[max(0, start) : stop]
                start, stop = start - len(rows), stop - len(rows)
                if stop <= 0:
                    break


class Pass:
    """One worker's rows of each batch, in one pass. Without `seeds`, the batches have the table's own order."""

    def __init__(self, table: Table, columns: Sequence[str], lanes: Lanes, seeds: list[int] | None) -> None:
        self._lanes, self._seeds, width = lanes, seeds, min(lanes.batch_size, lanes.size)
        row_bytes = sum(each.nbytes for each in table.sample) / sum(map(len, table.sample))
        self.window = _power_of_two(_WINDOW_BYTES / (max(8, row_bytes) * width))  # in steps
        count = 1
        if seeds is not None and lanes.steps > self.window:
            count = min(width, _power_of_two(np.clip(len(table.parts), _FEWEST_STREAMS, _MOST_STREAMS)))
        bounds = np.arange(count + 1) * width // count
        last_batch = lanes.size - (lanes.steps - 1) * width
        starts = ((lanes.steps - 1) * bounds + np.minimum(bounds, last_batch)).tolist()
        self._streams = {
            range(*bounds[k : k + 2]): _Stream(table, columns, starts[k], starts[k + 1], seeds and [*seeds, k + 1])
            for k in range(count)
            if bounds[k] < lanes.span.stop and lanes.span.start < bounds[k + 1]
        }
        self._held: tuple[int, pa.Table, np.ndarray] | None = None

    def rows(self, start: int, stop: int, borrows: bool) -> pa.Table:
        """Those of these steps, which lie in one window. With `borrows`, a last batch that has none gets any row."""
        number = start // self.window
        if self._held is None or self._held[0] != number:
            self._held = None
            self._held = number, *self._read(number)
        _, window, places = self._held
        chosen = places[start - number * self.window : stop - number * self.window].ravel()
        taken = window.take(chosen[chosen >= 0])
        if borrows and stop >= self._lanes.steps and places[-1, 0] < 0:
            first = next(iter(self._streams.values())).take(0, 1)
            return pa.concat_tables([taken, *first])
        return taken

    def _read(self, number: int) -> tuple[pa.Table, np.ndarray]:
        """A window's rows, and for each of its steps the row in each of this worker's lanes; -1 for none."""
        own, first = self._lanes.span, number * self.window
        steps, tables, places, offset = min(self.window, self._lanes.steps - first), [], [], 0
        for span, stream in self._streams.items():
            tables += (taken := stream.take(first * len(span), steps * len(span)))
            count, order = sum(map(len, taken)), np.full(steps * len(span), -1)
            generator = self._seeds and np.random.default_rng([*self._seeds, span.stop, number + 1])
            order[:count] = offset + (generator.permutation(count) if generator else np.arange(count))
            places.append(order.reshape(steps, -1)[:, max(0, own.start - span.start) : own.stop - span.start])
            offset += count
        tables = tables or [each[:0] for each in stream.take(0, 1)]
        return pa.concat_tables(tables).combine_chunks(), np.concatenate(places, 1)


def _power_of_two(number: float) -> int:
    """The largest that is not above it, and at least one."""
    return 1 << max(0, math.floor(math.log2(number)))
