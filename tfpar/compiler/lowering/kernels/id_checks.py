"""On a CPU, an id or a label that is out of range raises. XLA would take the nearest row, or train on NaN.

So an uncompiled op looks at the ids first, and the cluster gets them from it.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from tfpar import _buffers
from tfpar.compiler.ir import ops
from tfpar.compiler.ir.graph import Graph, Node
from tfpar.compiler.ir.patterns import constant_of

CHECK = "CheckedIds"


def limit_of(node: Node) -> int | None:
    """The number that the node's ids must be below, if they can be checked."""
    if node.type == "SparseSoftmaxCrossEntropyWithLogits":
        axis = -1
    elif node.type == "GatherV2" and node.function is None:
        axis = constant_of(node.inputs[2])
    else:
        return None
    table, ids, *_ = node.inputs
    limit = table.dims[axis] if table.dims and isinstance(axis, int) and ids.dtype.size >= 4 else None
    return limit if isinstance(limit, int) else None


def insert(graph: Graph, needs_check: Callable[[Node], bool]) -> None:
    def with_check(node: Node) -> list[Node] | None:
        if not (limit := limit_of(node)) or not needs_check(node):
            return None
        table, ids, *others = node.inputs
        check = ops.computed(CHECK, functools.partial(_checked, limit), [ids], ids, node.origin)
        node.inputs = [table, check.output, *others]
        return [check, node]

    graph.rewrite(with_check)


def _checked(limit: int, ids: tf.Tensor) -> tf.Tensor:
    """TensorFlow's optimizer would drop a lookup that nothing reads."""
    with tf.init_scope():
        zeros = _buffers.as_tensor(_buffers.zeros([limit], ids.dtype.name))  # never written, so they take no memory
    return ids + tf.gather(zeros, ids)
