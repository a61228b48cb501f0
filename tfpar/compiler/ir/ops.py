"""Makes TensorFlow's ops from nodes, and the small nodes that passes need."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.compiler.ir.graph import Node, Origin, Value


def run_op(node: Node, inputs: Sequence[tf.Tensor], **attrs: Any) -> list[tf.Tensor]:
    """Adds the node's op to the graph that is being traced. `attrs` replace the node's own."""
    if node.function:
        outputs = node.function(*inputs)
        return [] if outputs is None else list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    return list(create_op(node.type, inputs, [value.dtype for value in node.outputs], node.attrs | attrs).outputs)


def create_op(
    kind: str, inputs: Sequence[tf.Tensor], types: list[tf.DType], attrs: Any, name: str | None = None
) -> Any:
    return _private.create_op(tf.compat.v1.get_default_graph(), kind, list(inputs), types, attrs, name)


def computed(kind: str, function: Callable[..., Any], inputs: Sequence[Value], like: Value, origin: Origin) -> Node:
    """A node with one output, of the type and shape of `like`."""
    return Node(kind, list(inputs), [like.like()], origin=origin, function=function)


def constant(values: Any, dtype: tf.DType, origin: Origin) -> Node:
    array = np.asarray(values, dtype.as_numpy_dtype)
    attrs = {"dtype": attribute(type=dtype.as_datatype_enum), "value": attribute(tensor=tf.make_tensor_proto(array))}
    return Node("Const", [], [Value(dtype, array.shape)], attrs, origin)


def attribute(**field: Any) -> Any:
    return tf.compat.v1.AttrValue(**field)


def along(axis: int, rank: int, value: Any, others: Any) -> list[Any]:
    return [value if each == axis else others for each in range(rank)]


def even_counts(total: tf.Tensor, shares: int) -> tf.Tensor:
    """The rows of each share: as even as can be, the larger ones first."""
    return (total + tf.range(shares - 1, -1, -1)) // shares


def slice_along(tensor: tf.Tensor, axis: int, start: Any, length: Any) -> tf.Tensor:
    return _like(tf.slice(tensor, _by_axis(tensor, axis, start, 0), _by_axis(tensor, axis, length, -1)), tensor, axis)


def pad_along(tensor: tf.Tensor, axis: int, before: Any, after: Any, filler: float | None = None) -> tf.Tensor:
    if tensor.shape.rank is None:
        paddings = tf.stack([_by_axis(tensor, axis, before, 0), _by_axis(tensor, axis, after, 0)], 1)
    else:
        paddings = along(axis, tensor.shape.rank, [before, after], [0, 0])
    # oneDNN would fuse a plain Pad with a convolution, and overlook the padding of the rows.
    values = tf.zeros([], tensor.dtype) if filler is None else filler
    padded = tf.raw_ops.PadV2(input=tensor, paddings=paddings, constant_values=values)
    return _like(padded, tensor, axis)


def _by_axis(tensor: tf.Tensor, axis: int, value: Any, others: int) -> Any:
    if tensor.shape.rank is None:
        return tf.one_hot(axis, tf.rank(tensor), tf.cast(value, tf.int32), others)
    return along(axis, tensor.shape.rank, value, others)


def _like(result: tf.Tensor, tensor: tf.Tensor, axis: int) -> tf.Tensor:
    """Keeps the other axes' static lengths, without which some ops infer a wrong shape."""
    if tensor.shape.rank is not None:
        result.set_shape([None if each == axis else length for each, length in enumerate(tensor.shape)])
    return result


def requiring(condition: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    """Fails where lengths do not fit, as one device would.

    TensorFlow's optimizer drops a check that nothing reads, and a reshape that can only succeed by changing nothing.
    """
    shape = tf.shape(tensor)
    checked = tf.slice(tensor, tf.zeros_like(shape) + tf.cast(~condition, tf.int32), shape, name="lengths_must_match")
    checked.set_shape(tensor.shape)
    return checked


def with_rank(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    if tensor.shape.rank is None:
        tensor.set_shape([None] * rank)
    return tensor
