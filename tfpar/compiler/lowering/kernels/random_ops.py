"""Random ops inside XLA, with the numbers that TensorFlow's uncompiled kernels give.

XLA has its own ways from a seed to Philox's key, and from Philox's bits to numbers. The bits themselves are the same,
so the two other steps are spelled out here in plain ops.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import tensorflow as tf

from tfpar.compiler.ir.graph import FRACTION_BITS, Node
from tfpar.compiler.ir.patterns import constant_of
from tfpar.compiler.spmd.rules.random import CHOSEN_BY_DEVICE, PHILOX, RandomShard

_KEY_AND_COUNTER = "StatelessRandomGetKeyCounter"
_SCRAMBLING_KEY = 0x02461E29_3EC8F720
_LEAST_UNIFORM = 1e-7  # of which Box and Muller's method takes the logarithm

Words = Callable[[tf.Tensor], tf.Tensor]  # gives the first so many 32-bit words of a random op


def compiles_alike(node: Node) -> bool:
    """Whether it is a random op that `keep_numbers` can spell. A truncated normal draws again and again, and is not."""
    if node.type not in _FROM_WORDS:
        return node.type == _KEY_AND_COUNTER
    return constant_of(node.inputs[3]) in (PHILOX, CHOSEN_BY_DEVICE)


def keep_numbers(node: Node) -> None:
    """For a random op that XLA will compile."""
    if node.type == _KEY_AND_COUNTER:
        node.function = _key_and_counter
        return
    spelled = functools.partial(_draw, node.type, node.output.dtype)
    if isinstance(node.function, RandomShard):
        node.function = dataclasses.replace(node.function, draw=spelled)
    else:
        node.function = spelled


def _key_and_counter(seed: tf.Tensor) -> list[tf.Tensor]:
    """One round of Philox on the seed, which thus never leaves a GPU."""
    counter = tf.bitcast(tf.cast(seed, tf.int64), tf.uint64)
    mixed = _joined(_words(tf.constant([_SCRAMBLING_KEY], tf.uint64), counter, tf.constant(4)))
    return [mixed[:1], tf.concat([tf.zeros([1], tf.uint64), mixed[1:]], 0)]


def _draw(kind: str, dtype: tf.DType, shape: tf.Tensor, *inputs: tf.Tensor) -> tf.Tensor:
    key, counter, _, *limits = inputs
    numbers = _FROM_WORDS[kind](functools.partial(_words, key, counter), tf.reduce_prod(shape), dtype, *limits)
    return tf.reshape(tf.cast(numbers, dtype), shape)


def _words(key: tf.Tensor, counter: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=[count], key=key, counter=counter, alg=PHILOX, dtype=tf.uint32
    )


def _joined(words: tf.Tensor, low: int = 0) -> tf.Tensor:
    """Each pair of words as 64 bits. `low` is the place of the lower half."""
    pairs = tf.cast(tf.reshape(words, [-1, 2]), tf.uint64)
    return pairs[:, low] + pairs[:, 1 - low] * (1 << 32)


def _uniform(words: Words, count: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The lowest bits become the fraction. It has at least float32."""
    bits, wide = (_joined(words(2 * count), low=1), dtype) if dtype.size == 8 else (words(count), tf.float32)
    steps = 1 << FRACTION_BITS[dtype]
    return tf.cast(tf.bitwise.bitwise_and(bits, steps - 1), wide) * (1 / steps)


def _normal(words: Words, count: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    pairs = tf.reshape(_uniform(words, count + count % 2, dtype if dtype.size == 8 else tf.float32), [-1, 2])
    radius, angle = tf.sqrt(-2 * tf.math.log(tf.maximum(pairs[:, :1], _LEAST_UNIFORM))), 2 * math.pi * pairs[:, 1:]
    return tf.reshape(radius * tf.concat([tf.sin(angle), tf.cos(angle)], 1), [-1])[:count]


def _integers(words: Words, count: tf.Tensor, dtype: tf.DType, *limits: tf.Tensor) -> tf.Tensor:
    bits = _joined(words(2 * count)) if dtype.size == 8 else words(count)
    if limits:
        least, limit = (tf.bitcast(each, bits.dtype) for each in limits)
        bits = least + bits % (limit - least)
    return tf.bitcast(bits, dtype)


_FROM_WORDS: dict[str, Callable[..., tf.Tensor]] = {
    "StatelessRandomUniformV2": _uniform,
    "StatelessRandomNormalV2": _normal,
    "StatelessRandomUniformIntV2": _integers,
    "StatelessRandomUniformFullIntV2": _integers,
}
