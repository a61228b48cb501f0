"""Traces BatchNormalization as TensorFlow's fused kernel: quicker than Keras's dozen ops, and easier to divide."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfpar.compiler.ir import tags
from tfpar.runtime.tracing import hooks

# On one device and below this many values an example, Keras's own ops cost next to nothing, and stay bit for bit.
_LEAST_TO_FUSE = 2048


def fusing(layers: list[keras.Layer], is_divided: bool, batch_norm: str, in_pieces: bool) -> Iterator[hooks.Hook]:
    for layer in layers:
        if type(layer).call is keras.layers.BatchNormalization.call and not getattr(layer, "renorm", False):
            is_local = (in_pieces or batch_norm == "local") and not layer.synchronized
            yield hooks.wrapping(layer, "call", functools.partial(_fused, layer, is_divided, is_local))


def _fused(
    layer: Any,
    is_divided: bool,
    is_local: bool,
    original: Callable[..., Any],
    inputs: Any,
    training: Any = None,
    mask: Any = None,
) -> Any:
    if not (training is True and layer.trainable and mask is None and _suits_the_kernel(layer, inputs, is_divided)):
        return original(inputs, training=training, mask=mask)
    rank = inputs.shape.rank
    axis = layer.axis % rank
    order = [*range(axis), *range(axis + 1, rank), axis]
    moved = inputs if axis == rank - 1 else tf.transpose(inputs, order)
    shape, channels = keras.ops.shape(moved), layer.moving_mean.shape[0]
    area = functools.reduce(lambda first, second: first * second, shape[1:-1], 1)
    images = moved if rank == 4 else tf.reshape(moved, [shape[0], area, 1, channels])
    with tags.tagged(tags.LOCAL_STATISTICS) if is_local else contextlib.nullcontext():
        outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
            x=images,
            scale=layer.gamma.value if layer.scale else tf.ones(channels),
            offset=layer.beta.value if layer.center else tf.zeros(channels),
            mean=tf.zeros(0),
            variance=tf.zeros(0),
            epsilon=layer.epsilon,
        )
    count = tf.cast(shape[0], tf.float32) * tf.cast(area, tf.float32)
    variance *= tf.maximum(count - 1, 1) / count  # the kernel reports the unbiased estimate, and Keras does not
    for moving, value in (layer.moving_mean, mean), (layer.moving_variance, variance):
        moving.assign(moving * layer.momentum + value * (1.0 - layer.momentum))
    outputs = outputs if rank == 4 else tf.reshape(outputs, shape)
    outputs = outputs if axis == rank - 1 else tf.transpose(outputs, sorted(range(rank), key=order.__getitem__))
    return tf.cast(outputs, layer.compute_dtype)


def _suits_the_kernel(layer: Any, inputs: Any, is_divided: bool) -> bool:
    if not isinstance(inputs, tf.Tensor) or layer.variable_dtype != "float32" or (inputs.shape.rank or 0) < 2:
        return False
    if inputs.dtype not in (tf.float32, tf.float16, tf.bfloat16) or layer.axis % inputs.shape.rank == 0:
        return False
    is_image = inputs.shape.rank == 4 and layer.axis in (-1, 3)
    return is_divided or (is_image and (inputs.shape[1:].num_elements() or _LEAST_TO_FUSE) >= _LEAST_TO_FUSE)
