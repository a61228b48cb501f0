"""Interprets a replica's graph for fixed shapes, and so turns it into statements.

Constants are folded, branches on them taken, and loops unrolled. An op without a rule stays with TensorFlow.
"""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.compiler.ir import effects, importer, op_types, ops
from tfpar.compiler.ir.graph import Effect, Graph, Node, Origin, Value, communicates, copy_node
from tfpar.compiler.lowering.kernels import transfers
from tfpar.compiler.native import products, tables, tensors
from tfpar.compiler.native.builder import Builder
from tfpar.compiler.native.invariants import Invariants
from tfpar.compiler.native.machine import functions, jit
from tfpar.compiler.native.machine.assembly import FLOAT, USHORT
from tfpar.compiler.native.products import Sum
from tfpar.compiler.native.rules import RULES, pointwise, views
from tfpar.compiler.native.rules.base import TYPES, Item, TensorList, Variable, numpy_type, require
from tfpar.compiler.native.statements import External
from tfpar.compiler.native.tensors import Buffer, Tensor, Unsupported

_logger = logging.getLogger(__name__)
Held: TypeAlias = Item | Value  # a `Value` is one of the new graph, of which only TensorFlow knows more
_MOST_UNROLLED = 60_000  # ops
_MOST_FOLDED = 1 << 20  # elements
_MOST_EXPRESSIONS = 40  # in a lazy tensor
_ADDS = {"Add", "AddV2", "AddN"}
_NEVER_EXPANDED = {*op_types.COLLECTIVES, "Demand", "TouchedRows"}


class Rolled(Exception):
    """A loop or a list is needed as such."""


@dataclasses.dataclass(frozen=True)
class Replica:
    """What is fixed for the replica that a step is compiled for."""

    rank: int
    arguments: Sequence[tf.TensorShape | np.ndarray]  # the shape of each, or its very value
    variables: Mapping[int, tf.TensorSpec]  # by the id of a handle: of this replica's copy or shard
    threads: int = 1
    team: int = 0  # of threads; replicas that share a process have one each
    cache: Path | None = None  # the folder for object files
    deferred: Sequence[tables.Table] = ()
    invariants: Invariants | None = None
    lanes: int = dataclasses.field(default_factory=jit.lanes)


