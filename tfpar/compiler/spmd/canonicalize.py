"""Rewrites a few patterns of ops into equal ones that can be divided."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import tensorflow as tf

from tfpar.compiler.ir import effects, ops, shapes
from tfpar.compiler.ir.graph import Effect, Facts, Graph, Node, Origin, Value, uses
from tfpar.compiler.spmd.planning import COST_OF_A_GATHER
from tfpar.compiler.spmd.rules.random import PHILOX

_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
_COUNTS_PER_NUMBER = 256  # that the stateful kernels set aside


def with_stateless_random_ops(graph: Graph, generator: Callable[[int, int, int], tf.Tensor]) -> None:
    """Moves the state of `tf.random`'s kernels into variables. The numbers stay the same, and can be drawn in shares.

    `generator(ordinal, seed, seed2)` gives the handle of a variable of int64 that starts as `[seed, 0, seed2]`.
    """
    handles: list[Node] = []

    def replace(node: Node) -> list[Node] | None:
        if node.type not in _STATELESS:
            return None
        tensor = generator(len(handles), node.attr("seed", 0), node.attr("seed2", 0))
        handles.append(Node("Captured", [], [Value(tf.resource, [])], {"tensor": tensor}))
        (shape, *limits), handle, origin = node.inputs, handles[-1].output, node.origin
        int64 = {"dtype": ops.attribute(type=tf.int64.as_datatype_enum)}
        read = Node("ReadVariableOp", [handle], [Value(tf.int64, [3])], int64, origin, Effect.READ)
        parts = [Value(tf.uint64, [1]), Value(tf.uint64, [2]), Value(tf.int64, [3])]
        advance = Node("Advance", [read.output, shape], parts, origin=origin, function=_advance)
        write = Node("AssignVariableOp", [handle, parts[2]], [], int64, origin, Effect.WRITE)
        algorithm = ops.constant(PHILOX, tf.int32, origin)
        attrs = {"dtype": ops.attribute(type=node.output.dtype.as_datatype_enum)}
        draw = Node(_STATELESS[node.type], [shape, *parts[:2], algorithm.output, *limits], node.outputs, attrs, origin)
        return [read, advance, write, algorithm, draw]

    graph.rewrite(replace)
    graph.nodes[:0] = handles


def _advance(state: tf.Tensor, shape: tf.Tensor) -> list[tf.Tensor]:
    bits, size = tf.bitcast(state, tf.uint64), tf.reduce_prod(tf.cast(shape, tf.int64))
    return [bits[:1], bits[1:], state + size * [0, _COUNTS_PER_NUMBER, 0]]


def with_small_checks(node: Node) -> list[Node] | None:
    """A check for NaN and infinity looks at their sum, so that the tensor need not be gathered."""
    if not node.type.startswith("CheckNumerics"):
        return None

    def non_finite(tensor: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.where(tf.math.is_finite(tensor), tf.zeros([], tensor.dtype), tensor))

    total = ops.computed("NonFiniteSum", non_finite, node.inputs, Value(node.output.dtype, []), node.origin)
    node.inputs, node.output.shape = [total.output], total.output.shape
    return [total, node]


def with_one_user_of_changing_tables(graph: Graph) -> None:
    """Replicas in one process have their own variables, but share other resources. Only the first may change those."""
    nodes = [node for node in graph.walk() if node.effect and not effects.is_variable_op(node)]
    changed = {handle for node in nodes if node.effect is Effect.WRITE for handle, _ in effects.accesses(node)}
    for node in nodes:
        if any(handle in changed and effects.is_captured(handle) for handle, _ in effects.accesses(node)):
            node.effect = Effect.ONCE


def with_known_broadcasts(graph: Graph) -> None:
    """The gradient of a broadcast finds its axes at run time, from shapes. Most can be proved. Needs the facts."""
    users = uses(graph)
    replaced: dict[Value, Value] = {}

    def is_broadcast_sum(node: Node | None) -> bool:
        if node is None or node.type != "Sum" or len(users.get(node.output, ())) != 1:
            return False
        reshape, axes = users[node.output][0], node.inputs[1]
        if reshape.type != "Reshape" or axes.node is None or axes.node.type != "BroadcastGradientArgs":
            return False
        both = [value.lengths() for value in axes.node.inputs]
        shape, dims = reshape.inputs[1].lengths(), node.inputs[0].dims
        if None in both or shape is None or dims is None or node.output in results:
            return False
        # Only the leading axes are broadcast in a product of matrices.
        own, trailing = both[axes.node.outputs.index(axes)], len(dims) - max(map(len, both))
        return trailing >= 0 and len(shape) == len(own) + trailing and shape[: len(own)] == own

    results = {value for each in graph.graphs() for value in each.results}
    sums = {node for node in graph.walk() if is_broadcast_sum(node)}

    def replace(node: Node) -> list[Node] | None:
        if node.type != "Reshape" or node.inputs[0].node not in sums:
            return None
        source, shape = node.inputs[0].node.inputs[0], node.inputs[1]
        dims = [1] * (source.rank - len(shape.content)) + shape.content.tolist()
        axes = [axis for axis, length in enumerate(dims) if length != source.dims[axis]]
        if any(dims[axis] != 1 for axis in axes):
            return [Node("SumToShape", [source, shape], node.outputs, origin=node.origin, function=_sum_to_shape)]
        if source.dims == node.output.dims:
            replaced[node.output] = replaced.get(source, source)
            return None
        constant = ops.constant(axes, tf.int32, node.origin)
        total = Node(
            "Sum", [source, constant.output], [Value(source.dtype)], {"keep_dims": ops.attribute(b=True)}, node.origin
        )
        node.inputs[0] = total.output
        return [*_inferred([constant, total], node.output.depth), node]

    graph.rewrite(replace)
    _remove(graph, replaced, sums)


def _remove(graph: Graph, replaced: dict[Value, Value], unused: Collection[Node] = ()) -> None:
    graph.substitute(replaced)
    gone = {*unused, *(value.node for value in replaced)}
    for each in graph.graphs() if gone else ():
        each.nodes = [node for node in each.nodes if node not in gone]


def _sum_to_shape(tensor: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    _, axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(tensor, shape.dtype), s1=shape)
    return tf.reshape(tf.reduce_sum(tensor, axes), shape)


def with_dense_updates(graph: Graph, shape_of: Callable[[tf.Tensor], Any]) -> None:
    """Puts rows into a small table by way of a sum or a maximum, which is less to send than they. Needs the facts."""
    kinds = {"ResourceScatterAdd": "AssignAddVariableOp", "ResourceScatterSub": "AssignSubVariableOp"}
    depths = dict(_with_depths(graph, 0))
    replaced: dict[Value, Value] = {}

    def by_sum(node: Node) -> list[Node] | None:
        if node.type not in kinds or not effects.is_captured(node.inputs[0]):
            return None
        handle, indices, rows = node.inputs
        shape = shape_of(handle.node.attrs["tensor"])
        if shape is None or not shape.is_fully_defined() or not _outweigh(rows, shape.num_elements()):
            return None
        nodes, total = _segment_sum(rows, indices, shape, node.origin, depths[node])
        attrs = {"dtype": node.attrs["dtype"]}
        return [
            *nodes,
            Node(
                kinds[node.type],
                [handle, total],
                [],
                attrs,
                node.origin,
                node.effect,
                control_inputs=node.control_inputs,
            ),
        ]

    def into_branches(node: Node) -> None:
        if node.type != "UnsortedSegmentSum" or not node.output.shape.is_fully_defined():
            return
        rows, indices, _ = node.inputs
        if not _share_branches(rows, indices, depths[node]) or not _outweigh(rows, node.output.size):
            return
        replaced[node.output] = _segment_sum(rows, indices, node.output.shape, node.origin, depths[node])[1]

    graph.rewrite(lambda node: by_sum(node) or _flags_by_maximum(node))
    for node in depths:
        into_branches(node)
    _remove(graph, replaced)


def _outweigh(rows: Value, table_size: int) -> bool:
    return bool(rows.dims) and 2 * table_size < rows.size + COST_OF_A_GATHER


def _share_branches(rows: Value, indices: Value, depth: int) -> bool:
    return rows.node is not None and rows.node is indices.node and rows.node.type == "If" and rows.depth == depth


def _segment_sum(rows: Value, indices: Value, shape: Any, origin: Origin, depth: int) -> tuple[list[Node], Value]:
    """Rows that a condition gives are summed inside it, since each branch may divide them in its own way."""
    if _share_branches(rows, indices, depth):
        node, total = rows.node, Value(rows.dtype, shape)
        for body in node.bodies:
            given = (body.results[node.outputs.index(value)] for value in (rows, indices))
            nodes, result = _segment_sum(next(given), next(given), shape, origin, depth + 1)
            body.nodes += nodes
            body.results.append(result)
        total.node = node
        node.outputs.append(total)
        shapes.settle(total, Facts(), depth)
        return [], total
    count = ops.constant(shape[0], tf.int32, origin)
    node = Node("UnsortedSegmentSum", [rows, indices, count.output], [Value(rows.dtype, shape)], origin=origin)
    return _inferred([count, node], depth), node.output


def _flags_by_maximum(node: Node) -> list[Node] | None:
    """Loss scaling writes a flag for each row into a table. The last row wins, so stamp each with its place."""
    if node.type != "TensorScatterUpdate" or node.output.dtype != tf.bool or not node.output.shape.is_fully_defined():
        return None
    table, indices, flags = node.inputs
    if not flags.dims or indices.dims != (flags.dims[0], 1) or not _outweigh(flags, table.size):
        return None

    def stamp(flags: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        return 2 * tf.reshape(places, [-1] + [1] * (node.output.rank - 1)) + tf.cast(flags, tf.int32)

    def unstamp(stamps: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
        return tf.where(stamps < 0, table, tf.equal(stamps % 2, 1))

    make = functools.partial(Node, origin=node.origin, control_inputs=node.control_inputs)
    count, last = (
        ops.constant(node.output.shape[0], tf.int32, node.origin),
        {"squeeze_dims": ops.attribute(list={"i": [1]})},
    )
    rows = make("Squeeze", [indices], [Value(indices.dtype, [None])], last)
    size = make("Size", rows.outputs, [Value(tf.int32, [])])
    bounds = [ops.constant(each, tf.int32, node.origin) for each in (0, 1)]
    places = make("Range", [bounds[0].output, size.output, bounds[1].output], [Value(tf.int32, [None])])
    stamps = make("Stamp", [flags, places.output], [Value(tf.int32, flags.shape)], function=stamp)
    latest = make(
        "UnsortedSegmentMax", [stamps.output, rows.output, count.output], [Value(tf.int32, node.output.shape)]
    )
    nodes = _inferred([count, rows, size, *bounds, places, stamps, latest], node.output.depth)
    return [*nodes, make("Unstamp", [latest.output, table], node.outputs, function=unstamp)]


def _inferred(nodes: list[Node], depth: int) -> list[Node]:
    for node in nodes:
        shapes.infer_op(node, depth)
    return nodes


def _with_depths(graph: Graph, depth: int) -> Iterator[tuple[Node, int]]:
    for node in graph.nodes:
        yield node, depth
        for body in node.bodies:
            yield from _with_depths(body, depth + 1)
