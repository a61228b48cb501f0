"""A loop keeps what its gradient needs in lists, one element for each pass, even if that is the same in all.

That wastes copies. And XLA must know a measure, such as a shape, when it compiles, so it cannot come from a list.
"""

from collections.abc import Iterator

from tfpar.graph.ir import Graph, Node, Value

_MEASURES = {"Shape", "Size", "Rank", "TensorListLength", "TensorListElementShape", "Dims"}


def without_lists_of_invariants(graph: Graph) -> None:
    """The gradient takes a value from outside the loop, or a measure of one, directly. Pruning removes its list."""
    only_element: dict[Value, Value] = {}
    replaced: dict[Value, Value] = {}

    def hoist(loop: Node) -> list[Node] | None:
        if loop.type != "While":
            return None
        step, hoisted = loop.bodies[1], {}
        outside = set(step.captures())
        for index, push in _list_ops(loop, "TensorListPushBack"):
            element, first = push.inputs[1], loop.inputs[index].node
            if first is None or first.type != "EmptyTensorList":
                continue
            if element in outside:
                only_element[loop.outputs[index]] = element
            elif keeps_measure(push) and outside.issuperset(element.node.inputs) and not element.node.checks:
                only_element[loop.outputs[index]] = hoisted[element.node] = element
        step.nodes = [node for node in step.nodes if node not in hoisted]
        return [*hoisted, loop]

    graph.rewrite(hoist)
    for loop in (node for node in graph.walk() if node.type == "While"):
        for index, pop in _list_ops(loop, "TensorListPopBack"):
            if loop.inputs[index] in only_element:
                replaced[pop.outputs[1]] = only_element[loop.inputs[index]]
    graph.substitute(replaced)


def measures(node: Node) -> bool:
    return node.type in _MEASURES


def keeps_measure(node: Node) -> bool:
    source = node.inputs[1].node if node.type == "TensorListPushBack" else None
    return source is not None and measures(source)


def _list_ops(loop: Node, kind: str) -> Iterator[tuple[int, Node]]:
    """The loop's variables that change by one such op in each pass, and that op."""
    step = loop.bodies[1]
    for index, (param, result) in enumerate(zip(step.params, step.results, strict=True)):
        if (node := result.node) and node.type == kind and node.inputs[0] is param and result is node.output:
            yield index, node
