"""Runs a replica's batch shard in micro-batches, one after another.

Micro-batches are partitioned like replicas. Where replicas would communicate, a loop runs over the micro-batches and
collects their values. If a micro-batch needs the result, as a masked loss needs the mask's count, another loop follows,
and computes again what it needs of the first.
"""

from typing import Any

import tensorflow as tf

from tfpar.compiler.ir import effects, ops, ordering
from tfpar.compiler.ir.effects import ARITHMETIC, ASSIGNMENTS
from tfpar.compiler.ir.graph import Effect, Graph, Node, Origin, Value, ancestors, communicates, copy_node
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.ir.ops import NewOps
from tfpar.compiler.passes import dead_code
from tfpar.compiler.unit import Unit

_MOST_LOOPS = 64
_INDEX = Value(tf.int32, [])
_MOVABLE = {"ReadVariableOp", "ResourceGather", *ASSIGNMENTS}  # out of a loop


def loop_over_micro_batches(unit: Unit) -> None:
    graph = unit.graph
    marker = next((node for node in graph.nodes if node.type == "MicroBatch"), None)
    if marker is None:
        return
    index, number = marker.outputs
    replica = next(node.output for node in graph.nodes if node.type == "Replica")
    inner = _separate(graph, index, replica)
    handle = Node("Captured", [], [Value(tf.resource, [])], {"tensor": unit.step.micro_batch_limits})
    runs = _INDEX.like()
    count = Node("CountMicroBatches", [handle.output, graph.params[-1], replica], [number, runs], effect=Effect.READ)
    marker.outputs = [index]
    position = graph.nodes.index(marker)
    graph.nodes[position:position] = [handle, count]
    dead_code.remove_dead_code(graph)
    graph.nodes = list(dict.fromkeys([replica.node, handle, count, *graph.nodes]))
    before = ordering.predecessors(graph.nodes)
    collects = [node for node in graph.nodes if node.type == "Collect"]
    heights = ordering.heights(before, set(collects))
    rounds: dict[int, list[Node]] = {}
    for node in collects:
        rounds.setdefault(heights[node], []).append(node)
        before[node].append(count)
    if len(rounds) > _MOST_LOOPS:
        reason = f"it would go through the micro-batches {len(rounds)} times, since its rows depend on each other"
        raise _refusal(rounds[max(rounds)][0], reason)
    merged = {collect: group[0] for group in rounds.values() for collect in group}
    loops = {group[0]: _loop(graph, group, inner, index, runs) for group in rounds.values()}
    order = ordering.merged_order(before, merged)
    graph.nodes = [each for node in order if node not in inner for each in loops.get(node, [node])]
    dead_code.remove_dead_code(graph)
    graph.cut_control_inputs("the loop over micro-batches is a graph of its own")


def _refusal(node: Node, reason: str) -> ValueError:
    return ValueError(
        f"This step cannot be split into micro-batches, because {reason} (see {node.origin.name or node.type}). Remove "
        "micro_batch_size, and save memory with recompute=True, a smaller batch or more replicas."
    )


