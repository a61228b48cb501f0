"""`per_worker`: data that is already sharded among the workers."""

import dataclasses
import functools
import types
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfpar._digests import repr_digest
from tfpar.backends import devices
from tfpar.backends.communicator import Communicator, by_rank
from tfpar.data import batch_shards
from tfpar.data.adapters.iterables import OneAtATime, widened
from tfpar.data.batch_shards import Batch, BatchShards, Leaf, Replicas, ShardRatios, Spec, has_rows, row_leaves
from tfpar.data.digests.fingerprints import THOROUGH, Fingerprint
from tfpar.data.source import Cursor, Source


@dataclasses.dataclass(frozen=True, eq=False)
class PerWorker:
    """Data that is already sharded among the workers, for `fit`, `evaluate`, `predict` and `Loop`.

    Attributes:
        data: This worker's shard, as it was passed to `per_worker`.
    """

    data: object


def per_worker(data: object) -> PerWorker:
    """Marks data as this worker's own shard, so that tfpar does not shard it again.

    A global batch is the workers' batches, joined in rank order. These may differ in their number of rows only.
    The shards may differ in length: a worker that has run out adds no rows, and the pass ends when all have.

    Args:
        data: This worker's batches, as a dataset, pipeline, PyDataset or generator. Or its arrays, as a tuple
            `(x, y)`; `batch_size` is then the global batch, to which all workers add equally.

    Returns:
        What to pass in place of `data`.
    """
    return data if isinstance(data, PerWorker) else PerWorker(data)


def alone(job: Communicator) -> Any:
    """This worker as a job of one replica, which is how it reads its own shard."""
    place = {"rank": 0, "num_workers": 1, "num_replicas": 1, "is_chief": True, "backend": job.backend}
    return types.SimpleNamespace(**place, exchange=lambda topic, value: [value])


class JoinedBatches(Source):
    def __init__(self, job: Communicator, own: Source) -> None:
        self._job, self._own = job, own
        self._note_lengths()
        self.caches = any(job.exchange("the caches", own.caches))
        self.runs_python = any(job.exchange("the kinds of data", own.runs_python))

    def set_ratios(self, ratios: ShardRatios) -> None:
        raise ValueError(
            "shares cannot be used with per_worker data, where a worker's shard is the batch that it brings. Remove "
            "shares, and give a slower worker smaller batches."
        )

    def facts(self) -> dict[str, object]:
        return {"the kind of data": "per_worker"}

    def sync(self) -> None:
        self._own.sync()

    def spec(self) -> Spec:
        own = self._own.spec() if self._own.length != 0 else None
        # A worker's batches may have a fixed number of rows, but the joined ones do not.
        own = tf.nest.map_structure(lambda each: batch_shards.with_rows(each, None) if has_rows(each) else each, own)
        specs = [each for each in self._job.exchange("the batches' type", own) if each is not None]
        return functools.reduce(widened, specs) if specs else None

    def sample(self) -> Batch:
        own = self._own.sample() if self._own.length != 0 else None
        holders = np.flatnonzero(self._job.exchange("who has a batch", own is not None))
        return self._job.broadcast(own, int(holders[0])) if len(holders) else None

    def fingerprint(self, budget: int = THOROUGH) -> Fingerprint:
        by_worker = self._job.exchange("the fingerprints", self._own.fingerprint(budget))
        digests = [each.facts | each.hints for each in by_worker]
        joined = {key: repr_digest([each.get(key) for each in digests]) for keys in digests for key in keys}
        hints = {key: joined[key] for each in by_worker for key in each.hints}
        facts = {key: value for key, value in joined.items() if key not in hints}
        return Fingerprint(facts | {"another number of workers": len(by_worker)}, hints)

    def repeats_its_order(self) -> bool:
        return all(self._job.exchange("the order", self._own.repeats_its_order()))

    def own_order(self) -> dict[str, Any]:
        return {"by rank": self._job.exchange("the order", self._own.own_order())}

    def restore_order(self, order: dict[str, Any]) -> None:
        if len(order.get("by rank", ())) == self._job.num_workers:
            self._own.restore_order(order["by rank"][self._job.rank])

    def open(self, number: int, seed: int, skip: int) -> Cursor:
        has_more = self._own.length is None or skip < self._own.length
        seed = int(np.random.default_rng([seed, self._job.rank]).integers(2**31))
        return _Joining(self._job, self._own.open(number, seed, skip) if has_more else None)

    def skip_pass(self, batches: int) -> None:
        self._own.skip_pass(batches)

    def restart(self) -> None:
        self._own.restart()
        self._note_lengths()

    def begin_epoch(self) -> None:
        self._own.begin_epoch()
        self._note_lengths()

    def end_epoch(self) -> None:
        self._own.end_epoch()

    def _note_lengths(self) -> None:
        lengths, endless = zip(*self._job.exchange("the lengths", (self._own.length, self._own.endless)), strict=True)
        self.length, self.endless = None if None in lengths else max(lengths), any(endless)


