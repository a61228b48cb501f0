"""Takes BatchNorm's training kernels apart, so that global statistics need one all-reduce in each direction.

On a CPU the parts are calls of the fused kernel. On a GPU they are plain ops, which XLA fuses with their neighbours:
cuDNN's kernel gives NaN for one value a channel, and its gradient for fixed statistics is refused under determinism.
"""

import dataclasses
import functools
from collections.abc import Callable

import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.graph import Node, Value
from tfpar.compiler.spmd.rules.nn import has_global_statistics

_ROWS_AND_PIXELS = (0, 1, 2)


def divisible(node: Node, is_on_cpu: bool) -> list[Node] | None:
    """Between the two passes, the reserves then hold the mean and the variance."""
    if node.type not in ("FusedBatchNormV3", "FusedBatchNormGradV3") or not node.attr("is_training", True):
        return None
    if node.attr("data_format", "NHWC") != "NHWC":
        return None
    is_forward = node.type == "FusedBatchNormV3"
    if not has_global_statistics(node):
        kind, function = ("LocalBatchNorm", _local) if is_forward else ("LocalBatchNormGrad", _local_gradient)
        return None if is_on_cpu else [dataclasses.replace(node, type=kind, function=functools.partial(function, node))]
    size = Node("Size", node.inputs[:1], [Value(tf.int64, [])], origin=node.origin)
    size.attrs["out_type"] = ops.attribute(type=tf.int64.as_datatype_enum)
    return [size, *(_forward if is_forward else _backward)(node, size.output, is_on_cpu)]


def _forward(node: Node, size: Value, is_on_cpu: bool) -> list[Node]:
    x, scale, offset, *running = node.inputs
    y, *statistics = node.outputs
    moments, normalize = (_fused_moments, _fused_normalize) if is_on_cpu else (_moments, _normalize)
    sums = Value(tf.float64, [2, *scale.shape] if scale.shape.rank else None)
    make = functools.partial(Node, origin=node.origin, control_inputs=node.control_inputs)
    return [
        make("BatchMoments", [x], [sums], function=moments),
        make("BatchStatistics", [sums, size, *running], statistics, function=functools.partial(_statistics, node)),
        make("Normalize", [x, scale, offset, *statistics[2:4]], [y], function=functools.partial(normalize, node)),
    ]


def _backward(node: Node, size: Value, is_on_cpu: bool) -> list[Node]:
    """The gradient with the statistics held fixed, less what flows back through them."""
    upstream, x, scale, mean, variance, _ = node.inputs
    for_x, for_scale, for_offset, *unused = node.outputs

    def make(kind: str, inputs: list[Value], outputs: list[Value], function: Callable[..., object]) -> Node:
        return Node(
            kind,
            inputs,
            outputs,
            {},
            node.origin,
            function=functools.partial(function, node),
            control_inputs=node.control_inputs,
        )

    direct, indirect, slope, shift = for_x.like(), for_x.like(), for_scale.like(), for_offset.like()
    sums, fixed = [for_scale, for_offset], _fused_fixed_gradients if is_on_cpu else _fixed_gradients
    nodes = [
        make("NormalizeGrad", [upstream, x, scale, mean, variance], [direct, *sums], fixed),
        make("BatchStatistics", [scale, variance, *sums, size], [slope, shift, *unused], _factors),
    ]
    if not is_on_cpu:  # `direct` would be stored until the all-reduce has ended
        inputs = [upstream, x, scale, mean, variance, slope, shift]
        return [*nodes, make("NormalizeInputGrad", inputs, [for_x], _input_gradient)]
    return [
        *nodes,
        make("Normalize", [x, slope, shift, mean, variance], [indirect], _fused_normalize),
        Node("Sub", [direct, indirect], [for_x], origin=node.origin, control_inputs=node.control_inputs),
    ]


def _statistics(node: Node, sums: tf.Tensor, size: tf.Tensor, *running: tf.Tensor) -> list[tf.Tensor]:
    """All outputs of the kernel but the first."""
    count = tf.cast(size, tf.float64) / tf.cast(tf.shape(sums)[1], tf.float64)
    mean, squares = tf.unstack(sums / count, 2)
    variance = tf.maximum(squares - tf.square(mean), 0.0)
    unbiased = variance * (count / tf.maximum(count - 1, 1))
    mean, variance, unbiased = (tf.cast(each, tf.float32) for each in (mean, variance, unbiased))
    reported, factor = [mean, unbiased], node.attr("exponential_avg_factor", 1.0)
    if factor != 1:
        reported = [(1 - factor) * old + factor * new for old, new in zip(running, reported, strict=True)]
    return [*reported, mean, variance, tf.zeros([0])]


