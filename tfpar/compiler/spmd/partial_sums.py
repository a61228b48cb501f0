"""Decides where a partial sum is all-reduced, and which variables may stay partial sums between steps.

A linear op can run on partial sums, so its all-reduce can be put off: until several sums have been added, until after
a loop, until a tensor has shrunk, as a kernel's gradient does to those of LoRA's factors, or, for a metric's variable,
until it is read.
"""

import dataclasses
from collections.abc import Collection, Iterable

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
_PRODUCTS = {"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"}
SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank"})


def data_dependents(graph: Graph, sources: Iterable[Value]) -> set[Value]:
    """`sources`, and the values that depend on their data rather than on their shapes alone."""
    return descendants(graph, sources, lambda node: node.type not in SHAPE_OPS)


def linear_inputs(node: Node) -> list[list[int]]:
    """Groups of inputs such that, with the others fixed, the output is linear in the group."""
    if not node.outputs or not node.output.dtype.is_numeric:
        return []
    kind, count = node.type, len(node.inputs)
    if kind in _ADDITIVE or kind in ("Pack", "ConcatV2"):
        return [list(range(count - (kind == "ConcatV2")))]
    if kind == "Mul" or (kind in _PRODUCTS and node.origin.is_backward):
        return [[0], [1]]
    if kind in ("RealDiv", "DivNoNan") and not node.output.dtype.is_floating:
        return []
    if kind == "Cast":
        source, target = node.inputs[0].dtype, node.output.dtype
        return [[0]] if target.is_floating and source.is_floating and target.size >= min(4, source.size) else []
    return [[0]] if kind in _LINEAR_IN_FIRST else [[count - 1]] if kind == "StridedSliceGrad" else []


def shrinks(node: Node, group: list[int]) -> bool:
    """Whether the output is so much smaller than these inputs that it is better all-reduced in their place."""
    taken = [node.inputs[index] for index in group]
    return node.origin.is_backward and all(v.has_fixed_dims and v.size >= 2 * node.output.size for v in taken)


@dataclasses.dataclass
class PartialSums:
    reduced: set[Value]  # some use needs these all-reduced, so all uses take them so
    variables: set[Value]  # handles of the variables that stay partial
    scattered: Collection[Value] = ()  # values that are wanted sharded, such as the gradient of a sharded weight

    def needs_all_reduce(self, node: Node) -> bool:
        """Whether the output is needed reduced, other than where a reduce-scatter after the node would give it."""
        starts_scatter = node.output in self.scattered and not any(value in self.scattered for value in node.inputs)
        return node.output in self.reduced and not starts_scatter


def find_partial_sums(graph: Graph, may_be_partial: set[Value], scattered: Collection[Value] = ()) -> PartialSums:
    """`may_be_partial` has the handles of the variables that the caller is able to keep partial."""
    from_batch = data_dependents(graph, graph.params)
    candidates = _accumulators(graph, may_be_partial, from_batch)
    reads = [node.output for node in graph.walk() if node.type == "ReadVariableOp" and node.inputs[0] in candidates]
    varying = data_dependents(graph, [*graph.params, *reads])
    found = _place_all_reduces(graph, candidates, varying, scattered)
    if not candidates:
        return found
    # A variable only gains from staying partial if a partial sum reaches it.
    sources = {value for node in graph.walk() if _contracts(node, from_batch) for value in node.outputs} - found.reduced
    partial = descendants(graph, sources, lambda node: bool(linear_inputs(node)) and node.output not in found.reduced)
    fed = {node.inputs[0] for node in graph.walk() if node.type in ASSIGNMENTS and node.inputs[1] in partial}
    return found if candidates <= fed else _place_all_reduces(graph, candidates & fed, varying, scattered)


def _is_additive(node: Node) -> bool:
    return node.type in _ADDITIVE and node.output.dtype.is_numeric


def _contracts(node: Node, from_batch: set[Value]) -> bool:
    return not from_batch.isdisjoint(node.inputs) and getattr(rules.find(node), "combine", None) == "sum"


