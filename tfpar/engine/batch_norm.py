"""BatchNormalization: over the global batch where it is synchronized, and in one kernel where it can be."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfpar import _private
from tfpar.engine import hooks
from tfpar.engine.inventory import Inventory
from tfpar.engine.replica import Replica, times

# Below this many values an example, Keras's own ops cost next to nothing, and stay bit for bit.
_LEAST_TO_FUSE = 2048


def batch_norm_hooks(inventory: Inventory, divided: bool) -> Iterator[hooks.Hook]:
    for layer in inventory.layers:
        if not isinstance(layer, keras.layers.BatchNormalization):
            continue
        if layer.synchronized and divided:
            yield hooks.on_replicas(layer, _private.BATCH_NORM_MOMENTS, functools.partial(_moments, layer.axis))
        elif type(layer).call is keras.layers.BatchNormalization.call and not getattr(layer, "renorm", False):
            yield hooks.on_replicas(layer, "call", functools.partial(_fused, layer))


def _fused(
    layer: Any, _: Replica, original: Callable[..., Any], inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """Keras 3 normalises images with a dozen passes over them. TensorFlow has a kernel for the same sums."""
    shape = inputs.shape
    is_image = shape.rank == 4 and layer.axis in (-1, 3) and isinstance(inputs, tf.Tensor)
    if not (is_image and training is True and layer.trainable and mask is None and layer.variable_dtype == "float32"):
        return original(inputs, training=training, mask=mask)
    if (shape[1:].num_elements() or _LEAST_TO_FUSE) < _LEAST_TO_FUSE or inputs.dtype == tf.float64:
        return original(inputs, training=training, mask=mask)
    outputs, mean, variance, *_rest = tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=layer.gamma.value if layer.scale else tf.ones(shape[3]),
        offset=layer.beta.value if layer.center else tf.zeros(shape[3]),
        mean=tf.zeros(0),
        variance=tf.zeros(0),
        epsilon=layer.epsilon,
    )
    count = tf.cast(tf.size(inputs, tf.int64) // shape[3], tf.float32)
    variance *= tf.maximum(count - 1, 1) / count  # the kernel reports the unbiased estimate, and Keras does not
    for moving, value in (layer.moving_mean, mean), (layer.moving_variance, variance):
        moving.assign(moving * layer.momentum + value * (1.0 - layer.momentum))
    return tf.cast(outputs, layer.compute_dtype)


def _moments(axis: int, replica: Replica, original: Callable[..., Any], inputs: Any, mask: Any) -> tuple[Any, Any]:
    channels = inputs.shape[axis]
    # In float64, because the variance comes back as a difference of two large numbers.
    mean, variance = (tf.reshape(tf.cast(each, tf.float64), [channels]) for each in original(inputs, mask))
    counted = tf.size(inputs, tf.int64) // channels if mask is None else tf.math.count_nonzero(mask)
    count = tf.where(replica.has_rows, tf.cast(counted, tf.float64), 0.0)
    own = times(tf.concat([tf.ones([1], tf.float64), mean, variance + mean**2], 0), count)
    count, total, squares = tf.split(replica.differentiable_sum(own), [1, channels, channels])
    mean = tf.math.divide_no_nan(total, count)
    variance = tf.maximum(tf.math.divide_no_nan(squares, count) - mean**2, 0.0)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
