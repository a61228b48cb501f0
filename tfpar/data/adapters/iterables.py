"""Batches that Python produces: generators, iterators and PyDatasets.

Nothing says that workers' generators yield the same batches, so each batch is compared. Where they
differ, the chief's is sent to all, with a warning.
"""

import abc
import collections
import dataclasses
import itertools
import queue
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from types import GeneratorType
from typing import Any, Generic, TypeVar

import keras
import tensorflow as tf

from tfpar.backends import devices
from tfpar.backends.communicator import Communicator, by_rank
from tfpar.data import batch_shards
from tfpar.data.adapters import columns
from tfpar.data.batch_shards import Batch, BatchShards, Replicas, Spec, checksum, count_rows, has_one_length, spec_of
from tfpar.data.digests import python_data
from tfpar.data.digests.contents import Contents
from tfpar.data.digests.fingerprints import EXAMPLES, THOROUGH, Fingerprint, RandomnessWatch
from tfpar.data.source import INDEX_SPEC, Cursor, Source, first_index

T = TypeVar("T")
_READ_AHEAD = 4  # batches
GRACE_SECONDS = 0.2  # to wait for a reading thread, so that an ordinary generator is free again when `fit` returns
_still_reading: dict[int, threading.Thread] = {}  # by the id of the user's object
# A Loop may take a few batches of one generator in each of many runs, so what a generator holds is hashed once.
_held_by: weakref.WeakKeyDictionary[object, Fingerprint] = weakref.WeakKeyDictionary()


def as_tensors(batch: object) -> Batch:
    """A batch as it comes from user code, with tensors for arrays and tuples for lists."""

    def convert(leaf: object) -> Batch:
        if leaf is None or tf.is_tensor(leaf):
            return leaf
        column = columns.as_column(leaf)
        return column if tf.is_tensor(column) else tf.convert_to_tensor(column)

    with tf.device(devices.CPU):
        return tf.nest.map_structure(convert, keras.tree.lists_to_tuples(batch))


class FromPython(Source):
    runs_python = True

    def __init__(self, job: Communicator, data: Any) -> None:
        self._job, self._data = job, data
        self._randomness = RandomnessWatch()

    def facts(self) -> dict[str, object]:
        sample = self.sample()
        return {"batches in a pass": self.length, "batch size": None if sample is None else count_rows(sample)}

    def fingerprint(self, budget: int = THOROUGH) -> Fingerprint:
        """Its first batch, and the examples that it holds. Whatever may be random is only a hint."""
        sample = self.sample()
        if sample is None:
            return Fingerprint()
        rows, first_row = count_rows(sample), batch_shards.cut(sample, slice(0, 1))
        first = {EXAMPLES: checksum(first_row), f"{EXAMPLES}/first batch of {rows}": checksum(sample)}
        may_be_random, renewed = self._randomness.may_be_random(self._data), self._renewed()
        found = Fingerprint(hints=first) if may_be_random else Fingerprint(first)
        if not self._job.is_chief:
            return found
        if isinstance(self._data, GeneratorType) and self._data in _held_by:
            return found | _held_by[self._data]
        held = Fingerprint(hints=self._held("drawn", rows, ()) if may_be_random else {})
        if not may_be_random or renewed is not None:
            held |= Fingerprint(self._held("held", rows, renewed or ()))
        if isinstance(self._data, GeneratorType):
            _held_by[self._data] = held
        return found | held

    def _renewed(self) -> list[object] | None:
        """What it holds that is made anew for each epoch; None if that is not known."""
        return None

    def _held(self, name: str, rows: int, without: Iterable[object]) -> dict[str, object]:
        held = python_data.columns_of(self._data, rows, without)  # no array of one batch, so the name tells the size
        return {f"{EXAMPLES}/{name} beside {rows}": Contents().of_arrays(held).examples} if held else {}


