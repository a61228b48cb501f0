"""Turns a traced function into a `Graph`."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfpar import _private
from tfpar.compiler.ir import effects, tags
from tfpar.compiler.ir.graph import Effect, Graph, Node, Origin, Value

_FORWARDERS = {"Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "PlaceholderWithDefault"}
CALLS = {"PartitionedCall", "StatefulPartitionedCall"}


class _Operand(NamedTuple):
    value: Value
    control_inputs: tuple[Node, ...] = ()  # those of the forwarding ops that it has passed through


def read(function: tf.types.experimental.ConcreteFunction) -> Graph:
    """The parameters are the function's flat arguments, and the results its flat outputs."""
    traced, captured = function.graph, function.captured_inputs
    count = len(traced.inputs) - len(captured)
    graph = Graph([Value(each.dtype, each.shape) for each in traced.inputs[:count]])
    for inner, outer in zip(traced.inputs[count:], captured, strict=True):
        graph.nodes.append(Node("Captured", [], [Value(inner.dtype, inner.shape)], {"tensor": outer}))
    arguments = [*graph.params, *(node.output for node in graph.nodes)]
    graph.results = _read_body(traced, arguments, graph, Origin(""))
    return graph


def attrs_of(op: tf.Operation) -> dict[str, tf.compat.v1.AttrValue]:
    """The op's attributes, without TensorFlow's private ones."""
    return {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}


def _read_body(traced: tf.Graph, arguments: Iterable[Value], graph: Graph, outer: Origin) -> list[Value]:
    return [each.value for each in _Reader(graph, outer).read(traced, list(map(_Operand, arguments)))]


