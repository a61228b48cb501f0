"""Keeps the weights' gradients from falling behind the backward pass, which would keep their inputs alive.

TensorFlow follows a chain of ops on one thread, and queues their siblings. When replicas share a process, each thread
has a chain to follow, and the queue waits until the end.
"""

from tfpar.compiler.ir.graph import Effect, Graph, Node, Value
from tfpar.compiler.ir.op_types import COLLECTIVES

_FEWEST_BYTES = 1 << 20  # that are worth a wait


def keep_pace(graph: Graph) -> None:
    """Makes a backward op wait for the earlier ones that read the same large tensors as its producers."""
    readers: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        for body in node.bodies if node.type != "Compiled" else ():
            keep_pace(body)
        if not _is_backward_arithmetic(node):
            continue
        large = [value for value in node.inputs if value.bytes >= _FEWEST_BYTES]
        producers = [value.node for value in large if value.node and _is_backward_arithmetic(value.node)]
        siblings = (each for producer in producers for value in producer.inputs for each in readers.get(value, ()))
        node.control_inputs += tuple(each for each in dict.fromkeys(siblings) if each not in producers)
        for value in large:
            readers.setdefault(value, []).append(node)


def _is_backward_arithmetic(node: Node) -> bool:
    return node.origin.is_backward and node.effect is Effect.NONE and not node.bodies and node.type not in COLLECTIVES
