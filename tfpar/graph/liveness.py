"""Estimates the most memory that a replica's step holds at once, beyond its variables."""

import math

from tfpar.graph.ir import COLLECTIVES, Graph, Node, Value
from tfpar.graph.rules.pointwise import POINTWISE

_SHARE_MEMORY = {"ReadVariableOp", "Captured"}  # with a variable
_IN_PLACE = {"Reshape", "ExpandDims", "Squeeze", "BiasAdd", *POINTWISE}  # if nothing else needs their input
_COPIES_IN_A_COLLECTIVE = 2


def peak_bytes(graph: Graph, replicas: int) -> int:
    """With the nodes run one by one, and each tensor freed after its last use. A loop counts as one pass."""

    def size(value: Value) -> int:
        if value.node is not None and value.node.type in _SHARE_MEMORY:
            return 0
        return math.ceil(value.bytes / (replicas if value.is_share else 1))

    def scratch(node: Node) -> int:
        if node.type in COLLECTIVES:
            return _COPIES_IN_A_COLLECTIVE * max(
                sum(map(size, each)) for each in (node.inputs[: len(node.outputs)], node.outputs)
            )
        return max((peak_bytes(body, replicas) for body in node.bodies), default=0)

    last_user: dict[Value, Node | None] = {value: node for node in graph.nodes for value in node.operands()}
    last_user |= dict.fromkeys([*graph.results, *graph.captures()])
    held = peak = sum(map(size, graph.params))
    for node in graph.nodes:
        made = sum(map(size, node.outputs))
        freed = sum(size(value) for value in set(node.operands()) if last_user[value] is node)
        peak = max(peak, held + scratch(node) + (max(0, made - freed) if node.type in _IN_PLACE else made))
        held += sum(size(value) for value in node.outputs if value in last_user) - freed
    return peak
