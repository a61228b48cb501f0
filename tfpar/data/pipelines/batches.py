"""A pipeline as one worker of a job reads it."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar._digests import repr_digest
from tfpar.backends.communicator import Communicator
from tfpar.data.adapters.datasets import DatasetReader, Lengths, Prefetched
from tfpar.data.batch_shards import BatchShards, Replicas, ShardRatios
from tfpar.data.digests import fingerprints
from tfpar.data.pipelines.lanes import Lanes
from tfpar.data.pipelines.pipeline import Pipeline
from tfpar.data.pipelines.records import Streamed
from tfpar.data.source import Cursor, Source


class PipelineBatches(Source):
    def __init__(self, job: Communicator, data: Pipeline, ordered: bool) -> None:
        self._job, self._data, self._ordered = job, data, ordered
        self._lanes = Lanes(data._records.size, data.batch_size, job.num_workers, job.rank)
        self.length: int = len(data)
        self.batch_size = data.batch_size

    def weigh(self, weights: ShardRatios) -> None:
        """A worker's examples are fixed. For shares that may change, every worker prepares whole batches."""
        super().weigh(weights)
        if weights.may_change:
            self._lanes = self._lanes.on_one_worker()
        elif self._job.num_workers > 1:
            by_worker = np.reshape(weights.values, (self._job.num_workers, -1)).sum(1)
            self._lanes = dataclasses.replace(self._lanes, weights=tuple(by_worker.tolist()))

    def facts(self) -> dict[str, Any]:
        data = self._data
        facts = {
            "examples": data._records.size,
            "batch size": data.batch_size,
            "shuffle and seed": (data._shuffle, data._seed),
        }
        if self._job.num_workers > 1 and self._lanes not in data._stores:
            facts["the examples or their order (is the source shuffled?)"] = data._records.digest()[:8]
            facts["what `preprocess` computes (its constants or vocabulary?)"] = fingerprints.of_function(
                data._preprocessing.traced
            )
        return facts

    def sync(self) -> None:
        """All workers must read in the same way, or their shares would not make up the batches."""
        job, data = self._job, self._data
        if job.num_workers == 1:
            return
        neighbours = job.backend.place.local_size
        data._fill(self._lanes, neighbours)
        is_apart = self._lanes.workers == 1 or data._augments_rows_apart(self._lanes, neighbours)
        if not all(job.exchange("the augmentation", is_apart)):
            warnings.warn(
                "`augment` may mix a batch's rows, so every worker prepares whole batches and keeps its share. To "
                "divide that work, mix rows in the training step.",
                stacklevel=2,
            )
            data._keeps_rows_apart, data._stores[self._lanes] = False, None
            self._lanes = self._lanes.on_one_worker()
            data._fill(self._lanes, neighbours)
        is_cached = all(job.exchange("the cache", data._stores[self._lanes] is not None))
        if isinstance(data._records, Streamed) and not is_cached:  # it is then shuffled in another way
            data._stores[self._lanes] = None

    def fingerprint(self, budget: int = fingerprints.THOROUGH) -> fingerprints.Fingerprint:
        data = self._data
        is_streamed = isinstance(data._records, Streamed) and data._stores.get(self._lanes) is None
        if data._augment is not None:
            self.spec()  # which traces it
        if not self._job.is_chief:
            return fingerprints.Fingerprint()
        found = data._records.fingerprint(budget)
        order = repr_digest((found.hints, data._shuffle, data._seed, data._shuffle and is_streamed))
        return fingerprints.completed(
            fingerprints.Fingerprint(found.facts, {fingerprints.ORDER: order}), data._digests()
        )

    def repeats_its_order(self) -> bool:
        return not self._data._records.has_random_order

    def spec(self) -> Any:
        return self._batches(0, 0, 0).element_spec if self.length else None

    def sample(self) -> Any:
        return next(iter(self._batches(0, 0, 0))) if self.length else None

    def open(self, number: int, seed: int, skip: int) -> Cursor:
        batches, replicas = self._batches(number, seed, skip), Replicas.of(self._job, self.weights)
        if self._lanes.workers == 1:
            lengths = Lengths.EQUAL if self._data._augment is None else Lengths.CHECKED
            return Prefetched(batches, DatasetReader(replicas, lengths))
        rows = tf.data.Dataset.from_tensor_slices(self._rows_by_replica()[skip:])
        return Prefetched(
            tf.data.Dataset.zip(batches, rows).map(lambda batch, counts: BatchShards.of_one_length((batch,), counts)),
            DatasetReader(replicas, Lengths.OWN_ROWS),
        )

    def _rows_by_replica(self) -> np.ndarray:
        """Each replica's row count in each batch."""
        each, by_worker = self._job.num_replicas // self._job.num_workers, []
        for worker, totals in enumerate(self._lanes.rows().T):
            weights = self.weights and ShardRatios(self.weights.values[worker * each : (worker + 1) * each])
            counts = {total: Replicas(each, (), weights).rows(total) for total in set(totals.tolist())}
            by_worker.append([counts[total] for total in totals.tolist()])
        return np.concatenate(by_worker, axis=1, dtype=np.int32)

    def _batches(self, number: int, seed: int, skip: int) -> tf.data.Dataset:
        return self._data._batches(self._lanes, number, seed, skip, self._ordered, self._job.backend.place.local_size)
