"""Takes BatchNorm's training kernels apart, so that global statistics need one all-reduce in each direction.

On a CPU the steps are calls of the fused kernel. On a GPU they are plain ops, which XLA fuses with their neighbours:
cuDNN's kernel gives NaN for one value a channel, and its gradient for fixed statistics is refused under determinism.
"""

import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.graph import Node, Value
from tfpar.compiler.ir.ops import NewOps
from tfpar.compiler.ir.patterns import Op, rewrite
from tfpar.compiler.spmd.rules.nn import has_global_statistics

_ROWS_AND_PIXELS = (0, 1, 2)


@rewrite(Op("FusedBatchNormV3|FusedBatchNormGradV3", is_training=True, data_format="NHWC", plain=False))
def split(new: NewOps, node: Node, is_on_cpu: bool, is_partitioned: bool) -> list[Value] | None:
    """Between the forward and the backward pass, the reserves then hold the mean and the variance.

    In a graph that `is_partitioned` already, the statistics stay those of a shard.
    """
    is_forward = node.type == "FusedBatchNormV3"
    if not (has_global_statistics(node) or is_partitioned):
        kind = "LocalBatchNorm" if is_forward else "LocalBatchNormGrad"
        return None if is_on_cpu else new.node(kind, node.inputs, node.outputs, **node.attrs).outputs
    size = new("Size", node.inputs[0], like=Value(tf.int64, []), out_type=tf.int64)
    (_forward if is_forward else _backward)(new, node, size, "fused" if is_on_cpu else None)
    return node.outputs


def _forward(new: NewOps, node: Node, size: Value, variant: str | None) -> None:
    x, scale, offset, *running = node.inputs
    y, *statistics = node.outputs
    factor, epsilon = node.attr("exponential_avg_factor", 1.0), node.attr("epsilon")
    sums = Value(tf.float64, [2, *scale.shape] if scale.shape.rank else None)
    new.node("BatchMoments", [x], [sums], variant=variant)
    new.node("BatchStatistics", [sums, size, *running], statistics, exponential_avg_factor=factor)
    new.node("Normalize", [x, scale, offset, *statistics[2:4]], [y], variant=variant, epsilon=epsilon)


def _backward(new: NewOps, node: Node, size: Value, variant: str | None) -> None:
    """The gradient with the statistics held fixed, less what flows back through them."""
    upstream, x, scale, mean, variance, _ = node.inputs
    for_x, for_scale, for_offset, *unused = node.outputs
    direct, slope, shift = for_x.like(), for_scale.like(), for_offset.like()
    sums, attrs = [for_scale, for_offset], {"variant": variant, "epsilon": node.attr("epsilon")}
    new.node("NormalizeGrad", [upstream, x, scale, mean, variance], [direct, *sums], **attrs)
    inputs = [scale, variance, *sums, size]
    new.node("BatchStatistics", inputs, [slope, shift, *unused], variant="gradient", epsilon=attrs["epsilon"])
    if variant == "fused":
        new.node("Sub", [direct, new("Normalize", x, slope, shift, mean, variance, like=for_x, **attrs)], [for_x])
    else:  # `direct` would be stored until the all-reduce has ended
        new.node("NormalizeInputGrad", [upstream, x, scale, mean, variance, slope, shift], [for_x], **attrs)


@ops.kernel("BatchStatistics")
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


@ops.kernel("BatchStatistics", "gradient")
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


# On a CPU


@ops.kernel("BatchMoments", "fused")
def _fused_moments(node: Node, x: tf.Tensor) -> tf.Tensor:
    ones, nothing = tf.ones(tf.shape(x)[3:]), tf.zeros([0])
    _, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(x=x, scale=ones, offset=ones, mean=nothing, variance=nothing)
    return _sums(x, mean, variance, is_unbiased=True)


@ops.kernel("Normalize", "fused")
def _fused_normalize(node: Node, x: tf.Tensor, *vectors: tf.Tensor) -> tf.Tensor:
    named = dict(zip(("scale", "offset", "mean", "variance"), vectors, strict=True))
    return tf.raw_ops.FusedBatchNormV3(x=x, **named, epsilon=node.attr("epsilon"), is_training=False)[0]


@ops.kernel("NormalizeGrad", "fused")
def _fused_fixed_gradients(node: Node, *inputs: tf.Tensor) -> list[tf.Tensor]:
    names = "y_backprop", "x", "scale", "reserve_space_1", "reserve_space_2", "reserve_space_3"
    named = dict(zip(names, [*inputs, tf.zeros([0])], strict=True))
    return tf.raw_ops.FusedBatchNormGradV3(**named, epsilon=node.attr("epsilon"), is_training=False)[:3]


# On a GPU. As in Keras, these compute in float32.


@ops.kernel("BatchMoments")
def _moments(node: Node, x: tf.Tensor) -> tf.Tensor:
    mean, variance = tf.nn.moments(tf.cast(x, tf.float32), _ROWS_AND_PIXELS)
    return _sums(x, mean, variance, is_unbiased=False)


@ops.kernel("Normalize")
def _normalize(node: Node, x: tf.Tensor, *vectors: tf.Tensor) -> tf.Tensor:
    scale, offset, mean, variance = vectors
    return tf.cast((tf.cast(x, tf.float32) - mean) * (scale * _inverse_deviation(node, variance)) + offset, x.dtype)


@ops.kernel("NormalizeGrad")
def _fixed_gradients(node: Node, upstream: tf.Tensor, x: tf.Tensor, *vectors: tf.Tensor) -> list[tf.Tensor]:
    scale, mean, variance = vectors
    wide, inverse = tf.cast(upstream, tf.float32), _inverse_deviation(node, variance)
    for_scale = tf.reduce_sum(wide * (tf.cast(x, tf.float32) - mean), _ROWS_AND_PIXELS) * inverse
    return [tf.cast(wide * (scale * inverse), x.dtype), for_scale, tf.reduce_sum(wide, _ROWS_AND_PIXELS)]


@ops.kernel("NormalizeInputGrad")
def _input_gradient(node: Node, upstream: tf.Tensor, x: tf.Tensor, *vectors: tf.Tensor) -> tf.Tensor:
    scale, mean, variance, slope, shift = vectors
    direct = tf.cast(upstream, tf.float32) * (scale * _inverse_deviation(node, variance))
    return tf.cast(direct - _normalize(node, tf.cast(x, tf.float32), slope, shift, mean, variance), x.dtype)


@ops.kernel("LocalBatchNorm")
def _local(node: Node, x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, *running: tf.Tensor) -> list[tf.Tensor]:
    statistics = _statistics(node, _moments(node, x), tf.size(x, tf.int64), *running)
    return [_normalize(node, x, scale, offset, *statistics[2:4]), *statistics]


@ops.kernel("LocalBatchNormGrad")
def _local_gradient(node: Node, upstream: tf.Tensor, x: tf.Tensor, *vectors: tf.Tensor) -> list[tf.Tensor]:
    scale, mean, variance, _ = vectors
    _, *sums = _fixed_gradients(node, upstream, x, scale, mean, variance)
    slope, shift, *unused = _factors(node, scale, variance, *sums, tf.size(x, tf.int64))
    return [_input_gradient(node, upstream, x, scale, mean, variance, slope, shift), *sums, *unused]
