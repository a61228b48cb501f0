"""Updates a large table from a few rows of gradient, without making that gradient dense.

An optimizer such as Adam adds the rows into a table of zeros, and then works element by element. The same ops can run
twice instead: on the few rows alone, and on the whole table with a gradient of zero. The first result is then written
over the second.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfpar.compiler.ir import effects, ops, ordering, tags
from tfpar.compiler.ir.effects import ASSIGNMENTS
from tfpar.compiler.ir.graph import Effect, Graph, Node, Value, copy_node
from tfpar.compiler.ir.patterns import is_plain
from tfpar.compiler.passes.speedups import adam
from tfpar.compiler.spmd.rules.pointwise import POINTWISE

_FEWEST_ELEMENTS = 1 << 17
_LEAST_SPARSITY = 4  # rows of the table for each row of the gradient
_BROADCASTING = {"Add", "AddV2", "Sub", "Mul", "RealDiv", "Maximum", "Minimum", "SelectV2"}
_COMBINED = {"AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}


def without_dense_gradients(graph: Graph) -> None:
    if any(not effects.is_captured(handle) for node in graph.nodes for handle, _ in effects.accesses(node)):
        return  # two handles may be one variable
    for each in graph.graphs():
        for total in list(filter(_is_sparse_sum, each.nodes)):
            if total in each.nodes and (update := _update_from(total, each)):
                before, merged = ordering.predecessors(each.nodes), Node("Update", [], [])
                if ordering.can_merge(before, set(update)):
                    each.nodes = ordering.merged_order(before, dict.fromkeys(update, merged))
                    position = each.nodes.index(merged)
                    each.nodes[position : position + 1] = _in_two_parts(update)


def _is_sparse_sum(node: Node) -> bool:
    if not is_plain(node, "UnsortedSegmentSum") or not node.output.shape.is_fully_defined():
        return False
    rows, indices, _ = node.inputs
    is_large = node.output.size >= max(_FEWEST_ELEMENTS, _LEAST_SPARSITY * rows.size)
    is_left_to_xla = tags.COMPILED in node.origin.tags
    return is_large and indices.shape.rank == 1 and node.output.dtype.is_floating and not is_left_to_xla


def _update_from(total: Node, graph: Graph) -> list[Node]:
    """The element-wise ops between the sum and variables of its shape; or none, if anything else needs their values."""
    shape, indices = total.output.shape, total.inputs[1]
    members: dict[Node, None] = {}
    for node in graph.nodes:
        if not is_plain(node, node.type) or node.bodies or any(value.shape != shape for value in node.outputs):
            continue
        if node.type == "UnsortedSegmentSum":
            is_member = node.inputs[1] is indices
        elif node.type in ASSIGNMENTS:
            is_member = node.inputs[1].node in members
        elif node.type in POINTWISE:
            is_member = all(value.node in members or value.shape.rank == 0 for value in node.inputs)
        else:
            is_member = node.type == "ReadVariableOp"
        if is_member:
            members[node] = None
    while True:
        used = {*graph.results, *(v for node in graph.nodes if node not in members for v in node.operands())}
        kept = {
            node: None
            for node in members
            if used.isdisjoint(node.outputs) and all(value.node in members for value in _tables(node))
        }
        if len(kept) == len(members):
            break
        members = kept
    return _connected(total, list(members)) if total in members else []


def _tables(node: Node) -> list[Value]:
    """The inputs that have the table's shape."""
    if node.type in ("UnsortedSegmentSum", "ReadVariableOp"):
        return []
    return node.inputs[1:] if node.type in ASSIGNMENTS else [value for value in node.inputs if value.shape.rank != 0]


def _connected(start: Node, nodes: list[Node]) -> list[Node]:
    links = {node: {*node.outputs, *_tables(node), *node.inputs[: bool(node.effect)]} for node in nodes}
    reached, size = set(links[start]), 0
    while size != len(reached):
        size = len(reached)
        reached.update(*(values for values in links.values() if not reached.isdisjoint(values)))
    return [node for node in nodes if links[node] <= reached]


def _in_two_parts(update: list[Node]) -> list[Node]:
    total = next(node for node in update if node.type == "UnsortedSegmentSum")
    indices = total.inputs[1]
    touched, places = indices.like(), indices.like()
    places.dtype = tf.int32
    unique = Node("Unique", [indices], [touched, places], origin=total.origin, function=_places)
    rows, writes = _on_rows(update, touched, places)
    # A variable that is still being read would be copied before it is changed.
    gathers = tuple(node for node in rows if node.type == "TableRows")
    whole = [
        dataclasses.replace(node, control_inputs=gathers) if node.effect is Effect.WRITE else node
        for node in adam.fused(_with_zero_gradient(update))
    ]
    return [unique, *rows, *whole, *writes]


