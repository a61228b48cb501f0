"""Reductions, and the ops that are made of them: softmax, cross-entropy and BatchNorm."""

import math

from tfpar.compiler.ir.graph import Node
from tfpar.compiler.native import tensors
from tfpar.compiler.native.builder import Builder
from tfpar.compiler.native.machine import functions
from tfpar.compiler.native.machine.assembly import DOUBLE, FLOAT, INT
from tfpar.compiler.native.rules import indexing, pointwise
from tfpar.compiler.native.rules.base import numpy_type, require, rule
from tfpar.compiler.native.statements import Combine
from tfpar.compiler.native.tensors import Tensor, apply, where

_COMBINES: dict[str, Combine] = {"Sum": "sum", "Mean": "sum", "Max": "max", "Any": "max", "Min": "min", "All": "min"}


@rule(" ".join(_COMBINES))
def _reduce(builder: Builder, node: Node, x: Tensor, axes: Tensor) -> Tensor:
    chosen = set(map(x.axis, axes.integers))
    require(len(chosen) == axes.size and (node.type != "Mean" or x.dtype.kind == "f"))
    total = builder.reduce(x, chosen, _COMBINES[node.type])
    total = total / (x.size // total.size) if node.type == "Mean" else total
    return total if node.attr("keep_dims") else total[tuple(0 if n in chosen else slice(None) for n in range(x.rank))]


@rule("BiasAddGrad FlatBiasAddGrad")
def _bias_gradient(builder: Builder, node: Node, gradient: Tensor) -> Tensor:
    require(node.attr("data_format", "NHWC") == "NHWC")
    return _by_channel(builder, gradient)


@rule("L2Loss")
def _l2_loss(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return builder.reshape(builder.reduce(x * x, range(x.rank)), []) / 2


@rule("ArgMax ArgMin")
def _place_of_extreme(builder: Builder, node: Node, x: Tensor, axis: Tensor) -> Tensor:
    require(x.dtype.kind in "fi")
    x, is_max = x.moved(x.axis(*axis.integers), -1), node.type == "ArgMax"
    x = where(x.equals(x), x, -math.inf if is_max else math.inf) if x.dtype.kind == "f" else x
    return first_extreme(builder, x, [-1], "max" if is_max else "min")[..., 0].cast(numpy_type(node.output.dtype))


def first_extreme(builder: Builder, x: Tensor, axes: list[int], combine: Combine) -> Tensor:
    """Its place among the elements of these axes, which stay with length 1."""
    shape = [length if axis in map(x.axis, axes) else 1 for axis, length in enumerate(x.shape)]
    places = builder.reshape(tensors.iota(count := math.prod(shape)), shape).cast(INT)
    return builder.reduce(where(x.equals(builder.reduce(x, axes, combine)), places, count - 1), axes, "min")


def _exponentials(builder: Builder, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The scores less their maximum, the exponentials of those, and their sum."""
    require(scores.dtype == FLOAT and scores.rank)
    shifted = scores - builder.reduce(scores, [-1], "max")
    grown = builder.store(apply(functions.exp, shifted))
    return shifted, grown, builder.reduce(grown, [-1])


@rule("Softmax LogSoftmax")
def _softmax(builder: Builder, node: Node, scores: Tensor) -> Tensor:
    shifted, grown, total = _exponentials(builder, builder.staged(scores) if pointwise.is_costly(scores) else scores)
    return (
        grown * builder.store(1 / total)
        if node.type == "Softmax"
        else shifted - builder.store(apply(functions.log, total))
    )


@rule("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(builder: Builder, node: Node, scores: Tensor, labels: Tensor) -> list[Tensor]:
    require(scores.rank == 2 and scores.shape == labels.shape)
    shifted, grown, total = _exponentials(builder, scores)
    losses = builder.reduce(labels * (builder.store(apply(functions.log, total)) - shifted), [-1])
    return [losses[:, 0], grown / total - labels]


@rule("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(builder: Builder, node: Node, scores: Tensor, labels: Tensor) -> list[Tensor]:
    require(scores.rank == 2 and labels.shape == scores.shape[:1])
    classes = scores.shape[1]
    message = f"Received a label value which is outside the valid range of [0, {classes})."
    labels = indexing.checked(builder, node, labels, classes, message).cast(INT)
    shifted, grown, total = _exponentials(builder, scores)
    is_label = tensors.iota(classes).cast(INT).equals(builder.store(labels)[:, None])
    losses = apply(functions.log, total) - builder.reduce(where(is_label, shifted, 0), [-1])
    return [losses[:, 0], grown * builder.store(1 / total) - is_label.cast(FLOAT)]


# BatchNorm, as `spmd/batch_norm.py` takes it apart


def _by_channel(builder: Builder, x: Tensor) -> Tensor:
    return builder.reshape(builder.reduce(x, range(x.rank - 1)), x.shape[-1:])


def _inverse_deviation(node: Node, variance: Tensor) -> Tensor:
    return apply(pointwise.OF_FLOATS["Rsqrt"], variance + node.attr("epsilon"))


@rule("BatchMoments")
def _moments(builder: Builder, node: Node, x: Tensor) -> Tensor:
    wide = x.cast(DOUBLE)
    return builder.concatenate([_by_channel(builder, each)[None] for each in (wide, wide * wide)], 0)


@rule("Normalize")
def _normalize(builder: Builder, node: Node, x: Tensor, *vectors: Tensor) -> Tensor:
    scale, offset, mean, variance = vectors
    require(x.dtype == FLOAT and all(each.shape == x.shape[-1:] for each in vectors))
    return (x - builder.store(mean)) * builder.store(scale * _inverse_deviation(node, variance)) + builder.store(offset)


@rule("NormalizeGrad")
def _fixed_gradients(builder: Builder, node: Node, gradient: Tensor, x: Tensor, *vectors: Tensor) -> list[Tensor]:
    scale, mean, variance = vectors
    require(x.dtype == FLOAT and gradient.shape == x.shape)
    inverse = builder.store(_inverse_deviation(node, variance))
    factor, centred = builder.store(scale * inverse), x - builder.store(mean)
    return [gradient * factor, _by_channel(builder, gradient * centred) * inverse, _by_channel(builder, gradient)]
