"""Decomposes softmax, cross-entropy and the like, so that the logits of a sharded head are never gathered."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfpar.compiler.ir import importer, shapes
from tfpar.compiler.ir.graph import Facts, Graph, Node, Value
from tfpar.compiler.spmd.placements import Partial, Placement, Sharded, weight_rows
from tfpar.compiler.spmd.rules.base import axis_in


def decomposed(node: Node, placements: Sequence[Placement], depth: int) -> Graph | None:
    """A graph whose results equal the node's outputs, and which can run on shards where the node cannot."""
    if node.type == "AddN" and 1 < placements.count(Partial()) < len(placements):
        return _with_one_sum(node, placements, depth)
    placement, function = placements[0] if placements else None, _FUNCTIONS.get(node.type)
    if function is None or not isinstance(placement, Sharded) or weight_rows(placement) is None:
        return None
    scores = node.inputs[0]
    if any(value.dims is None for value in node.inputs) or not scores.dtype.is_floating:
        return None
    if placement.axis != (axis_in(node.inputs[1], scores.rank) if node.type.startswith("Arg") else scores.rank - 1):
        return None

    def spelled(*tensors: tf.Tensor) -> list[tf.Tensor]:
        wide = tensors[0] if scores.dtype.size >= 4 else tf.cast(tensors[0], tf.float32)
        outputs = function(node, placement.axis, wide, *tensors[1:])
        return [tf.cast(tensor, value.dtype) for tensor, value in zip(outputs, node.outputs, strict=True)]

    specs = [tf.TensorSpec([n if isinstance(n, int) else None for n in each.dims], each.dtype) for each in node.inputs]
    graph = importer.read(tf.function(spelled, autograph=False).get_concrete_function(*specs))
    graph.substitute(dict(zip(graph.params, node.inputs, strict=True)))
    for each in graph.nodes:
        each.origin, each.control_inputs = node.origin, node.control_inputs if each.inputs else ()
    shapes.infer(graph, depth)
    return graph


def _with_one_sum(node: Node, placements: Sequence[Placement], depth: int) -> Graph:
    """Adds the partial sums first, such as the gradients that attention's query, key and value give their input."""

    def added(values: list[Value]) -> Node:
        total = Value(node.output.dtype, node.output.shape)
        shapes.settle(total, Facts(node.output.dims), depth)
        return dataclasses.replace(
            node, inputs=values, outputs=[total], attrs={"N": tf.compat.v1.AttrValue(i=len(values))}
        )

    pairs = list(zip(node.inputs, placements, strict=True))
    partial = added([value for value, placement in pairs if placement == Partial()])
    rest = added([*(value for value, placement in pairs if placement != Partial()), partial.output])
    return Graph([], [partial, rest], rest.outputs)


def _classes(scores: tf.Tensor, axis: int, dtype: tf.DType) -> tf.Tensor:
    """The number of each index of `axis`, in a shape that is broadcast against the scores."""
    return tf.reshape(tf.range(scores.shape[axis], dtype=dtype), [-1] + [1] * (scores.shape.rank - axis - 1))


def _counting_type(scores: tf.Tensor, axis: int) -> tf.DType:
    """It holds each class's number exactly. A GPU would send an entire matrix of int32 to the host to reduce it."""
    return tf.float32 if scores.shape[axis] <= 1 << 24 else tf.float64


def _exponentials(logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    shifted = logits - tf.reduce_max(logits, -1, keepdims=True)
    powers = tf.exp(shifted)
    return shifted, powers, tf.reduce_sum(powers, -1, keepdims=True)


def _softmax(node: Node, _: int, logits: tf.Tensor) -> list[tf.Tensor]:
    shifted, powers, total = _exponentials(logits)
    return [powers / total if node.type == "Softmax" else shifted - tf.math.log(total)]


def _cross_entropy(_: Node, __: int, logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    (shifted, powers, total), labels = _exponentials(logits), tf.cast(labels, logits.dtype)
    return [tf.reduce_sum((tf.math.log(total) - shifted) * labels, -1), powers / total - labels]


def _sparse_cross_entropy(_: Node, axis: int, logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    shifted, powers, total = _exponentials(logits)
    # As in the kernel, a label that is out of range raises on a CPU. It gives NaN on a GPU, which looks up a 0, and in
    # XLA, which looks up the nearest class.
    places = tf.gather(tf.range(1, logits.shape[axis] + 1, dtype=labels.dtype), labels)[:, None]
    is_label = tf.equal(places - 1, _classes(logits, axis, labels.dtype))
    total = tf.where((places > 0) & tf.equal(places - 1, labels[:, None]), total, math.nan)
    loss = tf.math.log(total) - tf.reduce_sum(tf.where(is_label, shifted, tf.zeros([], shifted.dtype)), -1, True)
    return [tf.squeeze(loss, 1), powers / total - tf.cast(is_label, powers.dtype)]


def _position_of_extreme(node: Node, axis: int, scores: tf.Tensor, _: tf.Tensor) -> list[tf.Tensor]:
    """The first of equals. The kernel skips a NaN."""
    reduce, worst = (tf.reduce_max, -math.inf) if node.type == "ArgMax" else (tf.reduce_min, math.inf)
    scores = tf.where(tf.math.is_nan(scores), tf.constant(worst, scores.dtype), scores)
    is_best = tf.equal(scores, reduce(scores, axis, keepdims=True))
    classes = _classes(scores, axis, _counting_type(scores, axis))
    return [tf.reduce_min(tf.where(is_best, classes, tf.cast(scores.shape[axis], classes.dtype)), axis)]


def _in_top_k(_: Node, axis: int, scores: tf.Tensor, labels: tf.Tensor, k: tf.Tensor) -> list[tf.Tensor]:
    dtype = _counting_type(scores, axis)
    is_label = tf.equal(tf.cast(labels[:, None], dtype), _classes(scores, axis, dtype))
    own = tf.reduce_sum(tf.where(is_label, scores, 0.0), -1, keepdims=True)
    ahead = tf.reduce_sum(tf.cast(scores > own, dtype), -1)
    is_valid = tf.reduce_all(tf.math.is_finite(scores), -1) & (labels >= 0) & (labels < scores.shape[axis])
    return [is_valid & (ahead < tf.cast(k, dtype))]


_FUNCTIONS: dict[str, Callable[..., list[tf.Tensor]]] = {
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
    "ArgMax": _position_of_extreme,
    "ArgMin": _position_of_extreme,
    "InTopKV2": _in_top_k,
}
