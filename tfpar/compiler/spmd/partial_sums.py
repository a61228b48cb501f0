"""Finds the all-reduces that are worth putting off, and the variables that may stay partial sums between steps."""

import dataclasses
from collections.abc import Collection

import tensorflow as tf

from tfpar.compiler.ir import effects
from tfpar.compiler.ir.effects import ASSIGNMENTS
from tfpar.compiler.ir.graph import Graph, Node, Value, descendants, joined_values, uses
from tfpar.compiler.spmd import rules

_ADDITIVE = {"Add", "AddV2", "AddN", "Sub"}
_LINEAR_IN_FIRST = {
    *("Neg", "RealDiv", "DivNoNan", "Sum", "SumToShape"),
    *("Reshape", "Transpose", "ExpandDims", "Squeeze", "Slice", "StridedSlice", "EnsureShape", "Pad"),
}
_LINEAR_IN_LAST = {"StridedSliceGrad"}
SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank"})


def is_additive(node: Node) -> bool:
    return node.type in _ADDITIVE and node.output.dtype.is_numeric


def linear_inputs(node: Node) -> list[list[int]]:
    """Groups of inputs such that, with the others fixed, the output is linear in the group."""
    if not node.outputs or not node.output.dtype.is_numeric:
        return []
    kind, count = node.type, len(node.inputs)
    if kind in _ADDITIVE or kind in ("Pack", "ConcatV2"):
        return [list(range(count - (kind == "ConcatV2")))]
    if kind == "Mul":
        return [[0], [1]]
    if kind in ("RealDiv", "DivNoNan") and not node.output.dtype.is_floating:
        return []
    if kind == "Cast":
        source, target = node.inputs[0].dtype, node.output.dtype
        return [[0]] if target.is_floating and source.is_floating and target.size >= min(4, source.size) else []
    return [[0]] if kind in _LINEAR_IN_FIRST else [[count - 1]] if kind in _LINEAR_IN_LAST else []


@dataclasses.dataclass
class PartialSums:
    summed: set[Value]  # some use needs the sum at once, so all uses take it
    variables: set[Value]  # handles of the variables that stay partial
    scattered: Collection[Value] = ()  # values that are wanted in parts, such as the gradient of a weight in parts

    def leads_to_scatter(self, node: Node) -> bool:
        return _leads_into(self.scattered, node)


def _leads_into(values: Collection[Value], node: Node) -> bool:
    """A sum before such a node would be an all-reduce, and one after it a reduce-scatter."""
    return node.output in values and not any(value in values for value in node.inputs)


def find_partial_sums(graph: Graph, may_be_partial: set[Value], scattered: Collection[Value] = ()) -> PartialSums:
    """`may_be_partial` has the handles of the variables that the caller is able to keep partial."""
    from_batch = descendants(graph, graph.params, lambda node: node.type not in SHAPE_OPS)
    candidates = _accumulators(graph, may_be_partial, from_batch)
    reads = [node.output for node in graph.walk() if node.type == "ReadVariableOp" and node.inputs[0] in candidates]
    varying = descendants(graph, [*graph.params, *reads], lambda node: node.type not in SHAPE_OPS)
    summed = _summed(graph, candidates, varying, scattered)
    if candidates:
        sources = [value for node in graph.walk() if _contracts(node, from_batch) for value in node.outputs]
        terms = descendants(
            graph, set(sources) - summed, lambda node: bool(linear_inputs(node)) and node.output not in summed
        )
        fed = {node.inputs[0] for node in graph.walk() if node.type in ASSIGNMENTS and node.inputs[1] in terms}
        if not candidates <= fed:
            candidates &= fed
            summed = _summed(graph, candidates, varying, scattered)
    return PartialSums(summed, candidates, scattered)


def _contracts(node: Node, from_batch: set[Value]) -> bool:
    return not from_batch.isdisjoint(node.inputs) and getattr(rules.find(node), "combine", None) == "sum"


def _accumulators(graph: Graph, handles: set[Value], from_batch: set[Value]) -> set[Value]:
    """The variables that are only added to, except in a branch that also resets them."""
    if any(effects.is_python_call(node) for node in graph.walk()):
        return set()  # Python may look at any variable
    users = uses(graph)
    results = {value for each in graph.graphs() for value in each.results}
    if any(not effects.is_captured(handle) for handle in users if handle.dtype == tf.resource):
        return set()
    branch_of = {
        inner: body for node in graph.walk() if node.type != "While" for body in node.bodies for inner in body.nodes
    }

    def returns_to(value: Value, handle: Value) -> bool:
        return value not in results and all(
            node.inputs[0] is handle
            if node.type == "AssignVariableOp"
            else is_additive(node) and returns_to(node.output, handle)
            for node in users.get(value, ())
            if node.type not in SHAPE_OPS
        )

    def is_accumulator(handle: Value) -> bool:
        nodes = users.get(handle, [])
        reads = [node for node in nodes if node.type == "ReadVariableOp"]
        writes = [node for node in nodes if node.type in ASSIGNMENTS]
        if len(reads) + len(writes) != len(nodes) or not any(node.inputs[1] in from_batch for node in writes):
            return False
        adds = any(node.type != "AssignVariableOp" for node in writes) or reads
        resets = {
            branch_of.get(node)
            for node in writes
            if node.type == "AssignVariableOp" and node.inputs[1] not in from_batch
        }
        return bool(adds) and all(
            returns_to(node.output, handle) or branch_of.get(node) in resets - {None} for node in reads
        )

    return set(filter(is_accumulator, handles))


def _summed(graph: Graph, variables: set[Value], varying: set[Value], scattered: Collection[Value]) -> set[Value]:
    summed = set(graph.results)
    later: dict[Value, float] = {}  # the elements sent on a value's account, if its sum is put off

    def cost(value: Value) -> float:
        return value.size if value in summed else later.get(value, 0)

    def deferring(node: Node) -> list[int]:
        """The inputs that the node can take as terms, with some gain."""
        if node.type in ASSIGNMENTS:
            return [1] if node.inputs[0] in variables else []
        groups = linear_inputs(node)
        is_due = groups and node.output in summed and not _leads_into(scattered, node)
        if is_due and (not is_additive(node) or sum(value in varying for value in node.inputs) < 2):
            return []
        kept = []
        for group in groups:
            part = cost(node.output) / len(group)
            for index in group:
                if (value := node.inputs[index]).size >= part:
                    later[value] = max(later.get(value, 0), part)
                    kept.append(index)
        return kept

    def visit(graph: Graph) -> None:
        for node in reversed(graph.nodes):
            if node.bodies:
                visit_control(node)
            elif node.type not in SHAPE_OPS:
                kept = deferring(node)
                summed.update(value for index, value in enumerate(node.inputs) if index not in kept)

    def visit_control(node: Node) -> None:
        is_loop = node.type == "While"
        summed.update(node.bodies[0].results if is_loop else node.inputs)
        before = None
        while before != len(summed):
            before = len(summed)
            for taken, given in joined_values(node):
                if not summed.isdisjoint(taken[1:] if is_loop else taken):
                    summed.update(given, taken[1:])
                for value in given[: 1 if is_loop else None]:  # any sum after a loop beats one in each pass
                    later[value] = max(later.get(value, 0), cost(taken[0]))
            for body in node.bodies:
                visit(body)

    visit(graph)
    return summed
