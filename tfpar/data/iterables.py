"""Batches that Python produces: generators, iterators and PyDatasets.

Nothing says that workers' generators yield the same batches, so each batch is compared. Where they
differ, the chief's is sent to all, and every example is still trained on once.
"""

import collections
import concurrent.futures
import itertools
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar.backends import devices
from tfpar.backends.communicator import Communicator, by_rank
from tfpar.data import columns
from tfpar.data.shares import Replicas, checksum, count_rows, has_one_length, spec_of
from tfpar.data.source import INDEX_SPEC, Cursor, OneBatch, Source

_READ_AHEAD = 4


def as_tensors(batch: Any) -> Any:
    """A batch as it comes from user code, with tensors for arrays and tuples for lists."""

    def convert(leaf: Any) -> Any:
        if leaf is None or tf.is_tensor(leaf):
            return leaf
        column = columns.as_column(leaf)
        return column if tf.is_tensor(column) else tf.convert_to_tensor(column)

    with tf.device(devices.CPU):
        return tf.nest.map_structure(convert, keras.tree.lists_to_tuples(batch))


class _FromPython(Source):
    def facts(self) -> dict[str, Any]:
        sample = self.sample()
        return {
            "batches in a pass": self.length,
            "batch size": None if sample is None else count_rows(sample),
        }


class PythonBatches(_FromPython):
    """Any iterable of batches. An iterator goes on where it was; others start again for each pass."""

    def __init__(self, job: Communicator, batches: Iterable[Any]) -> None:
        self._job, self._batches = job, batches
        self._peeked: list[Any] = []
        self._iterator: Iterator[Any] | None = None
        if hasattr(batches, "__len__") and not isinstance(batches, Iterator):
            self.length = len(batches)  # type: ignore[arg-type]

    def sample(self) -> Any:
        if self._iterator is None:
            self._iterator = iter(self._batches)
            self._peeked = list(itertools.islice(self._iterator, 1))
        return as_tensors(self._peeked[0]) if self._peeked else None

    def skip_pass(self, batches: int) -> None:
        collections.deque(itertools.islice(self._start(), batches), maxlen=0)

    def open(self, number: int, seed: int, skip: int) -> Cursor:
        return ChiefsBatches(self._job, itertools.islice(self._start(), skip, None))

    def _start(self) -> Iterator[Any]:
        batches = itertools.chain(self._peeked, self._batches if self._iterator is None else self._iterator)
        self._peeked, self._iterator = [], None
        return batches


class PyDatasetBatches(_FromPython):
    def __init__(self, job: Communicator, dataset: keras.utils.PyDataset, shuffle: bool) -> None:
        self._job, self._dataset, self._shuffle = job, dataset, shuffle
        self.length = dataset.num_batches
        self.endless = self.length is None

    def sample(self) -> Any:
        if not hasattr(self, "_sample"):
            self._sample = None if self.length == 0 else as_tensors(self._dataset[0])
        return self._sample

    def begin_epoch(self) -> None:
        self._dataset.on_epoch_begin()

    def end_epoch(self) -> None:
        self._dataset.on_epoch_end()
        self.length = self._dataset.num_batches

    def open(self, number: int, seed: int, skip: int) -> Cursor:
        indices: Iterable[int] = itertools.count(skip)
        if self.length is not None:
            order = np.random.default_rng([seed, number]).permutation(self.length)
            indices = (order.tolist() if self._shuffle else range(self.length))[skip:]
        return ChiefsBatches(self._job, self._load(indices))

    def _load(self, indices: Iterable[int]) -> Iterator[Any]:
        dataset = self._dataset
        pool: concurrent.futures.Executor
        load: Callable[[int], Any]
        if dataset.use_multiprocessing and dataset.workers > 0:
            fork = multiprocessing.get_context("fork")  # as Keras does: the dataset need not be picklable
            pool, load = (
                concurrent.futures.ProcessPoolExecutor(dataset.workers, fork, _adopt, (dataset,)),
                _item,
            )
        elif dataset.workers > 1:
            pool, load = concurrent.futures.ThreadPoolExecutor(dataset.workers), dataset.__getitem__
        else:
            yield from map(dataset.__getitem__, indices)
            return
        try:
            queue: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
            for index in indices:
                queue.append(pool.submit(load, index))
                if len(queue) > max(dataset.max_queue_size, dataset.workers):
                    yield queue.popleft().result()
            yield from (future.result() for future in queue)
        finally:
            pool.shutdown(cancel_futures=True)


