"""Takes the use of variables out of a loop or branch, so that it can run many times and change them once."""

from collections.abc import Callable

import tensorflow as tf

from tfpar.compiler.ir import effects, ops
from tfpar.compiler.ir.graph import Effect, Graph, Node, Value

_ARITHMETIC = {"AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}
_UNDERSTOOD = {"ReadVariableOp", "ResourceGather", "AssignVariableOp", *_ARITHMETIC}


class Unmovable(Exception):
    """Its argument is the node whose effect cannot be taken out."""


def without_variables(node: Node) -> list[Node]:
    """Reads the node's variables before it, and assigns their last values after it."""
    like: dict[Value, Value] = {}
    for each in node.walk():
        is_lookup = each.effect is Effect.READ and not effects.is_variable_op(each)
        if each.effect in (Effect.NONE, Effect.CHECK) or is_lookup:
            continue
        if each.type not in _UNDERSTOOD or not effects.is_captured(each.inputs[0]):
            raise Unmovable(each)
        value = each.output if each.outputs else each.inputs[1]
        like.setdefault(each.inputs[0], Value(value.dtype, None if each.type == "ResourceGather" else value.shape))
    reads = {
        handle: _on_variable("ReadVariableOp", node, value.dtype, [handle], [value]) for handle, value in like.items()
    }
    current, graph = dict(like), Graph(nodes=[node])
    _thread(graph, current)
    changed = ((handle, value) for handle, value in current.items() if value is not like[handle])
    writes = [_on_variable("AssignVariableOp", node, value.dtype, [handle, value], []) for handle, value in changed]
    return [*reads.values(), *graph.nodes, *writes]


def _on_variable(kind: str, node: Node, dtype: tf.DType, inputs: list[Value], outputs: list[Value]) -> Node:
    attrs = {"dtype": ops.attribute(type=dtype.as_datatype_enum)}
    return Node(kind, inputs, outputs, attrs, node.origin, Effect.READ if outputs else Effect.WRITE)


def _thread(graph: Graph, current: dict[Value, Value]) -> None:
    """`current` has each variable's value before the graph, and gets it after."""
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        kind = node.type
        if node.bodies:
            _thread_control(node, current)
        elif kind == "ReadVariableOp":
            node = Node("Identity", [current[node.inputs[0]]], node.outputs, origin=node.origin)
        elif kind == "ResourceGather":
            node = Node(
                "GatherV2",
                [current[node.inputs[0]], node.inputs[1]],
                node.outputs,
                origin=node.origin,
                function=_gather(node),
            )
        elif kind in _UNDERSTOOD:
            handle, value = node.inputs
            inputs = [current[handle], value] if kind in _ARITHMETIC else [value]
            node = Node(_ARITHMETIC.get(kind, "Identity"), inputs, [current[handle].like()], origin=node.origin)
            current[handle] = node.output
        graph.nodes.append(node)


def _gather(node: Node) -> Callable[..., tf.Tensor]:
    return lambda table, indices: tf.gather(table, indices, batch_dims=node.attr("batch_dims", 0))


def _thread_control(node: Node, current: dict[Value, Value]) -> None:
    written = list(dict.fromkeys(handle for handle, changes in effects.accesses(node) if changes))
    for index, body in enumerate(node.bodies):
        inner = dict(current)
        if node.type == "While":
            inner |= {handle: current[handle].like() for handle in written}
            body.params += [inner[handle] for handle in written]
        _thread(body, inner)
        if node.type != "While" or index:
            body.results += [inner[handle] for handle in written]
    for handle in written:
        node.inputs += [current[handle]] * (node.type == "While")
        current[handle] = current[handle].like()
        current[handle].node = node
        node.outputs.append(current[handle])
