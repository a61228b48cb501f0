"""Rewrites a few patterns of ops into equal ones that can be partitioned."""

import math
from collections.abc import Mapping

import tensorflow as tf

from tfpar.compiler.ir import effects, ops, shapes
from tfpar.compiler.ir.graph import Effect, Facts, Graph, Node, Value
from tfpar.compiler.ir.ops import NewOps
from tfpar.compiler.ir.patterns import Op, rewrite
from tfpar.compiler.spmd.planning import COST_OF_A_GATHER
from tfpar.compiler.spmd.rules.random import PHILOX
from tfpar.compiler.unit import Unit

STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
_COUNTS_PER_NUMBER = 256  # that the stateful kernels set aside
_DENSE = {"ResourceScatterAdd": "AssignAddVariableOp", "ResourceScatterSub": "AssignSubVariableOp"}


def make_random_ops_stateless(unit: Unit) -> None:
    """Moves the state of `tf.random`'s kernels into variables. The numbers stay the same, and can be made in shards."""
    handles: list[Node] = []

    @rewrite(Op("|".join(STATELESS), "shape", plain=False))
    def replace(new: NewOps, node: Node, shape: Value) -> Value:
        assert unit.step.generator
        tensor = unit.step.generator(len(handles), node.attr("seed", 0), node.attr("seed2", 0))
        handles.append(Node("Captured", [], [handle := Value(tf.resource, [])], {"tensor": tensor}))
        state = new("ReadVariableOp", handle, like=Value(tf.int64, [3]), dtype=tf.int64)
        key, counter, advanced = Value(tf.uint64, [1]), Value(tf.uint64, [2]), state.like()
        new.node("Advance", [state, shape], [key, counter, advanced])
        new.node("AssignVariableOp", [handle, advanced], [], dtype=tf.int64)
        return new(STATELESS[node.type], shape, key, counter, PHILOX, *node.inputs[1:], dtype=node.output.dtype)

    replace(unit.graph)
    unit.graph.nodes[:0] = handles


@ops.kernel("Advance")
def _advance(node: Node, state: tf.Tensor, shape: tf.Tensor) -> list[tf.Tensor]:
    bits, size = tf.bitcast(state, tf.uint64), tf.reduce_prod(tf.cast(shape, tf.int64))
    return [bits[:1], bits[1:], state + size * [0, _COUNTS_PER_NUMBER, 0]]


@rewrite(Op("CheckNumerics|CheckNumericsV2", "x", plain=False))
def shrink_numeric_checks(new: NewOps, node: Node, x: Value) -> Value:
    """CheckNumerics(x) -> CheckNumerics(NonFiniteSum(x)), so that x need not be gathered."""
    node.output.shape = tf.TensorShape([])  # nothing uses it, since the importer lets the users take x
    total = new("NonFiniteSum", x, like=node.output)
    total.node.control_inputs = ()  # only the checks keep their order
    return new(node.type, total, **node.attrs)


@ops.kernel("NonFiniteSum")
def _non_finite_sum(node: Node, tensor: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.where(tf.math.is_finite(tensor), tf.zeros([], tensor.dtype), tensor))


def change_shared_tables_once(graph: Graph) -> None:
    """Replicas in one process have their own variables, but share other resources. Only the first may change those."""
    nodes = [node for node in graph.walk() if node.effect and not effects.is_variable_op(node)]
    changed = {handle for node in nodes if node.effect is Effect.WRITE for handle, _ in effects.accesses(node)}
    for node in nodes:
        if any(handle in changed and effects.is_captured(handle) for handle, _ in effects.accesses(node)):
            node.effect = Effect.ONCE


@rewrite(Op("Reshape", Op("Sum", "x", "axes", single_use=True, plain=False), "shape", plain=False))
def resolve_broadcasts(new: NewOps, node: Node, x: Value, axes: Value, shape: Value) -> Value | None:
    """The gradient of a broadcast finds its axes at run time, from shapes. Most can be proved."""
    if axes.node is None or axes.node.type != "BroadcastGradientArgs":
        return None
    both, wanted = [value.lengths() for value in axes.node.inputs], shape.lengths()
    if None in both or wanted is None or x.dims is None:
        return None
    # Only the leading axes are broadcast in a product of matrices.
    own, trailing = both[axes.node.outputs.index(axes)], x.rank - max(map(len, both))
    if trailing < 0 or len(wanted) != len(own) + trailing or wanted[: len(own)] != own:
        return None
    dims = [1] * (x.rank - len(wanted)) + wanted
    summed = [axis for axis, length in enumerate(dims) if length != x.dims[axis]]
    if any(dims[axis] != 1 for axis in summed):
        return new("SumToShape", x, shape)
    if x.dims == node.output.dims:
        return x
    return new("Reshape", new("Sum", x, summed, like=Value(x.dtype), keep_dims=True), shape)


@ops.kernel("SumToShape")
def _sum_to_shape(node: Node, tensor: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    _, axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(tensor, shape.dtype), s1=shape)
    return tf.reshape(tf.reduce_sum(tensor, axes), shape)


