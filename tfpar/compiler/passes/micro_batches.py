"""Runs a replica's share in pieces, one after another.

A piece is one more share of the batch, so pieces meet wherever replicas do. What leads to a collective is run in a loop
over the pieces, and collected. If a piece needs the result, as a masked loss needs the mask's count, another loop
follows, and computes again what it needs of the first.
"""

import functools
from typing import Any

import tensorflow as tf

from tfpar.compiler.ir import effects, ops, ordering
from tfpar.compiler.ir.graph import Effect, Graph, Node, Origin, Value, ancestors, communicates, copy_node
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.passes import dead_code, functionalize

_MOST_PASSES = 64
_INDEX = Value(tf.int32, [])


def loop_over(graph: Graph, limits: tf.Tensor) -> None:
    """`limits` is the handle of two int32: the most rows in a piece, and how many pieces to run before giving up."""
    marker = next((node for node in graph.nodes if node.type == "MicroBatch"), None)
    if marker is None:
        return
    piece, number = marker.outputs
    replica = next(node.output for node in graph.nodes if node.type == "Replica")
    inner = _separate(graph, piece, replica)
    handle = Node("Captured", [], [Value(tf.resource, [])], {"tensor": limits})
    runs = _INDEX.like()
    count = Node(
        "CountMicroBatches",
        [handle.output, graph.params[-1], replica],
        [number, runs],
        effect=Effect.READ,
        function=_count,
    )
    marker.outputs = [piece]
    position = graph.nodes.index(marker)
    graph.nodes[position:position] = [handle, count]
    dead_code.prune(graph)
    graph.nodes = list(dict.fromkeys([replica.node, handle, count, *graph.nodes]))
    before = ordering.predecessors(graph.nodes)
    collects = [node for node in graph.nodes if node.type == "Collect"]
    heights = ordering.heights(before, set(collects))
    passes: dict[int, list[Node]] = {}
    for node in collects:
        passes.setdefault(heights[node], []).append(node)
        before[node].append(count)
    if len(passes) > _MOST_PASSES:
        last = passes[max(passes)][0]
        raise _refusal(last, f"it would go through the pieces {len(passes)} times, since its rows depend on each other")
    merged = {collect: group[0] for group in passes.values() for collect in group}
    loops = {group[0]: _loop(graph, group, inner, piece, runs) for group in passes.values()}
    order = ordering.merged_order(before, merged)
    graph.nodes = [each for node in order if node not in inner for each in loops.get(node, [node])]
    dead_code.prune(graph)
    graph.cut_control_inputs("the loop over micro-batches is a graph of its own")


def joins_micro_batches(node: Node) -> bool:
    """Whether it is a collective that needs every piece's value."""
    return node.type in ("AllReduce", "AllGather", "ReduceScatter") and not node.attr("is_of_replicas")


def _refusal(node: Node, reason: str) -> ValueError:
    return ValueError(
        f"This step cannot be split into micro-batches, because {reason} (see {node.origin.name or node.type}). Remove "
        "micro_batch_size, and save memory with recompute=True, a smaller batch or more replicas."
    )


