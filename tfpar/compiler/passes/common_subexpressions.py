"""Computes equal scalars once. An optimizer works out its step size anew for each weight, from variables."""

import tensorflow as tf

from tfpar.compiler.ir import effects
from tfpar.compiler.ir.graph import Effect, Graph, Node, Value
from tfpar.compiler.ir.patterns import is_plain
from tfpar.compiler.spmd.rules.pointwise import POINTWISE

_MERGED = {"Const", "ReadVariableOp", *POINTWISE} - {"DeepCopy"}


def merge_equal_scalars(graph: Graph) -> None:
    """f(x), f(x) -> f(x), for scalars, and for the constant vectors that give ops their shapes and axes."""
    replaced: dict[Value, Value] = {}
    for each in graph.graphs():
        values: dict[tuple, Value] = {}
        reads: dict[tuple, Value] = {}
        for node in each.nodes:
            if effects.strongest(node) >= Effect.WRITE:
                unchanged = effects.unchanged_by(node, (key[0] for key in reads))
                reads = {key: value for key, value in reads.items() if key[0] in unchanged}
            elif _is_merged(node):
                inputs = [replaced.get(value, value) for value in node.inputs]
                attrs = ((name, value.SerializeToString()) for name, value in sorted(node.attrs.items()))
                key = (*inputs, node.type, *attrs, node.origin.device, node.origin.is_backward, node.output.is_uniform)
                first = (reads if node.effect else values).setdefault(key, node.output)
                if first is not node.output:
                    replaced[node.output] = first
    graph.substitute(replaced)


def _is_merged(node: Node) -> bool:
    if node.type not in _MERGED or not is_plain(node) or len(node.outputs) != 1:
        return False
    is_known = not node.effect or effects.is_captured(node.inputs[0])
    is_shape = node.type == "Const" and node.output.dtype == tf.int32 and node.output.shape.rank == 1
    return is_known and (is_shape or node.output.shape.rank == 0) and node.output.dtype != tf.variant
