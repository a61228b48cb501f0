"""Removes what leads to no result and has no effect, also among a loop's variables and a branch's outputs."""

import itertools
from collections.abc import Callable, Iterable

from tfpar.compiler.ir.graph import Effect, Graph, Node, Value, joined_values


def remove_dead_code(graph: Graph) -> None:
    nodes, values = needed(graph, graph.results, has_effect)
    for each in graph.graphs():
        each.nodes = [node for node in each.nodes if node in nodes]
        for node in each.nodes:
            if node.bodies:
                _keep_outputs(node, [value in values for value in node.outputs])


def has_effect(node: Node) -> bool:
    return node.effect >= Effect.WRITE


def needed(graph: Graph, results: Iterable[Value], is_root: Callable[[Node], bool]) -> tuple[set[Node], set[Value]]:
    """The nodes and values that `results` and the root nodes need."""
    around = {inner: node for node in graph.walk() for body in node.bodies for inner in body.nodes}
    groups: dict[Value, list[Value]] = {}
    for node in graph.walk():
        for taken, given in joined_values(node):
            groups.update(dict.fromkeys(taken, taken + given))
    nodes: set[Node] = set()
    values: set[Value] = set()
    pending: list[Node | Value] = [*results, *filter(is_root, graph.walk())]
    while pending:
        each = pending.pop()
        if isinstance(each, Value):
            if each not in values:
                values.add(each)
                pending += [*groups.get(each, ()), *[each.node] * (each.node is not None)]
        elif each not in nodes:
            nodes.add(each)
            pending += each.bodies[0].results if each.type == "While" else each.inputs
            if each in around:
                pending.append(around[each])
    return nodes, values


def _keep_outputs(node: Node, kept: list[bool]) -> None:
    def select(values: list[Value]) -> list[Value]:
        return list(itertools.compress(values, kept))

    node.outputs = select(node.outputs)
    if node.type == "While":
        node.inputs = select(node.inputs)
        for body in node.bodies:
            body.params = select(body.params)
    for body in node.bodies[1:] if node.type == "While" else node.bodies:
        body.results = select(body.results)
