"""Updates a large table from a few rows of gradient, without making that gradient dense.

An optimizer such as Adam adds the rows into a table of zeros, and then works element by element. The same ops can run
twice instead: on the few rows alone, and on the entire table with a gradient of zero. The first result is then written
over the second.
"""

import dataclasses
from typing import Any

import tensorflow as tf

from tfpar import _buffers
from tfpar.compiler.ir import effects, ops, ordering, tags
from tfpar.compiler.ir.effects import ARITHMETIC, ASSIGNMENTS
from tfpar.compiler.ir.graph import Effect, Graph, Node, Value, copy_node
from tfpar.compiler.ir.ops import NewOps
from tfpar.compiler.ir.patterns import Const, Op, is_plain, rewrite
from tfpar.compiler.spmd.rules.pointwise import POINTWISE

_FEWEST_ELEMENTS = 1 << 17
_LEAST_SPARSITY = 4  # rows of the table for each row of the gradient
_BROADCASTING = {"Add", "AddV2", "Sub", "Mul", "RealDiv", "Maximum", "Minimum", "SelectV2"}

# Adam's `moment += (0 - moment) * rate` and `weight -= first * size / (sqrt(second) + epsilon)`
_DIFFERENCE = Op("Sub", (0, Op("Square", 0)), Op("ReadVariableOp", "moment", name="read"))
_DECAY = Op("AssignAddVariableOp", "moment", Op("Mul", _DIFFERENCE, Const("rate")))
_QUOTIENT = Op("RealDiv", Op("Mul", "first", "size"), Op("AddV2", Op("Sqrt", "second"), "epsilon"))
_STEP = Op("AssignSubVariableOp", "weight", _QUOTIENT)

# Keras divides a sparse gradient by a table in another way if that has a 0 or a NaN anywhere.
_ROOT = Op("Sqrt", Op("AddV2", Op("ReadVariableOp"), Const("epsilon")), name="root")
_IS_SPECIAL = Op("LogicalOr", Op("Equal", _ROOT, 0), Op("IsNan", _ROOT))


@rewrite(Op("If", Op("Any", Op("Any", _IS_SPECIAL)), where=lambda node: tags.UPDATE in node.origin.tags))
def trust_divisors(new: NewOps, node: Node, root: Node, epsilon: object) -> list[Value] | None:
    """In an optimizer: If(the root of a sum of squares and epsilon has a 0 or a NaN) -> the branch for none.

    It has no 0, and a NaN only where the weight is a NaN already.
    """
    if not (isinstance(epsilon, float) and epsilon > 0 and _is_large(root.output)):
        return None
    branch = node.bodies[1].copy()
    for value in (value for each in branch.walk() for value in each.outputs):
        value.depth -= 1
    new.nodes += branch.nodes
    return branch.results


@rewrite(Op("GatherV2", "table", "indices", 0, batch_dims=0))
def gather_first(new: NewOps, node: Node, table: Value) -> Value | None:
    """Gather(f(table)) -> f(Gather(table)), for an element-wise f of a large table and scalars."""

    def is_mapped(value: Value) -> bool:
        made = value.node
        is_pointwise = made and made.type in POINTWISE and is_plain(made) and not made.effect
        return is_pointwise and sum(each.shape.rank != 0 for each in made.inputs) == 1

    def rows(value: Value) -> Value:
        like = node.output.like()
        like.dtype = value.dtype
        if not is_mapped(value):
            return new("GatherV2", value, *node.inputs[1:], like=like)
        inputs = [each if each.shape.rank == 0 else rows(each) for each in value.node.inputs]
        return new(value.node.type, *inputs, like=like, **value.node.attrs)

    is_sparse = _is_large(table) and table.size >= _LEAST_SPARSITY * node.output.size
    return rows(table) if is_sparse and is_mapped(table) else None


def _is_large(table: Value) -> bool:
    return table.shape.is_fully_defined() and table.size >= _FEWEST_ELEMENTS