_adopted: list[keras.utils.PyDataset] = []


def _adopt(dataset: keras.utils.PyDataset) -> None:
    np.random.seed()  # or every forked loader would repeat the same augmentation
    _adopted.append(dataset)


def _item(index: int) -> Any:
    return _adopted[-1][index]


class ChiefsBatches(Cursor):
    """Hands the graph one batch at a time, the same one on every worker, and reads ahead on a thread."""

    one_at_a_time = True

    def __init__(self, job: Communicator, batches: Iterator[Any]) -> None:
        self._replicas = Replicas.of(job)
        self.reader, self.fixed, self.carry = OneBatch(self._replicas, one_length=True), None, None
        self._job, self._batches = job, batches
        self._start = tf.constant(0)
        self._pool = concurrent.futures.ThreadPoolExecutor(1, "tfpar-input")
        self._coming: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
        self._allowed: float = float("inf")
        self._differed = False

    def allow(self, batches: int | None) -> None:
        self._allowed = float("inf") if batches is None else batches - len(self._coming)

    def fill(self) -> bool:
        if self.fixed is not None and int(self.carry) == 0:
            return True
        while not self._coming or (self._allowed > 0 and len(self._coming) <= _READ_AHEAD):
            self._coming.append(self._pool.submit(self._read))
            self._allowed -= 1
        batch = self._settle(*self._coming.popleft().result())
        if batch is None:
            return False
        spec = spec_of(batch, any_rows=True)
        if self.fixed is not None and spec != self.specs[0]:
            spec = _widen(self.specs[0], spec)
        self.reader = OneBatch(self._replicas, bool(has_one_length(batch)))
        self.fixed, self.carry, self.specs = batch, self._start, (spec, INDEX_SPEC)
        return True

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        if hasattr(self._batches, "close"):
            self._batches.close()

    def _read(self) -> tuple[Any, int | None]:
        for batch in self._batches:
            tensors = as_tensors(batch)
            return tensors, checksum(tensors) if self._job.num_workers > 1 else 0
        return None, None

    def _settle(self, batch: Any, digest: int | None) -> Any:
        job = self._job
        if job.num_workers == 1:
            return batch
        # Once the workers' batches have differed, the chief sends its own along rather than wait to be asked.
        offers = job.exchange("next batch", (digest, batch if self._differed and job.is_chief else None))
        require_same_end([each is None for each, _ in offers])
        if self._differed:
            return batch if job.is_chief else offers[0][1]
        self._differed = any(each != digest for each, _ in offers)
        return job.broadcast(batch) if self._differed else batch


def require_same_end(ended: list[bool]) -> None:
    if len(set(ended)) > 1:
        states = ["no more data" if each else "another batch" for each in ended]
        raise ValueError(
            f"The workers' data differs in length: {by_rank(states)}. Give every worker the whole data set "
            "and seed any random filter; tfpar takes each worker's share itself."
        )


def _widen(known: Any, new: Any) -> Any:
    """A type that fits the batches so far and the new one, so that varying shapes are traced once."""

    def common(first: Any, second: Any) -> Any:
        return first and second and (first.most_specific_common_supertype([second]) or second)

    try:
        return tf.nest.map_structure(common, known, new)
    except (TypeError, ValueError):
        raise ValueError(f"The batches change structure, from {known} to {new}. Yield the same one.") from None