class _Reader:
    """Appends one function's ops to `graph`."""

    def __init__(self, graph: Graph, outer: Origin) -> None:
        self._graph, self._outer = graph, outer
        self._outputs: dict[tf.Operation, list[_Operand]] = {}
        self._checks: dict[tf.Operation, tuple[Node, ...]] = {}  # what to wait for in an op's place
        self._backward: set[tf.Operation] = set()

    def read(self, traced: tf.Graph, arguments: Sequence[_Operand]) -> list[_Operand]:
        for placeholder, argument in zip(traced.inputs, arguments, strict=True):
            self._outputs[placeholder.op] = [argument]
        for op, inputs, controls in _in_order(traced):
            if op not in self._outputs:
                self._read_op(op, inputs, controls)
        return [self._operand(tensor) for tensor in traced.outputs]

    def _operand(self, tensor: tf.Tensor) -> _Operand:
        operand = self._outputs[tensor.op][tensor.value_index]
        if operand.value.shape.rank is None and operand.value.node in self._graph.nodes[-64:]:
            operand.value.shape = tensor.shape  # `set_shape` on a forwarding op
        return operand

    def _read_op(self, op: tf.Operation, inputs: Sequence[tf.Tensor], controls: Sequence[tf.Operation]) -> None:
        kind, operands = op.type, [self._operand(tensor) for tensor in inputs]
        control_inputs = _distinct(self._checks.get(control, ()) for control in controls)
        origin, first = self._origin(op, inputs), len(self._graph.nodes)
        if kind in _FORWARDERS or kind == "NoOp":
            self._outputs[op] = [_Operand(value, _distinct([own, control_inputs])) for value, own in operands]
            self._checks[op] = _distinct([control_inputs, *(each.control_inputs for each in operands)])
            return
        control_inputs = _distinct([control_inputs, *(each.control_inputs for each in operands)])
        if kind in CALLS or _private.calls_by_type(op):
            outputs = self._inline(op, [_Operand(each.value, control_inputs) for each in operands], origin)
        else:
            values = [each.value for each in operands]
            reader = self._read_loop if kind in ("While", "StatelessWhile") else self._read_plain
            reader = self._read_branches if kind.removeprefix("Stateless") in ("If", "Case") else reader
            node, values = reader(op, values, origin)
            node.control_inputs = control_inputs if kind != "Const" else ()
            self._graph.nodes.append(node)
            outputs = list(map(_Operand, values))
            if node.effect is Effect.CHECK and values:  # so a worker that lacks the check has the same graph
                outputs = [_Operand(node.inputs[0], (node,))]
        self._outputs[op] = outputs
        self._checks[op] = tuple(node for node in self._graph.nodes[first:] if effects.only_checks(node))

    def _origin(self, op: tf.Operation, inputs: Sequence[tf.Tensor]) -> Origin:
        outer = self._outer
        name, own = tags.split_name(op.name)
        # A gradient gives the forward loop its empty lists, which do not move that loop into the backward pass.
        sources = (tensor.op for tensor in inputs if tensor.op.type != "EmptyTensorList")
        if "gradient_tape/" in name or any(each in self._backward for each in sources):
            self._backward.add(op)
        is_backward = outer.is_backward or op in self._backward
        name = f"{outer.name}/{name}" if outer.name else name
        return Origin(name, outer.tags + own, op, op.device or outer.device, is_backward)

    def _read_plain(self, op: tf.Operation, inputs: list[Value], origin: Origin) -> tuple[Node, list[Value]]:
        is_stateful = (_private.op_definition(op.type) or op.op_def).is_stateful  # the registry is the faster way
        outputs = [Value(each.dtype, each.shape) for each in op.outputs]
        return Node(op.type, inputs, outputs, attrs_of(op), origin, effects.classify(op, is_stateful)), outputs

    def _inline(self, op: tf.Operation, arguments: list[_Operand], origin: Origin) -> list[_Operand]:
        attrs = op.node_def.attr
        if "_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b:
            origin = dataclasses.replace(origin, tags=(*origin.tags, tags.COMPILED))
        name = op.get_attr("f").name if op.type in CALLS else op.type
        return _Reader(self._graph, origin).read(_private.function_graph(op.graph, name), arguments)

    def _read_branches(self, op: tf.Operation, inputs: list[Value], origin: Origin) -> tuple[Node, list[Value]]:
        kind = op.type.removeprefix("Stateless")
        functions = op.get_attr("branches") if kind == "Case" else map(op.get_attr, ("then_branch", "else_branch"))
        bodies = []
        for function in functions:
            traced, body = _private.function_graph(op.graph, function.name), Graph()
            body.results = _read_body(traced, inputs[1:], body, origin)[: len(op.outputs)]
            bodies.append(body)
        outputs = [Value(each.dtype, each.shape) for each in op.outputs]
        return Node(kind, inputs[:1], outputs, {}, origin, bodies=bodies), outputs

    def _read_loop(self, op: tf.Operation, inputs: list[Value], origin: Origin) -> tuple[Node, list[Value]]:
        condition, step = (_private.function_graph(op.graph, op.get_attr(name).name) for name in ("cond", "body"))
        carried = [index for index in range(len(inputs)) if _source(step.outputs[index]) is not step.inputs[index]]
        shapes = [_either(step.inputs[i].shape, step.outputs[i].shape, inputs[i].shape) for i in carried]

        def variables() -> dict[int, Value]:
            return {index: Value(inputs[index].dtype, shape) for index, shape in zip(carried, shapes, strict=True)}

        bodies = []
        for traced in condition, step:
            params = variables()
            body = Graph(list(params.values()))
            results = _read_body(traced, [params.get(index, value) for index, value in enumerate(inputs)], body, origin)
            body.results = [results[index] for index in carried] if traced is step else results[:1]
            bodies.append(body)
        outputs, attrs = variables(), {"parallel_iterations": op.get_attr("parallel_iterations")}
        node = Node("While", [inputs[i] for i in carried], list(outputs.values()), attrs, origin, bodies=bodies)
        return node, [outputs.get(index, value) for index, value in enumerate(inputs)]


def _source(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _either(declared: tf.TensorShape, *actual: tf.TensorShape) -> tf.TensorShape:
    """TensorFlow does not check the shapes that it declares for a gradient's loop."""
    for shape in actual:
        declared = declared if declared.is_compatible_with(shape) else declared.most_specific_compatible_shape(shape)
    return declared


def _distinct(groups: Iterable[Iterable[Node]]) -> tuple[Node, ...]:
    return tuple(dict.fromkeys(node for group in groups for node in group))


def _in_order(traced: tf.Graph) -> Iterator[tuple[tf.Operation, Sequence[tf.Tensor], Sequence[tf.Operation]]]:
    """Ops with their inputs, in the order of their creation, except that gradients give loops later inputs."""
    done: set[tf.Operation] = set()
    pending = traced.get_operations()[::-1]
    while pending:
        op = pending.pop()
        if op in done:
            continue
        inputs, controls = op.inputs, op.control_inputs
        if missing := [each for each in (*(tensor.op for tensor in inputs), *controls) if each not in done]:
            pending += [op, *missing[::-1]]
        else:
            done.add(op)
            yield op, inputs, controls
