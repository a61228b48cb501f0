"""Spells ops inside XLA so that they give what TensorFlow's uncompiled kernels do.

Most of these differ only at a few values, and ops that XLA fuses with them mend those. For random ops, XLA has its own
ways from a seed to Philox's key, and from Philox's bits to numbers. The bits themselves are the same, so the two other
steps are spelled out in plain ops.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.graph import FRACTION_BITS, Node
from tfpar.compiler.spmd.rules.random import CHOSEN_BY_DEVICE, PHILOX, SCRAMBLING_KEY, RandomShard

_KEY_AND_COUNTER = "StatelessRandomGetKeyCounter"
_LEAST_UNIFORM = 1e-7  # of which Box and Muller's method takes the logarithm

Words = Callable[[tf.Tensor], tf.Tensor]  # gives the first so many 32-bit words of a random op
Outputs = Sequence[tf.Tensor]


def keep_meaning(node: Node) -> None:
    """For a node that XLA will compile."""
    if node.type == _KEY_AND_COUNTER:
        node.function = _key_and_counter
    elif is_known_random_op(node):
        sample, own = functools.partial(_sample, node.type, node.output.dtype), node.function
        node.function = dataclasses.replace(own, generate=sample) if isinstance(own, RandomShard) else sample
    elif node.type in _OF_FLOATS and node.inputs[0].dtype.is_floating:
        if node.type not in ("Maximum", "Minimum") or not _is_number(ops.constant_of(node.inputs[1])):
            node.function = functools.partial(_OF_FLOATS[node.type], copy.copy(node))
    elif node.type == "UpdateSlice":  # XLA would compile its kernel again for each start
        node.type = "XlaDynamicUpdateSlice"
    elif node.type in ("LeftShift", "RightShift"):
        node.function = functools.partial(_shift, copy.copy(node))


def is_known_random_op(node: Node) -> bool:
    """Whether `keep_meaning` can spell it. It cannot spell a truncated normal, which samples repeatedly."""
    if node.type not in _FROM_WORDS:
        return node.type == _KEY_AND_COUNTER
    return ops.constant_of(node.inputs[3]) in (PHILOX, CHOSEN_BY_DEVICE)


def _is_number(constant: object) -> bool:
    return isinstance(constant, float) and not math.isnan(constant)


def _replaced(tensor: tf.Tensor, where: tf.Tensor, value: float) -> tf.Tensor:
    return tf.where(where, tf.constant(value, tensor.dtype), tensor)


def _zero_without_upstream(node: Node, *inputs: tf.Tensor) -> Outputs:
    """The kernel gives 0 even where the slope is infinite, as for a masked distance of zero."""
    return [_replaced(ops.run_op(node, inputs)[0], tf.equal(inputs[1], 0), 0)]


def _extreme_of_two(node: Node, *inputs: tf.Tensor) -> Outputs:
    """XLA keeps a NaN only in the first operand."""
    return [_replaced(ops.run_op(node, inputs)[0], tf.math.is_nan(inputs[1]), math.nan)]


def _extreme(node: Node, *inputs: tf.Tensor) -> Outputs:
    has_nan = tf.reduce_any(tf.math.is_nan(inputs[0]), inputs[1], node.attr("keep_dims", False))
    return [_replaced(ops.run_op(node, inputs)[0], has_nan, math.nan)]


def _skipping_nan(node: Node, scores: tf.Tensor, *others: tf.Tensor) -> Outputs:
    worst = -math.inf if node.type == "ArgMax" else math.inf
    return ops.run_op(node, [_replaced(scores, tf.math.is_nan(scores), worst), *others])


def _with_one_zero(node: Node, scores: tf.Tensor, *others: tf.Tensor) -> Outputs:
    """XLA sorts 0 above -0, which a mask leaves of a negative number. For the kernel they are a tie."""
    return ops.run_op(node, [_replaced(scores, tf.equal(scores, 0), 0), *others])


def _in_top_k(node: Node, scores: tf.Tensor, labels: tf.Tensor, *others: tf.Tensor) -> Outputs:
    is_label = (labels >= 0) & (labels < tf.shape(scores, labels.dtype)[1])
    return [ops.run_op(node, [scores, labels, *others])[0] & is_label & tf.reduce_all(tf.math.is_finite(scores), 1)]


def _nan_in_last_bucket(node: Node, *inputs: tf.Tensor) -> Outputs:
    return [_replaced(ops.run_op(node, inputs)[0], tf.math.is_nan(inputs[0]), len(node.attrs["boundaries"].list.f))]


def _shift(node: Node, bits: tf.Tensor, places: tf.Tensor) -> Outputs:
    least, most = (tf.constant(each, places.dtype) for each in (0, 8 * places.dtype.size - 1))
    return ops.run_op(node, [bits, tf.minimum(tf.maximum(places, least), most)])


_OF_FLOATS: dict[str, Callable[..., Outputs]] = {
    **dict.fromkeys(["ReciprocalGrad", "RsqrtGrad", "SqrtGrad"], _zero_without_upstream),
    **dict.fromkeys(["Maximum", "Minimum"], _extreme_of_two),
    **dict.fromkeys(["Max", "Min"], _extreme),
    **dict.fromkeys(["ArgMax", "ArgMin"], _skipping_nan),
    "TopKV2": _with_one_zero,
    "InTopKV2": _in_top_k,
    "Bucketize": _nan_in_last_bucket,
}


def _key_and_counter(seed: tf.Tensor) -> list[tf.Tensor]:
    """One round of Philox on the seed, which thus never leaves a GPU."""
    counter = tf.bitcast(tf.cast(seed, tf.int64), tf.uint64)
    mixed = _joined(_words(tf.constant([SCRAMBLING_KEY], tf.uint64), counter, tf.constant(4)))
    return [mixed[:1], tf.concat([tf.zeros([1], tf.uint64), mixed[1:]], 0)]


def _sample(kind: str, dtype: tf.DType, shape: tf.Tensor, *inputs: tf.Tensor) -> tf.Tensor:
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
