"""A loop keeps measures such as shapes in lists, one for each pass, and its gradient reads them back.

XLA must know a measure when it compiles, so it cannot come from a list.
"""

from collections.abc import Iterator

from tfpar.graph.ir import Graph, Node, Value

_MEASURES = {"Shape", "Size", "Rank", "TensorListLength", "TensorListElementShape", "Dims"}


def without_lists_of_invariants(graph: Graph) -> None:
    """A measure of something outside the loop is taken once, before it. Pruning then removes its list."""
    only_element: dict[Value, Value] = {}
    replaced: dict[Value, Value] = {}

    def hoist(loop: Node) -> list[Node] | None:
        if loop.type != "While":
            return None
        step, hoisted = loop.bodies[1], {}
        outside = set(step.captures())
        for index, push in _list_ops(loop, "TensorListPushBack"):
            measure, first = push.inputs[1].node, loop.inputs[index].node
            is_invariant = keeps_measure(push) and outside.issuperset(measure.inputs) and not measure.checks
            if is_invariant and first is not None and first.type == "EmptyTensorList" and measure in step.nodes:
                only_element[loop.outputs[index]] = hoisted[measure] = push.inputs[1]
        step.nodes = [node for node in step.nodes if node not in hoisted]
        return [*hoisted, loop]

    graph.rewrite(hoist)
    for loop in (node for node in graph.walk() if node.type == "While"):
        for index, pop in _list_ops(loop, "TensorListPopBack"):
            if loop.inputs[index] in only_element:
                replaced[pop.outputs[1]] = only_element[loop.inputs[index]]
    graph.substitute(replaced)


def keeps_measure(node: Node) -> bool:
    source = node.inputs[1].node if node.type == "TensorListPushBack" else None
    return source is not None and source.type in _MEASURES


def _list_ops(loop: Node, kind: str) -> Iterator[tuple[int, Node]]:
    """The loop's variables that change by one such op in each pass, and that op."""
    step = loop.bodies[1]
    for index, (param, result) in enumerate(zip(step.params, step.results, strict=True)):
        if (node := result.node) and node.type == kind and node.inputs[0] is param and result is node.output:
            yield index, node
