"""Takes BatchNorm's training kernels apart, so that global statistics need one all-reduce in each direction."""

import functools
from typing import Any

import tensorflow as tf

from tfpar.graph import ops
from tfpar.graph.ir import Node, Value
from tfpar.graph.rules.normalization import has_global_statistics


def with_global_statistics(node: Node) -> list[Node] | None:
    """Between the two passes, the reserves then hold the mean and the variance."""
    if node.type not in ("FusedBatchNormV3", "FusedBatchNormGradV3") or not has_global_statistics(node):
        return None
    if node.attr("data_format", "NHWC") != "NHWC":
        return None
    size = Node("Size", node.inputs[:1], [Value(tf.int64, [])], origin=node.origin)
    size.attrs["out_type"] = ops.attribute(type=tf.int64.as_datatype_enum)
    return [size, *(_forward if node.type == "FusedBatchNormV3" else _backward)(node, size.output)]


def _forward(node: Node, size: Value) -> list[Node]:
    x, scale, offset, *running = node.inputs
    y, *statistics = node.outputs
    factor = node.attr("exponential_avg_factor", 1.0)

    def from_sums(sums: tf.Tensor, size: tf.Tensor, *running: tf.Tensor) -> list[tf.Tensor]:
        count = tf.cast(size, tf.float64) / tf.cast(tf.shape(sums)[1], tf.float64)
        mean, squares = tf.unstack(sums / count, 2)
        variance = tf.maximum(squares - tf.square(mean), 0.0)
        unbiased = variance * (count / tf.maximum(count - 1, 1))
        mean, variance, unbiased = (tf.cast(each, tf.float32) for each in (mean, variance, unbiased))
        reported = [mean, unbiased]
        if factor != 1:
            reported = [(1 - factor) * old + factor * new for old, new in zip(running, reported, strict=True)]
        return [*reported, mean, variance, tf.zeros([0])]

    sums = Value(tf.float64, [2, *scale.shape] if scale.shape.rank else None)
    make = functools.partial(Node, origin=node.origin, checks=node.checks)
    return [
        make("BatchMoments", [x], [sums], function=_moments),
        make("BatchStatistics", [sums, size, *running], statistics, function=from_sums),
        make("Normalize", [x, scale, offset, *statistics[2:4]], [y], function=functools.partial(_normalize, node)),
    ]


def _backward(node: Node, size: Value) -> list[Node]:
    """The gradient with the statistics held fixed, less what flows back through them."""
    upstream, x, scale, mean, variance, _ = node.inputs
    for_x, for_scale, for_offset, *unused = node.outputs
    epsilon = node.attr("epsilon")

    def with_fixed_statistics(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return ops.run_op(node, [*inputs, tf.zeros([0])], is_training=ops.attribute(b=False))[:3]

    def factors(scale: Any, variance: Any, for_scale: Any, for_offset: Any, size: Any) -> list[tf.Tensor]:
        factor = scale * tf.math.rsqrt(variance + epsilon) * tf.cast(tf.size(scale, tf.int64) / size, tf.float32)
        return [factor * for_scale, factor * for_offset, *[tf.zeros([0])] * len(unused)]

    direct, indirect, slope, shift = for_x.like(), for_x.like(), for_scale.like(), for_offset.like()
    make = functools.partial(Node, origin=node.origin, checks=node.checks)
    sums = [for_scale, for_offset]
    return [
        make("NormalizeGrad", [upstream, x, scale, mean, variance], [direct, *sums], function=with_fixed_statistics),
        make("BatchStatistics", [scale, variance, *sums, size], [slope, shift, *unused], function=factors),
        make("Normalize", [x, slope, shift, mean, variance], [indirect], function=functools.partial(_normalize, node)),
        make("Sub", [direct, indirect], [for_x]),
    ]


def _moments(x: tf.Tensor) -> tf.Tensor:
    """The sums of the values and of their squares; in float64, since the variance is a difference of the two."""
    channels, nothing = tf.shape(x)[3:], tf.zeros([0])
    count = tf.cast(tf.reduce_prod(tf.shape(x, tf.int64)[:3]), tf.float64)
    ones = tf.ones(channels)
    _, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(x=x, scale=ones, offset=ones, mean=nothing, variance=nothing)
    mean, variance = tf.cast(mean, tf.float64), tf.cast(variance, tf.float64)
    sums = tf.stack([count * mean, (count - 1) * variance + count * tf.square(mean)])
    return tf.where(count > 0, sums, tf.zeros([], tf.float64))


def _normalize(node: Node, x: Any, scale: Any, offset: Any, mean: Any, variance: Any) -> tf.Tensor:
    return tf.raw_ops.FusedBatchNormV3(
        x=x, scale=scale, offset=offset, mean=mean, variance=variance, epsilon=node.attr("epsilon"), is_training=False
    )[0]