class PythonBatches(FromPython):
    """Any iterable of batches. An iterator goes on where it was; others start again for each pass."""

    def __init__(self, job: Communicator, batches: Iterable[object]) -> None:
        super().__init__(job, batches)
        self._peeked: list[object] = []
        self._iterator: Iterator[object] | None = None
        if hasattr(batches, "__len__") and not isinstance(batches, Iterator):
            self.length = len(batches)  # type: ignore[arg-type]

    def sample(self) -> Batch:
        if not hasattr(self, "_sample"):
            self._iterator = self._iterate()
            with self._randomness.watching():
                self._peeked = list(itertools.islice(self._iterator, 1))
            self._sample = as_tensors(self._peeked[0]) if self._peeked else None
        return self._sample

    def skip_pass(self, batches: int) -> None:
        self._start(skip=batches)

    def open(self, number: int, seed: int, skip: int) -> Cursor:
        return ChiefsBatches(self._job, self.replicas, self._start(skip), self._data)

    def _start(self, skip: int = 0) -> Iterator[object]:
        batches = itertools.chain(self._peeked, self._iterate() if self._iterator is None else self._iterator)
        self._peeked, self._iterator = [], None
        # Skips at once: no step may be left, and an iterator's next pass goes on from here.
        collections.deque(itertools.islice(batches, skip), maxlen=0)
        return batches

    def _iterate(self) -> Iterator[object]:
        if isinstance(self._data, Iterator) and (thread := _still_reading.pop(id(self._data), None)):
            thread.join()  # a generator cannot be read while an earlier call's thread is still inside it
        return iter(self._data)


class SingleBatch(PythonBatches):
    """One batch of tensors, for which a step is traced as for a source whose batches have the type `spec`."""

    def __init__(self, job: Communicator, batch: Batch, spec: Spec) -> None:
        super().__init__(job, [batch])
        self._spec = spec

    def spec(self) -> Spec:
        return self._spec

    def open(self, number: int, seed: int, skip: int) -> Cursor:
        return ChiefsBatches(self._job, self.replicas, self._start(), spec=self._spec)


@dataclasses.dataclass(frozen=True)
class _OneBatch:
    """Shards the single global batch in `fixed`. Without `replicas`, `fixed` is its shards already."""

    replicas: Replicas | None = None
    one_length: bool = True  # whether its leaves are equally long

    def ready(self, fixed: Any, carry: tf.Tensor) -> tf.Tensor:
        return carry < 1

    def read(self, fixed: Any, carry: tf.Tensor) -> BatchShards:
        return self.replicas.shard(fixed, self.one_length) if self.replicas else fixed

    def advance(self, fixed: Any, carry: tf.Tensor) -> tf.Tensor:
        return carry + 1


class OneAtATime(Cursor):
    """Hands the graph one batch for each call."""

    one_at_a_time = True

    def __init__(self, job: Communicator, replicas: Replicas, spec: Spec = None) -> None:
        self._job, self._replicas, self._spec = job, replicas, spec
        self.reader, self._start = _OneBatch(), first_index()

    @abc.abstractmethod
    def _next(self) -> tuple[Batch, BatchShards | None]:
        """A batch, or None at the end of the pass; and the shards, unless the graph is to cut them from it."""

    def fill(self) -> bool:
        if self.fixed is not None and int(self.carry) == 0:
            return True
        batch, shards = self._next()
        if batch is None:
            return False
        spec = spec_of(batch, any_rows=True)
        self._spec = spec = spec if self._spec in (None, spec) else widened(self._spec, spec)
        if shards:
            self.reader, self.fixed = _OneBatch(), shards
            spec = BatchShards((spec,) * len(shards.batches), spec_of(shards.rows), spec_of(shards.leaf_rows))
        else:
            self.reader, self.fixed = _OneBatch(self._replicas, bool(has_one_length(batch))), batch
        self.carry, self.specs = self._start, (spec, INDEX_SPEC)
        return True


