"""How a global batch is sharded among the replicas, evenly or in the ratios of `shares=`, and joined again."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from tfpar.backends import devices
from tfpar.backends.communicator import Communicator

Leaf: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor
Batch: TypeAlias = Leaf | tuple["Batch", ...] | dict[str, "Batch"] | None
Spec: TypeAlias = tf.TypeSpec | tuple["Spec", ...] | dict[str, "Spec"] | None
RowCounts: TypeAlias = np.ndarray | tf.Tensor  # int32 [replicas]
T = TypeVar("T")

_PERIOD = 1024  # rows, after which the order in which they are assigned repeats


class BatchShards(NamedTuple):
    """One global batch: a shard for each of this process's replicas, and every replica's row counts.

    Every leaf with an axis is sharded along the first one; its other axes are those of the global batch.
    A replica with no rows of a leaf may hold one that is borrowed from the batch, and that does not count.
    """

    batches: tuple[Batch, ...]
    rows: tf.Tensor  # int32 [replicas], of the first leaf with an axis
    leaf_rows: tf.Tensor  # int32 [1, replicas] if the leaves have one length, else [leaves with an axis, replicas]

    @classmethod
    def of_one_length(cls, batches: tuple[Batch, ...], rows: RowCounts) -> "BatchShards":
        rows = tf.convert_to_tensor(rows, tf.int32)
        return cls(batches, rows, tf.expand_dims(rows, 0))


class ShardRatios:
    """The shards' relative sizes. If they `may_change`, all workers must change them between the same two steps."""

    def __init__(self, ratios: Sequence[float], may_change: bool = False) -> None:
        self.may_change = may_change
        self.values, self._table = tuple(ratios), _row_count_table(ratios)
        with tf.device(devices.CPU):
            self._variable = tf.Variable(self._table, trainable=False) if may_change else None

    def change(self, ratios: Sequence[float]) -> None:
        assert self._variable is not None
        self.values, self._table = tuple(ratios), _row_count_table(ratios)
        self._variable.assign(self._table)

    def rows(self, total: int | tf.Tensor) -> RowCounts:
        """Each replica's row count. No replica has more rows of a shorter batch."""
        if not tf.is_tensor(total) and (tf.executing_eagerly() or not self.may_change):
            return (total // _PERIOD * self._table[-1] + self._table[total % _PERIOD]).astype(np.int32)
        table = tf.convert_to_tensor(self._table if self._variable is None else self._variable)
        return total // _PERIOD * table[-1] + tf.gather(table, total % _PERIOD)


def _row_count_table(ratios: Sequence[float]) -> np.ndarray:
    """Entry `n` has the row counts for `n` rows. Each row goes to the replica that is furthest below its ratio."""
    due = (np.arange(_PERIOD)[:, None] + 0.5) / np.maximum(np.divide(ratios, max(ratios)), 1e-9)
    takers = np.argsort(due, axis=None, kind="stable")[:_PERIOD] % len(ratios)
    return np.cumsum(np.pad(np.eye(len(ratios))[takers], [(1, 0), (0, 0)]), axis=0).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Replicas:
    """The number of replicas in the job, and which of them this process runs."""

    count: int
    local: tuple[int, ...]
    ratios: ShardRatios | None = None
    gpus: tuple[str, ...] = ()  # of the local replicas

    @classmethod
    def of(cls, job: Communicator, ratios: ShardRatios | None = None) -> "Replicas":
        each = job.num_replicas // job.num_workers
        gpus = tuple(job.backend.devices) if len(job.backend.devices) == each and not job.backend.is_on_cpu else ()
        return cls(job.num_replicas, tuple(range(job.rank * each, (job.rank + 1) * each)), ratios, gpus)

    @property
    def prefetches(self) -> bool:
        """Whether shards go to the GPUs ahead of their step. They cannot if their sizes may still change."""
        return bool(self.gpus) and not (self.ratios and self.ratios.may_change)

    def rows(self, total: int | tf.Tensor) -> RowCounts:
        """Each replica's row count. Without ratios they are as even as can be, the larger shards first."""
        if self.ratios:
            return self.ratios.rows(total)
        return (total + np.arange(self.count - 1, -1, -1, dtype=np.int32)) // self.count

    def span(self, rows: RowCounts, replica: int) -> slice:
        """The rows of the global batch that `replica` holds."""
        if not isinstance(rows, np.ndarray):
            start = tf.where(rows[replica] > 0, tf.reduce_sum(rows[:replica]), 0)
            return slice(start, start + tf.maximum(rows[replica], 1))
        start = int(rows[:replica].sum())
        return slice(start, start + int(rows[replica])) if rows[replica] else slice(0, 1)

    def shard(self, batch: Batch, one_length: bool = False) -> BatchShards:
        """Cuts this process's shards out of a global batch of tensors, each leaf by its own length.

        With `one_length`, the caller knows that the leaves are equally long, though their shapes may not tell.
        """
        if one_length or has_one_length(batch) is True:
            rows = self.rows(count_rows(batch))
            shards = (batch if self.count == 1 else cut(batch, self.span(rows, replica)) for replica in self.local)
            return BatchShards.of_one_length(tuple(shards), rows)
        leaves = row_leaves(batch)
        counts = [self.rows(_length(leaf)) for leaf in leaves]

        def shard_of(replica: int) -> Batch:
            pairs = zip(leaves, counts, strict=True)
            return _with_row_leaves(batch, [cut(leaf, self.span(rows, replica)) for leaf, rows in pairs])

        leaf_rows = [tf.convert_to_tensor(rows, tf.int32) for rows in counts]
        batches = (batch,) if self.count == 1 else tuple(map(shard_of, self.local))
        return BatchShards(batches, leaf_rows[0], tf.stack(leaf_rows))

    def worker_shard(self, batch: Batch) -> BatchShards:
        """The rows of all local replicas as one shard, which `split_locally` cuts into theirs."""
        rows, each = self.rows(count_rows(batch)), len(self.local)
        totals = tf.reduce_sum(tf.reshape(rows, [-1, each]), 1) if tf.is_tensor(rows) else rows.reshape(-1, each).sum(1)
        return BatchShards.of_one_length((cut(batch, self.span(totals, self.local[0] // each)),), rows)

    def split_locally(self, shards: BatchShards) -> BatchShards:
        (joined,), own = shards.batches, shards.rows[self.local[0] : self.local[-1] + 1]
        if len(self.local) == 1:
            return shards
        return shards._replace(batches=tuple(cut(joined, self.span(own, each)) for each in range(len(self.local))))

    def to_gpus(self, batches: tuple[Batch, ...]) -> tuple[Batch, ...]:
        """Copies each local replica's shard to its GPU, except for the leaves that belong on the host."""

        def copy(leaf: Leaf, gpu: str) -> Leaf:
            if not is_for_gpu(leaf):
                return leaf
            with tf.device(gpu):
                return tf.identity(leaf)

        pairs = zip(batches, self.gpus, strict=False)
        return tuple(tf.nest.map_structure(functools.partial(copy, gpu=gpu), each) for each, gpu in pairs) or batches


def join(batches: Sequence[Batch], leaf_rows: tf.Tensor | Sequence[Sequence[int]]) -> Batch:
    """The global batch, from the eager shards of all replicas in rank order. Borrowed rows are left out."""
    by_leaf = list(zip(*map(row_leaves, batches), strict=True))
    counts = np.broadcast_to(leaf_rows, (len(by_leaf), len(batches))).tolist()

    def join_leaf(shards: Sequence[Leaf], rows: list[int]) -> Leaf:
        filled = [cut(shard, slice(0, count)) for shard, count in zip(shards, rows, strict=True) if count]
        if not filled:
            return shards[0]
        return tf.sparse.concat(0, filled) if isinstance(filled[0], tf.SparseTensor) else tf.concat(filled, 0)

    return _with_row_leaves(batches[0], list(map(join_leaf, by_leaf, counts)))


def has_one_length(batch: Batch) -> bool | tf.Tensor:
    """Whether all leaves of a batch are equally long: a bool where the shapes tell, else a tensor."""
    lengths = [_length(leaf) for leaf in row_leaves(batch)]
    if len(lengths) < 2:
        return True
    if not any(map(tf.is_tensor, lengths)):
        return len(set(lengths)) == 1
    return tf.reduce_all(tf.stack(lengths[1:]) == lengths[0])


def count_rows(batch: Batch) -> int | tf.Tensor:
    """A batch's length: an int where the shape tells, else a tensor."""
    leaves = row_leaves(batch)
    if not leaves:
        raise ValueError("The data holds single values, not batches. Call `.batch(size)` on the dataset.")
    return _length(leaves[0])


def cut(batch: T, span: slice, gpu: str | None = None) -> T:
    """The rows `span` of every tensor in a batch, which may be on a `gpu`. Scalars belong to all rows."""

    def cut_leaf(leaf: Leaf) -> Leaf:
        if not has_rows(leaf):
            return leaf
        if gpu and is_for_gpu(leaf):
            bounds = tf.stack([span.start]), tf.stack([span.stop])  # these stay on the host
            with tf.device(gpu):
                return tf.strided_slice(leaf, *bounds)
        if not isinstance(leaf, tf.SparseTensor):
            return leaf[span]
        first = tf.one_hot(0, tf.size(leaf.dense_shape), dtype=tf.int64)
        size = tf.where(first == 1, tf.cast(span.stop - span.start, tf.int64), leaf.dense_shape)
        rows = tf.sparse.slice(leaf, first * tf.cast(span.start, tf.int64), size)
        rows.set_shape([None, *leaf.shape[1:]])
        return rows

    return tf.nest.map_structure(cut_leaf, batch)


def spec_of(value: object, any_rows: bool = False) -> Any:
    """The same nest with each tensor's type in its place; with `any_rows`, for any length of its first axis."""

    def leaf_spec(leaf: Leaf | None) -> tf.TypeSpec | None:
        if leaf is None:
            return None
        spec = tf.type_spec_from_value(leaf)
        return with_rows(spec, None) if any_rows and has_rows(spec) else spec

    return tf.nest.map_structure(leaf_spec, value)


def with_rows(spec: tf.TypeSpec, rows: int | None) -> tf.TypeSpec:
    """The type with another length of its first axis."""
    return spec if spec.shape.rank is None else with_shape(spec, [rows, *spec.shape[1:]])


def with_shape(spec: tf.TypeSpec, shape: Sequence[int | None] | None) -> tf.TypeSpec:
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def checksum(values: object, running: int = 0) -> int:
    """A checksum of the tensors or arrays in a nest."""
    for leaf in tf.nest.flatten(values, expand_composites=True):
        if leaf is not None:
            array = np.asarray(leaf)
            data = repr(array.tolist()).encode() if array.dtype == object else array.reshape(-1).view(np.uint8).data
            running = zlib.crc32(data, running)
    return running


def has_rows(leaf: object) -> bool:
    """Whether a leaf of a batch, or of its type, may have an axis to shard."""
    return tf.TensorShape(getattr(leaf, "shape", ())).rank != 0


def is_for_gpu(leaf: object) -> bool:
    """TensorFlow keeps text and int32 on the host, and has few GPU kernels for ragged and sparse tensors."""
    return isinstance(leaf, tf.Tensor) and leaf.dtype not in (tf.string, tf.int32)


def row_leaves(batch: Batch) -> list[Leaf]:
    return list(filter(has_rows, tf.nest.flatten(batch)))


def _with_row_leaves(batch: Batch, leaves: list[Leaf]) -> Batch:
    remaining = iter(leaves)
    return tf.nest.map_structure(lambda leaf: next(remaining) if has_rows(leaf) else leaf, batch)


def _length(leaf: Leaf) -> int | tf.Tensor:
    if leaf.shape.rank and leaf.shape[0] is not None:
        return leaf.shape[0]
    if isinstance(leaf, tf.RaggedTensor):
        return leaf.nrows(tf.int32)
    # A leaf of unknown rank may turn out to be a scalar.
    return tf.shape(leaf)[0] if leaf.shape.rank else tf.concat([tf.shape(leaf), [1]], 0)[0]
