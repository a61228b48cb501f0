"""`per_worker`: data that is already divided among the workers."""

import dataclasses
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar._digests import repr_digest
from tfpar.backends import devices
from tfpar.backends.communicator import Communicator, by_rank
from tfpar.data.adapters.iterables import widened
from tfpar.data.batch_shards import (
    BatchShards,
    Replicas,
    ShardRatios,
    checksum,
    count_rows,
    cut,
    has_rows,
    row_leaves,
    spec_of,
    with_rows,
)
from tfpar.data.digests import fingerprints
from tfpar.data.digests.fingerprints import Fingerprint
from tfpar.data.source import INDEX_SPEC, Cursor, OneBatch, Source, first_index, spec_of_shards


@dataclasses.dataclass(frozen=True, eq=False)
class PerWorker:
    """Input for `fit`, `evaluate`, `predict` and `Loop`, made by `per_worker`."""

    data: Any


def per_worker(data: Any) -> PerWorker:
    """Data of which each worker has its own part. A global batch is the workers' batches, joined in rank order.

    The parts may differ in length: a worker that has run out adds no rows, and the pass ends when all have.

    Args:
        data: This worker's batches, as a dataset, pipeline, PyDataset or generator. Or its arrays, as a tuple
            `(x, y)`; `batch_size` is then the global batch, of which each worker fills an even share.
    """
    return data if isinstance(data, PerWorker) else PerWorker(data)


def alone(job: Communicator) -> Any:
    """This worker as a job of one replica, which is how it reads its own part."""
    place = {"rank": 0, "num_workers": 1, "num_replicas": 1, "is_chief": True, "backend": job.backend}
    return types.SimpleNamespace(**place, exchange=lambda topic, value: [value])


class JoinedBatches(Source):
    def __init__(self, job: Communicator, own: Source) -> None:
        self._job, self._own = job, own
        self._note_lengths()
        self.caches = any(job.exchange("the caches", own.caches))
        self.runs_python = any(job.exchange("the kinds of data", own.runs_python))

    def weigh(self, weights: ShardRatios) -> None:
        raise ValueError(
            "shares cannot be used with per_worker data, where a worker's share is the batch that it brings. Remove "
            "shares, and give a slower worker smaller batches."
        )

    def facts(self) -> dict[str, Any]:
        return {"the kind of data": "per_worker"}

    def sync(self) -> None:
        self._own.sync()

    def spec(self) -> Any:
        specs = [each for each in self._job.exchange("the batches' type", self._own_spec()) if each is not None]
        for each in specs[1:]:
            specs[0] = widened(specs[0], each)
        return specs[0] if specs else None

    def sample(self) -> Any:
        own = self._own.sample() if self._own.length != 0 else None
        holders = np.flatnonzero(self._job.exchange("who has a batch", own is not None))
        return self._job.broadcast(own, int(holders[0])) if len(holders) else None

    def fingerprint(self, budget: int = fingerprints.THOROUGH) -> Fingerprint:
        parts = self._job.exchange("the fingerprints", self._own.fingerprint(budget))
        everyones = [part.facts | part.hints for part in parts]
        joined = {key: repr_digest([each.get(key) for each in everyones]) for keys in everyones for key in keys}
        doubtful = {key for part in parts for key in part.hints}
        facts = {key: value for key, value in joined.items() if key not in doubtful}
        return Fingerprint(
            facts | {"another number of workers": len(parts)}, {k: joined[k] for k in joined.keys() & doubtful}
        )

    def repeats_its_order(self) -> bool:
        return all(self._job.exchange("the order", self._own.repeats_its_order()))

    def own_order(self) -> dict[str, Any]:
        return {"by rank": self._job.exchange("the order", self._own.own_order())}

    def go_on_in(self, order: dict[str, Any]) -> None:
        if len(order.get("by rank", ())) == self._job.num_workers:
            self._own.go_on_in(order["by rank"][self._job.rank])

    def open(self, number: int, seed: int, skip: int) -> Cursor:
        has_more = self._own.length is None or skip < self._own.length
        seed = int(np.random.default_rng([seed, self._job.rank]).integers(2**31))
        return _Joining(self._job, self._own.open(number, seed, skip) if has_more else None)

    def skip_pass(self, batches: int) -> None:
        self._own.skip_pass(batches)

    def restart(self) -> None:
        self._after(self._own.restart)

    def begin_epoch(self) -> None:
        self._after(self._own.begin_epoch)

    def end_epoch(self) -> None:
        self._own.end_epoch()

    def _after(self, hook: Callable[[], None]) -> None:
        hook()
        self._note_lengths()

    def _own_spec(self) -> Any:
        """For any number of rows: its own batches may have a fixed one, but the joined ones do not."""
        spec = self._own.spec() if self._own.length != 0 else None
        return tf.nest.map_structure(lambda each: with_rows(each, None) if has_rows(each) else each, spec)

    def _note_lengths(self) -> None:
        lengths, endless = zip(*self._job.exchange("the lengths", (self._own.length, self._own.endless)), strict=True)
        self.length, self.endless = None if None in lengths else max(lengths), any(endless)


