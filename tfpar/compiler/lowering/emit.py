"""Turns a replica's `Graph` into TensorFlow's ops, in the function that is being traced."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import re
import traceback
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfpar.compiler.ir import effects, ops
from tfpar.compiler.ir.graph import Effect, Graph, Node, Value
from tfpar.compiler.ir.op_types import COLLECTIVES, OWN
from tfpar.compiler.lowering import device_placement, reserves
from tfpar.compiler.lowering.kernels import transfers
from tfpar.compiler.lowering.kernels.transfers import Collectives

_logger = logging.getLogger(__name__)
Timer = Callable[[Sequence[tf.Tensor], Callable[[], list[tf.Tensor]]], list[tf.Tensor]]
_SHORT_BYTES = 128 << 10  # of all replicas' parts of a sum
_SHORT_BYTES_OF_TWO = 1 << 20  # for two, a gather sends no more than a ring's sum
# TensorFlow names the op, and shows the stack at which it was emitted.
_STACK = re.compile(
    r"Detected at node (\S+) defined at \(most recent call last\):\n(?:<stack traces unavailable>\n|(?:  .*\n|\n)*)"
)


@dataclasses.dataclass
class Replica:
    """What one replica brings to the graph that all share."""

    peers: Collectives
    own: Callable[[tf.Tensor], tf.Tensor] = lambda tensor: tensor  # its copy of a captured variable
    is_first_in_process: bool = True
    timer: Timer | None = None  # gets a collective's inputs, and a function that makes it


def emit(graph: Graph, arguments: Sequence[tf.Tensor], replica: Replica, name: str) -> list[tf.Tensor]:
    """`name` tells this graph's collectives from those of others."""
    reserves.refuse_split_pairs(graph)
    with device_placement.placing():
        return _Emitter(replica, name).run(graph, arguments)


