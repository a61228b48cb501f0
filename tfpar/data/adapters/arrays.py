"""Arrays as input. Each worker copies only its own rows, a block of batches at a time."""

import dataclasses
import itertools
import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfpar._digests import repr_digest
from tfpar.backends import devices
from tfpar.backends.communicator import Communicator
from tfpar.data.adapters import columns
from tfpar.data.adapters.iterables import ChiefsBatches
from tfpar.data.batch_shards import Batch, BatchShards, cut, spec_of
from tfpar.data.digests import fingerprints
from tfpar.data.digests.contents import Contents
from tfpar.data.source import INDEX_SPEC, Cursor, Source, first_index

# Large enough to hide the cost of a graph call, small enough for the allocator to reuse the memory.
_BLOCK_BYTES = 16 * 2**20
_BLOCK_BATCHES = 1024
# Each local replica's rows for many batches, each shard's bounds in those rows, and each batch's row counts.
_Block: TypeAlias = tuple[tuple[Batch, ...], tf.Tensor, tf.Tensor]


class Arrays(Source):
    def __init__(self, job: Communicator, x: object, batch_size: int | None, steps: int | None, shuffle: bool) -> None:
        self._job = job
        self.columns = tf.nest.map_structure(columns.as_column, x)
        self.size = common_length(self.columns)
        self.batch_size: int = batch_size or (math.ceil(self.size / steps) if steps else 32)
        self.length: int = math.ceil(self.size / self.batch_size)
        self._shuffle = shuffle
        self._is_alike = True  # on all workers

    def facts(self) -> dict[str, object]:
        shapes = tf.nest.map_structure(lambda c: None if c is None else str(tuple(c.shape)), self.columns)
        return {"the arrays' shapes": str(shapes), "batch size": self.batch_size, "shuffle": self._shuffle}

    def sync(self) -> None:
        if self._job.num_workers > 1:
            sampled = repr(self._sampled(fingerprints.QUICK))
            self._is_alike = len(set(self._job.exchange("array contents", sampled))) == 1

    def fingerprint(self, budget: int = fingerprints.THOROUGH) -> fingerprints.Fingerprint:
        if not self._job.is_chief:
            return fingerprints.Fingerprint()
        return fingerprints.completed(self._sampled(budget), Contents().of_arrays(self.columns))

    def _sampled(self, budget: int) -> fingerprints.Fingerprint:
        found = fingerprints.of_columns(self.columns, budget)
        return found | fingerprints.Fingerprint(hints={fingerprints.ORDER: repr_digest((found.hints, self._shuffle))})

    def sample(self) -> Batch:
        return self.take(np.arange(min(self.size, self.batch_size)))

    def open(self, number: int, seed: int, skip: int) -> Cursor:
        generator = np.random.default_rng([seed, number])
        order, size = generator.permutation(self.size) if self._shuffle else np.arange(self.size), self.batch_size
        if self._is_alike:
            return _Blocks(self, order, skip)
        batches = (self.take(order[start : start + size]) for start in range(skip * size, self.size, size))
        return ChiefsBatches(self._job, self.replicas, batches)

    def take(self, indices: np.ndarray) -> Batch:
        with tf.device(devices.CPU):
            return tf.nest.map_structure(lambda column: columns.take(column, indices), self.columns)


def common_length(data: object) -> int:
    """The number of rows that all of the columns have."""
    shapes = [tuple(column.shape) for column in tf.nest.flatten(data) if column is not None]
    if not shapes or not all(shapes):
        raise ValueError("The data has no rows. Pass arrays whose first axis counts the examples.")
    lengths = [shape[0] for shape in shapes]
    if len(set(lengths)) > 1:
        raise ValueError(
            f"The arrays differ in length: {', '.join(map(str, lengths))} rows. Give x, y and sample_weight "
            "the same number of rows, one for each example."
        )
    if not lengths[0]:
        raise ValueError("The data is empty: its arrays have 0 rows. Check how it was loaded or filtered.")
    return int(lengths[0])


@dataclasses.dataclass(frozen=True)
class _BlockReader:
    """`fixed` is a block, and `carry` the index of a batch in it."""

    gpus: tuple[str, ...]  # that hold the block's rows

    def ready(self, fixed: _Block, carry: tf.Tensor) -> tf.Tensor:
        return carry < tf.shape(fixed[2])[0]

    def read(self, fixed: _Block, carry: tf.Tensor) -> BatchShards:
        blocks, bounds, rows = fixed
        spans = [slice(*tf.unstack(pair)) for pair in tf.unstack(tf.gather(bounds, carry))]
        batches = tuple(map(cut, blocks, spans, self.gpus or itertools.repeat(None)))
        return BatchShards.of_one_length(batches, tf.gather(rows, carry))

    def advance(self, fixed: _Block, carry: tf.Tensor) -> tf.Tensor:
        return carry + 1


class _Blocks(Cursor):
    """Gathers the next block on a thread while the graph trains on this one."""

    def __init__(self, source: Arrays, order: np.ndarray, skip: int) -> None:
        replicas = source.replicas
        self.reader, self._source, self._order = _BlockReader(replicas.gpus), source, order
        row_bytes = sum(columns.bytes_per_row(c) for c in tf.nest.flatten(source.columns) if c is not None)
        local_rows = int(max(replicas.rows(source.batch_size))) * len(replicas.local)
        self._most = int(np.clip(_BLOCK_BYTES / max(1, row_bytes * local_rows), 1, _BLOCK_BATCHES))
        self._next, self._stop, self._filled = skip, source.length, 0
        self._pool = ThreadPoolExecutor(1, "tfpar-arrays")
        self._coming: Future[_Block] | None = None
        self._end = skip  # of the block in `fixed`

    def allow(self, batches: int | None) -> None:
        length = self._source.length
        self._stop = length if batches is None else min(length, self._next + batches)

    def fill(self) -> bool:
        if self.fixed is not None and int(self.carry) < self._filled:
            return True
        if self._coming:
            block = self._coming.result()
        elif batches := self._claim(max(1, self._most // 8)):  # the first is waited for, so is small
            block = self._gather(batches)
        else:
            return False
        first, self.fixed, self._end = self.fixed is None, block, self._next
        self._coming = self._pool.submit(self._gather, batches) if (batches := self._claim(self._most)) else None
        self.carry, self._filled = first_index(), len(self.fixed[2])
        if first:
            self.specs = spec_of(self.fixed, any_rows=True), INDEX_SPEC
        return True

    def ratios_changed(self) -> None:
        self._next = self._end - (0 if self.fixed is None else self._filled - int(self.carry))
        self._end, self.fixed, self._coming = self._next, None, None

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def _claim(self, count: int) -> range:
        batches = range(self._next, min(self._next + count, self._stop))
        self._next += len(batches)
        return batches

    def _gather(self, batches: range) -> _Block:
        size, replicas = self._source.batch_size, self._source.replicas
        members = [self._order[batch * size : (batch + 1) * size] for batch in batches]
        rows = np.array([replicas.rows(len(indices)) for indices in members], np.int32)
        blocks, bounds = [], []
        for replica in replicas.local:
            shards = [indices[replicas.span(each, replica)] for indices, each in zip(members, rows, strict=True)]
            edges = np.cumsum([0, *map(len, shards)], dtype=np.int32)
            blocks.append(self._source.take(np.concatenate(shards)))
            bounds.append(np.stack([edges[:-1], edges[1:]], 1))
        with tf.device(devices.CPU):
            return replicas.to_gpus(tuple(blocks)), tf.constant(np.stack(bounds, 1)), tf.constant(rows)