class Lowering:
    """`graph` gets the parameters, results, constants and captures of the new graph, and `builder` all the rest."""

    def __init__(self, source: Graph, replica: Replica, unrolls: bool) -> None:
        trains = any(node.origin.is_backward for node in source.walk())
        self.graph, self.builder = Graph(), Builder(replica.threads, replica.lanes, trains)
        self._replica, self._unrolls = replica, unrolls
        self.exports: dict[Buffer, Value] = {}  # what TensorFlow's ops take from kernels
        self._buffers: dict[Value, Buffer] = {}  # for each value of the new graph
        self._variables: dict[Value, Variable] = {}  # by handle
        self._budget = _MOST_UNROLLED
        self._held: dict[Value, Held] = {}
        self._users: dict[Value, list[str]] = collections.defaultdict(list)
        self._copies: dict[Node, Node] = {}
        self._known: dict[Hashable, Graph | list[Tensor]] = {}
        self._variables_by_id: dict[int, Variable] = {}
        sources = self._variables_by_id.__getitem__, self._held.__getitem__
        self.deferrals = [tables.Deferral(each, self.builder, *sources) for each in replica.deferred]
        arguments: list[Held] = []
        for param, given in zip(source.params, replica.arguments, strict=True):
            self.graph.params.append(Value(param.dtype, given.shape if isinstance(given, np.ndarray) else given))
            arguments.append(
                tensors.constant(given) if isinstance(given, np.ndarray) else self._take(self.graph.params[-1])
            )
        self._count_users(source)
        self.graph.results = list(map(self._export, source.results, self._run(source, arguments, self.deferrals)))

    def buffer_of(self, value: Value) -> Buffer | None:
        return self._buffers.get(value)

    def _count_users(self, graph: Graph, repeats: bool = False) -> None:
        own = {*graph.params, *(value for node in graph.nodes for value in node.outputs)}
        uses = [(value, node.type) for node in graph.nodes for value in node.inputs]
        for value, user in [*uses, *((value, "result") for value in graph.results)]:
            if user not in views.MEASURES and user != "Dims":
                self._users[value] += [user] * (1 + (repeats and value not in own))
        for node in graph.nodes:
            for body in node.bodies:
                self._count_users(body, repeats or node.type == "While")

    def _run(self, graph: Graph, arguments: Sequence[Held], deferrals: Sequence[tables.Deferral] = ()) -> list[Held]:
        self._bind(graph.params, arguments)
        for node in graph.nodes:
            deferred = next((each.lowered(node) for each in deferrals if each.takes(node)), False)
            if isinstance(deferred, Tensor):
                self._held[node.output] = deferred
            elif not deferred:
                self._bind(node.outputs, self._lowered(node, [self._held[value] for value in node.inputs]))
        return [self._held[value] for value in graph.results]

    def _bind(self, values: Sequence[Value], items: Sequence[Held]) -> None:
        for value, item in zip(values, items, strict=True):
            users = self._users.get(value, [])
            if isinstance(item, Sum) and (len(users) > 1 or not {*_ADDS, "result"}.issuperset(users)):
                item = self._computed(item)
            if isinstance(item, Tensor) and item.expression.function:
                is_long = len(tensors.walk([item.expression])) > _MOST_EXPRESSIONS
                if is_long or (len(users) > 1 and pointwise.is_costly(item)):
                    self.builder.store(item)
            self._held[value] = item

    def _computed(self, item: Held) -> Tensor | TensorList | Value:
        return products.computed(self.builder, item) if isinstance(item, Sum) else item

    def _lowered(self, node: Node, inputs: list[Held]) -> Sequence[Held]:
        if node.type == "Replica":
            return [tensors.full((), self._replica.rank, np.dtype("int32"))]
        if node.type == "Const" and node.output.dtype in TYPES:
            return [tensors.constant(tf.make_ndarray(node.attrs["value"].tensor).astype(TYPES[node.output.dtype]))]
        if node.type in ("Const", "Captured"):
            return [self._captured(node)]
        if node.bodies:
            return self._control(node, inputs)
        inputs = list(map(self._computed, inputs)) if node.type == "AllReduce" else inputs
        if node.type == "AllReduce" and (sums := self._all_reduced(node, inputs)):
            return sums
        try:
            outputs = self._as_kernels(node, inputs)
            for value, each in zip(node.outputs, outputs, strict=True):
                require(not isinstance(each, Tensor) or value.shape.is_compatible_with(each.shape))
        except ValueError as error:
            _logger.debug("%s (%s) stays with TensorFlow: %s", node.origin.name, node.type, error)
            return self._external(node, inputs)
        return outputs

    def _as_kernels(self, node: Node, inputs: list[Held]) -> Sequence[Held]:
        rule = None if node.function else RULES.get(node.type)
        if rule and rule.takes_variables:
            given = [
                self._variables.get(each, each) if isinstance(each, Value) else self._computed(each) for each in inputs
            ]
            require(not any(isinstance(each, Value) for each in given))
            outputs = rule.function(self.builder, node, *given)
            return [outputs] if isinstance(outputs, Item) else outputs
        if node.type == "Assert" and isinstance(inputs[0], Tensor) and inputs[0].number:
            return []
        require(not node.effect and not any(isinstance(each, Value) for each in inputs))
        require(self._unrolls or all(value.dtype != tf.variant for value in node.outputs))
        inputs = inputs if rule and rule.takes_all else list(map(self._computed, inputs))
        if not rule and (node.function or node.type in op_types.OWN):
            return self._expanded(node, inputs)
        arrays = [each.array if isinstance(each, Tensor) and each.size <= _MOST_FOLDED else None for each in inputs]
        if all(each is not None for each in arrays) and (not rule or rule.computes) and node.type not in op_types.OWN:
            return self._folded(node, [each for each in arrays if each is not None])
        if not rule:
            raise Unsupported("it has no rule")
        outputs = rule.function(self.builder, node, *inputs)
        return [outputs] if isinstance(outputs, Item) else outputs

    def _folded(self, node: Node, arrays: list[np.ndarray]) -> list[Tensor]:
        require(all(value.dtype in TYPES for value in node.outputs))
        key = node, *((each.shape, each.tobytes()) for each in arrays)
        if not isinstance(found := self._known.get(key), list):
            with tf.Graph().as_default():
                given = [
                    tf.constant(a.astype(v.dtype.as_numpy_dtype)) for a, v in zip(arrays, node.inputs, strict=True)
                ]
                values = [(_private.evaluated(each), TYPES[each.dtype]) for each in ops.run_op(node, given)]
            found = [tensors.constant(np.asarray(each, dtype)) for each, dtype in values if each is not None]
            require(len(found) == len(values))
            self._known[key] = found
        return found

    def _expanded(self, node: Node, inputs: list[Held]) -> Sequence[Held]:
        """One of tfpar's ops, as the ops of TensorFlow that it is made of."""
        given = [each for each in inputs if isinstance(each, Tensor)]
        require(node.type not in _NEVER_EXPANDED and len(given) == len(inputs))
        key = node, *(each.shape for each in given)
        if not isinstance(graph := self._known.get(key), Graph):
            function = tf.function(lambda *arguments: ops.run_op(node, arguments), autograph=False)
            specs = (tf.TensorSpec(each.shape, value.dtype) for each, value in zip(given, node.inputs, strict=True))
            self._known[key] = graph = importer.read(function.get_concrete_function(*specs))
            for each in graph.walk():
                each.origin = node.origin
            self._count_users(graph)
        return self._run(graph, given)

    def _control(self, node: Node, inputs: list[Held]) -> Sequence[Held]:
        if node.type != "While":
            selector = inputs[0].number if isinstance(inputs[0], Tensor) and not inputs[0].rank else None
            if selector is None:
                return self._external(node, inputs)
            index = int(not selector) if node.type == "If" else int(selector)
            return self._run(node.bodies[index if 0 <= index < len(node.bodies) else -1], [])
        if not self._unrolls:
            return self._external(node, inputs)
        condition, step = node.bodies
        if communicates(node):  # each call of a collective needs a name that all ways to compile the step agree on
            raise Rolled
        while True:
            (goes_on,) = self._run(condition, inputs)
            self._budget -= len(step.nodes) + 1
            if not isinstance(goes_on, Tensor) or goes_on.number is None or self._budget < 0:
                raise Rolled
            if not goes_on.number:
                return inputs
            inputs = self._run(step, inputs)

    # The border with TensorFlow

    def _captured(self, node: Node) -> Held:
        self.graph.nodes.append(copy := copy_node(node, {}))
        spec = self._replica.variables.get(id(node.attrs.get("tensor")))
        if spec is None or spec.dtype not in TYPES or spec.dtype == tf.bfloat16 or not spec.shape.num_elements():
            return self._take(copy.output)
        variable = Buffer(numpy_type(spec.dtype), spec.shape.num_elements(), source=copy.output, is_variable=True)
        self._buffers[copy.output], self._variables[copy.output] = variable, Variable(variable, tuple(spec.shape))
        self._variables_by_id[id(node.attrs["tensor"])] = self._variables[copy.output]
        return copy.output

    def _take(self, value: Value, is_trusted: bool = True) -> Held:
        """What stands for a tensor of TensorFlow's."""
        if not (is_trusted and value.dtype in TYPES and value.shape.num_elements()):
            self._buffers[value] = Buffer(np.dtype("uint8"), 1, source=value)
            return value
        dtype = USHORT if value.dtype == tf.bfloat16 else TYPES[value.dtype]
        self._buffers[value] = Buffer(dtype, value.shape.num_elements(), source=value)
        stored = tensors.of_buffer(self._buffers[value], value.shape)
        return tensors.apply(functions.from_bfloat16_bits, stored, dtype=FLOAT) if dtype == USHORT else stored

    def _export(self, old: Value, item: Held) -> Value:
        """The value in the new graph."""
        item = self._computed(item)
        if isinstance(item, TensorList):
            raise Rolled
        if isinstance(item, Value):
            return item
        if item.array is not None and item.size <= _MOST_FOLDED:
            self.graph.nodes.append(ops.constant(item.array, old.dtype, Origin()))
            return self.graph.nodes[-1].output
        item = tensors.apply(functions.bfloat16_bits, item, dtype=USHORT) if old.dtype == tf.bfloat16 else item
        view = item.view
        is_whole = view and view == tensors.of_buffer(view.buffer, item.shape).view and view.buffer.size == item.size
        if not (view and is_whole and view.buffer.data is None and not view.buffer.is_partial):
            view = self.builder.copy(item).view
        assert view
        buffer, like = view.buffer, Value(old.dtype, item.shape)
        if buffer.source is None and buffer not in self.exports:
            self.exports[buffer] = like.like()
            self._buffers[self.exports[buffer]] = buffer
        value, new = buffer.source or self.exports[buffer], ops.NewOps(Origin())
        if buffer.is_variable:
            value = new("ReadVariableOp", value, like=Value(like.dtype, self._variables[value].shape), dtype=like.dtype)
        value = value if value.shape == like.shape else new("Reshape", value, item.shape, like=like)
        for node in new.nodes:
            self._leave(node)
        return value

    def _external(self, node: Node, inputs: list[Held]) -> list[Held]:
        copies: dict[Value | Node, Value | Node] = {}
        for value, item in zip(node.inputs, inputs, strict=True):
            copies[value] = copies.get(value) or self._export(value, item)
        copies |= {value: self._export(value, self._held[value]) for value in node.operands() if value not in copies}
        self._copies[node] = copy = copy_node(node, copies)
        copy.control_inputs = tuple(self._copies[each] for each in node.control_inputs if each in self._copies)
        for value, shape in zip(copy.outputs, _output_shapes(copy), strict=False):
            value.shape = shape if shape.is_subtype_of(value.shape) else value.shape
        return self._leave(copy)

    def _all_reduced(self, node: Node, inputs: list[Held]) -> list[Tensor]:
        """Kernels write a bucket's tensors side by side, and read their sums there, so TensorFlow copies none."""
        parts, dtype = [each for each in inputs if isinstance(each, Tensor) and each.size], node.output.dtype
        is_alike = {value.dtype for value in node.inputs} == {transfers.wire_type(dtype)}
        if not (is_alike and len(parts) == len(inputs) == len(node.outputs)):
            return []
        edges = [0, *itertools.accumulate(each.size for each in parts)]

        def places(bucket: Tensor) -> list[Tensor]:
            return [
                self.builder.reshape(bucket[a:b], x.shape) for a, b, x in zip(edges, edges[1:], parts, strict=False)
            ]

        for place, part in zip(places(joined := tensors.empty(edges[-1:], TYPES[dtype])), parts, strict=True):
            self.builder.write(place, part)
        single = dataclasses.replace(node, inputs=[Value(dtype, edges[-1:])], outputs=[Value(dtype, edges[-1:])])
        (total,) = self._external(single, [joined])
        self._copies[node] = self._copies[single]
        assert isinstance(total, Tensor)
        return places(total)

    def _leave(self, node: Node) -> list[Held]:
        if node.type == "Const":
            self.graph.nodes.append(node)
            return []
        effect = effects.strongest(node)
        outputs = [self._take(value, effect is not Effect.ONCE) for value in node.outputs]
        buffers = {self._buffers[value]: False for value in node.operands() if value in self._buffers}
        changed = [handle for handle, changes in effects.accesses(node) if changes]
        buffers |= {self._buffers[value]: True for value in (*node.outputs, *changed) if value in self._buffers}
        if effect >= Effect.CHECK or communicates(node) or node.control_inputs:
            buffers[External.WORLD] = True
        self.builder.statements.append(statement := External(node, buffers))
        for variable in (each for each, writes in buffers.items() if writes and each.is_variable):
            self.builder.overwrite(variable, statement)
        return outputs


