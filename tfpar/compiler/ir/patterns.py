"""What the rewrites need to recognise a pattern of ops."""

import collections
from typing import Any

import tensorflow as tf

from tfpar.compiler.ir.graph import Graph, Node, Value


def is_plain(node: Node | None, *types: str) -> bool:
    """Whether the node is TensorFlow's op of such a type, as it is, and waits for no check."""
    return node is not None and node.type in types and node.function is None and not node.control_inputs


def source(value: Value, *types: str) -> Any:
    """The plain node of such a type that gives the value, or None."""
    return value.node if is_plain(value.node, *types) else None


def constant_of(value: Value) -> Any:
    """A small constant as a number or a list, or None."""
    if value.node is None or value.node.type != "Const" or value.size > 64:
        return None
    return tf.make_ndarray(value.node.attrs["value"].tensor).tolist()


def use_counts(graph: Graph) -> collections.Counter[Value]:
    """How often each value is an input or a result."""
    inputs = (value for node in graph.walk() for value in node.inputs)
    return collections.Counter([*inputs, *(value for each in graph.graphs() for value in each.results)])