class ChiefsBatches(OneAtATime):
    """Gives every worker the chief's batches, and reads ahead on a thread."""

    def __init__(
        self, job: Communicator, replicas: Replicas, batches: Iterator[object], owner: object = None, spec: Spec = None
    ) -> None:
        super().__init__(job, replicas, spec)
        self._batches = _ReadAhead(batches, self._prepare, owner)
        self._differed = False

    def allow(self, batches: int | None) -> None:
        self._batches.allow(batches)

    def close(self) -> None:
        self._batches.close()

    def _next(self) -> tuple[Batch, BatchShards | None]:
        own, digest, shards = self._batches.next()
        batch = self._settle(own, digest)
        return batch, self._on_gpus(batch) if shards and batch is not own else shards

    def _prepare(self, batch: object) -> tuple[Batch, int | None, BatchShards | None]:
        if batch is None:
            return None, None, None
        tensors = as_tensors(batch)
        digest = checksum(tensors) if self._job.num_workers > 1 else 0
        return tensors, digest, self._on_gpus(tensors) if self._replicas.prefetches else None

    def _on_gpus(self, batch: Batch) -> BatchShards:
        with tf.device(devices.CPU):
            shards = self._replicas.shard(batch, bool(has_one_length(batch)))
        return shards._replace(batches=self._replicas.to_gpus(shards.batches))

    def _settle(self, batch: Batch, digest: int | None) -> Batch:
        job = self._job
        if job.num_workers == 1:
            return batch
        # Once the workers' batches have differed, the chief sends its own along rather than wait to be asked.
        offers = job.exchange("next batch", (digest, batch if self._differed and job.is_chief else None))
        require_same_end([each is None for each, _ in offers])
        if self._differed:
            return batch if job.is_chief else offers[0][1]
        self._differed = any(each != digest for each, _ in offers)
        if not self._differed:
            return batch
        warnings.warn(
            "The workers' batches differ, so only the chief's are used. That is right if each worker has the whole "
            "data set, with random numbers of its own. If each has its own shard, pass tfpar.data.per_worker(data).",
            stacklevel=2,
        )
        return job.broadcast(batch)


class _ReadAhead(Generic[T]):
    """Gives `convert(item)`, and `convert(None)` at the end. Nobody waits for its thread, which may block for good."""

    def __init__(self, items: Iterator[object], convert: Callable[[object], T], owner: object = None) -> None:
        self._owner = owner
        self._requests: queue.SimpleQueue[Future[T] | None] = queue.SimpleQueue()
        self._coming: collections.deque[Future[T]] = collections.deque()
        self._allowed: float = float("inf")
        arguments = self._requests, items, convert
        self._thread = threading.Thread(target=_serve, args=arguments, name="tfpar-input", daemon=True)
        self._thread.start()

    def allow(self, count: int | None) -> None:
        """At most `count` more items will be asked for, so no more may be read."""
        self._allowed = float("inf") if count is None else count - len(self._coming)

    def next(self) -> T:
        while not self._coming or (self._allowed > 0 and len(self._coming) <= _READ_AHEAD):
            self._coming.append(Future())
            self._requests.put(self._coming[-1])
            self._allowed -= 1
        return self._coming.popleft().result()

    def close(self) -> None:
        for future in self._coming:
            future.cancel()
        self._requests.put(None)
        self._thread.join(GRACE_SECONDS)
        if self._thread.is_alive() and self._owner is not None:
            _still_reading[id(self._owner)] = self._thread


def _serve(asked: queue.SimpleQueue[Future[T] | None], items: Iterator[object], convert: Callable[[object], T]) -> None:
    while future := asked.get():
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(convert(next(items, None)))
            except BaseException as error:
                future.set_exception(error)
    if hasattr(items, "close"):
        items.close()


def require_same_end(ended: list[bool]) -> None:
    if len(set(ended)) > 1:
        states = ["no more data" if each else "another batch" for each in ended]
        raise ValueError(
            f"The workers' data differs in length: {by_rank(states)}. Give every worker the whole data set "
            "and seed any random filter, or pass each worker's own shard as tfpar.data.per_worker(data)."
        )


def widened(known: Spec, new: Spec) -> Spec:
    """A type that fits the batches so far and the new one, so that varying shapes are traced once."""

    def common(first: tf.TypeSpec | None, second: tf.TypeSpec | None) -> tf.TypeSpec | None:
        return first and second and (first.most_specific_common_supertype([second]) or second)

    try:
        return tf.nest.map_structure(common, known, new)
    except (TypeError, ValueError):
        raise ValueError(f"The batches change structure, from {known} to {new}. Yield the same one.") from None