class _Outline(NamedTuple):
    """What the workers tell each other about their next batch."""

    rows: list[int]  # of each leaf
    rest: str  # everything else, which must be equal on all workers


class _Joining(OneAtATime):
    """No rows are sent. Before each step the workers tell each other how many they have."""

    def __init__(self, job: Communicator, own: Cursor | None) -> None:
        each = len(Replicas.of(job).local)
        super().__init__(job, Replicas(each, tuple(range(each))))
        self._own = own

    def allow(self, batches: int | None) -> None:
        if self._own:
            self._own.allow(batches)

    def close(self) -> None:
        if self._own:
            self._own.close()
        self._own = None

    def _next(self) -> tuple[Batch, BatchShards | None]:
        with tf.device(devices.CPU):
            batch = self._next_own()
            outlines = self._job.exchange("next batch", None if batch is None else _outline(batch))
            holders = [rank for rank, each in enumerate(outlines) if each]
            if not holders:
                return None, None
            if len({each.rest for each in outlines if each}) > 1:
                raise ValueError(
                    f"The workers' batches cannot be joined: {by_rank(e.rest if e else 'none' for e in outlines)}. "
                    "They may differ in their number of rows only, so pad them to one size."
                )
            if len(holders) < len(outlines):  # the others borrow a row, which does not count
                row = batch_shards.cut(batch, slice(0, 1)) if self._job.rank == holders[0] else None
                row = self._job.broadcast(row, holders[0])
                batch = row if batch is None else batch
            return batch, self._shards(batch, outlines)

    def _next_own(self) -> Batch:
        if self._own and self.fixed is not None:
            self._own.drop()  # only now, since that may wait for a batch
        if self._own and not self._own.fill():
            self.close()
        return self._own.peek().batches[0] if self._own else None

    def _shards(self, batch: Batch, outlines: list[_Outline | None]) -> BatchShards:
        lengths = np.array([each.rows if each else [0] * len(row_leaves(batch)) for each in outlines]).T
        leaf_rows = np.array([np.concatenate([*map(self._replicas.rows, leaf)]) for leaf in lengths], np.int32)
        leaf_rows = leaf_rows[:1] if (leaf_rows == leaf_rows[0]).all() else leaf_rows
        return BatchShards(self._replicas.shard(batch).batches, tf.constant(leaf_rows[0]), tf.constant(leaf_rows))


def _outline(batch: Batch) -> _Outline:
    def described(leaf: Leaf) -> str:
        if not has_rows(leaf):
            return "None" if leaf is None else f"the scalar {leaf.numpy()!r:.20} ({batch_shards.checksum(leaf):x})"
        return f"{leaf.dtype.name}{['rows', *leaf.shape[1:]]}".replace("'", "")

    rows = [int(batch_shards.count_rows(leaf)) for leaf in row_leaves(batch)]
    return _Outline(rows, ", ".join(map(described, tf.nest.flatten(batch))))
