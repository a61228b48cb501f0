"""Batches that Python produces: generators, iterators and PyDatasets.

Nothing says that workers' generators yield the same batches, so each batch is compared. Where they
differ, the chief's is sent to all, with a warning.
"""

import collections
import itertools
import warnings
import weakref
from collections.abc import Iterable, Iterator
from types import GeneratorType
from typing import Any

import keras
import tensorflow as tf

from tfpar.backends import devices
from tfpar.backends.communicator import Communicator, by_rank
from tfpar.data.adapters import columns, read_ahead
from tfpar.data.batch_shards import BatchShards, Replicas, checksum, count_rows, cut, has_one_length, spec_of
from tfpar.data.digests import fingerprints, python_data
from tfpar.data.digests.contents import Contents
from tfpar.data.digests.fingerprints import Fingerprint
from tfpar.data.source import INDEX_SPEC, Cursor, OneBatch, Source, first_index, spec_of_shards

# A Loop may take a few batches of one generator in each of many runs.
_held_by: weakref.WeakKeyDictionary[object, Fingerprint] = weakref.WeakKeyDictionary()


def as_tensors(batch: Any) -> Any:
    """A batch as it comes from user code, with tensors for arrays and tuples for lists."""

    def convert(leaf: Any) -> Any:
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
        self._randomness = fingerprints.RandomnessWatch()

    def facts(self) -> dict[str, Any]:
        sample = self.sample()
        return {
            "batches in a pass": self.length,
            "batch size": None if sample is None else count_rows(sample),
        }

    def fingerprint(self, budget: int = fingerprints.THOROUGH) -> Fingerprint:
        """Its first batch, and the examples that it holds. What may have been drawn at random proves nothing."""
        sample = self.sample()
        if sample is None:
            return Fingerprint()
        first: dict[str, object] = {
            fingerprints.EXAMPLES: checksum(cut(sample, slice(0, 1))),
            f"{fingerprints.EXAMPLES}/first batch of {count_rows(sample)}": checksum(sample),
        }
        may_be_random, redrawn = self._randomness.may_be_random(self._data), self._redrawn()
        found = Fingerprint(hints=first) if may_be_random else Fingerprint(first)
        if not self._job.is_chief:
            return found
        if isinstance(self._data, GeneratorType) and self._data in _held_by:
            return found | _held_by[self._data]
        rows, held = count_rows(sample), Fingerprint()
        if may_be_random:
            held |= Fingerprint(hints=self._held("drawn", rows, ()))
        if not may_be_random or redrawn is not None:
            held |= Fingerprint(self._held("held", rows, redrawn or ()))
        if isinstance(self._data, GeneratorType):
            _held_by[self._data] = held
        return found | held

    def _redrawn(self) -> list[object] | None:
        """What it holds that is made anew for each epoch; None if that is not known."""
        return None

    def _held(self, name: str, rows: int, without: Iterable[object]) -> dict[str, object]:
        held = python_data.columns_of(self._data, rows, without)  # no array of one batch, so the name tells the size
        return {f"{fingerprints.EXAMPLES}/{name} beside {rows}": Contents().of_arrays(held).examples} if held else {}


class PythonBatches(FromPython):
    """Any iterable of batches. An iterator goes on where it was; others start again for each pass."""

    def __init__(self, job: Communicator, batches: Iterable[Any]) -> None:
        super().__init__(job, batches)
        self._peeked: list[Any] = []
        self._iterator: Iterator[Any] | None = None
        if hasattr(batches, "__len__") and not isinstance(batches, Iterator):
            self.length = len(batches)  # type: ignore[arg-type]

    def sample(self) -> Any:
        if not hasattr(self, "_sample"):
            self._iterator = self._iterate()
            with self._randomness.watching():
                self._peeked = list(itertools.islice(self._iterator, 1))
            self._sample = as_tensors(self._peeked[0]) if self._peeked else None
        return self._sample

    def skip_pass(self, batches: int) -> None:
        _use_up(self._start(), batches)

    def open(self, number: int, seed: int, skip: int) -> Cursor:
        batches = self._start()
        _use_up(batches, skip)  # at once: no step may be left, and an iterator's next pass goes on from here
        return ChiefsBatches(self._job, Replicas.of(self._job, self.weights), batches, self._data)

    def _start(self) -> Iterator[Any]:
        batches = itertools.chain(self._peeked, self._iterate() if self._iterator is None else self._iterator)
        self._peeked, self._iterator = [], None
        return batches

    def _iterate(self) -> Iterator[Any]:
        if isinstance(self._data, Iterator):
            read_ahead.await_free(self._data)
        return iter(self._data)


