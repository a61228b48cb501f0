"""A user's tf.data.Dataset of global batches as input. It is prefetched and never cached."""

import dataclasses
import enum
import functools
import threading
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfpar.backends import devices
from tfpar.backends.communicator import Communicator
from tfpar.cluster import cores
from tfpar.data.adapters import inspection
from tfpar.data.adapters.iterables import GRACE_SECONDS, ChiefsBatches, require_same_end
from tfpar.data.batch_shards import Batch, BatchShards, Replicas, Spec, has_one_length, is_for_gpu, spec_of
from tfpar.data.digests import dataset_contents, fingerprints
from tfpar.data.digests.contents import Contents
from tfpar.data.source import Cursor, Source

PREFETCH = 4


class DatasetBatches(Source):
    def __init__(self, job: Communicator, dataset: tf.data.Dataset) -> None:
        self._job, self._dataset = job, dataset
        cardinality = int(dataset.cardinality())
        self.length = cardinality if cardinality >= 0 else None
        self.endless = cardinality == tf.data.INFINITE_CARDINALITY
        if not any(getattr(spec, "shape", None) != [] for spec in tf.nest.flatten(dataset.element_spec)):
            raise ValueError("The dataset holds single values, not batches. Call `.batch(size)` on it.")
        inspection.warn_of_frozen_randomness(dataset)
        self.batch_size = inspection.facts(dataset)["batch size"]
        self.caches = any(inspection.kind(stage) == "Cache" for stage in inspection.stages(dataset))
        self._is_alike = True  # on all workers

    def facts(self) -> dict[str, object]:
        return inspection.facts(self._dataset) | {"batches in a pass": self.length}

    def sync(self) -> None:
        if self._job.num_workers > 1:
            applied = [*map(fingerprints.of_function, inspection.applied_functions(self._dataset))]
            own = repr((fingerprints.of_dataset(self._dataset, fingerprints.QUICK), applied))
            self._is_alike = len(set(self._job.exchange("the dataset", own))) == 1

    def fingerprint(self, budget: int = fingerprints.THOROUGH) -> fingerprints.Fingerprint:
        if not self._job.is_chief:
            return fingerprints.Fingerprint()
        sample = fingerprints.of_dataset(self._dataset, budget)
        return fingerprints.completed(sample, dataset_contents.of_dataset(self._dataset, Contents()))

    def repeats_its_order(self) -> bool:
        return not inspection.has_random_order(inspection.with_seeds(self._dataset, seed=1))

    def spec(self) -> Spec:
        # tf.data has a spec for None itself, which has no shape.
        spec = tf.nest.map_structure(lambda each: each if hasattr(each, "shape") else None, self._dataset.element_spec)
        return None if self.length == 0 else spec

    def sample(self) -> Batch:
        return next(iter(inspection.with_seeds(self._dataset, seed=1, seeded_too=True)), None)

    def skip_pass(self, batches: int) -> None:
        iter(self._dataset)  # each new iterator moves a seeded shuffle on

    def open(self, number: int, seed: int, skip: int) -> Cursor:
        job, replicas = self._job, self.replicas
        dataset = inspection.with_seeds(self._dataset, int(np.random.default_rng([seed, number]).integers(2**31)))
        lengths = Lengths.EQUAL if inspection.is_batched_together(dataset) else Lengths.CHECKED
        rest = dataset.skip(skip) if skip else dataset
        if job.num_workers == 1:
            return Prefetched(rest, DatasetReader(replicas, lengths, may_block=self._may_block))
        sharded = inspection.sharded(dataset, replicas, self._divided_maps) if self._is_alike else None
        if all(job.exchange("dataset plan", sharded is not None)):
            assert sharded is not None
            unsure = (self.length is None and not self.endless) or inspection.may_reorder(self._dataset)
            lengths = Lengths.OWN_ROWS if isinstance(sharded.element_spec[0], BatchShards) else lengths
            cursor = _Compared(job, sharded.skip(skip), DatasetReader(replicas, lengths, paired=True), unsure)
            if cursor.matches():
                return cursor
        return ChiefsBatches(job, replicas, iter(rest))

    @functools.cached_property
    def _divided_maps(self) -> list[inspection.OnShards] | None:
        return inspection.divided_maps(self._dataset, self.replicas)

    @functools.cached_property
    def _may_block(self) -> bool:
        return inspection.has_python_source(self._dataset)


class Lengths(enum.Enum):
    """What a reader knows of the lengths of a batch's leaves."""

    EQUAL = enum.auto()
    CHECKED = enum.auto()  # it reads batches whose leaves are equally long, and stops before any other
    ANY = enum.auto()
    OWN_ROWS = enum.auto()  # they are equal, and an element is not the global batch but its `Replicas.worker_shard`


class Fetched(NamedTuple):
    """The elements that have been taken from an iterator, as optionals."""

    current: tf.experimental.Optional
    following: tuple[tf.experimental.Optional, ...] = ()  # with GPUs, one more, which is copied during the step
    on_gpus: tuple[tf.Tensor, ...] = ()  # the leaves of the current shards that are there already


