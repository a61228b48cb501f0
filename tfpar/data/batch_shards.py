"""How a global batch is divided among replicas: evenly, or in the ratios of `shares=`."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfpar.backends import devices
from tfpar.backends.communicator import Communicator

_PERIOD = 1024  # rows, after which the order in which they are dealt repeats


class ShardRatios:
    """If they `may_change`, all workers must change them between the same two steps."""

    def __init__(self, weights: Sequence[float], may_change: bool = False) -> None:
        self.may_change = may_change
        self.values, self._table = tuple(weights), _dealt(weights)
        with tf.device(devices.CPU):
            self._variable = tf.Variable(self._table, trainable=False) if may_change else None

    def change(self, weights: Sequence[float]) -> None:
        assert self._variable is not None
        self.values, self._table = tuple(weights), _dealt(weights)
        self._variable.assign(self._table)

    def rows(self, total: Any) -> Any:
        """Each replica's row count. No replica has more rows of a shorter batch."""
        if not tf.is_tensor(total) and (tf.executing_eagerly() or not self.may_change):
            return (total // _PERIOD * self._table[-1] + self._table[total % _PERIOD]).astype(np.int32)
        table = tf.convert_to_tensor(self._table if self._variable is None else self._variable)
        return total // _PERIOD * table[-1] + tf.gather(table, total % _PERIOD)


def _dealt(weights: Sequence[float]) -> np.ndarray:
    """Row `n` has the counts after `n` rows were dealt, each to the replica that is furthest below its share."""
    due = (np.arange(_PERIOD)[:, None] + 0.5) / np.maximum(np.divide(weights, max(weights)), 1e-9)
    takers = np.argsort(due, axis=None, kind="stable")[:_PERIOD] % len(weights)
    return np.cumsum(np.pad(np.eye(len(weights))[takers], [(1, 0), (0, 0)]), axis=0).astype(np.int32)


class BatchShards(NamedTuple):
    """One global batch: a share for each of this process's replicas, and every replica's row counts.

    Every leaf with an axis is divided along the first one; its other axes are those of the global batch.
    A replica with no rows of a leaf may hold one that is borrowed from the batch, and that does not count.
    """

    batches: tuple[Any, ...]
    rows: Any  # int32 [replicas], of the first leaf with an axis
    leaf_rows: Any  # int32 [1, replicas] if the leaves have one length, else [leaves with an axis, replicas]

    @classmethod
    def of_one_length(cls, batches: tuple[Any, ...], rows: Any) -> "BatchShards":
        rows = tf.convert_to_tensor(rows, tf.int32)
        return cls(batches, rows, tf.expand_dims(rows, 0))


@dataclasses.dataclass(frozen=True)
class Replicas:
    """The number of replicas in the job, and which of them this process runs."""

    count: int
    local: tuple[int, ...]
    weights: ShardRatios | None = None
    gpus: tuple[str, ...] = ()  # of the local replicas

    @classmethod
    def of(cls, job: Communicator, weights: ShardRatios | None = None) -> "Replicas":
        each = job.num_replicas // job.num_workers
        gpus = tuple(job.backend.devices) if len(job.backend.devices) == each and not job.backend.is_on_cpu else ()
        return cls(job.num_replicas, tuple(range(job.rank * each, (job.rank + 1) * each)), weights, gpus)

    @property
    def prefetches(self) -> bool:
        """Whether shares go to the GPUs ahead of their step. Those that may change cannot be divided ahead."""
        return bool(self.gpus) and not (self.weights and self.weights.may_change)

    def rows(self, total: Any) -> Any:
        """Each replica's row count. Without weights they are as even as can be, the larger shares first."""
        if self.weights:
            return self.weights.rows(total)
        return (total + np.arange(self.count - 1, -1, -1, dtype=np.int32)) // self.count

    def span(self, rows: Any, replica: int) -> slice:
        """The rows of the global batch that `replica` holds."""
        if tf.is_tensor(rows):
            start = tf.where(rows[replica] > 0, tf.reduce_sum(rows[:replica]), 0)
            return slice(start, start + tf.maximum(rows[replica], 1))
        start = int(rows[:replica].sum())
        return slice(start, start + int(rows[replica])) if rows[replica] else slice(0, 1)

    def of_worker(self, batch: Any) -> BatchShards:
        """The rows of all local replicas as one share, which `among_local` divides."""
        rows, each = self.rows(count_rows(batch)), len(self.local)
        by_worker = (
            tf.reduce_sum(tf.reshape(rows, [-1, each]), 1) if tf.is_tensor(rows) else rows.reshape(-1, each).sum(1)
        )
        return BatchShards.of_one_length((cut(batch, self.span(by_worker, self.local[0] // each)),), rows)

    def among_local(self, shares: BatchShards) -> BatchShards:
        (joined,), own = shares.batches, shares.rows[self.local[0] : self.local[-1] + 1]
        if len(self.local) == 1:
            return shares
        return shares._replace(batches=tuple(cut(joined, self.span(own, each)) for each in range(len(self.local))))

    def to_gpus(self, batches: tuple[Any, ...]) -> tuple[Any, ...]:
        """Copies each local replica's share to its GPU, as far as a GPU holds such tensors."""

        def copy(leaf: Any, gpu: str) -> Any:
            if not is_for_gpu(leaf):
                return leaf
            with tf.device(gpu):
                return tf.identity(leaf)

        pairs = zip(batches, self.gpus, strict=False)
        return tuple(tf.nest.map_structure(functools.partial(copy, gpu=gpu), each) for each, gpu in pairs) or batches

    def divide(self, batch: Any, one_length: bool = False) -> BatchShards:
        """Cuts this process's shares out of a global batch of tensors, each leaf by its own length.

        With `one_length`, the caller knows that the leaves are equally long, though their shapes may not tell.
        """
        if one_length or has_one_length(batch) is True:
            rows = self.rows(count_rows(batch))
            parts = (batch if self.count == 1 else cut(batch, self.span(rows, replica)) for replica in self.local)
            return BatchShards.of_one_length(tuple(parts), rows)
        leaves = row_leaves(batch)
        counts = [self.rows(_length(leaf)) for leaf in leaves]

        def share(replica: int) -> Any:
            pairs = zip(leaves, counts, strict=True)
            return _with_row_leaves(batch, [cut(leaf, self.span(rows, replica)) for leaf, rows in pairs])

        leaf_rows = [tf.convert_to_tensor(rows, tf.int32) for rows in counts]
        return BatchShards(
            (batch,) if self.count == 1 else tuple(map(share, self.local)), leaf_rows[0], tf.stack(leaf_rows)
        )


def join(batches: Sequence[Any], leaf_rows: Any) -> Any:
    """The global batch, from the eager shares of all replicas in rank order. Borrowed rows are left out."""
    by_leaf = list(zip(*map(row_leaves, batches), strict=True))
    counts = np.broadcast_to(leaf_rows, (len(by_leaf), len(batches))).tolist()

    def join_leaf(shares: Sequence[Any], rows: list[int]) -> Any:
        parts = [cut(share, slice(0, count)) for share, count in zip(shares, rows, strict=True) if count]
        if not parts:
            return shares[0]
        return tf.sparse.concat(0, parts) if isinstance(parts[0], tf.SparseTensor) else tf.concat(parts, 0)

    return _with_row_leaves(batches[0], list(map(join_leaf, by_leaf, counts)))


def has_one_length(batch: Any) -> Any:
    """Whether all leaves of a batch are equally long: a bool where the shapes tell, else a tensor."""
    lengths = [_length(leaf) for leaf in row_leaves(batch)]
    if len(lengths) < 2:
        return True
    if not any(map(tf.is_tensor, lengths)):
        return len(set(lengths)) == 1
    return tf.reduce_all(tf.stack(lengths[1:]) == lengths[0])


def count_rows(batch: Any) -> Any:
    """A batch's length: an int where the shape tells, else a tensor."""
    leaves = row_leaves(batch)
    if not leaves:
        raise ValueError("The data holds single values, not batches. Call `.batch(size)` on the dataset.")
    return _length(leaves[0])


def cut(batch: Any, span: slice, gpu: str | None = None) -> Any:
    """The rows `span` of every tensor in a batch, which may be on a `gpu`. Scalars belong to all rows."""

    def cut_leaf(leaf: Any) -> Any:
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
        part = tf.sparse.slice(leaf, first * tf.cast(span.start, tf.int64), size)
        part.set_shape([None, *leaf.shape[1:]])
        return part

    return tf.nest.map_structure(cut_leaf, batch)


def spec_of(value: Any, any_rows: bool = False) -> Any:
    """The type of each tensor in a nest; with `any_rows`, for any length of its first axis."""

    def leaf_spec(leaf: Any) -> Any:
        if leaf is None:
            return None
        spec = tf.type_spec_from_value(leaf)
        return with_rows(spec, None) if any_rows and has_rows(spec) else spec

    return tf.nest.map_structure(leaf_spec, value)


def with_rows(spec: Any, rows: int | None) -> Any:
    """The type with another length of its first axis."""
    return spec if spec.shape.rank is None else with_shape(spec, [rows, *spec.shape[1:]])


def with_shape(spec: tf.TypeSpec, shape: Sequence[int | None] | None) -> tf.TypeSpec:
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def checksum(values: Any, running: int = 0) -> int:
    """A checksum of the tensors or arrays in a nest."""
    for leaf in tf.nest.flatten(values, expand_composites=True):
        if leaf is not None:
            array = np.asarray(leaf)
            data = repr(array.tolist()).encode() if array.dtype == object else array.reshape(-1).view(np.uint8).data
            running = zlib.crc32(data, running)
    return running


def has_rows(leaf: Any) -> bool:
    """Whether a leaf of a batch, or of its type, may have an axis to divide."""
    return tf.TensorShape(getattr(leaf, "shape", ())).rank != 0


def is_for_gpu(leaf: Any) -> bool:
    """TensorFlow keeps text and int32 on the host, and has few GPU kernels for ragged and sparse tensors."""
    return isinstance(leaf, tf.Tensor) and leaf.dtype not in (tf.string, tf.int32)


def row_leaves(batch: Any) -> list[Any]:
    return list(filter(has_rows, tf.nest.flatten(batch)))


def _with_row_leaves(batch: Any, leaves: list[Any]) -> Any:
    remaining = iter(leaves)
    return tf.nest.map_structure(lambda leaf: next(remaining) if has_rows(leaf) else leaf, batch)


def _length(leaf: Any) -> Any:
    if leaf.shape.rank and leaf.shape[0] is not None:
        return leaf.shape[0]
    if isinstance(leaf, tf.RaggedTensor):
        return leaf.nrows(tf.int32)
    # A leaf of unknown rank may turn out to be a scalar.
    return tf.shape(leaf)[0] if leaf.shape.rank else tf.concat([tf.shape(leaf), [1]], 0)[0]
