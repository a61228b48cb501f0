"""Wraps methods of layers and optimizers while a step is traced, to tag or replace their ops. No class is changed."""

import contextlib
import difflib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from tfpar import _private
from tfpar.compiler.analysis import equivalence
from tfpar.compiler.ir import tags

Hook = contextlib.AbstractContextManager[None]
Method = Callable[..., object]
# On one device and below this many values an example, Keras's own ops cost next to nothing, and stay bit for bit.
_LEAST_TO_FUSE = 2048


@contextlib.contextmanager
def wrapping(target: object, name: str, wrapper: Method) -> Iterator[None]:
    """In the block, `target.name(...)` is `wrapper(original, ...)`."""
    attributes, original = vars(target), getattr(target, name)
    had, before = name in attributes, attributes.get(name)

    @tf.autograph.experimental.do_not_convert
    @functools.wraps(original)
    def method(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    attributes[name] = method
    try:
        yield
    finally:
        if had:
            attributes[name] = before
        else:
            del attributes[name]


def tagging(target: object, name: str, next_tag: Callable[[], str]) -> Hook:
    """Tags the ops that each call of `target.name` traces."""

    def method(original: Method, *args: object, **kwargs: object) -> object:
        with tags.tagged(next_tag()):
            return original(*args, **kwargs)

    return wrapping(target, name, method)


def marking_updates(optimizer: keras.Optimizer, is_wanted: Callable[[], bool]) -> Hook:
    """A trace that is only compared can leave out Keras's own update rules, which take half of the tracing time."""

    def update_step(original: Method, gradient: object, variable: object, learning_rate: object) -> None:
        given = tf.nest.flatten((gradient, learning_rate), expand_composites=True)
        with equivalence.updating([tf.convert_to_tensor(each) for each in given if each is not None]):
            if is_wanted():
                original(gradient, variable, learning_rate)

    is_keras_own = getattr(optimizer.update_step, "__module__", "").startswith("keras.")
    return wrapping(optimizer, "update_step", update_step) if is_keras_own else contextlib.nullcontext()


def with_one_einsum() -> Hook:
    """Keras then traces the same op whether or not it knows the lengths. Any keyword has that effect."""

    def einsum(original: Method, *args: object, **kwargs: object) -> object:
        return original(*args, **{"optimize": "greedy"} | kwargs)

    return wrapping(_private.backend_numpy, "einsum", einsum)


def layers_named(layers: list[keras.Layer], names: Sequence[str], option: str) -> list[keras.Layer]:
    """A name is a layer's own, or that of the attribute that holds it."""
    known: dict[str, list[keras.Layer]] = {}
    for layer in layers:
        known.setdefault(layer.name, []).append(layer)
    for name, value in (item for layer in layers for item in vars(layer).items() if not item[0].startswith("_")):
        members = value if isinstance(value, list | tuple) else [value]
        if held := [each for each in members if isinstance(each, keras.Layer)]:
            known.setdefault(name, held)
    for name in names:
        if name not in known:
            nearest = ", ".join(difflib.get_close_matches(name, known, 5, cutoff=0))
            raise ValueError(f"{option} names {name!r}, but the model has no such layer. The nearest: {nearest}.")
    return [layer for name in names for layer in known[name]]


def fusing_batch_norm(layer: keras.Layer, is_partitioned: bool, is_local: bool) -> Hook:
    """Traces BatchNormalization as the fused kernel, which is quicker than Keras's dozen ops and easier to partition.

    With `is_local`, each batch shard or micro-batch uses its own statistics, unless the layer is synchronized.
    """

    def call(original: Method, inputs: tf.Tensor, training: object = None, mask: object = None) -> object:
        if training is True and layer.trainable and mask is None and _suits_the_kernel(layer, inputs, is_partitioned):
            return _fused(layer, inputs, is_local and not layer.synchronized)
        return original(inputs, training=training, mask=mask)

    is_plain = type(layer).call is keras.layers.BatchNormalization.call and not getattr(layer, "renorm", False)
    return wrapping(layer, "call", call) if is_plain else contextlib.nullcontext()


def _fused(layer: keras.layers.BatchNormalization, inputs: tf.Tensor, is_local: bool) -> tf.Tensor:
    rank = inputs.shape.rank
    axis = layer.axis % rank
    order = [*range(axis), *range(axis + 1, rank), axis]
    moved = inputs if axis == rank - 1 else tf.transpose(inputs, order)
    shape, channels = keras.ops.shape(moved), layer.moving_mean.shape[0]
    area = math.prod(shape[1:-1])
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


def _suits_the_kernel(layer: keras.layers.BatchNormalization, inputs: tf.Tensor, is_partitioned: bool) -> bool:
    if not isinstance(inputs, tf.Tensor) or layer.variable_dtype != "float32" or (inputs.shape.rank or 0) < 2:
        return False
    if inputs.dtype not in (tf.float32, tf.float16, tf.bfloat16) or layer.axis % inputs.shape.rank == 0:
        return False
    is_image = inputs.shape.rank == 4 and layer.axis in (-1, 3)
    return is_partitioned or (is_image and (inputs.shape[1:].num_elements() or _LEAST_TO_FUSE) >= _LEAST_TO_FUSE)