class SingleBatch(PythonBatches):
    """One batch of tensors, for which a step is traced as for a source whose batches have the type `spec`."""

    def __init__(self, job: Communicator, batch: object, spec: object) -> None:
        super().__init__(job, [batch])
        self._spec = spec

    def spec(self) -> object:
        return self._spec

    def open(self, number: int, seed: int, skip: int) -> Cursor:
        return ChiefsBatches(self._job, Replicas.of(self._job, self.weights), self._start(), spec=self._spec)


def _use_up(batches: Iterator[Any], count: int) -> None:
    collections.deque(itertools.islice(batches, count), maxlen=0)


class ChiefsBatches(Cursor):
    """Hands the graph one batch at a time, the same one on every worker, and reads ahead on a thread."""

    one_at_a_time = True

    def __init__(
        self, job: Communicator, replicas: Replicas, batches: Iterator[Any], owner: Any = None, spec: object = None
    ) -> None:
        self._job, self._replicas = job, replicas
        self.reader, self.fixed, self.carry = OneBatch(self._replicas, one_length=True), None, None
        self._start = first_index()
        self._batches = read_ahead.ReadAhead(batches, self._prepare, owner)
        self._spec: Any = spec
        self._differed = False

    def allow(self, batches: int | None) -> None:
        self._batches.allow(batches)

    def fill(self) -> bool:
        if self.fixed is not None and int(self.carry) == 0:
            return True
        own, digest, shares = self._batches.next()
        batch = self._settle(own, digest)
        if batch is None:
            return False
        spec = spec_of(batch, any_rows=True)
        self._spec = spec if self._spec in (None, spec) else widened(self._spec, spec)
        if shares:
            self.reader, self.fixed = OneBatch(), shares if batch is own else self._on_gpus(batch)
            self.specs = spec_of_shards(self.fixed, self._spec), INDEX_SPEC
        else:
            self.reader, self.fixed = OneBatch(self._replicas, bool(has_one_length(batch))), batch
            self.specs = self._spec, INDEX_SPEC
        self.carry = self._start
        return True

    def close(self) -> None:
        self._batches.close()

    def _prepare(self, batch: Any) -> tuple[Any, int | None, BatchShards | None]:
        if batch is None:
            return None, None, None
        tensors = as_tensors(batch)
        digest = checksum(tensors) if self._job.num_workers > 1 else 0
        return tensors, digest, self._on_gpus(tensors) if self._replicas.prefetches else None

    def _on_gpus(self, batch: Any) -> BatchShards:
        with tf.device(devices.CPU):
            shares = self._replicas.divide(batch, bool(has_one_length(batch)))
        return shares._replace(batches=self._replicas.to_gpus(shares.batches))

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
        if not self._differed:
            return batch
        warnings.warn(
            "The workers' batches differ, so only the chief's are used. That is right if each worker has the whole "
            "data set, with random draws of its own. If each has its own part, pass tfpar.data.per_worker(data).",
            stacklevel=2,
        )
        return job.broadcast(batch)


def require_same_end(ended: list[bool]) -> None:
    if len(set(ended)) > 1:
        states = ["no more data" if each else "another batch" for each in ended]
        raise ValueError(
            f"The workers' data differs in length: {by_rank(states)}. Give every worker the whole data set "
            "and seed any random filter, or pass each worker's own part as tfpar.data.per_worker(data)."
        )


def widened(known: Any, new: Any) -> Any:
    """A type that fits the batches so far and the new one, so that varying shapes are traced once."""

    def common(first: Any, second: Any) -> Any:
        return first and second and (first.most_specific_common_supertype([second]) or second)

    try:
        return tf.nest.map_structure(common, known, new)
    except (TypeError, ValueError):
        raise ValueError(f"The batches change structure, from {known} to {new}. Yield the same one.") from None