@ops.kernel("CountMicroBatches")
def _count(node: Node, limits: tf.Tensor, counts: tf.Tensor, replica: tf.Tensor) -> list[tf.Tensor]:
    most_rows, most_runs = tf.unstack(tf.raw_ops.ReadVariableOp(resource=limits, dtype=tf.int32), 2)
    number = tf.maximum((counts[0, replica] + most_rows - 1) // most_rows, 1)
    return [number, tf.minimum(number, most_runs)]


def _separate(graph: Graph, index: Value, replica: Value) -> set[Node]:
    """Finds the nodes that run for each micro-batch, and puts a "Collect" wherever the others use their values."""
    inner, of_micro_batch, varying = {index.node}, {index}, {index}
    outside: dict[
        Value | Node, Any
    ] = {}  # for a value that all micro-batches compute alike: the same, outside the loop
    pending, graph.nodes = graph.nodes[::-1], []

    def collect(value: Value, how: str, origin: Origin, *more: Value) -> Value:
        graph.nodes.append(Node("Collect", [value, *more], [value.like()], {"how": how}, origin))
        return graph.nodes[-1].output

    moved: set[Node] = set()
    while pending:
        node = pending.pop()
        used = [value for value in node.operands() if value in of_micro_batch]
        is_inner = not varying.isdisjoint(used)
        if node.type in ("AllReduce", "AllGather", "ReduceScatter") and not node.attr("is_of_replicas"):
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
    return [node] if effects.is_pure(node) else _functionalize(node)


def _functionalize(node: Node) -> list[Node]:
    """Reads the node's variables before it and assigns them after it, so that it can run many times."""
    first: dict[Value, Value] = {}
    for each in node.walk():
        is_lookup = each.effect is Effect.READ and not effects.is_variable_op(each)
        if each.effect in (Effect.NONE, Effect.CHECK) or is_lookup:
            continue
        if each.type not in _MOVABLE or not effects.is_captured(each.inputs[0]):
            raise _refusal(each, f"it would repeat {each.type} for each micro-batch")
        value = each.output if each.outputs else each.inputs[1]
        first.setdefault(each.inputs[0], Value(value.dtype, None if each.type == "ResourceGather" else value.shape))
    new, current = NewOps(node.origin), dict(first)
    for handle, value in first.items():
        new.node("ReadVariableOp", [handle], [value], dtype=value.dtype)
    new.nodes += _on_values([node], current)
    for handle, value in current.items():
        if value is not first[handle]:
            new.node("AssignVariableOp", [handle, value], [], dtype=value.dtype)
    return new.nodes


def _on_values(nodes: list[Node], current: dict[Value, Value]) -> list[Node]:
    """The nodes, on values instead of variables. `current` has each variable's value before them, and then after."""
    new = NewOps(Origin())
    for node in nodes:
        new.origin = node.origin
        if node.type == "ReadVariableOp":
            new.node("Identity", [current[node.inputs[0]]], node.outputs)
        elif node.type == "ResourceGather":
            axis = node.attr("batch_dims", 0)
            new.node("GatherV2", [current[node.inputs[0]], node.inputs[1], axis], node.outputs, batch_dims=axis)
        elif node.type in ASSIGNMENTS:
            handle, value = node.inputs
            inputs = [current[handle], value] if node.type in ARITHMETIC else [value]
            current[handle] = new(ARITHMETIC.get(node.type, "Identity"), *inputs, like=current[handle])
        else:
            if node.bodies:
                _pass_through_bodies(node, current)
            new.nodes.append(node)
    return new.nodes


def _pass_through_bodies(node: Node, current: dict[Value, Value]) -> None:
    written = list(dict.fromkeys(handle for handle, changes in effects.accesses(node) if changes))
    for index, body in enumerate(node.bodies):
        inner = dict(current)
        if node.type == "While":
            inner |= {handle: current[handle].like() for handle in written}
            body.params += [inner[handle] for handle in written]
        body.nodes = _on_values(body.nodes, inner)
        if node.type != "While" or index:
            body.results += [inner[handle] for handle in written]
    for handle in written:
        node.inputs += [current[handle]] * (node.type == "While")
        current[handle] = current[handle].like()
        current[handle].node = node
        node.outputs.append(current[handle])


def _loop(graph: Graph, collects: list[Node], inner: set[Node], index: Value, runs: Value) -> list[Node]:
    needed = ancestors([node.inputs[0] for node in collects], inner.__contains__)
    variables = [_INDEX, *map(_state_like, collects)]
    condition, step = (Graph([each.like() for each in variables]) for _ in range(2))
    copies: dict[Value | Node, Any] = {index: step.params[0]}
    step.nodes = [copy_node(node, copies) for node in graph.nodes if node in needed and node is not index.node]
    new, in_condition, in_step = (NewOps(Origin("micro_batches"), (), n) for n in ([], condition.nodes, step.nodes))
    condition.results = [in_condition("Less", condition.params[0], runs, like=Value(tf.bool, []))]
    step.results, firsts = [in_step("AddV2", step.params[0], 1)], [new.constant(0, tf.int32)]
    for node, state in zip(collects, step.params[1:], strict=True):
        firsts.append(new("Collect", like=state, variant="start", dtype=node.output.dtype))
        step.results.append(in_step("Collect", state, copies.get(node.inputs[0], node.inputs[0]), variant="add"))
    outputs, attrs = [each.like() for each in variables], {"parallel_iterations": 1}
    new.nodes.append(Node("While", firsts, outputs, attrs, new.origin, bodies=[condition, step]))
    for node, state in zip(collects, outputs[1:], strict=True):
        new.node("Collect", [state, *node.inputs[1:]], node.outputs, origin=node.origin, variant="finish", **node.attrs)
    return new.nodes


def _state_like(collect: Node) -> Value:
    """A running sum, or a list."""
    value = collect.inputs[0]
    if collect.attr("how") != "sum":
        return Value(tf.variant, [])
    dtype = tf.float32 if value.dtype.is_floating and value.dtype.size < 4 else value.dtype
    return Value(dtype, value.shape if value.shape.is_fully_defined() else None)


@ops.kernel("Collect", "start")
def _start(node: Node) -> tf.Tensor:
    if (state := node.output).dtype != tf.variant:
        return tf.zeros(state.shape if state.shape.rank else [], state.dtype)
    return tf.raw_ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=node.attr("dtype"))


@ops.kernel("Collect", "add")
def _add(node: Node, state: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    if state.dtype != tf.variant:
        return state + tf.cast(tensor, state.dtype)
    return tf.raw_ops.TensorListPushBack(input_handle=state, tensor=tensor)


@ops.kernel("Collect", "finish")
def _finish(node: Node, state: tf.Tensor, *place: tf.Tensor) -> tf.Tensor:
    how, dtype = node.attr("how"), node.output.dtype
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