class _Emitter:
    def __init__(self, replica: Replica, name: str) -> None:
        self._replica, self._name = replica, name
        self._sites: dict[Node, int] = collections.defaultdict(itertools.count().__next__)
        self._tensors: dict[Value, tf.Tensor] = {}
        self._ops: dict[Node, list[tf.Operation]] = {}  # what to wait for in a node's place
        self._constants: dict[tuple[Value, tf.Graph], tf.Tensor] = {}

    def run(self, graph: Graph, arguments: Sequence[tf.Tensor] = ()) -> list[tf.Tensor]:
        self._tensors.update(zip(graph.params, arguments, strict=True))
        for node in graph.nodes:
            self._emit(node)
        return [self._shaped(value) for value in graph.results]

    def _tensor(self, value: Value) -> tf.Tensor:
        """Constants are made where they are used, so that XLA and TensorFlow's optimizer see them."""
        if value.node is None or value.node.type != "Const":
            return self._tensors[value]
        key = value, tf.compat.v1.get_default_graph()
        if key not in self._constants:
            with tf.control_dependencies(None):
                (self._constants[key],) = ops.run_op(value.node, [])
        return self._constants[key]

    def _shaped(self, value: Value) -> tf.Tensor:
        tensor = self._tensor(value)
        has_shape = tf.is_symbolic_tensor(tensor) and value.dtype not in (tf.variant, tf.resource)
        if has_shape and tensor.shape != value.shape:
            if tensor.shape.is_compatible_with(value.shape):
                tensor.set_shape(value.shape)
            if tensor.shape.rank is None and value.dims is not None:
                tensor.set_shape([None] * value.rank)
        return tensor

    def _emit(self, node: Node, is_private: bool = False) -> None:
        self._ops[node] = []
        if node.type == "Const":
            return
        if node.type == "Captured":
            self._tensors[node.output] = self._replica.own(node.attrs["tensor"])
            return
        # Ops with side effects run in the order of their creation, which would make replicas wait for each other.
        if node.effect is Effect.CHECK and not self._replica.is_first_in_process:
            return
        awaited = [op for each in node.control_inputs for op in self._ops_of(each, node)]
        with contextlib.ExitStack() as stack:
            if awaited:
                stack.enter_context(tf.control_dependencies(awaited))
            if "CPU" in node.origin.device or (node.origin.device and self._replica.peers.size == 1):
                stack.enter_context(tf.device(node.origin.device))
            outputs = self._make(node, is_private)
            if self._replica.timer and effects.is_python_call(node) and not is_private:
                self._await_chief(node)
        self._tensors.update(zip(node.outputs, outputs, strict=False))
        first = [each for each in outputs[:1] if isinstance(each, tf.Operation) or tf.is_symbolic_tensor(each)]
        self._ops[node] = [each if isinstance(each, tf.Operation) else each.op for each in first]

    def _ops_of(self, awaited: Node, node: Node) -> list[tf.Operation]:
        found = self._ops.get(awaited)
        if found is not None and all(op.graph is tf.compat.v1.get_default_graph() for op in found):
            return found
        _logger.warning("A fault in tfpar: %s does not wait for %s, as it should.", _name(node), _name(awaited))
        return []

    def _make(self, node: Node, is_private: bool) -> Sequence[tf.Tensor]:
        """The outputs; or the op, if it has none."""
        if node.type == "Demand":
            return self._demand(node)
        if node.type == "Replica":
            return [tf.constant(self._replica.peers.rank)]
        if node.effect is Effect.ONCE and self._replica.peers.rank and not is_private:
            return [tf.zeros([0], value.dtype) for value in node.outputs]  # a broadcast follows
        if not (node.function or node.bodies or node.type in OWN):
            return self._plain(node)
        inputs = [self._shaped(value) for value in node.inputs]
        with tf.name_scope(node.type if node.bodies else _name(node)):
            if node.type in COLLECTIVES:
                return self._collective(node, inputs)
            return self._control(node, inputs, is_private) if node.bodies else ops.run_op(node, inputs)

    def _await_chief(self, call: Node) -> None:
        """The wait for a Python call is the step's own time. In the next collective it would look like a straggler."""
        with tf.control_dependencies([tf.raw_ops.Assert(condition=True, data=[0])]):  # side effects keep their order
            notice = tf.identity(tf.zeros([1]))
        notice = self._replica.peers.broadcast(notice, 0, f"{self._name}/{self._sites[call]}")
        tf.raw_ops.Assert(condition=True, data=[notice])

    def _plain(self, node: Node) -> Sequence[tf.Tensor]:
        inputs, types = list(map(self._tensor, node.inputs)), [value.dtype for value in node.outputs]
        op = ops.create_op(node.type, inputs, types, node.attrs, _name(node))
        return op.outputs or [op]

    def _demand(self, node: Node) -> list[tf.Tensor]:
        if (private := node.attrs.get("node")) and self._replica.is_first_in_process:
            self._tensors.update(zip(node.attrs["takes"], map(self._tensor, node.inputs), strict=True))
            self._emit(private, is_private=True)
        return []

    def _collective(self, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        peers, site = self._replica.peers, f"{self._name}/{self._sites[node]}"

        def make() -> list[tf.Tensor]:
            if cuts := node.attr("cuts"):
                if node.type == "ReduceScatter":
                    return transfers.scatter_weights(peers, inputs, cuts, site)
                return transfers.gather_weights(peers, inputs[: len(cuts)], cuts, site, after=inputs[len(cuts) :])
            if gathers := node.attr("gathers"):
                counts = dict(zip(gathers, inputs[len(node.outputs) :], strict=True))
                return transfers.sum_and_gather(peers, inputs[: len(node.outputs)], counts, site)
            if node.type == "AllReduce":
                size = peers.size * sum(each.attr("bytes") for each in node.attr("members"))
                is_short = size <= (_SHORT_BYTES_OF_TWO if peers.size == 2 else _SHORT_BYTES)
                return transfers.all_reduce(peers, inputs, site, node.attr("op"), node.attr("sent_as"), is_short)
            if node.type == "Broadcast":
                return [transfers.broadcast(peers, inputs[0], site)]
            transfer = transfers.all_gather if node.type == "AllGather" else transfers.reduce_scatter
            return [transfer(peers, inputs[0], inputs[1], site)]

        if peers.size == 1:
            return inputs[: len(node.outputs)]
        # Nobody waits for a bucket that travels during the backward pass, except as part of the wait for the last one.
        return self._replica.timer(inputs, make) if self._replica.timer and not node.attr("overlaps") else make()

    def _control(self, node: Node, inputs: list[tf.Tensor], is_private: bool) -> Sequence[tf.Tensor]:
        def function_of(body: Graph) -> Callable[..., list[tf.Tensor]]:
            def run(*arguments: tf.Tensor) -> list[tf.Tensor]:
                self._tensors.update(zip(body.params, arguments, strict=False))
                for each in body.nodes:
                    self._emit(each, is_private)
                return [self._shaped(value) for value in body.results] or [tf.constant(0)]

            return run

        def unplaced() -> list[tf.Tensor]:
            with tf.device(None):  # a cluster runs on one device
                return functions[0]()

        functions = list(map(function_of, node.bodies))
        if node.type == "Compiled":
            outputs = tf.function(unplaced, jit_compile=True, autograph=False)()
            self._tensors.update(zip(node.bodies[0].results, outputs, strict=False))
            return outputs
        if node.type == "If":
            selector = inputs[0] if inputs[0].dtype == tf.bool else tf.cast(inputs[0], tf.bool)
            return tf.nest.flatten(tf.cond(selector, *functions))
        if node.type == "Case":
            return tf.nest.flatten(tf.switch_case(inputs[0], functions))
        condition, step = functions
        inputs = inputs or [tf.constant(0)]
        return tf.while_loop(
            lambda *values: condition(*values)[0],
            lambda *values: list(map(_conforming, step(*values), shapes)),
            list(map(_conforming, inputs, shapes := [v.shape for v in node.bodies[1].params] or [tf.TensorShape([])])),
            shapes,
            node.attr("parallel_iterations"),
        )


def _name(node: Node) -> str:
    """That of the traced op, by which profiles and errors are understood."""
    return node.origin.name if node.origin.op is not None else node.type


def _conforming(tensor: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    return tensor if tensor.shape.is_subtype_of(shape) else tf.ensure_shape(tensor, shape)


def with_users_lines(error: tf.errors.OpError, graph: Graph) -> tf.errors.OpError:
    traced = {node.origin.name: node.origin.op for node in graph.walk() if node.origin.op is not None}

    def restated(match: re.Match[str]) -> str:
        name = max((name for name in traced if name in match[1]), key=len, default=None)
        if name is None:
            return match[0]
        frames = traceback.format_list(list(traced[name].traceback))
        return f"Detected at node {name} defined at (most recent call last):\n{''.join(frames)}\n"

    message = _STACK.sub(restated, error.message)
    if message == error.message or type(error) is tf.errors.OpError:
        return error
    return type(error)(error.node_def, error.op, message).with_traceback(error.__traceback__)
