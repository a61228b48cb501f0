"""Ops that XLA computes as TensorFlow's kernels do, except at a few values. Ops that it fuses with them mend those."""

import copy
import functools
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.graph import Node
from tfpar.compiler.ir.patterns import constant_of

Outputs = Sequence[tf.Tensor]


def keep_meaning(node: Node) -> None:
    """For a node that XLA will compile."""
    if node.type in _OF_FLOATS and node.inputs[0].dtype.is_floating:
        if node.type not in ("Maximum", "Minimum") or not _is_number(constant_of(node.inputs[1])):
            node.function = functools.partial(_OF_FLOATS[node.type], copy.copy(node))
    elif node.type in ("LeftShift", "RightShift"):
        node.function = functools.partial(_shift, copy.copy(node))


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