def _count(limits: tf.Tensor, counts: tf.Tensor, replica: tf.Tensor) -> list[tf.Tensor]:
    most_rows, most_runs = tf.unstack(tf.raw_ops.ReadVariableOp(resource=limits, dtype=tf.int32), 2)
    number = tf.maximum((counts[0, replica] + most_rows - 1) // most_rows, 1)
    return [number, tf.minimum(number, most_runs)]


def _separate(graph: Graph, piece: Value, replica: Value) -> set[Node]:
    """Finds the nodes that run for each piece, and puts a "Collect" wherever the others use their values."""
    inner, of_micro_batch, varying = {piece.node}, {piece}, {piece}
    outside: dict[Any, Any] = {}  # for a value that all pieces compute alike: the same, outside the loop
    pending, graph.nodes = graph.nodes[::-1], []

    def collect(value: Value, how: str, origin: Origin, *more: Value) -> Value:
        graph.nodes.append(Node("Collect", [value, *more], [value.like()], {"how": how}, origin))
        return graph.nodes[-1].output

    moved: set[Node] = set()
    while pending:
        node = pending.pop()
        used = [value for value in node.operands() if value in of_micro_batch]
        is_inner = not varying.isdisjoint(used)
        if joins_micro_batches(node):
            more = [outside.get(node.inputs[1], node.inputs[1]), replica] if node.type == "AllGather" else []
            node.inputs = [collect(node.inputs[0], node.attr("op", "join"), node.origin, *more), *more[:1]]
        elif is_inner and node not in moved:
            moved.update(replacement := _repeatable(node))
            pending += replacement[::-1]
            continue
        elif is_inner or (used and effects.is_pure(node) and not communicates(node)):
            inner.add(node)
            of_micro_batch.update(node.outputs)
            graph.nodes.append(node)
            if is_inner:
                varying.update(value for value in node.outputs if not value.is_uniform)
                outside.update({v: collect(v, "last", node.origin) for v in node.outputs if v.is_uniform})
            else:
                graph.nodes.append(copy_node(node, outside))
            continue
        elif used:
            Graph(nodes=[node]).substitute({value: outside[value] for value in used})
        graph.nodes.append(node)
    graph.results = [outside.get(value, value) for value in graph.results]
    return inner


def _repeatable(node: Node) -> list[Node]:
    for each in node.walk():
        if each.type in COLLECTIVES:
            raise _refusal(each, "it needs all rows at once inside a loop or a condition")
    if effects.is_pure(node):
        return [node]
    try:
        return functionalize.without_variables(node)
    except functionalize.Unmovable as error:
        (culprit,) = error.args
        raise _refusal(culprit, f"it would repeat {culprit.type} for each piece") from None


def _loop(graph: Graph, collects: list[Node], inner: set[Node], piece: Value, runs: Value) -> list[Node]:
    origin = Origin("micro_batches")
    needed = ancestors([node.inputs[0] for node in collects], inner.__contains__)
    states = [_state_like(node) for node in collects]
    condition, step = (Graph([_INDEX.like(), *(each.like() for each in states)]) for _ in range(2))
    condition.nodes = [ops.computed("Less", tf.less, [condition.params[0], runs], Value(tf.bool, []), origin)]
    condition.results = [condition.nodes[0].output]
    copies: dict[Any, Any] = {piece: step.params[0]}
    step.nodes = [copy_node(node, copies) for node in graph.nodes if node in needed and node is not piece.node]
    updates = [ops.computed("AddV2", lambda index: index + 1, step.params[:1], _INDEX, origin)]
    firsts, lasts = [ops.constant(0, tf.int32, origin)], []
    outputs = [_INDEX.like(), *(each.like() for each in states)]
    for node, state, param, output in zip(collects, states, step.params[1:], outputs[1:], strict=True):
        value, *more = node.inputs
        firsts.append(ops.computed("Collect", functools.partial(_first, value, state), [], state, origin))
        updates.append(ops.computed("Collect", _add, [param, copies.get(value, value)], state, origin))
        finish = functools.partial(_finish, node.attr("how"), value)
        lasts.append(Node("Collect", [output, *more], node.outputs, origin=node.origin, function=finish))
    step.nodes += updates
    step.results = [node.output for node in updates]
    attrs = {"parallel_iterations": 1}
    loop = Node("While", [node.output for node in firsts], outputs, attrs, origin, bodies=[condition, step])
    return [*firsts, loop, *lasts]


def _state_like(collect: Node) -> Value:
    """A running sum, or a list."""
    value = collect.inputs[0]
    if collect.attr("how") != "sum":
        return Value(tf.variant, [])
    dtype = tf.float32 if value.dtype.is_floating and value.dtype.size < 4 else value.dtype
    return Value(dtype, value.shape if value.shape.is_fully_defined() else None)


def _first(value: Value, state: Value) -> tf.Tensor:
    if state.dtype != tf.variant:
        return tf.zeros(state.shape if state.shape.rank else [], state.dtype)
    return tf.raw_ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=value.dtype)


def _add(state: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    if state.dtype != tf.variant:
        return state + tf.cast(tensor, state.dtype)
    return tf.raw_ops.TensorListPushBack(input_handle=state, tensor=tensor)


def _finish(how: str, value: Value, state: tf.Tensor, *place: tf.Tensor) -> tf.Tensor:
    dtype = value.dtype
    elements = {"input_handle": state, "element_shape": -1, "element_dtype": dtype}
    if how == "sum":
        return tf.cast(state, dtype)
    if how == "last":
        return tf.raw_ops.TensorListPopBack(**elements)[1]
    if how == "join":
        joined = tf.raw_ops.TensorListConcatV2(leading_dims=tf.zeros([0], tf.int64), **elements)[0]
        counts, replica = place
        return ops.pad_along(joined, 0, 0, counts[replica] - tf.shape(joined)[0])  # a trial gives up early
    on_flags, on_numbers = (tf.reduce_any, tf.reduce_max) if how == "max" else (tf.reduce_all, tf.reduce_min)
    return (on_flags if dtype == tf.bool else on_numbers)(tf.raw_ops.TensorListStack(**elements), 0)