@dataclasses.dataclass(frozen=True)
class DatasetReader:
    """`fixed` is an iterator, and `carry` what was `Fetched` from it."""

    replicas: Replicas
    lengths: Lengths = Lengths.EQUAL
    paired: bool = False  # whether each element comes first in a pair with its checksum
    may_block: bool = False  # whether an element may never come, and so is fetched only when a step needs it

    def ready(self, fixed: tf.data.Iterator, carry: Fetched) -> tf.Tensor:
        return self._can_shard(carry.current)

    def read(self, fixed: tf.data.Iterator, carry: Fetched) -> BatchShards:
        shards, copies = self._shard(carry.current), iter(carry.on_gpus)
        batches = tf.nest.map_structure(lambda leaf: next(copies, leaf) if is_for_gpu(leaf) else leaf, shards.batches)
        return shards._replace(batches=batches)

    def advance(self, fixed: tf.data.Iterator, carry: Fetched | None) -> Fetched:
        if carry is None or not carry.following:
            return Fetched(_on_host(fixed.get_next_as_optional()))
        following = _on_host(carry.following[0])
        with tf.control_dependencies(None):  # the copies need not wait for the step
            # A batch that cannot be sharded is never read, so any other may stand in for it.
            source = tf.cond(self._can_shard(following), lambda: following, lambda: carry.current)
            on_gpus = self._copies(source)
        return Fetched(following, (_on_host(fixed.get_next_as_optional()),), on_gpus)

    def prefetching(self, fixed: tf.data.Iterator, carry: Fetched) -> Fetched:
        """The same place in the data, from which each batch will be copied to the GPUs one step ahead."""
        if self.may_block or not self.replicas.prefetches:
            return carry
        return Fetched(carry.current, carry.following or (fixed.get_next_as_optional(),), self._copies(carry.current))

    def _copies(self, element: tf.experimental.Optional) -> tuple[tf.Tensor, ...]:
        return tuple(filter(is_for_gpu, tf.nest.flatten(self.replicas.to_gpus(self._shard(element).batches))))

    def _can_shard(self, element: tf.experimental.Optional) -> tf.Tensor:
        element = _on_host(element)
        if self.lengths is not Lengths.CHECKED:
            return element.has_value()
        return tf.cond(
            element.has_value(),
            lambda: tf.convert_to_tensor(has_one_length(self._value(element))),
            lambda: tf.constant(False),
        )

    def _shard(self, element: tf.experimental.Optional) -> BatchShards:
        if self.lengths is Lengths.OWN_ROWS:
            return self.replicas.split_locally(self._value(element))
        return self.replicas.shard(self._value(element), self.lengths is not Lengths.ANY)

    def _value(self, element: tf.experimental.Optional) -> Any:
        value = _on_host(element).get_value()
        return value[0] if self.paired else value


def _on_host(optional: tf.experimental.Optional) -> tf.experimental.Optional:
    """An optional's methods ignore the device scope, and run beside the op that made it."""
    with tf.device(devices.CPU):
        return tf.nest.map_structure(tf.identity, optional, expand_composites=True)


class Prefetched(Cursor):
    """Lets the graph pull batches from a dataset's iterator."""

    reader: DatasetReader

    def __init__(self, dataset: tf.data.Dataset, reader: DatasetReader) -> None:
        self.reader, self.fixed = reader, iter(dataset.prefetch(PREFETCH))
        self._element_spec = tf.OptionalSpec(dataset.element_spec)
        self.specs = tf.data.IteratorSpec(dataset.element_spec), Fetched(self._element_spec)
        self._prepared: DatasetReader | None = None  # the reader that `carry` and `specs` were made for

    def fill(self) -> bool:
        if self.carry is None:
            # The first read starts tf.data's autotuning thread. If that pre-empts the thread that cancels it, it
            # misses the news and sleeps on, and closing the iterator waits for up to as long as the pass took.
            with cores.threads_without_preempting():
                super().drop()
        with tf.device(devices.CPU):
            if not self.carry.current.has_value():
                return False
            if self.reader.lengths is Lengths.CHECKED and not self.reader.ready(self.fixed, self.carry):
                self.reader = dataclasses.replace(self.reader, lengths=Lengths.ANY)
            if self._prepared != self.reader:
                self._prepare()
        return True

    def drop(self) -> None:
        if self.reader.may_block:
            self.carry = None
        else:
            super().drop()

    def close(self) -> None:
        last_reference, self.fixed, self.carry = [self.fixed], None, None
        if self.reader.may_block:  # deleting the iterator waits for its threads
            deleting = threading.Thread(target=last_reference.clear, name="tfpar-input", daemon=True)
            deleting.start()
            deleting.join(GRACE_SECONDS)

    def _prepare(self) -> None:
        self.carry, self._prepared = self.reader.prefetching(self.fixed, self.carry), self.reader
        if self.carry.following:
            start = tf.function(lambda fixed, carry: self.reader.prefetching(fixed, carry).on_gpus, autograph=False)
            outline = Fetched(self._element_spec, (self._element_spec,))
            copies = start.get_concrete_function(self.specs[0], outline).structured_outputs
            self.specs = self.specs[0], outline._replace(on_gpus=spec_of(copies))


class _Compared(Prefetched):
    """Workers read on their own. Their first batches are compared, or all where the length is in doubt."""

    def __init__(self, job: Communicator, dataset: tf.data.Dataset, reader: DatasetReader, every_batch: bool) -> None:
        super().__init__(dataset, reader)
        self._job, self.one_at_a_time = job, every_batch

    def matches(self) -> bool:
        digest = bytes(self.carry.current.get_value()[1].numpy()) if super().fill() else None
        digests = self._job.exchange("next batch", digest)
        require_same_end([each is None for each in digests])
        return len(set(digests)) == 1

    def fill(self) -> bool:
        if self.one_at_a_time and not self.matches():
            raise ValueError(
                "The workers' datasets began alike and then gave different batches. Give every worker the "
                "same files, and remove `deterministic=False` from the dataset's interleave."
            )
        return super().fill()
