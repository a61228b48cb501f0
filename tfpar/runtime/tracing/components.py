"""Takes a batch apart into dense tensors that can each be sharded along their first axis, and reassembles it."""

import dataclasses
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tfpar.compiler.spmd.partitioner import MEASURED
from tfpar.compiler.unit import Input
from tfpar.data.batch_shards import cut, has_rows


@dataclasses.dataclass(frozen=True)
class Components:
    """For global batches of type `spec`. Leaves with the same number in `groups` are equally long."""

    spec: object  # a nest of tf.TypeSpec and None
    groups: tuple[int, ...]  # one for each leaf that has an axis

    def inputs(self, example_rows: int) -> tuple[list[tf.TensorSpec], list[Input]]:
        pairs = [pair for spec, group in self._leaves() if spec is not None for pair in _described(spec, group)]
        return [spec for spec, _ in pairs], [Input(group, [example_rows]) for _, group in pairs]

    def assemble(self, tensors: Sequence[tf.Tensor]) -> object:
        remaining = iter(tensors)
        return tf.nest.map_structure(lambda spec: None if spec is None else _assembled(spec, remaining), self.spec)

    def of_shard(self, shard: object, counts: tf.Tensor, replica: int, gpu: str | None) -> list[tf.Tensor]:
        """The components of one replica's batch shard. `counts` has each group's rows on each replica."""
        tensors = []
        for leaf, (spec, group) in zip(tf.nest.flatten(shard), self._leaves(), strict=True):
            if group is None or counts.shape[1] == 1:
                tensors += _taken_apart(leaf, 0) if spec is not None else []
                continue
            own = cut(leaf, slice(0, counts[group, replica]), gpu)  # an empty shard may hold a borrowed row
            tensors += _taken_apart(own, tf.reduce_sum(counts[group, :replica]))
        return tensors

    def _leaves(self) -> Iterator[tuple[tf.TypeSpec | None, int | None]]:
        groups = iter(self.groups)
        return ((spec, next(groups) if has_rows(spec) else None) for spec in tf.nest.flatten(self.spec))


def _described(spec: tf.TypeSpec, group: int | None) -> list[tuple[tf.TensorSpec, int | None]]:
    shape = spec.shape
    if isinstance(spec, tf.SparseTensorSpec):
        return [
            (tf.TensorSpec([shape[0], 0], tf.int32), group),  # only tells the number of rows
            (tf.TensorSpec([None, shape.rank], tf.int64), MEASURED),
            (tf.TensorSpec([None], spec.dtype), MEASURED),
            (tf.TensorSpec([shape.rank], tf.int64), None),
        ]
    if isinstance(spec, tf.RaggedTensorSpec) and spec.ragged_rank:
        inner = [(tf.TensorSpec([None], spec.row_splits_dtype), MEASURED)] * (spec.ragged_rank - 1)
        values = tf.TensorSpec([None, *shape[spec.ragged_rank + 1 :]], spec.dtype)
        return [(tf.TensorSpec(shape[:1], spec.row_splits_dtype), group), *inner, (values, MEASURED)]
    return [(tf.TensorSpec(shape, spec.dtype), group)]


def _taken_apart(leaf: tf.Tensor | tf.SparseTensor | tf.RaggedTensor, first_row: int | tf.Tensor) -> list[tf.Tensor]:
    if isinstance(leaf, tf.SparseTensor):
        indices = leaf.indices + tf.one_hot(0, leaf.shape.rank, dtype=tf.int64) * tf.cast(first_row, tf.int64)
        return [tf.zeros([leaf.dense_shape[0], 0], tf.int32), indices, leaf.values, leaf.dense_shape]
    if isinstance(leaf, tf.RaggedTensor):
        return [*leaf.nested_row_lengths(), leaf.flat_values]
    return [tf.convert_to_tensor(leaf)]


def _assembled(spec: tf.TypeSpec, tensors: Iterator[tf.Tensor]) -> tf.Tensor | tf.SparseTensor | tf.RaggedTensor:
    if isinstance(spec, tf.SparseTensorSpec):
        marker, indices, values, shape = (next(tensors) for _ in range(4))
        found = zip([tf.shape(marker, tf.int64)[0], *tf.unstack(shape)[1:]], spec.shape, strict=True)
        dims = [each if known is None else tf.constant(known, tf.int64) for each, known in found]
        return tf.SparseTensor(indices, values, tf.stack(dims))
    levels = [next(tensors) for _ in range(getattr(spec, "ragged_rank", 0))]
    result = next(tensors)
    for axis, lengths in reversed(list(enumerate(levels, 1))):
        if spec.shape[axis] is None:
            result = tf.RaggedTensor.from_row_lengths(result, lengths, validate=False)
        else:
            width, rows = tf.constant(spec.shape[axis], lengths.dtype), tf.size(lengths, lengths.dtype)
            result = tf.RaggedTensor.from_uniform_row_length(result, width, rows, validate=False)
    return result
