"""Turns `where(flag, f(x), y)` with a scalar flag into a branch, so that `f` runs only when its result is wanted.

Keras's `RandAugment` computes all 11 of its operations in each round, and keeps one.
"""

from tfpar.compiler.ir.graph import Graph, Node


def branch_on_scalars(graph: Graph) -> None:
    """It needs the shapes, and leaves them out of date."""
    for select in [node for node in reversed(graph.nodes) if _chooses_whole_tensors(node)]:
        if select in graph.nodes and (private := _only_for_first_choice(graph, select)):
            flag, chosen, other = select.inputs
            bodies = [Graph([], private, [chosen]), Graph([], [], [other])]
            branch, moved = Node("If", [flag], select.outputs, {}, select.origin, bodies=bodies), set(private)
            graph.nodes = [branch if node is select else node for node in graph.nodes if node not in moved]


def _chooses_whole_tensors(node: Node) -> bool:
    if node.type != "SelectV2" or node.control_inputs:
        return False
    flag, chosen, other = node.inputs
    are_alike = chosen.dims is not None and chosen.dims == other.dims  # or `where` might broadcast one
    return flag.dims == () and are_alike and not node.output.shape.is_fully_defined()


def _only_for_first_choice(graph: Graph, select: Node) -> list[Node]:
    """The pure nodes whose outputs lead nowhere but to the select's first choice, in their order."""
    flag, chosen, other = select.inputs
    wanted, shared, found = {chosen}, {flag, other, *graph.results}, []
    for node in (each for each in reversed(graph.nodes) if each is not select):
        is_pure = not (node.effect or node.bodies or node.control_inputs or node.type == "Captured")
        if is_pure and not wanted.isdisjoint(node.outputs) and shared.isdisjoint(node.outputs):
            found.append(node)
            wanted.update(node.inputs)
        else:
            shared.update(node.operands())
    return found[::-1]
