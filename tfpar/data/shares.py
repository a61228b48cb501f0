"""How a global batch is divided among replicas."""

import dataclasses
import zlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfpar.backends.job import Job


class Shares(NamedTuple):
    """One global batch: a part for each of this process's replicas, and every replica's row count.

    A replica with no rows still holds one, borrowed from the batch. Its results are dropped, but no
    layer or loss ever meets an empty tensor.
    """

    batches: tuple[Any, ...]
    rows: Any


@dataclasses.dataclass(frozen=True)
class Layout:
    """The number of replicas in the job, and which of them this process runs."""

    count: int
    local: tuple[int, ...]

    @classmethod
    def of(cls, job: Job) -> "Layout":
        each = job.num_replicas // job.num_workers
        return cls(job.num_replicas, tuple(range(job.rank * each, (job.rank + 1) * each)))

    def rows(self, total: Any) -> Any:
        """Each replica's row count: as even as can be, the larger shares first."""
        return (total + np.arange(self.count - 1, -1, -1, dtype=np.int32)) // self.count

    def span(self, rows: np.ndarray, replica: int) -> slice:
        """The rows of the global batch that `replica` holds."""
        start = int(rows[:replica].sum())
        return slice(start, start + int(rows[replica])) if rows[replica] else slice(0, 1)

    def divide(self, batch: Any) -> Shares:
        """Cuts this process's parts out of a global batch of tensors."""
        total = count_rows(batch)
        rows = self.rows(total)
        if self.count == 1:
            return Shares((batch,), tf.convert_to_tensor(rows, tf.int32))
        message = "Every tensor in a batch must have the same number of rows, so that it can be divided."
        checks = [tf.debugging.assert_equal(_length(leaf), total, message) for leaf in _row_leaves(batch)[1:]]
        with tf.control_dependencies(checks):
            checked = tf.identity(tf.cast(rows, tf.int32))
        batches = []
        for replica in self.local:
            if tf.is_tensor(rows):
                start = tf.where(rows[replica] > 0, tf.reduce_sum(rows[:replica]), 0)
                span = slice(start, start + tf.maximum(rows[replica], 1))
            else:
                span = self.span(rows, replica)
            batches.append(cut(batch, span))
        return Shares(tuple(batches), checked)


def count_rows(batch: Any) -> Any:
    """A batch's length: an int where the shape tells, else a tensor."""
    leaves = _row_leaves(batch)
    if not leaves:
        raise ValueError("The data holds single values, not batches. Call `.batch(size)` on the dataset.")
    return _length(leaves[0])


def cut(batch: Any, span: slice) -> Any:
    """The rows `span` of every tensor in a batch. Scalars belong to all rows."""

    def cut_leaf(leaf: Any) -> Any:
        if leaf is None or tf.TensorShape(leaf.shape).rank == 0:
            return leaf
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
        if not any_rows or not spec.shape.rank:
            return spec
        shape = [None, *spec.shape[1:]]
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
        return type(spec)(shape, spec.dtype)

    return tf.nest.map_structure(leaf_spec, value)


def checksum(values: Any, running: int = 0) -> int:
    """A checksum of the tensors or arrays in a nest."""
    for leaf in tf.nest.flatten(values, expand_composites=True):
        if leaf is not None:
            array = np.asarray(leaf)
            data = repr(array.tolist()).encode() if array.dtype == object else array.reshape(-1).view(np.uint8).data
            running = zlib.crc32(data, running)
    return running


def _row_leaves(batch: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(batch) if leaf is not None and leaf.shape.rank != 0]


def _length(leaf: Any) -> Any:
    if leaf.shape.rank and leaf.shape[0] is not None:
        return leaf.shape[0]
    return leaf.nrows(tf.int32) if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]
