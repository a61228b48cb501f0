"""A keras.utils.PyDataset as input, and how a checkpoint keeps the order in which it has shuffled itself."""

import collections
import itertools
import multiprocessing
import signal
import warnings
from collections.abc import Iterable, Iterator
from concurrent import futures
from typing import Any

import keras
import numpy as np

from tfpar.backends.communicator import Communicator
from tfpar.data.adapters.iterables import ChiefsBatches, FromPython, as_tensors
from tfpar.data.batch_shards import Batch, checksum
from tfpar.data.source import ANOTHER_ORDER, Cursor

_SAMPLED_BY_KERAS = 2  # batches
_PROBED_ITEMS = 64
_adopted: list[keras.utils.PyDataset] = []  # filled only in a forked loader, which has no other way to keep it


class PyDatasetBatches(FromPython):
    """Calls the dataset's methods as often as Keras does, and in that order, since they may be random or count."""

    def __init__(self, job: Communicator, dataset: keras.utils.PyDataset, shuffle: bool) -> None:
        super().__init__(job, dataset)
        self._shuffle = shuffle
        self.length = dataset.num_batches
        self.endless = self.length is None
        self._most: int | None = None
        self._saved_order: dict[str, Any] = {}
        self._replaced: list[str] | None = None  # the attributes that `on_epoch_end` sets

    def sample(self) -> Batch:
        if not hasattr(self, "_sample"):
            count = _SAMPLED_BY_KERAS if self.length is None else min(self.length, _SAMPLED_BY_KERAS)
            with self._randomness.watching():
                batches = [self._data[index] for index in range(count)]
            self._sample = as_tensors(batches[0]) if batches else None
        return self._sample

    def restart(self) -> None:
        self._most = self.length = self._data.num_batches
        before = dict(vars(self._data))
        with self._randomness.watching():
            self._data.on_epoch_end()
        self._replaced = [name for name, value in vars(self._data).items() if value is not before.get(name)]

    def _renewed(self) -> list[object] | None:
        if self._replaced is None or type(self._data).on_epoch_begin is not keras.utils.PyDataset.on_epoch_begin:
            return None
        return [vars(self._data).get(name) for name in self._replaced]

    def begin_epoch(self) -> None:
        self._data.on_epoch_begin()
        self.length = self._data.num_batches
        if self._most and self.length and self.length > self._most:
            warnings.warn(
                f"The PyDataset has grown to {self.length} batches. As in Keras, an epoch reads at most the "
                f"{self._most} that it had at the start.",
                stacklevel=2,
            )
            self.length = self._most

    def end_epoch(self) -> None:
        self._data.on_epoch_end()

    def own_order(self) -> dict[str, Any]:
        return _order_of(self._data)

    def restore_order(self, order: dict[str, Any]) -> None:
        self._saved_order = order

    def open(self, number: int, seed: int, skip: int) -> Cursor:
        saved, self._saved_order = self._saved_order, {}
        if saved and not _restore_order(self._data, saved):
            warnings.warn(ANOTHER_ORDER, stacklevel=2)
        indices: Iterable[int] = itertools.count(skip)
        if self.length is not None:
            order = np.random.default_rng([seed, number]).permutation(max(self.length, self._data.num_batches))
            indices = (order.tolist() if self._shuffle else range(self.length))[skip : self.length]
        return ChiefsBatches(self._job, self.replicas, _load(self._data, indices))


def _load(dataset: keras.utils.PyDataset, indices: Iterable[int]) -> Iterator[object]:
    """The batches in order, loaded ahead by as many threads or processes as the dataset asks for."""
    pool: futures.Executor
    if dataset.use_multiprocessing and dataset.workers > 0:
        fork = multiprocessing.get_context("fork")  # as Keras does: the dataset need not be picklable
        pool, load = futures.ProcessPoolExecutor(dataset.workers, fork, _adopt, (dataset,)), _item
    elif dataset.workers > 1:
        pool, load = futures.ThreadPoolExecutor(dataset.workers), dataset.__getitem__
    else:
        yield from map(dataset.__getitem__, indices)
        return
    ahead, behind = itertools.tee(indices)
    submitted = (pool.submit(load, index) for index in ahead)
    try:
        queue = collections.deque(itertools.islice(submitted, max(dataset.max_queue_size, dataset.workers)))
        while queue:
            queue.extend(itertools.islice(submitted, 1))
            yield queue.popleft().result()
            next(behind)
    except futures.BrokenExecutor:
        # A signal to all of a job's processes ends the loaders, and the job needs batches to reach its checkpoint.
        warnings.warn("A loader of the PyDataset has ended, so this process loads the rest of the pass.", stacklevel=2)
        yield from map(dataset.__getitem__, behind)
    finally:
        pool.shutdown(cancel_futures=True)


def _adopt(dataset: keras.utils.PyDataset) -> None:
    np.random.seed()  # or every forked loader would repeat the same augmentation
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the loaders too, and their parent ends them
    _adopted.append(dataset)


def _item(index: int) -> object:
    return _adopted[-1][index]


def _order_of(dataset: keras.utils.PyDataset) -> dict[str, Any]:
    """By attribute: each permutation of indices, and the length and a checksum of any other array, list or table."""
    found: dict[str, np.ndarray | tuple[int, int]] = {}
    for name, value in vars(dataset).items():
        value = np.asarray(value.index) if hasattr(value, "iloc") else value  # pandas moves the index with the rows
        if not isinstance(value, list | np.ndarray):
            continue
        if value is vars(dataset)[name] and _is_permutation(value):
            found[name] = np.array(value)
        elif getattr(value, "ndim", 1) and len(value):
            probed = value[:: -(-len(value) // _PROBED_ITEMS)]
            found[name] = len(value), checksum([each for each in probed if _is_plain(each)])
    return found


def _restore_order(dataset: keras.utils.PyDataset, saved: dict[str, Any]) -> bool:
    """Puts the saved permutations back and returns True, unless something else in the dataset has changed."""
    now = _order_of(dataset)
    pairs = {name: (each, now[name]) for name, each in saved.items() if type(now.get(name)) is type(each)}
    # A list of another length is a log or a cache, and no order.
    if any(isinstance(old, tuple) and old[0] == new[0] and old != new for old, new in pairs.values()):
        return False
    for name, (old, new) in pairs.items():
        if isinstance(old, np.ndarray) and len(old) == len(new):
            getattr(dataset, name)[:] = old.tolist() if isinstance(getattr(dataset, name), list) else old
    return True


def _is_permutation(value: list[object] | np.ndarray) -> bool:
    items = value if isinstance(value, list) else value[:1] if value.ndim == 1 else []
    are_integers = len(items) > 0 and all(isinstance(each, int | np.integer) for each in items)
    return are_integers and np.array_equal(np.sort(np.asarray(value)), np.arange(len(value)))


def _is_plain(item: object) -> bool:
    fields = item if isinstance(item, tuple) else [item]
    return all(isinstance(each, str | bytes | int | float | np.ndarray | np.generic) for each in fields)