@rewrite(Op("SparseToDense", Op("SparseCross", name="cross", N=0)))
def cross_densely(new: NewOps, node: Node, cross: Node) -> Value | None:
    """SparseToDense(SparseCross(dense inputs)) -> DenseCross, since such a cross has an entry everywhere."""
    widths = [(value.shape[1] or 0) if value.shape.rank == 2 else 0 for value in cross.inputs]
    if node.inputs[1:3] != [cross.outputs[2], cross.outputs[1]] or not all(widths):
        return None
    crossed = Value(node.output.dtype, [None, math.prod(widths)])
    return new.node("DenseCross", cross.inputs, [crossed], origin=cross.origin, cross=cross.attrs).output


@ops.kernel("DenseCross")
def _dense_cross(node: Node, *columns: tf.Tensor) -> tf.Tensor:
    with tf.device("/device:CPU:0"):
        types = [tf.int64, node.output.dtype, tf.int64]
        _, values, _ = ops.create_op("SparseCross", columns, types, node.attr("cross")).outputs
        return tf.reshape(values, [-1, math.prod(each.shape[1] for each in node.inputs)])


def densify_updates(unit: Unit) -> None:
    """Puts rows into a small table by way of a sum or a maximum, which is less to send than the rows."""
    _scatter_by_sum(unit.graph, variables=unit.step.variables)
    _scatter_flags_by_maximum(unit.graph)
    _sum_inside_branches(unit.graph)


@rewrite(Op("|".join(_DENSE), Op("Captured", name="table"), "indices", "rows", plain=False))
def _scatter_by_sum(
    new: NewOps, node: Node, depth: int, table: Node, indices: Value, rows: Value, variables: Mapping[int, tf.Variable]
) -> list[Value] | None:
    shape = getattr(variables.get(id(table.attrs["tensor"])), "shape", None)
    if shape is None or not shape.is_fully_defined() or not _outweigh(rows, shape.num_elements()):
        return None
    total = _segment_sum(new, rows, indices, shape, depth)
    return new.node(_DENSE[node.type], [table.output, total], [], dtype=node.attrs["dtype"]).outputs


@rewrite(Op("UnsortedSegmentSum", "rows", "indices", where=lambda n: n.output.shape.is_fully_defined(), plain=False))
def _sum_inside_branches(new: NewOps, node: Node, depth: int, rows: Value, indices: Value) -> Value | None:
    is_worthwhile = _leave_one_if(rows, indices, depth) and _outweigh(rows, node.output.size)
    return _segment_sum(new, rows, indices, node.output.shape, depth) if is_worthwhile else None


def _outweigh(rows: Value, table_size: int) -> bool:
    return bool(rows.dims) and 2 * table_size < rows.size + COST_OF_A_GATHER


def _leave_one_if(rows: Value, indices: Value, depth: int) -> bool:
    return rows.node is not None and rows.node is indices.node and rows.node.type == "If" and rows.depth == depth


def _segment_sum(new: NewOps, rows: Value, indices: Value, shape: tf.TensorShape, depth: int) -> Value:
    """Rows that a condition gives are summed inside it, since each branch may shard them in its own way."""
    node, total = rows.node, Value(rows.dtype, shape)
    if not _leave_one_if(rows, indices, depth):
        new.node("UnsortedSegmentSum", [rows, indices, shape[0]], [total])
        for each in new.nodes[-2:]:  # the sum and its constant
            shapes.infer_op(each, depth)
        return total
    for body in node.bodies:
        own_rows, own_indices = (body.results[node.outputs.index(value)] for value in (rows, indices))
        body.results.append(_segment_sum(NewOps(new.origin, nodes=body.nodes), own_rows, own_indices, shape, depth + 1))
    total.node = node
    node.outputs.append(total)
    shapes.settle(total, Facts(), depth)
    return total


@rewrite(Op("TensorScatterUpdate", "table", "indices", "flags", where=lambda n: n.output.dtype == tf.bool, plain=False))
def _scatter_flags_by_maximum(new: NewOps, node: Node, table: Value, indices: Value, flags: Value) -> Value | None:
    """Loss scaling writes a flag for each row into a table. The last row wins, so each is stamped with its place."""
    shape, is_by_row = node.output.shape, flags.dims and indices.dims == (flags.dims[0], 1)
    if not shape.is_fully_defined() or not is_by_row or not _outweigh(flags, table.size):
        return None
    rows = new("Squeeze", indices, like=Value(indices.dtype, [None]), squeeze_dims=[1])
    places = new("Range", 0, new("Size", rows, like=Value(tf.int32, [])), 1, like=Value(tf.int32, [None]))
    stamps = new("Stamp", flags, places, like=Value(tf.int32, flags.shape), rank=shape.rank)
    return new("Unstamp", new("UnsortedSegmentMax", stamps, rows, shape[0], like=Value(tf.int32, shape)), table)


@ops.kernel("Stamp")
def _stamp(node: Node, flags: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    return 2 * tf.reshape(places, [-1] + [1] * (node.attr("rank") - 1)) + tf.cast(flags, tf.int32)


@ops.kernel("Unstamp")
def _unstamp(node: Node, stamps: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
    return tf.where(stamps < 0, table, tf.equal(stamps % 2, 1))
