"""Takes what is the same in every pass out of a loop, such as a recurrent layer's reads of its weights."""

from tfpar.graph import effects, loops
from tfpar.graph.ir import Graph, Node, Value
from tfpar.graph.speedups.patterns import is_plain

# With known shapes these cannot fail, so it does no harm that they run before a loop that makes no pass.
_HARMLESS = ("Cast", "ConcatV2", "ExpandDims", "Reshape", "Split", "Squeeze", "Transpose", "Unpack")


def hoist(graph: Graph) -> None:
    graph.rewrite(_hoisted)
    loops.without_lists_of_invariants(graph)


def _hoisted(loop: Node) -> list[Node] | None:
    if loop.type != "While" or loop.checks:
        return None
    step = loop.bodies[1]
    outside: set[Value] = set(step.captures())
    unchanged = effects.unchanged_by(loop, outside)
    hoisted = []
    for node in step.nodes:
        if is_plain(node, "ReadVariableOp"):
            is_invariant = node.inputs[0] in unchanged
        else:
            is_known = all(value.shape.is_fully_defined() for value in (*node.inputs, *node.outputs))
            is_invariant = is_plain(node, "Const", *_HARMLESS) and is_known and outside.issuperset(node.inputs)
        if is_invariant:
            hoisted.append(node)
            outside.update(node.outputs)
    step.nodes = [node for node in step.nodes if outside.isdisjoint(node.outputs)]
    return [*hoisted, loop]
