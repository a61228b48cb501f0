"""Sums that TensorFlow's CPU kernels keep in bfloat16, in which a total of 256 terms no longer grows."""

import tensorflow as tf

from tfpar.compiler.ir.graph import Node, Value
from tfpar.compiler.ir.ops import NewOps
from tfpar.compiler.ir.patterns import Op, rewrite


@rewrite(Op("BiasAddGrad|UnsortedSegmentSum", "terms", where=lambda node: node.output.dtype == tf.bfloat16))
def widen_sums(new: NewOps, node: Node, terms: Value) -> Value:
    """Sums in float32, as XLA and native kernels do. A trial would otherwise reject them for being right."""
    wide = new("Cast", terms, like=_widened(terms), DstT=tf.float32)
    total = new(node.type, wide, *node.inputs[1:], like=_widened(node.output), **node.attrs | {"T": tf.float32})
    return new("Cast", total, like=node.output, DstT=tf.bfloat16)


def _widened(value: Value) -> Value:
    wide = value.like()
    wide.dtype = tf.float32
    return wide