def split_sparse_updates(graph: Graph) -> None:
    """update(table, UnsortedSegmentSum(rows)) -> update(table, 0), then ResourceScatterUpdate(update(those rows))."""
    if any(not effects.is_captured(handle) for node in graph.nodes for handle, _ in effects.accesses(node)):
        return  # two handles may be one variable
    for each in graph.graphs():
        for total in list(filter(_is_sparse_sum, each.nodes)):
            if total in each.nodes and (update := _update_from(total, each)):
                before, merged = ordering.predecessors(each.nodes), Node("Update", [], [])
                if ordering.can_merge(before, set(update)):
                    each.nodes = ordering.merged_order(before, dict.fromkeys(update, merged))
                    position = each.nodes.index(merged)
                    each.nodes[position : position + 1] = _split(update)


def _is_sparse_sum(node: Node) -> bool:
    if node.type != "UnsortedSegmentSum" or not is_plain(node) or not _is_large(node.output):
        return False
    rows, indices, _ = node.inputs
    is_sparse = node.output.size >= _LEAST_SPARSITY * rows.size
    is_left_to_xla = tags.COMPILED in node.origin.tags
    return is_sparse and indices.shape.rank == 1 and node.output.dtype.is_floating and not is_left_to_xla


def _update_from(total: Node, graph: Graph) -> list[Node]:
    """The element-wise ops between the sum and variables of its shape; or none, if anything else needs their values."""
    shape, indices = total.output.shape, total.inputs[1]
    members: dict[Node, None] = {}
    for node in graph.nodes:
        if not is_plain(node) or node.bodies or any(value.shape != shape for value in node.outputs):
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


def _split(update: list[Node]) -> list[Node]:
    total = next(node for node in update if node.type == "UnsortedSegmentSum")
    indices, rows, new = total.inputs[1], total.output.shape[0], NewOps(total.origin)
    touched, places = new.node("TouchedRows", [indices], [indices.like(), indices.like()], rows=rows).outputs
    places.dtype = tf.int32
    writes = _on_rows(new, update, touched, places)
    # A variable that is still being read would be copied before it is changed.
    gathers = tuple(node for node in new.nodes if node.type == "TableRows")
    dense = [
        dataclasses.replace(node, control_inputs=gathers) if node.effect is Effect.WRITE else node
        for node in _fuse_adam(_with_zero_gradient(update))
    ]
    return [*new.nodes, *dense, *writes]


def _on_rows(new: NewOps, update: list[Node], touched: Value, places: Value) -> list[Node]:
    """Computes the touched rows from the variables as they were, and returns the nodes that write them.

    A row is computed as often as it is touched. That keeps the shapes fixed, as XLA needs them.
    """
    rows_of: dict[Value, Value] = {}  # for a value of the table's shape; and for a handle, as its variable is by now
    written: dict[Value, Node] = {}

    def rows_like(table: Value) -> Value:
        rows = Value(table.dtype, [None, *table.shape[1:]])
        rows.dims = touched.dims and (*touched.dims, *table.shape[1:])
        return rows

    def current(handle: Value, like: Value) -> Value:
        if handle not in rows_of:
            table = new("ReadVariableOp", handle, like=like, dtype=like.dtype)
            rows_of[handle] = new("TableRows", table, touched, like=rows_like(like))
        return rows_of[handle]

    for node in update:
        new.origin = node.origin
        if node.type == "UnsortedSegmentSum":
            rows_of[node.output] = new("RowSums", *node.inputs[:2], places, like=rows_like(node.output))
        elif node.type == "ReadVariableOp":
            rows_of[node.output] = current(node.inputs[0], node.output)
        elif node.type in ASSIGNMENTS:
            handle, value = node.inputs
            written[handle], rows = node, rows_of[value]
            if node.type in ARITHMETIC:
                rows = new(ARITHMETIC[node.type], current(handle, value), rows, like=rows_like(value))
            rows_of[handle] = rows
        else:
            inputs = [rows_of.get(value, value) for value in node.inputs]
            rows_of[node.output] = new(node.type, *inputs, like=rows_like(node.output), **node.attrs)
    return [
        Node("ResourceScatterUpdate", [handle, touched, rows_of[handle]], [], {}, node.origin, Effect.WRITE)
        for handle, node in written.items()
    ]


@ops.kernel("TouchedRows")
def _touched_rows(node: Node, indices: tf.Tensor) -> list[tf.Tensor]:
    """A negative index adds 0 to row 0."""
    touched = tf.maximum(indices, 0)
    return [touched, tf.unique(touched).idx]


@ops.kernel("TableRows")
def _table_rows(node: Node, table: tf.Tensor, touched: tf.Tensor) -> tf.Tensor:
    return tf.gather(table, touched)