class _Joining(Cursor):
    """No rows are sent. Before each step the workers tell each other how many they have."""

    one_at_a_time = True

    def __init__(self, job: Communicator, own: Cursor | None) -> None:
        self.reader, self.fixed, self.carry = OneBatch(), None, None
        self._job, self._own, self._start = job, own, first_index()
        self._spec: Any = None

    def allow(self, batches: int | None) -> None:
        if self._own:
            self._own.allow(batches)

    def fill(self) -> bool:
        if self.fixed is not None and int(self.carry) == 0:
            return True
        with tf.device(devices.CPU):
            batch = self._next_own()
            outlines = self._job.exchange("next batch", None if batch is None else _outline(batch))
            holders = [rank for rank, each in enumerate(outlines) if each]
            if not holders:
                return False
            _require_joinable(outlines)
            if len(holders) < len(outlines):  # the others need a row to stand in, which does not count
                row = cut(batch, slice(0, 1)) if self._job.rank == holders[0] else None
                row = self._job.broadcast(row, holders[0])
                batch = row if batch is None else batch
            self.fixed, self.carry = self._shares(batch, outlines), self._start
        spec = spec_of(batch, any_rows=True)
        self._spec = spec if self._spec in (None, spec) else widened(self._spec, spec)
        self.specs = spec_of_shards(self.fixed, self._spec), INDEX_SPEC
        return True

    def close(self) -> None:
        if self._own:
            self._own.close()
        self._own = None

    def _next_own(self) -> Any:
        if self._own and self.fixed is not None:
            self._own.drop()  # only now, since that may wait for a batch
        if self._own and not self._own.fill():
            self.close()
        return self._own and self._own.peek().batches[0]

    def _shares(self, batch: Any, outlines: list[Any]) -> BatchShards:
        each = len(Replicas.of(self._job).local)
        local = Replicas(each, tuple(range(each)))
        lengths = np.array([outline[0] if outline else [0] * len(row_leaves(batch)) for outline in outlines]).T
        leaf_rows = np.array([np.concatenate([*map(local.rows, leaf)]) for leaf in lengths], np.int32)
        leaf_rows = leaf_rows[:1] if (leaf_rows == leaf_rows[0]).all() else leaf_rows
        return BatchShards(local.divide(batch).batches, tf.constant(leaf_rows[0]), tf.constant(leaf_rows))


def _outline(batch: Any) -> tuple[list[int], str]:
    """Each leaf's rows, and all else that must be equal on all workers."""

    def described(leaf: Any) -> str:
        if not has_rows(leaf):
            return "None" if leaf is None else f"the scalar {leaf.numpy()!r:.20} ({checksum(leaf):x})"
        return f"{leaf.dtype.name}{['rows', *leaf.shape[1:]]}".replace("'", "")

    return [int(count_rows(leaf)) for leaf in row_leaves(batch)], ", ".join(map(described, tf.nest.flatten(batch)))


def _require_joinable(outlines: list[Any]) -> None:
    if len({each[1] for each in outlines if each}) > 1:
        raise ValueError(
            f"The workers' batches cannot be joined: {by_rank(each[1] if each else 'none' for each in outlines)}. "
            "They may differ in their number of rows only, so pad them to one size."
        )