def _accumulators(graph: Graph, handles: set[Value], from_batch: set[Value]) -> set[Value]:
    """The variables that are only added to, except in a branch that also resets them."""
    if any(effects.is_python_call(node) for node in graph.walk()):
        return set()  # Python may look at any variable
    users, results = uses(graph), graph.all_results()
    if any(not effects.is_captured(handle) for handle in users if handle.dtype == tf.resource):
        return set()
    branches = (body for node in graph.walk() if node.type != "While" for body in node.bodies)
    branch_of = {node: body for body in branches for node in body.nodes}

    def returns_to(value: Value, handle: Value) -> bool:
        """Whether the value is only ever added to, and then written back."""
        takers = [node for node in users.get(value, ()) if node.type not in SHAPE_OPS]
        others = (node for node in takers if node.type != "AssignVariableOp" or node.inputs[0] is not handle)
        return value not in results and all(_is_additive(node) and returns_to(node.output, handle) for node in others)

    def is_accumulator(handle: Value) -> bool:
        nodes = users.get(handle, [])
        reads = [node for node in nodes if node.type == "ReadVariableOp"]
        writes = [node for node in nodes if node.type in ASSIGNMENTS]
        if len(reads) + len(writes) != len(nodes) or not any(node.inputs[1] in from_batch for node in writes):
            return False
        overwrites = [node for node in writes if node.type == "AssignVariableOp"]
        resets = {branch_of[node] for node in overwrites if node in branch_of and node.inputs[1] not in from_batch}
        adds = len(overwrites) < len(writes) or bool(reads)
        return adds and all(returns_to(node.output, handle) or branch_of.get(node) in resets for node in reads)

    return set(filter(is_accumulator, handles))


def _place_all_reduces(graph: Graph, kept: set[Value], varying: set[Value], scatter: Collection[Value]) -> PartialSums:
    """Walks backwards, and marks each value as reduced unless all its uses gain from taking it partial."""
    reduced = set(graph.results)
    found = PartialSums(reduced, kept, scatter)
    later: dict[Value, float] = {}  # the elements sent on a value's account, if its all-reduce is put off

    def cost(value: Value) -> float:
        return value.size if value in reduced else later.get(value, 0)

    def partial_inputs(node: Node) -> list[int]:
        """The inputs that the node can take as partial sums, with some gain."""
        if node.type in ASSIGNMENTS:
            return [1] if node.inputs[0] in kept else []
        groups = linear_inputs(node)
        if node.type in _PRODUCTS:  # only one with a weight
            groups = [group for group in groups if node.inputs[1 - group[0]] not in varying]
        is_due = groups and found.needs_all_reduce(node)
        if is_due and (not _is_additive(node) or sum(value in varying for value in node.inputs) < 2):
            groups = [group for group in groups if shrinks(node, group)]
        indices = []
        for group in groups:
            cost_each = cost(node.output) / len(group)
            for index in group:
                if (value := node.inputs[index]).size >= cost_each:
                    later[value] = max(later.get(value, 0), cost_each)
                    indices.append(index)
        return indices

    def visit(graph: Graph) -> None:
        for node in reversed(graph.nodes):
            if node.bodies:
                visit_control(node)
            elif node.type not in SHAPE_OPS:
                partial = partial_inputs(node)
                reduced.update(value for index, value in enumerate(node.inputs) if index not in partial)

    def visit_control(node: Node) -> None:
        is_loop = node.type == "While"
        reduced.update(node.bodies[0].results if is_loop else node.inputs)
        before = None
        while before != len(reduced):
            before = len(reduced)
            for taken, given in joined_values(node):
                if not reduced.isdisjoint(taken[1:] if is_loop else taken):
                    reduced.update(given, taken[1:])
                for value in given[: 1 if is_loop else None]:  # any all-reduce after a loop beats one per iteration
                    later[value] = max(later.get(value, 0), cost(taken[0]))
            for body in node.bodies:
                visit(body)

    visit(graph)
    return found