def _output_shapes(node: Node) -> list[tf.TensorShape]:
    """As far as they follow from the shapes of the inputs, and from constants."""

    def constant_of(value: Value) -> np.ndarray | None:
        return tf.make_ndarray(value.node.attrs["value"].tensor) if value.node and value.node.type == "Const" else None

    def gathered(shard: Value, counts: Value) -> tf.TensorShape:
        known = constant_of(counts)
        return tf.TensorShape([None if known is None else known.sum()]).concatenate(shard.shape[1:])

    shapes: list[tf.TensorShape] = [value.shape for value in node.inputs[: len(node.outputs)]]
    if node.type == "AllReduce":
        for index, counts in zip(node.attr("gathers") or (), node.inputs[len(shapes) :], strict=True):
            shapes[index] = gathered(node.inputs[index], counts)
        return shapes
    if node.type == "AllGather" and not node.attr("cuts"):
        return [gathered(*node.inputs)]
    if node.type == "TouchedRows":
        return shapes * 2
    if node.bodies or node.function or node.type in op_types.OWN or any(v.dtype not in TYPES for v in node.inputs):
        return []
    make: Callable[[Value], tf.Tensor] = lambda v: (  # noqa: E731
        tf.compat.v1.placeholder(v.dtype, v.shape) if constant_of(v) is None else ops.run_op(v.node, [])[0]
    )
    with tf.Graph().as_default():
        return [each.shape for each in ops.run_op(node, list(map(make, node.inputs)))]