def _places(indices: tf.Tensor) -> list[tf.Tensor]:
    """The row that each index touches, and a number for that row. A negative index adds 0 to row 0."""
    touched = tf.maximum(indices, 0)
    return [touched, tf.unique(touched).idx]


def _on_rows(update: list[Node], touched: Value, places: Value) -> tuple[list[Node], list[Node]]:
    """The nodes that compute the touched rows from the variables as they were, and those that write them.

    A row is computed as often as it is touched. That keeps the shapes fixed, as XLA needs them.
    """
    nodes: list[Node] = []
    rows_of: dict[Value, Value] = {}  # for a value of the table's shape; and for a handle, as its variable is by now
    written: dict[Value, Node] = {}

    def add(node: Node, kind: str, inputs: list[Value], like: Value, function: Callable[..., Any] | None = None) -> Any:
        output = Value(like.dtype, [None, *like.shape[1:]])
        output.dims = touched.dims and (*touched.dims, *like.shape[1:])
        nodes.append(
            Node(kind, inputs, [output], node.attrs if kind == node.type else {}, node.origin, function=function)
        )
        return output

    def current(node: Node, like: Value) -> Value:
        if (handle := node.inputs[0]) not in rows_of:
            attrs = {"dtype": node.attrs["dtype"]}
            nodes.append(Node("ReadVariableOp", [handle], [like.like()], attrs, node.origin, Effect.READ))
            rows_of[handle] = add(node, "TableRows", [nodes[-1].output, touched], like, tf.gather)
        return rows_of[handle]

    for node in update:
        if node.type == "UnsortedSegmentSum":
            rows_of[node.output] = add(node, "RowSums", [*node.inputs[:2], places], node.output, _row_sums)
        elif node.type == "ReadVariableOp":
            rows_of[node.output] = current(node, node.output)
        elif node.type in ASSIGNMENTS:
            handle, value = node.inputs
            written[handle], rows = node, rows_of[value]
            if node.type in _COMBINED:
                rows = add(node, _COMBINED[node.type], [current(node, value), rows], value)
            rows_of[handle] = rows
        else:
            rows_of[node.output] = add(node, node.type, [rows_of.get(v, v) for v in node.inputs], node.output)
    writes = [
        Node("ResourceScatterUpdate", [handle, touched, rows_of[handle]], [], {}, node.origin, Effect.WRITE)
        for handle, node in written.items()
    ]
    return nodes, writes


def _row_sums(rows: tf.Tensor, indices: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    sums = tf.math.unsorted_segment_sum(rows, tf.where(indices < 0, -1, places), tf.size(places))
    return tf.gather(sums, places)


def _with_zero_gradient(update: list[Node]) -> list[Node]:
    """The zeros are a scalar. Only ops that may not broadcast get them in full."""
    copies: dict[Any, Any] = {}

    def copied(node: Node) -> Iterator[Node]:
        if node.type == "UnsortedSegmentSum":
            yield (zero := ops.constant(0, node.output.dtype, node.origin))
            copies[node.output] = zero.output
            return
        tables, node = _tables(node), copy_node(node, copies)
        shrunk = {copies[value] for value in tables if copies[value].shape.rank == 0}
        if node.type in POINTWISE and len(shrunk) == len(set(tables)):
            node.output.shape, node.output.dims = tf.TensorShape([]), ()
        elif node.type not in _BROADCASTING:
            for value in filter(shrunk.__contains__, list(node.inputs)):
                yield (full := ops.computed("Fill", fill, [value], Value(value.dtype, shape), node.origin))
                node.inputs = [full.output if each is value else each for each in node.inputs]
        yield node

    shape = update[0].output.shape
    fill = functools.partial(tf.fill, shape)
    return [each for node in update for each in copied(node)]


def without_copies_on_read(graph: Graph) -> None:
    """After a write to some of its rows, TensorFlow copies a whole variable at each read, until it is told to stop."""

    def with_reset(node: Node) -> list[Node] | None:
        if not node.type.startswith("ResourceScatter") or tags.COMPILED in node.origin.tags:
            return None
        return [node, Node("DisableCopyOnRead", node.inputs[:1], [], {}, node.origin, Effect.WRITE)]

    graph.rewrite(with_reset)