@ops.kernel("RowSums")
def _row_sums(node: Node, rows: tf.Tensor, indices: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    sums = tf.math.unsorted_segment_sum(rows, tf.where(indices < 0, -1, places), tf.size(places))
    return tf.gather(sums, places)


def _with_zero_gradient(update: list[Node]) -> list[Node]:
    """The zeros are a scalar. Only ops that may not broadcast get them in full."""
    new, shape = NewOps(update[0].origin), update[0].output.shape.as_list()
    copies: dict[Value | Node, Any] = {}
    for node in update:
        new.origin = node.origin
        if node.type == "UnsortedSegmentSum":
            copies[node.output] = new.constant(0, node.output.dtype)
            continue
        tables, copy = _tables(node), copy_node(node, copies)
        shrunk = {copies[value] for value in tables if copies[value].shape.rank == 0}
        if node.type in POINTWISE and len(shrunk) == len(set(tables)):
            copy.output.shape, copy.output.dims = tf.TensorShape([]), ()
        elif node.type not in _BROADCASTING:
            full = {v: new("Fill", shape, v, like=Value(v.dtype, shape)) for v in copy.inputs if v in shrunk}
            copy.inputs = [full.get(value, value) for value in copy.inputs]
        new.nodes.append(copy)
    return new.nodes


def _fuse_adam(nodes: list[Node]) -> list[Node]:
    """If the nodes end as Adam does with a gradient of zero, its kernel does that in one pass over memory.

    On a CPU, XLA makes one pass for each of the three variables. The kernel takes the decay rates as `1 - beta` in
    float32. That changes a decay by half a rounding error at most, but the weight of a new gradient by 1e-5, so the
    kernel serves only where the gradient is zero.
    """
    last = [node for node in nodes if node.effect][-7:]
    kinds = ["ReadVariableOp", "AssignAddVariableOp"] * 2 + ["ReadVariableOp"] * 2 + ["AssignSubVariableOp"]
    if [node.type for node in last] != kinds or last[0].output.dtype != tf.float32:
        return nodes
    first, second, step = _DECAY.match(last[1]), _DECAY.match(last[3]), _STEP.match(last[6])
    if not (first and second and step):
        return nodes
    variables, rates = [step["weight"], first["moment"], second["moment"]], [first["rate"], second["rate"]]
    reads = [first["read"], second["read"], step["first"].node, step["second"].node]
    scalars = [step["size"], step["epsilon"]]
    is_wired = reads == [last[0], last[2], *last[4:6]] and [read.inputs[0] for read in reads[2:]] == variables[1:]
    are_valid = all(0 < rate <= 1 for rate in rates) and all(value.shape.rank == 0 for value in scalars)
    if not (is_wired and are_valid and len(set(variables)) == 3):
        return nodes
    new = NewOps(last[6].origin, nodes=[node for node in nodes if node not in (last[1], last[3], last[6])])
    new.node("ResourceApplyAdamDecay", [*variables, *scalars], [], rates=rates, shape=last[0].output.shape.as_list())
    return new.nodes


@ops.kernel("ResourceApplyAdamDecay")
def _adam_decay(node: Node, *inputs: tf.Tensor) -> None:
    named = dict(zip(("var", "m", "v", "lr", "epsilon"), inputs, strict=True))
    beta1, beta2 = (1 - rate for rate in node.attr("rates"))
    with tf.init_scope():  # the zeros are never written, so they take no memory
        zeros = _buffers.as_tensor(_buffers.zeros(node.attr("shape"), "float32"))
    # The powers are 0 because the step size includes the bias correction.
    tf.raw_ops.ResourceApplyAdam(**named, beta1=beta1, beta2=beta2, beta1_power=0.0, beta2_power=0.0, grad=zeros)


def disable_copies_on_read(graph: Graph) -> None:
    """ResourceScatter -> the same, then DisableCopyOnRead. TensorFlow would else copy the variable at each read."""

    def with_reset(node: Node) -> list[Node] | None:
        if not node.type.startswith("ResourceScatter") or tags.COMPILED in node.origin.tags:
            return None
        return [node, Node("DisableCopyOnRead", node.inputs[:1], [], {}, node.origin, Effect.WRITE)]

    graph.rewrite(with_reset)