def _factors(node: Node, scale: tf.Tensor, variance: tf.Tensor, *sums_and_size: tf.Tensor) -> list[tf.Tensor]:
    """The slope and shift of what flows back through the statistics, and the gradient kernel's two empty outputs."""
    *sums, size = sums_and_size
    factor = scale * _inverse_deviation(node, variance) * tf.cast(tf.size(scale, tf.int64) / size, tf.float32)
    return [*(factor * each for each in sums), tf.zeros([0]), tf.zeros([0])]


def _sums(x: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor, is_unbiased: bool) -> tf.Tensor:
    """The sums of the values and of their squares; in float64, since the variance is a difference of the two."""
    count = tf.cast(tf.reduce_prod(tf.shape(x, tf.int64)[:3]), tf.float64)
    mean, variance = tf.cast(mean, tf.float64), tf.cast(variance, tf.float64)
    sums = tf.stack([count * mean, (count - int(is_unbiased)) * variance + count * tf.square(mean)])
    return tf.where(count > 0, sums, tf.zeros([], tf.float64))


def _inverse_deviation(node: Node, variance: tf.Tensor) -> tf.Tensor:
    return tf.math.rsqrt(variance + node.attr("epsilon"))


# The parts on a CPU


def _fused_moments(x: tf.Tensor) -> tf.Tensor:
    ones, nothing = tf.ones(tf.shape(x)[3:]), tf.zeros([0])
    _, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(x=x, scale=ones, offset=ones, mean=nothing, variance=nothing)
    return _sums(x, mean, variance, is_unbiased=True)


def _fused_normalize(node: Node, x: tf.Tensor, *vectors: tf.Tensor) -> tf.Tensor:
    named = dict(zip(("scale", "offset", "mean", "variance"), vectors, strict=True))
    return tf.raw_ops.FusedBatchNormV3(x=x, **named, epsilon=node.attr("epsilon"), is_training=False)[0]


def _fused_fixed_gradients(node: Node, *inputs: tf.Tensor) -> list[tf.Tensor]:
    return ops.run_op(node, [*inputs, tf.zeros([0])], is_training=ops.attribute(b=False))[:3]


# The parts on a GPU. As in Keras, they compute in float32.


def _moments(x: tf.Tensor) -> tf.Tensor:
    mean, variance = tf.nn.moments(tf.cast(x, tf.float32), _ROWS_AND_PIXELS)
    return _sums(x, mean, variance, is_unbiased=False)


def _normalize(node: Node, x: tf.Tensor, *vectors: tf.Tensor) -> tf.Tensor:
    scale, offset, mean, variance = vectors
    return tf.cast((tf.cast(x, tf.float32) - mean) * (scale * _inverse_deviation(node, variance)) + offset, x.dtype)


def _fixed_gradients(node: Node, upstream: tf.Tensor, x: tf.Tensor, *vectors: tf.Tensor) -> list[tf.Tensor]:
    scale, mean, variance = vectors
    wide, inverse = tf.cast(upstream, tf.float32), _inverse_deviation(node, variance)
    for_scale = tf.reduce_sum(wide * (tf.cast(x, tf.float32) - mean), _ROWS_AND_PIXELS) * inverse
    return [tf.cast(wide * (scale * inverse), x.dtype), for_scale, tf.reduce_sum(wide, _ROWS_AND_PIXELS)]


def _input_gradient(node: Node, upstream: tf.Tensor, x: tf.Tensor, *vectors: tf.Tensor) -> tf.Tensor:
    scale, mean, variance, slope, shift = vectors
    direct = tf.cast(upstream, tf.float32) * (scale * _inverse_deviation(node, variance))
    return tf.cast(direct - _normalize(node, tf.cast(x, tf.float32), slope, shift, mean, variance), x.dtype)


def _local(node: Node, x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, *running: tf.Tensor) -> list[tf.Tensor]:
    statistics = _statistics(node, _moments(x), tf.size(x, tf.int64), *running)
    return [_normalize(node, x, scale, offset, *statistics[2:4]), *statistics]


def _local_gradient(node: Node, upstream: tf.Tensor, x: tf.Tensor, *vectors: tf.Tensor) -> list[tf.Tensor]:
    scale, mean, variance, _ = vectors
    _, *sums = _fixed_gradients(node, upstream, x, scale, mean, variance)
    slope, shift, *unused = _factors(node, scale, variance, *sums, tf.size(x, tf.int64))
    return [_input_gradient(node, upstream, x, scale, mean, variance, slope, shift), *sums, *unused]
