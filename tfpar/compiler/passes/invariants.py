"""Takes what is the same in every iteration out of a loop, and out of the lists that it keeps for its gradient."""

from collections.abc import Iterator

from tfpar.compiler.ir import effects
from tfpar.compiler.ir.graph import Graph, Node, Value
from tfpar.compiler.ir.patterns import is_plain

_MEASURES = {"Shape", "Size", "Rank", "TensorListLength", "TensorListElementShape", "Dims"}
# With known shapes these cannot fail, so it does no harm that they run before a loop that makes no pass.
_HARMLESS = ("Cast", "ConcatV2", "Const", "ExpandDims", "Reshape", "Split", "Squeeze", "Transpose", "Unpack")


def drop_invariant_lists(graph: Graph) -> None:
    """The gradient takes a value from outside the loop, or a measure of one, directly. Pruning removes its list."""
    only_element: dict[Value, Value] = {}
    replaced: dict[Value, Value] = {}

    def hoist_measures(loop: Node) -> list[Node] | None:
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
            elif keeps_measure(push) and outside.issuperset(element.node.inputs) and not element.node.control_inputs:
                only_element[loop.outputs[index]] = hoisted[element.node] = element
        step.nodes = [node for node in step.nodes if node not in hoisted]
        return [*hoisted, loop]

    graph.rewrite(hoist_measures)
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


def hoist_invariants(graph: Graph) -> None:
    """While(f(invariant)) -> f(invariant), then While, for reads and for ops that cannot fail."""
    graph.rewrite(_hoisted)
    drop_invariant_lists(graph)


def _hoisted(loop: Node) -> list[Node] | None:
    if loop.type != "While" or loop.control_inputs:
        return None
    step = loop.bodies[1]
    outside: set[Value] = set(step.captures())
    unchanged = effects.unchanged_by(loop, outside)
    hoisted = []
    for node in step.nodes:
        if node.type == "ReadVariableOp":
            is_invariant = node.inputs[0] in unchanged
        else:
            is_known = all(value.shape.is_fully_defined() for value in (*node.inputs, *node.outputs))
            is_invariant = node.type in _HARMLESS and is_known and outside.issuperset(node.inputs)
        if is_invariant and is_plain(node):
            hoisted.append(node)
            outside.update(node.outputs)
    step.nodes = [node for node in step.nodes if outside.isdisjoint(node.outputs)]
    return [*hoisted, loop]
