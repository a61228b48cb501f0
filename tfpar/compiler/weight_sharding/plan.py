"""Decides which variables of a step are sharded, and along which axis."""

import dataclasses
import enum
from collections.abc import Mapping

import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.effects import ASSIGNMENTS
from tfpar.compiler.ir.graph import Effect, Graph, Node, Value, joined_values, uses
from tfpar.compiler.passes import invariants
from tfpar.compiler.spmd.partial_sums import data_dependents
from tfpar.compiler.spmd.placements import Sharded, WeightRows
from tfpar.compiler.spmd.rules.pointwise import POINTWISE
from tfpar.compiler.spmd.rules.random import RANDOM_OPS
from tfpar.compiler.weight_sharding import tensor_parallel
from tfpar.compiler.weight_sharding.op_plans import Sharding, variable_plan


class Strategy(enum.Enum):
    FSDP = enum.auto()  # all-gathered where it meets the batch, as in FSDP
    TENSOR_PARALLEL = enum.auto()  # ops work on its shards, if they can
    AUTO = enum.auto()  # the one of those two that sends less
    OPTIMIZER_STATE = enum.auto()  # optimizer state, as in ZeRO: sharded like the weight that it updates


@dataclasses.dataclass(frozen=True)
class ShardingSpec:
    """How a variable should be sharded. `axis` applies where its use leaves that open; None keeps it replicated."""

    shape: tuple[int, ...]
    dtype: tf.DType
    strategy: Strategy
    axis: int | None


def read_weights_once(graph: Graph, specs: Mapping[Value, ShardingSpec]) -> None:
    """A lookup becomes a read and a gather, and reads leave their loops, so that a weight travels once."""

    def replace(node: Node) -> list[Node] | None:
        spec = specs.get(node.inputs[0]) if node.inputs else None
        if spec and node.type == "VariableShape":
            constant = ops.constant(spec.shape, node.output.dtype, node.origin)
            return [dataclasses.replace(constant, outputs=node.outputs)]
        if not spec or node.type != "ResourceGather":
            return None
        (handle, indices), table, batch_dims = node.inputs, Value(spec.dtype, spec.shape), node.attr("batch_dims", 0)
        read = Node("ReadVariableOp", [handle], [table], {"dtype": node.attrs["dtype"]}, node.origin, Effect.READ)
        axis = ops.constant(batch_dims, tf.int32, node.origin)
        inputs, attrs = [table, indices, axis.output], {"batch_dims": ops.attribute(i=batch_dims)}
        gather = Node("GatherV2", inputs, node.outputs, attrs, node.origin, control_inputs=node.control_inputs)
        return [read, axis, gather]

    graph.rewrite(replace)
    invariants.hoist_invariants(graph)


def choose(graph: Graph, specs: Mapping[Value, ShardingSpec], replicas: int) -> Sharding | None:
    """A variable that an op without a rule uses stays replicated. None if all do."""
    users, results = uses(graph), graph.all_results()

    def placement(handle: Value, axis: int, is_tensor_parallel: bool) -> Sharded:
        return Sharded.rows(WeightRows(specs[handle].shape[axis], replicas, is_tensor_parallel), axis)

    def is_understood(handle: Value) -> bool:
        any_axis = placement(handle, 0, False)
        plans = (node.inputs[0] is handle and variable_plan(node, any_axis) for node in users[handle])
        return handle not in results and all(plans)

    handles = [value for value in users if value in specs and is_understood(value)]  # in one order on all workers
    random = [node.output for node in graph.walk() if node.type in RANDOM_OPS]
    of_batch = data_dependents(graph, [*graph.params, *random])
    parallel = (handle for handle in handles if specs[handle].strategy in (Strategy.TENSOR_PARALLEL, Strategy.AUTO))
    candidates = {each: [placement(each, axis, True) for axis in range(len(specs[each].shape))] for each in parallel}
    optional = {handle for handle in candidates if specs[handle].strategy is Strategy.AUTO}
    chosen = tensor_parallel.choose_axes(graph, candidates, optional, of_batch)
    ties, preferred = _ties(graph), dict[Value, Sharded]()
    for handle in sorted(handles, key=lambda each: specs[each].strategy is Strategy.OPTIMIZER_STATE):
        spec = specs[handle]
        if spec.strategy is Strategy.OPTIMIZER_STATE and handle in preferred:
            chosen[handle] = preferred[handle]
        elif handle not in chosen and spec.axis is not None:
            chosen[handle] = placement(handle, spec.axis, False)
        if handle in chosen and handle not in preferred:
            preferred.update(dict.fromkeys(_reached(handle, ties), chosen[handle]))
    tensors = {value: each for value, each in preferred.items() if value.dtype != tf.resource}
    return Sharding(chosen, tensors, of_batch) if chosen else None


def _ties(graph: Graph) -> dict[Value, list[Value]]:
    """For each value and handle, those of the same shape that it meets element by element."""
    pairs: list[tuple[Value, Value]] = []
    for node in graph.walk():
        if node.type == "ReadVariableOp":
            pairs.append((node.inputs[0], node.output))
        elif node.type in ASSIGNMENTS:
            pairs.append((node.inputs[0], node.inputs[1]))
        elif node.type in POINTWISE or node.type == "Select":
            pairs += [(value, node.output) for value in node.inputs if value.dims == node.output.dims]
        elif node.type != "While":  # within a loop, a gradient is best left partial
            joined = ((value, taken[0]) for taken, given in joined_values(node) for value in given)
            pairs += [(value, output) for value, output in joined if value.dims == output.dims]
    ties: dict[Value, list[Value]] = {}
    for first, second in pairs:
        if first.has_fixed_dims and second.has_fixed_dims and second.dims:
            ties.setdefault(first, []).append(second)
            ties.setdefault(second, []).append(first)
    return ties


def _reached(start: Value, ties: Mapping[Value, list[Value]]) -> set[Value]:
    found, pending = {start}, [start]
    while pending:
        new = set(ties.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
